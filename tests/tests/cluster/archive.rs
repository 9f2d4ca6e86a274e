//! One archive, and the nodes that write it, read it and start from it.

use std::fs;

use tempfile::TempDir;
use weir_tests::cluster::{self, Gate, Worker};
use weir_tests::firehose::files_ending;
use weir_tests::rpc::{Chain, Proxy, number};
use weir_tests::sinks::{Nats, S3};
use weir_tests::{Follower, Node, json_lines, plugin, wait_for};

use crate::{add_copy, add_rpc, chain, hashes, hashes_of, wait_for_archive, wait_for_error};

/// The lowest block that was fetched whole.
fn lowest_fetched(rpc: &Proxy<Chain>) -> Option<u64> {
    let calls = rpc.calls("eth_getBlockByNumber");
    calls.iter().filter(|call| call.params[1] == true).map(|call| number(&call.params[0])).min()
}

/// The blocks with a second transaction, by a filter.
fn rare_blocks(node: &Node, stream: &str) -> Vec<u64> {
    let filter = format!(r#"{{"logs":[{{"addresses":["0x{:040x}"]}}]}}"#, 0xa1);
    let events = json_lines(&node.ok(&["stream", "tail", stream, "--filter", &filter, "--no-follow", "--json"]));
    let data = events.iter().filter(|event| event["type"] == "data");
    data.map(|event| event["block"]["number"].as_u64().unwrap()).collect()
}

#[test]
fn an_empty_node_serves_all_history_at_once_and_uploads_nothing() {
    let Some(s3) = S3::start() else { return };
    // Only block 1234 has a log from the second address.
    let transactions = |number| if number == 1234 { 2 } else { u64::from(number % 7 == 0) };
    let rpc = Proxy::start(Chain { transactions, skipped: vec![777], ..chain(3250) });
    let writer = cluster::node(&cluster::direct(&s3, "history"), &rpc.url);
    add_rpc(&writer, &["--from", "20"]);
    wait_for_archive(&writer, "eth", 3099);
    let bucket = s3.bucket();
    wait_for("an index", || {
        let listed = weir_tests::sinks::block_on(futures::TryStreamExt::try_collect::<Vec<_>>(bucket.list(None)));
        listed.unwrap().iter().any(|meta| meta.location.extension() == Some("idx")).then_some(())
    });

    let gate = Gate::open(&s3, "history");
    let mut reader = cluster::node(&gate.archive, "");
    add_copy(&reader, "copy", &[&writer]);
    assert_eq!(reader.wait_for_block("copy", 3250)["digest"], writer.info("eth")["digest"]);
    assert!(reader.log().contains("took its history through block 3099 from the archive"));
    assert!(gate.count("GET", "/links/") <= 10 && gate.count("", "/merged-blocks/") == 0, "{:?}", gate.take());

    // The writer's index leads a filter to its one block.
    wait_for("the indexes to be listed", || (gate.count("LIST", "index") > 0).then_some(()));
    assert_eq!(rare_blocks(&reader, "copy"), [1234]);
    assert!(gate.count("GET", "/side/") < 12, "{:?}", gate.take());

    rpc.with(|chain| chain.head = 3500);
    wait_for_archive(&reader, "copy", 3399);
    assert_eq!(gate.count("PUT", ""), 0);
    drop(writer);
    reader.restart();
    let expected = rpc.with(|chain| hashes_of(chain, 20));
    assert_eq!(hashes(&reader, "copy"), expected);
    let fetched = gate.count("GET", "/merged-blocks/");
    assert_eq!(hashes(&reader, "copy"), expected);
    assert!(gate.count("GET", "/merged-blocks/") < fetched + 5, "a second reader is served from the cache");
    reader.ok(&["verify"]);
}

#[test]
fn a_writer_takes_what_others_wrote_while_it_was_away_and_one_on_another_branch_takes_nothing() {
    let folder = TempDir::new().unwrap();
    let (archive, [first_rpc, late_rpc]) =
        (folder.path().to_str().unwrap(), [(); 2].map(|()| Proxy::start(chain(150))));
    let mut late = cluster::node(archive, &late_rpc.url);
    add_rpc(&late, &[]);
    late.ok(&["plugin", "load", &plugin("erc20_balances")]);
    let client = Follower::start(&late.grpc, "eth");
    client.wait_for_digest(&late.wait_for_block("eth", 150)["digest"]);
    late.kill();

    // Its last blocks are orphaned meanwhile.
    first_rpc.with(|chain| chain.fork(140, 1500));
    let (chain, first) = (first_rpc.with(|chain| chain.clone()), cluster::node(archive, &first_rpc.url));
    add_rpc(&first, &[]);
    first.ok(&["plugin", "load", &plugin("erc20_balances")]);
    wait_for_archive(&first, "eth", 1399);
    let before = late_rpc.calls("").len();
    late_rpc.with(|own| *own = chain.clone());
    late.restart();
    for stream in ["eth", "erc20_balances"] {
        assert_eq!(late.wait_for_block(stream, 1500)["digest"], first.wait_for_block(stream, 1500)["digest"]);
    }
    client.wait_for_digest(&first.info("eth")["digest"]);
    assert!(late_rpc.calls("").len() - before < 300, "it fetches only the last 101 blocks and their receipts");

    let contents =
        || files_ending(folder.path(), "00.dbin.zst").iter().map(|path| fs::read(path).unwrap()).collect::<Vec<_>>();
    let (written, mut other) = (contents(), chain);
    other.fork(1250, 1500);
    let astray_rpc = Proxy::start(other.clone());
    let astray = cluster::node(archive, &astray_rpc.url);
    add_rpc(&astray, &[]);
    wait_for_error(&astray, ("sources", "eth"), "/archive/error", "1200.dbin.zst is damaged, or holds other blocks");
    astray.wait_for_block("eth", 1500);
    assert_eq!((hashes(&astray, "eth"), lowest_fetched(&astray_rpc)), (hashes_of(&other, 0), Some(0)));
    assert!(contents() == written);
}

#[test]
fn a_rewind_into_adopted_history_reaches_every_node_and_a_second_writer_takes_over() {
    let folder = TempDir::new().unwrap();
    // Block 1234 has a rare log on the first branch, and block 1235 on the second.
    let old = Chain { transactions: |number| if number == 1234 { 2 } else { 0 }, ..chain(1600) };
    let (archive, rpc) = (folder.path().to_str().unwrap(), Proxy::start(old));
    let [first, second, reader] = [&rpc.url, &rpc.url, ""].map(|url| cluster::node(archive, url));
    add_rpc(&first, &[]);
    wait_for("an index", || files_ending(folder.path(), ".idx").pop());
    add_rpc(&second, &[]);
    add_copy(&reader, "eth", &[&second]);
    reader.wait_for_block("eth", 1600);
    assert_eq!(rare_blocks(&reader, "eth"), [1234]);

    [&first, &second].iter().for_each(|writer| _ = writer.ok(&["source", "pause", "eth"]));
    rpc.with(|chain| {
        chain.fork(1150, 1600);
        chain.transactions = |number| if number == 1235 { 2 } else { 0 };
    });
    let rewind = |writer: &Node| {
        writer.ok(&["source", "rewind", "eth", "--to", "1149"]);
        writer.ok(&["source", "resume", "eth"]);
    };
    rewind(&second);
    wait_for_error(&second, ("sources", "eth"), "/archive/error", "1100.dbin.zst is damaged, or holds other blocks");
    rewind(&first);
    for node in [&first, &second, &reader] {
        wait_for("the new branch", || (hashes(node, "eth") == rpc.with(|chain| hashes_of(chain, 0))).then_some(()));
        wait_for_archive(node, "eth", 1499);
        assert_eq!(rare_blocks(node, "eth"), [1235]);
    }

    // Both branches' indexes are there now.
    let late = cluster::node(archive, "");
    add_copy(&late, "eth", &[&second]);
    drop(first);
    rpc.with(|chain| chain.head = 1700);
    for node in [&second, &reader, &late] {
        wait_for_archive(node, "eth", 1599);
        assert_eq!(rare_blocks(node, "eth"), [1235]);
        node.ok(&["verify"]);
    }
}

#[test]
fn s3_answering_503_or_restarting_loses_nothing() {
    let (Some(mut s3), Some(nats)) = (S3::start(), Nats::start()) else { return };
    let (gate, rpc) = (Gate::open(&s3, "history"), Proxy::start(chain(2200)));
    gate.refuse_every(4);
    let writer = cluster::node(&gate.archive, &rpc.url);
    let _worker = Worker::start(&nats.url(), &rpc.url);
    add_rpc(&writer, &["--queue", &nats.url()]);
    wait_for("some bundles", || (gate.count("PUT", "/side/") > 3).then_some(()));
    s3.restart();
    writer.wait_for_block("eth", 2200);

    let reader = cluster::node(&gate.archive, "");
    add_copy(&reader, "eth", &[&writer]);
    reader.wait_for_block("eth", 2200);
    // Now the merger and a client of history are at work when it goes away.
    gate.refuse_every(1);
    rpc.with(|chain| chain.head = 2400);
    let (client, before) = (Follower::start(&reader.grpc, "eth"), gate.count("", ""));
    writer.wait_for_block("eth", 2400);
    wait_for("some refusals", || (gate.count("", "") > before + 8).then_some(()));
    gate.refuse_every(4);
    s3.restart();
    for node in [&writer, &reader] {
        wait_for_archive(node, "eth", 2299);
    }
    client.wait_for_digest(&writer.info("eth")["digest"]);
    assert_eq!(client.seen().messages.len(), 2401);

    gate.refuse_every(0);
    let fresh = cluster::node(&cluster::direct(&s3, "history"), &rpc.url);
    add_rpc(&fresh, &[]);
    fresh.wait_for_block("eth", 2400);
    assert!(fresh.log().contains("through block 2299 from the archive"));
    assert_eq!(hashes(&fresh, "eth"), rpc.with(|chain| hashes_of(chain, 0)));
    fresh.ok(&["verify"]);
}
