//! A gRPC client that follows a stream in the background, and keeps what it is sent.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use weir_client::{Client, EventKind, SubscribeRequest};
use weir_stream::{Cursor, Cut, Digest, Message, StreamId};

/// For the async calls of tests that are not async themselves.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime"));

/// A client of the node at `grpc`, which is `HOST:PORT`.
pub fn client(grpc: &str) -> Client {
    let _inside = RUNTIME.enter();
    Client::new([format!("http://{grpc}")]).expect("a valid address")
}

#[derive(Default)]
pub struct Seen {
    /// The stream as it stands, with invalidations applied.
    pub messages: Vec<Message>,
    pub cuts: Vec<Cut>,
    pub lost_connections: u64,
    /// Why it stopped following.
    pub error: Option<String>,
    /// What each stream's epoch and sequence has named.
    served: HashMap<(StreamId, u64, u64), Digest>,
}

pub struct Follower {
    seen: Arc<Mutex<Seen>>,
    task: JoinHandle<()>,
}

impl Follower {
    pub fn start(grpc: &str, stream: &str) -> Self {
        Self::with(&client(grpc), SubscribeRequest { stream: stream.into(), ..SubscribeRequest::default() })
    }

    pub fn with(client: &Client, request: SubscribeRequest) -> Self {
        let seen = Arc::<Mutex<Seen>>::default();
        let (own, for_retries) = (seen.clone(), seen.clone());
        let mut reader = client.subscribe(request).on_retry(move |_| lock(&for_retries).lost_connections += 1);
        let task = RUNTIME.spawn(async move {
            let error = loop {
                match reader.next().await {
                    Ok(Some(batch)) => batch.events.into_iter().for_each(|event| lock(&own).apply(event)),
                    Ok(None) => return,
                    Err(error) => break error,
                }
            };
            lock(&own).error = Some(error.to_string());
        });
        Self { seen, task }
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        lock(&self.seen)
    }

    /// Waits until it holds the messages whose digest `weir stream info` shows as this.
    #[track_caller]
    pub fn wait_for_digest(&self, digest: &serde_json::Value) {
        crate::wait_for("a client to reach the head", || {
            let seen = self.seen();
            assert_eq!(seen.error, None);
            seen.messages.last().filter(|last| last.digest.to_string() == *digest).map(drop)
        });
    }
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl Seen {
    fn apply(&mut self, event: weir_client::Event) {
        match event.kind {
            EventKind::Data { message, .. } => {
                let Cursor { stream, epoch, .. } = event.cursor.parse().unwrap_or_default();
                if *self.served.entry((stream, epoch, message.sequence)).or_insert(message.digest) != message.digest {
                    self.error = Some(format!("sequence {} of epoch {epoch} has named two messages", message.sequence));
                }
                self.messages.push(message);
            }
            EventKind::Invalidate(cut) => {
                self.messages.truncate(self.messages.partition_point(|message| message.sequence < cut.sequence));
                self.cuts.push(cut);
            }
            _ => {}
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}
