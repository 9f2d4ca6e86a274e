//! One POST: its headers, its signature, and what the reply means.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD, engine::general_purpose::STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, StatusCode, redirect};
use sha2::Sha256;
use url::Url;
use weir_stream::{now_micros, retry_after, secret};

use super::outbox::Parcel;
use crate::SinkOptions;
use crate::fault::{Fault, Outcome, Remedy};

const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Standard Webhooks asks for keys of 24 to 64 bytes.
const SHORTEST_KEY_BYTES: usize = 24;
/// A reply is read so that its connection can be used again, but only this far.
const LONGEST_REPLY_BYTES: usize = 64 << 10;

pub struct Endpoint {
    client: Client,
    url: Url,
    headers: HeaderMap,
    signer: Option<Hmac<Sha256>>,
}

pub fn read_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.context("the URL is not valid\nhelp: give one that starts with http:// or https://")
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue)> {
    // The line may be a secret, so no error quotes it.
    const BAD: &str = "a --header is not valid\nhelp: write it as \"Name: value\", on one line";
    let line = secret::expand(line)?;
    let (name, value) = line.split_once(':').context(BAD)?;
    let name: HeaderName = name.trim().parse().ok().context(BAD)?;
    let is_reserved = ["webhook-", "weir-", "content-length"].iter().any(|start| name.as_str().starts_with(start));
    ensure!(!is_reserved, "weir sets the header {name} itself\nhelp: leave it out");
    let mut value = HeaderValue::from_bytes(value.trim().as_bytes()).ok().context(BAD)?;
    value.set_sensitive(true);
    Ok((name, value))
}

fn signer(secret: &str) -> Result<Hmac<Sha256>> {
    let secret = secret::expand(secret)?;
    let key = STANDARD_NO_PAD.decode(secret.trim().trim_start_matches("whsec_").trim_end_matches('='));
    let key = key.ok().filter(|key| key.len() >= SHORTEST_KEY_BYTES);
    key.and_then(|key| Hmac::new_from_slice(&key).ok()).with_context(|| {
        format!(
            "--signing-secret is not whsec_ and a base64 key of {SHORTEST_KEY_BYTES} bytes or more\n\
             help: make one with: echo whsec_$(openssl rand -base64 32)"
        )
    })
}

impl Endpoint {
    pub fn new(url: &str, options: &SinkOptions) -> Result<Self> {
        let url = read_url(url)?;
        let timeout = Duration::from_secs(options.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into());
        let client = Client::builder().redirect(redirect::Policy::none()).timeout(timeout);
        Ok(Self {
            client: client.user_agent(concat!("weir/", env!("CARGO_PKG_VERSION"))).build()?,
            url,
            headers: options.headers.iter().map(|line| header(line)).collect::<Result<_>>()?,
            signer: options.signing_secret.as_deref().map(signer).transpose()?,
        })
    }

    /// Connects and sends nothing, since a receiver might act on any request.
    pub async fn reach(&self) -> Result<()> {
        // Behind a proxy, a direct connection shows nothing.
        let proxies = [format!("{}_proxy", self.url.scheme()), "all_proxy".into()];
        if std::env::vars_os().any(|(name, _)| proxies.iter().any(|proxy| name.eq_ignore_ascii_case(proxy))) {
            return Ok(());
        }
        let (host, port) = (self.url.host_str().unwrap_or_default(), self.url.port_or_known_default().unwrap_or(0));
        let connected = tokio::net::TcpStream::connect(format!("{host}:{port}")).await;
        connected.map(drop).map_err(|error| anyhow!("{error}\nhelp: check the URL, and start the receiver first"))
    }

    pub async fn post(&self, parcel: &Parcel) -> Outcome {
        let Parcel { id, headers, body } = parcel;
        let time = now_micros() / 1_000_000;
        let mut request = self.client.post(self.url.clone()).header("webhook-id", id).header("webhook-timestamp", time);
        if let Some(signer) = self.signer.clone() {
            let signature = signer.chain_update(format!("{id}.{time}.")).chain_update(body).finalize().into_bytes();
            request = request.header("webhook-signature", format!("v1,{}", STANDARD.encode(signature)));
        }
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let sent = request.headers(self.headers.clone()).body(body.clone()).send().await;
        let mut reply = sent.map_err(|error| Fault::passing(error.without_url().into()))?;
        let status = reply.status();
        if status.is_success() {
            let mut read = 0;
            while let (true, Ok(Some(chunk))) = (read < LONGEST_REPLY_BYTES, reply.chunk().await) {
                read += chunk.len();
            }
            return Ok(());
        }
        // The body is left out, since error pages often repeat the URL.
        let refusal = format!("the receiver answered {status} to {id}");
        if status.is_server_error() || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT) {
            let wait = retry_after(reply.headers()).unwrap_or_default().min(LONGEST_RETRY_AFTER);
            return Err(Fault { remedy: Remedy::Retry(wait), error: anyhow!(refusal) });
        }
        Err(match status.is_redirection() {
            true => anyhow!("{refusal}\nhelp: redirects are not followed, so give the sink the final URL").into(),
            false => anyhow!("{refusal}\nhelp: fix the receiver; `weir sink resume` then sends it again").into(),
        })
    }
}
