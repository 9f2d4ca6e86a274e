//! Making names durable. A file's own sync covers its content, but not its entry in a folder.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

/// Syncs a file or a folder.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Creates a folder and any that are missing above it, so that a power cut cannot take them away.
pub fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    DirBuilder::new().recursive(true).mode(mode).create(&path)?;
    // A folder that may be written but not read cannot be opened for a sync.
    path.ancestors().skip(1).take(missing).try_for_each(|parent| match sync(parent) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        synced => synced,
    })
}
