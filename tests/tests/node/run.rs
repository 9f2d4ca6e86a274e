//! `weir run`, and what the commands say of bad input.

use std::collections::BTreeMap;
use std::path::Path;

use alloy_primitives::U512;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use weir_tests::{Node, Replay, assert_has, free_port, json_lines, plugin, succeed, weir};

/// The rows that `weir run` prints, with its invalidations applied.
fn run(data: &Path, module: &str, more: &[&str]) -> Vec<Value> {
    let mut messages = Vec::new();
    for mut event in json_lines(&succeed(weir(data).args(["run", &plugin(module)]).args(more))) {
        match event["type"].as_str().unwrap() {
            "data" => messages.push(event["records"].take()),
            "invalidate" => messages.truncate(event["sequence"].as_u64().unwrap() as usize),
            _ => {}
        }
    }
    messages.iter().flat_map(|records| records.as_array().unwrap()).map(|record| record["row"].clone()).collect()
}

fn fails(data: &Path, args: &[&str]) -> String {
    weir_tests::failure(weir(data).args(args))
}

#[test]
fn transfers_and_balances_are_exactly_the_known_answers_at_each_detail() {
    let (Some(replay), Some(expected)) = (Replay::start(100), Replay::expect(60)) else { return };
    let data = TempDir::new().unwrap();
    for detail in ["full", "logs"] {
        let range = ["--source", &replay.spec(), "--detail", detail, "--from", "1", "--to", "60"];
        let transfers = run(data.path(), "erc20_transfers", &range);
        let sum: U512 = transfers.iter().map(|row| row["value"].as_str().unwrap().parse::<U512>().unwrap()).sum();
        assert_eq!(
            (&transfers.len().into(), &sum.to_string().into()),
            (&expected["transfers"], &expected["value_sum"]),
            "{detail}"
        );

        let text = |row: &Value, column: &str| row[column].as_str().unwrap().to_owned();
        let upserts = run(data.path(), "erc20_balances", &range);
        let balances: BTreeMap<_, _> =
            upserts.iter().map(|row| ((text(row, "token"), text(row, "holder")), text(row, "balance"))).collect();
        let lines: String =
            balances.iter().map(|((token, holder), balance)| format!("{token} {holder} {balance}\n")).collect();
        assert_eq!(balances.len(), expected["pairs"], "{detail}");
        assert_eq!(const_hex::encode(Sha256::digest(lines)), expected["balances_sha256"], "{detail}");
    }
}

#[test]
fn c7_a_run_ends_exactly_at_its_last_block_and_can_be_run_again_shorter_or_longer() {
    let data = TempDir::new().unwrap();
    for last in [5, 40, 3, 0] {
        let rows = run(data.path(), "test_subject", &["--source", "demo:interval=0", "--to", &last.to_string()]);
        let counts: Vec<_> = rows.iter().map(|row| row["count"].as_str().unwrap().parse::<u64>().unwrap()).collect();
        assert_eq!(counts, Vec::from_iter(1..=last + 1));
    }
}

#[test]
fn a_changed_plugin_never_keeps_its_old_rows_unless_told_to() {
    let data = TempDir::new().unwrap();
    let tags = |last: &str, more: &[&str]| {
        let rows =
            run(data.path(), "test_subject", &[&["--source", "demo:interval=0,reorgs=0", "--to", last], more].concat());
        rows.iter().map(|row| row["tag"].as_str().unwrap()).collect::<String>()
    };
    assert_eq!(tags("2", &["--param", "tag=a"]), "aaa");
    assert_eq!(tags("2", &["--param", "tag=b"]), "bbb");
    assert_eq!(tags("4", &["--param", "tag=c", "--continue"]), "bbbcc");
}

#[test]
fn a_run_whose_plugin_traps_prints_the_good_blocks_and_fails_with_the_cause() {
    let data = TempDir::new().unwrap();
    let mut command = weir(data.path());
    command.args([
        "run",
        &plugin("test_subject"),
        "--source",
        "demo:interval=0,reorgs=0",
        "--to",
        "9",
        "--param=mode=trap",
        "--param=at=4",
    ]);
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&output.stderr), &["version 1 failed on block 4", "giving up", "backtrace"]);
    assert_eq!(
        json_lines(&String::from_utf8_lossy(&output.stdout)).iter().filter(|event| event["type"] == "data").count(),
        4
    );
}

#[test]
fn bad_input_gets_its_cause_and_a_way_out_and_changes_nothing() {
    let node = Node::start();
    let data = node.data_dir();
    let dead = format!("evm-rpc:http://127.0.0.1:{}", free_port());
    let text = weir_tests::checkout().join("LICENSE");
    for (args, cause) in [
        (&["plugin", "load", text.to_str().unwrap()][..], "not a WebAssembly module"),
        (&["plugin", "load", "nowhere.wasm"], "nowhere.wasm"),
        (&["plugin", "load", &plugin("logs")], "no stream fits"),
        (&["plugin", "load", &plugin("logs"), "--input", "eth"], "no stream `eth`"),
        (&["plugin", "pause", "logs"], "no plugin `logs`"),
        (&["source", "add", "eth", &dead], "127.0.0.1"),
        (&["source", "add", "eth", &(dead.replace("evm-rpc:", "node:") + "/eth")], "cannot reach"),
        (&["source", "add", "a/b", "demo"], "not a valid name"),
        (&["sink", "add", "out", "null", "--input", "eth"], "no stream `eth`"),
        (&["serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"], "in use by another weir process"),
        (&["run", &plugin("logs"), "--source", "demo"], "in use by another weir process"),
    ] {
        assert_has(&fails(&data, args), &["error: ", cause, "\nhelp: "]);
    }
    assert_eq!(node.json(&["stream", "list"]), serde_json::json!([]));
    assert_has(&fails(&data.join("elsewhere"), &["status"]), &["no node is running", "weir serve"]);
    assert_eq!(node.command(&["plugin", "load"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn a_data_folder_with_a_long_path_still_has_an_admin_socket() {
    let folder = TempDir::new().unwrap();
    let data = folder.path().join("long ".repeat(40));
    let mut serve = weir(&data);
    let _node = weir_tests::Process::spawn(
        serve.args(["serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]).stderr(std::process::Stdio::null()),
    );
    weir_tests::wait_for("the node", || weir(&data).arg("status").output().unwrap().status.success().then_some(()));
}
