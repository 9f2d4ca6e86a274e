//! Reaching the node that has the data folder open.

use std::io::{self, Write};

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint, Server};
use weir_stream::pb::ExecuteRequest;
use weir_stream::pb::admin_client::AdminClient;

use super::Global;
use crate::command::Command;
use crate::graph::Node;
use crate::server::{owner_routes, socket};

#[derive(Clone)]
pub struct Connection(pub Channel);

impl Global {
    /// With `may_open`, a data folder that no node has open is read directly.
    pub async fn connect(&self, may_open: bool) -> Result<Connection> {
        let data = &self.data_dir;
        match socket::connect(data).await {
            Ok(socket) => Connection::over(socket).await,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!(
                    "cannot open the admin socket in {}: {error}\nhelp: run this as the user that owns the folder",
                    data.display()
                )
            }
            Err(_) if may_open && data.join("FORMAT").exists() => {
                let routes = owner_routes(&Node::open(data, None).await?);
                let (client, server) = tokio::io::duplex(1 << 20);
                let incoming = futures::stream::iter([io::Result::Ok(server)]).chain(futures::stream::pending());
                tokio::spawn(Server::builder().add_routes(routes).serve_with_incoming(incoming));
                Connection::over(client).await
            }
            Err(_) => bail!(
                "no node is running on {}\nhelp: start one with `weir serve`, or pass its --data-dir",
                data.display()
            ),
        }
    }

    /// Runs a command, and prints its report.
    pub async fn report(&self, command: Command, render: impl FnOnce(&Value) -> String) -> Result<()> {
        let report = self.connect(command.only_reads_the_store()).await?.execute(&command, Bytes::new()).await?;
        self.print(&report, render)
    }

    /// Prints a report as JSON, or as `render` words it.
    pub fn print(&self, report: &Value, render: impl FnOnce(&Value) -> String) -> Result<()> {
        let text = if self.json { report.to_string() } else { super::render::printable(&render(report)) };
        Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
    }
}

impl Connection {
    async fn over(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Self> {
        let mut io = Some(TokioIo::new(io));
        let connector = tower::service_fn(move |_| {
            std::future::ready(io.take().ok_or_else(|| io::Error::other("the node has stopped")))
        });
        let endpoint = Endpoint::from_static("http://localhost")
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(4 << 20);
        Ok(Self(endpoint.connect_with_connector(connector).await?))
    }

    pub async fn execute(&self, command: &Command, module: Bytes) -> Result<Value> {
        let request = ExecuteRequest { command: serde_json::to_string(command)?, module };
        let response = AdminClient::new(self.0.clone()).max_decoding_message_size(usize::MAX).execute(request).await;
        Ok(serde_json::from_str(&response.map_err(refusal)?.get_ref().report)?)
    }
}

pub fn refusal(status: tonic::Status) -> anyhow::Error {
    anyhow!(weir_client::Error::from(status).to_string())
}
