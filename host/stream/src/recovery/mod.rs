//! Checks fjall's files before fjall opens them, since its own recovery can lose commits without a word:
//!
//! - It takes any entry that it cannot parse for a torn tail, and cuts the journal there.
//! - Its checksum leaves out a batch's number, which decides whether the batch is replayed.
//! - It never compares a manifest with its checksum, and deletes the tables that the manifest does not name.
//!
//! It also refuses for good a last batch that a power cut left with a hole, and a store whose creation was cut short.

mod journal;
mod receipt;

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Buf;
use fjall::Database;
use xxhash_rust::xxh3::xxh3_128;

use crate::store::AREAS;
use crate::{Error, Result, disk};
pub(crate) use journal::stamp;
pub(crate) use receipt::Receipt;

const STORE: &str = "store";
/// While this file is in the data folder, the store has never held a commit.
const CREATING: &str = "creating";
/// A table or a blob file has fewer than ten.
const MAX_SECTIONS: u32 = 1000;

/// A store that fjall may open.
pub(crate) struct Recovery {
    data: PathBuf,
    is_new: bool,
    receipt: Receipt,
    /// Keeps out another process that is at the same stage.
    _alone: File,
}

impl Recovery {
    /// Cuts off a commit that was never acknowledged, if it is torn. A damaged store is refused untouched.
    pub fn begin(data: &Path) -> Result<Self> {
        let (store, creating) = (data.join(STORE), data.join(CREATING));
        let alone = File::open(data)?;
        alone.lock()?;
        let is_new = creating.try_exists()? || !store.try_exists()?;
        let mut last = 0;
        if is_new {
            File::create(creating)?;
            alone.sync_all()?;
            if store.try_exists()? {
                fs::remove_dir_all(&store)?;
            }
            fs::create_dir(&store)?;
        } else {
            check_unused(data)?;
            check_manifests(&store)?;
            last = journal::check(&store, Receipt::read(&store)?)?;
        }
        Ok(Self { data: data.into(), is_new, receipt: Receipt::open(&store, last)?, _alone: alone })
    }

    pub fn path(&self) -> PathBuf {
        self.data.join(STORE)
    }

    /// Call it once every area is open.
    pub fn finish(self, db: &Database) -> Result<Receipt> {
        db.persist(fjall::PersistMode::SyncData)?;
        if self.is_new {
            disk::sync(&self.path().join("keyspaces"))?;
            fs::remove_file(self.data.join(CREATING))?;
        }
        // Each time, since an earlier start may have been killed just before this.
        disk::sync(&self.data)?;
        Ok(self.receipt)
    }
}

fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    Error::Damaged(format!("{} {how}", path.display()))
}

/// Tries fjall's own lock, which a process that was just killed may hold for a moment more.
fn check_unused(data: &Path) -> Result<()> {
    let lock = File::options().append(true).create(true).open(data.join(STORE).join("lock"))?;
    for _ in 0..20 {
        match lock.try_lock() {
            Ok(()) => return Ok(lock.unlock()?),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
    Err(Error::Locked(data.into()))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path)
        .map_err(|error| if error.kind() == ErrorKind::NotFound { damaged(path, "is missing") } else { error.into() })
}

/// Each keyspace has a file `current`, with the number and the checksum of its manifest.
fn check_manifests(store: &Path) -> Result<()> {
    // Without this file fjall would set about creating a store.
    read(&store.join("version"))?;
    let keyspaces = store.join("keyspaces");
    let folders = fs::read_dir(&keyspaces)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let folders: Vec<_> = folders.into_iter().filter(|path| path.is_dir()).collect();
    // One is fjall's own.
    if folders.len() <= AREAS.len() {
        return Err(damaged(&keyspaces, "lacks a folder"));
    }
    for folder in folders {
        let path = folder.join("current");
        let current = read(&path)?;
        let (number, rest) = current.split_first_chunk().ok_or_else(|| damaged(&path, "is cut short"))?;
        let manifest = folder.join(format!("v{}", u64::from_le_bytes(*number)));
        if !rest.starts_with(&xxh3_128(&read(&manifest)?).to_le_bytes()) {
            return Err(damaged(&manifest, "has the wrong checksum"));
        }
        for entry in ["tables", "blobs"].iter().flat_map(|kind| fs::read_dir(folder.join(kind))).flatten() {
            let path = entry?.path();
            if count_sections(&path).is_ok_and(|count| count > Some(MAX_SECTIONS)) {
                return Err(damaged(&path, "has a broken table of contents"));
            }
        }
    }
    Ok(())
}

/// fjall allocates for this count before it compares any checksum. A file that a crash left unfinished has none.
fn count_sections(path: &Path) -> io::Result<Option<u32>> {
    let (file, mut trailer, mut contents) = (File::open(path)?, [0; 38], [0; 8]);
    file.read_exact_at(&mut trailer, file.metadata()?.len().saturating_sub(38))?;
    // Two versions and a checksum lie before the offset.
    let Some(mut offset) = trailer.strip_prefix(b"SFA!").map(|rest| &rest[18..]) else { return Ok(None) };
    file.read_exact_at(&mut contents, offset.get_u64_le())?;
    Ok(contents.strip_prefix(b"TOC!").map(|mut count| count.get_u32_le()))
}
