//! Watches the parts over time: their lag and rate, their stalls, and the streams' reorgs.

mod metrics;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use weir_stream::{Order, StreamId};

use crate::command::Kind;
use crate::graph::{Entry, Node, SinkRecord, SourceRecord, report};
pub use metrics::{Traffic, metrics, resident_bytes};

const INTERVAL: Duration = Duration::from_secs(1);
const KEPT_SAMPLES: usize = 300;
const KEPT_REORGS: usize = 50;
/// With less room than this, the store's next flush may fail.
const MIN_FREE_BYTES: u64 = 64 << 20;
const KINDS: [Kind; 3] = [Kind::Source, Kind::Plugin, Kind::Sink];

#[derive(Default)]
pub struct Monitor {
    pub grpc: Traffic,
    pub http: Traffic,
    /// The file of `--config` is not applied yet, so the node may lack its streams.
    pub awaits_config: AtomicBool,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    parts: BTreeMap<(Kind, String), Track>,
    epochs: HashMap<StreamId, u64>,
    reorgs: VecDeque<Value>,
}

struct Track {
    /// Its block and its count of messages.
    place: (Option<u64>, u64),
    /// When it last moved, or had nothing to do.
    moved: Instant,
    is_halted: bool,
    is_stalled: bool,
    samples: VecDeque<Sample>,
}

/// The time in milliseconds, the messages handled so far, and the lag in blocks.
#[derive(Serialize)]
struct Sample(i64, u64, Option<u64>);

/// How a part stands against what it reads.
struct Standing {
    messages: u64,
    lag_blocks: Option<u64>,
    lag_messages: Option<u64>,
    /// Whether it ought to move, if it is running.
    has_work: bool,
    /// How long it may hold work back on purpose.
    buffers_for: Duration,
}

impl Node {
    /// Samples until the node stops. A part that has work and does not move for `patience` is stalled.
    pub fn start_monitor(self: &Arc<Self>, patience: Duration) {
        let node = self.clone();
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            loop {
                if let Err(error) = node.sample(patience) {
                    tracing::debug!("cannot sample the parts: {error:#}");
                }
                tokio::time::sleep(INTERVAL).await;
            }
        }));
    }

    fn standing(&self, kind: Kind, part: &Value) -> Result<Standing> {
        let (name, block) = (part["name"].as_str().unwrap_or_default(), part["block"].as_u64());
        let behind = |head: Option<u64>| head.zip(block).map(|(head, block)| head.saturating_sub(block));
        if kind == Kind::Source {
            let options = SourceRecord::get(&self.store, name)?.config.options;
            let statuses: Vec<_> = self.streams_of(name).iter().map(|stream| stream.status()).collect();
            let head = part["upstream_head"].as_u64().map(|head| head.min(options.to.unwrap_or(u64::MAX)));
            let awaits_plugin = options.detail == Some(weir_sources::Detail::Logs) && statuses.len() == 1;
            let is_chain = statuses.iter().all(|status| status.schema.order() == Order::Block);
            let starts_later =
                statuses.iter().any(|status| head.is_some_and(|head| head < status.schema.first_block()));
            let is_at_end = options.to.is_some() && block >= options.to;
            return Ok(Standing {
                messages: statuses.iter().map(|status| status.length).sum(),
                lag_blocks: behind(head),
                lag_messages: None,
                // A chain goes on, so a source that hears of no block is cut off from it.
                has_work: is_chain && !awaits_plugin && !starts_later && !is_at_end,
                buffers_for: Duration::ZERO,
            });
        }
        let input = part["input"].as_str().or(part["inputs"][0].as_str()).unwrap_or_default();
        let status = self.store.stream(input)?.status();
        let sink = (kind == Kind::Sink).then(|| SinkRecord::get(&self.store, name)).transpose()?;
        let (end, mark) = match sink.as_ref().is_some_and(|sink| weir_sinks::is_final_only(&sink.config)) {
            true => (status.finality.position, &status.finality.mark),
            false => (status.length, &status.progress),
        };
        let position = part["position"].as_u64();
        let lag_messages = position.map(|position| end.saturating_sub(position));
        let flush_seconds = sink.and_then(|sink| sink.config.options.flush_seconds);
        Ok(Standing {
            messages: position.unwrap_or(0),
            lag_blocks: behind(mark.number()),
            lag_messages,
            has_work: lag_messages > Some(0),
            buffers_for: Duration::from_secs(flush_seconds.unwrap_or(0).into()),
        })
    }

    fn sample(&self, patience: Duration) -> Result<()> {
        let now = weir_stream::now_micros() / 1000;
        let mut parts = Vec::new();
        for kind in KINDS {
            for part in self.list(kind)? {
                parts.push((kind, self.standing(kind, &part)?, part));
            }
        }
        let mut seen = self.monitor.seen.lock();
        let mut earlier = std::mem::take(&mut seen.parts);
        for (kind, standing, part) in parts {
            let key = (kind, part["name"].as_str().unwrap_or_default().to_owned());
            let place = (part["block"].as_u64(), standing.messages);
            let (moved, mut samples) = match earlier.remove(&key) {
                Some(track) => (Some(track.moved).filter(|_| track.place == place), track.samples),
                None => (None, VecDeque::new()),
            };
            let state = part["state"].as_str().unwrap_or_default();
            let should_move = matches!(state, "starting" | "retrying") || (state == "running" && standing.has_work);
            let moved = moved.filter(|_| should_move).unwrap_or_else(Instant::now);
            if samples.len() == KEPT_SAMPLES {
                samples.pop_front();
            }
            // A part that has not said where it is would seem to jump there.
            if kind == Kind::Source || standing.lag_messages.is_some() {
                samples.push_back(Sample(now, standing.messages, standing.lag_blocks));
            }
            let is_stalled = moved.elapsed() > patience.saturating_add(standing.buffers_for);
            seen.parts.insert(key, Track { place, moved, is_halted: state == "halted", is_stalled, samples });
        }
        let epochs = std::mem::take(&mut seen.epochs);
        for stream in self.store.streams() {
            let known = stream.status();
            let since = epochs.get(&known.id).copied().unwrap_or(known.epoch);
            let (status, cut) = stream.cut_since(since)?;
            seen.epochs.insert(status.id, status.epoch);
            if let Some(cut) = cut {
                seen.reorgs.push_front(json!({
                    "time": now, "stream": stream.name(), "count": status.epoch - since,
                    "sequence": cut.sequence, "kept_block": cut.kept.number(), "below_final": cut.below_final,
                }));
                seen.reorgs.truncate(KEPT_REORGS);
            }
        }
        Ok(())
    }

    fn free_bytes(&self) -> Option<u64> {
        rustix::fs::statvfs(self.store.path()).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Why the node is not ready.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        problems
            .extend(self.store.failure().map(|error| format!("the store has failed, and needs a restart: {error}")));
        let awaits_config = self.monitor.awaits_config.load(Ordering::SeqCst);
        problems.extend(awaits_config.then(|| "the file of --config is not applied yet".into()));
        let scarce = self.free_bytes().filter(|free| *free < MIN_FREE_BYTES);
        problems.extend(scarce.map(|free| format!("the disk is full: {} MiB are left", free >> 20)));
        for ((kind, name), track) in &self.monitor.seen.lock().parts {
            if track.is_halted {
                problems.push(format!("{kind} `{name}` has halted"));
            } else if track.is_stalled {
                problems.push(format!("{kind} `{name}` has stalled for {} s", track.moved.elapsed().as_secs()));
            }
        }
        problems
    }

    /// Every part's report, with its lag and what the samples tell.
    fn watched_parts(&self) -> Result<Vec<Value>> {
        let mut parts = Vec::new();
        for kind in KINDS {
            for mut part in self.list(kind)? {
                // It may just have been removed.
                let Ok(Standing { messages, lag_blocks, lag_messages, .. }) = self.standing(kind, &part) else {
                    continue;
                };
                let seen = self.monitor.seen.lock();
                let track = seen.parts.get(&(kind, part["name"].as_str().unwrap_or_default().to_owned()));
                let more = json!({
                    "kind": kind, "messages": messages, "lag_blocks": lag_blocks, "lag_messages": lag_messages,
                    "stalled": track.is_some_and(|track| track.is_stalled), "samples": track.map(|track| &track.samples),
                });
                report::merge(&mut part, more);
                parts.push(part);
            }
        }
        Ok(parts)
    }

    /// All that the dashboard shows of the node as a whole.
    pub fn overview(&self) -> Result<Value> {
        let reorgs = self.monitor.seen.lock().reorgs.clone();
        Ok(json!({
            "version": env!("CARGO_PKG_VERSION"),
            "problems": self.problems(),
            "store_bytes": self.store.disk_bytes().ok(),
            "free_bytes": self.free_bytes(),
            "parts": self.watched_parts()?,
            "streams": self.store.streams().iter().map(report::stream).collect::<Value>(),
            "reorgs": reorgs,
        }))
    }
}
