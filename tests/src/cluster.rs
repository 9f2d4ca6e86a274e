//! Nodes and workers around one archive, and a proxy that counts and spoils their requests to S3.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::sinks::{Proxy, S3, Verdict};
use crate::{Node, Process, wait_for, weir};

/// The spec that every node and worker expands for itself.
pub const RPC: &str = "evm-rpc:${RPC_URL}";
const SLOW_DOWN: &[u8] = b"HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

fn variables(rpc_url: &str) -> Vec<(&'static str, String)> {
    vec![("RPC_URL", rpc_url.into()), ("S3_KEY", "testtest".into())]
}

/// A node on a shared archive.
pub fn node(archive: &str, rpc_url: &str) -> Node {
    Node::start_in(variables(rpc_url), &["--archive", archive])
}

/// `weir worker`. It is killed when dropped.
pub struct Worker {
    pub process: Process,
    folder: TempDir,
}

impl Worker {
    /// It takes one job at a time, and has reached the queue when this returns.
    pub fn start(queue: &str, rpc_url: &str) -> Self {
        Self::start_in(queue, variables(rpc_url))
    }

    pub fn start_in(queue: &str, variables: Vec<(&str, String)>) -> Self {
        let folder = TempDir::new().expect("a temporary folder");
        let log = fs::File::create(folder.path().join("log")).expect("a log file");
        let mut command = weir(&folder.path().join("data"));
        command.args(["worker", "--queue", queue, "--jobs", "1"]).envs(variables).stderr(log);
        let mut worker = Self { process: Process::spawn(&mut command), folder };
        wait_for("a worker to start", || {
            assert!(worker.process.0.try_wait().expect("a worker's status").is_none(), "{}", worker.log());
            worker.log().contains("taking up to").then_some(())
        });
        worker
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

#[derive(Default)]
struct Traffic {
    /// Each request's method and path.
    requests: Vec<(String, String)>,
    /// Every this many requests, one is answered 503.
    refuses_every: usize,
}

/// One way to the bucket.
pub struct Gate {
    /// A place for `--archive`, whose key is in a variable.
    pub archive: String,
    traffic: Arc<Mutex<Traffic>>,
    _proxy: Proxy,
}

impl Gate {
    pub fn open(s3: &S3, prefix: &str) -> Self {
        let proxy = Proxy::start(s3.address.rsplit(':').next().and_then(|port| port.parse().ok()).expect("a port"));
        let traffic = Arc::<Mutex<Traffic>>::default();
        let seen = traffic.clone();
        proxy.rule(move |bytes| {
            let line = String::from_utf8_lossy(&bytes[..bytes.len().min(400)]);
            let Some((method @ ("GET" | "HEAD" | "PUT" | "POST" | "DELETE"), rest)) = line.split_once(" /weir") else {
                return Verdict::Pass;
            };
            let mut traffic = seen.lock().expect("the traffic");
            let method = if rest.contains("list-type") { "LIST" } else { method };
            traffic.requests.push((method.into(), rest.split(' ').next().unwrap_or_default().into()));
            match traffic.requests.len().checked_rem(traffic.refuses_every) {
                Some(0) => Verdict::Answer(SLOW_DOWN),
                _ => Verdict::Pass,
            }
        });
        let archive = direct(s3, prefix).replace(&s3.address, &format!("127.0.0.1:{}", proxy.port));
        Self { archive, traffic, _proxy: proxy }
    }

    /// 0 is never.
    pub fn refuse_every(&self, requests: usize) {
        self.traffic.lock().expect("the traffic").refuses_every = requests;
    }

    /// How many requests so far have had this method, and this text in their path. An empty one matches all.
    pub fn count(&self, method: &str, text: &str) -> usize {
        let traffic = self.traffic.lock().expect("the traffic");
        traffic.requests.iter().filter(|(own, path)| own.contains(method) && path.contains(text)).count()
    }

    /// The number of requests by method since the last call.
    pub fn take(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for (method, _) in self.traffic.lock().expect("the traffic").requests.drain(..) {
            *counts.entry(method).or_default() += 1;
        }
        counts
    }
}

/// A place for `--archive` with no proxy before it, whose key is in a variable.
pub fn direct(s3: &S3, prefix: &str) -> String {
    s3.url(prefix).replace("=testtest", "=${S3_KEY}")
}
