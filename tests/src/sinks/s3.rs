//! SeaweedFS, as an S3 server with one bucket.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tempfile::TempDir;

use super::{block_on, serve};
use crate::{Process, free_port, tool};

const IDENTITIES: &str = r#"{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
    "credentials": [{"accessKey": "test", "secretKey": "testtest"}]}]}"#;

pub struct S3 {
    /// `127.0.0.1:PORT`.
    pub address: String,
    program: PathBuf,
    ports: Vec<String>,
    process: Option<Process>,
    folder: TempDir,
}

impl S3 {
    pub fn start() -> Option<Self> {
        let program = tool("weed")?;
        let folder = TempDir::new().expect("a temporary folder");
        fs::write(folder.path().join("s3.json"), IDENTITIES).expect("write the identities");
        let port = free_port();
        let others = ["master.port", "volume.port", "filer.port"];
        let others = others.iter().flat_map(|flag| [flag.to_string(), format!("{flag}.grpc")]);
        let others = others.chain(["s3.port.grpc".into()]).map(|flag| format!("-{flag}={}", free_port()));
        let ports = others.chain([format!("-s3.port={port}")]).collect();
        let mut server = Self { address: format!("127.0.0.1:{port}"), program, ports, process: None, folder };
        server.restart();
        Some(server)
    }

    /// Kills the server if it runs, and starts it on the same data.
    pub fn restart(&mut self) {
        self.process = None;
        let mut command = Command::new(&self.program);
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]);
        command.args(["-volume.max=64", "-volume.minFreeSpace=64MiB"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]).args(&self.ports);
        // An administrator's first write creates the bucket.
        let bucket = self.bucket();
        let is_ready = || block_on(bucket.put(&"ready".into(), vec![0; 4096].into())).is_ok();
        self.process = Some(serve(&mut command, self.folder.path(), is_ready));
    }

    /// A place in the bucket, with the endpoint and the credentials.
    pub fn url(&self, prefix: &str) -> String {
        let endpoint = format!("endpoint=http://{}&region=us-east-1", self.address);
        format!("s3://weir/{prefix}?{endpoint}&access_key_id=test&secret_access_key=testtest")
    }

    /// The whole bucket, through a client that does not retry.
    pub fn bucket(&self) -> Arc<dyn ObjectStore> {
        let builder = AmazonS3Builder::new().with_endpoint(format!("http://{}", self.address)).with_allow_http(true);
        let builder = builder.with_bucket_name("weir").with_access_key_id("test").with_secret_access_key("testtest");
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        Arc::new(builder.with_retry(once).build().expect("an S3 client"))
    }
}
