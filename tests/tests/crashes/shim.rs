//! Builds `shim.c`, which says what each fault does.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use weir_tests::{checkout, succeed};

static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shim.so");
    // Another run may have the old file loaded.
    let built = library.with_extension(std::process::id().to_string());
    let source = checkout().join("tests/tests/crashes/shim.c");
    succeed(Command::new("cc").args(["-shared", "-fPIC", "-Wall", "-o"]).args([&built, &source]).arg("-ldl"));
    std::fs::rename(built, &library).unwrap();
    library.display().to_string()
});

/// The variables that give a process this fault. `path` is a pattern in which `*` also matches `/`.
pub fn fault(kind: &str, path: &str, at: u64) -> [(&'static str, String); 4] {
    [("LD_PRELOAD", LIBRARY.clone()), ("FAULT", kind.into()), ("FAULT_PATH", path.into()), ("FAULT_AT", at.to_string())]
}
