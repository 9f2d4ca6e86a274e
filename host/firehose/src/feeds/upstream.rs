//! `firehose:` reads another Firehose endpoint.
//!
//! It reconnects from the last cursor. After a restart it asks from the first block that is not final,
//! which works with any endpoint, and shows the fork tree whatever changed meanwhile.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::time::timeout;
use tonic::codec::CompressionEncoding;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{ClientTlsConfig, Endpoint};
use tonic::{Code, Status, Streaming};
use url::Url;
use weir_chain::evm;
use weir_stream::{MAX_MESSAGE_BYTES, secret};

use super::{Outlet, Probe, Ready};
use crate::Block;
use crate::block::hash_of;
use crate::cursor::Cursor;
use crate::pb::firehose::stream_client::StreamClient;
use crate::pb::firehose::{ForkStep, Request, Response};
use crate::server::STREAM_HEADER;

const DEFAULT_IDLE_TIME: Duration = Duration::from_secs(60);
const PROBE_TIME: Duration = Duration::from_secs(15);
const WINDOW_BYTES: u32 = 16 << 20;

/// Endpoints are usually written as `host:443`.
fn with_scheme(url: &str) -> String {
    if url.contains("://") { url.into() } else { format!("https://{url}") }
}

pub(super) fn describe(url: &str) -> String {
    secret::redact(&with_scheme(url))
}

pub(super) struct Upstream {
    endpoint: Box<Endpoint>,
    shown: String,
    headers: MetadataMap,
    secrets: Vec<String>,
    compression: Option<CompressionEncoding>,
    idle: Duration,
}

/// Why a call ended.
enum Ended {
    Status(Status),
    Halt(anyhow::Error),
}

impl Upstream {
    pub fn new(url: &str) -> Result<Self> {
        const HELP: &str = "help: write firehose:https://HOST:PORT?token=${TOKEN}, or http:// for no TLS";
        let url = with_scheme(&secret::expand(url)?);
        let shown = secret::redact(&url);
        let url = Url::parse(&url).map_err(|error| anyhow!("the endpoint is not a URL: {error}\n{HELP}"))?;
        let is_bare = url.username().is_empty() && url.password().is_none() && url.path() == "/";
        ensure!(matches!(url.scheme(), "http" | "https") && is_bare, "{shown} is not a gRPC endpoint\n{HELP}");
        let mut endpoint = Endpoint::from_shared(url.origin().ascii_serialization())?
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        if url.scheme() == "https" {
            endpoint = endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?;
        }
        let (headers, secrets) = (MetadataMap::new(), Vec::new());
        let mut upstream =
            Self { endpoint: endpoint.into(), shown, headers, secrets, compression: None, idle: DEFAULT_IDLE_TIME };
        // Tokens may have a `+`, which a query would otherwise turn into a space.
        let query = url.query().unwrap_or_default().replace('+', "%2B");
        url::form_urlencoded::parse(query.as_bytes())
            .try_for_each(|(name, value)| upstream.set(&name, value.trim()))?;
        Ok(upstream)
    }

    fn set(&mut self, option: &str, value: &str) -> Result<()> {
        let mut header = |name: &'static str, text: &str| {
            let mut text: AsciiMetadataValue =
                text.parse().ok().with_context(|| format!("`{option}` is not plain text"))?;
            text.set_sensitive(true);
            self.headers.insert(name, text);
            anyhow::Ok(())
        };
        match (option, value) {
            ("token", _) => header("authorization", &format!("Bearer {value}"))?,
            ("api_key", _) => header("x-api-key", value)?,
            ("stream", _) => header(STREAM_HEADER, value)?,
            ("compression", "gzip") => self.compression = Some(CompressionEncoding::Gzip),
            ("compression", "zstd") => self.compression = Some(CompressionEncoding::Zstd),
            ("compression", "none") => self.compression = None,
            ("idle_seconds", _) if let Ok(seconds @ 1..) = value.parse::<u32>() => {
                self.idle = Duration::from_secs(seconds.into());
            }
            _ => bail!(
                "the endpoint's URL has an option that is unknown, or a wrong value\n\
                 help: use token, api_key, stream, compression (gzip, zstd or none) or idle_seconds"
            ),
        }
        if matches!(option, "token" | "api_key") && !value.is_empty() {
            self.secrets.push(value.into());
        }
        Ok(())
    }

    /// An endpoint may repeat the token in its error.
    fn explain(&self, status: &Status) -> anyhow::Error {
        let message = self.secrets.iter().fold(status.message().to_owned(), |text, secret| text.replace(secret, "…"));
        let help = match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => {
                "\nhelp: add ?token=${TOKEN} or ?api_key=${KEY} to the URL"
            }
            _ => "",
        };
        anyhow!("{}: {:?}: {message}{help}", self.shown, status.code())
    }

    async fn call(&self, request: Request) -> Result<Streaming<Response>, Status> {
        let channel = self.endpoint.connect().await.map_err(|error| {
            Status::unavailable(format!("cannot connect: {}", anyhow::Error::from(error).root_cause()))
        })?;
        let mut client = StreamClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES + 4096);
        // Some endpoints compress if the client accepts that, and some if its request was.
        if let Some(encoding) = self.compression {
            client = client.accept_compressed(encoding).send_compressed(encoding);
        }
        let mut request = tonic::Request::new(request);
        *request.metadata_mut() = self.headers.clone();
        Ok(client.blocks(request).await?.into_inner())
    }

    pub async fn probe(&self, from: Option<u64>) -> Result<Probe> {
        let start_block_num = from.map_or(-1, |from| from.min(i64::MAX as u64) as i64);
        let mut has_answered = false;
        let first = async {
            let mut responses = self.call(Request { start_block_num, ..Request::default() }).await?;
            has_answered = true;
            responses.message().await
        };
        match timeout(PROBE_TIME.min(self.idle), first).await {
            Ok(Ok(Some(response))) => Ok(Ready::new(block_of(response)?).with_context(|| self.shown.clone())?.probe()),
            Ok(Err(status)) => Err(self.explain(&status)),
            // The start lies in the future.
            _ if has_answered || from.is_some() => Ok(Probe::before_blocks(evm::PAYLOAD_TYPE)),
            _ => {
                bail!("{} does not answer\nhelp: check the address, and whether it is http:// or https://", self.shown)
            }
        }
    }

    pub async fn run(self, outlet: &Outlet) -> Result<()> {
        let (mut cursor, mut delay) = (String::new(), Duration::ZERO);
        loop {
            let before = cursor.clone();
            let Err(ended) = self.follow(outlet, &mut cursor).await;
            let status = match ended {
                Ended::Halt(error) => return Err(error.context(self.shown)),
                Ended::Status(status) => status,
            };
            match status.code() {
                // The endpoint has lost track of that cursor's fork.
                Code::InvalidArgument if !cursor.is_empty() => cursor.clear(),
                Code::InvalidArgument
                | Code::Unauthenticated
                | Code::PermissionDenied
                | Code::Unimplemented
                | Code::OutOfRange
                | Code::FailedPrecondition => return Err(self.explain(&status)),
                _ if cursor != before => delay = Duration::ZERO,
                _ => {}
            }
            outlet.retry(self.explain(&status), &mut delay).await;
        }
    }

    async fn follow(&self, outlet: &Outlet, cursor: &mut String) -> Result<std::convert::Infallible, Ended> {
        let follower = &outlet.follower;
        let start = follower.first_open_block();
        let request = Request { start_block_num: start as i64, cursor: cursor.clone(), ..Request::default() };
        let silent = |_| Ended::Status(Status::deadline_exceeded(format!("it has been silent for {:?}", self.idle)));
        let mut responses = timeout(self.idle, self.call(request)).await.map_err(silent)?.map_err(Ended::Status)?;
        let mut has_undone_tip = false;
        loop {
            let response = timeout(self.idle, responses.message()).await.map_err(silent)?.map_err(Ended::Status)?;
            let response = response.ok_or_else(|| Ended::Status(Status::unavailable("it ended the stream")))?;
            let (next_cursor, step) = (response.cursor.clone(), response.step());
            let take = async {
                let block = block_of(response)?;
                let (number, hash) = (block.place.num, hash_of(&block.place.id));
                if step == ForkStep::StepUndo {
                    has_undone_tip |= follower.tip().is_some_and(|tip| tip.hash == hash);
                    return Ok(());
                }
                let is_start = cursor.is_empty() && follower.tip().is_none();
                ensure!(
                    !is_start || block.place.parent_num < start || number == start,
                    "its blocks start at {number}, after block {start}\nhelp: pass --from {number}"
                );
                outlet.push(Ready::new(block)?).await?;
                // The endpoint has left our branch, though its new one may be no longer.
                if std::mem::take(&mut has_undone_tip) {
                    follower.choose(&hash)?;
                }
                Ok(())
            };
            take.await.map_err(Ended::Halt)?;
            *cursor = next_cursor;
        }
    }
}

fn block_of(response: Response) -> Result<Block> {
    let is_final = response.step() == ForkStep::StepFinal;
    let lib = response.cursor.parse::<Cursor>().ok().map(|cursor| cursor.lib.number);
    let payload = response.block.context("a response has no block")?;
    let mut block = match response.metadata {
        Some(place) => Block { place, payload },
        None if payload.type_name() == evm::PAYLOAD_TYPE => Block::ethereum(payload.value, lib)?,
        None => bail!("the endpoint is too old to send metadata, which a `{}` needs", payload.type_name()),
    };
    let place = &mut block.place;
    place.lib_num = if is_final { place.num } else { place.lib_num.max(lib.unwrap_or(0)) };
    Ok(block)
}
