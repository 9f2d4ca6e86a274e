//! Writing plugins, on the real binary and the real toolchains.

mod abi;
mod commands;
mod guide;
mod languages;
mod manual;

const DEMO: &str = "demo:interval=0";

/// Each language, and its project's source.
const LANGUAGES: [(&str, &str); 3] = [("rust", "src/lib.rs"), ("ts", "plugin.ts"), ("python", "plugin.py")];

/// The number of the line that holds `part`.
#[track_caller]
fn line_of(source: &str, part: &str) -> usize {
    source.lines().position(|line| line.contains(part)).unwrap() + 1
}
