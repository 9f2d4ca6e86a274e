//! Changing a stream. Changes gather in the writer until it is staged in a [`Txn`].

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use prost::Message as _;

use crate::store::stream_key;
use crate::stream::{CHUNKS, PAYLOADS, Reader, Trims, partition_point};
use crate::txn::Publication;
use crate::{
    Area, Cut, Digest, Error, Finality, MAX_MESSAGE_BYTES, Mark, Message, Order, Parts, Result, Root, Schema, Status,
    Stream, Txn, chunk,
};

/// The one writer of a stream.
///
/// Its staged commits must be made in order. Only `append`, `advance`, `finalize_with`
/// and `stage` may be called while one is still under way, since the rest read the store.
pub struct Writer {
    stream: Stream,
    /// With every change so far.
    status: Status,
    /// As last staged, or `None` for a stream that never was.
    staged: Option<Status>,
    appended: Vec<Message>,
    cuts: Vec<Cut>,
}

impl Writer {
    pub(crate) fn new(stream: Stream, is_new: bool) -> Result<Self> {
        if stream.shared.has_writer.swap(true, Ordering::SeqCst) {
            return Err(Error::Busy(stream.name().into()));
        }
        let status = Status::clone(&stream.status());
        let staged = (!is_new).then(|| status.clone());
        Ok(Self { stream, status, staged, appended: Vec::new(), cuts: Vec::new() })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The stream as it will be after the next commit.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Whether there is anything to commit.
    pub fn is_changed(&self) -> bool {
        self.staged.as_ref() != Some(&self.status)
    }

    /// Adds a message and returns its sequence. `view` is empty except for a block.
    pub fn append(&mut self, mark: Mark, payload: Bytes, view: Bytes) -> Result<u64> {
        if payload.len() > MAX_MESSAGE_BYTES {
            return Err(Error::TooLarge(payload.len()));
        }
        let status = &mut self.status;
        let order = status.schema.order();
        if !status.progress.raise(&mark.as_progress(order)) && order == Order::Block {
            return Err(Error::OutOfOrder {
                stream: self.stream.name().into(),
                at: status.progress.clone(),
                got: mark,
            });
        }
        status.digest = status.digest.next(&mark, if status.schema.has_records() { &payload } else { &[] });
        let sequence = status.length;
        status.length += 1;
        self.appended.push(Message { sequence, mark, digest: status.digest, payload, view });
        Ok(sequence)
    }

    /// Says that the stream is complete through `mark`. Progress falls only by a cut.
    pub fn advance(&mut self, mark: &Mark) {
        self.status.progress.raise(mark);
    }

    /// Makes the messages below `position`, and progress through `mark`, final.
    /// Finality never falls, and never passes what the stream holds.
    pub fn finalize(&mut self, position: u64, mark: &Mark) -> Result<()> {
        let position = position.clamp(self.status.finality.position, self.status.length);
        let digest = self.digest_at(position)?;
        self.finalize_with(position, digest, mark);
        Ok(())
    }

    /// As [`Writer::finalize`], for a caller that kept the digest at `position`.
    pub fn finalize_with(&mut self, position: u64, digest: Digest, mark: &Mark) {
        let Status { finality, progress, .. } = &mut self.status;
        if position > finality.position {
            (finality.position, finality.digest) = (position, digest);
        }
        finality.mark.raise(mark);
        finality.mark.lower(progress);
    }

    /// Voids the messages at or above `sequence`, and progress past `kept`. It refuses to cut final data.
    pub fn cut(&mut self, sequence: u64, kept: &Mark) -> Result<()> {
        if self.reaches_final(sequence, kept) {
            return Err(Error::BelowFinal(self.stream.name().into()));
        }
        self.rewind(sequence, kept)
    }

    /// As [`Writer::cut`], but final data goes too.
    pub fn rewind(&mut self, sequence: u64, kept: &Mark) -> Result<()> {
        let sequence = sequence.min(self.status.length);
        if sequence == self.status.length && !self.status.progress.is_after(kept) {
            return Ok(());
        }
        let digest = self.digest_at(sequence)?;
        let below_final = self.reaches_final(sequence, kept);
        self.appended.retain(|message| message.sequence < sequence);
        let status = &mut self.status;
        (status.length, status.digest) = (sequence, digest);
        status.first_stored = status.first_stored.min(sequence);
        status.progress.lower(kept);
        status.finality.mark.lower(kept);
        if sequence < status.finality.position {
            (status.finality.position, status.finality.digest) = (sequence, digest);
        }
        status.epoch += 1;
        self.cuts.push(Cut { sequence, kept: status.progress.clone(), below_final });
        Ok(())
    }

    /// Readers get the new schema before the next message. Old messages must still fit it,
    /// and only an empty stream can take a new seed.
    pub fn set_schema(&mut self, schema: Schema) {
        if *self.status.schema != schema {
            self.status.schema = Arc::new(schema);
        }
        let status = &mut self.status;
        if status.length == 0 {
            let seed = status.schema.seed_digest();
            (status.digest, status.finality.digest, status.first_digest) = (seed, seed, seed);
        }
    }

    /// Records the epochs of the streams that this one has been made from.
    pub fn inherit(&mut self, roots: Vec<Root>) {
        self.status.inherited = roots;
    }

    /// Drops the messages below `position` for good, but never one that is not final.
    pub fn prune(&mut self, position: u64) -> Result<()> {
        let position = position.clamp(self.status.first, self.status.finality.position);
        self.status.first_digest = self.digest_at(position)?;
        self.status.first = position;
        self.evict(position);
        Ok(())
    }

    /// Drops from the store the final messages below `position`, which the archive now holds.
    pub fn evict(&mut self, position: u64) {
        let status = &mut self.status;
        status.first_stored = status.first_stored.max(position.min(status.finality.position));
    }

    /// Jumps to `length` final messages, which the archive holds and which continue the stream's own.
    /// `digest` and `last` are those of the last one.
    pub fn extend_by_archived(&mut self, length: u64, digest: Digest, last: &Mark) {
        self.appended.clear();
        let status = &mut self.status;
        (status.length, status.first_stored, status.digest) = (length, length, digest);
        status.progress.raise(last);
        self.finalize_with(length, digest, last);
    }

    /// A message as it will be after the next commit. `sequence` is below the length.
    pub fn message(&self, sequence: u64, parts: Parts) -> Result<Message> {
        match sequence.checked_sub(self.stored_length()).and_then(|index| self.appended.get(index as usize)) {
            Some(message) => Ok(message.clone()),
            None => self.stored().message(sequence, parts),
        }
    }

    /// Takes over the messages of `shadow`, which is removed, and keeps its own name, id and readers.
    /// They get one `Invalidate` at the first message that differs, or none.
    ///
    /// Both writers must have committed. Returns the cut.
    pub fn switch_to(&mut self, shadow: Writer, txn: &mut Txn) -> Result<Option<Cut>> {
        let cut = self.first_difference(&shadow)?;
        let old = &self.status;
        let mut new = Status { id: old.id, epoch: old.epoch, history: old.history, ..shadow.status.clone() };
        if let Some(cut) = &cut {
            new.epoch += 1;
            txn.put(Area::Meta, new.cut_key(new.epoch), cut.encode_to_vec());
        }
        txn.put(Area::Meta, Status::schema_key(new.history), new.schema.encode_to_vec());
        txn.put(Area::Meta, stream_key(self.stream.name()), new.encode());
        // Removing the shadow then discards the old messages.
        let mut shadow = shadow;
        shadow.status.log = old.log;
        shadow.remove(txn);
        txn.publications.push(Publication { stream: self.stream.clone(), status: new.clone(), exclusive: true });
        self.staged = Some(new.clone());
        self.status = new;
        Ok(cut)
    }

    fn first_difference(&self, shadow: &Writer) -> Result<Option<Cut>> {
        let (old, new) = (&self.status, &shadow.status);
        let (before, after) = (self.stored(), shadow.stored());
        if !new.schema.can_read(&old.schema) {
            return Ok(Some(Cut {
                sequence: 0,
                kept: Mark::default(),
                below_final: self.reaches_final(0, &Mark::default()),
            }));
        }
        let shared = old.length.min(new.length);
        let agree = |sequence: u64| Ok(before.digest_at(sequence + 1)? == after.digest_at(sequence + 1)?);
        let sequence = partition_point(old.first.saturating_sub(1).min(shared), shared, agree)?;

        // A watermark stands if neither version has a differing message at or before it.
        let order = new.schema.order();
        let mut differing = Vec::new();
        for reader in [before, after] {
            if order != Order::Arrival && (reader.status.first..reader.status.length).contains(&sequence) {
                differing.push(reader.message(sequence, Parts::View)?.mark.as_progress(order));
            }
        }
        // In time order, more messages may come at a watermark's own time.
        let follows = |next: &Mark, mark: &Mark| next.is_after(mark) || (order == Order::Time && !mark.is_after(next));
        let stands = |mark: &Mark| !mark.is_after(&new.progress) && differing.iter().all(|next| follows(next, mark));
        let Finality { position, mark, .. } = &old.finality;
        let stays_final =
            *position <= sequence.min(new.finality.position) && stands(mark) && !mark.is_after(&new.finality.mark);
        if sequence == old.length && stays_final && stands(&old.progress) {
            return Ok(None);
        }
        let mut kept = after.progress_at(sequence)?;
        if stays_final {
            kept.raise(mark);
        }
        Ok(Some(Cut { sequence, kept, below_final: !stays_final }))
    }

    /// Ends the stream. Its readers get an error, and its messages become garbage.
    pub fn remove(self, txn: &mut Txn) {
        txn.delete(Area::Meta, stream_key(self.stream.name()));
        txn.discard(self.status.log);
        txn.discard(self.status.history);
        let status = Status { removed: true, ..self.status.clone() };
        txn.publications.push(Publication { stream: self.stream.clone(), status, exclusive: true });
    }

    /// Moves the changes so far into `txn`, which must then be committed.
    pub fn stage(&mut self, txn: &mut Txn) -> Result<()> {
        self.take_trims()?;
        if !self.is_changed() {
            return Ok(());
        }
        let exclusive = self.stage_removals(txn)?;
        let status = &self.status;
        self.appended.retain(|message| message.sequence >= status.first_stored);
        // After a cut, new messages take the keys of old ones, which must stand until the commit.
        let is_past_the_end = status.epoch == self.stream.status().epoch && self.stream.is_listed();
        let mut put = |area, kind, sequence, value| match status.log.numbered(kind, sequence) {
            key if is_past_the_end => txn.put_ahead(area, key, value),
            key => txn.put(area, key, value),
        };
        for (last, chunk) in chunk::encode(&self.appended) {
            put(Area::Log, CHUNKS, last, chunk.into());
        }
        for message in self.appended.drain(..).filter(|message| !message.view.is_empty()) {
            put(Area::Blob, PAYLOADS, message.sequence, message.payload);
        }
        for (cut, epoch) in self.cuts.drain(..).rev().zip((0..=status.epoch).rev()) {
            txn.put(Area::Meta, status.cut_key(epoch), cut.encode_to_vec());
        }
        if self.staged.as_ref().is_none_or(|staged| !Arc::ptr_eq(&staged.schema, &status.schema)) {
            txn.put(Area::Meta, Status::schema_key(status.history), status.schema.encode_to_vec());
        }
        txn.put(Area::Meta, stream_key(self.stream.name()), status.encode());
        txn.publications.push(Publication { stream: self.stream.clone(), status: status.clone(), exclusive });
        self.staged = Some(status.clone());
        Ok(())
    }

    /// Commits this writer's changes by themselves. It blocks until they are durable.
    pub fn commit(&mut self) -> Result<()> {
        let mut txn = self.stream.store.begin();
        self.stage(&mut txn)?;
        txn.commit()
    }

    /// Takes up what was asked through [`Stream::evict`] and [`Stream::prune`].
    fn take_trims(&mut self) -> Result<()> {
        let durable = self.stream.status();
        // Trimming reads the store, so it waits out any cut or trim that is not there yet.
        let front = |status: &Status| (status.epoch, status.log, status.first, status.first_stored);
        if front(&durable) != front(&self.status) {
            return Ok(());
        }
        let Trims { evict, prune } = std::mem::take(&mut *self.stream.shared.trims.lock());
        let standing = |request: Option<(u64, u64)>| {
            let Some((epoch, position)) = request else { return Ok::<_, Error>(None) };
            let stands = self.stored().cut_since(epoch)?.is_none_or(|cut| cut.sequence >= position);
            Ok(stands.then_some(position.min(durable.finality.position)))
        };
        let (evict, prune) = (standing(evict)?, standing(prune)?);
        if let Some(position) = prune {
            self.prune(position)?;
        }
        if let Some(position) = evict {
            self.evict(position);
        }
        Ok(())
    }

    /// Deletes what was evicted from the front and cut from the back. Says whether there was any.
    fn stage_removals(&self, txn: &mut Txn) -> Result<bool> {
        let Some(staged) = &self.staged else { return Ok(false) };
        let (log, first, end) = (staged.log, self.status.first_stored, self.stored_length());
        let (evicted, voided) = (staged.first_stored..first.min(end), end.max(staged.first_stored)..staged.length);
        let any = !evicted.is_empty() || !voided.is_empty();
        for range in [evicted, voided].into_iter().filter(|range| !range.is_empty()) {
            for chunk in self.stored().chunks(range.start) {
                let (kept, gone): (Vec<_>, Vec<_>) =
                    chunk?.into_iter().partition(|message| (first..end).contains(&message.sequence));
                let Some(last) = kept.last().into_iter().chain(gone.last()).map(|message| message.sequence).max()
                else {
                    continue;
                };
                txn.delete(Area::Log, log.numbered(CHUNKS, last));
                for message in gone.iter().filter(|message| !message.view.is_empty()) {
                    txn.delete(Area::Blob, log.numbered(PAYLOADS, message.sequence));
                }
                for (last, chunk) in chunk::encode(&kept) {
                    txn.put(Area::Log, log.numbered(CHUNKS, last), chunk);
                }
                if last + 1 >= range.end {
                    break;
                }
            }
        }
        Ok(any)
    }

    fn reaches_final(&self, sequence: u64, kept: &Mark) -> bool {
        sequence < self.status.finality.position || self.status.finality.mark.is_after(kept)
    }

    /// How many of the stream's messages come from earlier commits.
    fn stored_length(&self) -> u64 {
        self.status.length - self.appended.len() as u64
    }

    fn stored(&self) -> Reader<'_> {
        Reader { stream: &self.stream, status: self.staged.as_ref().unwrap_or(&self.status) }
    }

    fn digest_at(&self, position: u64) -> Result<Digest> {
        if position == self.status.length {
            Ok(self.status.digest)
        } else if position == self.status.finality.position {
            Ok(self.status.finality.digest)
        } else if position > self.stored_length() {
            Ok(self.message(position - 1, Parts::View)?.digest)
        } else {
            self.stored().digest_at(position)
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stream.shared.has_writer.store(false, Ordering::SeqCst);
    }
}
