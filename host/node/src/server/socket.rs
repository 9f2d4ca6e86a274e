//! The admin socket, which only the data folder's owner can open.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::net::{UnixListener, UnixStream};

const FOLDER: &str = "admin";
const NAME: &str = "socket";
/// A socket's address holds little more than this.
const MAX_PATH_BYTES: usize = 100;

/// The socket's path, which is valid while the file is open.
fn address(data: &Path) -> io::Result<(PathBuf, File)> {
    let (folder, path) = (File::open(data.join(FOLDER))?, data.join(FOLDER).join(NAME));
    let is_short = path.as_os_str().len() <= MAX_PATH_BYTES;
    Ok((if is_short { path } else { format!("/proc/self/fd/{}/{NAME}", folder.as_raw_fd()).into() }, folder))
}

/// The caller holds the folder's lock, so a socket that is already there is a dead node's.
pub fn listen(data: &Path) -> Result<UnixListener> {
    let bind = || {
        // The folder keeps others out from before the socket exists.
        fs::create_dir_all(data.join(FOLDER))?;
        fs::set_permissions(data.join(FOLDER), Permissions::from_mode(0o700))?;
        remove(data);
        let (path, _folder) = address(data)?;
        UnixListener::bind(path)
    };
    bind().with_context(|| format!("cannot create the admin socket in {}", data.display()))
}

pub fn remove(data: &Path) {
    let _ = fs::remove_file(data.join(FOLDER).join(NAME));
}

pub async fn connect(data: &Path) -> io::Result<UnixStream> {
    let (path, _folder) = address(data)?;
    UnixStream::connect(path).await
}
