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
use weir_stream::{Digest, Mark, Message};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::catalogue::Run;
use super::files::{File, Folder, Pending};

const MAGIC: &[u8; 8] = b"weiridx1";
const BUCKET_BITS: u32 = 10;
const BUCKETS: usize = 1 << BUCKET_BITS;
const SLOT_BYTES: usize = 8;
const DIRECTORY_END: usize = MAGIC.len() + BUCKETS * SLOT_BYTES;

/// An index is written at this many blocks or keys, which bounds its memory.
const MAX_BLOCKS: u64 = 10_000;
const MAX_KEYS: usize = 2_000_000;

pub const FOLDER: &str = "index";

pub fn name(run: &Run) -> String {
    format!("{FOLDER}/{:010}.{}.{}.idx", run.block, run.end - run.first, const_hex::encode(&run.digest))
}

/// The run that a file's name stands for, if its sequences started at 0.
pub fn parse_name(name: &str) -> Option<Run> {
    let [block, count, digest, "idx"] = name.split('.').collect::<Vec<_>>()[..] else { return None };
    let (end, digest) = (count.parse::<u32>().ok().filter(|count| *count > 0)?.into(), const_hex::decode(digest).ok()?);
    Some(Run { end, block: block.parse().ok()?, digest: digest.into(), is_presumed: true, ..Run::default() })
}

/// Names an index by its last block, whose hash stands for all before it, and which a worker knows too.
pub fn digest(last: &Mark) -> Bytes {
    Digest::of(last.block.as_ref().map(|block| &block.hash[..])).to_bytes()
}

/// The keys of bundled messages that are not in an index yet.
#[derive(Default)]
pub struct Unindexed {
    pub run: Run,
    pairs: Vec<(Key, u32)>,
}

impl Unindexed {
    pub fn starting_at(sequence: u64) -> Self {
        Self { run: Run { first: sequence, end: sequence, ..Run::default() }, pairs: Vec::new() }
    }

    /// Takes the message if it is the next one.
    pub fn add(&mut self, payload_type: &str, message: &Message) -> Result<()> {
        let Self { run, pairs } = self;
        let Some(chain) = weir_chain::keyed(payload_type).filter(|_| message.sequence == run.end) else {
            return Ok(());
        };
        let mut keys = Vec::new();
        chain.keys(message, &mut keys)?;
        keys.sort_unstable();
        keys.dedup();
        pairs.extend(keys.into_iter().map(|key| (key, (run.end - run.first) as u32)));
        if run.first == run.end {
            run.block = message.mark.number().unwrap_or(0);
        }
        (run.end, run.digest) = (run.end + 1, digest(&message.mark));
        Ok(())
    }

    pub fn blocks(&self) -> u64 {
        self.run.end - self.run.first
    }

    pub fn is_full(&self) -> bool {
        self.blocks() >= MAX_BLOCKS || self.pairs.len() >= MAX_KEYS
    }

    /// Writes an index of the keys so far, if there is any block, and starts the next. It blocks.
    pub fn write(&mut self, folder: &Folder) -> Result<Option<Run>> {
        if self.blocks() == 0 {
            return Ok(None);
        }
        // Its name has its digest, so a file that is there has the same content.
        let (file, content) = (folder.file(&name(&self.run)), encode(&mut self.pairs)?);
        Pending::start(async move { file.create(content).await }).wait()?;
        Ok(Some(std::mem::replace(self, Self::starting_at(self.run.end)).run))
    }
}

fn bucket_of(key: Key) -> usize {
    (key >> (Key::BITS - BUCKET_BITS)) as usize
}

/// Seeded, so that a directory of zeros does not pass as empty buckets.
fn checksum(bucket: usize, bytes: &[u8]) -> u32 {
    xxh3_64_with_seed(bytes, bucket as u64) as u32
}

/// Takes each key with a message that holds it.
fn encode(pairs: &mut [(Key, u32)]) -> Result<Bytes> {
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
