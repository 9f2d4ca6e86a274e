use std::io::{self, Read};
use std::path::Path;

use prost::Message as _;
use weir_abi::wire::{Field, put_field};
use weir_firehose::pb::Any;
use weir_firehose::pb::firehose::BlockMetadata;
use weir_firehose::{Block, dbin};
use weir_stream::pb;
use weir_tests::firehose::MAIN;
use weir_tests::rpc::{Chain, Proxy, Reply};
use weir_tests::{Node, plugin};

use super::{MIB, capped, file, hollow, refused};

/// The start of a compressed dbin file.
fn packed_header() -> Vec<u8> {
    zstd::bulk::compress(&dbin::header("a.Block"), 1).unwrap()
}

/// A compressed record of a block that has 4 MiB of zeros.
fn packed_block(num: u64) -> Vec<u8> {
    let (id, parent_id, mut record) = (format!("b{num}"), format!("b{}", num - 1), Vec::new());
    let place = BlockMetadata { num, id, parent_num: num - 1, parent_id, ..Default::default() };
    dbin::put_record(&mut record, &Block { place, payload: Any::new("a.Block", vec![0; 4 * MIB]) });
    zstd::bulk::compress(&record, 1).unwrap()
}

/// Adds a source, and gives its error once it is in this state.
fn error_in(state: &str, node: &Node, spec: &str, options: &[&str]) -> String {
    node.ok(&[&["source", "add", "chain", spec], options].concat());
    let error = node.wait_for_state("sources", "chain", state)["error"].to_string();
    node.ok(&["source", "remove", "chain"]);
    error
}

#[test]
fn a_block_or_file_past_a_limit_is_refused() {
    let node = capped(500);
    let refusal = |path: String| node.fails(&["source", "add", "chain", &format!("bundles:{path}")]);
    let mut header = dbin::header("sf.ethereum.type.v2.Block");
    refused(&["limit of 2147483648 bytes"], || refusal(hollow(&node, "a.dbin", 2048 * MIB + 1)));
    let claim = [&header[..], &(256 * MIB as u32 + 4097).to_be_bytes()].concat();
    refused(&["over the limit of 268435456"], || refusal(file(&node, "a.dbin", &claim)));

    let (mut block, mut transaction) = (MAIN.block(0), Vec::new());
    put_field(&mut transaction, 31, Field::Bytes(&b"\x22\0".repeat(1_000_000)));
    let mut payload = block.payload.value.to_vec();
    put_field(&mut payload, 10, Field::Bytes(&transaction));
    block.payload.value = payload.into();
    dbin::put_record(&mut header, &block);
    refused(&["limit of 1000000 transactions and logs"], || refusal(file(&node, "a.dbin", &header)));

    let toml = hollow(&node, "weir.toml", 16 * MIB + 1);
    refused(&["16 MiB"], || node.fails(&["apply", &toml]));
    let project = Path::new(&toml).with_file_name("project").display().to_string();
    let abi = hollow(&node, "abi.json", 64 * MIB + 1);
    refused(&["64 MiB"], || node.fails(&["plugin", "new", &project, "--abi", &abi]));
    refused(&["1 to 64"], || node.fails(&["source", "add", &"x".repeat(65), "push"]));
    node.ok(&["source", "add", "events", "push"]);
    let sink = |args: &[&str]| node.fails(&[&["sink", "add", "out", "--input", "events"], args].concat());
    refused(&["cannot be called"], || sink(&["mongodb://127.0.0.1:1/app", "--table", &"x".repeat(181)]));
    refused(&["up to 200 letters"], || sink(&[&format!("nats://127.0.0.1:1/{}", "x".repeat(201))]));
    node.assert_stayed_under_cap();
}

#[test]
fn a_small_bundle_that_holds_far_more_than_the_cap_is_read_within_it() {
    let node = capped(250);
    let content = [packed_header(), packed_block(100).repeat(100), packed_block(101)].concat();
    node.ok(&["source", "add", "chain", &format!("bundles:{}", file(&node, "0000000100.dbin.zst", &content))]);
    node.wait_for_state("sources", "chain", "done");
    assert_eq!(node.info("chain")["head"], 1);
    node.assert_stayed_under_cap();
}

#[test]
#[ignore = "it unpacks 8 GiB: `make limits`"]
fn a_bundle_that_unpacks_past_the_limit_is_refused() {
    let node = capped(250);
    let bundle = file(&node, "0000000100.dbin.zst", &[packed_header(), packed_block(100).repeat(2049)].concat());
    refused(&["limit of 8589934592 bytes"], || node.fails(&["source", "add", "chain", &format!("bundles:{bundle}")]));
    node.assert_stayed_under_cap();
}

#[test]
fn f7_too_many_or_too_large_blocks_that_wait_for_a_parent_halt_the_source() {
    let (node, hole) = (capped(800), ["block 2 never arrived, and too many later blocks"]);
    let line = |num: u64| format!("FIRE BLOCK {num} b{num} {0} b{0} 0 0 AA==\n", num - 1);
    let text = "FIRE INIT 3.0 a.Block\n".to_owned() + &String::from_iter([1].into_iter().chain(3..10_004).map(line));
    refused(&hole, || error_in("halted", &node, &format!("fire-log:{}", file(&node, "log", text.as_bytes())), &[]));
    let blocks = [1].into_iter().chain(3..131).map(packed_block);
    let content = [packed_header()].into_iter().chain(blocks).collect::<Vec<_>>().concat();
    refused(&hole, || error_in("halted", &node, &format!("bundles:{}", file(&node, "a.dbin.zst", &content)), &[]));
    node.assert_stayed_under_cap();
}

#[test]
#[ignore = "it parses 512 MiB of text: `make limits`"]
fn a_block_whose_text_never_ends_halts_the_source() {
    let node = capped(1600);
    let change = format!("FIRE BALANCE_CHANGE 0 {} . 01 reward_mine_block", "00".repeat(20));
    for (script, cause) in [
        (format!("echo FIRE BEGIN_BLOCK 1; yes {change}"), "over the limit of 536870912 bytes"),
        ("printf 'FIRE INIT 3.0 a.Block\\nFIRE BLOCK '; cat /dev/zero".into(), "the line is over the limit"),
    ] {
        let spec = format!("fire-exec:sh {}", file(&node, "node.sh", script.as_bytes()));
        refused(&[cause], || error_in("halted", &node, &spec, &[]));
    }
    node.assert_stayed_under_cap();
}

#[test]
fn f6_more_missing_heights_in_a_row_than_the_limit_are_not_passed_over() {
    let node = capped(300);
    let lacking = |count: u64| Proxy::start(Chain { skipped: (10..10 + count).collect(), ..Chain::new(300) });
    let (at_limit, past_it) = (lacking(200), lacking(201));
    node.ok(&["source", "add", "whole", &at_limit.spec()]);
    node.wait_for_block("whole", 300);
    refused(&["does not have block 10"], || error_in("retrying", &node, &past_it.spec(), &[]));
    node.assert_stayed_under_cap();
}

#[test]
fn a_compressed_rpc_reply_is_dropped_once_it_passes_the_limit() {
    let (node, proxy) = (capped(700), Proxy::start(Chain::new(1)));
    let body = zstd::encode_all(io::repeat(b' ').take(1024 * MIB as u64), -5).unwrap();
    let headers = vec![("content-encoding", "zstd".to_owned())];
    proxy.on_request(move |_, _| Some(Reply { body: body.clone(), headers: headers.clone(), ..Reply::new(200, "") }));
    refused(&["over 256 MiB"], || node.fails(&["source", "add", "chain", &proxy.spec()]));
    node.assert_stayed_under_cap();
}

#[test]
#[ignore = "it takes 1 GiB of memory: `make limits`"]
fn a_fixture_past_the_limit_is_refused() {
    let node = Node::start();
    let data = pb::Data { payload: vec![0; 4 * MIB].into(), ..pb::Data::default() };
    let event = pb::Event { kind: Some(pb::event::Kind::Data(data)), ..pb::Event::default() };
    let events = zstd::bulk::compress(&event.encode_length_delimited_to_vec(), 1).unwrap().repeat(257);
    let fixture = file(&node, "in.fixture", &[b"weir fixture 1\n", &events[..]].concat());
    let folder = Path::new(&fixture).parent().unwrap().to_str().unwrap();
    refused(&["at most 1024 MiB"], || node.fails(&["plugin", "test", &plugin("test_subject"), "--fixtures", folder]));
}
