//! The one loop that feeds every sink: batching, retries and status.
//!
//! After any fault it connects afresh and resumes from the destination's own cursor,
//! so a retry and a restart are the same path.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use weir_stream::{Area, Cursor, Error, Event, EventKind, Options, Parts, Phase, Start, Status};

use crate::backoff::Backoff;
use crate::config::Kind;
use crate::fault::{Fault, Outcome, Remedy, halt};
use crate::sink::{self, Batch, Pace, Sink, Written};
use crate::tables::tabulate_blocks;
use crate::{Context, is_closed_pipe};

/// How long a cancelled sink may take to finish its write. Cutting one short loses nothing.
const GRACE: Duration = Duration::from_secs(5);

/// Delivers the stream until it is cancelled, or all through the stop block is flushed.
/// Passing faults are retried, so an error means that the sink has halted.
pub async fn run(cx: Context) -> Result<()> {
    let mut driver =
        Driver { cx: &cx, committed: None, buffered: None, backoff: Backoff::default(), most_events: usize::MAX };
    let overdue = async {
        cx.cancel.cancelled().await;
        sleep(GRACE).await;
    };
    tokio::select! {
        outcome = driver.persist() => match outcome {
            Err(fault) if !is_closed_pipe(&fault.error) => Err(fault.in_doing("cannot write to", &cx)),
            _ => Ok(()),
        },
        () = overdue => Ok(()),
    }
}

/// Refuses a range that the stream lacks, and a destination that holds another stream's data.
pub(crate) fn check_cursor(cx: &Context, cursor: Option<Cursor>) -> Outcome {
    let options = options(cx, sink::kind(cx)?, cursor)?;
    match cx.stream.subscribe(Options { batch_bytes: 0, parts: Parts::View, ..options }).and_then(|mut it| it.poll()) {
        // The way out of this one is `sink reset`, for which the sink must exist.
        Ok(_) | Err(Error::FinalityRevoked { .. }) => Ok(()),
        Err(error) => Err(unreadable(cx, error)),
    }
}

fn options(cx: &Context, kind: Kind, cursor: Option<Cursor>) -> Result<Options> {
    let status = cx.stream.status();
    let (first, parts) = if kind == Kind::Null { (status.first, Parts::View) } else { (0, Parts::All) };
    let first = cx.config.options.from_sequence.unwrap_or(first);
    // Blocks that were fetched as logs alone are stored with no payload, which their own filter rebuilds.
    let logs = status.schema.coverage.as_ref().filter(|coverage| coverage.detail == "logs");
    let filter = match (logs, weir_chain::chain(&status.schema.payload_type)) {
        (Some(coverage), Some(chain)) => Some(chain.client_filter(&coverage.filter, &status.schema)?),
        _ => None,
    };
    Ok(Options {
        start: cursor.map_or(Start::Sequence(first), Start::Cursor),
        stop_block: cx.stop_block,
        final_only: cx.config.options.is_final_only(kind),
        parts,
        filter,
        ..Options::default()
    })
}

/// A cursor from another node may be ahead, and the subscription then waits for the stream to reach it.
/// This ends a wait that cannot succeed.
fn check_wait(cx: &Context, cursor: &Cursor, status: &Status) -> Outcome {
    let (Some(wanted), Some(reached)) = (cursor.finality.mark.number(), status.progress.number()) else {
        return Ok(());
    };
    match cx.stop_block {
        _ if cursor.stream == status.id => Ok(()),
        // Until it is final there, the stream may only be on a fork.
        _ if status.finality.mark.number() >= Some(wanted) => {
            Err(unreadable(cx, Error::CursorDiverged(cx.stream.name().into())))
        }
        Some(stop) if reached >= stop && wanted > stop => {
            halt!("the destination is at block {wanted} already, past block {stop}\nhelp: pass --to {wanted} or later")
        }
        _ => Ok(()),
    }
}

fn cut_below_final(event: &Event) -> Option<u64> {
    match &event.kind {
        EventKind::Invalidate(cut) if cut.below_final => Some(cut.sequence),
        _ => None,
    }
}

fn stale(cx: &Context, sequence: u64) -> Fault {
    let (stream, name) = (cx.stream.name(), &cx.name);
    anyhow!(
        "stream `{stream}` was rewound or replayed from sequence {sequence}, below data that this sink took as final\n\
         help: `weir sink reset {name}` removes what the sink wrote, and writes it again"
    )
    .into()
}

/// Words a subscription's error for the owner of a sink, who never handled a cursor.
fn unreadable(cx: &Context, error: Error) -> Fault {
    match error {
        Error::FinalityRevoked { sequence, .. } => stale(cx, sequence),
        Error::CursorForeign(stream) | Error::CursorDiverged(stream) | Error::CursorAhead { stream, .. } => anyhow!(
            "the destination holds data that is not from stream `{stream}` as it is now\n\
             help: write somewhere else, or remove that data; for an existing sink, `weir sink reset` does so"
        )
        .into(),
        Error::Pruned { stream, wanted, oldest } => anyhow!(
            "sequence {wanted} of `{stream}` was pruned; the oldest is {oldest}\n\
             help: add a sink with --from-sequence {oldest}, to an empty destination"
        )
        .into(),
        other => other.into(),
    }
}

struct Driver<'a> {
    cx: &'a Context,
    committed: Option<Cursor>,
    /// The last cursor that the sink has only buffered, and when it must flush.
    buffered: Option<(Cursor, Instant)>,
    backoff: Backoff,
    /// Halved each time that the destination refuses a batch, until the bad message stands alone.
    most_events: usize,
}

impl Driver<'_> {
    async fn persist(&mut self) -> Outcome {
        let cx = self.cx;
        loop {
            let fault = match self.deliver().await {
                Ok(true) => return Ok(()),
                Ok(false) => continue,
                Err(fault) => fault,
            };
            if matches!(fault.remedy, Remedy::RetryAfresh(_)) {
                self.backoff = Backoff::default();
            }
            match fault.remedy {
                Remedy::Retry(at_least) | Remedy::RetryAfresh(at_least) => {
                    let wait = self.backoff.next(at_least);
                    tracing::warn!(sink = cx.name, "retrying in {wait:.1?}: {:#}", fault.error);
                    cx.activity.fail(Phase::Retrying, &fault.error);
                    cx.count("retries", 1);
                    if cx.cancel.run_until_cancelled(sleep(wait)).await.is_none() {
                        return Ok(());
                    }
                }
                Remedy::Narrow => {}
                Remedy::Halt => return Err(fault),
            }
        }
    }

    /// Delivers over one connection. Returns false if the schema changed, which needs another.
    async fn deliver(&mut self) -> Outcome<bool> {
        let cx = self.cx;
        let (kind, schema) = (sink::kind(cx)?, cx.stream.status().schema.clone());
        let mut sink = sink::connect(cx, &schema).await?;
        let pace = sink.pace();
        let stored = sink.open().await?;
        self.buffered = None;
        if kind.is_external() {
            self.committed = stored;
        }
        self.report();
        let mut options = Options { batch_bytes: pace.batch_bytes, ..options(cx, kind, self.committed.clone())? };
        let oldest = cx.stream.status().first;
        // One that keeps no cursor starts over each time, and had been given all that was pruned.
        if !kind.is_external() && matches!(options.start, Start::Sequence(first) if first < oldest) {
            tracing::info!(sink = cx.name, "starting again at sequence {oldest}, the oldest that is kept");
            options.start = Start::Sequence(oldest);
        }
        let is_final_only = options.final_only;
        let mut subscription = cx.stream.subscribe(options).map_err(|error| unreadable(cx, error))?;

        loop {
            let due = self.buffered.as_ref().map(|(_, due)| *due);
            let read = tokio::select! {
                biased;
                () = cx.cancel.cancelled() => break,
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.flush(&mut *sink).await?;
                    continue;
                }
                read = subscription.next() => read.map_err(|error| unreadable(cx, error))?,
            };
            let Some(mut read) = read else { break };
            let started = Instant::now();
            if kind.is_external() {
                if let Some(cut) = read.events.iter().find_map(cut_below_final) {
                    return Err(stale(cx, cut));
                }
                check_wait(cx, subscription.cursor(), &read.status)?;
                if read.status.schema != schema {
                    return self.flush(&mut *sink).await.map(|()| false);
                }
                // An idle stream repeats its heartbeat, and a new subscription its schema and finality.
                if self.committed.as_ref() == Some(subscription.cursor()) && read.cut.is_none() {
                    read.events.clear();
                }
            }
            // A cursor may lie before the start: at the head, or after a cut.
            let first = cx.config.options.from_sequence.unwrap_or(0);
            read.events
                .retain(|event| !matches!(&event.kind, EventKind::Data { message, .. } if message.sequence < first));
            if kind.has_tables() && !schema.has_records() {
                tabulate_blocks(&mut read.events);
            }
            self.write(&mut *sink, &read.events).await?;
            cx.activity.enter(Phase::Running);
            let end = if is_final_only { read.status.finality.position } else { read.status.length };
            if !subscription.is_done() && subscription.cursor().position >= end {
                self.gather(started, pace).await;
            }
        }
        self.flush(&mut *sink).await.map(|()| true)
    }

    async fn write(&mut self, sink: &mut dyn Sink, events: &[Event]) -> Outcome {
        for events in events.chunks(self.most_events) {
            let Some(Event { cursor, .. }) = events.last() else { continue };
            let due = self.buffered.take().map_or_else(|| Instant::now() + sink.pace().buffer_for, |(_, due)| due);
            match sink.write(&Batch { events, cursor }).await {
                Ok(Written::Committed) => self.commit(cursor.clone()),
                Ok(Written::Buffered) => self.buffered = Some((cursor.clone(), due)),
                Ok(Written::Interrupted) => break,
                Err(fault) if fault.remedy == Remedy::Narrow && events.len() > 1 => {
                    self.most_events = events.len() / 2;
                    return Err(fault);
                }
                Err(Fault { remedy: Remedy::Narrow, error }) => return Err(error.into()),
                Err(fault) => return Err(fault),
            }
        }
        self.most_events = usize::MAX;
        Ok(())
    }

    async fn flush(&mut self, sink: &mut dyn Sink) -> Outcome {
        if let Some((cursor, _)) = self.buffered.take() {
            sink.flush().await?;
            self.commit(cursor);
        }
        Ok(())
    }

    /// Lets messages pile up, so that a fast source does not cause a commit for each of them.
    async fn gather(&self, since: Instant, pace: Pace) {
        if pace.interval.is_zero() {
            return;
        }
        let (mut changes, stop) = (self.cx.stream.watch(), self.cx.stop_block);
        let ended = changes.wait_for(|status| stop.is_some() && status.progress.number() >= stop);
        let _ = timeout_at(since + pace.interval, ended).await;
    }

    fn commit(&mut self, cursor: Cursor) {
        self.backoff = Backoff::default();
        self.committed = Some(cursor);
        self.report();
    }

    fn report(&self) {
        let cursor = self.committed.as_ref();
        self.cx.activity.update(|report| {
            report.block = cursor.and_then(|cursor| cursor.progress.number());
            report.position = Some(cursor.map_or(0, |cursor| cursor.position));
        });
    }
}

impl Context {
    /// Stores a value of the sink's own, durably.
    pub(crate) fn keep(&self, area: Area, key: &[u8], value: Vec<u8>) -> Outcome {
        let mut txn = self.stream.store().begin();
        txn.put(area, self.space.key(key), value);
        // Were this to run on after its caller was dropped, it could overwrite a reset that followed.
        let is_multi_thread =
            tokio::runtime::Handle::current().runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread;
        Ok(if is_multi_thread { tokio::task::block_in_place(|| txn.commit()) } else { txn.commit() }?)
    }

    /// Adds to a counter that `weir status` shows.
    pub(crate) fn count(&self, name: &str, more: u64) {
        if more > 0 {
            self.activity.update(|report| {
                let so_far = report.detail.get(name).and_then(serde_json::Value::as_u64).unwrap_or(0);
                report.detail.insert(name.into(), (so_far + more).into());
            });
        }
    }
}
