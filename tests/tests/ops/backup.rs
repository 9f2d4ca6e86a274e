use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;
use tempfile::TempDir;
use weir_stream::{Area, Store};
use weir_tests::sinks::{Postgres, Receiver};
use weir_tests::{Node, assert_has, failure, json_lines, succeed, wait_for, weir};

use crate::support::*;

const LAST: u64 = 500;

fn tail(node: &Node, args: &[&str]) -> Vec<Value> {
    json_lines(&node.ok(&[&["stream", "tail", "diamond"], args].concat()))
}

fn wait_for_sink(node: &Node, name: &str) {
    wait_for(name, || {
        let sink = node.part("sinks", name);
        assert_ne!(sink["state"], "halted", "{sink}");
        (sink["block"] == LAST).then_some(())
    });
}

#[test]
fn a_backup_under_load_restores_catches_up_and_its_clients_and_sinks_resume() {
    let Some(postgres) = Postgres::start() else { return };
    let (mut node, receiver, folder) = (Node::start(), Receiver::start(), TempDir::new().unwrap());
    let backup = folder.path().join("backup").display().to_string();
    node.ok(&["source", "add", "chain", "demo:interval=20ms,transfers=1", "--to", &LAST.to_string()]);
    node.ok(&["source", "pause", "chain"]);
    node.load_diamond();
    node.ok(&["sink", "add", "db", &postgres.create("first"), "--input", "diamond"]);
    node.ok(&["sink", "add", "hook", &format!("webhook:{}", receiver.url()), "--input", "erc20_transfers"]);
    node.ok(&["source", "resume", "chain"]);
    wait_for("a bundle", || node.part("sources", "chain")["archive"]["block"].as_u64());
    // One client leaves before the backup, and one after it.
    let early = tail(&node, &["--no-follow"]);
    let manifest = node.json(&["backup", &backup]);
    let head = manifest["streams"][0]["head"].as_u64().unwrap();
    assert!(head < LAST - 30 && manifest["archive_bytes"].as_u64() > Some(0), "{manifest}");
    let late = tail(&node, &["--to-block", &(head + 25).to_string()]);
    wait_for("the database to pass the backup", || {
        (node.part("sinks", "db")["block"].as_u64() > Some(head + 20)).then_some(())
    });
    node.ok(&["sink", "pause", "db"]);
    node.wait_for_block("diamond", LAST);
    wait_for_sink(&node, "hook");
    let streams = ["chain", "erc20_transfers", "erc20_balances", "diamond"];
    let deliveries = || -> BTreeSet<_> {
        receiver.requests().into_iter().map(|request| (request.header("webhook-id").to_owned(), request.body)).collect()
    };
    let (before, delivered) = (streams.map(|name| node.info(name)), deliveries());
    assert_eq!(delivered.len(), count_records(&node, "erc20_transfers"));

    node.kill();
    fs::remove_dir_all(node.data_dir()).unwrap();
    node.ok(&["restore", &backup]);
    assert_eq!(node.info("chain")["digest"], manifest["streams"][0]["digest"]);
    node.restart();
    for client in [early, late] {
        let cursor = client.last().unwrap()["cursor"].as_str().unwrap();
        let rest = tail(&node, &["--cursor", cursor, "--to-block", &LAST.to_string()]);
        let mut kept = Vec::new();
        client.iter().chain(&rest).for_each(|event| fold(&mut kept, event));
        assert_eq!(kept, copy_of(&node, "diamond"));
    }
    for (name, before) in streams.into_iter().zip(before) {
        let after = node.wait_for_block(name, LAST);
        assert_eq!(after["digest"], before["digest"], "{name}");
        assert_ne!(after["id"], before["id"]);
    }
    node.ok(&["sink", "add", "fresh", &postgres.create("second"), "--input", "diamond"]);
    ["db", "fresh", "hook"].into_iter().for_each(|name| wait_for_sink(&node, name));
    let query = "select token, holder, transfers, net_received, balance from holders order by 1, 2";
    assert_eq!(postgres.sql("first", query), postgres.sql("second", query));
    assert!(postgres.sql("first", query).lines().count() > 1);
    assert!(deliveries() == delivered, "what is sent again has the id and the body that it had");
    node.ok(&["verify"]);
}

/// A stopped node with three bundles and a few pushed events.
fn archived() -> Node {
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "320"]);
    node.ok(&["source", "add", "notes", "push"]);
    assert_eq!(status(push(&node.http, "notes", r#"{"amount":"one hundred"}"#)), 200);
    wait_for("bundles", || (node.part("sources", "chain")["archive"]["block"] == 299).then_some(()));
    node.wait_for_block("chain", 320);
    node.stop();
    node
}

fn flip_a_bit(path: &std::path::Path) -> Vec<u8> {
    let sound = fs::read(path).unwrap();
    let mut damaged = sound.clone();
    damaged[sound.len() / 2] ^= 1;
    fs::write(path, damaged).unwrap();
    sound
}

#[test]
fn verify_names_a_damaged_bundle_a_missing_one_and_an_altered_message() {
    let node = archived();
    let report = node.json(&["verify"]);
    assert_eq!(report[0]["checked"], node.info("chain")["head"].as_u64().unwrap() + 1);
    assert!(report[0]["archived"].as_u64() >= Some(299));
    for name in ["0000000100.dbin.zst", "0000000200.side"] {
        let (path, _) = files(&node.data_dir()).into_iter().find(|(path, _)| path.ends_with(name)).unwrap();
        let sound = flip_a_bit(&path);
        assert_has(&node.fails(&["verify"]), &["`chain`", name]);
        fs::remove_file(&path).unwrap();
        assert_has(&node.fails(&["verify", "chain"]), &[name]);
        fs::write(path, sound).unwrap();
    }
    node.ok(&["verify"]);

    let store = Store::open(&node.data_dir()).unwrap();
    let mut txn = store.begin();
    for (key, value) in store.scan(Area::Log, &[0]).map(Result::unwrap) {
        if let Some(at) = value.windows(11).position(|window| window == b"one hundred") {
            txn.put(Area::Log, key, [&value[..at], b"two", &value[at + 3..]].concat());
        }
    }
    txn.commit().unwrap();
    drop(store);
    assert_has(&node.fails(&["verify"]), &["message 0 of `notes` has the wrong digest"]);
}

#[test]
fn a_bad_backup_or_a_folder_in_use_is_refused_and_nothing_is_left() {
    let (node, folder) = (archived(), TempDir::new().unwrap());
    let (backup, data) = (folder.path().join("backup"), folder.path().join("data"));
    let name = backup.to_str().unwrap();
    node.ok(&["backup", name]);
    assert_has(&node.fails(&["backup", name]), &["not empty"]);
    let before = files(&node.data_dir());
    assert_has(&node.fails(&["restore", name]), &["not empty"]);
    assert_eq!(files(&node.data_dir()), before);

    let fails = |reason: &str| {
        assert_has(&failure(weir(&data).args(["restore", name])), &[reason]);
        assert_eq!(files(&data), []);
    };
    let entries = backup.join("store.zst");
    let sound = flip_a_bit(&entries);
    fails("damaged");
    fs::write(&entries, &sound[..sound.len() - 2]).unwrap();
    fails("damaged");
    fs::write(&entries, sound).unwrap();
    for (moved, reason) in [("archive", "archive is not as it was"), ("backup.json", "never finished")] {
        fs::rename(backup.join(moved), folder.path().join(moved)).unwrap();
        fails(reason);
        fs::rename(folder.path().join(moved), backup.join(moved)).unwrap();
    }
    succeed(weir(&data).args(["restore", name]));
    succeed(weir(&data).arg("verify"));
}

#[test]
fn a_folder_of_a_newer_format_is_refused_untouched() {
    let node = archived();
    fs::write(node.data_dir().join("FORMAT"), "weir-99\n").unwrap();
    let content = || -> Vec<_> {
        files(&node.data_dir()).into_iter().map(|(path, _)| (fs::read(&path).unwrap(), path)).collect()
    };
    let (before, folder) = (content(), TempDir::new().unwrap());
    let backup = folder.path().to_str().unwrap();
    let commands: [&[&str]; 4] =
        [&["serve"], &["verify"], &["backup", backup], &["token", "create", "t", "--scope", "read"]];
    commands.into_iter().for_each(|command| assert_has(&node.fails(command), &["format `weir-99`"]));
    assert!(content() == before);
}
