//! What an index needs from a chain: the keys that a block holds, and the keys that a filter asks for.

use anyhow::Result;
use weir_stream::{Filter, Message};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The hash of a value, such as an address, in one role. Indexes store it, so it must never change.
/// A collision only makes a reader open a block that it did not need.
pub type Key = u64;

pub fn key(role: u8, value: &[u8]) -> Key {
    xxh3_64_with_seed(value, role.into())
}

/// A block can match only if, for one of the alternatives, it holds a key from each of its lists.
pub type Query = Vec<Vec<Vec<Key>>>;

pub trait Keyed: Send + Sync {
    /// Adds the keys of a message that has both its payload and its view. They may repeat.
    fn keys(&self, message: &Message, keys: &mut Vec<Key>) -> Result<()>;

    /// `None` if any block may match.
    fn query<'a>(&self, filter: &'a dyn Filter) -> Option<&'a Query>;
}
