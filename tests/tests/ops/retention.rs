//! Pruning waits a minute after a part is added, so these tests restart the node once it is set up.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bytes::Bytes;
use tempfile::TempDir;
use weir_stream::{Area, Mark, RECORDS_TYPE, Schema, Store, Table};
use weir_tests::sinks::Receiver;
use weir_tests::{Node, assert_has, plugin, wait_for};

use crate::support::*;

fn first(node: &Node, stream: &str) -> u64 {
    node.info(stream)["first"].as_u64().unwrap()
}

fn wait_for_first(node: &Node, stream: &str, at_least: u64) {
    wait_for(&format!("{stream} to be pruned to {at_least}"), || (first(node, stream) >= at_least).then_some(()));
}

fn disk_mib(folder: &Path) -> u64 {
    files(folder).iter().filter_map(|(path, _)| path.metadata().ok()).map(|it| it.blocks() * 512).sum::<u64>() >> 20
}

#[test]
fn s3_paused_readers_hold_pruning_back_and_results_equal_an_unpruned_run() {
    let receiver = Receiver::start();
    let (mut node, whole) = (Node::start_with(&["--retain", "2"]), Node::start());
    for node in [&node, &whole] {
        node.ok(&["source", "add", "chain", "demo:interval=20ms,transfers=1", "--to", "400"]);
        node.ok(&["source", "pause", "chain"]);
        node.ok(&["plugin", "load", &plugin("erc20_balances"), "--name", "balances"]);
    }
    node.ok(&["source", "add", "free", FAST_DEMO]);
    node.ok(&["sink", "add", "hook", &format!("webhook:{}", receiver.url()), "--input", "balances"]);
    node.ok(&["sink", "pause", "hook"]);
    node.restart();
    [&node, &whole].into_iter().for_each(|node| _ = node.ok(&["source", "resume", "chain"]));
    wait_for_first(&node, "chain", 20);
    let pruning = node.info("chain");
    assert!(pruning["first"].as_u64() <= pruning["final"]["sequence"].as_u64(), "{pruning}");

    node.ok(&["plugin", "pause", "balances"]);
    let position = node.part("plugins", "balances")["position"].as_u64().unwrap();
    // A stream with no reader shows that pruning has had its turns.
    node.wait_for_block("chain", position + 30);
    wait_for_first(&node, "free", node.info("free")["head"].as_u64().unwrap() + 200);
    assert!(first(&node, "chain") <= position);
    assert_eq!(first(&node, "balances"), 0);

    node.restart();
    node.ok(&["plugin", "resume", "balances"]);
    node.ok(&["sink", "resume", "hook"]);
    assert_eq!(node.wait_for_block("balances", 400)["digest"], whole.wait_for_block("balances", 400)["digest"]);
    let state = |node: &Node| node.json(&["plugin", "state", "balances"])["entries"].clone();
    assert_eq!(state(&node), state(&whole));
    wait_for("the sink", || (node.part("sinks", "hook")["block"] == 400).then_some(()));
    assert_eq!(receiver.distinct("balances").len(), count_records(&whole, "balances"));
    wait_for_first(&node, "balances", 390);
    wait_for_first(&node, "chain", 390);
    node.ok(&["verify"]);

    let before = node.info("balances");
    assert_has(&node.fails(&["stream", "tail", "chain", "--from", "0"]), &["pruned", "the oldest is"]);
    assert_eq!(status(get(&node.http, "/v1/streams/chain?from=0")), 410);
    assert_has(&node.fails(&["plugin", "load", &plugin("logs"), "--input", "chain"]), &["pruned"]);
    let replay = ["plugin", "load", &plugin("erc20_balances"), "--name", "balances", "--replay", "--cascade"];
    assert_has(&node.fails(&replay), &["pruned"]);
    assert_has(&node.fails(&["source", "rewind", "chain", "--to", "10", "--cascade"]), &["block 10 was pruned"]);
    assert_has(&node.fails(&["source", "rewind", "chain", "--to", "399", "--cascade"]), &["would have to start again"]);
    assert_has(&node.fails(&["sink", "reset", "hook"]), &["could not be written again"]);
    assert_eq!(node.info("balances")["digest"], before["digest"]);
}

#[test]
fn s3_what_a_reorg_makes_a_plugin_read_again_is_kept() {
    let mut node = Node::start_with(&["--retain", "1"]);
    node.ok(&["source", "add", "chain", "demo:interval=100ms,reorgs=3"]);
    node.ok(&["source", "add", "actions", "push"]);
    node.ok(&["plugin", "load", &plugin("user_activity"), "--input", "chain", "--input", "actions"]);
    node.restart();
    let (user, mut likes) = (format!("0x{}", "11".repeat(20)), 0);
    let (like, epoch) = (format!(r#"{{"type":"PostLiked","user":"{user}"}}"#), node.info("chain")["epoch"].as_u64());
    wait_for("pruning and reorgs", || {
        likes += u64::from(status(push(&node.http, "actions", &like)) == 200);
        (first(&node, "actions") > 20 && node.info("chain")["epoch"].as_u64() > epoch.map(|it| it + 10)).then_some(())
    });
    wait_for("every like to count", || {
        let plugin = node.part("plugins", "user_activity");
        assert_eq!(plugin["error"], serde_json::Value::Null);
        let newest = answer(get(&node.http, "/v1/streams/user_activity?last=1&follow=false")).1;
        newest.contains(&format!("\"likes\":{likes},")).then_some(())
    });
}

#[test]
fn s3_a_node_gives_back_the_disk_of_what_it_prunes() {
    let mut node = Node::start_with(&["--retain", "1s"]);
    node.ok(&["source", "add", "notes", "push"]);
    let event = bulky(0, 1 << 20);
    let keyed = || answer(push(&node.http, "notes", "{}").header("idempotency-key", "first")).1;
    assert_has(&keyed(), &["\"repeated\":false"]);
    (0..40).for_each(|_| assert_eq!(status(push(&node.http, "notes", &event)), 200));
    let tables = node.data_dir().join("store/keyspaces");
    wait_for("a flush", || (disk_mib(&tables) >= 30).then_some(()));
    node.restart();
    wait_for("the disk to come back", || {
        status(push(&node.http, "notes", "{}"));
        (first(&node, "notes") > 40 && disk_mib(&tables) < 8).then_some(())
    });
    wait_for("the key to be forgotten", || {
        let request = push(&node.http, "notes", "{}").header("idempotency-key", "first");
        answer(request).1.contains("\"repeated\":false").then_some(())
    });
    node.ok(&["verify"]);
}

/// Start time follows the journals, which are all that a start reads back.
#[test]
fn s3_disk_and_journals_level_off_beside_an_area_that_is_cleared_and_idle() {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    for value in [Some("soon gone"), None] {
        let mut txn = store.begin();
        match value {
            Some(value) => txn.put(Area::State, "key", value),
            None => txn.delete(Area::State, "key"),
        }
        txn.commit().unwrap();
    }
    let schema = Schema { payload_type: RECORDS_TYPE.into(), tables: vec![Table::json("t")], ..Schema::default() };
    let mut writer = store.create("s", schema).unwrap();
    let payload = Bytes::from(bulky(0, 1 << 20));
    let mut sizes = Vec::new();
    for _ in 0..20 {
        for _ in 0..20 {
            writer.append(Mark::default(), payload.clone(), Bytes::new()).unwrap();
        }
        writer.finalize(u64::MAX, &Mark::default()).unwrap();
        writer.commit().unwrap();
        writer.prune(writer.status().length - 10).unwrap();
        writer.commit().unwrap();
        store.reclaim().unwrap();
        let journals = files(folder.path()).iter().filter(|(path, _)| path.extension() == Some("jnl".as_ref())).count();
        sizes.push((disk_mib(folder.path()), journals));
    }
    // 400 MiB went in and 10 are kept. A journal holds up to 64 and one round.
    assert!(sizes.iter().all(|(mib, journals)| *mib < 150 && *journals <= 2), "{sizes:?}");
    drop((writer, store));
    assert_eq!(Store::open(folder.path()).unwrap().stream("s").unwrap().verify().unwrap(), 10);
}
