//! `plugin test`, `record` and `dev`, and what they do with bad input.

use std::fs::{self, File};

use serde_json::{Value, json};
use weir_tests::rpc::{Anvil, TRANSFER};
use weir_tests::sdk::{Desk, records_of};
use weir_tests::{Node, Process, assert_has, failure, json_lines, plugin, succeed, wait_for};

use crate::DEMO;

fn snapshot(desk: &Desk, folder: &str) -> Vec<Value> {
    json_lines(&desk.read(&format!("{folder}/snapshot.jsonl"))).iter().map(|line| line["record"].clone()).collect()
}

/// Copies an example beside the place for its fixtures.
fn example(desk: &Desk, name: &str) -> String {
    let file = format!("{name}.wasm");
    fs::copy(plugin(name), desk.0.join(&file)).unwrap();
    file
}

#[test]
fn a_changed_output_fails_the_test_until_it_is_accepted() {
    let desk = Desk::new("snapshot");
    let module = example(&desk, "payment_alerts");
    desk.ok(&["plugin", "test", &module]);
    let path = "payment_alerts.fixtures/snapshot.jsonl";
    let before = desk.read(path).replace('\n', "\r\n");
    desk.write(path, &before);
    assert_has(&desk.ok(&["plugin", "test", &module]), &["equals the snapshot"]);

    let changed = ["plugin", "test", &module, "--param", "minimum=500"];
    assert_has(&desk.fails(&changed), &["the output differs", "removed, 0 added", "- {\"block\":1,", "--update"]);
    assert_eq!(desk.read(path), before);
    succeed(desk.weir(&changed).arg("--update"));
    assert_has(&desk.ok(&changed), &["equals the snapshot"]);
}

#[test]
fn a_false_claim_of_reuse_is_caught() {
    let desk = Desk::new("reuse");
    let source = r#"
        import { chain, plugin } from "weir";
        let steps = 0;
        export default plugin({
          reuseInstance: true,
          params: ["count"],
          inputs: { chain: chain({ logs: [{}] }) },
          transform: (batch) => [{ steps: batch.params.count ? ++steps : 0 }],
        });"#;
    desk.write("counter.js", source);
    assert_has(&desk.ok(&["plugin", "test", "counter.js"]), &["reusing an instance changes nothing"]);
    let error = desk.fails(&["plugin", "test", "counter.js", "--param", "count=yes"]);
    assert_has(&error, &["reusing an instance changes the rows", "{\"steps\":2}", "drop the claim"]);
}

#[test]
fn streams_are_recorded_from_a_node_running_or_not_and_replay_as_they_ran() {
    let (desk, mut node) = (Desk::new("record"), Node::start());
    node.ok(&["source", "add", "eth", DEMO, "--to", "30"]);
    for name in ["erc20_transfers", "erc20_balances", "diamond"] {
        node.ok(&["plugin", "load", &plugin(name)]);
    }
    node.wait_for_block("diamond", 30);
    let (holders, transfers) = (records_of(&node.data("diamond")), records_of(&node.data("erc20_transfers")));
    let record =
        |node: &Node, args: &[&str]| succeed(node.command(&["plugin", "record"]).args(args).current_dir(&desk.0));

    let diamond = example(&desk, "diamond");
    assert_has(
        &desk.fails(&["plugin", "test", &diamond]),
        &["input `erc20_transfers` has no fixture", "plugin record"],
    );
    for stream in ["erc20_transfers", "erc20_balances"] {
        record(&node, &[stream, "--plugin", &diamond]);
    }
    desk.ok(&["plugin", "test", &diamond]);
    assert_eq!(snapshot(&desk, "diamond.fixtures"), holders);

    node.stop();
    let module = example(&desk, "erc20_transfers");
    assert_has(
        &record(&node, &["eth", "--plugin", &module, "--from", "5", "--to", "9"]),
        &["5 messages, from block 5 to block 9"],
    );
    desk.ok(&["plugin", "test", &module]);
    let is_in_range = |record: &Value| (5..=9).contains(&record["row"]["block_number"].as_u64().unwrap());
    assert_eq!(
        snapshot(&desk, "erc20_transfers.fixtures"),
        transfers.into_iter().filter(is_in_range).collect::<Vec<_>>()
    );
    let too_far =
        failure(node.command(&["plugin", "record", "eth", "--plugin", &module, "--to", "31"]).current_dir(&desk.0));
    assert_has(&too_far, &["has not reached 31"]);

    let path = "erc20_transfers.fixtures/chain.fixture";
    let whole = fs::read(desk.0.join(path)).unwrap();
    for damaged in [&whole[..whole.len() - 1], &whole[..15], b"{}"] {
        desk.write(path, damaged);
        assert_has(&desk.fails(&["plugin", "test", &module]), &["chain.fixture", "make it again"]);
    }
}

#[test]
fn eth_calls_are_recorded_once_and_then_need_no_endpoint() {
    let Some(anvil) = Anvil::start() else { return };
    let token = anvil.deploy("ERC20", &["0xff"]);
    anvil.send(&token, TRANSFER, &["0xa1", "0x1"]);
    anvil.mine(20);
    let desk = Desk::new("calls");
    let module = example(&desk, "token_metadata");
    // The stream that `run` leaves holds only logs.
    desk.records(&plugin("erc20_transfers"), &anvil.spec(), 2);
    let streams: Value = serde_json::from_str(&desk.ok(&["stream", "list", "--json"])).unwrap();
    let mut names = streams.as_array().unwrap().iter().map(|stream| stream["name"].as_str().unwrap());
    desk.ok(&["plugin", "record", names.find(|name| name.contains('.')).unwrap(), "--plugin", &module]);

    assert_has(&desk.fails(&["plugin", "test", &module]), &["no answer to the eth-call", "--rpc URL"]);
    desk.ok(&["plugin", "test", &module, "--rpc", &anvil.url]);
    drop(anvil);
    assert_has(&desk.ok(&["plugin", "test", &module]), &["equals the snapshot"]);
    let row = json!({"token": token, "first_block": 1, "symbol": "UNI-V2", "decimals": 18});
    assert_eq!(snapshot(&desk, "token_metadata.fixtures"), [json!({"table": "tokens", "op": "upsert", "row": row})]);
}

#[test]
fn dev_shows_what_each_edit_changes_and_outlives_a_broken_one() {
    let (desk, node) = (Desk::new("dev"), Node::start());
    node.ok(&["source", "add", "eth", DEMO, "--to", "10"]);
    node.wait_for_block("eth", 10);
    desk.create("watched", "rust", &[]);
    let source = desk.read("watched/src/lib.rs");
    let log = File::create(desk.0.join("log")).unwrap();
    let mut dev = desk.weir(&["plugin", "dev", "watched", "--input", "eth", "--from", "2", "--to", "4"]);
    let _dev = Process::spawn(dev.env("WEIR_DATA_DIR", node.data_dir()).stdout(log.try_clone().unwrap()).stderr(log));
    let round = |number: usize| {
        // Other tests' builds hold cargo's lock, for longer than `wait_for` allows on a fresh machine.
        succeed(&mut desk.cargo("watched", &["build", "--release", "--target", "wasm32-wasip2", "-p", "weir-sdk"]));
        wait_for("a round", || {
            let log = desk.read("log");
            (log.matches("watching for changes").count() > number)
                .then(|| log.split("watching for changes").nth(number).unwrap().to_owned())
        })
    };
    assert_has(&round(0), &["records: 0 removed", "+ {\"block\":2,"]);
    desk.write("watched/src/lib.rs", "fn (");
    assert_has(&round(1), &["src/lib.rs:1", "error: cannot build"]);
    let edited = "log_index: log.index() + u32::from(log.block().number() == 3 && log.index() == 0) * 77";
    desk.write("watched/src/lib.rs", source.replace("log_index: log.index()", edited));
    assert_has(&round(2), &["1 removed, 1 added", "- {\"block\":3,", "\"log_index\":77"]);
}

#[test]
fn a_missing_toolchain_is_named_with_how_to_get_it() {
    let desk = Desk::new("missing");
    for (language, parts) in [
        ("rust", ["`rustc` is not installed", "rustup.rs"]),
        ("ts", ["`npm` is not installed", "Node.js"]),
        ("python", ["`python3` is not installed", "venv"]),
    ] {
        desk.create(language, language, &[]);
        let mut build = desk.weir(&["plugin", "build", language]);
        assert_has(&failure(build.env("PATH", &desk.0).env("XDG_CACHE_HOME", desk.0.join("cache"))), &parts);
    }
}

#[test]
fn bad_names_and_paths_are_explained_and_change_nothing() {
    let desk = Desk::new("paths");
    desk.write("taken/notes.txt", "mine");
    desk.write("junk.wasm", "junk");
    for (args, cause) in [
        (&["new", "taken"][..], "already exists"),
        (&["new", "my plugin"], "cannot name a plugin"),
        (&["build", "taken"], "holds no plugin"),
        (&["build", "absent"], "cannot open absent"),
        (&["test", "junk.wasm"], "not a WebAssembly module"),
        (&["record", "eth", "--plugin", "junk.wasm"], "no node is running"),
    ] {
        assert_has(&failure(desk.weir(&["plugin"]).args(args)), &[cause, "help: "]);
    }
    assert_eq!(fs::read_dir(&desk.0).unwrap().count() + fs::read_dir(desk.0.join("taken")).unwrap().count(), 3);
}
