//! The data folder: one fjall database that holds every stream, and what their writers keep beside them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use bytes::Bytes;
use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{CompressionType, Database, Keyspace, KeyspaceCreateOptions, KvSeparationOptions, Readable, Snapshot};
use parking_lot::{Mutex, RwLock};

use crate::recovery::{Receipt, Recovery};
use crate::txn::Syncer;
use crate::{Error, Result, Schema, Status, Stream, Txn, Writer};

/// Covers every value in the store. A change to any of them needs a new version and a migration.
pub(crate) const FORMAT: &str = "weir-1";
pub(crate) const STREAMS: &str = "stream/";
const GARBAGE: &[u8] = b"garbage/";
const GARBAGE_PAGE_KEYS: usize = 10_000;

/// Data with one pattern of use, kept in one fjall keyspace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    /// Small records: the catalogue, positions and journals.
    Meta,
    /// Small values under scattered keys: plugin state and caches.
    State,
    /// Large values that are read rarely, compressed: whole blocks and modules.
    Blob,
    /// Chunks of messages.
    Log,
    /// Large values that are soon deleted: the changes to state that wait to be merged into it.
    Changes,
}

pub(crate) const AREAS: [Area; 5] = [Area::Meta, Area::State, Area::Blob, Area::Log, Area::Changes];

impl Area {
    fn open(self, db: &Database) -> fjall::Result<Keyspace> {
        let options = |memtable_mib: u64| KeyspaceCreateOptions::default().max_memtable_size(memtable_mib << 20);
        let separated = |compression| {
            let separation = KvSeparationOptions::default().compression(compression);
            options(16).with_kv_separation(Some(separation))
        };
        match self {
            Self::Meta => db.keyspace("meta", || options(4)),
            // A whole table's filter or index would not fit the cache, and be read again for each key.
            Self::State => db.keyspace("state", || {
                options(16)
                    .filter_block_partitioning_policy(PartitioningPolicy::all(true))
                    .index_block_partitioning_policy(PartitioningPolicy::all(true))
                    .data_block_compression_policy(CompressionPolicy::disabled())
            }),
            Self::Changes => db.keyspace("changes", || separated(CompressionType::None).max_memtable_size(4 << 20)),
            Self::Blob => db.keyspace("blob", || separated(CompressionType::Lz4)),
            Self::Log => db.keyspace("log", || separated(CompressionType::None)),
        }
    }
}

/// A key prefix that one owner has to itself, in every area, and can discard as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Space(pub u64);

impl Space {
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// The leading zero keeps these keys apart from the catalogue's, which are text.
    pub fn key(self, suffix: &[u8]) -> Vec<u8> {
        [&[0], &self.0.to_be_bytes()[..], suffix].concat()
    }

    /// A key in the series `kind`, which sorts by number.
    pub fn numbered(self, kind: u8, number: u64) -> Vec<u8> {
        [&[0], &self.0.to_be_bytes()[..], &[kind], &number.to_be_bytes()].concat()
    }
}

pub(crate) struct Shared {
    pub db: Database,
    pub syncer: Syncer,
    pub receipt: Receipt,
    keyspaces: Vec<Keyspace>,
    path: PathBuf,
    pub streams: RwLock<BTreeMap<String, Arc<crate::stream::Shared>>>,
    collecting: Mutex<()>,
}

/// A handle to an open data folder. The folder is unlocked when the last one is dropped.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Shared>);

impl Store {
    /// Opens the folder, or creates it for its owner alone.
    pub fn open(path: &Path) -> Result<Self> {
        check_format(path)?;
        let recovery = Recovery::begin(path)?;
        let db = Database::builder(recovery.path())
            // Journals are short-lived, so compressing them only costs time.
            .journal_compression(CompressionType::None)
            .max_journaling_size(192 << 20)
            .cache_size(8 << 20)
            // The first worker passes compactions on, and spins for as long as no other is free.
            .worker_threads(4)
            .open()
            .map_err(|error| match error {
                fjall::Error::Locked => Error::Locked(path.into()),
                other => other.into(),
            })?;
        let keyspaces = AREAS.iter().map(|area| area.open(&db)).collect::<fjall::Result<_>>()?;
        let receipt = recovery.finish(&db)?;
        let store = Self(Arc::new(Shared {
            db,
            syncer: Syncer::default(),
            receipt,
            keyspaces,
            path: path.into(),
            streams: RwLock::default(),
            collecting: Mutex::default(),
        }));
        for entry in store.scan(Area::Meta, STREAMS.as_bytes()) {
            let (key, value) = entry?;
            let name = String::from_utf8_lossy(&key[STREAMS.len()..]).into_owned();
            let status = Status::decode(&value, |key| store.get(Area::Meta, key))?;
            store.0.streams.write().insert(name.clone(), crate::stream::Shared::new(name, status));
        }
        store.drop_uncommitted()?;
        Ok(store)
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn stream(&self, name: &str) -> Result<Stream> {
        let shared = self.0.streams.read().get(name).cloned();
        let shared = shared.ok_or_else(|| Error::NotFound(name.into()))?;
        Ok(Stream { store: self.clone(), shared })
    }

    /// Every stream, by name.
    pub fn streams(&self) -> Vec<Stream> {
        let streams = self.0.streams.read();
        streams.values().map(|shared| Stream { store: self.clone(), shared: shared.clone() }).collect()
    }

    /// Starts a stream. It exists, for readers and after a restart, from the writer's first commit.
    ///
    /// Names that users choose pass [`check_name`](crate::check_name), which leaves `.` for derived ones.
    pub fn create(&self, name: &str, schema: Schema) -> Result<Writer> {
        if self.0.streams.read().contains_key(name) {
            return Err(Error::Exists(name.into()));
        }
        let shared = crate::stream::Shared::new(name.into(), Status::new(schema));
        Writer::new(Stream { store: self.clone(), shared }, true)
    }

    /// Starts a set of changes that reach the disk together or not at all.
    pub fn begin(&self) -> Txn {
        Txn::new(self.clone())
    }

    pub fn get(&self, area: Area, key: &[u8]) -> Result<Option<Bytes>> {
        if area == Area::Blob {
            let snapshot = self.0.db.snapshot();
            let value = snapshot.get(self.keyspace(area), key)?.map(Bytes::from);
            return value.map(|value| self.check_length(&snapshot, key, &value).map(|()| value)).transpose();
        }
        Ok(self.keyspace(area).get(key)?.map(Into::into))
    }

    /// fjall unpacks a compressed blob to a length that its checksum leaves out, and pads it with stale memory.
    pub(crate) fn check_length(&self, snapshot: &Snapshot, key: &[u8], value: &[u8]) -> Result<()> {
        match snapshot.size_of(self.keyspace(Area::Blob), key)? {
            Some(length) if length as usize == value.len() => Ok(()),
            _ => Err(Error::Damaged("a value in one of its blob files has the wrong length".into())),
        }
    }

    /// The entries whose keys start with `prefix`, in key order.
    pub fn scan(&self, area: Area, prefix: &[u8]) -> impl Iterator<Item = Result<(Bytes, Bytes)>> + use<> {
        self.keyspace(area).prefix(prefix).map(entry)
    }

    /// As [`Store::scan`], but only the keys that sort after `after`.
    pub fn scan_after(
        &self,
        area: Area,
        prefix: &[u8],
        after: &[u8],
    ) -> impl Iterator<Item = Result<(Bytes, Bytes)>> + use<> {
        let (mut start, mut end) = fjall::util::prefix_to_range(prefix);
        if after >= prefix {
            start = Bound::Excluded(after.into());
            if !after.starts_with(prefix) {
                end = Bound::Included(after.into());
            }
        }
        self.keyspace(area).range((start, end)).map(entry)
    }

    /// Deletes the spaces that commits have discarded. A crash only postpones it.
    pub fn collect_garbage(&self) -> Result<()> {
        let _alone = self.0.collecting.lock();
        for (marker, prefix) in self.scan(Area::Meta, GARBAGE).collect::<Result<Vec<_>>>()? {
            let mut txn = self.begin();
            for area in AREAS {
                let (mut start, end) = fjall::util::prefix_to_range(&prefix);
                // An iterator keeps all that is written during its life in memory, so each page gets a new one.
                loop {
                    let page = self.keyspace(area).range((start, end.clone())).take(GARBAGE_PAGE_KEYS);
                    let keys = page.map(fjall::Guard::key).collect::<fjall::Result<Vec<_>>>()?;
                    keys.iter().for_each(|key| txn.delete(area, key.to_vec()));
                    let Some(last) = keys.get(GARBAGE_PAGE_KEYS - 1) else { break };
                    start = Bound::Excluded(last.clone());
                    std::mem::replace(&mut txn, self.begin()).commit()?;
                }
            }
            txn.delete(Area::Meta, marker);
            txn.commit()?;
        }
        Ok(())
    }

    /// The error after which the store takes no more writes, if there was one.
    pub fn failure(&self) -> Option<String> {
        self.0.syncer.failure.get().cloned()
    }

    /// Injects a crash, for tests: after this many more commits, the store fails until it is opened again.
    pub fn cut_power_after(&self, commits: u64) {
        *self.0.syncer.commits_left.lock() = Some(commits);
    }

    pub(crate) fn keyspace(&self, area: Area) -> &Keyspace {
        &self.0.keyspaces[area as usize]
    }
}

pub(crate) fn stream_key(name: &str) -> String {
    format!("{STREAMS}{name}")
}

pub(crate) fn garbage_key(space: Space) -> Vec<u8> {
    [GARBAGE, &space.0.to_be_bytes()].concat()
}

pub(crate) fn entry(guard: fjall::Guard) -> Result<(Bytes, Bytes)> {
    let (key, value) = guard.into_inner()?;
    Ok((key.into(), value.into()))
}

/// Refuses a folder of another format before anything in it is touched, and stamps a new one.
fn check_format(path: &Path) -> Result<()> {
    let stamp = path.join("FORMAT");
    let create = || -> io::Result<()> {
        crate::disk::create_folder(path, 0o700)?;
        fs::write(&stamp, format!("{FORMAT}\n"))?;
        crate::disk::sync(&stamp)
    };
    match fs::read_to_string(&stamp) {
        Ok(found) if found.trim() == FORMAT => Ok(()),
        Ok(found) if !found.is_empty() => return Err(Error::Format { path: path.into(), found: found.trim().into() }),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => create(),
    }
    .map_err(|cause| Error::Folder { path: path.into(), cause })
}
