//! Accepting TCP connections: TLS, and the limits that keep strangers from using up a node.

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::monitor::Traffic;

/// How long a connection may last without one request that is let in.
const INTRODUCTION: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(75);
const MAX_REQUESTS_AT_ONCE: u32 = 1000;
const MAX_HEADER_BYTES: u32 = 64 << 10;

/// Goes with each request of a connection.
#[derive(Clone, Default)]
pub struct Admission(Arc<AtomicBool>);

impl Admission {
    /// Lets the connection stay.
    pub fn grant(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    async fn lapsed(&self) {
        sleep(INTRODUCTION).await;
        if self.0.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    }
}

pub fn tls(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let unreadable = |path: &Path, what: &str, error| {
        anyhow!("cannot read {what} from {}: {error}\nhelp: pass a PEM file with no password", path.display())
    };
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.map_err(|error| unreadable(certificate, "certificates", error))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, "a private key", error))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("--tls-cert and --tls-key do not make a pair")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

#[derive(Clone)]
pub struct Server {
    pub router: Router,
    pub tls: Option<TlsAcceptor>,
    pub max_connections: usize,
    pub traffic: Traffic,
    pub stop: CancellationToken,
}

impl Server {
    /// Serves until the node stops and the last connection has closed.
    pub async fn run(self, listener: TcpListener) -> Result<()> {
        let mut connections = JoinSet::new();
        loop {
            self.traffic.connections.set(connections.len() as i64);
            tokio::select! {
                biased;
                () = self.stop.cancelled() => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok(_) if connections.len() >= self.max_connections => _ = self.traffic.turned_away.inc(),
                    Ok((socket, _)) => _ = connections.spawn(self.clone().greet(socket)),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        sleep(Duration::from_millis(250)).await;
                    }
                },
            }
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
        Ok(())
    }

    async fn greet(self, socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        let Some(tls) = &self.tls else { return self.converse(socket).await };
        match timeout(INTRODUCTION, tls.accept(socket)).await {
            Ok(Ok(secured)) => self.converse(secured).await,
            Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
            Err(_) => {}
        }
    }

    async fn converse(self, io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE)
            // A reader that has stopped reading its socket is slow to answer a ping, but is still there.
            .keep_alive_timeout(8 * IDLE)
            .max_concurrent_streams(MAX_REQUESTS_AT_ONCE)
            .max_header_list_size(MAX_HEADER_BYTES);
        let admission = Admission::default();
        let shared = admission.clone();
        let service = self.router.map_request(move |mut request: axum::http::Request<_>| {
            request.extensions_mut().insert(shared.clone());
            request
        });
        let mut connection = pin!(builder.serve_connection(TokioIo::new(io), TowerToHyperService::new(service)));
        tokio::select! {
            _ = &mut connection => return,
            () = self.stop.cancelled() => {}
            () = admission.lapsed() => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(super::FAREWELL, connection).await;
    }
}
