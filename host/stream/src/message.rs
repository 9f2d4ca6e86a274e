//! A stream's messages, and the values that place and identify them.

use std::fmt;

use bytes::Bytes;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::{BlockRef, Mark, Order};

/// The largest payload that a stream takes.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// Tells a stream from its replicas, and from an earlier stream of the same name.
pub type StreamId = [u8; 16];

#[derive(Debug, Clone, PartialEq)]
pub struct Message {
    pub sequence: u64,
    pub mark: Mark,
    pub digest: Digest,
    /// Empty if the reader left it out of its [`Parts`](crate::Parts).
    pub payload: Bytes,
    /// The part of a block that most plugins need, in the layout that they read.
    /// After a [`Filter`](crate::Filter), what matched.
    pub view: Bytes,
}

/// Stands for a stream's whole content up to one message. It detects
/// divergence between honest copies, and is not a cryptographic commitment.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    /// Hashes a list of parts, such as what a stream is seeded with.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Xxh3Default::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.digest128().to_be_bytes())
    }

    /// The digest of the next message. `records` is empty for a block, whose hash stands for its content.
    pub fn next(&self, mark: &Mark, records: &[u8]) -> Self {
        let block = mark.block.as_ref().map_or(&[][..], |block| &block.hash);
        Self::of([&self.0, block, &xxh3_128(records).to_be_bytes()])
    }

    pub fn from_slice(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn to_bytes(self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&const_hex::encode_prefixed(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The wall clock, in the unit of [`Mark::time`].
pub fn now_micros() -> i64 {
    chrono::Utc::now().timestamp_micros()
}

impl Mark {
    /// The mark of a block. `time` is in microseconds.
    pub fn of_block(number: u64, hash: impl Into<Bytes>, time: i64) -> Self {
        Self { block: Some(BlockRef { number, hash: hash.into() }), time }
    }

    pub fn of_time(time: i64) -> Self {
        Self { block: None, time }
    }

    pub fn number(&self) -> Option<u64> {
        self.block.as_ref().map(|block| block.number)
    }

    /// Compares two watermarks of one stream: by block where they name one, and else by time.
    pub fn is_after(&self, other: &Self) -> bool {
        match (self.number(), other.number()) {
            (None, None) => self.time > other.time,
            (own, other) => own > other,
        }
    }

    /// Moves up to `other`, and says whether that was a change.
    pub fn raise(&mut self, other: &Self) -> bool {
        let later = other.is_after(self);
        if later {
            self.clone_from(other);
        }
        later
    }

    /// Moves down to `other`, and says whether that was a change.
    pub fn lower(&mut self, other: &Self) -> bool {
        let earlier = self.is_after(other);
        if earlier {
            self.clone_from(other);
        }
        earlier
    }

    /// The progress that a message with this mark proves, on a stream of that order.
    pub fn as_progress(&self, order: Order) -> Self {
        match order {
            Order::Block => self.clone(),
            Order::Time => Self::of_time(self.time),
            Order::Arrival => Self::default(),
        }
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number() {
            Some(number) => write!(f, "block {number}"),
            None if self.time == 0 => f.write_str("the start"),
            None => crate::Value::Timestamp(self.time).fmt(f),
        }
    }
}
