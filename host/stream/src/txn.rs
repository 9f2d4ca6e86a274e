//! Atomic, durable commits. Concurrent ones share a sync.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use fjall::{AbstractTree, PersistMode};
use parking_lot::{Mutex, RwLock};

use crate::store::garbage_key;
use crate::{Area, Error, Result, Space, Status, Store, Stream};

/// fjall panics on longer keys, and on empty ones.
const MAX_KEY_BYTES: usize = u16::MAX as usize;
/// Writing ahead of a commit makes a new file, which pays from this size on.
const LEAST_AHEAD_BYTES: usize = 1 << 20;
/// fjall then lists all the area's files anew, so the more there are, the larger a new one must be.
const AHEAD_BYTES_PER_FILE: usize = 8 << 10;

#[derive(Default)]
pub(crate) struct Syncer {
    written: AtomicU64,
    synced: Mutex<u64>,
    /// Shared by the commits that are written and not yet synced.
    pub committing: RwLock<()>,
    pub failure: OnceLock<String>,
    /// For tests: how many more commits succeed.
    pub commits_left: Mutex<Option<u64>>,
}

impl Syncer {
    /// Takes no more writes from now on.
    pub fn fail(&self, error: fjall::Error) -> Error {
        let error = Error::from(error);
        self.failure.get_or_init(|| if let Error::Storage(cause) = &error { cause.clone() } else { error.to_string() });
        error
    }

    /// Returns once all that the caller wrote is on disk.
    fn sync(&self, store: &Store) -> fjall::Result<()> {
        let ticket = self.written.fetch_add(1, Ordering::SeqCst) + 1;
        let mut synced = self.synced.lock();
        if *synced < ticket {
            let covered = self.written.load(Ordering::SeqCst);
            let last = store.keyspace(Area::Meta).tree.get_highest_seqno();
            store.0.db.persist(PersistMode::SyncData)?;
            last.map_or(Ok(()), |batch| store.0.receipt.write(batch))?;
            *synced = covered;
        }
        Ok(())
    }
}

/// A stream's new status, to be shown once it is durable.
pub(crate) struct Publication {
    pub stream: Stream,
    pub status: Status,
    /// The commit changes messages that readers can see, so they must wait it out.
    pub exclusive: bool,
}

/// Changes that reach the disk together. Of several to one key, the last counts.
#[must_use = "nothing is stored until `commit`"]
pub struct Txn {
    store: Store,
    changes: Vec<(Area, Bytes, Option<Bytes>)>,
    /// Values that nothing reads until the commit says so. They may reach the disk before it.
    ahead: Vec<(Area, Bytes, Bytes)>,
    pub(crate) publications: Vec<Publication>,
}

impl Txn {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, changes: Vec::new(), ahead: Vec::new(), publications: Vec::new() }
    }

    pub fn put(&mut self, area: Area, key: impl Into<Bytes>, value: impl Into<Bytes>) {
        self.changes.push((area, key.into(), Some(value.into())));
    }

    /// For a key past the end of a stored stream, which no other change of this commit names.
    pub(crate) fn put_ahead(&mut self, area: Area, key: Vec<u8>, value: Bytes) {
        self.ahead.push((area, key.into(), value));
    }

    pub fn delete(&mut self, area: Area, key: impl Into<Bytes>) {
        self.changes.push((area, key.into(), None));
    }

    /// Leaves all of `space` to [`Store::collect_garbage`].
    pub fn discard(&mut self, space: Space) {
        self.put(Area::Meta, garbage_key(space), space.key(&[]));
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    fn write_ahead(&mut self) -> Result<()> {
        self.ahead.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        for values in std::mem::take(&mut self.ahead).chunk_by(|a, b| a.0 == b.0) {
            let changes = values.iter().map(|(_, key, value)| (key.clone(), Some(value.clone())));
            let bytes: usize = values.iter().map(|(_, _, value)| value.len()).sum();
            let files = || self.store.keyspace(values[0].0).blob_file_count();
            if bytes >= LEAST_AHEAD_BYTES && bytes >= AHEAD_BYTES_PER_FILE * files() {
                self.store.ingest(values[0].0, changes)?;
            } else {
                self.changes.splice(..0, changes.map(|(key, value)| (values[0].0, key, value)));
            }
        }
        Ok(())
    }

    /// Writes and syncs, and only then tells readers. It blocks.
    pub fn commit(mut self) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.write_ahead()?;
        let shared = &self.store.0;
        if let Some(left) = &mut *shared.syncer.commits_left.lock() {
            match left.checked_sub(1) {
                Some(fewer) => *left = fewer,
                None => _ = shared.syncer.failure.set("the power was cut".into()),
            }
        }
        if let Some(failure) = shared.syncer.failure.get() {
            return Err(Error::Storage(failure.clone()));
        }
        // fjall is faster on sorted keys, and gives all of a batch one version.
        self.changes.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        let mut batch = shared.db.batch().durability(None);
        crate::recovery::stamp(&mut batch, &shared.db, self.store.keyspace(Area::Meta));
        let mut changes = self.changes.into_iter().peekable();
        while let Some((area, key, value)) = changes.next() {
            if key.is_empty() || key.len() > MAX_KEY_BYTES {
                return Err(Error::Storage(format!("a key has {} bytes", key.len())));
            }
            if changes.peek().is_some_and(|next| next.0 == area && next.1 == key) {
                continue;
            }
            match value {
                Some(value) => batch.insert(self.store.keyspace(area), key, value),
                None => batch.remove(self.store.keyspace(area), key),
            }
        }

        let mut exclusive: Vec<&Stream> = self.publications.iter().filter(|p| p.exclusive).map(|p| &p.stream).collect();
        exclusive.sort_by_key(|stream| stream.name());
        exclusive.dedup_by_key(|stream| stream.name().to_owned());
        let _readers_wait: Vec<_> = exclusive.iter().map(|stream| stream.shared.rewriting.write()).collect();
        let committing = shared.syncer.committing.read();
        batch.commit().and_then(|()| shared.syncer.sync(&self.store)).map_err(|error| shared.syncer.fail(error))?;
        drop(committing);
        for publication in &self.publications {
            publication.stream.publish(publication.status.clone());
        }
        Ok(())
    }
}
