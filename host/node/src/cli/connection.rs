//! Reaching a node: the one that has the data folder open, or the one that `--node` names.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::Request;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint, Server};
use weir_client::Client;
use weir_stream::pb::ExecuteRequest;
use weir_stream::pb::admin_client::AdminClient;

use super::Global;
use crate::command::Command;
use crate::graph::Node;
use crate::server::{owner_routes, socket};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connection {
    pub channel: Channel,
    token: Option<String>,
}

impl Global {
    /// With `may_open`, a data folder that no node has open is read directly.
    pub async fn connect(&self, may_open: bool) -> Result<Connection> {
        match &self.node {
            Some(url) => Connection::remote(url).await,
            None => self.connect_here(may_open).await,
        }
    }

    /// As [`Global::connect`], whatever `--node` says.
    pub async fn connect_here(&self, may_open: bool) -> Result<Connection> {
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
        let report = self.connect(command.needs_only_the_store()).await?.execute(&command, Bytes::new()).await?;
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
        Ok(Self { channel: endpoint.connect_with_connector(connector).await?, token: None })
    }

    /// The token comes from the environment, since other users can see a command line.
    async fn remote(url: &str) -> Result<Self> {
        let token = std::env::var("WEIR_TOKEN").ok().map(|token| token.trim().to_owned());
        let is_sound = |token: &String| token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(token.iter().all(is_sound), "WEIR_TOKEN has characters that no token has");
        let shown = weir_stream::secret::redact(url);
        let endpoint = Endpoint::from_shared(url.to_owned()).ok();
        let endpoint = match endpoint.map(|endpoint| (endpoint.uri().scheme_str().map(String::from), endpoint)) {
            Some((Some(scheme), endpoint)) if scheme == "http" => endpoint,
            Some((Some(scheme), endpoint)) if scheme == "https" => {
                endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?
            }
            _ => bail!("--node is not a node's address\nhelp: write its gRPC address as https://HOST:PORT"),
        };
        let channel = endpoint.connect_timeout(CONNECT_TIMEOUT).http2_adaptive_window(true).connect().await;
        let channel = channel.map_err(|error| {
            let help = "check its gRPC address; for a private authority, name its certificate in SSL_CERT_FILE";
            anyhow!("cannot reach the node at {shown}: {}\nhelp: {help}", anyhow!(error).root_cause())
        })?;
        Ok(Self { channel, token })
    }

    pub fn client(&self) -> Client {
        let client = || Client::over(self.channel.clone());
        self.token.as_ref().and_then(|token| client().with_token(token)).unwrap_or_else(client)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(value) = self.token.as_ref().and_then(|token| format!("Bearer {token}").parse().ok()) {
            request.metadata_mut().insert("authorization", value);
        }
        request
    }

    pub async fn execute(&self, command: &Command, module: Bytes) -> Result<Value> {
        let request = self.request(ExecuteRequest { command: serde_json::to_string(command)?, module });
        let response =
            AdminClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX).execute(request).await;
        Ok(serde_json::from_str(&response.map_err(refusal)?.get_ref().report)?)
    }
}

pub fn refusal(status: tonic::Status) -> anyhow::Error {
    anyhow!(weir_client::Error::from(status).to_string())
}
