//! The node as its users meet it: the real binary, real modules, and gRPC and HTTP clients.

mod clients;
mod crashes;
mod graphs;
mod limits;
mod push;
mod run;
mod sandbox;
mod swap;

use serde_json::Value;
use weir_tests::{Node, plugin, wait_for};

/// A busy chain with frequent reorgs.
const DEMO: &str = "demo:interval=3ms";

/// The arguments that load the test subject as `name`, with these params.
fn subject(name: &str, params: &[&str]) -> Vec<String> {
    let load = ["plugin", "load", &plugin("test_subject"), "--name", name].map(String::from);
    load.into_iter()
        .chain(
            params
                .iter()
                .map(|param| if param.starts_with('-') { param.to_string() } else { format!("--param={param}") }),
        )
        .collect()
}

fn args(owned: &[String]) -> Vec<&str> {
    owned.iter().map(String::as_str).collect()
}

#[track_caller]
fn load(node: &Node, name: &str, params: &[&str]) -> Value {
    node.json(&args(&subject(name, params)))
}

#[track_caller]
fn refuse_load(node: &Node, name: &str, params: &[&str]) -> String {
    node.fails(&args(&subject(name, params)))
}

/// A node with a finished demo chain `chain` of blocks 0 to `last`.
fn node_with_chain(last: u64) -> Node {
    with_chain(Node::start(), last)
}

fn with_chain(node: Node, last: u64) -> Node {
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", &last.to_string()]);
    node.wait_for_state("sources", "chain", "done");
    node
}

/// Waits until the stream is final through `block`, and returns its digest.
#[track_caller]
fn final_digest(node: &Node, stream: &str, block: u64) -> Value {
    let is_final = |info: &Value| info["final"]["block"]["number"].as_u64() >= Some(block);
    wait_for(&format!("{stream} to be final through {block}"), || Some(node.info(stream)).filter(is_final))["digest"]
        .take()
}

/// Each row of a stream, with its block's number.
fn rows(node: &Node, stream: &str) -> Vec<(u64, Value)> {
    let rows_of = |event: &Value| {
        let block = event["block"]["number"].as_u64().unwrap_or(0);
        event["records"].as_array().unwrap().iter().map(|record| (block, record["row"].clone())).collect::<Vec<_>>()
    };
    node.data(stream).iter().flat_map(rows_of).collect()
}

fn state(node: &Node, plugin: &str) -> Value {
    node.json(&["plugin", "state", plugin, "--limit", "10000"])["entries"].take()
}
