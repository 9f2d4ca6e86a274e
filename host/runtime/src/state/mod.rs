//! A plugin's key-value state: a bounded write-back map in front of the store.
//!
//! Each step records the values that it replaced, so that a trap or a reorg can put them back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use weir_abi::int::{MAX_BIGINT_BYTES, add_signed};
use weir_stream::{Area, Space, Store, Txn};

use crate::Fault;

const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 16 << 20;
/// What one step may write, counting the values that it replaces.
const MAX_STEP_BYTES: usize = 128 << 20;
const MAX_PAGE_ENTRIES: usize = 10_000;
const MAX_PAGE_BYTES: usize = 2 << 20;
/// The memory that an entry takes besides its key and value.
const ENTRY_BYTES: usize = 96;

type Key = Arc<[u8]>;
type Value = Option<Vec<u8>>;
/// Keys with their values, in key order.
type Entries = Vec<(Vec<u8>, Vec<u8>)>;

/// What a key held before a step first changed it.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Undo {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", optional, tag = "2")]
    pub value: Value,
}

struct Entry {
    value: Value,
    /// The last step that changed it.
    step: u64,
    is_dirty: bool,
}

/// Which entries to read.
#[derive(Debug, Clone, Default)]
pub struct StateQuery {
    pub prefix: Vec<u8>,
    pub after: Option<Vec<u8>>,
    pub limit: usize,
    /// See `ReadStateRequest.sequence`.
    pub sequence: Option<u64>,
}

#[derive(Debug, Clone, Default)]
pub struct StatePage {
    pub entries: Entries,
    pub more: bool,
    pub sequence: Option<u64>,
    pub epoch: u64,
}

pub struct State {
    store: Store,
    space: Space,
    cache: HashMap<Key, Entry>,
    cache_bytes: usize,
    cache_limit: usize,
    /// The cache holds every key, so a miss needs no read.
    is_complete: bool,
    /// Keys that differ from the store. Only a scan needs them in order, so it sorts them.
    dirty: Vec<Key>,
    sorted_dirty: BTreeSet<Key>,
    dirty_bytes: usize,
    /// Keys of a commit that is still under way.
    flushing: Vec<Key>,
    sorted_flushing: BTreeSet<Key>,
    step: u64,
    step_bytes: usize,
    undo: Vec<(Key, Value)>,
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

fn size(value: &Value) -> usize {
    value.as_ref().map_or(0, Vec::len)
}

impl State {
    pub(crate) fn new(store: Store, space: Space, cache_limit: usize) -> Self {
        Self {
            is_complete: store.scan(Area::State, &space.key(&[])).next().is_none(),
            store,
            space,
            cache: HashMap::new(),
            cache_bytes: 0,
            cache_limit,
            dirty: Vec::new(),
            sorted_dirty: BTreeSet::new(),
            dirty_bytes: 0,
            flushing: Vec::new(),
            sorted_flushing: BTreeSet::new(),
            step: 1,
            step_bytes: 0,
            undo: Vec::new(),
            is_read_only: false,
        }
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Value, Fault> {
        check_key(key)?;
        if let Some(entry) = self.cache.get(key) {
            return Ok(entry.value.clone());
        }
        if self.is_complete {
            return Ok(None);
        }
        let value = self.store.get(Area::State, &self.space.key(key)).map_err(unreadable)?.map(Vec::from);
        if self.cache_bytes < self.cache_limit {
            self.cache_bytes += ENTRY_BYTES + key.len() + size(&value);
            self.cache.insert(key.into(), Entry { value: value.clone(), step: 0, is_dirty: false });
        }
        Ok(value)
    }

    /// Sets a key, or with `None` deletes it.
    pub fn set(&mut self, key: &[u8], value: Value) -> Result<(), Fault> {
        if size(&value) > MAX_VALUE_BYTES {
            return Err(Fault::Failed(format!(
                "a state value has {} bytes, and the limit is {MAX_VALUE_BYTES}",
                size(&value)
            )));
        }
        self.write(key, |_| Ok(value))
    }

    /// Adds to the integer at `key`, and returns the sum.
    pub fn add(&mut self, key: &[u8], delta: &[u8]) -> Result<Vec<u8>, Fault> {
        let overflow =
            || Fault::Failed(format!("state `add` takes and gives integers of at most {MAX_BIGINT_BYTES} bytes"));
        let mut sum = Vec::new();
        self.write(key, |old| {
            sum = add_signed(old.unwrap_or_default(), delta).ok_or_else(overflow)?;
            Ok(Some(sum.clone()))
        })?;
        Ok(sum)
    }

    fn write(&mut self, key: &[u8], new: impl FnOnce(Option<&[u8]>) -> Result<Value, Fault>) -> Result<(), Fault> {
        check_key(key)?;
        if self.is_read_only {
            return Err(Fault::Failed("the invalidate hook may read state, but not change it".into()));
        }
        if self.step_bytes > MAX_STEP_BYTES {
            return Err(Fault::Failed(format!(
                "it changed more than {} MiB of state in one step",
                MAX_STEP_BYTES >> 20
            )));
        }
        self.change(key, new)
    }

    /// Replaces a value, and keeps the old one if this step had not yet changed it.
    fn change(&mut self, key: &[u8], new: impl FnOnce(Option<&[u8]>) -> Result<Value, Fault>) -> Result<(), Fault> {
        let mut slot = match self.cache.entry_ref(key) {
            EntryRef::Occupied(slot) => slot,
            EntryRef::Vacant(slot) => {
                let stored = if self.is_complete {
                    None
                } else {
                    self.store.get(Area::State, &self.space.key(key)).map_err(unreadable)?
                };
                let value = stored.map(Vec::from);
                self.cache_bytes += ENTRY_BYTES + key.len() + size(&value);
                slot.insert_entry_with_key(key.into(), Entry { value, step: 0, is_dirty: false })
            }
        };
        let (key, entry) = (slot.key().clone(), slot.get_mut());
        let value = new(entry.value.as_deref())?;
        let (old_bytes, new_bytes) = (size(&entry.value), size(&value));
        let old = std::mem::replace(&mut entry.value, value);
        self.cache_bytes = self.cache_bytes + new_bytes - old_bytes;
        if std::mem::replace(&mut entry.is_dirty, true) {
            self.dirty_bytes += new_bytes.saturating_sub(old_bytes);
        } else {
            self.dirty_bytes += ENTRY_BYTES + key.len() + new_bytes;
            self.dirty.push(key.clone());
        }
        if std::mem::replace(&mut entry.step, self.step) == self.step {
            self.step_bytes = (self.step_bytes + new_bytes).saturating_sub(old_bytes);
        } else {
            self.step_bytes += ENTRY_BYTES + key.len() + old_bytes + new_bytes;
            self.undo.push((key, old));
        }
        Ok(())
    }

    /// One page of the entries that start with `prefix` and sort after `after`.
    pub fn scan(&mut self, prefix: &[u8], after: Option<&[u8]>, limit: usize) -> Result<Entries, Fault> {
        if prefix.len().max(after.map_or(0, <[u8]>::len)) > MAX_KEY_BYTES {
            return Err(Fault::Failed(format!("a scan's prefix or start has more than {MAX_KEY_BYTES} bytes")));
        }
        self.sorted_dirty.extend(self.dirty.drain(..));
        self.sorted_flushing.extend(self.flushing.drain(..));
        let range = (start_bound(prefix, after), Bound::Unbounded);
        let mut sets = [&self.sorted_dirty, &self.sorted_flushing].map(|keys| keys.range::<[u8], _>(range).peekable());
        let changed = std::iter::from_fn(|| {
            let key = sets.iter_mut().filter_map(|keys| keys.peek().copied()).min()?;
            sets.iter_mut().for_each(|keys| _ = keys.next_if_eq(&key));
            Some((&key[..], self.cache.get(key).and_then(|entry| entry.value.as_deref())))
        });
        Ok(self.page(prefix, after, limit, changed).map_err(unreadable)?.entries)
    }

    /// Reads the store, which must hold every change, as it was before `undone`, which is oldest first.
    pub(crate) fn read_before(&self, query: &StateQuery, undone: &[Undo]) -> weir_stream::Result<StatePage> {
        let earlier: BTreeMap<&[u8], _> =
            undone.iter().rev().map(|undo| (&undo.key[..], undo.value.as_deref())).collect();
        let range = (start_bound(&query.prefix, query.after.as_deref()), Bound::Unbounded);
        let changed = earlier.range::<[u8], _>(range).map(|(key, value)| (*key, *value));
        self.page(&query.prefix, query.after.as_deref(), query.limit, changed)
    }

    /// Lays `changed`, which is sorted and starts where the page does, over the store.
    fn page<'a>(
        &self,
        prefix: &[u8],
        after: Option<&[u8]>,
        limit: usize,
        changed: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> weir_stream::Result<StatePage> {
        let mut page = StatePage::default();
        if prefix.len().max(after.map_or(0, <[u8]>::len)) > MAX_KEY_BYTES {
            return Ok(page);
        }
        let own = self.space.key(&[]).len();
        let mut stored =
            self.store.scan_after(Area::State, &self.space.key(prefix), &self.space.key(after.unwrap_or_default()));
        let mut next_stored: Option<(Bytes, Bytes)> = stored.next().transpose()?;
        let mut changed = changed.take_while(|(key, _)| key.starts_with(prefix)).peekable();
        let mut bytes = 0;
        loop {
            let newer = changed.next_if(|(key, _)| next_stored.as_ref().is_none_or(|stored| *key <= &stored.0[own..]));
            let (key, value) = match (newer, &next_stored) {
                (Some((key, value)), _) => (key.to_vec(), value.map(<[u8]>::to_vec)),
                (None, Some((key, value))) => (key[own..].to_vec(), Some(value.to_vec())),
                (None, None) => return Ok(page),
            };
            if next_stored.as_ref().is_some_and(|stored| stored.0[own..] == key) {
                next_stored = stored.next().transpose()?;
            }
            let Some(value) = value else { continue };
            if page.entries.len() >= limit.min(MAX_PAGE_ENTRIES) || bytes >= MAX_PAGE_BYTES {
                page.more = true;
                return Ok(page);
            }
            bytes += key.len() + value.len();
            page.entries.push((key, value));
        }
    }

    /// Ends a step, and gives what it replaced. Dropping that unread costs little.
    pub(crate) fn end_step(&mut self) -> impl Iterator<Item = Undo> {
        self.step += 1;
        self.step_bytes = 0;
        self.undo.drain(..).map(|(key, value)| Undo { key: key.to_vec(), value })
    }

    /// Ends a step, and takes back all that it wrote.
    pub(crate) fn abort_step(&mut self) -> Result<(), Fault> {
        let undo: Vec<Undo> = self.end_step().collect();
        self.restore(undo)
    }

    pub(crate) fn restore(&mut self, undo: Vec<Undo>) -> Result<(), Fault> {
        for Undo { key, value } in undo {
            self.change(&key, |_| Ok(value))?;
        }
        drop(self.end_step());
        Ok(())
    }

    /// About how much the next commit has to write.
    pub(crate) fn dirty_bytes(&self) -> usize {
        self.dirty_bytes
    }

    /// Moves the changes into `txn`. The commit before it must be complete.
    pub(crate) fn stage(&mut self, txn: &mut Txn) {
        if self.cache_bytes > self.cache_limit {
            self.evict();
        }
        self.flushing = std::mem::take(&mut self.dirty);
        self.sorted_flushing = std::mem::take(&mut self.sorted_dirty);
        self.dirty_bytes = 0;
        for key in self.flushing.iter().chain(&self.sorted_flushing) {
            let Some(entry) = self.cache.get_mut(key) else { continue };
            entry.is_dirty = false;
            match &entry.value {
                Some(value) => txn.put(Area::State, self.space.key(key), value.clone()),
                None => txn.delete(Area::State, self.space.key(key)),
            }
        }
    }

    /// Drops the clean entries that were written longest ago, down to about half of the cache.
    fn evict(&mut self) {
        let mut ages: Vec<u64> = self.cache.values().map(|entry| entry.step).collect();
        let middle = ages.len() / 2;
        let oldest_kept = *ages.select_nth_unstable(middle).1 + 1;
        self.cache.retain(|_, entry| entry.is_dirty || entry.step >= oldest_kept);
        self.cache_bytes = self.cache.iter().map(|(key, entry)| ENTRY_BYTES + key.len() + size(&entry.value)).sum();
        self.is_complete = false;
    }
}

fn start_bound<'a>(prefix: &'a [u8], after: Option<&'a [u8]>) -> Bound<&'a [u8]> {
    after.filter(|after| *after >= prefix).map_or(Bound::Included(prefix), Bound::Excluded)
}
