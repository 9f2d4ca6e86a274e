//! A client for weir streams.
//!
//! It reconnects, resumes from its cursor, moves between replicas, and checks that
//! sequences have no gaps. What it returns is therefore one unbroken subscription.
//!
//! ```no_run
//! use weir_client::{Client, EventKind, SubscribeRequest};
//!
//! # async fn example() -> Result<(), weir_client::Error> {
//! let client = Client::new(["http://127.0.0.1:7171"])?;
//! let mut reader = client.subscribe(SubscribeRequest { stream: "transfers".into(), ..Default::default() });
//! while let Some(batch) = reader.next().await? {
//!     for event in batch.events {
//!         match event.kind {
//!             EventKind::Data { message, .. } => println!("keep {}", message.sequence),
//!             EventKind::Invalidate(cut) => println!("drop all from {} on", cut.sequence),
//!             _ => {}
//!         }
//!         // Save `event.cursor` with your data, and start from it next time.
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod order;

use std::sync::Arc;
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use weir_stream::pb::streams_client::StreamsClient;
use weir_stream::pb::{InfoRequest, StreamInfo, SubscribeResponse};

use order::OrderCheck;
pub use weir_stream::pb::SubscribeRequest;
pub use weir_stream::pb::subscribe_request::Start;
pub use weir_stream::{EventKind, Root};

/// Room for the largest message, and for its JSON form.
const MAX_RESPONSE_BYTES: usize = 4 * weir_stream::MAX_MESSAGE_BYTES;
/// Servers send a heartbeat every 10 seconds.
const SILENCE: Duration = Duration::from_secs(35);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{0}` is not a node's address\nhelp: write it as http://HOST:PORT")]
    Address(String),
    /// Trying again may help.
    #[error("cannot reach the node: {0}")]
    Unreachable(String),
    /// Trying again would not help. The status has a `weir-reason` trailer.
    #[error("{}", .0.message())]
    Refused(Box<Status>),
    #[error("the server broke the stream protocol: {0}")]
    Protocol(String),
}

impl Error {
    fn is_no_stream(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code() == Code::NotFound)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::Unavailable
            | Code::Unknown
            | Code::Cancelled
            | Code::Internal
            | Code::DeadlineExceeded
            | Code::ResourceExhausted => {
                let mut cause: &dyn std::error::Error = &status;
                while let Some(deeper) = cause.source() {
                    cause = deeper;
                }
                Self::Unreachable(
                    cause.downcast_ref::<Status>().map_or_else(|| cause.to_string(), |status| status.message().into()),
                )
            }
            _ => Self::Refused(Box::new(status)),
        }
    }
}

/// One node, or several that serve the same streams.
#[derive(Clone)]
pub struct Client {
    replicas: Vec<Replica>,
}

#[derive(Clone)]
struct Replica {
    channel: Channel,
    authorization: Option<AsciiMetadataValue>,
}

impl Client {
    /// Connects when first used. It must be called inside a tokio runtime.
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let channel = |url: &str| {
            let endpoint = Endpoint::from_shared(url.to_owned())
                .ok()?
                .connect_timeout(CONNECT_TIMEOUT)
                .http2_adaptive_window(true);
            match endpoint.uri().scheme_str()? {
                "http" => Some(endpoint.connect_lazy()),
                "https" => Some(endpoint.tls_config(ClientTlsConfig::new().with_native_roots()).ok()?.connect_lazy()),
                _ => None,
            }
        };
        let channels = urls
            .into_iter()
            .map(|url| channel(url.as_ref()).ok_or_else(|| Error::Address(weir_stream::secret::redact(url.as_ref()))));
        let clients = channels.map(|channel| channel.map(Self::over)).collect::<Result<Vec<_>, _>>()?;
        clients.into_iter().reduce(Self::or).ok_or(Error::Address(String::new()))
    }

    /// Over a connection that the caller has set up.
    pub fn over(channel: Channel) -> Self {
        Self { replicas: vec![Replica { channel, authorization: None }] }
    }

    /// Adds the replicas of `other`, which keep their own token.
    pub fn or(mut self, other: Self) -> Self {
        self.replicas.extend(other.replicas);
        self
    }

    /// Sends `token` to each replica, as a bearer token. `None` if it has characters that a header cannot.
    pub fn with_token(mut self, token: &str) -> Option<Self> {
        let mut value: AsciiMetadataValue = format!("Bearer {token}").parse().ok()?;
        value.set_sensitive(true);
        self.replicas.iter_mut().for_each(|replica| replica.authorization = Some(value.clone()));
        Some(self)
    }

    pub fn replicas(&self) -> usize {
        self.replicas.len()
    }

    /// Asks each replica in turn until one answers.
    pub async fn info(&self, stream: &str) -> Result<StreamInfo, Error> {
        let mut misses = Vec::new();
        for replica in 0..self.replicas.len() {
            let (mut service, request) = self.call(replica, InfoRequest { stream: stream.into() });
            match within(CONNECT_TIMEOUT, service.info(request)).await {
                Err(error) if matches!(error, Error::Unreachable(_)) || error.is_no_stream() => misses.push(error),
                answer => return Ok(answer?.into_inner()),
            }
        }
        // One that is down may be the one that has the stream.
        Err(misses.into_iter().min_by_key(Error::is_no_stream).unwrap_or(Error::Address(String::new())))
    }

    pub fn subscribe(&self, request: SubscribeRequest) -> Reader {
        Reader {
            client: self.clone(),
            order: OrderCheck::new(&request),
            request,
            connection: None,
            replica: 0,
            lacking: 0,
            backoff: Duration::ZERO,
            on_retry: None,
        }
    }

    fn call<T>(&self, replica: usize, message: T) -> (StreamsClient<Channel>, Request<T>) {
        let Replica { channel, authorization } = self.replicas[replica % self.replicas.len()].clone();
        let mut request = Request::new(message);
        if let Some(value) = authorization {
            request.metadata_mut().insert("authorization", value);
        }
        (StreamsClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES), request)
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T, Error> {
    let silent = |_| Error::Unreachable(format!("it has been silent for {} s", limit.as_secs()));
    Ok(tokio::time::timeout(limit, call).await.map_err(silent)??)
}

#[derive(Debug, Clone)]
pub struct Event {
    pub kind: EventKind,
    /// Resumes just after this event.
    pub cursor: String,
    /// A data event's payload, if the request asked for JSON.
    pub json: String,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub events: Vec<Event>,
    pub roots: Vec<Root>,
}

type OnRetry = Arc<dyn Fn(&Error) + Send + Sync>;

/// A subscription that outlives its connections. After each new one, the `Schema` comes again.
pub struct Reader {
    client: Client,
    request: SubscribeRequest,
    order: OrderCheck,
    connection: Option<Streaming<SubscribeResponse>>,
    replica: usize,
    /// How many replicas in a row have had no such stream.
    lacking: usize,
    backoff: Duration,
    on_retry: Option<OnRetry>,
}

impl Reader {
    /// Calls `notify` each time that a connection is lost or cannot be made.
    pub fn on_retry(self, notify: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_retry: Some(Arc::new(notify)), ..self }
    }

    /// The next events, however many reconnections that takes. `None` once the requested stop
    /// is reached. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Batch>, Error> {
        loop {
            match self.next_or_lost().await {
                Err(error @ Error::Unreachable(_)) => self.on_retry.iter().for_each(|notify| notify(&error)),
                other => return other,
            }
        }
    }

    /// As [`Reader::next`], but a lost connection is an error. The next call makes a new one.
    pub async fn next_or_lost(&mut self) -> Result<Option<Batch>, Error> {
        let mut result = self.receive().await;
        self.lacking = if result.as_ref().is_err_and(Error::is_no_stream) { self.lacking + 1 } else { 0 };
        // A replica that has just started with an empty disk does not have the stream yet.
        if (1..self.client.replicas.len()).contains(&self.lacking) {
            result = result.map_err(|error| Error::Unreachable(error.to_string()));
        }
        match result {
            Ok(_) => self.backoff = Duration::ZERO,
            Err(_) => {
                (self.connection, self.replica) = (None, self.replica + 1);
                // Each replica is tried before the wait grows.
                if self.replica.is_multiple_of(self.client.replicas.len()) {
                    self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
                }
            }
        }
        result
    }

    async fn receive(&mut self) -> Result<Option<Batch>, Error> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => {
                tokio::time::sleep(self.backoff).await;
                let (mut service, request) = self.client.call(self.replica, self.request.clone());
                none.insert(within(CONNECT_TIMEOUT, service.subscribe(request)).await?.into_inner())
            }
        };
        let Some(response) = within(SILENCE, connection.message()).await? else {
            let has_stop =
                self.request.no_follow || self.request.stop_block.is_some() || self.request.stop_sequence.is_some();
            return if has_stop { Ok(None) } else { Err(Error::Unreachable("it ended the stream".into())) };
        };
        let mut events = Vec::with_capacity(response.events.len());
        for event in response.events {
            // A kind from a newer server.
            let Some(mut kind) = event.kind else { continue };
            let json = match &mut kind {
                weir_stream::pb::event::Kind::Data(data) => std::mem::take(&mut data.json),
                _ => String::new(),
            };
            let kind = EventKind::from(kind);
            self.order.accept(&kind).map_err(Error::Protocol)?;
            events.push(Event { kind, cursor: event.cursor, json });
        }
        // Until the first message, the request's own start may still lie ahead of the cursor.
        if let Some(last) = events.last().filter(|last| !last.cursor.is_empty() && self.order.has_started()) {
            self.request.start = Some(Start::Cursor(last.cursor.clone()));
        }
        Ok(Some(Batch { events, roots: response.roots }))
    }
}
