//! Real servers for the sinks to write to. Each listens on loopback, and ends when dropped.

mod mongo;
mod postgres;
mod s3;

use std::fs;
use std::path::Path;
use std::process::Command;

pub use mongo::Mongo;
pub use postgres::Postgres;
pub use s3::S3;

use crate::{Process, wait_for};

/// Starts a server with its output in `folder`, and waits until it is ready.
fn serve(command: &mut Command, folder: &Path, mut is_ready: impl FnMut() -> bool) -> Process {
    let path = folder.join("log");
    let log = fs::File::options().create(true).append(true).open(&path).expect("a log file");
    let mut process = Process::spawn(command.current_dir(folder).stdout(log.try_clone().expect("a log")).stderr(log));
    wait_for("a server to start", || {
        let ended = process.0.try_wait().expect("the server's status");
        assert!(ended.is_none(), "{command:?} stopped:\n{}", fs::read_to_string(&path).unwrap_or_default());
        is_ready().then_some(())
    });
    process
}

/// Runs a future from a test that is not async, even inside another runtime.
pub fn block_on<T: Send>(future: impl Future<Output = T> + Send) -> T {
    static RUNTIME: std::sync::LazyLock<tokio::runtime::Runtime> =
        std::sync::LazyLock::new(|| tokio::runtime::Runtime::new().expect("a runtime"));
    std::thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(future)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
