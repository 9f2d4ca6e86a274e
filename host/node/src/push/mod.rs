//! The `push` source: events that clients send, one message a request.
//!
//! A request is answered only once it is durable, and is final from then on.
//! Requests that arrive while one commit is syncing share the next.

mod body;
mod keys;

use std::collections::HashMap;

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use weir_sources::{SourceConfig, SourceOptions};
use weir_stream::{Activity, Area, Digest, Mark, Phase, RECORDS_TYPE, Schema, Space, Store, Table, Writer};

pub use body::{Events, MAX_BODY_BYTES};
pub use keys::forget_pruned_keys;

/// How many requests may wait, and so share a commit.
const QUEUE: usize = 1024;
const COMMIT_BYTES: usize = 16 << 20;

pub fn is_push(config: &SourceConfig) -> bool {
    config.specs.iter().any(|spec| spec == "push")
}

/// One table of JSON objects, named like the stream.
pub fn schema(name: &str, config: &SourceConfig) -> Result<Schema> {
    ensure!(
        config.specs.len() == 1 && config.options == SourceOptions::default(),
        "`push` takes no other SPEC and no options"
    );
    // No other store has seen the same requests, so no cursor of another store can fit.
    let seed = Digest::of([&Space::random().key(name.as_bytes())[..]]).to_bytes();
    Ok(Schema { payload_type: RECORDS_TYPE.into(), tables: vec![Table::json(name)], seed, ..Schema::default() })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Receipt {
    Stored(u64),
    /// The same events came earlier with this key.
    Repeated(u64),
    /// Other events came earlier with this key.
    KeyReused(u64),
}

pub struct Request {
    records: Bytes,
    key: Option<Vec<u8>>,
    reply: oneshot::Sender<Receipt>,
}

#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Request>);

impl Inbox {
    pub fn new() -> (Self, mpsc::Receiver<Request>) {
        let (sender, requests) = mpsc::channel(QUEUE);
        (Self(sender), requests)
    }

    /// `None` if the source stopped first.
    pub async fn push(&self, records: Bytes, key: Option<Vec<u8>>) -> Option<Receipt> {
        let (reply, receipt) = oneshot::channel();
        self.0.send(Request { records, key, reply }).await.ok()?;
        receipt.await.ok()
    }
}

pub async fn run(
    store: Store,
    name: String,
    space: Space,
    mut requests: mpsc::Receiver<Request>,
    activity: Activity,
    cancel: CancellationToken,
) -> Result<()> {
    let mut writer = store.stream(&name)?.writer()?;
    activity.enter(Phase::Running);
    let tokio = tokio::runtime::Handle::current();
    weir_stream::blocking(move || {
        while let Some(Some(first)) = tokio.block_on(cancel.run_until_cancelled(requests.recv())) {
            let mut bytes = 0;
            let waiting = std::iter::once(first).chain(std::iter::from_fn(|| requests.try_recv().ok()));
            let mut group = Vec::new();
            for request in waiting.take(QUEUE) {
                bytes += request.records.len();
                group.push(request);
                if bytes >= COMMIT_BYTES {
                    break;
                }
            }
            commit(&store, space, &mut writer, group)?;
        }
        Ok(())
    })
    .await
}

fn commit(store: &Store, space: Space, writer: &mut Writer, group: Vec<Request>) -> Result<()> {
    let mut txn = store.begin();
    let mut replies = Vec::with_capacity(group.len());
    // Under each key: the sequence, then the digest of the events.
    let mut new_keys: HashMap<Vec<u8>, Bytes> = HashMap::new();
    for Request { records, key, reply } in group {
        let keyed = key.map(|key| (space.key(&key), Digest::of([&records[..]])));
        if let Some((key, digest)) = &keyed {
            let earlier =
                new_keys.get(key).cloned().map_or_else(|| store.get(Area::State, key), |new| Ok(Some(new)))?;
            if let Some((sequence, earlier_digest)) = earlier.as_ref().and_then(|value| value.split_first_chunk()) {
                let receipt = if *earlier_digest == digest.0 { Receipt::Repeated } else { Receipt::KeyReused };
                replies.push((reply, receipt(u64::from_be_bytes(*sequence))));
                continue;
            }
        }
        let sequence = writer.append(Mark::of_time(weir_stream::now_micros()), records, Bytes::new())?;
        new_keys.extend(keyed.map(|(key, digest)| (key, [&sequence.to_be_bytes()[..], &digest.0].concat().into())));
        replies.push((reply, Receipt::Stored(sequence)));
    }
    new_keys.into_iter().for_each(|(key, value)| txn.put(Area::State, key, value));
    writer.finalize(u64::MAX, &Mark::default())?;
    writer.stage(&mut txn)?;
    txn.commit()?;
    // A client that has gone can send again with its key.
    replies.into_iter().for_each(|(reply, receipt)| _ = reply.send(receipt));
    Ok(())
}
