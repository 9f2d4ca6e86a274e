//! A disk that fills under a whole graph.

use weir_tests::sinks::Readers;
use weir_tests::{Node, fill_disk, on_small_disk, wait_for};

use crate::load::{HTTP, PURE, TRANSFERS, load_pure_plugins};

const LAST: u64 = 600;

fn start(chain: &str) -> Node {
    let node = Node::start();
    node.ok(&["source", "add", "chain", &format!("demo:transfers=6,holders=40,{chain}"), "--to", &LAST.to_string()]);
    load_pure_plugins(&node);
    let lake = format!("parquet:{}", node.data_dir().with_file_name("lake").display());
    node.ok(&["sink", "add", "lake", &lake, "--input", TRANSFERS, "--flush-seconds", "1"]);
    node
}

/// Each stream's digest, each plugin's state, and the rows in Parquet, once all is done and archived.
fn outcome(node: &Node, readers: &Readers) -> Vec<String> {
    wait_for("the graph to finish", || {
        let is_final = |name: &&str| node.info(name)["final"]["block"]["number"] == LAST;
        let is_archived = node.part("sources", "chain")["archive"]["block"] == LAST - 1;
        (PURE.iter().all(is_final) && is_archived && node.part("sinks", "lake")["block"] == LAST).then_some(())
    });
    node.ok(&["verify"]);
    let digests = ["chain"].iter().chain(&PURE).map(|name| node.info(name)["digest"].to_string());
    let states = PURE.map(|name| node.json(&["plugin", "state", name])["entries"].to_string());
    let query = "SELECT t::text FROM 'transfers/*.parquet' t ORDER BY 1";
    digests.chain(states).chain([readers.sql(&node.data_dir().with_file_name("lake"), &[query])]).collect()
}

#[test]
fn s2_a_disk_that_fills_under_forks_plugins_the_merger_and_parquet_leaves_what_a_clean_run_leaves() {
    let name = "full::s2_a_disk_that_fills_under_forks_plugins_the_merger_and_parquet_leaves_what_a_clean_run_leaves";
    let Some(readers) = Readers::find() else { return };
    let Some(disk) = on_small_disk(name, 100) else { return };
    let mut node = start("interval=15ms");
    let is_healthy = |node: &Node| HTTP.get(format!("http://{}/healthz", node.http)).send().unwrap().status() == 200;
    let first = node.info("chain")["head"].as_u64().unwrap_or(0);
    for round in 1..=3 {
        node.wait_for_block("chain", first + round * 70);
        let ballast = fill_disk(&disk);
        wait_for("the store to fail", || (!is_healthy(&node)).then_some(()));
        // A start with no room must do no harm either.
        node.launch(&[]);
        wait_for("a start", || {
            node.ended().map(drop).or(node.command(&["status"]).output().ok()?.status.success().then_some(()))
        });
        drop(ballast);
        node.restart();
    }
    assert_eq!(outcome(&node, &readers), outcome(&start("interval=0,reorgs=0"), &readers));
}
