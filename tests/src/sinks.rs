//! Real servers for the sinks to write to. Each listens on loopback, and ends when dropped.

mod mongo;
mod nats;
mod postgres;
mod proxy;
mod receiver;
mod s3;
mod workload;

use std::fs;
use std::path::Path;
use std::process::Command;

pub use mongo::Mongo;
pub use nats::Nats;
pub use postgres::Postgres;
pub use proxy::{Proxy, Verdict};
pub use receiver::{Receiver, Reply, Request};
pub use s3::S3;
pub use workload::Workload;

use crate::{Process, succeed, tool, wait_for};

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

/// DuckDB and pyarrow, which know nothing of weir.
pub struct Readers(std::path::PathBuf);

impl Readers {
    pub fn find() -> Option<Self> {
        tool("parquet-python").map(Self)
    }

    /// Runs Python in `folder`, with `duckdb` and `pq` imported, and returns what it printed.
    #[track_caller]
    pub fn python(&self, folder: &Path, code: &str) -> String {
        // DuckDB would draw the progress of a slow query among the results.
        let code =
            format!("import duckdb, pyarrow.parquet as pq\nduckdb.sql('SET enable_progress_bar = false')\n{code}");
        succeed(Command::new(&self.0).args(["-c", &code]).current_dir(folder)).trim_end().into()
    }

    /// Runs queries in DuckDB: one line a row, with `|` between cells.
    #[track_caller]
    pub fn sql(&self, folder: &Path, queries: &[&str]) -> String {
        let rows = "for row in duckdb.sql(query).fetchall(): print(*row, sep='|')";
        self.python(folder, &format!("for query in {}:\n    {rows}", serde_json::json!(queries)))
    }
}
