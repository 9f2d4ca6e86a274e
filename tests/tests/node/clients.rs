//! The gRPC service, as slow, strict and confused clients meet it.

use std::time::Duration;

use serde_json::{Value, json};
use tonic::Code;
use weir_client::{Start, SubscribeRequest};
use weir_stream::pb::streams_client::StreamsClient;
use weir_stream::pb::{SubscribeResponse, event};
use weir_tests::{Follower, Node, RUNTIME, assert_has, client, json_lines, wait_for};

use crate::{final_digest, load, node_with_chain};

fn request(stream: &str) -> SubscribeRequest {
    SubscribeRequest { stream: stream.into(), ..SubscribeRequest::default() }
}

/// A subscription with gRPC's default limits, on a connection of its own.
fn stock_client(node: &Node, request: SubscribeRequest) -> tonic::Streaming<SubscribeResponse> {
    RUNTIME.block_on(async {
        let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{}", node.grpc)).unwrap();
        let channel = endpoint.initial_stream_window_size(64 << 10).connect().await.unwrap();
        StreamsClient::new(channel).subscribe(request).await.unwrap().into_inner()
    })
}

fn sequences(response: SubscribeResponse) -> impl Iterator<Item = u64> {
    response.events.into_iter().filter_map(|event| match event.kind {
        Some(event::Kind::Data(data)) => Some(data.sequence),
        _ => None,
    })
}

#[test]
fn c4_one_of_a_hundred_clients_stalls_and_delays_nobody() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=10ms,reorgs=0,transfers=30", "--to", "100"]);
    let mut stalled = stock_client(&node, SubscribeRequest { stop_block: Some(100), ..request("chain") });
    let others: Vec<_> = (0..99).map(|_| Follower::start(&node.grpc, "chain")).collect();
    let digest = final_digest(&node, "chain", 100);
    others.iter().for_each(|client| client.wait_for_digest(&digest));
    assert!(
        others[0].seen().messages.iter().map(|message| message.payload.len()).sum::<usize>() > 512 << 10,
        "more than its window holds"
    );

    let responses = std::iter::from_fn(|| RUNTIME.block_on(stalled.message()).unwrap());
    assert_eq!(Vec::from_iter(responses.flat_map(sequences)), Vec::from_iter(0..=100));
}

#[test]
fn c4_stalled_clients_hold_little_memory_however_far_behind_they_are() {
    let node = node_with_chain(500);
    load(&node, "subject", &["mode=medium"]);
    final_digest(&node, "subject", 500);
    let before = node.memory_mib("RssAnon");
    let _stalled: Vec<_> = (0..20).map(|_| stock_client(&node, request("subject"))).collect();
    std::thread::sleep(Duration::from_secs(1));
    // Each is 50 MiB behind.
    assert!(node.memory_mib("RssAnon") < before + 100, "{before} MiB grew to {}", node.memory_mib("RssAnon"));
}

#[test]
fn c5_a_block_of_9_mib_reaches_our_clients_and_sources_and_a_stock_client_gets_its_size() {
    let node = node_with_chain(3);
    load(&node, "subject", &["mode=large", "at=2"]);
    let digest = final_digest(&node, "subject", 3);
    Follower::start(&node.grpc, "subject").wait_for_digest(&digest);
    let copy = Node::start();
    copy.ok(&["source", "add", "subject", &format!("node:{}/subject", node.grpc)]);
    assert_eq!(final_digest(&copy, "subject", 3), digest);

    let mut stock = stock_client(&node, request("subject"));
    let mut received = Vec::new();
    let refusal = loop {
        match RUNTIME.block_on(stock.message()) {
            Ok(response) => received.extend(sequences(response.unwrap())),
            Err(status) => break status,
        }
    };
    assert_eq!(received, [0, 1], "smaller messages are not batched with it");
    assert_has(refusal.message(), &["found 943"]);
    assert!(
        matches!(weir_client::Error::from(refusal), weir_client::Error::Refused(_)),
        "it is not a reason to reconnect"
    );
}

fn last_cursor(node: &Node, stream: &str) -> String {
    json_lines(&node.ok(&["stream", "tail", stream, "--no-follow"])).pop().unwrap()["cursor"].as_str().unwrap().into()
}

#[test]
fn c2_a_bad_cursor_is_refused_with_a_reason_for_programs_and_a_way_out_for_people() {
    let (node, rebuilt) = (node_with_chain(20), node_with_chain(20));
    load(&node, "subject", &["tag=a"]);
    load(&rebuilt, "subject", &["tag=b"]);
    assert_ne!(final_digest(&node, "subject", 20), final_digest(&rebuilt, "subject", 20));
    let ahead = weir_stream::Cursor { position: 99, ..last_cursor(&node, "subject").parse().unwrap() };
    for (cursor, code, reason) in [
        ("garbage".into(), Code::InvalidArgument, "cursor-garbled"),
        (last_cursor(&node, "chain"), Code::InvalidArgument, "cursor-foreign"),
        (last_cursor(&rebuilt, "subject"), Code::FailedPrecondition, "cursor-diverged"),
        (ahead.to_string(), Code::FailedPrecondition, "cursor-ahead"),
    ] {
        assert_has(&node.fails(&["stream", "tail", "subject", "--cursor", &cursor]), &["cursor", "\nhelp: "]);
        let mut reader =
            client(&node.grpc).subscribe(SubscribeRequest { start: Some(Start::Cursor(cursor)), ..request("subject") });
        let Err(weir_client::Error::Refused(status)) = RUNTIME.block_on(reader.next()) else {
            panic!("{reason} was not refused")
        };
        assert_eq!((status.code(), status.metadata().get("weir-reason").unwrap().to_str().unwrap()), (code, reason));
    }
    let resumed = node.ok(&["stream", "tail", "chain", "--no-follow", "--cursor", &last_cursor(&rebuilt, "chain")]);
    assert!(!resumed.contains(r#""type":"data""#), "a replica's cursor goes on where it was");
}

#[test]
fn a_reader_that_asks_for_more_than_a_stream_covers_is_refused() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=0", "--from", "10", "--to", "20"]);
    assert_has(&node.fails(&["stream", "tail", "chain", "--from-block", "5"]), &["starts at block 10", "\nhelp: "]);
    let no_filter = node.command(&["stream", "tail", "chain", "--no-follow", "--filter", ""]).output().unwrap();
    assert_eq!(no_filter.status.code(), Some(2), "a filter that a script failed to read is not taken for none");
    assert_has(&crate::refuse_load(&node, "subject", &["--from=5"]), &["starts at block 10", "\nhelp: "]);
    load(&node, "subject", &["--from=15"]);
    node.wait_for_block("subject", 20);
    assert_eq!(crate::rows(&node, "subject")[0].0, 15);
}

#[test]
fn rows_come_as_json_on_request() {
    let node = node_with_chain(0);
    load(&node, "subject", &["tag=a"]);
    let mut reader = client(&node.grpc).subscribe(SubscribeRequest { json: true, ..request("subject") });
    let json = wait_for("a row", || {
        RUNTIME.block_on(reader.next()).unwrap()?.events.into_iter().find(|event| !event.json.is_empty())
    })
    .json;
    let expected = json!([{"table": "rows", "op": "insert", "row": {"tag": "a", "count": "1", "note": ""}}]);
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
}
