//! Which messages of a run hold each key, as Roaring bitmaps. It knows no chain.
//!
//! ```text
//! magic and version | for each bucket, its end and its checksum | buckets
//! ```
//!
//! A key's top bits pick its bucket, so a look-up reads the directory and one bucket.
//! A bucket is a list of key, length and bitmap. Bitmaps count messages from the run's first.

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use foldhash::{HashMap, HashMapExt};
use roaring::{MultiOps, RoaringBitmap};
use weir_abi::wire::{put_varint, take_bytes};
use weir_chain::keys::{Key, Query};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::catalogue::Run;
use super::files::File;

const MAGIC: &[u8; 8] = b"weiridx1";
const BUCKET_BITS: u32 = 10;
const BUCKETS: usize = 1 << BUCKET_BITS;
const SLOT_BYTES: usize = 8;
const DIRECTORY_END: usize = MAGIC.len() + BUCKETS * SLOT_BYTES;

pub fn name(run: &Run) -> String {
    format!("index/{:010}.{}.{}.idx", run.block, run.end - run.first, const_hex::encode(&run.digest))
}

fn bucket_of(key: Key) -> usize {
    (key >> (Key::BITS - BUCKET_BITS)) as usize
}

/// Seeded, so that a directory of zeros does not pass as empty buckets.
fn checksum(bucket: usize, bytes: &[u8]) -> u32 {
    xxh3_64_with_seed(bytes, bucket as u64) as u32
}

/// Takes each key with a message that holds it.
pub fn encode(pairs: &mut [(Key, u32)]) -> Result<Bytes> {
    pairs.sort_unstable();
    let (mut directory, mut buckets) = (MAGIC.to_vec(), Vec::new());
    let mut keys = pairs.chunk_by(|a, b| a.0 == b.0).peekable();
    for bucket in 0..BUCKETS {
        let start = buckets.len();
        while let Some(pairs) = keys.next_if(|pairs| bucket_of(pairs[0].0) == bucket) {
            let mut bitmap: RoaringBitmap = pairs.iter().map(|pair| pair.1).collect();
            bitmap.optimize();
            buckets.extend_from_slice(&pairs[0].0.to_le_bytes());
            put_varint(&mut buckets, bitmap.serialized_size() as u64);
            bitmap.serialize_into(&mut buckets)?;
        }
        directory.extend_from_slice(&u32::try_from(buckets.len())?.to_le_bytes());
        directory.extend_from_slice(&checksum(bucket, &buckets[start..]).to_le_bytes());
    }
    directory.append(&mut buckets);
    Ok(directory.into())
}

/// The messages that may match.
pub async fn search(file: &File, query: &Query) -> Result<RoaringBitmap> {
    let mut found: HashMap<Key, RoaringBitmap> = HashMap::new();
    found.extend(query.iter().flatten().flatten().map(|key| (*key, RoaringBitmap::new())));
    look_up(file, &mut found).await?;
    let any_of = |keys: &Vec<Key>| keys.iter().map(|key| &found[key]).union();
    Ok(query.iter().map(|lists| lists.iter().map(any_of).intersection()).union())
}

async fn look_up(file: &File, wanted: &mut HashMap<Key, RoaringBitmap>) -> Result<()> {
    let damaged = || format!("{} is damaged", file.name);
    let directory = file.range(0..DIRECTORY_END as u64).await?;
    let directory =
        directory.strip_prefix(MAGIC).filter(|rest| rest.len() == BUCKETS * SLOT_BYTES).with_context(damaged)?;
    let slot = |bucket: usize| {
        let mut slot = &directory[bucket * SLOT_BYTES..];
        (u64::from(slot.get_u32_le()) + DIRECTORY_END as u64, slot.get_u32_le())
    };
    let range = |bucket: usize| bucket.checked_sub(1).map_or(DIRECTORY_END as u64, |it| slot(it).0)..slot(bucket).0;
    let mut buckets: Vec<usize> = wanted.keys().map(|key| bucket_of(*key)).collect();
    buckets.sort_unstable();
    buckets.dedup();
    buckets.retain(|bucket| slot(*bucket).1 != checksum(*bucket, &[]));
    let ranges: Vec<_> = buckets.iter().map(|bucket| range(*bucket)).collect();
    anyhow::ensure!(ranges.iter().all(|range| !range.is_empty()), damaged());
    for (bucket, bytes) in buckets.into_iter().zip(file.ranges(&ranges).await?) {
        anyhow::ensure!(checksum(bucket, &bytes) == slot(bucket).1, damaged());
        let mut rest = &bytes[..];
        while let Ok(key) = rest.try_get_u64_le() {
            let bitmap = take_bytes(&mut rest)?;
            if let Some(found) = wanted.get_mut(&key) {
                *found = RoaringBitmap::deserialize_from(bitmap)?;
            }
        }
    }
    Ok(())
}
