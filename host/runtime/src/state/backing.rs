//! How state reaches the disk.
//!
//! A commit holds its changes packed into one record, since the store's cost is per key. Much later, a whole
//! generation of changes is merged into the store's sorted keys, in the background, and its records are deleted.
//! So the sorted keys, with the remaining records laid over them in order, are the state as of the last commit.

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use weir_abi::wire::{Malformed, put_bytes, take_bytes, take_varint};
use weir_stream::{Area, Error, Result, Space, Store, Txn};

use super::generation::Generation;

const RECORDS: u8 = b'c';

/// A generation that takes no more changes.
pub struct Frozen {
    pub generation: Generation,
    sorted: OnceLock<Vec<u32>>,
}

impl Frozen {
    /// Its changes in key order, from the first key that `is_before` does not hold for.
    pub fn changes(&self, is_before: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let sorted = self.sorted.get_or_init(|| self.generation.sorted_changes());
        let at = |index: &u32| self.generation.at(*index as usize);
        let first = sorted.partition_point(|index| is_before(at(index).0));
        sorted[first..].iter().map(at).map(|(key, entry)| (key, entry.value()))
    }
}

enum Merge {
    /// It waits for the commit of its last record, as the sorted keys must never run ahead of a commit.
    Waiting(Arc<Frozen>),
    Running(JoinHandle<Result<()>>),
}

pub struct Backing {
    pub store: Store,
    pub space: Space,
    /// The numbers of the stored records.
    records: std::ops::Range<u64>,
    /// The size of the records since the last generation was frozen.
    pub record_bytes: usize,
    /// With the number of the first record that it does not cover.
    merge: Option<(Merge, u64)>,
}

pub fn put_change(record: &mut Vec<u8>, key: &[u8], value: Option<&[u8]>) {
    put_bytes(record, key);
    record.push(value.is_some().into());
    put_bytes(record, value.unwrap_or_default());
}

fn take_change<'a>(record: &mut &'a [u8]) -> Result<(&'a [u8], Option<&'a [u8]>), Malformed> {
    let (key, is_present, value) = (take_bytes(record)?, take_varint(record)? != 0, take_bytes(record)?);
    Ok((key, is_present.then_some(value)))
}

impl Backing {
    /// Passes the recorded changes to `apply`, oldest first.
    pub fn open(store: Store, space: Space, mut apply: impl FnMut(&[u8], Option<&[u8]>)) -> Result<Self> {
        let (mut records, mut record_bytes) = (None, 0);
        for entry in store.scan(Area::Changes, &space.key(&[RECORDS])) {
            let (key, record) = entry?;
            let number = u64::from_be_bytes(*key.last_chunk().ok_or(Malformed)?);
            records.get_or_insert(number..number).end = number + 1;
            record_bytes += record.len();
            let mut rest = &record[..];
            while !rest.is_empty() {
                let (key, value) = take_change(&mut rest)?;
                apply(key, value);
            }
        }
        Ok(Self { store, space, records: records.unwrap_or_default(), record_bytes, merge: None })
    }

    /// Adds a record. The commit before `txn` must be complete.
    pub fn stage(&mut self, record: Vec<u8>, txn: &mut Txn) -> Result<()> {
        self.start_merge()?;
        if matches!(&self.merge, Some((Merge::Running(thread), _)) if thread.is_finished()) {
            self.finish_merge(txn)?;
        }
        self.record_bytes += record.len();
        txn.put(Area::Changes, self.space.numbered(RECORDS, self.records.end), record);
        self.records.end += 1;
        Ok(())
    }

    /// Takes the generation that the records so far cover. It waits until the one before is merged.
    pub fn freeze(&mut self, generation: Generation, txn: &mut Txn) -> Result<Arc<Frozen>> {
        self.start_merge()?;
        self.finish_merge(txn)?;
        let frozen = Arc::new(Frozen { generation, sorted: OnceLock::new() });
        (self.merge, self.record_bytes) = (Some((Merge::Waiting(frozen.clone()), self.records.end)), 0);
        Ok(frozen)
    }

    fn start_merge(&mut self) -> Result<()> {
        let Some((merge, _)) = &mut self.merge else { return Ok(()) };
        let Merge::Waiting(frozen) = merge else { return Ok(()) };
        let (store, space, frozen) = (self.store.clone(), self.space, frozen.clone());
        let ingest = move || {
            let changes = frozen.changes(|_| false).map(|(key, value)| (space.key(key), value.map(<[u8]>::to_vec)));
            store.ingest(Area::State, changes.map(|(key, value)| (key.into(), value.map(Into::into))))
        };
        let thread = std::thread::Builder::new().name("weir-state".into()).spawn(ingest);
        *merge = Merge::Running(thread.map_err(|error| Error::Storage(format!("cannot start a thread: {error}")))?);
        Ok(())
    }

    fn finish_merge(&mut self, txn: &mut Txn) -> Result<()> {
        let Some((Merge::Running(thread), end)) = self.merge.take() else { return Ok(()) };
        thread.join().map_err(|_| Error::Storage("merging a plugin's state panicked".into()))??;
        (self.records.start..end).for_each(|number| txn.delete(Area::Changes, self.space.numbered(RECORDS, number)));
        self.records.start = end;
        Ok(())
    }
}

/// Whoever opens or deletes the state next must find the store at rest.
impl Drop for Backing {
    fn drop(&mut self) {
        if let Some((Merge::Running(thread), _)) = self.merge.take() {
            let _ = thread.join();
        }
    }
}
