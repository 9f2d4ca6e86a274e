//! What a node lives through: kills, failing disks, damaged files and a long run.

mod damage;
mod disk;
mod full;
mod kills;
mod launched;
mod load;
mod restarts;
mod shim;
mod soak;

use std::path::{Path, PathBuf};

/// A number from the environment, with which `make` sizes a long run.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Every file under a folder, in order.
fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    found.sort();
    found
}

fn journals(data: &Path) -> Vec<PathBuf> {
    files(&data.join("store")).into_iter().filter(|path| path.extension() == Some("jnl".as_ref())).collect()
}

/// Keeps the holes of a journal.
fn copy_folder(from: &Path, to: &Path) {
    weir_tests::succeed(std::process::Command::new("cp").arg("-aT").args([from, to]));
}
