//! An HTTP server that keeps what webhooks and functions post to it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::response::AppendHeaders;
use bytes::Bytes;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::{free_port, wait_for};

#[derive(Debug, Clone)]
pub struct Request {
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at: Instant,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("a JSON body")
    }
}

#[derive(Clone, Copy)]
pub enum Reply {
    Status(u16),
    With(u16, &'static str, &'static str),
    /// It takes the request, and never answers.
    Hang,
}

#[derive(Default)]
struct Log {
    requests: Vec<Request>,
    script: VecDeque<Reply>,
}

pub struct Receiver {
    port: u16,
    log: Arc<Mutex<Log>>,
    server: Option<Runtime>,
}

impl Receiver {
    pub fn start() -> Self {
        let mut receiver = Self { port: free_port(), log: Arc::default(), server: None };
        receiver.restart();
        receiver
    }

    /// Drops every connection, and refuses new ones.
    pub fn stop(&mut self) {
        self.server = None;
    }

    pub fn restart(&mut self) {
        self.stop();
        let log = self.log.clone();
        let answer = async move |headers: HeaderMap, body: Bytes| {
            let reply = {
                let mut log = log.lock().expect("the log");
                log.requests.push(Request { headers, body, at: Instant::now() });
                log.script.pop_front().unwrap_or(Reply::Status(204))
            };
            let (status, header) = match reply {
                Reply::Status(status) => (status, None),
                Reply::With(status, name, value) => (status, Some((name, value))),
                Reply::Hang => std::future::pending().await,
            };
            (StatusCode::from_u16(status).expect("a status"), AppendHeaders(header))
        };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.expect("a runtime");
        let listener = wait_for("the port", || runtime.block_on(TcpListener::bind(("127.0.0.1", self.port))).ok());
        runtime.spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        self.server = Some(runtime);
    }

    /// Its path stands for a key, which must never be shown.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/SECRET", self.port)
    }

    /// The next replies. After them it answers 204.
    pub fn script(&self, replies: &[Reply]) {
        self.log.lock().expect("the log").script = replies.iter().copied().collect();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.log.lock().expect("the log").requests.clone()
    }

    /// One stream's requests without repeats. A repeat must follow its original at once, and have the same body.
    pub fn distinct(&self, stream: &str) -> Vec<Request> {
        let mut requests = self.requests();
        requests.retain(|request| request.header("weir-stream") == stream);
        requests.dedup_by(|a, b| a.header("webhook-id") == b.header("webhook-id") && a.body == b.body);
        let ids: std::collections::HashSet<_> = requests.iter().map(|request| request.header("webhook-id")).collect();
        assert_eq!(ids.len(), requests.len(), "an id came back later, or with another body");
        requests
    }
}
