//! The one way to read a stream.
//!
//! A reader pulls from the store at its own pace, so history and live data are the same
//! path, and a slow reader holds nothing but its cursor.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::watch;

use crate::resume::{self, Resume};
use crate::stream::Reader;
use crate::{Batch, Cursor, Cut, Error, Event, EventKind, Filter, Mark, Order, Parts, Result, Schema, Status, Stream};

/// An idle subscription repeats its heartbeat this often, so that clients can tell it from a dead one.
const IDLE_HEARTBEAT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub enum Start {
    /// At this sequence, which may lie in the future.
    Sequence(u64),
    /// Just after the event that carried this cursor.
    Cursor(Cursor),
    /// For a reader that commits with the store, and so needs no digest to trust its place.
    Position { epoch: u64, position: u64 },
}

#[derive(Clone)]
pub struct Options {
    pub start: Start,
    /// Leaves out messages below this block.
    pub from_block: Option<u64>,
    /// Ends after this block.
    pub stop_block: Option<u64>,
    /// Ends after this sequence.
    pub stop_sequence: Option<u64>,
    /// When false, ends on reaching the head.
    pub follow: bool,
    pub final_only: bool,
    /// Ignored when there is a filter, which has its own.
    pub parts: Parts,
    pub filter: Option<Arc<dyn Filter>>,
    /// A batch ends with the message that passes this size.
    pub batch_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            start: Start::Sequence(0),
            from_block: None,
            stop_block: None,
            stop_sequence: None,
            follow: true,
            final_only: false,
            parts: Parts::All,
            filter: None,
            batch_bytes: 1 << 20,
        }
    }
}

pub struct Subscription {
    stream: Stream,
    changes: watch::Receiver<Arc<Status>>,
    place: Place,
}

/// What a reader asked for and has been told.
struct Place {
    options: Options,
    cursor: Cursor,
    /// False until a client's cursor has been matched to this stream.
    is_checked: bool,
    /// `None` until the first batch.
    schema: Option<Arc<Schema>>,
    previous: Option<u64>,
    has_more: bool,
    is_done: bool,
}

impl Subscription {
    pub(crate) fn new(stream: Stream, options: Options) -> Result<Self> {
        let changes = stream.watch();
        let position = match options.start {
            Start::Sequence(position) | Start::Position { position, .. } => Some(position),
            Start::Cursor(_) => None,
        };
        let cursor = loop {
            let block = options.from_block.filter(|_| position == Some(0));
            let sought = block.map(|block| stream.seek_block_in_epoch(block)).transpose()?;
            let found = sought.map(|(_, found)| found);
            let cursor = stream.reading_through(found.or(position).unwrap_or(0).saturating_sub(1), |reader| {
                let stands = sought.is_none_or(|(epoch, _)| epoch == reader.status.epoch);
                stands.then(|| first_cursor(reader, &options, found)).transpose()
            })?;
            if let Some(cursor) = cursor {
                break cursor;
            }
        };
        let is_checked = !matches!(options.start, Start::Cursor(_));
        let place = Place { options, cursor, is_checked, schema: None, previous: None, has_more: true, is_done: false };
        Ok(Self { stream, changes, place })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The place after the last batch.
    pub fn cursor(&self) -> &Cursor {
        &self.place.cursor
    }

    /// Whether it has reached the stop that it was given.
    pub fn is_done(&self) -> bool {
        self.place.is_done
    }

    /// Whether [`Subscription::poll`] may have anything new.
    pub fn is_ready(&self) -> bool {
        !self.place.is_done && (self.place.has_more || self.changes.has_changed().unwrap_or(false))
    }

    /// Reads what there is now, which may be nothing. It blocks on the disk only.
    pub fn poll(&mut self) -> Result<Batch> {
        self.changes.mark_unchanged();
        self.stream.reading_through(self.place.cursor.position, |reader| {
            let mut events = Vec::new();
            let cut = self.place.read(reader, &mut events)?;
            Ok(Batch { events, status: Arc::new(reader.status.clone()), cut })
        })
    }

    /// Waits until the stream has changed, and reads. `None` once the stop is reached.
    /// The batch has no events if only the stream's roots changed. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        if self.place.is_done {
            return Ok(None);
        }
        let is_idle = !self.is_ready() && tokio::time::timeout(IDLE_HEARTBEAT, self.changes.changed()).await.is_err();
        // The newest messages are in memory. Older ones may keep this thread waiting.
        let is_behind = self.changes.borrow().length > self.place.cursor.position.saturating_add(8);
        let mut batch = if is_behind && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
            tokio::task::block_in_place(|| self.poll())?
        } else {
            self.poll()?
        };
        if is_idle && batch.events.is_empty() {
            batch.events.push(self.place.event(EventKind::Heartbeat(self.place.cursor.progress.clone())));
        }
        tokio::task::consume_budget().await;
        Ok(Some(batch))
    }
}

/// `found` is the first message at or above `from_block`, for a reader that starts there.
fn first_cursor(reader: Reader<'_>, options: &Options, found: Option<u64>) -> Result<Cursor> {
    let status = reader.status;
    let not_covered = |reason: String| Error::NotCovered { stream: reader.stream.name().into(), reason };
    let first_block = status.schema.first_block();
    if (options.from_block.is_some() || options.stop_block.is_some()) && status.schema.order() != Order::Block {
        return Err(not_covered(
            "it does not follow the blocks of one chain\nhelp: give the range as sequences".into(),
        ));
    }
    if let Some(block) = options.from_block.or(options.stop_block).filter(|block| *block < first_block) {
        return Err(not_covered(format!(
            "it starts at block {first_block}, after block {block}\nhelp: start at block {first_block}, or add a source that starts earlier"
        )));
    }
    let (epoch, mut position) = match options.start {
        Start::Cursor(ref cursor) => return Ok(cursor.clone()),
        Start::Sequence(sequence) => (status.epoch, sequence.min(status.length)),
        Start::Position { epoch, position } => (epoch, position),
    };
    if let Some(found) = found {
        // If pruning came this far, it may have taken messages from `block` on.
        position = if found > status.first { found } else { 0 };
    }
    if options.final_only {
        position = position.min(status.finality.position);
    }
    let digest = reader.digest_at(position.min(status.length))?;
    let mut cursor =
        Cursor { stream: status.id, family: resume::family(reader), epoch, position, digest, ..Cursor::default() };
    cursor.finality.digest = status.schema.seed_digest();
    Ok(cursor)
}

impl Place {
    fn event(&self, kind: EventKind) -> Event {
        Event { kind, cursor: self.cursor.clone() }
    }

    fn read(&mut self, reader: Reader<'_>, events: &mut Vec<Event>) -> Result<Option<Cut>> {
        self.has_more = false;
        if self.is_done {
            return Ok(None);
        }
        let status = reader.status;
        let cut = if self.is_checked {
            reader.cut_since(self.cursor.epoch)?
        } else {
            match resume::check(reader, &self.cursor)? {
                Resume::After(cut) => cut,
                Resume::Wait => {
                    self.announce_schema(status, events);
                    self.is_done = !self.options.follow;
                    return Ok(None);
                }
            }
        };
        let is_first = self.schema.is_none();
        if is_first {
            self.announce_schema(status, events);
        }
        self.retract(reader, cut.as_ref(), events)?;
        self.announce_schema(status, events);

        let told = (!is_first).then(|| self.cursor.finality.clone());
        let (end, limit) = match self.options.final_only {
            true => (status.finality.position, &status.finality.mark),
            false => (status.length, &status.progress),
        };
        let mut told_progress = self.cursor.progress.clone();
        if self.cursor.position < end {
            self.read_messages(reader, end, events)?;
        }
        if let Some(Event { kind: EventKind::Data { .. }, cursor }) = events.last() {
            told_progress = cursor.progress.clone();
        }
        let told_position = events.last().map(|event| event.cursor.position);
        let is_at_end = self.cursor.position >= end;
        if is_at_end {
            self.reach(limit);
        }
        self.is_done |= is_at_end && !self.options.follow;
        self.is_done |= self.options.stop_sequence.is_some_and(|stop| self.cursor.position > stop);
        self.has_more = !is_at_end;
        // Before the heartbeat, so that its cursor knows which progress is final.
        self.settle(status);
        // Passing messages that the filter dropped is news too.
        let has_skipped = self.has_more && told_position != Some(self.cursor.position);
        if has_skipped || self.cursor.progress.is_after(&told_progress) {
            events.push(self.event(EventKind::Heartbeat(self.cursor.progress.clone())));
        }
        if told.as_ref() != Some(&self.cursor.finality) {
            let finality = &self.cursor.finality;
            events.push(self.event(EventKind::Finalize { position: finality.position, mark: finality.mark.clone() }));
        }
        Ok(cut)
    }

    fn announce_schema(&mut self, status: &Status, events: &mut Vec<Event>) {
        if self.schema.as_ref() != Some(&status.schema) {
            self.schema = Some(status.schema.clone());
            events.push(self.event(EventKind::Schema(status.schema.clone())));
        }
    }

    fn retract(&mut self, reader: Reader<'_>, cut: Option<&Cut>, events: &mut Vec<Event>) -> Result<()> {
        let mut cursor = self.cursor.clone();
        let retracted = cut.map(|cut| resume::retract(reader, &mut cursor, cut)).transpose()?.flatten();
        if let Some(cut) = retracted.as_ref().filter(|_| self.options.final_only) {
            // Progress that a live reader had, and that was never final, needs no word.
            if cut.below_final || cut.sequence < self.cursor.position {
                return Err(Error::FinalityRevoked { stream: reader.stream.name().into(), sequence: cut.sequence });
            }
        }
        (cursor.stream, cursor.family, cursor.epoch) = (reader.status.id, resume::family(reader), reader.status.epoch);
        (self.cursor, self.is_checked) = (cursor, true);
        if let Some(cut) = retracted.filter(|_| !self.options.final_only) {
            self.previous = self.previous.filter(|previous| *previous < cut.sequence);
            events.push(self.event(EventKind::Invalidate(cut)));
        }
        Ok(())
    }

    fn read_messages(&mut self, reader: Reader<'_>, end: u64, events: &mut Vec<Event>) -> Result<()> {
        let status = reader.status;
        let order = status.schema.order();
        let filter = self.options.filter.clone();
        let parts = filter.as_ref().map_or(self.options.parts, |filter| filter.parts());
        let end = self.options.stop_sequence.map_or(end, |stop| end.min(stop.saturating_add(1)));
        if self.cursor.position >= end {
            return Ok(());
        }
        let first_wanted = match self.options.start {
            Start::Sequence(sequence) => sequence,
            _ => 0,
        };
        let messages = reader.read(self.cursor.position, end, parts, filter.as_deref(), self.options.batch_bytes)?;
        // With room for a heartbeat and finality.
        events.reserve(messages.len() + 2);
        for mut message in messages {
            if let Some(stop) = self.options.stop_block.filter(|stop| message.mark.number() > Some(*stop)) {
                self.reach(&Mark::of_block(stop, Vec::new(), self.cursor.progress.time));
                break;
            }
            // A replica with other logic can have messages where this reader was promised none.
            if order == Order::Block && !message.mark.is_after(&self.cursor.finality.mark) {
                return Err(Error::CursorDiverged(reader.stream.name().into()));
            }
            let sequence = message.sequence;
            (self.cursor.position, self.cursor.digest) = (sequence + 1, message.digest);
            self.reach(&message.mark.as_progress(order));
            let is_final = sequence < status.finality.position;
            if is_final {
                self.settle(status);
            }
            if sequence < first_wanted || message.mark.number() < self.options.from_block {
                continue;
            }
            let mut previous = None;
            if let Some(filter) = &filter {
                if !filter.apply(&mut message).map_err(|cause| Error::Filter { sequence, cause })? {
                    continue;
                }
                previous = self.previous.replace(sequence);
            }
            events.push(self.event(EventKind::Data { message, is_final, previous }));
        }
        Ok(())
    }

    /// Raises progress to `mark`, or to the stop block if that is lower.
    fn reach(&mut self, mark: &Mark) {
        match self.options.stop_block {
            Some(stop) if mark.number() > Some(stop) => {
                self.cursor.progress.raise(&Mark::of_block(stop, Vec::new(), self.cursor.progress.time))
            }
            _ => self.cursor.progress.raise(mark),
        };
        self.is_done |= self.options.stop_block.is_some_and(|stop| self.cursor.progress.number() >= Some(stop));
    }

    /// Raises the cursor's finality to the stream's, as far as this reader has come.
    fn settle(&mut self, status: &Status) {
        let Cursor { position, digest, progress, finality, .. } = &mut self.cursor;
        let reached = match *position < status.finality.position {
            true => (*position, *digest),
            false => (status.finality.position, status.finality.digest),
        };
        if reached.0 > finality.position {
            (finality.position, finality.digest) = reached;
        }
        finality.mark.raise(if status.finality.mark.is_after(progress) { progress } else { &status.finality.mark });
    }
}
