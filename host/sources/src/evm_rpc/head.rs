//! Keeps up with the chain's head and its finality, by polling and by `newHeads`.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use weir_stream::{Activity, Phase};

use super::client::{Client, Fatal};
use super::endpoint::Call;
use super::health::backoff;
use super::json::Header;
use super::refusal::Cause;
use super::transport::{self, Transport};
use crate::SourceOptions;

const DEFAULT_FINALITY_DEPTH: u64 = 256;
/// While the head stands still, finality is read once in this many polls.
const IDLE_FINALITY_POLLS: u32 = 10;
const OVERDUE_FINALITY_POLLS: u32 = 15;
/// While `newHeads` works, polling is only a safety net, and this many times slower.
const SUBSCRIBED_SLOWDOWN: u32 = 10;
/// An endpoint whose head stands still for this many polls makes way for another.
const STALL_POLLS: u32 = 30;
/// A tag that has never worked is tried again once in this many polls.
const MISSING_TAG_POLLS: u32 = 300;
const QUIET_SOCKET: Duration = Duration::from_secs(300);
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub struct Head {
    pub header: Header,
    /// It was read before the head, and is not above it.
    pub final_number: Option<u64>,
}

pub struct Watcher<'a> {
    client: &'a Client,
    options: &'a SourceOptions,
    pub heads: watch::Sender<Option<Head>>,
    /// The newest block that is stored. An endpoint below it is behind.
    stored: u64,
    announced: Notify,
    subscriptions: Mutex<usize>,
    error: Mutex<Option<String>>,
}

impl<'a> Watcher<'a> {
    pub fn new(client: &'a Client, options: &'a SourceOptions, stored: u64) -> Self {
        let heads = watch::Sender::new(None);
        Self { client, options, heads, stored, announced: Notify::new(), subscriptions: 0.into(), error: None.into() }
    }

    /// Returns only if no endpoint serves the chain.
    pub async fn run(&self, activity: &Activity) -> anyhow::Error {
        let sockets = self.client.endpoints.iter().map(|it| &it.transport).filter(|it| it.is_socket());
        let report = async {
            loop {
                self.report(activity);
                sleep(REPORT_INTERVAL).await;
            }
        };
        tokio::select! {
            error = self.poll(activity) => error,
            (_, never) = async { tokio::join!(join_all(sockets.map(|socket| self.listen(socket))), report) } => never,
        }
    }

    pub fn report(&self, activity: &Activity) {
        let head = *self.heads.borrow();
        let error = self.client.trouble().or_else(|| self.error.lock().clone());
        activity.update(|report| {
            if let (Some(error), None) = (&error, &report.error) {
                tracing::warn!("no RPC endpoint works, and weir keeps trying: {error}");
            }
            report.state = match (&error, head) {
                (Some(_), _) => Phase::Retrying,
                (None, Some(_)) => Phase::Running,
                (None, None) => Phase::Starting,
            };
            report.error = error;
            report.upstream_head = head.map(|head| head.header.number.0);
            report.detail.insert("endpoints".into(), self.client.report());
        });
    }

    async fn poll(&self, activity: &Activity) -> anyhow::Error {
        let interval = Duration::from_millis(self.options.rpc_poll_ms.unwrap_or(1000));
        let (mut tag, mut tag_read) = (None, None::<Instant>);
        let (mut highest, mut moved, mut faults, mut passed_over) = (self.stored, Instant::now(), 0, 0);
        let mut is_announced = false;
        loop {
            let read = async {
                let wait = match tag {
                    None => interval * MISSING_TAG_POLLS,
                    Some(_) if Some(moved) > tag_read => interval,
                    Some(_) => interval * IDLE_FINALITY_POLLS,
                };
                // An announced block does not wait for finality to be read, unless that is long overdue.
                let wait = if is_announced { wait.max(interval * OVERDUE_FINALITY_POLLS) } else { wait };
                if self.options.confirmations.is_none() && tag_read.is_none_or(|at| at.elapsed() >= wait) {
                    tag = self.read_tag().await?.or(tag);
                    tag_read = Some(Instant::now());
                }
                let mut latest = self.client.batch::<Header>(&[Call::block_tagged("latest")], false).await?;
                match latest.answers.pop() {
                    Some(Ok(Some(header))) => Ok((header, latest.endpoint)),
                    Some(Err(refusal)) => bail!("cannot read the head: {refusal}"),
                    _ => bail!("the endpoint has no latest block"),
                }
            };
            let (header, endpoint) = match read.await {
                Ok(found) => found,
                Err(error) if error.is::<Fatal>() => return error,
                Err(error) => {
                    *self.error.lock() = Some(format!("{error:#}"));
                    self.client.shun(self.client.leader());
                    sleep(backoff(faults)).await;
                    faults += 1;
                    continue;
                }
            };
            (faults, *self.error.lock()) = (0, None);
            let (number, before) = (header.number.0, *self.heads.borrow());
            let is_stalled =
                before.is_some_and(|head| head.header == header) && moved.elapsed() > interval * STALL_POLLS;
            if number < highest || is_stalled {
                self.client.shun(endpoint);
            }
            // A head that has fallen is believed only after the other endpoints have had their turn.
            if number < highest && passed_over + 1 < self.client.endpoints.len() {
                passed_over += 1;
                continue;
            }
            passed_over = 0;
            if before.map(|head| head.header) != Some(header) {
                moved = Instant::now();
            }
            if before.is_some_and(|head| number < head.header.number.0) {
                // A dev chain that was reset looks like lag.
                self.client.distrust();
            }
            highest = highest.max(number);
            let head = Some(Head { header, final_number: self.finality(tag, number) });
            if head != before {
                self.heads.send_replace(head);
                self.report(activity);
            }
            // A new head usually moves finality, which the next poll reads.
            let can_rest = *self.subscriptions.lock() > 0 && Some(moved) <= tag_read;
            let rest = interval * if can_rest { SUBSCRIBED_SLOWDOWN } else { 1 };
            is_announced = timeout(rest, self.announced.notified()).await.is_ok();
        }
    }

    /// The `finalized` block's number, if the endpoint has that tag.
    async fn read_tag(&self) -> Result<Option<u64>> {
        let mut answers = self.client.all::<Header>(&[Call::block_tagged("finalized")]).await?;
        match answers.pop() {
            // An outage says nothing about the tag, and a depth in its place could make blocks final too soon.
            Some(Err(refusal)) if refusal.cause == Cause::TooMuch => {
                bail!("cannot read the finalized block: {refusal}")
            }
            answer => Ok(answer.and_then(|answer| answer.ok()?).map(|header| header.number.0)),
        }
    }

    fn finality(&self, tag: Option<u64>, head: u64) -> Option<u64> {
        let by_depth = head.checked_sub(self.options.finality_depth.unwrap_or(DEFAULT_FINALITY_DEPTH));
        match (self.options.confirmations, tag) {
            (Some(depth), _) => head.checked_sub(depth),
            // Some nodes answer with the genesis block for ever.
            (None, Some(0)) => by_depth.or(Some(0)),
            (None, Some(number)) if number <= head => Some(number),
            // There is no tag, or the head is from a node that is behind, and may be an orphan.
            (None, _) => by_depth,
        }
    }

    /// An announcement only hastens the next poll, so that the head has one source.
    async fn listen(&self, transport: &Transport) -> Infallible {
        let mut faults = 0;
        loop {
            let Err(error) = self.subscribe(transport, &mut faults).await;
            tracing::debug!("newHeads from {} ended: {}", transport.label, transport.scrub(&error.to_string()));
            sleep(backoff(faults)).await;
            faults += 1;
        }
    }

    async fn subscribe(&self, transport: &Transport, faults: &mut u32) -> Result<Infallible> {
        const REQUEST: &str = r#"{"jsonrpc":"2.0","id":0,"method":"eth_subscribe","params":["newHeads"]}"#;
        let mut socket = transport.connect().await?;
        let reply = timeout(QUIET_SOCKET, transport::ask(&mut socket, REQUEST.into())).await??;
        if serde_json::from_slice::<serde_json::Value>(&reply)?["result"].is_null() {
            return Err(anyhow!("the subscription was refused"));
        }
        *self.subscriptions.lock() += 1;
        let error = loop {
            self.announced.notify_one();
            match timeout(QUIET_SOCKET, transport::receive(&mut socket)).await {
                Ok(Ok(_)) => *faults = 0,
                Ok(Err(error)) => break error,
                Err(silence) => break silence.into(),
            }
        };
        *self.subscriptions.lock() -= 1;
        self.announced.notify_one();
        Err(error)
    }
}
