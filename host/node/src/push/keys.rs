//! An `Idempotency-Key` is remembered for as long as its events are kept.

use anyhow::Result;
use bytes::Bytes;
use weir_stream::{Area, Space, Stream};

const KEYS_PER_COMMIT: usize = 10_000;

/// It blocks, and is safe beside the running source, which never rewrites a key that exists.
pub fn forget_pruned_keys(stream: &Stream, space: Space) -> Result<()> {
    let (store, first) = (stream.store(), stream.status().first);
    let (prefix, mut after) = (space.key(&[]), Bytes::new());
    // An iterator keeps all that is written during its life in memory, so each page gets a new one.
    loop {
        let page = store.scan_after(Area::State, &prefix, &after).take(KEYS_PER_COMMIT);
        let (page, mut txn) = (page.collect::<Result<Vec<_>, _>>()?, store.begin());
        for (key, value) in &page {
            if value.first_chunk().is_some_and(|sequence| u64::from_be_bytes(*sequence) < first) {
                txn.delete(Area::State, key.clone());
            }
        }
        txn.commit()?;
        let Some((last, _)) = page.get(KEYS_PER_COMMIT - 1) else { return Ok(()) };
        after = last.clone();
    }
}
