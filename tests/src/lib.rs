//! What the end-to-end tests and the benchmarks share: the real binary, and the services around it.

pub mod cluster;
pub mod firehose;
mod follow;
mod node;
mod process;
mod replay;
pub mod rpc;
pub mod sdk;
pub mod sinks;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use follow::{Follower, RUNTIME, Seen, client};
pub use node::{Node, weir};
pub use process::{
    Process, cpu_seconds, failure, fill_disk, free_port, json_lines, on_small_disk, status_figure, succeed,
};
pub use replay::Replay;

/// How long a test waits for something that should happen. Generous, as no test is about speed.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ lies in the checkout")
}

/// Says that a test is skipped for lack of `what`. Under CI that is a failure.
pub fn skip<T>(what: &str) -> Option<T> {
    assert!(std::env::var_os("CI").is_none(), "{what} is missing, and CI skips nothing");
    // The test harness hides `eprintln!` when a test passes.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: {what} is missing\n").as_bytes());
    None
}

/// A path in the folder of public test data, which lies beside the checkout.
pub fn shared(path: &str) -> Option<PathBuf> {
    let full = checkout().join("../shared").join(path);
    if full.exists() { Some(full) } else { skip(&format!("../shared/{path}")) }
}

/// Where `make services` installs programs.
pub fn tools_dir() -> PathBuf {
    let default = || std::env::home_dir().expect("a home folder").join(".cache/weir/tools");
    std::env::var_os("WEIR_TOOLS").map_or_else(default, PathBuf::from)
}

/// A program that `make services` installed.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = tools_dir().join("bin").join(name);
    if path.exists() { Some(path) } else { skip(&format!("{name} (`make services` installs it)")) }
}

/// A module that `make plugins` built.
pub fn plugin(name: &str) -> String {
    let path = checkout().join("target/plugins").join(name).with_extension("wasm");
    assert!(path.exists(), "{} is missing; run `make plugins`", path.display());
    path.display().to_string()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}
