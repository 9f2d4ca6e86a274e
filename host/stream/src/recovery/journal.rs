//! Reads fjall 3's journals, to find where the sound batches end. Integers are little-endian.
//!
//! ```text
//! start   1 | items: 4 | number: 8
//! item    2 | kind: 1 | compression: 1 | keyspace: 8 | key: 2 | value: 4 | stored value: 4 | key | stored value
//! end     3 | checksum of the items: 8 | FJL 3
//! ```

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Buf;
use fjall::{Database, Keyspace, OwnedWriteBatch};
use xxhash_rust::xxh3::Xxh3;

use super::damaged;
use crate::Result;

const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;
const TRAILER: &[u8] = b"FJL\x03";
const STAMP: &[u8; 5] = b"batch";
/// Far more numbers than other commits and compactions can take while one commit waits for its own.
const LONGEST_GAP: u64 = 1 << 32;
const BUFFER_BYTES: usize = 256 << 10;

/// Makes the first item of a batch, and so its checksum, say what its number is at least.
pub(crate) fn stamp(batch: &mut OwnedWriteBatch, db: &Database, meta: &Keyspace) {
    batch.insert(meta, STAMP, db.seqno().to_le_bytes());
}

struct Batch {
    number: u64,
    stamp: Option<u64>,
}

struct Journal(BufReader<File>);

impl Journal {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(BufReader::with_capacity(BUFFER_BYTES, File::open(path)?)))
    }

    fn take<const N: usize>(&mut self, tag: u8) -> io::Result<[u8; N]> {
        let mut entry = [0; N];
        self.0.read_exact(&mut entry)?;
        if entry[0] == tag { Ok(entry) } else { Err(ErrorKind::InvalidData.into()) }
    }

    /// The count of items, and the number.
    fn start(&mut self) -> io::Result<(u32, u64)> {
        let mut start = &self.take::<13>(START)?[1..];
        Ok((start.get_u32_le(), start.get_u64_le()))
    }

    fn batch(&mut self) -> io::Result<Batch> {
        let ((items, number), mut sum, mut stamp) = (self.start()?, Xxh3::new(), None);
        for index in 0..items {
            let item = self.take::<21>(ITEM)?;
            sum.update(&item);
            let mut left = u64::from((&item[11..]).get_u16_le()) + u64::from((&item[17..]).get_u32_le());
            if index == 0 && left == 13 {
                let pair = self.take::<13>(STAMP[0])?;
                sum.update(&pair);
                (stamp, left) = (pair.strip_prefix(STAMP).map(|mut value| value.get_u64_le()), 0);
            }
            while left > 0 {
                let buffered = self.0.fill_buf()?;
                let count = left.min(buffered.len() as u64) as usize;
                if count == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                sum.update(&buffered[..count]);
                self.0.consume(count);
                left -= count as u64;
            }
        }
        let end = self.take::<13>(END)?;
        let is_sound = end[1..9] == sum.digest().to_le_bytes() && end.ends_with(TRAILER);
        if is_sound { Ok(Batch { number, stamp }) } else { Err(ErrorKind::InvalidData.into()) }
    }

    /// Whether there are only zeros from `offset` on, as a journal is allocated ahead with.
    fn is_blank_from(&mut self, offset: u64) -> io::Result<bool> {
        self.0.seek(SeekFrom::Start(offset))?;
        let zeros = vec![0; BUFFER_BYTES];
        loop {
            let buffered = self.0.fill_buf()?;
            let count = buffered.len();
            if count == 0 || *buffered != zeros[..count] {
                return Ok(count == 0);
            }
            self.0.consume(count);
        }
    }

    /// Whether this journal could be all that is left after batch `synced` went into the tables.
    fn starts_after(&mut self, synced: u64) -> io::Result<bool> {
        self.0.rewind()?;
        match unless_garbled(self.start())? {
            Some((_, number)) => Ok(number > synced && number - synced < LONGEST_GAP),
            None => Ok(self.0.get_ref().metadata()?.len() > 0 && self.is_blank_from(0)?),
        }
    }
}

/// A disk that fails to read is another matter than bytes that make no sense.
fn unless_garbled<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => Ok(None),
        read => read.map(Some),
    }
}

/// Oldest first.
fn list(store: &Path) -> Result<Vec<PathBuf>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(store)? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.strip_suffix(".jnl")?.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    let path = |number: u64| store.join(format!("{number}.jnl"));
    match numbers.windows(2).find(|pair| pair[0] + 1 != pair[1]) {
        Some(pair) => Err(damaged(&path(pair[0] + 1), "is missing")),
        None if numbers.is_empty() => Err(damaged(store, "has no journal")),
        None => Ok(numbers.into_iter().map(path).collect()),
    }
}

/// Fails unless all is sound through batch `synced`. Returns the number of the last batch, or zero.
pub(super) fn check(store: &Path, synced: u64) -> Result<u64> {
    let paths = list(store)?;
    let (mut last, mut has_synced) = (None, synced == 0);
    for (index, path) in paths.iter().enumerate() {
        let broken = |offset| damaged(path, format_args!("is broken at byte {offset}, within acknowledged commits"));
        let (mut journal, mut end, mut synced_end) = (Journal::open(path)?, 0, 0);
        while let Some(Batch { number, stamp }) = unless_garbled(journal.batch())? {
            let fits = stamp.is_some_and(|stamp| number >= stamp && number - stamp < LONGEST_GAP);
            if !fits || Some(number) <= last {
                return Err(broken(end));
            }
            has_synced |= number == synced || (last.is_none() && number > synced);
            (last, end) = (Some(number), journal.0.stream_position()?);
            if number <= synced {
                synced_end = end;
            }
        }
        if index + 1 < paths.len() {
            // fjall syncs a journal before it starts the next.
            if !journal.is_blank_from(end)? {
                return Err(broken(end));
            }
        } else if has_synced || (last.is_none() && journal.starts_after(synced)?) {
            settle(path, synced_end, end)?;
        } else {
            return Err(broken(end));
        }
    }
    Ok(last.unwrap_or(0))
}

/// Cuts the newest journal at `end`, and makes durable what lies past the last sync, since it is about to be served.
fn settle(path: &Path, synced_end: u64, end: u64) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    // After a failed sync Linux keeps the pages, but takes them for written. Only writing them again undoes that.
    let mut buffer = vec![0; BUFFER_BYTES];
    for offset in (synced_end..end).step_by(BUFFER_BYTES) {
        let part = &mut buffer[..(end - offset).min(BUFFER_BYTES as u64) as usize];
        file.read_exact_at(part, offset)?;
        file.write_all_at(part, offset)?;
    }
    // An empty journal is left for fjall to cut, by when the receipt no longer counts on its zeros.
    let length = file.metadata()?.len();
    file.set_len(end)?;
    if end == 0 {
        file.set_len(length)?;
    }
    file.sync_data()
}
