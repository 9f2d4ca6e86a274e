//! `fire-log:`, `fire-exec:` and `bundles:` on the real binary.

use std::fs;
use std::path::Path;
use std::process::Command;

use base64::{Engine, engine::general_purpose::STANDARD};
use buffa::Message as _;
use serde_json::{Value, json};
use tempfile::TempDir;
use weir_chain::evm::model;
use weir_tests::firehose::*;
use weir_tests::rpc::{Proxy, Recording};
use weir_tests::{Node, json_lines, plugin, shared, succeed, tool, wait_for, weir};

use crate::live::{Live, ids, wait_for_archive, wait_for_tip};

/// `weir run` in a folder of its own. Returns each record with its block's number.
fn run(module: &str, source: &str, args: &[&str], prepare: impl FnOnce(&mut Command)) -> Vec<(u64, Value)> {
    let data = TempDir::new().unwrap();
    let mut command = weir(data.path());
    prepare(command.args(["run", &plugin(module), "--source", source]).args(args));
    let events = json_lines(&succeed(&mut command)).into_iter().filter(|event| event["type"] == "data");
    let records = |event: Value| {
        let number = event["block"]["number"].as_u64().unwrap();
        event["records"].as_array().unwrap().clone().into_iter().map(move |record| (number, record))
    };
    events.flat_map(records).collect()
}

fn spec(kind: &str, path: &Path) -> String {
    format!("{kind}:{}", path.display())
}

fn main_ids(numbers: std::ops::Range<u64>) -> Vec<String> {
    numbers.map(|number| MAIN.id(number)).collect()
}

fn halt(node: &Node, name: &str) -> String {
    node.wait_for_state("sources", name, "halted")["error"].as_str().unwrap().into()
}

#[test]
fn one_block_files_give_the_same_transfers_as_rpc() {
    let Some(files) = shared("data/firehose/one-blocks") else { return };
    let range = ["--from", "17686110", "--to", "17686126"];
    let from_files = run("erc20_transfers", &spec("bundles", &files), &range, |_| {});
    assert_eq!(from_files.len(), 3510);
    let Some(recorded) = shared("data/rpc/ethereum-derived") else { return };
    let provider = Proxy::start(Recording::read(&recorded, 17686110..=17686126));
    let from_rpc = run("erc20_transfers", &provider.spec(), &[&range[..], &["--detail", "full"]].concat(), |_| {});
    assert!(from_files == from_rpc);
}

#[test]
fn a_plugin_gets_calls_and_balance_changes() {
    let Some(file) = shared("data/firehose/one-blocks/example-create-17686085.dbin") else { return };
    let records = run("ether_flows", &spec("bundles", &file), &[], |_| {});
    let block = model::Block::decode_from_slice(&read_dbin(&file)[0].payload.value).unwrap();
    let calls = block.transaction_traces.iter().flat_map(|it| it.calls.iter().map(move |call| (it, call)));
    let pays = |call: &model::Call| {
        let moves = call.call_type == model::CallType::CALL || call.call_type == model::CallType::CREATE;
        moves && !call.state_reverted && call.value.bytes.iter().any(|byte| *byte != 0)
    };
    let expected: Vec<_> = calls
        .filter(|it| pays(it.1))
        .map(|(it, call)| json!([const_hex::encode_prefixed(&it.hash), call.index]))
        .collect();
    let rows = |table: &'static str| records.iter().filter(move |it| it.1["table"] == table).map(|it| &it.1["row"]);
    assert!(expected.len() > 100);
    assert_eq!(Vec::from_iter(rows("payments").map(|row| json!([row["tx_hash"], row["call_index"]]))), expected);

    let withdrawal = block.balance_changes.last().unwrap();
    let last = rows("balances").rfind(|row| row["account"] == const_hex::encode_prefixed(&withdrawal.address)).unwrap();
    assert_eq!(last["balance"], alloy_primitives::U256::from_be_slice(&withdrawal.new_value.bytes).to_string());
}

#[test]
fn an_event_log_is_read_from_stdin() {
    let Some(log) = shared("data/firehose/dmlog/polygon_reorder_ordinals.dmlog") else { return };
    let records = run("logs", "fire-log:-", &[], |command| _ = command.stdin(fs::File::open(&log).unwrap()));
    let golden: Value = serde_json::from_slice(&fs::read(log.with_extension("dmlog.golden.json")).unwrap()).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let transactions = list(&golden).into_iter().flat_map(|block| list(&block["transactionTraces"]));
    let expected: Vec<_> = transactions
        .flat_map(|it| list(&it["receipt"]["logs"]))
        .map(|log| json!(log["data"].as_str().unwrap_or_default()))
        .collect();
    assert!(expected.len() > 50);
    assert_eq!(Vec::from_iter(records.iter().map(|it| json!(it.1["row"]["data"].as_str().unwrap()[2..]))), expected);
}

#[test]
fn the_output_of_firehose_tracer_is_read() {
    let Some(program) = tool("traced-chain") else { return };
    let records = run("erc20_transfers", &spec("fire-exec", &program), &["--to", "5"], |_| {});
    let values = records.iter().map(|(number, record)| (*number, record["row"]["value"].clone()));
    assert_eq!(Vec::from_iter(values), Vec::from_iter((1..=5).map(|number| (number, json!(number.to_string())))));
}

#[test]
fn a_plugin_gets_another_chains_blocks_as_bytes() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("log");
    fs::write(
        &log,
        "FIRE INIT 3.0 sf.acme.type.v1.Block\nFIRE BLOCK 7 Xz 5 Wx 2 0 AQI=\nFIRE BLOCK 9 Yq 7 Xz 2 1 AwQF\n",
    )
    .unwrap();
    let records = run("acme_blocks", &spec("fire-log", &log), &[], |_| {});
    let starts = records.iter().map(|(number, record)| (*number, record["row"]["start"].as_str().unwrap()));
    assert_eq!(Vec::from_iter(starts), [(7, "0x0102"), (9, "0x030405")]);
}

#[test]
fn bundles_that_weir_wrote_feed_another_node_with_the_same_stream() {
    let Some(public) = shared("data/firehose/merged-blocks") else { return };
    let node = Node::start();
    node.ok(&["source", "add", "eth", &spec("bundles", &public.join("mainnet"))]);
    wait_for_archive(&node, 599);
    let [own] = &fs::read_dir(node.data_dir().join("archive")).unwrap().flatten().collect::<Vec<_>>()[..] else {
        panic!()
    };
    node.ok(&["source", "add", "copy", &spec("bundles", &own.path())]);
    node.ok(&["source", "add", "old", &spec("bundles", &public.join("mainnet-legacy"))]);
    node.wait_for_state("sources", "copy", "done");
    node.wait_for_state("sources", "old", "done");
    assert_eq!(node.info("copy")["digest"], node.info("eth")["digest"]);
    assert_eq!(ids(&node, "old"), ids(&node, "eth")[100..300]);
    let payloads =
        |folder: &Path| Vec::from_iter(read_dbin(&folder.join("0000000000.dbin.zst")).into_iter().map(|it| it.payload));
    assert!(payloads(&own.path().join("merged-blocks")) == payloads(&public.join("mainnet")));
}

#[test]
fn i1_a_missing_empty_or_cut_file_halts_and_an_empty_bundle_or_a_repeat_does_not() {
    let (node, folders) = (Node::start(), TempDir::new().unwrap());
    let add = |name: &str, change: &dyn Fn(&Path)| {
        let folder = folders.path().join(name);
        fs::create_dir(&folder).unwrap();
        for base in [0, 100, 200] {
            MAIN.write_dbin(&folder.join(format!("{base:010}.dbin")), base..base + 100);
        }
        change(&folder.join("0000000100.dbin"));
        node.ok(&["source", "add", name, &spec("bundles", &folder)]);
    };
    add("missing", &|file| fs::remove_file(file).unwrap());
    add("empty", &|file| fs::write(file, "").unwrap());
    add("cut", &|file| fs::write(file, &fs::read(file).unwrap()[..50_000]).unwrap());
    for (name, says) in [("missing", " is missing"), ("empty", ": the file is empty"), ("cut", ": at byte 49")] {
        let error = halt(&node, name);
        assert!(error.contains(&format!("{name}/0000000100.dbin{says}")), "{error}");
        assert_eq!(ids(&node, name), main_ids(0..100));
    }

    add("repeats", &|file| MAIN.write_dbin(file, (98..150).chain(140..200)));
    add("skips", &|file| {
        MAIN.write_dbin(file, []);
        let mut block = MAIN.model(200);
        block.header.get_or_insert_default().parent_hash = MAIN.hash(99).to_vec();
        let mut content = fs::read(file).unwrap();
        weir_firehose::dbin::put_record(
            &mut content,
            &weir_firehose::Block::ethereum(block.encode_to_bytes(), None).unwrap(),
        );
        fs::write(file.with_file_name("0000000200.dbin"), content).unwrap();
    });
    for (name, expected) in [("repeats", main_ids(0..300)), ("skips", [main_ids(0..100), main_ids(200..201)].concat())]
    {
        node.wait_for_state("sources", name, "done");
        assert_eq!(ids(&node, name), expected);
    }
}

#[test]
fn i2_a_huge_line_in_pieces_is_read_and_a_cut_one_publishes_nothing() {
    let node = Node::start();
    let pipe = Pipe::new("booting\nFIRE INIT 3.0 sf.acme.type.v1.Block\nFIRE BLOCK 1 b 0 a 0 0 AQI=\nimported 1\n");
    node.ok(&["source", "add", "acme", &pipe.spec]);
    let piece = vec![7; 3 << 20];
    pipe.write("FIRE BLO");
    pipe.write("CK 2 c 1 b 0 0 ");
    let encoded = STANDARD.encode(&piece);
    (0..25).for_each(|_| pipe.write(&encoded));
    pipe.write("\nimported 2\nFIRE BLOCK 3 d 2 c 0 0 AQID");
    node.wait_for_block("acme", 2);
    drop(pipe);
    let error = halt(&node, "acme");
    assert!(error.contains("pipe: line 7 (byte 104857") && error.contains("ends within this line"), "{error}");
    assert_eq!(node.info("acme")["head"], 1);
    let stored = Client::new(&node.grpc).all(range(2, 2)).unwrap().remove(0).block.unwrap().value;
    assert!(stored == piece.repeat(25));
}

#[test]
fn a_line_that_disagrees_with_its_payload_halts() {
    let live = Live::start(3);
    live.pipe.write(MAIN.lines([4]).replace(&MAIN.id(4), &MAIN.id(9)));
    let error = halt(&live.node, "eth");
    assert!(error.contains("line 6 ") && error.contains("but the payload is block 4"), "{error}");
    assert_eq!(ids(&live.node, "eth"), main_ids(0..4));
}

#[test]
fn f7_repeats_are_dropped_late_parents_are_awaited_and_a_hole_is_never_crossed() {
    let live = Live::start(10);
    live.pipe.write(MAIN.lines([10, 13]));
    let stalled = live.node.wait_for_state("sources", "eth", "retrying");
    assert!(stalled["error"].as_str().unwrap().contains("block 13 waits for earlier ones"), "{stalled}");
    assert_eq!(ids(&live.node, "eth"), main_ids(0..11));
    live.pipe.write(MAIN.lines([12, 11, 16, 17]));
    let Live { node, pipe } = live;
    drop(pipe);
    assert!(halt(&node, "eth").contains("lacks block 15"));
    assert_eq!(ids(&node, "eth"), main_ids(0..14));
}

#[test]
fn racing_sources_give_each_block_once_and_losing_one_costs_nothing() {
    let node = Node::start();
    let [one, two] = [(); 2].map(|()| Pipe::new(&(INIT.to_owned() + &MAIN.lines([0]))));
    node.ok(&["source", "add", "eth", &one.spec, &two.spec]);
    one.write(MAIN.lines([1, 2, 3, 5]));
    two.write(MAIN.lines([1, 2, 4]));
    wait_for_tip(&node, "eth", MAIN, 5);
    one.write("FIRE BLOCK corrupt\n");
    wait_for("one feed to halt", || node.log().contains("the others go on").then_some(()));
    two.write(MAIN.lines(5..9));
    wait_for_tip(&node, "eth", MAIN, 8);
    assert_eq!((ids(&node, "eth"), &node.part("sources", "eth")["state"]), (main_ids(0..9), &json!("running")));
}

#[test]
fn a_launched_node_is_logged_restarted_and_read_until_it_has_stopped() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("first", &(MAIN.lines(0..3) + &MAIN.lines([3])[..200]));
    write("second", &MAIN.lines(3..5));
    write("parting", &MAIN.lines([5]));
    write(
        "node.sh",
        &format!(
            "cd \"$(dirname \"$0\")\"; echo $$ > pid; printf '{INIT}'; echo \"on stdout $1\"; echo 'on stderr' >&2\n\
             if [ ! -e crashed ]; then touch crashed; cat first; exit 3; fi\n\
             trap 'cat parting; exit 0' TERM; cat second; while :; do sleep 0.05; done"
        ),
    );
    let mut node = Node::start();
    let command = format!("fire-exec:sh '{}/node.sh' ${{CARGO_PKG_NAME}}", folder.path().display());
    node.ok(&["source", "add", "eth", &command]);
    wait_for_tip(&node, "eth", MAIN, 4);
    let pid = fs::read_to_string(folder.path().join("pid")).unwrap();
    assert!(node.stop().success());
    assert!(!Path::new("/proc").join(pid.trim()).exists());
    let log = node.log();
    for says in ["sh: on stdout …", "sh: on stderr", "`sh` ended (exit status: 3)"] {
        assert!(log.contains(says), "{log}");
    }
    write("second", "");
    write("parting", "");
    node.restart();
    assert_eq!(ids(&node, "eth"), main_ids(0..6));
    assert!(
        node.fails(&["source", "add", "no", "fire-exec:/no/such/node --key=SECRET"])
            .contains("cannot run `/no/such/node`")
    );
    assert!(node.stop().success());
}

#[test]
fn kills_while_merging_lose_nothing() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("log");
    fs::write(&log, INIT.to_owned() + &MAIN.lines(0..2010)).unwrap();
    let mut node = Node::start();
    node.ok(&["source", "add", "eth", &spec("fire-log", &log)]);
    for bundles in [1, 4, 8, 12, 16] {
        wait_for("a bundle", || {
            (files_ending(&node.data_dir().join("archive"), ".zst").len() >= bundles).then_some(())
        });
        node.restart();
    }
    wait_for_archive(&node, 1999);
    let served = Client::new(&node.grpc).all(range(0, 2009)).unwrap();
    assert!(served.into_iter().map(|it| it.block.unwrap()).eq((0..2010).map(|number| MAIN.block(number).payload)));
}

#[test]
fn traced_files_race_with_rpc_only_at_full_detail() {
    let Some(data) = shared("data") else { return };
    let provider = Proxy::start(Recording::read(&data.join("rpc/ethereum-derived"), 17686112..=17686114));
    let folder = TempDir::new().unwrap();
    for file in &files_ending(&data.join("firehose/one-blocks"), ".zst")[..3] {
        fs::copy(file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    let (node, files, rpc) = (Node::start(), spec("bundles", folder.path()), provider.spec());
    let add = ["source", "add", "eth", &files, &rpc, "--from", "17686110"];
    assert!(node.fails(&add).contains("differ in their detail"));
    node.ok(&[&add[..], &["--detail", "full"]].concat());
    assert_eq!(node.wait_for_block("eth", 17686114)["head"], 4);
}

#[test]
fn a_named_pipe_keeps_what_was_read_ahead_of_a_pause() {
    let live = Live::start(3);
    live.node.ok(&["source", "pause", "eth"]);
    live.pipe.write(MAIN.lines(4..=12));
    live.node.ok(&["source", "resume", "eth"]);
    live.feed(MAIN, 13..=15);
    assert_eq!(live.node.info("eth")["head"], 15);
}
