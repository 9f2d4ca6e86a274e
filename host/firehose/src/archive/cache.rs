//! What the readers of archives keep in memory. Both kinds of cache drop what was used longest ago.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;

/// A [`Recent`] holds this many entries, whatever the number of readers.
pub const RECENT_ENTRIES: usize = 24;
/// All the streams of a process keep this much of what they fetched from S3.
const FETCHED_BYTES: usize = 64 << 20;
const FETCHED_ENTRIES: usize = 1024;

/// The newest few entries.
pub struct Recent<K, V, const ENTRIES: usize = RECENT_ENTRIES>(Mutex<VecDeque<(K, V)>>);

impl<K, V, const ENTRIES: usize> Default for Recent<K, V, ENTRIES> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq, V, const ENTRIES: usize> Recent<K, V, ENTRIES> {
    pub fn take(&self, key: &K) -> Option<V> {
        let mut entries = self.0.lock();
        let index = entries.iter().position(|entry| entry.0 == *key)?;
        entries.remove(index).map(|entry| entry.1)
    }

    pub fn put(&self, key: K, value: V) {
        let mut entries = self.0.lock();
        entries.push_front((key, value));
        entries.truncate(ENTRIES);
    }

    pub fn get_or(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V>
    where
        V: Clone,
    {
        let value = self.take(&key).map_or_else(make, Ok)?;
        self.put(key, value.clone());
        Ok(value)
    }
}

/// Some compressed frames of a file.
#[derive(PartialEq)]
pub struct Piece {
    pub file: String,
    /// Tells the file from one that replaced it after a rewind.
    pub version: Bytes,
    pub bytes: Range<u64>,
}

static FETCHED: Recent<Piece, Bytes, FETCHED_ENTRIES> = Recent(Mutex::new(VecDeque::new()));

impl Piece {
    pub fn take(&self) -> Option<Bytes> {
        FETCHED.take(self)
    }

    pub fn keep(self, frames: Bytes) {
        FETCHED.put(self, frames);
        let (mut entries, mut total) = (FETCHED.0.lock(), 0);
        entries.retain(|(_, frames)| {
            total += frames.len();
            total <= FETCHED_BYTES
        });
    }
}
