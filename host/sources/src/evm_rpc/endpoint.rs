//! One JSON-RPC request to one endpoint: the calls go out, and each answer is matched to its call by id.

use std::fmt::{Display, Write as _};
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::buffer::Buffer;
use super::health::Health;
use super::hex::{Either, Hash};
use super::refusal::{Cause, Refusal};
use super::transport::{Failure, Response, Transport};

/// A larger reply is parsed away from the threads that serve requests.
const INLINE_PARSE_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Call {
    pub method: &'static str,
    /// JSON, without the brackets.
    pub params: String,
}

impl Call {
    pub fn new(method: &'static str, params: impl Display) -> Self {
        Self { method, params: params.to_string() }
    }

    /// `full` asks for transactions in place of their hashes.
    pub fn block_at(number: u64, full: bool) -> Self {
        Self::new("eth_getBlockByNumber", format_args!(r#""{number:#x}",{full}"#))
    }

    pub fn block_of(hash: Hash, full: bool) -> Self {
        Self::new("eth_getBlockByHash", format_args!(r#""{hash}",{full}"#))
    }

    pub fn block_tagged(tag: &str) -> Self {
        Self::new("eth_getBlockByNumber", format_args!(r#""{tag}",false"#))
    }
}

pub trait Reply: DeserializeOwned + Send + 'static {}

impl<T: DeserializeOwned + Send + 'static> Reply for T {}

/// A result, a null, or an error.
pub type Answer<T> = Result<Option<T>, Refusal>;

#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
struct Envelope<T> {
    #[serde(default)]
    id: Value,
    #[serde(default, deserialize_with = "present")]
    result: Option<Option<T>>,
    error: Option<Value>,
}

/// Tells a null from a missing field.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

type Envelopes<T> = Either<Envelope<T>, Vec<Envelope<T>>>;

/// Why a request gave no answers. The endpoint's health has been told.
pub enum Fault {
    /// The same request is worth making again.
    Wait,
    /// The endpoint failed, perhaps because of what was asked.
    Failed(String),
    /// An error for the request as a whole.
    Refused(Refusal),
}

pub struct Exchange<T> {
    /// By call. `None` is worth asking again.
    pub answers: Vec<Option<Answer<T>>>,
    pub bytes: usize,
}

pub struct Endpoint {
    pub transport: Transport,
    pub health: Mutex<Health>,
    /// Held while it is asked which chain it serves.
    pub verifying: tokio::sync::Mutex<()>,
}

fn encode(calls: &[&Call]) -> String {
    let mut request = String::new();
    for (id, Call { method, params }) in calls.iter().enumerate() {
        let comma = if id == 0 { "" } else { "," };
        let _ = write!(request, r#"{comma}{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":[{params}]}}"#);
    }
    if calls.len() == 1 { request } else { format!("[{request}]") }
}

async fn decode<T: Reply>(body: Buffer) -> anyhow::Result<Envelopes<T>> {
    let is_small = body.len() <= INLINE_PARSE_BYTES;
    let parse = move || Ok(serde_json::from_str(std::str::from_utf8(&body)?)?);
    if is_small { parse() } else { tokio::task::spawn_blocking(parse).await? }
}

impl Endpoint {
    pub async fn exchange<T: Reply>(&self, calls: &[&Call], most_bytes: usize) -> Result<Exchange<T>, Fault> {
        let mut start = self.health.lock().book(calls.iter().map(|call| call.method));
        while start > Instant::now() {
            sleep_until(start).await;
            start = self.health.lock().not_before;
        }
        let sent = Instant::now();
        let fail = |reason: String, wait: Option<Duration>| {
            self.health.lock().fail(sent, reason.clone(), wait);
            Fault::Failed(reason)
        };
        let throttle = |reason: String, wait: Option<Duration>| {
            self.health.lock().throttle(sent, reason, wait);
            Fault::Wait
        };
        let too_large = |text: String| Fault::Refused(Refusal::new(Cause::TooMuch, text));

        let Response { status, retry_after, body } = match self.transport.send(encode(calls), most_bytes).await {
            Ok(response) => response,
            Err(Failure::Unreachable(cause)) => {
                fail(format!("cannot connect: {cause}"), None);
                return Err(Fault::Wait);
            }
            Err(Failure::Silent) => return Err(fail("it timed out".into(), None)),
            Err(Failure::Broken(cause)) => return Err(fail(cause, None)),
            Err(Failure::TooLarge) => return Err(too_large(format!("the reply is over {} MiB", most_bytes >> 20))),
        };
        let bytes = body.len();
        self.health.lock().bytes += bytes as u64;
        if status == StatusCode::TOO_MANY_REQUESTS {
            return Err(throttle(format!("HTTP {status}"), retry_after));
        }
        let refusal = |error| Refusal::of(error, |text| self.transport.scrub(text));
        let envelopes = match decode::<T>(body).await {
            Ok(Either::List(envelopes)) => envelopes,
            Ok(Either::Object(Envelope { error: Some(error), .. })) => match refusal(error) {
                it if it.cause == Cause::Quota => return Err(throttle(it.to_string(), retry_after.or(it.backoff()))),
                it if it.cause == Cause::Unknown && is_outage(status) => {
                    return Err(fail(format!("HTTP {status}: {it}"), retry_after));
                }
                it if calls.len() > 1 => return Err(Fault::Refused(it)),
                it => {
                    self.health.lock().succeed(sent);
                    return Ok(Exchange { answers: vec![Some(Err(it))], bytes });
                }
            },
            Ok(Either::Object(envelope)) => vec![envelope],
            Err(_) if status == StatusCode::PAYLOAD_TOO_LARGE => return Err(too_large(format!("HTTP {status}"))),
            Err(_) if !status.is_success() => return Err(fail(format!("HTTP {status}"), retry_after)),
            Err(error) => {
                return Err(fail(
                    format!("the reply is not valid: {}", self.transport.scrub(&error.to_string())),
                    None,
                ));
            }
        };

        let mut answers: Vec<Option<Answer<T>>> = calls.iter().map(|_| None).collect();
        let (mut quota, mut stray) = (None, None);
        for Envelope { id, result, error } in envelopes {
            let id = id.as_u64().or_else(|| id.as_str()?.parse().ok());
            match (error.map(refusal), id.and_then(|id| answers.get_mut(id as usize))) {
                (Some(it), _) if it.cause == Cause::Quota => quota = Some(it),
                (Some(it), Some(answer)) if it.cause != Cause::Batch || calls.len() == 1 => *answer = Some(Err(it)),
                (Some(it), _) => stray = Some(it),
                (None, Some(answer)) => *answer = result.map(Ok),
                (None, None) => {}
            }
        }
        match (quota, stray) {
            (Some(it), _) => _ = throttle(it.to_string(), retry_after.or(it.backoff())),
            _ if answers.iter().any(Option::is_some) => self.health.lock().succeed(sent),
            (_, Some(it)) => return Err(Fault::Refused(it)),
            _ => return Err(fail(format!("the reply (HTTP {status}) answers no call"), retry_after)),
        }
        Ok(Exchange { answers, bytes })
    }
}

/// Whether the status speaks of the endpoint or the key, and not of the calls.
fn is_outage(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401..=404 | 502..)
}
