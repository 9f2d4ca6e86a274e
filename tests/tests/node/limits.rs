//! Input just past each limit in `docs/limits.md` is refused, and the node's memory stays under a cap.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use prost::Message as _;
use serde_json::json;
use tonic::Code;
use tonic::codec::CompressionEncoding;
use weir_abi::wire::{Field, put_field};
use weir_client::SubscribeRequest;
use weir_firehose::pb::Any;
use weir_firehose::pb::firehose::{BlockMetadata, Request};
use weir_firehose::pb::transform::{CallToFilter, CombinedFilter};
use weir_firehose::{Block, dbin};
use weir_stream::pb::streams_client::StreamsClient;
use weir_tests::firehose::{Client, MAIN};
use weir_tests::rpc::{Chain, Proxy, Reply, Upstream};
use weir_tests::{Node, RUNTIME, assert_has};

use crate::push::post;
use crate::sandbox::error_of;
use crate::{load, node_with_chain, refuse_load};

const MIB: usize = 1 << 20;

#[track_caller]
pub fn assert_stayed_under(node: &Node, most_mib: u64) {
    let peak = node.memory_mib("VmHWM");
    assert!(peak < most_mib, "the node took {peak} MiB");
    assert!(!node.log().contains("panicked at host"), "{}", node.log());
}

/// A file beside the node's data folder.
fn file(node: &Node, name: &str, content: &[u8]) -> String {
    let path = node.data_dir().with_file_name(name);
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// A file of zeros that takes no room.
fn hollow(node: &Node, name: &str, bytes: usize) -> String {
    let path = file(node, name, b"");
    File::create(&path).unwrap().set_len(bytes as u64).unwrap();
    path
}

#[test]
fn a_step_may_reach_each_limit_and_halts_just_past_it() {
    let node = node_with_chain(1);
    for (mode, columns, most, cause) in [
        ("key", "a", 1024, "key has 1025 bytes"),
        ("value", "a", 16 * MIB, "the limit is 16777216"),
        ("nested", "a:json", 90, "limit of 90 levels"),
        ("list", "a:list", 1_000_000, "has 1000001 values"),
    ] {
        // Block 0 is at the limit, and block 1 past it.
        load(&node, mode, &[&format!("mode={mode}"), &format!("columns={columns}"), &format!("size={most}")]);
        assert_has(&error_of(&node, mode), &["failed on block 1", cause]);
    }
    load(&node, "rows", &["mode=rows", "columns=a:optional", "size=1000001"]);
    assert_has(&error_of(&node, "rows"), &["limit of 1000000"]);
    load(&node, "names", &["mode=rows", "width=1024", "name_bytes=255", "size=997"]);
    assert_has(&error_of(&node, "names"), &["column names alone pass the limit of 256 MiB"]);
    assert_stayed_under(&node, 400);
}

#[test]
fn eth_calls_past_their_limits_halt_the_plugin() {
    let (node, proxy) = (Node::start(), Proxy::start(Chain::new(1)));
    proxy.on_call(|call, chain| match call.method.as_str() {
        "eth_call" => Ok(format!("0x{}", "00".repeat(MIB)).into()),
        _ => chain.answer(call),
    });
    node.ok(&["source", "add", "chain", &proxy.spec()]);
    for (size, cause) in [(100_001, "more than 100000 eth-calls"), (65, "gave more than 64 MiB")] {
        let name = format!("calls{size}");
        load(&node, &name, &["mode=calls", &format!("size={size}"), "--allow=eth-call"]);
        assert_has(&error_of(&node, &name), &["failed on block 0", cause]);
    }
    assert_stayed_under(&node, 400);
}

/// Some 100 KB that the compiler spends hundreds of megabytes on: each of many locals is live across each of many branches.
fn tangle() -> String {
    let branches: String =
        (1..8000).map(|at| format!("(if (local.get 0) (then (local.set {} (local.get 0))))", at % 6000 + 1)).collect();
    let sum: String = (1..=6000).map(|local| format!("local.get {local} i32.add ")).collect();
    format!("(func (param i32) (result i32) (local {}) {branches} local.get 0 {sum})", "i32 ".repeat(6000))
}

#[test]
fn a_huge_module_or_manifest_is_refused_at_load() {
    // Reaching the usual limit would take the compiler long.
    let node = Node::start_in(vec![("WEIR_COMPILE_MIB", "300".into())], &[]);
    let refusal = |path: &str| node.fails(&["plugin", "load", path]);
    assert_has(&refusal(&hollow(&node, "huge.wasm", 128 * MIB + 1)), &["limit of 128 MiB"]);
    let exports = ["describe", "process", "invalidate"].map(|name| format!(r#"(export "{name}" (func $f))"#)).concat();
    let twice = |core: &str| {
        let instances = "(core instance $i (instantiate $m)) (core instance (instantiate $m))";
        let lifted = r#"(func $f (canon lift (core func $i "f")))"#;
        wat::parse_str(format!(
            r#"(component (core module $m {core} (func (export "f"))) {instances} {lifted} {exports})"#
        ))
    };
    for (module, cause) in [
        (twice(&tangle()).unwrap(), "compiling it takes more than the limit of 300 MiB"),
        // Each has one page more than half of the limit.
        (twice("(memory 2049)").unwrap(), "memory limit of 256 MiB"),
        (twice("(table 100001 funcref)").unwrap(), "100000"),
    ] {
        assert_has(&refusal(&file(&node, "huge.wasm", &module)), &[cause]);
    }
    for (params, cause) in [
        (&["inputs=65"][..], "1 to 64 inputs"),
        (&["tables=1025"], "1025 tables"),
        (&["width=1025"], "1025 columns in a table"),
        (&["tables=137", "width=73"], "10001 columns in all"),
        (&["width=1", "name_bytes=256"], "256 bytes in a name"),
    ] {
        assert_has(&refuse_load(&node, "subject", params), &["manifest is not valid", cause]);
    }
    assert_stayed_under(&node, 400);
}

#[test]
fn a_request_past_a_limit_is_refused_however_small_it_is_on_the_wire() {
    let node = node_with_chain(1);
    let subscribe = |request: SubscribeRequest| {
        RUNTIME.block_on(async {
            let client = StreamsClient::connect(format!("http://{}", node.grpc)).await.unwrap();
            client.send_compressed(CompressionEncoding::Zstd).subscribe(request).await.unwrap_err()
        })
    };
    let entries = Vec::from_iter((0..10_001).map(|number| json!({"selectors": [format!("{number:08x}")]})));
    for (stream, filter, code, cause) in [
        ("chain".into(), " ".repeat(16 * MIB), Code::ResourceExhausted, "16777216"),
        (
            "chain".into(),
            format!(r#"{{"logs":[{}{{}}]}}"#, "{},".repeat(1_000_000)),
            Code::InvalidArgument,
            "1000000 values",
        ),
        ("chain".into(), json!({"transactions": entries}).to_string(), Code::InvalidArgument, "10001 entries"),
        // A refusal that quoted these in full would not fit in a trailer.
        ("chain".into(), format!(r#"{{"{}":1}}"#, "x".repeat(MIB)), Code::InvalidArgument, "unknown field"),
        ("x".repeat(MIB), String::new(), Code::InvalidArgument, "so long a name"),
    ] {
        let refusal = subscribe(SubscribeRequest { stream, filter, ..SubscribeRequest::default() });
        assert_eq!(refusal.code(), code, "{refusal}");
        assert_has(refusal.message(), &[cause]);
    }

    let filter = |value: Vec<u8>| Request {
        transforms: vec![Any::new("sf.ethereum.transform.v1.CombinedFilter", value)],
        ..Request::default()
    };
    let entry =
        |number: u32| CallToFilter { signatures: vec![number.to_be_bytes().to_vec().into()], addresses: vec![] };
    let entries = CombinedFilter { call_filters: (0..10_001).map(entry).collect(), ..CombinedFilter::default() };
    for (request, cause) in [
        (Request { cursor: " ".repeat(8 * MIB), ..Request::default() }, "8388608"),
        (filter(b"\x0a\0".repeat(1_000_001)), "1000000 values"),
        (filter(entries.encode_to_vec()), "10001 entries"),
    ] {
        assert_has(Client::new(&node.grpc).all(request).unwrap_err().message(), &[cause]);
    }

    node.ok(&["source", "add", "events", "push"]);
    let nested = |depth| format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
    assert_eq!(post(&node, "events", &[], nested(64)).0, 200);
    for (body, cause) in [(nested(65), "more than 64 deep"), ("{}".repeat(1_000_001), "1000000 events")] {
        assert_has(&post(&node, "events", &[], body).1.to_string(), &[cause, "nothing was stored"]);
    }
    assert_stayed_under(&node, 300);
}

#[test]
fn large_pushes_at_once_take_turns() {
    let node = Node::start();
    node.ok(&["source", "add", "events", "push"]);
    // It is refused at its first byte, but only once all of it has been read.
    let body = vec![0xff; 16 * MIB].leak();
    let send = || {
        let request = reqwest::blocking::Client::builder().timeout(weir_tests::PATIENCE).build().unwrap();
        request.post(format!("http://{}/v1/streams/events", node.http)).body(&body[..]).send().unwrap().status()
    };
    std::thread::scope(|scope| (0..40).for_each(|_| _ = scope.spawn(|| assert_eq!(send(), 400))));
    assert_stayed_under(&node, 300);
}

#[test]
fn a_block_or_file_past_a_limit_is_refused() {
    let node = Node::start();
    let refusal = |path: String| node.fails(&["source", "add", "chain", &format!("bundles:{path}")]);
    let mut header = dbin::header("sf.ethereum.type.v2.Block");
    assert_has(&refusal(hollow(&node, "a.dbin", 2048 * MIB + 1)), &["limit of 2147483648 bytes"]);
    let claim = [&header[..], &(256 * MIB as u32 + 4097).to_be_bytes()].concat();
    assert_has(&refusal(file(&node, "a.dbin", &claim)), &["over the limit of 268435456"]);

    let (mut block, mut transaction) = (MAIN.block(0), Vec::new());
    put_field(&mut transaction, 31, Field::Bytes(&b"\x22\0".repeat(1_000_000)));
    let mut payload = block.payload.value.to_vec();
    put_field(&mut payload, 10, Field::Bytes(&transaction));
    block.payload.value = payload.into();
    dbin::put_record(&mut header, &block);
    assert_has(&refusal(file(&node, "a.dbin", &header)), &["limit of 1000000 transactions and logs"]);

    let toml = hollow(&node, "weir.toml", 16 * MIB + 1);
    assert_has(&node.fails(&["apply", &toml]), &["16 MiB"]);
    let project = Path::new(&toml).with_file_name("project").display().to_string();
    let abi = hollow(&node, "abi.json", 64 * MIB + 1);
    assert_has(&node.fails(&["plugin", "new", &project, "--abi", &abi]), &["64 MiB"]);
    assert_has(&node.fails(&["source", "add", &"x".repeat(65), "push"]), &["1 to 64"]);
    assert_stayed_under(&node, 500);
}

#[test]
fn a_small_bundle_that_holds_far_more_than_the_cap_is_read_within_it() {
    let record = |num: u64| {
        let place =
            BlockMetadata { num, id: format!("b{num}"), parent_id: format!("b{}", num - 1), ..Default::default() };
        let mut record = Vec::new();
        dbin::put_record(&mut record, &Block { place, payload: Any::new("a.Block", vec![0; 4 * MIB]) });
        zstd::bulk::compress(&record, 1).unwrap()
    };
    let header = zstd::bulk::compress(&dbin::header("a.Block"), 1).unwrap();
    let node = Node::start();
    let bundle = file(&node, "0000000100.dbin.zst", &[header, record(100).repeat(100), record(101)].concat());
    node.ok(&["source", "add", "chain", &format!("bundles:{bundle}")]);
    node.wait_for_state("sources", "chain", "done");
    assert_eq!(node.info("chain")["head"], 1);
    assert_stayed_under(&node, 250);
}

#[test]
fn a_compressed_rpc_reply_is_dropped_once_it_passes_the_limit() {
    let (node, proxy) = (Node::start(), Proxy::start(Chain::new(1)));
    let body = zstd::encode_all(io::repeat(b' ').take(1024 * MIB as u64), -5).unwrap();
    let headers = vec![("content-encoding", "zstd".to_owned())];
    proxy.on_request(move |_, _| Some(Reply { body: body.clone(), headers: headers.clone(), ..Reply::new(200, "") }));
    assert_has(&node.fails(&["source", "add", "chain", &proxy.spec()]), &["over 256 MiB"]);
    assert_stayed_under(&node, 700);
}
