//! A node's listeners: gRPC and HTTP on loopback, and the admin socket in the data folder.

mod admin;
mod http;
pub mod socket;
mod streams;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use weir_stream::pb::admin_server::AdminServer;
use weir_stream::pb::streams_server::StreamsServer;

use crate::graph::Node;

/// Room for a filter of 300,000 addresses.
const MAX_REQUEST_BYTES: usize = 16 << 20;

pub struct Listeners {
    grpc: TcpListener,
    http: TcpListener,
}

impl Listeners {
    pub async fn bind(grpc: SocketAddr, http: SocketAddr) -> Result<Self> {
        let bind = async |flag: &str, address: SocketAddr| {
            ensure!(
                address.ip().is_loopback(),
                "{flag} {address} is open to other machines, and weir has no access control\nhelp: listen on 127.0.0.1, behind a proxy that has"
            );
            TcpListener::bind(address).await.map_err(|error| {
                anyhow::anyhow!("cannot listen on {address}: {error}\nhelp: pass another {flag} address")
            })
        };
        Ok(Self { grpc: bind("--grpc", grpc).await?, http: bind("--http", http).await? })
    }

    /// Serves until the node stops. The admin socket comes last, so that all works once it answers.
    pub async fn serve(self, node: &Arc<Node>, firehose_stream: Option<String>) -> Result<JoinSet<Result<()>>> {
        let (grpc, http) = (self.grpc.local_addr()?, self.http.local_addr()?);
        node.addresses.get_or_init(|| json!({"grpc": grpc.to_string(), "http": http.to_string()}));
        let stopped = || node.stop.clone().cancelled_owned();
        let mut servers = JoinSet::new();

        let incoming = TcpIncoming::from(self.grpc).with_nodelay(Some(true));
        let public = Server::builder()
            .add_routes(public_routes(node, firehose_stream).await?)
            .serve_with_incoming_shutdown(incoming, stopped());
        servers.spawn(async { public.await.context("the gRPC server failed") });

        let listener = axum::serve::ListenerExt::tap_io(self.http, |connection| _ = connection.set_nodelay(true));
        let web = axum::serve(listener, http::router(node.clone())).with_graceful_shutdown(stopped());
        servers.spawn(async { web.await.context("the HTTP server failed") });

        let incoming = UnixListenerStream::new(socket::listen(node.store.path())?);
        let owner = Server::builder().add_routes(owner_routes(node)).serve_with_incoming_shutdown(incoming, stopped());
        servers.spawn(async { owner.await.context("the admin server failed") });

        tracing::info!("listening: gRPC on {grpc}, HTTP on {http}, data in {}", node.store.path().display());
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
    for service in services() {
        reporter.set_service_status(service, tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        let described = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(weir_stream::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(weir_firehose::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        services().fold(described, |described, service| described.with_service_name(service))
    };
    let routes = Routes::new(streams_service(node)).add_service(health);
    let routes = weir_firehose::server::add_services(routes, node.store.clone(), firehose_stream);
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?))
}

/// What the data folder's owner may call.
pub fn owner_routes(node: &Arc<Node>) -> Routes {
    let admin = AdminServer::new(admin::Service(node.clone()))
        .max_decoding_message_size(weir_runtime::MAX_MODULE_BYTES + MAX_REQUEST_BYTES);
    Routes::new(streams_service(node)).add_service(admin)
}
