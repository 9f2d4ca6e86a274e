//! A node's listeners: gRPC and HTTP, and the admin socket in the data folder.

mod admin;
mod events;
mod guard;
mod http;
mod listener;
mod push;
pub mod socket;
mod streams;
mod watch;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::middleware::from_fn_with_state;
use axum::{Extension, Router};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use weir_stream::pb::admin_server::AdminServer;
use weir_stream::pb::streams_server::StreamsServer;

use crate::access::{Caller, Scope};
use crate::graph::Node;
use crate::monitor::Traffic;
use guard::Guard;

/// Room for a filter of 300,000 addresses.
const MAX_REQUEST_BYTES: usize = 16 << 20;
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a shutdown waits for clients that have stopped reading.
pub const FAREWELL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Listening")]
pub struct Options {
    /// Where clients read streams, and where `weir --node` connects
    #[arg(long, default_value = "127.0.0.1:7171", value_name = "ADDR", value_parser = parse_address)]
    grpc: SocketAddr,
    /// Where clients push and read events, and where the dashboard and the metrics are
    #[arg(long, default_value = "127.0.0.1:7172", value_name = "ADDR", value_parser = parse_address)]
    http: SocketAddr,
    /// The stream that Firehose clients get when they name none, if there are several
    #[arg(long, value_name = "STREAM")]
    firehose_stream: Option<String>,
    /// Serve both addresses over TLS, with this chain of certificates
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS, as behind a proxy that has it
    #[arg(long, conflicts_with = "tls_cert")]
    plaintext: bool,
    /// On a loopback address, let callers read and push without a token even though tokens exist
    #[arg(long)]
    trust_loopback: bool,
    /// Let web pages from this site call the HTTP address, such as https://app.example
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    allow_origin: Vec<String>,
    /// The most connections to each address
    #[arg(long, default_value_t = 4096, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next())
        .ok_or("write it as HOST:PORT, such as 127.0.0.1:7171")
}

/// Spells it as a browser does.
fn parse_origin(text: &str) -> Result<String, &'static str> {
    let origin = url::Url::parse(text).ok().filter(|url| url.path() == "/").map(|url| url.origin());
    let origin = origin.filter(url::Origin::is_tuple).ok_or("write it as https://HOST or http://HOST:PORT")?;
    Ok(origin.ascii_serialization())
}

pub struct Listeners {
    grpc: TcpListener,
    http: TcpListener,
    tls: Option<TlsAcceptor>,
    options: Options,
}

impl Listeners {
    pub async fn bind(options: Options, node: &Node) -> Result<Self> {
        let pair = options.tls_cert.as_deref().zip(options.tls_key.as_deref());
        let tls = pair.map(|(certificate, key)| listener::tls(certificate, key)).transpose()?;
        let bind = async |flag: &str, address: SocketAddr| {
            let is_local = address.ip().is_loopback();
            ensure!(
                is_local || !node.tokens.is_empty(),
                "{flag} {address} is open to other machines, and this node has no token\n\
                 help: make one with `weir token create NAME --scope read`, or set WEIR_ADMIN_TOKEN"
            );
            ensure!(
                is_local || tls.is_some() || options.plaintext,
                "{flag} {address} is open to other machines, and tokens would travel in the clear\n\
                 help: pass --tls-cert and --tls-key, or --plaintext behind a proxy that has TLS"
            );
            let listener = TcpListener::bind(address).await;
            listener.map_err(|error| anyhow!("cannot listen on {address}: {error}\nhelp: pass another {flag} address"))
        };
        Ok(Self { grpc: bind("--grpc", options.grpc).await?, http: bind("--http", options.http).await?, tls, options })
    }

    /// Serves until the node stops. The admin socket comes last, so that all works once it answers.
    pub async fn serve(self, node: &Arc<Node>) -> Result<JoinSet<Result<()>>> {
        let (grpc, http, options) = (self.grpc.local_addr()?, self.http.local_addr()?, &self.options);
        node.addresses.get_or_init(|| json!({"grpc": grpc.to_string(), "http": http.to_string()}));
        let guard = |address: SocketAddr, traffic: &Traffic| {
            Arc::new(Guard {
                node: node.clone(),
                traffic: traffic.clone(),
                is_loopback: address.ip().is_loopback(),
                trusts_loopback: options.trust_loopback,
                origins: options.allow_origin.clone(),
                firehose_stream: options.firehose_stream.clone(),
            })
        };
        let server = |router: Router, traffic: &Traffic| listener::Server {
            router,
            tls: self.tls.clone(),
            max_connections: options.max_connections as usize,
            traffic: traffic.clone(),
            stop: node.stop.clone(),
        };
        let mut servers = JoinSet::new();

        let (routes, traffic) = (public_routes(node, options.firehose_stream.clone()).await?, &node.monitor.grpc);
        let router = routes.prepare().into_axum_router().layer(from_fn_with_state(guard(grpc, traffic), guard::grpc));
        servers.spawn(server(router, traffic).run(self.grpc));

        let traffic = &node.monitor.http;
        let router = http::router(node.clone()).layer(from_fn_with_state(guard(http, traffic), guard::http));
        servers.spawn(server(router, traffic).run(self.http));

        let (incoming, stopped) = (socket::listen(node.store.path())?, node.stop.clone().cancelled_owned());
        let owner = Server::builder().add_routes(owner_routes(node));
        let owner = owner.serve_with_incoming_shutdown(UnixListenerStream::new(incoming), stopped);
        servers.spawn(async { owner.await.context("the admin server failed") });

        let scheme = if self.tls.is_some() { "https" } else { "http" };
        tracing::info!("listening: gRPC on {grpc}, HTTP on {http}, data in {}", node.store.path().display());
        tracing::info!("the dashboard is at {scheme}://{http}/");
        Ok(servers)
    }
}

fn streams_service(node: &Arc<Node>) -> StreamsServer<streams::Service> {
    let mut service = StreamsServer::new(streams::Service(node.clone())).max_decoding_message_size(MAX_REQUEST_BYTES);
    for encoding in [CompressionEncoding::Gzip, CompressionEncoding::Zstd] {
        service = service.accept_compressed(encoding);
    }
    // Many clients accept gzip without being asked to, and it costs more than the rest of serving.
    service.send_compressed(CompressionEncoding::Zstd)
}

async fn public_routes(node: &Arc<Node>, firehose_stream: Option<String>) -> Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let services =
        || weir_firehose::server::SERVICE_NAMES.into_iter().chain(["weir.v1.Streams", "grpc.health.v1.Health"]);
    let report = async move |status| {
        // The empty name stands for the server as a whole.
        for service in services().chain([""]) {
            reporter.set_service_status(service, status).await;
        }
    };
    report(ServingStatus::Serving).await;
    let watched = node.clone();
    tokio::spawn(async move {
        while watched.store.failure().is_none() && !watched.stop.is_cancelled() {
            watched.stop.run_until_cancelled(tokio::time::sleep(HEALTH_INTERVAL)).await;
        }
        report(ServingStatus::NotServing).await;
    });
    let reflection = || {
        let described = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(weir_stream::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(weir_firehose::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        services().fold(described, |described, service| described.with_service_name(service))
    };
    let routes = own_services(node).add_service(health);
    let routes = weir_firehose::server::add_services(routes, node.store.clone(), firehose_stream);
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?))
}

/// The services that the `weir` program calls. Over TCP, the guard keeps all but admins from the second.
fn own_services(node: &Arc<Node>) -> Routes {
    let admin = AdminServer::new(admin::Service(node.clone()))
        .max_decoding_message_size(weir_runtime::MAX_MODULE_BYTES + MAX_REQUEST_BYTES);
    Routes::new(streams_service(node)).add_service(admin)
}

/// What the data folder's owner may call.
pub fn owner_routes(node: &Arc<Node>) -> Routes {
    own_services(node).into_axum_router().layer(Extension(Caller::with_scopes(&[Scope::Admin]))).into()
}
