//! Several nodes and workers on the real binary, around SeaweedFS and nats-server.

mod archive;
mod failover;
mod manifests;
mod workers;

use serde_json::Value;
use weir_tests::cluster::RPC;
use weir_tests::rpc::Chain;
use weir_tests::{Node, wait_for};

/// Few logs keep these long chains quick.
fn chain(head: u64) -> Chain {
    Chain { transactions: |number| u64::from(number % 7 == 0), ..Chain::new(head) }
}

fn add_rpc(node: &Node, options: &[&str]) {
    node.ok(&[&["source", "add", "eth", RPC, "--rpc-poll-ms", "100"], options].concat());
}

fn add_copy(node: &Node, name: &str, peers: &[&Node]) {
    let specs: Vec<String> = peers.iter().map(|peer| format!("node:{}/eth", peer.grpc)).collect();
    node.ok(&[vec!["source", "add", name], specs.iter().map(String::as_str).collect()].concat());
}

/// Waits until the stream's blocks through `block` have left the store.
#[track_caller]
fn wait_for_archive(node: &Node, name: &str, block: u64) {
    let is_there = || node.part("sources", name)["archive"]["block"].as_u64() >= Some(block);
    wait_for(&format!("block {block} to be archived"), || is_there().then_some(()));
}

/// Waits until the error at `pointer` in a part's status has this text, and returns all of it.
#[track_caller]
fn wait_for_error(node: &Node, (kind, name): (&str, &str), pointer: &str, text: &str) -> String {
    wait_for(text, || {
        let error = node.part(kind, name).pointer(pointer).and_then(Value::as_str).map(String::from);
        error.filter(|error| error.contains(text))
    })
}

/// The hash of each block that a stream serves.
fn hashes(node: &Node, stream: &str) -> Vec<String> {
    node.data(stream).iter().map(|event| event["block"]["hash"].as_str().unwrap().into()).collect()
}

fn hashes_of(chain: &Chain, first: u64) -> Vec<String> {
    chain.heights(first, chain.head).map(|number| chain.hash(number)).collect()
}
