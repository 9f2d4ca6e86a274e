//! Looking after a store that runs for long: finding what is old, giving its disk back, and checking the rest.

use std::time::{Duration, Instant};

use crate::store::AREAS;
use crate::stream::partition_point;
use crate::{Area, Error, EventKind, Options, Parts, Result, Start, Store, Stream};

/// With less than this on disk, an area is not worth compacting.
const SMALL_BYTES: u64 = 4 << 20;
/// fjall starts a new journal at the first flush past about this size. Ingestion flushes too, but starts none.
const JOURNAL_BYTES: u64 = 64 << 20;
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);

impl Store {
    /// What the store's files take, journals included.
    pub fn disk_bytes(&self) -> Result<u64> {
        Ok(self.0.db.disk_space()?)
    }

    /// Gives back the disk of deleted messages, which fjall would do only as later writes happen to
    /// reach them. It blocks, and takes time in proportion to the number of chunks that are kept.
    pub fn reclaim(&self) -> Result<()> {
        let areas = [Area::Log, Area::Blob].map(|area| self.keyspace(area));
        let large: Vec<_> = areas.into_iter().filter(|keyspace| keyspace.disk_space() >= SMALL_BYTES).collect();
        if large.is_empty() {
            return Ok(());
        }
        self.flush_all()?;
        // The first pass finds the files that hold nothing alive, and the second drops them.
        for _ in 0..2 {
            large.iter().try_for_each(|keyspace| keyspace.major_compact())?;
        }
        // fjall deletes the files that it has dropped when a memtable next turns over.
        self.touch(&[Area::Meta])?;
        self.flush(Area::Meta)
    }

    /// Reads all that lies beside the chunks of messages, and so has its checksums compared. It blocks.
    pub fn verify(&self) -> Result<()> {
        let snapshot = self.0.db.snapshot();
        let mut areas = AREAS.into_iter().filter(|area| *area != Area::Log);
        areas.try_for_each(|area| self.entries(&snapshot, area).try_for_each(|entry| entry.map(drop)))
    }

    /// How many journals a start would have to read. One that has outgrown its size counts as several.
    pub fn journal_count(&self) -> usize {
        let by_size = self.0.db.journal_disk_space().unwrap_or(0) / JOURNAL_BYTES;
        self.0.db.journal_count().max(by_size as usize)
    }

    /// Moves all that is in memory to tables, which lets fjall delete the journals that are full. It blocks.
    ///
    /// fjall keeps a journal until each area's tables hold a write as new as that area's last one in it. A compaction
    /// can drop that write, if it was a deletion, and then only a newer one frees the journal and all after it.
    pub fn flush_all(&self) -> Result<()> {
        self.touch(&AREAS)?;
        AREAS.into_iter().try_for_each(|area| self.flush(area))
    }

    /// Syncs the receipt of the last commit, and finds out whether a flush or a compaction has failed, which otherwise
    /// only the next commit would. It blocks.
    pub fn look_after(&self) {
        if let Err(error) = self.0.db.persist(fjall::PersistMode::Buffer).and_then(|()| Ok(self.0.receipt.sync()?)) {
            self.0.syncer.fail(error);
        }
    }

    fn touch(&self, areas: &[Area]) -> Result<()> {
        let mut txn = self.begin();
        areas.iter().for_each(|area| txn.put(*area, "flushed-at", crate::now_micros().to_string()));
        txn.commit()
    }

    fn flush(&self, area: Area) -> Result<()> {
        let (keyspace, start) = (self.keyspace(area), Instant::now());
        keyspace.rotate_memtable()?;
        // fjall's own way to wait never returns if the flush fails.
        while keyspace.sealed_memtable_count() > 0 && start.elapsed() < FLUSH_PATIENCE {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

impl Stream {
    /// Withdraws a [`Stream::prune`] that the writer has not taken up.
    pub fn cancel_prune(&self) {
        self.shared.trims.lock().prune = None;
    }

    /// The first sequence that is at most `age` older than the stream's newest time. A message with no time is new.
    pub fn seek_age(&self, age: Duration) -> Result<u64> {
        self.reading(|reader| {
            let (first, length) = (reader.status.first, reader.status.length);
            if first == length {
                return Ok(first);
            }
            let time = |sequence| reader.message(sequence, Parts::View).map(|message| message.mark.time);
            let newest = time(length - 1)?.max(reader.status.progress.time);
            let oldest = newest.saturating_sub(age.as_micros().try_into().unwrap_or(i64::MAX));
            partition_point(first, length, |sequence| Ok((1..oldest).contains(&time(sequence)?)))
        })
    }

    /// Reads every message that is kept, in the archive too, and computes its digest again.
    /// Returns how many it checked. It blocks, and is safe beside a writer.
    pub fn verify(&self) -> Result<u64> {
        let mut checked = 0;
        loop {
            let first = self.status().first;
            match self.verify_from(first, &mut checked) {
                Err(Error::Pruned { oldest, .. }) if oldest > first => {}
                outcome => return outcome.map(|()| checked),
            }
        }
    }

    fn verify_from(&self, first: u64, checked: &mut u64) -> Result<()> {
        let options = Options { start: Start::Sequence(first), follow: false, ..Options::default() };
        let mut subscription = self.subscribe(options)?;
        let (mut next, mut digest) = (subscription.cursor().position, subscription.cursor().digest);
        let damaged = |what: String| Err(Error::Damaged(format!("{what} of `{}` has the wrong digest", self.name())));
        while !subscription.is_done() {
            let batch = subscription.poll()?;
            let status = &batch.status;
            for event in batch.events {
                match event.kind {
                    EventKind::Data { message, .. } => {
                        let records = if status.schema.has_records() { &message.payload[..] } else { &[] };
                        // An empty stream may take a new seed.
                        let before = if next == 0 { status.first_digest } else { digest };
                        digest = before.next(&message.mark, records);
                        if (message.sequence, message.digest) != (next, digest) {
                            return damaged(format!("message {next}"));
                        }
                        (next, *checked) = (next + 1, *checked + 1);
                        let ends = [(status.length, status.digest), (status.finality.position, status.finality.digest)];
                        if ends.iter().any(|end| end.0 == next && end.1 != digest) {
                            return damaged("the record".into());
                        }
                    }
                    EventKind::Invalidate(_) => (next, digest) = (event.cursor.position, event.cursor.digest),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
