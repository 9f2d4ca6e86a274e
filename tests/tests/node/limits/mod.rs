//! Input just past each limit in `docs/limits.md` is refused, by a node whose memory the kernel caps.
//! `make limits` adds those that take long to send, and prints the time of each refusal.

mod plugins;
mod requests;
mod sources;

use std::fs::{self, File};
use std::time::Instant;

use weir_tests::{Node, assert_has};

const MIB: usize = 1 << 20;

fn capped(mib: u64) -> Node {
    Node::start_capped(mib, Vec::new(), &[])
}

pub fn capped_with_chain(mib: u64, last: u64) -> Node {
    crate::with_chain(capped(mib), last)
}

/// `attempt` gives an error's text, which must have these parts.
#[track_caller]
fn refused(parts: &[&str], attempt: impl FnOnce() -> String) {
    let start = Instant::now();
    assert_has(&attempt(), parts);
    println!("{:6.2} s  {}", start.elapsed().as_secs_f64(), parts.join(" … "));
}

/// A file beside the node's data folder.
fn file(node: &Node, name: &str, content: &[u8]) -> String {
    let path = node.data_dir().with_file_name(name);
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// A file of zeros that takes no room.
fn hollow(node: &Node, name: &str, bytes: usize) -> String {
    let path = file(node, name, b"");
    File::create(&path).unwrap().set_len(bytes as u64).unwrap();
    path
}
