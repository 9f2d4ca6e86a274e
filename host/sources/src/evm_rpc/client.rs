//! A source's endpoints as one: it picks among them, waits out their faults, and checks that each serves the right chain.
//!
//! Endpoints are preferred in the order given. One that fails or lags is passed over for a while.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use weir_stream::Space;

use super::endpoint::{Answer, Call, Endpoint, Fault, Reply};
use super::health::{Condition, Health, Limits, backoff};
use super::identity::{Identity, Verdict};
use super::refusal::{Cause, Refusal};
use super::transport::{MAX_REPLY_BYTES, Transport, parse_url};
use crate::SourceOptions;

/// How often a call is made before an error of unknown cause is believed.
const TRIES: u32 = 3;
/// A reply to a range that can be split is abandoned past this.
const MAX_RANGE_REPLY_BYTES: usize = 24 << 20;

/// An error that trying again will not mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fatal(pub String);

pub struct Answers<T> {
    pub answers: Vec<Answer<T>>,
    /// The endpoint that answered last.
    pub endpoint: usize,
    pub bytes: usize,
}

pub struct Client {
    pub endpoints: Vec<Endpoint>,
    pub limits: Limits,
    pub identity: Mutex<Identity>,
    room: Notify,
}

/// One of an endpoint's places for a request under way.
struct Slot<'a> {
    client: &'a Client,
    index: usize,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.client.endpoints[self.index].health.lock().in_flight -= 1;
        self.client.room.notify_waiters();
    }
}

impl Client {
    pub fn new(urls: &[String], options: &SourceOptions) -> Result<Self> {
        let urls = urls.iter().map(|url| parse_url(url)).collect::<Result<Vec<_>>>()?;
        let limits = Limits {
            concurrency: options.rpc_concurrency.unwrap_or(16),
            batch: options.rpc_batch.unwrap_or(50),
            rate: options.rpc_rate,
        };
        let silence = Duration::from_millis(options.rpc_timeout_ms.unwrap_or(30_000));
        let endpoint = |url| {
            let transport = Transport::new(url, &urls, &options.rpc_header, silence)?;
            Ok(Endpoint { transport, health: Health::new(limits).into(), verifying: Default::default() })
        };
        let endpoints = urls.iter().map(endpoint).collect::<Result<_>>()?;
        Ok(Self { endpoints, limits, identity: Mutex::default(), room: Notify::new() })
    }

    /// The client that a source and its plugins' calls share, so that they keep to one rate limit.
    pub fn shared(urls: &[String], options: &SourceOptions, space: Space) -> Result<Arc<Self>> {
        type Key = (Space, Vec<String>, SourceOptions);
        static CLIENTS: Mutex<Vec<(Key, Weak<Client>)>> = Mutex::new(Vec::new());

        let key = (space, urls.to_vec(), SourceOptions { to: None, ..options.clone() });
        let mut clients = CLIENTS.lock();
        clients.retain(|(_, client)| client.strong_count() > 0);
        if let Some(client) = clients.iter().find(|(known, _)| *known == key).and_then(|(_, client)| client.upgrade()) {
            return Ok(client);
        }
        let client = Arc::new(Self::new(urls, options)?);
        clients.push((key, Arc::downgrade(&client)));
        Ok(client)
    }

    /// One call. A null, a skipped height and a block that the node lacks are all `None`.
    pub async fn get<T: Reply>(&self, call: Call) -> Result<Option<T>> {
        Ok(self.get_all(&[call]).await?.pop().flatten())
    }

    /// As [`Client::get`], for any number of calls.
    pub async fn get_all<T: Reply>(&self, calls: &[Call]) -> Result<Vec<Option<T>>> {
        (self.all(calls).await?.into_iter().zip(calls)).map(|(answer, call)| found(answer, call)).collect()
    }

    /// Any number of calls, in as many requests as it takes.
    pub async fn all<T: Reply>(&self, calls: &[Call]) -> Result<Vec<Answer<T>>> {
        let batches: Vec<_> = calls.chunks(self.batch_size()).map(|calls| self.batch(calls, false)).collect();
        let batches: Vec<_> = stream::iter(batches).buffered(self.limits.concurrency).try_collect().await?;
        Ok(batches.into_iter().flat_map(|batch| batch.answers).collect())
    }

    /// Makes the calls in one request if the endpoint allows, and repeats those that go unanswered.
    /// It waits for as long as endpoints are down, and fails only if none serves the right chain.
    ///
    /// A call that keeps breaking an endpoint which otherwise works is answered [`Cause::TooMuch`].
    /// With `can_split` all of them are, and sooner.
    pub async fn batch<T: Reply>(&self, calls: &[Call], can_split: bool) -> Result<Answers<T>> {
        let most_bytes = if can_split { MAX_RANGE_REPLY_BYTES } else { MAX_REPLY_BYTES };
        let mut answers: Vec<Option<Answer<T>>> = calls.iter().map(|_| None).collect();
        let (mut bytes, mut last) = (0, 0);
        let (mut failures, mut doubts, mut most_calls) = (0, 0, usize::MAX);
        while answers.iter().any(Option::is_none) {
            let slot = self.acquire().await?;
            let endpoint = &self.endpoints[slot.index];
            last = slot.index;
            let size = endpoint.health.lock().batch.min(most_calls);
            let open: Vec<usize> = (0..calls.len()).filter(|&index| answers[index].is_none()).take(size).collect();
            let request: Vec<&Call> = open.iter().map(|&index| &calls[index]).collect();
            let outcome = endpoint.exchange::<T>(&request, most_bytes).await;
            drop(slot);
            let has_failed = matches!(endpoint.health.lock().condition, Condition::Failing(_));
            if has_failed {
                // The one that takes over may have stood idle since it was last checked.
                self.distrust();
            }

            let refusal = match outcome {
                Ok(exchange) => {
                    bytes += exchange.bytes;
                    let mut has_doubt = false;
                    for (index, answer) in open.into_iter().zip(exchange.answers) {
                        let is_doubtful = doubts + 1 < TRIES && matches!(&answer, Some(Err(it)) if self.may_pass(it));
                        has_doubt |= is_doubtful;
                        answers[index] = answer.filter(|_| !is_doubtful);
                    }
                    if has_doubt {
                        self.shun(last);
                        sleep(backoff(doubts)).await;
                        doubts += 1;
                    }
                    continue;
                }
                Err(Fault::Wait) => continue,
                Err(Fault::Failed(reason)) => {
                    failures += 1;
                    if failures < TRIES - u32::from(can_split) {
                        continue;
                    } else if !can_split && open.len() > 1 {
                        // Some endpoints turn a batch away with no JSON-RPC error.
                        endpoint.health.lock().set_batch(open.len() / 2);
                        continue;
                    }
                    Refusal::new(Cause::TooMuch, reason)
                }
                Err(Fault::Refused(refusal)) => refusal,
            };
            match refusal.cause {
                Cause::TooMuch if can_split => open.into_iter().for_each(|at| answers[at] = Some(Err(refusal.clone()))),
                _ if open.len() == 1 => answers[open[0]] = Some(Err(refusal)),
                Cause::Batch | Cause::Unknown | Cause::NoMethod => endpoint.health.lock().set_batch(open.len() / 2),
                // It is about one of the calls, and halving finds which.
                _ => most_calls = open.len() / 2,
            }
        }
        Ok(Answers { answers: answers.into_iter().flatten().collect(), endpoint: last, bytes })
    }

    fn may_pass(&self, refusal: &Refusal) -> bool {
        refusal.cause == Cause::Unknown || (refusal.cause == Cause::NoState && self.endpoints.len() > 1)
    }

    /// The endpoint to use now: the first that may be asked and is not shunned, or else the one that is soonest so.
    pub fn leader(&self) -> usize {
        let now = Instant::now();
        let rank = |(_, endpoint): &(usize, &Endpoint)| {
            let health = endpoint.health.lock();
            let is_broken = health.trouble().is_some() && health.shunned_until > now;
            (health.not_before.max(now), is_broken, health.shunned_until.max(now))
        };
        self.endpoints.iter().enumerate().min_by_key(rank).map_or(0, |(index, _)| index)
    }

    pub fn batch_size(&self) -> usize {
        self.endpoints[self.leader()].health.lock().batch
    }

    /// Prefers the other endpoints for a while, since this one lacks something that it should have.
    pub fn shun(&self, endpoint: usize) {
        self.endpoints[endpoint].health.lock().shun();
    }

    /// Has every endpoint show again which chain it serves, before its next request.
    pub fn distrust(&self) {
        self.endpoints.iter().for_each(|endpoint| endpoint.health.lock().is_verified = false);
    }

    async fn acquire(&self) -> Result<Slot<'_>> {
        loop {
            let room = self.room.notified();
            if let Some(reason) = self.every(|health| match &health.condition {
                Condition::Refused(reason) => Some(reason),
                _ => None,
            }) {
                bail!(Fatal(format!("{reason}\n{}", super::identity::HELP)));
            }
            let index = self.leader();
            let endpoint = &self.endpoints[index];
            let (not_before, is_verified) = {
                let mut health = endpoint.health.lock();
                if health.is_verified && health.has_room() && health.not_before <= Instant::now() {
                    health.in_flight += 1;
                    return Ok(Slot { client: self, index });
                }
                (health.not_before, health.is_verified)
            };
            if not_before > Instant::now() {
                sleep_until(not_before).await;
            } else if is_verified {
                room.await;
            } else {
                let _alone = endpoint.verifying.lock().await;
                let is_due = |health: &Health| !health.is_verified && health.not_before <= Instant::now();
                if is_due(&endpoint.health.lock()) {
                    self.verify(index).await;
                }
            }
        }
    }

    /// Asks an endpoint which chain it serves, and records the outcome in its health.
    pub async fn verify(&self, index: usize) -> Verdict {
        let endpoint = &self.endpoints[index];
        let verdict = super::identity::verify(endpoint, &self.identity).await;
        match &verdict {
            Verdict::Right => endpoint.health.lock().is_verified = true,
            Verdict::Wrong(reason) => endpoint.health.lock().refuse(reason.clone()),
            Verdict::Unknown => {}
        }
        verdict
    }

    /// Why no endpoint works, if none does.
    pub fn trouble(&self) -> Option<String> {
        self.every(Health::trouble)
    }

    fn every(&self, reason: impl Fn(&Health) -> Option<&str>) -> Option<String> {
        let describe = |it: &Endpoint| Some(format!("{}: {}", it.transport.label, reason(&it.health.lock())?));
        Some(self.endpoints.iter().map(describe).collect::<Option<Vec<_>>>()?.join("; "))
    }

    pub fn report(&self) -> Value {
        self.endpoints.iter().map(|endpoint| endpoint.health.lock().report(&endpoint.transport.label)).collect()
    }
}

/// See [`Client::get`].
pub fn found<T>(answer: Answer<T>, call: &Call) -> Result<Option<T>> {
    match answer {
        Err(Refusal { cause: Cause::SkippedHeight | Cause::NoBlock, .. }) => Ok(None),
        other => other.with_context(|| format!("{}({:.80}) failed", call.method, call.params)),
    }
}
