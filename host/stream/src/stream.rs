//! Reading a stream's stored messages and cuts.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::{Mutex, RwLock};
use prost::Message as _;
use tokio::sync::watch;

use crate::store::entry;
use crate::{
    Archive, Area, Cut, Digest, Error, Filter, Message, Options, Result, Status, Store, Subscription, Writer, chunk,
};

/// Which of a block's two forms to load. A message with no view always has its payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Parts {
    /// The payload and the view.
    #[default]
    All,
    /// The view alone, which is far smaller.
    View,
}

pub(crate) struct Shared {
    name: String,
    pub status: watch::Sender<Arc<Status>>,
    /// Readers hold this while they match the status to the store. Appends need no
    /// lock: they lie past the published length until they are durable.
    pub rewriting: RwLock<()>,
    pub has_writer: AtomicBool,
    archive: RwLock<Option<Arc<dyn Archive>>>,
    pub trims: Mutex<Trims>,
    /// Held while a trim borrows the writer's place, so that a real writer waits and is not refused.
    trimming: Mutex<()>,
}

/// Requests that the writer takes up with its next commit. Each is an epoch, and a position in it.
#[derive(Default)]
pub(crate) struct Trims {
    pub evict: Option<(u64, u64)>,
    pub prune: Option<(u64, u64)>,
}

impl Shared {
    pub fn new(name: String, status: Status) -> Arc<Self> {
        Arc::new(Self {
            name,
            status: watch::Sender::new(Arc::new(status)),
            rewriting: RwLock::default(),
            has_writer: AtomicBool::default(),
            archive: RwLock::default(),
            trims: Mutex::default(),
            trimming: Mutex::default(),
        })
    }
}

/// A handle to one stream.
#[derive(Clone)]
pub struct Stream {
    pub(crate) store: Store,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) const CHUNKS: u8 = b'm';
pub(crate) const PAYLOADS: u8 = b'p';

impl Stream {
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// As of the last durable commit.
    pub fn status(&self) -> Arc<Status> {
        self.shared.status.borrow().clone()
    }

    /// Changes with each commit.
    pub fn watch(&self) -> watch::Receiver<Arc<Status>> {
        self.shared.status.subscribe()
    }

    pub fn subscribe(&self, options: Options) -> Result<Subscription> {
        Subscription::new(self.clone(), options)
    }

    /// A stream has one writer at a time.
    pub fn writer(&self) -> Result<Writer> {
        let _no_trim = self.shared.trimming.lock();
        Writer::new(self.clone(), false)
    }

    /// [`Writer::evict`] for a caller that is not the writer, and that read the messages in `epoch`.
    ///
    /// It is done at once if the stream has no writer, and else with that writer's next commit. It lapses
    /// if a cut has passed below `position`. Ask again until the status shows it, as the writer may just stop.
    pub fn evict(&self, epoch: u64, position: u64) -> Result<()> {
        self.shared.trims.lock().evict = Some((epoch, position));
        self.trim_if_idle()
    }

    /// [`Writer::prune`], on the terms of [`Stream::evict`].
    pub fn prune(&self, epoch: u64, position: u64) -> Result<()> {
        self.shared.trims.lock().prune = Some((epoch, position));
        self.trim_if_idle()
    }

    fn trim_if_idle(&self) -> Result<()> {
        let _alone = self.shared.trimming.lock();
        match Writer::new(self.clone(), false) {
            Ok(mut writer) if !writer.status().removed => writer.commit(),
            _ => Ok(()),
        }
    }

    /// Says where the messages below [`Status::first_stored`] are.
    pub fn set_archive(&self, archive: Arc<dyn Archive>) {
        *self.shared.archive.write() = Some(archive);
    }

    /// One message, or `None` past the head.
    pub fn message(&self, sequence: u64, parts: Parts) -> Result<Option<Message>> {
        let read = |reader: Reader<'_>| (sequence < reader.status.length).then(|| reader.message(sequence, parts));
        self.reading_through(sequence, |reader| read(reader).transpose())
    }

    /// The sequence of the first message at or above `block`, or the length if there is none.
    pub fn seek_block(&self, block: u64) -> Result<u64> {
        Ok(self.seek_block_in_epoch(block)?.1)
    }

    /// As [`Stream::seek_block`], with the epoch in which that holds. A recent block needs no read of the archive.
    pub(crate) fn seek_block_in_epoch(&self, block: u64) -> Result<(u64, u64)> {
        let (status, found) = self.reading(|reader| {
            let status = reader.status;
            Ok((status.clone(), reader.seek_block(status.first_stored..status.length, block)?))
        })?;
        let archived = Reader { stream: self, status: &status };
        let is_stored = found > status.first_stored;
        Ok((status.epoch, if is_stored { found } else { archived.seek_block(status.first..found, block)? }))
    }

    /// The status, and all the cuts after `epoch` as one.
    pub fn cut_since(&self, epoch: u64) -> Result<(Arc<Status>, Option<Cut>)> {
        self.reading(|reader| Ok((Arc::new(reader.status.clone()), reader.cut_since(epoch)?)))
    }

    /// Runs `read` on a status that the store is sure to match.
    pub(crate) fn reading<T>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        self.reading_through(u64::MAX, read)
    }

    /// As [`Stream::reading`], for a read that starts at `sequence`, or looks at earlier messages.
    /// If those are archived it takes no lock, so that an archive which hangs holds up no fork and no other reader.
    pub(crate) fn reading_through<T>(&self, sequence: u64, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        let lock = self.shared.rewriting.read();
        let status = self.status();
        let _no_rewrite = (sequence >= status.first_stored).then_some(lock);
        if status.removed {
            return Err(Error::Removed(self.name().into()));
        }
        // A failed commit may have rewritten messages and never published that.
        if let Some(failure) = self.store.failure() {
            return Err(Error::Storage(failure));
        }
        read(Reader { stream: self, status: &status })
    }

    /// Whether a commit has made it, so that the store finds it again when it is opened.
    pub(crate) fn is_listed(&self) -> bool {
        self.store.0.streams.read().get(self.name()).is_some_and(|known| Arc::ptr_eq(known, &self.shared))
    }

    pub(crate) fn publish(&self, status: Status) {
        let streams = &self.store.0.streams;
        if status.removed {
            let mut streams = streams.write();
            if streams.get(self.name()).is_some_and(|known| Arc::ptr_eq(known, &self.shared)) {
                streams.remove(self.name());
            }
        }
        let is_new = !status.removed && !streams.read().contains_key(self.name());
        self.shared.status.send_replace(Arc::new(status));
        if is_new {
            streams.write().insert(self.name().into(), self.shared.clone());
        }
    }
}

/// Reads a stream as `status` describes it.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub stream: &'a Stream,
    pub status: &'a Status,
}

impl Reader<'_> {
    /// Messages from `from` on and below `end`, at least one, until they pass `budget` bytes.
    pub fn read(
        self,
        from: u64,
        end: u64,
        parts: Parts,
        filter: Option<&dyn Filter>,
        budget: usize,
    ) -> Result<Vec<Message>> {
        let Self { stream, status } = self;
        if from < status.first {
            return Err(Error::Pruned { stream: stream.name().into(), wanted: from, oldest: status.first });
        }
        let mut messages = Vec::new();
        if from < status.first_stored {
            let archive = stream.shared.archive.read().clone();
            let archive = archive.ok_or_else(|| Error::Archive(anyhow::anyhow!("none is set")))?;
            // Skipping ahead could pass an `end` that lies within the archive.
            let filter = filter.filter(|_| end >= status.first_stored);
            messages = archive.read(from, parts, filter).map_err(Error::Archive)?;
            messages.retain(|message| message.sequence < end);
            // After a rewind, other blocks may have taken the place of these.
            let now = stream.status();
            let cut = Reader { stream, status: &now }.cut_since(status.epoch)?;
            if cut.zip(messages.last()).is_some_and(|(cut, last)| cut.below_final && cut.sequence <= last.sequence) {
                return Err(Error::Archive(anyhow::anyhow!("the stream was rewound during the read")));
            }
        } else {
            let mut size = 0;
            'chunks: for chunk in self.chunks(from) {
                for mut message in chunk?.into_iter().skip_while(|message| message.sequence < from) {
                    if message.sequence != from + messages.len() as u64 {
                        return Err(self.missing(from + messages.len() as u64));
                    }
                    if parts == Parts::All && !message.view.is_empty() {
                        let payload = stream.store.get(Area::Blob, &status.log.numbered(PAYLOADS, message.sequence))?;
                        message.payload = payload.ok_or_else(|| self.missing(message.sequence))?;
                    }
                    size += message.payload.len() + message.view.len() + size_of::<crate::Event>();
                    let is_last = message.sequence + 1 == end;
                    messages.push(message);
                    if is_last || size >= budget {
                        break 'chunks;
                    }
                }
            }
        }
        if messages.is_empty() { Err(self.missing(from)) } else { Ok(messages) }
    }

    /// The stored chunks, from the one that holds `from`.
    pub fn chunks(self, from: u64) -> impl Iterator<Item = Result<Vec<Message>>> + use<> {
        let keys = self.status.log.numbered(CHUNKS, from)..self.status.log.numbered(CHUNKS, u64::MAX);
        self.stream.store.keyspace(Area::Log).range(keys).map(|guard| Ok(chunk::decode(&entry(guard)?.1)?))
    }

    pub fn message(self, sequence: u64, parts: Parts) -> Result<Message> {
        Ok(self.read(sequence, sequence + 1, parts, None, 0)?.swap_remove(0))
    }

    /// The digest of the messages below `position`, which is at most the length.
    pub fn digest_at(self, position: u64) -> Result<Digest> {
        let status = self.status;
        if position == status.length {
            Ok(status.digest)
        } else if position == status.first {
            Ok(status.first_digest)
        } else if position < status.first {
            Err(Error::Pruned { stream: self.stream.name().into(), wanted: position, oldest: status.first })
        } else {
            Ok(self.message(position - 1, Parts::View)?.digest)
        }
    }

    /// The progress that the messages below `position` prove.
    pub fn progress_at(self, position: u64) -> Result<crate::Mark> {
        if position <= self.status.first {
            return Ok(crate::Mark::default());
        }
        Ok(self.message(position - 1, Parts::View)?.mark.as_progress(self.status.schema.order()))
    }

    fn seek_block(self, among: Range<u64>, block: u64) -> Result<u64> {
        let is_below = |sequence| Ok(self.message(sequence, Parts::View)?.mark.number() < Some(block));
        partition_point(among.start, among.end, is_below)
    }

    /// All the cuts after `epoch`, as one.
    pub fn cut_since(self, epoch: u64) -> Result<Option<Cut>> {
        let mut merged: Option<Cut> = None;
        for epoch in epoch + 1..=self.status.epoch {
            let stored = self.stream.store.get(Area::Meta, &self.status.cut_key(epoch))?;
            let cut =
                Cut::decode(stored.ok_or_else(|| Error::Damaged(format!("the cut of epoch {epoch} is missing")))?)?;
            merged = Some(match merged {
                Some(earlier) => earlier.merge(cut),
                None => cut,
            });
        }
        Ok(merged)
    }

    fn missing(self, sequence: u64) -> Error {
        Error::Damaged(format!("message {sequence} of `{}` is missing", self.stream.name()))
    }
}

/// The first number in `low..high` for which `holds` is false, given that it is true only below that.
pub(crate) fn partition_point(mut low: u64, mut high: u64, holds: impl Fn(u64) -> Result<bool>) -> Result<u64> {
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle)? {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    Ok(low)
}
