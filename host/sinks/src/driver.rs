//! The one loop that feeds every sink: batching, retries and status.
//!
//! After any fault it connects afresh and resumes from the destination's own cursor,
//! so a retry and a restart are the same path.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use weir_stream::{Cursor, Error, Event, EventKind, Options, Parts, Phase, Start};

use crate::config::Kind;
use crate::fault::{Fault, Outcome, Remedy};
use crate::sink::{self, Batch, Pace};
use crate::{Context, is_closed_pipe};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How long a cancelled sink may take to finish its write. Cutting one short loses nothing.
const GRACE: Duration = Duration::from_secs(5);

/// Delivers the stream until it is cancelled, or all through the stop block is flushed.
/// Passing faults are retried, so an error means that the sink has halted.
pub async fn run(cx: Context) -> Result<()> {
    let mut driver = Driver { cx: &cx, committed: None, backoff: FIRST_BACKOFF, most_events: usize::MAX };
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
    let options = options(cx, sink::kind(cx)?, cursor);
    match cx.stream.subscribe(Options { batch_bytes: 0, parts: Parts::View, ..options })?.poll() {
        // The way out of this one is `sink reset`, for which the sink must exist.
        Ok(_) | Err(Error::FinalityRevoked { .. }) => Ok(()),
        Err(error) => Err(unreadable(cx, error)),
    }
}

fn options(cx: &Context, kind: Kind, cursor: Option<Cursor>) -> Options {
    let (first, parts) = if kind == Kind::Null { (cx.stream.status().first, Parts::View) } else { (0, Parts::All) };
    Options {
        start: cursor.map_or(Start::Sequence(first), Start::Cursor),
        stop_block: cx.stop_block,
        final_only: cx.config.options.is_final_only(kind),
        parts,
        ..Options::default()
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
        other => other.into(),
    }
}

struct Driver<'a> {
    cx: &'a Context,
    committed: Option<Cursor>,
    backoff: Duration,
    /// Halved each time that the destination refuses a batch, until the bad message stands alone.
    most_events: usize,
}

impl Driver<'_> {
    async fn persist(&mut self) -> Outcome {
        let cx = self.cx;
        loop {
            let Err(fault) = self.deliver().await else { return Ok(()) };
            match fault.remedy {
                Remedy::Retry(at_least) => {
                    let wait = self.backoff.mul_f64(rand::random_range(0.5..1.0)).max(at_least);
                    self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
                    tracing::warn!(sink = cx.name, "retrying in {wait:.1?}: {:#}", fault.error);
                    cx.activity.fail(Phase::Retrying, &fault.error);
                    cx.count("retries", 1);
                    if cx.cancel.run_until_cancelled(sleep(wait)).await.is_none() {
                        return Ok(());
                    }
                }
                Remedy::Narrow if self.most_events > 0 => {}
                Remedy::Narrow | Remedy::Halt => return Err(fault),
            }
        }
    }

    /// Delivers over one connection.
    async fn deliver(&mut self) -> Outcome {
        let cx = self.cx;
        let kind = sink::kind(cx)?;
        let mut sink = sink::connect(cx).await?;
        let pace = sink.pace();
        let stored = sink.open().await?;
        if kind.is_external() {
            self.committed = stored;
        }
        self.report();
        let options = Options { batch_bytes: pace.batch_bytes, ..options(cx, kind, self.committed.clone()) };
        let mut subscription = cx.stream.subscribe(options)?;
        let mut schema = cx.stream.status().schema.clone();
        // The last cursor that the sink has only buffered, and when it must flush.
        let mut buffered: Option<(Cursor, Instant)> = None;

        while !subscription.is_done() && !cx.cancel.is_cancelled() {
            if let Some((cursor, _)) = buffered.take_if(|(_, due)| *due <= Instant::now()) {
                sink.flush().await?;
                self.commit(cursor);
            }
            let due = buffered.as_ref().map(|(_, due)| *due);
            let read = tokio::select! {
                read = subscription.next() => read.map_err(|error| unreadable(cx, error))?,
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => continue,
                () = cx.cancel.cancelled() => break,
            };
            let Some(read) = read else { break };
            let started = Instant::now();
            for event in &read.events {
                match &event.kind {
                    EventKind::Schema(new) => schema = new.clone(),
                    EventKind::Invalidate(cut) if cut.below_final && kind.is_external() => {
                        return Err(stale(cx, cut.sequence));
                    }
                    _ => {}
                }
            }
            for events in read.events.chunks(self.most_events) {
                let Some(Event { cursor, .. }) = events.last() else { continue };
                let is_idle = matches!(events, [Event { kind: EventKind::Heartbeat(_), .. }]);
                if is_idle && kind.is_external() && self.committed.as_ref() == Some(cursor) {
                    continue;
                }
                let written = sink.write(&Batch { schema: &schema, events, cursor }).await;
                if written.as_ref().is_err_and(|fault| fault.remedy == Remedy::Narrow) {
                    self.most_events = events.len() / 2;
                }
                let due = buffered.take().map_or(started + pace.buffer_for, |(_, due)| due);
                match written? {
                    true => self.commit(cursor.clone()),
                    false => buffered = Some((cursor.clone(), due)),
                }
            }
            cx.activity.enter(Phase::Running);
            if !subscription.is_done() && subscription.cursor().position >= read.status.length {
                self.gather(started, pace).await;
            }
        }
        if let Some((cursor, _)) = buffered {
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
        // Opening writes the same cursor again, which shows nothing about a fault further on.
        if self.committed.as_ref() != Some(&cursor) {
            self.backoff = FIRST_BACKOFF;
        }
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
