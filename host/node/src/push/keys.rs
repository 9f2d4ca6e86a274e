//! An `Idempotency-Key` is remembered for as long as its events are kept.

use anyhow::Result;
use weir_stream::{Area, Space, Stream};

const KEYS_PER_COMMIT: usize = 10_000;

/// It blocks, and is safe beside the running source, which never rewrites a key that exists.
pub fn forget_pruned_keys(stream: &Stream, space: Space) -> Result<()> {
    let (store, first) = (stream.store(), stream.status().first);
    let mut txn = store.begin();
    for (index, entry) in store.scan(Area::State, &space.key(&[])).enumerate() {
        let (key, value) = entry?;
        if value.first_chunk().is_some_and(|sequence| u64::from_be_bytes(*sequence) < first) {
            txn.delete(Area::State, key);
        }
        if index.is_multiple_of(KEYS_PER_COMMIT) {
            std::mem::replace(&mut txn, store.begin()).commit()?;
        }
    }
    Ok(txn.commit()?)
}
