//! The entries that a plugin has used over some stretch of time.

use indexmap::IndexMap;
use smallvec::SmallVec;

/// Two addresses and a name fit without an allocation.
pub type Key = SmallVec<[u8; 56]>;
/// So does almost any sum.
pub type Value = SmallVec<[u8; 16]>;

/// The memory that an entry takes in the map, with its hash and its place in the index.
pub const ENTRY_BYTES: usize = size_of::<(Key, Entry)>() + 24;

#[derive(Default)]
pub struct Entry {
    value: Value,
    is_present: bool,
    /// The store's sorted keys do not have this value yet.
    pub is_changed: bool,
    /// Nor does any commit.
    pub is_dirty: bool,
    /// The step in hand has kept what it held before.
    pub is_saved: bool,
}

impl Entry {
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.is_present.then_some(&self.value)
    }
}

#[derive(Default)]
pub struct Generation {
    pub entries: IndexMap<Key, Entry, foldhash::fast::RandomState>,
    /// About how much memory it takes.
    pub bytes: usize,
}

fn spilled<A: smallvec::Array>(bytes: &SmallVec<A>) -> usize {
    if bytes.spilled() { bytes.capacity() } else { 0 }
}

impl Generation {
    #[inline]
    pub fn at(&self, index: usize) -> (&[u8], &Entry) {
        let (key, entry) = self.entries.get_index(index).expect("entries are never removed");
        (key, entry)
    }

    /// Adds a key that is not there, and returns its index.
    #[inline]
    pub fn insert(&mut self, key: &[u8], value: Option<&[u8]>) -> usize {
        let key = Key::from_slice(key);
        self.bytes += ENTRY_BYTES + spilled(&key);
        let index = self.entries.insert_full(key, Entry::default()).0;
        self.replace(index, value.map(Value::from_slice));
        index
    }

    #[inline]
    pub fn replace(&mut self, index: usize, value: Option<Value>) -> Option<Value> {
        let entry = &mut self.entries[index];
        let was_present = std::mem::replace(&mut entry.is_present, value.is_some());
        let old = std::mem::replace(&mut entry.value, value.unwrap_or_default());
        self.bytes = self.bytes + spilled(&entry.value) - spilled(&old);
        was_present.then_some(old)
    }

    /// The indexes of the changed entries, in key order.
    pub fn sorted_changes(&self) -> Vec<u32> {
        let changed = self.entries.iter().zip(0..).filter(|((_, entry), _)| entry.is_changed);
        let mut keys: Vec<(&[u8], u32)> = changed.map(|((key, _), index)| (&key[..], index)).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, index)| index).collect()
    }
}
