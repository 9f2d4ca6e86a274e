//! A named pipe for a `fire-log:` source, written to as an instrumented node would.

use std::fs::File;
use std::io::Write;

use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

pub struct Pipe {
    pub spec: String,
    file: File,
    _folder: TempDir,
}

impl Pipe {
    /// `text` must fit in the pipe, as nothing reads it yet.
    pub fn new(text: &str) -> Self {
        let folder = TempDir::new().expect("a temporary folder");
        let path = folder.path().join("pipe");
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).expect("a named pipe");
        // Opening it for reading too does not wait for the other end.
        let file = File::options().read(true).write(true).open(&path).expect("a named pipe");
        let pipe = Self { spec: format!("fire-log:{}", path.display()), file, _folder: folder };
        pipe.write(text);
        pipe
    }

    pub fn write(&self, text: impl AsRef<[u8]>) {
        (&self.file).write_all(text.as_ref()).expect("write to a pipe");
    }
}
