//! The bodies of replies. A backfill reads gigabytes into them, and fresh memory costs about as much as parsing.

use std::ops::{Deref, DerefMut, RangeInclusive};

use parking_lot::Mutex;

/// The capacities that are worth keeping.
const KEPT_BYTES: RangeInclusive<usize> = 256 << 10..=4 << 20;
const MOST_KEPT: usize = 4;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Its memory serves a later reply once it is dropped.
pub struct Buffer(pub Vec<u8>);

impl Buffer {
    /// `length` is zero if it is unknown.
    pub fn for_reply(length: usize) -> Self {
        let is_kept = KEPT_BYTES.contains(&length);
        let spare = (is_kept || length == 0).then(|| SPARE.lock().pop()).flatten();
        let mut bytes = spare.filter(|spare| spare.capacity() >= length).unwrap_or_default();
        bytes.clear();
        bytes.reserve(if is_kept { length.next_power_of_two() } else { length });
        Self(bytes)
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut spare = SPARE.lock();
        if KEPT_BYTES.contains(&self.0.capacity()) && spare.len() < MOST_KEPT {
            spare.push(std::mem::take(&mut self.0));
        }
    }
}
