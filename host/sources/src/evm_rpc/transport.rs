//! Carries one request to one URL, over HTTP or a WebSocket, and keeps that URL's secrets out of what it reports.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, redirect};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::{Message, WebSocketConfig};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};
use url::Url;
use weir_stream::{retry_after, secret};

use super::buffer::Buffer;

/// The largest reply that is read.
pub const MAX_REPLY_BYTES: usize = 256 << 20;
/// A reply that trickles in is given this many times the silence that is allowed.
const WHOLE_REPLY_TIMEOUTS: u32 = 10;

pub type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

pub struct Response {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub body: Buffer,
}

pub enum Failure {
    /// Nothing was sent.
    Unreachable(String),
    Silent,
    TooLarge,
    Broken(String),
}

enum Channel {
    Http(reqwest::Client),
    /// Idle sockets. Each carries one request at a time, so a reply needs no routing.
    Sockets(Mutex<Vec<Socket>>),
}

pub struct Transport {
    /// The URL as it may be shown.
    pub label: String,
    url: Url,
    headers: HeaderMap,
    /// Longest first.
    secrets: Vec<String>,
    silence: Duration,
    channel: Channel,
}

pub fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(secret::expand(text)?.trim()).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https" | "ws" | "wss"));
    url.context("an `evm-rpc` URL is not valid\nhelp: start it with http://, https://, ws:// or wss://")
}

/// The headers among `all` that are for this URL.
fn headers_for(url: &Url, urls: &[Url], all: &[String]) -> Result<HeaderMap> {
    const HELP: &str = "help: write --rpc-header 'Name: value', or 'Name@HOST: value' for one host";
    let mut headers = HeaderMap::new();
    for header in all {
        let header = secret::expand(header)?;
        let (name, value) = header.split_once(':').with_context(|| format!("a header has no value\n{HELP}"))?;
        let (name, host) = name.split_once('@').map_or((name, None), |(name, host)| (name, Some(host.trim())));
        let (Ok(name), Ok(mut value)) = (name.trim().parse::<HeaderName>(), value.trim().parse::<HeaderValue>()) else {
            bail!("a header holds characters that HTTP does not allow\n{HELP}");
        };
        let is_for =
            |url: &Url| host.is_none_or(|host| url.host_str().is_some_and(|own| own.eq_ignore_ascii_case(host)));
        ensure!(urls.iter().any(is_for), "header `{name}` names a host that no endpoint has\n{HELP}");
        ensure!(
            host.is_some() || urls.iter().all(|other| other.host() == url.host()),
            "header `{name}` would go to several hosts, and may be a key for one of them\n{HELP}"
        );
        if is_for(url) {
            value.set_sensitive(true);
            headers.append(name, value);
        }
    }
    Ok(headers)
}

/// Every part of a URL or a header that may be a key, as written and decoded.
fn secrets(url: &Url, headers: &HeaderMap) -> Vec<String> {
    let query = url.query().unwrap_or_default().split(['&', '=']);
    let words = headers.values().filter_map(|value| value.to_str().ok()).flat_map(str::split_whitespace);
    let parts = url.path().split('/').chain(query).chain([url.username(), url.password().unwrap_or_default()]);
    let decoded = |part: &str| url::form_urlencoded::parse(part.as_bytes()).map(|(text, _)| text).collect::<String>();
    let mut secrets: Vec<String> = parts.chain(words).flat_map(|part| [part.into(), decoded(part)]).collect();
    secrets.retain(|secret| secret.len() >= 4);
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    secrets
}

impl Transport {
    /// `urls` are all of the source's, this one included.
    pub fn new(url: &Url, urls: &[Url], headers: &[String], silence: Duration) -> Result<Self> {
        let headers = headers_for(url, urls, headers)?;
        let channel = if url.scheme().starts_with("ws") {
            Channel::Sockets(Mutex::default())
        } else {
            let mut http = reqwest::Client::builder()
                .user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")))
                .default_headers(headers.clone())
                // A redirect would carry the headers to another host.
                .redirect(redirect::Policy::none())
                .connect_timeout(silence)
                .read_timeout(silence)
                .timeout(silence * WHOLE_REPLY_TIMEOUTS);
            if url.scheme() == "http" {
                // Loading the system's certificates is slow, and fails where there are none.
                http = http.tls_certs_only([]);
            }
            Channel::Http(http.build().context("cannot set up TLS")?)
        };
        let (label, secrets) = (secret::redact(url.as_str()), secrets(url, &headers));
        Ok(Self { label, url: url.clone(), headers, secrets, silence, channel })
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.channel, Channel::Sockets(_))
    }

    /// Makes text from the provider fit to show.
    pub fn scrub(&self, text: &str) -> String {
        let text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "…"));
        text.replace(char::is_control, " ")
    }

    pub async fn send(&self, request: String, most_bytes: usize) -> Result<Response, Failure> {
        match &self.channel {
            Channel::Http(http) => self.post(http, request, most_bytes).await,
            Channel::Sockets(idle) => {
                let waiting = idle.lock().pop();
                let mut socket = match waiting {
                    Some(socket) => socket,
                    None => self.connect().await.map_err(|error| Failure::Unreachable(error.to_string()))?,
                };
                let reply = timeout(self.silence, ask(&mut socket, request)).await.map_err(|_| Failure::Silent)?;
                let body = reply.map_err(|error| {
                    // The others have been idle for even longer.
                    idle.lock().clear();
                    Failure::Broken(self.scrub(&error.to_string()))
                })?;
                idle.lock().push(socket);
                Ok(Response { status: StatusCode::OK, retry_after: None, body: Buffer(body) })
            }
        }
    }

    async fn post(&self, http: &reqwest::Client, request: String, most_bytes: usize) -> Result<Response, Failure> {
        let failure = |error: reqwest::Error| {
            let (is_connect, is_timeout) = (error.is_connect(), error.is_timeout());
            let cause = self.scrub(&anyhow!(error.without_url()).root_cause().to_string());
            match (is_connect, is_timeout) {
                (true, _) => Failure::Unreachable(cause),
                (_, true) => Failure::Silent,
                _ => Failure::Broken(cause),
            }
        };
        let post = http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(request);
        let mut response = post.send().await.map_err(failure)?;
        let length = response.content_length().unwrap_or_default() as usize;
        if length > most_bytes {
            return Err(Failure::TooLarge);
        }
        let mut body = Buffer::for_reply(length);
        while let Some(chunk) = response.chunk().await.map_err(failure)? {
            if body.len() + chunk.len() > most_bytes {
                return Err(Failure::TooLarge);
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Response { status: response.status(), retry_after: retry_after(response.headers()), body })
    }

    /// Opens a socket of the caller's own.
    pub async fn connect(&self) -> Result<Socket> {
        // The handshake takes the process's provider, which rustls will not guess if two are compiled in.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let open = async {
            let mut request = self.url.as_str().into_client_request()?;
            request.headers_mut().extend(self.headers.clone());
            if !self.url.username().is_empty() || self.url.password().is_some() {
                // reqwest turns a URL's user part into the header, which the handshake does not.
                let http = reqwest::Client::builder().tls_certs_only([]).build()?;
                request.headers_mut().extend(http.get(self.url.clone()).build()?.headers().clone());
            }
            let limit = Some(MAX_REPLY_BYTES);
            let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
            anyhow::Ok(timeout(self.silence, connect_async_with_config(request, Some(config), true)).await??.0)
        };
        open.await.map_err(|error| anyhow!(self.scrub(&error.root_cause().to_string())))
    }
}

/// Sends a request, and returns the next message.
pub async fn ask(socket: &mut Socket, request: String) -> Result<Vec<u8>> {
    socket.send(Message::text(request)).await?;
    receive(socket).await
}

pub async fn receive(socket: &mut Socket) -> Result<Vec<u8>> {
    loop {
        let message = socket.next().await.context("the socket was closed")??;
        if message.is_text() || message.is_binary() {
            return Ok(message.into_data().into());
        }
    }
}
