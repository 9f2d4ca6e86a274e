//! A sync that fails, and a kill at each step of a store's creation.

use std::os::unix::process::ExitStatusExt;

use serde_json::Value;
use tempfile::TempDir;
use weir_stream::{Area, Store};
use weir_tests::{Node, succeed, wait_for, weir};

use crate::load::HTTP;
use crate::shim::fault;
use crate::{journals, setting};

fn status(node: &Node, path: &str) -> Option<u16> {
    Some(HTTP.get(format!("http://{}{path}", node.http)).send().ok()?.status().as_u16())
}

fn push(node: &Node, number: u64, bytes: usize) -> u16 {
    let event = format!(r#"{{"n":{number},"padding":"{}"}}"#, "x".repeat(bytes));
    HTTP.post(format!("http://{}/v1/streams/notes", node.http)).body(event).send().unwrap().status().as_u16()
}

fn node_with_fault(source: [&str; 2], fault: &[(&str, String)]) -> Node {
    let mut node = Node::start();
    node.ok(&["source", "add", source[0], source[1]]);
    node.launch(fault);
    wait_for("the node", || (status(&node, "/healthz") == Some(200)).then_some(()));
    node
}

fn assert_fails_until_a_restart(node: &mut Node, acknowledged: u64) {
    wait_for("the failure to show", || (status(node, "/healthz") == Some(503)).then_some(()));
    assert_eq!(status(node, "/readyz"), Some(503));
    node.command(&["source", "resume", "notes"]).output().unwrap();
    assert_eq!(push(node, u64::MAX, 0), 503, "the next sync would succeed, and prove nothing");
    node.restart();
    let stored: Vec<_> = node.data("notes").iter().map(|event| event["records"][0]["row"]["n"].clone()).collect();
    // The one that was refused may have reached the disk.
    assert!(acknowledged > 0 && (acknowledged..=acknowledged + 1).contains(&(stored.len() as u64)));
    assert!(stored.iter().zip(0_u64..).all(|(stored, number)| *stored == number), "{stored:?}");
    wait_for("a push", || (push(node, 0, 0) == 200).then_some(()));
    node.ok(&["verify"]);
}

#[test]
fn s2_a_lone_failed_sync_of_the_journal_stops_acknowledgements_until_a_restart() {
    let mut node = node_with_fault(["notes", "push"], &fault("fail", "*.jnl", 20));
    let acknowledged = (0..20).find(|number| push(&node, *number, 10) != 200).expect("a refusal");
    assert_fails_until_a_restart(&mut node, acknowledged);
}

#[test]
fn s2_the_receipt_of_the_last_commit_is_synced_with_no_further_write() {
    let mut node = Node::start();
    node.ok(&["source", "add", "notes", "push"]);
    assert_eq!(push(&node, 0, 10), 200);
    // The first sync is that of the start, and the second comes at once.
    node.launch(&fault("fail", "*/store/synced", 2));
    assert_fails_until_a_restart(&mut node, 1);
}

#[test]
fn s2_a_lone_failed_sync_of_a_table_shows_with_no_further_write() {
    let mut node = node_with_fault(["notes", "push"], &fault("fail", "*/tables/*", 0));
    // Each is small enough for the journal. The last fills the memory for messages, which starts a flush.
    (0..22).for_each(|number| assert_eq!(push(&node, number, 3 << 18), 200));
    assert_fails_until_a_restart(&mut node, 22);
}

#[test]
fn s2_a_lone_failed_sync_of_a_message_that_goes_past_the_journal_is_not_acknowledged() {
    let mut node = node_with_fault(["notes", "push"], &fault("fail", "*/blobs/*", 0));
    assert_eq!([push(&node, 0, 10), push(&node, 1, 3 << 20)], [200, 503]);
    assert_fails_until_a_restart(&mut node, 1);
}

#[test]
fn s2_blocks_stay_in_the_store_until_their_bundle_and_its_name_are_synced() {
    let archive = |node: &Node| node.part("sources", "chain")["archive"].take();
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "90"]);
    node.wait_for_block("chain", 90);
    let config = node.data_dir().with_file_name("weir.toml");
    std::fs::write(&config, "[sources.chain]\nspec = 'demo:interval=0'\nto = 120").unwrap();
    // Each start finds what the one before has left, and must not take it for synced.
    for path in ["*/data/archive", "*/chain-????????????", "*.dbin.zst#?", "*/merged-blocks", "*.side#?", "*/side"] {
        let failures = |node: &Node| node.log().matches("cannot archive").count();
        let before = failures(&node);
        node.launch(&fault("break", path, 0));
        wait_for("the node", || node.command(&["apply"]).arg(&config).output().unwrap().status.success().then_some(()));
        wait_for("a second try", || {
            assert_eq!(archive(&node)["block"], Value::Null, "blocks left the store with no sync of {path}");
            (failures(&node) >= before + 2).then_some(())
        });
    }
    node.restart();
    wait_for("the bundle", || (archive(&node)["block"] == 99).then_some(()));
    node.ok(&["verify"]);
}

#[test]
fn s1_a_kill_while_the_store_is_created_leaves_a_folder_that_opens() {
    let stride = setting("WEIR_STRIDE", 7) as usize;
    for point in (0..14).chain((14..).step_by(stride)) {
        let folder = TempDir::new().unwrap();
        let mut command = weir(folder.path());
        command.args(["token", "create", "first", "--scope", "read"]).envs(fault("kill", "*", point));
        let status = command.output().unwrap().status;
        succeed(weir(folder.path()).args(["token", "create", "second", "--scope", "read"]));
        if status.signal().is_none() {
            return assert!(status.success() && point > 14);
        }
    }
}

#[test]
fn s3_a_flush_frees_the_journals_that_an_idle_area_holds() {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let (value, mut txn) = (bytes::Bytes::from(vec![1; 17 << 20]), store.begin());
    txn.delete(Area::State, "key");
    txn.commit().unwrap();
    wait_for("a second journal", || {
        let mut txn = store.begin();
        txn.put(Area::Log, "key", value.clone());
        txn.commit().unwrap();
        (store.journal_count() > 1).then_some(())
    });
    store.flush_all().unwrap();
    wait_for("the first to go", || (journals(folder.path()).len() == 1).then_some(()));
    drop(store);
    assert!(Store::open(folder.path()).unwrap().get(Area::Log, b"key").unwrap() == Some(value));
}
