//! `weir serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::Result;

use super::Global;
use crate::graph::Node;
use crate::server::{Listeners, socket};

/// How long a shutdown waits for clients that have stopped reading.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Serve {
    /// Where clients read streams
    #[arg(long, default_value = "127.0.0.1:7171", value_name = "ADDR", value_parser = parse_address)]
    grpc: SocketAddr,
    /// Where clients push events
    #[arg(long, default_value = "127.0.0.1:7172", value_name = "ADDR", value_parser = parse_address)]
    http: SocketAddr,
    /// Where final blocks are kept, as Firehose bundles: a folder or an s3:// URL [default: in the data folder]
    #[arg(long, value_name = "DIR_OR_URL")]
    archive: Option<String>,
    /// The stream that Firehose clients get when they name none, if there are several
    #[arg(long, value_name = "STREAM")]
    firehose_stream: Option<String>,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next())
        .ok_or("write it as HOST:PORT, such as 127.0.0.1:7171")
}

impl Serve {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let interrupted = super::interrupted()?;
        let node = Node::open(&global.data_dir, self.archive).await?;
        let listeners = Listeners::bind(self.grpc, self.http).await?;
        node.resume()?;
        node.start_archiving(true);
        let mut servers = listeners.serve(&node, self.firehose_stream).await?;
        let result = tokio::select! {
            () = interrupted => Ok(()),
            Some(ended) = servers.join_next() => ended.map_err(anyhow::Error::from).flatten(),
        };
        tracing::info!("shutting down");
        socket::remove(&global.data_dir);
        node.shut_down().await;
        let _ = tokio::time::timeout(FAREWELL, servers.join_all()).await;
        result
    }
}
