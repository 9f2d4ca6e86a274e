//! The number of the last batch that was synced, kept outside the journal. It tells a torn tail from lost commits.
//!
//! It is written after each sync and before any acknowledgement, and a running node syncs it every second. So it is
//! exact after a kill. After a power cut it may lag by that second, and is never ahead.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

const NAME: &str = "synced";

pub(crate) struct Receipt(File);

fn encode(batch: u64) -> [[u8; 8]; 2] {
    [batch, xxh3_64(&batch.to_le_bytes())].map(u64::to_le_bytes)
}

impl Receipt {
    /// Zero if it vouches for nothing.
    pub(super) fn read(store: &Path) -> io::Result<u64> {
        let stored = match fs::read(store.join(NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
            read => read?,
        };
        let batch = stored.first_chunk().copied().map(u64::from_le_bytes);
        Ok(batch.filter(|batch| stored == encode(*batch).as_flattened()).unwrap_or(0))
    }

    pub(super) fn open(store: &Path, batch: u64) -> io::Result<Self> {
        let receipt = Self(File::options().write(true).create(true).truncate(false).open(store.join(NAME))?);
        receipt.write(batch)?;
        // This one write may lower it, since fjall reuses numbers once the journals are empty.
        receipt.sync()?;
        Ok(receipt)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    pub fn write(&self, batch: u64) -> io::Result<()> {
        self.0.write_all_at(encode(batch).as_flattened(), 0)
    }
}
