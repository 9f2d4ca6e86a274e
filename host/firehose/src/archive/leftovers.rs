//! What a kill or a failure in mid-write leaves in an archive on this machine: half-written files, and names that were
//! never synced. `object_store` syncs only the names that the same call made, and hides its unfinished files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use weir_stream::disk;

/// An unfinished file that is younger may be another node's.
const LONGEST_WRITE: Duration = Duration::from_secs(3600);

pub struct Leftovers {
    root: PathBuf,
    /// The folders that have been cleared, with no doubtful write since.
    cleared: Mutex<HashSet<PathBuf>>,
}

impl Leftovers {
    pub fn new(root: PathBuf) -> Self {
        Self { root, cleared: Mutex::default() }
    }

    /// Follows each put, and makes its file durable if that is there.
    pub fn after_put<E>(&self, file: &str, has_written: &Result<bool, E>) -> io::Result<()> {
        let folder = self.root.join(Path::new(file).parent().unwrap_or(Path::new("")));
        let mut cleared = self.cleared.lock();
        match has_written {
            Err(_) => cleared.clear(),
            Ok(true) if cleared.contains(&folder) => {}
            Ok(_) => {
                if !cleared.contains(&folder) {
                    remove_unfinished(&folder)?;
                }
                folder.ancestors().take_while(|path| path.starts_with(&self.root)).try_for_each(disk::sync)?;
                cleared.insert(folder);
            }
        }
        Ok(())
    }
}

/// Each is named `FILE#NUMBER`.
fn remove_unfinished(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let Some((file, number)) = name.to_str().and_then(|name| name.rsplit_once('#')) else { continue };
        let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
        if number.parse::<u32>().is_ok() && (folder.join(file).exists() || age > Some(LONGEST_WRITE)) {
            // Its writer may just have done so.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
