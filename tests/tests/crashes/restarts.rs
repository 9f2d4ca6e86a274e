//! The parts that cannot simply go on from the store after a kill, and pruning that must go on.

use std::fs;

use tempfile::TempDir;
use weir_tests::firehose::{INIT, MAIN};
use weir_tests::{Node, plugin, wait_for, weir};

use crate::load::{HTTP, TRANSFERS, try_load};
use crate::shim::fault;

fn first(node: &Node, stream: &str) -> u64 {
    node.info(stream)["first"].as_u64().unwrap()
}

#[test]
fn f7_blocks_that_a_launched_node_never_printed_are_named_and_never_skipped() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: String| {
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    let script = write("node.sh", "cat \"$1\"; sleep 600".into());
    let spec = format!("fire-exec:sh {script} {}", write("output", INIT.to_owned() + &MAIN.lines(0..5)));
    let mut node = Node::start();
    node.ok(&["source", "add", "eth", &spec]);
    node.wait_for_block("eth", 4);
    write("output", INIT.to_owned() + &MAIN.lines(7..10));
    node.restart();
    let error = node.wait_for_state("sources", "eth", "retrying")["error"].take();
    for said in [error.as_str().unwrap(), &node.log()] {
        assert!(said.contains("block 7 waits for earlier ones, and the next to store is 5"), "{said}");
    }
    assert_eq!(node.info("eth")["head"], 4);

    let lost = write("lost", INIT.to_owned() + &MAIN.lines(5..7));
    node.ok(&["apply", &write("weir.toml", format!("[sources.eth]\nspec = ['{spec}', 'fire-log:{lost}']"))]);
    assert_eq!(node.wait_for_block("eth", 9)["head"], 9);
}

#[test]
fn s3_a_stdout_sink_starts_again_on_a_stream_that_was_pruned() {
    let mut node = Node::start_with(&["--retain", "1"]);
    node.ok(&["source", "add", "notes", "push"]);
    node.ok(&["sink", "add", "quiet", "null", "--input", "notes", "--from-sequence", "1"]);
    node.ok(&["sink", "add", "out", "stdout", "--input", "notes"]);
    for _ in 0..2 {
        node.restart();
        let before = first(&node, "notes");
        wait_for("pruning", || {
            HTTP.post(format!("http://{}/v1/streams/notes", node.http)).body("{}").send().unwrap();
            ["quiet", "out"].iter().for_each(|sink| assert_ne!(node.part("sinks", sink)["state"], "halted"));
            (first(&node, "notes") > before + 2).then_some(())
        });
    }
}

#[test]
fn s3_swaps_and_backups_do_not_stop_pruning() {
    let (mut node, backups) = (Node::start_with(&["--retain", "2"]), TempDir::new().unwrap());
    node.ok(&["source", "add", "chain", "demo:interval=20ms"]);
    node.ok(&["plugin", "load", &plugin(TRANSFERS)]);
    node.restart();
    let mut after_the_first = None;
    wait_for("pruning", || {
        try_load(&node.data_dir(), TRANSFERS, &[]).unwrap();
        node.ok(&["backup", TempDir::new_in(&backups).unwrap().path().to_str().unwrap()]);
        let head = *after_the_first.get_or_insert(node.info("chain")["head"].as_u64().unwrap());
        (first(&node, "chain") > head).then_some(())
    });
}

#[test]
fn a_restore_that_is_killed_leaves_no_folder_that_starts_empty() {
    let (mut node, folder) = (Node::start(), TempDir::new().unwrap());
    let (backup, data) = (folder.path().join("backup"), folder.path().join("restored"));
    node.ok(&["source", "add", "notes", "push"]);
    node.stop();
    node.ok(&["backup", backup.to_str().unwrap()]);
    let mut restore = weir(&data);
    assert!(
        !restore.arg("restore").arg(&backup).envs(fault("kill", "*/restored/store", 0)).status().unwrap().success()
    );
    let refusal = weir(&data).args(["stream", "list"]).output().unwrap();
    assert!(String::from_utf8(refusal.stderr).unwrap().contains("has not finished\nhelp: "));
}
