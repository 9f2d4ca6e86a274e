//! A JSON-RPC proxy on loopback that records calls, and lets a test spoil any call or whole request.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Response};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use super::{RUNTIME, number};

/// A result, or an error object.
pub type Outcome = Result<Value, Value>;

pub fn refusal(code: i64, message: &str) -> Value {
    json!({"code": code, "message": message})
}

#[derive(Debug, Clone, serde::Deserialize)]
pub struct Call {
    pub id: Value,
    pub method: String,
    pub params: Value,
}

impl Call {
    /// The bounds of a ranged `eth_getLogs`, unless it is the sample of one block that comes before a backfill.
    pub fn range(&self) -> Option<(u64, u64)> {
        let filter = &self.params[0];
        let (first, last) = (number(filter.get("fromBlock")?), number(&filter["toBlock"]));
        (first < last || filter.get("topics").is_some()).then_some((first, last))
    }

    pub fn envelope(&self, outcome: Outcome) -> Value {
        match outcome {
            Ok(result) => json!({"jsonrpc": "2.0", "id": self.id, "result": result}),
            Err(error) => json!({"jsonrpc": "2.0", "id": self.id, "error": error}),
        }
    }
}

/// What stands behind a proxy.
pub trait Upstream: Send + 'static {
    fn answer(&self, call: &Call) -> Outcome;
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The body is sent and never ended.
    pub hangs: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl ToString) -> Self {
        Self { status, headers: Vec::new(), body: body.to_string().into(), hangs: false }
    }

    /// An error for a whole request.
    pub fn error(status: u16, error: Value) -> Self {
        Self::new(status, json!({"jsonrpc": "2.0", "id": null, "error": error}))
    }

    /// What `answer` says to each call, in the shape of the request.
    pub fn answering(calls: &[Call], mut answer: impl FnMut(&Call) -> Outcome) -> Self {
        let mut envelopes: Vec<Value> = calls.iter().map(|call| call.envelope(answer(call))).collect();
        Self::new(200, if calls.len() == 1 { envelopes.remove(0) } else { envelopes.into() })
    }
}

type RequestRule<U> = Box<dyn FnMut(&[Call], &U) -> Option<Reply> + Send>;
type CallRule<U> = Box<dyn FnMut(&Call, &U) -> Outcome + Send>;

struct State<U> {
    upstream: U,
    on_request: RequestRule<U>,
    on_call: CallRule<U>,
    calls: Vec<Call>,
    headers: HeaderMap,
}

pub struct Proxy<U> {
    pub url: String,
    state: Arc<Mutex<State<U>>>,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl<U: Upstream> State<U> {
    fn serve(&mut self, headers: HeaderMap, body: &str) -> Reply {
        let calls: Vec<Call> = serde_json::from_str(body)
            .or_else(|_| serde_json::from_str(body).map(|call| vec![call]))
            .expect("a JSON-RPC request");
        self.calls.extend(calls.clone());
        self.headers = headers;
        (self.on_request)(&calls, &self.upstream)
            .unwrap_or_else(|| Reply::answering(&calls, |call| (self.on_call)(call, &self.upstream)))
    }
}

impl<U: Upstream> Proxy<U> {
    pub fn start(upstream: U) -> Self {
        Self::serve(upstream, None)
    }

    /// Speaks HTTPS, if it is given a certificate and its key.
    pub fn serve(upstream: U, identity: Option<Identity>) -> Self {
        let state = Arc::new(Mutex::new(State {
            upstream,
            on_request: Box::new(|_, _| None),
            on_call: Box::new(|call, upstream| upstream.answer(call)),
            calls: Vec::new(),
            headers: HeaderMap::new(),
        }));
        let shared = state.clone();
        let handler = async move |headers: HeaderMap, body: String| {
            let serve = move || shared.lock().expect("no rule has panicked").serve(headers, &body);
            let Reply { status, headers, body, hangs } = tokio::task::spawn_blocking(serve).await.expect("a reply");
            let endless = |body| stream::iter([Ok::<_, Infallible>(body)]).chain(stream::pending());
            let body = if hangs { Body::from_stream(endless(body)) } else { body.into() };
            let response = headers.into_iter().fold(Response::builder(), |it, (name, value)| it.header(name, value));
            response.status(status).body(body).expect("a valid response")
        };
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).expect("a free port");
        let scheme = if identity.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().expect("an address"));
        let mut server = Server::builder().accept_http1(true);
        if let Some(identity) = identity {
            server = server.tls_config(ServerTlsConfig::new().identity(identity)).expect("a certificate");
        }
        let (routes, incoming) = (Router::new().fallback(handler).into(), TcpIncoming::from(listener));
        let server = RUNTIME.spawn(server.add_routes(routes).serve_with_incoming(incoming.with_nodelay(Some(true))));
        Self { url, state, _server: AbortOnDropHandle::new(server) }
    }

    pub fn spec(&self) -> String {
        format!("evm-rpc:{}", self.url)
    }

    /// A rule that may answer a request in place of the upstream.
    pub fn on_request(&self, rule: impl FnMut(&[Call], &U) -> Option<Reply> + Send + 'static) {
        self.lock().on_request = Box::new(rule);
    }

    /// A rule that answers each call of the other requests.
    pub fn on_call(&self, rule: impl FnMut(&Call, &U) -> Outcome + Send + 'static) {
        self.lock().on_call = Box::new(rule);
    }

    pub fn with<R>(&self, change: impl FnOnce(&mut U) -> R) -> R {
        change(&mut self.lock().upstream)
    }

    /// The calls so far whose method starts with `prefix`.
    pub fn calls(&self, prefix: &str) -> Vec<Call> {
        self.lock().calls.iter().filter(|call| call.method.starts_with(prefix)).cloned().collect()
    }

    /// The bounds of each ranged `eth_getLogs` so far.
    pub fn ranges(&self) -> Vec<(u64, u64)> {
        self.calls("eth_getLogs").iter().filter_map(Call::range).collect()
    }

    /// A header of the last request.
    pub fn header(&self, name: &str) -> Option<String> {
        Some(self.lock().headers.get(name)?.to_str().ok()?.into())
    }

    /// Waits until the head has been asked for several more times, and so the present chain has been seen.
    pub fn wait_for_polls(&self) {
        let polls = || self.calls("eth_getBlockByNumber").iter().filter(|call| call.params[0] == "latest").count();
        let before = polls();
        crate::wait_for("more polls", || (polls() > before + 15).then_some(()));
    }

    fn lock(&self) -> MutexGuard<'_, State<U>> {
        self.state.lock().expect("no rule has panicked")
    }
}
