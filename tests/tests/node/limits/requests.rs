use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use prost::Message as _;
use serde_json::json;
use tonic::Code;
use tonic::codec::CompressionEncoding;
use weir_client::SubscribeRequest;
use weir_firehose::pb::Any;
use weir_firehose::pb::firehose::Request;
use weir_firehose::pb::transform::{CallToFilter, CombinedFilter};
use weir_stream::pb::ListRequest;
use weir_stream::pb::streams_client::StreamsClient;
use weir_tests::RUNTIME;
use weir_tests::firehose::Client;

use super::{MIB, capped, capped_with_chain, refused};
use crate::push::post;

#[test]
fn a_request_past_a_limit_is_refused_however_small_it_is_on_the_wire() {
    let node = capped_with_chain(300, 1);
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
        refused(&[cause], || {
            let refusal = subscribe(SubscribeRequest { stream, filter, ..SubscribeRequest::default() });
            assert_eq!(refusal.code(), code, "{refusal}");
            refusal.message().into()
        });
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
        refused(&[cause], || Client::new(&node.grpc).all(request).unwrap_err().message().into());
    }

    node.ok(&["source", "add", "events", "push"]);
    let nested = |depth| format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
    assert_eq!(post(&node, "events", &[], nested(64)).0, 200);
    for (body, cause) in [(nested(65), "more than 64 deep"), ("{}".repeat(1_000_001), "1000000 events")] {
        refused(&[cause, "nothing was stored"], || post(&node, "events", &[], body).1.to_string());
    }
    node.assert_stayed_under_cap();
}

#[test]
fn large_pushes_at_once_take_turns() {
    let node = capped(300);
    node.ok(&["source", "add", "events", "push"]);
    // It is refused at its first byte, but only once all of it has been read.
    let body = vec![0xff; 16 * MIB].leak();
    let send = || {
        let request = reqwest::blocking::Client::builder().timeout(weir_tests::PATIENCE).build().unwrap();
        request.post(format!("http://{}/v1/streams/events", node.http)).body(&body[..]).send().unwrap().status()
    };
    std::thread::scope(|scope| (0..40).for_each(|_| _ = scope.spawn(|| assert_eq!(send(), 400))));
    node.assert_stayed_under_cap();
}

#[test]
fn one_connection_takes_only_so_many_requests_at_once_and_headers_only_so_large() {
    let node = capped_with_chain(300, 1);
    RUNTIME.block_on(async {
        let connect = async || StreamsClient::connect(format!("http://{}", node.grpc)).await.unwrap();
        for (kib, is_taken) in [(63, true), (64, false)] {
            let mut request = tonic::Request::new(ListRequest::default());
            request.metadata_mut().insert("padding", "x".repeat(kib << 10).parse().unwrap());
            assert_eq!(connect().await.list(request).await.is_ok(), is_taken, "{kib} KiB");
        }

        let (mut client, mut open) = (connect().await, Vec::new());
        let waiting = Some(weir_client::Start::Sequence(2));
        let request = SubscribeRequest { stream: "chain".into(), start: waiting, ..SubscribeRequest::default() };
        for _ in 0..1000 {
            open.push(client.subscribe(request.clone()).await.unwrap());
        }
        let mut one_more = std::pin::pin!(client.subscribe(request));
        assert!(tokio::time::timeout(Duration::from_millis(500), &mut one_more).await.is_err());
        open.pop();
        tokio::time::timeout(weir_tests::PATIENCE, one_more).await.unwrap().unwrap();
    });
    node.assert_stayed_under_cap();
}

#[test]
#[ignore = "it waits for two minutes: `make limits`"]
fn a_pushed_body_that_stalls_is_given_up() {
    let node = capped(300);
    node.ok(&["source", "add", "events", "push"]);
    let mut socket = TcpStream::connect(&node.http).unwrap();
    write!(socket, "POST /v1/streams/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3\r\n\r\n{{}}").unwrap();
    socket.set_read_timeout(Some(2 * weir_tests::PATIENCE)).unwrap();
    refused(&["408", "did not arrive within 120s"], || {
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        answer
    });
    assert!(node.data("events").is_empty());
}
