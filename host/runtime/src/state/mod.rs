//! A plugin's key-value state: two generations of entries in memory, in front of the store.
//!
//! Each step records the values that it replaced, so that a trap or a reorg can put them back.

mod backing;
mod generation;
mod scan;

use std::collections::BTreeMap;
use std::sync::Arc;

use weir_abi::int::{MAX_BIGINT_BYTES, add_signed};
use weir_stream::{Area, Space, Store, Txn};

use crate::Fault;
use backing::{Backing, Frozen, put_change};
use generation::{ENTRY_BYTES, Generation, Key, Value};
pub use scan::{StatePage, StateQuery};

const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 16 << 20;
/// What one step may write, counting the values that it replaces.
const MAX_STEP_BYTES: usize = 128 << 20;
/// A restart reads the records of changes again, so they may only grow to this many times the entries that they make.
const MOST_REWRITES: usize = 4;

/// What a key held before a step first changed it.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Undo {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", optional, tag = "2")]
    pub value: Option<Vec<u8>>,
}

pub struct State {
    backing: Backing,
    young: Generation,
    old: Option<Arc<Frozen>>,
    /// For both generations together.
    memory_limit: usize,
    /// The generations hold every key, so a miss needs no read.
    is_complete: bool,
    /// The young entries that the next commit must hold.
    dirty: Vec<u32>,
    dirty_bytes: usize,
    /// The changed young entries. Only a scan needs them in order, so it sorts them.
    unsorted: Vec<u32>,
    sorted: BTreeMap<Key, u32>,
    step_bytes: usize,
    undo: Vec<(u32, Option<Value>)>,
    pub(crate) is_read_only: bool,
}

fn check_key(key: &[u8]) -> Result<(), Fault> {
    match key.len() {
        1..=MAX_KEY_BYTES => Ok(()),
        length => Err(Fault::Failed(format!("a state key has {length} bytes, and must have 1 to {MAX_KEY_BYTES}"))),
    }
}

fn unreadable(error: weir_stream::Error) -> Fault {
    Fault::Passing(error.to_string())
}

impl State {
    pub(crate) fn open(store: Store, space: Space, memory_limit: usize) -> weir_stream::Result<Self> {
        let is_complete = store.scan(Area::State, &space.key(&[])).next().is_none();
        let mut young = Generation::default();
        let backing = Backing::open(store, space, |key, value| {
            let index = young.entries.get_index_of(key).unwrap_or_else(|| young.insert(key, None));
            young.replace(index, value.map(Value::from_slice));
            young.entries[index].is_changed = true;
        })?;
        Ok(Self {
            backing,
            unsorted: (0..young.entries.len() as u32).collect(),
            young,
            old: None,
            memory_limit,
            is_complete,
            dirty: Vec::new(),
            dirty_bytes: 0,
            sorted: BTreeMap::new(),
            step_bytes: 0,
            undo: Vec::new(),
            is_read_only: false,
        })
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Value>, Fault> {
        check_key(key)?;
        if let Some(entry) = self.young.entries.get(key) {
            return Ok(entry.value().map(Value::from_slice));
        }
        let value = self.older(key)?;
        if self.young.bytes < self.memory_limit / 2 && (value.is_some() || !self.is_complete) {
            self.young.insert(key, value.as_deref());
        }
        Ok(value)
    }

    /// The value of a key that the young generation lacks.
    fn older(&self, key: &[u8]) -> Result<Option<Value>, Fault> {
        if let Some(entry) = self.old.as_ref().and_then(|old| old.generation.entries.get(key)) {
            return Ok(entry.value().map(Value::from_slice));
        }
        if self.is_complete {
            return Ok(None);
        }
        let stored = self.backing.store.get(Area::State, &self.backing.space.key(key)).map_err(unreadable)?;
        Ok(stored.as_deref().map(Value::from_slice))
    }

    /// Sets a key, or with `None` deletes it.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Fault> {
        if let Some(size) = value.map(<[u8]>::len).filter(|size| *size > MAX_VALUE_BYTES) {
            return Err(Fault::Failed(format!("a state value has {size} bytes, and the limit is {MAX_VALUE_BYTES}")));
        }
        let index = self.writable(key)?;
        self.change(index, value.map(Value::from_slice));
        self.check_step_size()
    }

    /// Adds to the integer at `key`, and returns the sum.
    pub fn add(&mut self, key: &[u8], delta: &[u8]) -> Result<Value, Fault> {
        let index = self.writable(key)?;
        let sum = add_signed(self.young.at(index).1.value().unwrap_or_default(), delta, Value::from_slice).ok_or_else(
            || Fault::Failed(format!("state `add` takes and gives integers of at most {MAX_BIGINT_BYTES} bytes")),
        )?;
        self.change(index, Some(Value::from_slice(&sum)));
        self.check_step_size().map(|()| sum)
    }

    fn writable(&mut self, key: &[u8]) -> Result<usize, Fault> {
        check_key(key)?;
        if self.is_read_only {
            return Err(Fault::Failed("the invalidate hook may read state, but not change it".into()));
        }
        self.index_of(key)
    }

    fn check_step_size(&self) -> Result<(), Fault> {
        match self.step_bytes {
            0..=MAX_STEP_BYTES => Ok(()),
            _ => Err(Fault::Failed(format!("it changed more than {} MiB of state in one step", MAX_STEP_BYTES >> 20))),
        }
    }

    /// Brings a key into the young generation.
    fn index_of(&mut self, key: &[u8]) -> Result<usize, Fault> {
        match self.young.entries.get_index_of(key) {
            Some(index) => Ok(index),
            None => self.older(key).map(|value| self.young.insert(key, value.as_deref())),
        }
    }

    /// Replaces a value, and keeps the old one if this step had not yet changed it.
    fn change(&mut self, index: usize, value: Option<Value>) {
        let size = |value: &Option<Value>| value.as_ref().map_or(0, Value::len);
        let new_bytes = size(&value);
        let old = self.young.replace(index, value);
        let (old_bytes, key_bytes) = (size(&old), self.young.at(index).0.len());
        let entry = &mut self.young.entries[index];
        if !std::mem::replace(&mut entry.is_changed, true) {
            self.unsorted.push(index as u32);
        }
        if std::mem::replace(&mut entry.is_dirty, true) {
            self.dirty_bytes += new_bytes.saturating_sub(old_bytes);
        } else {
            self.dirty_bytes += key_bytes + new_bytes + 4;
            self.dirty.push(index as u32);
        }
        if std::mem::replace(&mut entry.is_saved, true) {
            self.step_bytes = (self.step_bytes + new_bytes).saturating_sub(old_bytes);
        } else {
            self.step_bytes += ENTRY_BYTES + key_bytes + old_bytes + new_bytes;
            self.undo.push((index as u32, old));
        }
    }

    /// Ends a step, and gives what it replaced. Dropping that unread costs little.
    pub(crate) fn end_step(&mut self) -> impl Iterator<Item = Undo> {
        self.step_bytes = 0;
        self.undo.iter().for_each(|(index, _)| self.young.entries[*index as usize].is_saved = false);
        self.undo.drain(..).map(|(index, value)| Undo {
            key: self.young.at(index as usize).0.to_vec(),
            value: value.map(Value::into_vec),
        })
    }

    /// Ends a step, and takes back all that it wrote.
    pub(crate) fn abort_step(&mut self) -> Result<(), Fault> {
        let undo: Vec<Undo> = self.end_step().collect();
        self.restore(undo)
    }

    pub(crate) fn restore(&mut self, undo: Vec<Undo>) -> Result<(), Fault> {
        for Undo { key, value } in undo {
            let index = self.index_of(&key)?;
            self.change(index, value.as_deref().map(Value::from_slice));
        }
        drop(self.end_step());
        Ok(())
    }

    /// About how much the next commit has to write.
    pub(crate) fn dirty_bytes(&self) -> usize {
        self.dirty_bytes
    }

    /// Moves the changes into `txn`, between two steps. The commit before it must be complete.
    pub(crate) fn stage(&mut self, txn: &mut Txn) -> weir_stream::Result<()> {
        if !self.dirty.is_empty() {
            let mut record = Vec::with_capacity(std::mem::take(&mut self.dirty_bytes));
            for index in self.dirty.drain(..).map(|index| index as usize) {
                self.young.entries[index].is_dirty = false;
                let (key, entry) = self.young.at(index);
                put_change(&mut record, key, entry.value());
            }
            self.backing.stage(record, txn)?;
        }
        let bytes = self.young.bytes + self.sorted.len() * ENTRY_BYTES;
        let most_recorded = (MOST_REWRITES * bytes).clamp(self.memory_limit / 64, self.memory_limit / 2);
        if bytes >= self.memory_limit / 2 && bytes > 0 || self.backing.record_bytes > most_recorded {
            let frozen = self.backing.freeze(std::mem::take(&mut self.young), txn)?;
            self.is_complete &= self.old.replace(frozen).is_none();
            (self.unsorted, self.sorted) = Default::default();
        }
        Ok(())
    }
}
