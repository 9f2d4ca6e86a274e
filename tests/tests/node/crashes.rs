//! Kills at random moments, alone and along a chain of nodes.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use weir_tests::{Follower, Node, plugin};

use crate::{final_digest, node_with_chain, state};

const BALANCES: &str = "erc20_balances";

/// The digest and the state of the balances after a clean run.
fn clean_run(last: u64) -> (Value, Value) {
    let node = node_with_chain(last);
    node.ok(&["plugin", "load", &plugin(BALANCES)]);
    (final_digest(&node, BALANCES, last), state(&node, BALANCES))
}

/// Ends the newest journal with the start of a batch, as a crash in mid-write would.
fn tear_journal(node: &Node) {
    let files = fs::read_dir(node.data_dir().join("store")).unwrap().map(|entry| entry.unwrap().path());
    let path = files.filter(|path| path.extension().is_some_and(|extension| extension == "jnl")).max().unwrap();
    let journal = fs::read(&path).unwrap();
    // A new journal is allocated ahead, with zeros.
    let end = journal.iter().rposition(|byte| *byte != 0).unwrap() + 1;
    fs::File::options().write(true).open(&path).unwrap().write_all_at(&journal[..40], end as u64).unwrap();
}

#[test]
fn s1_a_hundred_kills_and_torn_journals_leave_what_a_clean_run_leaves() {
    const LAST: u64 = 1200;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=8ms", "--to", &LAST.to_string()]);
    node.ok(&["plugin", "load", &plugin(BALANCES)]);
    let client = Follower::start(&node.grpc, BALANCES);
    for kill in 0..100 {
        // Otherwise a slow machine would always be killed while still compiling.
        if kill % 2 == 0 {
            node.wait_for_state("plugins", BALANCES, "running");
        }
        std::thread::sleep(Duration::from_millis(random.random_range(0..60)));
        node.kill();
        if kill % 10 == 9 {
            tear_journal(&node);
        }
        node.restart();
    }
    let digest = final_digest(&node, BALANCES, LAST);
    client.wait_for_digest(&digest);
    assert_eq!((digest, state(&node, BALANCES)), clean_run(LAST));
}

#[test]
fn three_nodes_in_a_chain_converge_after_forks_and_a_kill_of_each() {
    const LAST: u64 = 600;
    let mut nodes = [Node::start(), Node::start(), Node::start()];
    nodes[0].ok(&["source", "add", "chain", "demo:interval=10ms", "--to", &LAST.to_string()]);
    nodes[1].ok(&["source", "add", "chain", &format!("node:http://{}/chain", nodes[0].grpc)]);
    nodes[1].ok(&["plugin", "load", &plugin(BALANCES)]);
    nodes[2].ok(&["source", "add", BALANCES, &format!("node:{}/{BALANCES}", nodes[1].grpc)]);
    for round in 0..6 {
        nodes[2].wait_for_block(BALANCES, 60 * (round + 1));
        nodes[round as usize % 3].restart();
    }
    let digest = final_digest(&nodes[2], BALANCES, LAST);
    assert!(nodes[2].info(BALANCES)["epoch"].as_u64() > Some(0), "forks reached the last node");
    assert_eq!(final_digest(&nodes[0], "chain", LAST), final_digest(&nodes[1], "chain", LAST));
    assert_eq!(final_digest(&nodes[1], BALANCES, LAST), digest);
    assert_eq!((digest, state(&nodes[1], BALANCES)), clean_run(LAST));
}

#[test]
fn a_clean_shutdown_and_a_restart_resume_every_part_and_keep_pauses() {
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", crate::DEMO]);
    node.ok(&["plugin", "load", &plugin(BALANCES)]);
    node.ok(&["plugin", "load", &plugin("logs")]);
    node.ok(&["sink", "add", "out", "null", "--input", BALANCES]);
    node.ok(&["plugin", "pause", "logs"]);
    let _client = Follower::start(&node.grpc, BALANCES);
    node.wait_for_block(BALANCES, 10);
    assert!(node.stop().success());
    let block = |node: &Node, stream| node.info(stream)["progress"]["block"]["number"].as_u64();
    let (stopped_at, paused_at) = (block(&node, "chain").unwrap(), block(&node, "logs"));
    node.restart();
    weir_tests::wait_for("the sink", || {
        (node.part("sinks", "out")["block"].as_u64() > Some(stopped_at + 20)).then_some(())
    });
    node.wait_for_state("plugins", "logs", "paused");
    assert!(block(&node, "logs") <= paused_at);
}
