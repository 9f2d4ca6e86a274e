use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use weir_sinks::{Context, SinkOptions};
use weir_stream::{Phase, Table};
use weir_tests::sinks::{Receiver, Reply, Request, block_on};
use weir_tests::{assert_has, wait_for};

use crate::feed::{Feed, Live};
use crate::simulation::tables;

const KEY: &str = "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

fn signature(id: &str, time: &str, body: &[u8]) -> String {
    let signer = Hmac::<sha2::Sha256>::new_from_slice(&STANDARD.decode(KEY).unwrap()).unwrap();
    format!(
        "v1,{}",
        STANDARD.encode(signer.chain_update(format!("{id}.{time}.")).chain_update(body).finalize().into_bytes())
    )
}

fn sink(feed: &Feed, kind: &str, receiver: &Receiver, timeout_seconds: Option<u32>) -> Context {
    let (signing_secret, headers) =
        (Some(format!("whsec_{KEY}")), vec!["Authorization: Bearer ${CARGO_PKG_NAME}".into()]);
    let options = SinkOptions { signing_secret, headers, timeout_seconds, ..Default::default() };
    feed.sink_with(&format!("{kind}:{}", receiver.url()), options)
}

/// What each envelope holds, apart from finality.
fn summaries(requests: &[Request]) -> Vec<String> {
    let summary = |event: &Value| match event["type"].as_str().unwrap() {
        "data" => Some(format!("{}:{}", event["sequence"], event["records"][0]["row"]["value"])),
        "invalidate" => Some(format!("undo {}", event["sequence"])),
        _ => None,
    };
    let events =
        |request: &Request| request.json()["events"].as_array().unwrap().iter().filter_map(summary).collect::<Vec<_>>();
    requests.iter().map(|request| events(request).join(" ")).collect()
}

#[test]
fn a_webhook_gets_exactly_the_payload_with_headers_and_a_signature() {
    // The example that the Standard Webhooks libraries test with.
    let example = signature("msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", br#"{"test": 2432232314}"#);
    assert_eq!(example, "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    let receiver = Receiver::start();
    let mut feed = Feed::new([tables(), vec![Table::json("chat é")]].concat());
    feed.block(&[r#"chat é+{"text": "hi", "n": 1e400}"#, "kv=1|2", "kv-1"]);
    feed.finalize(1);
    let cx = sink(&feed, "webhook", &receiver, None);
    block_on(weir_sinks::check(&cx)).unwrap();
    feed.drain(&cx);
    let requests = receiver.requests();
    let seen = |request: &Request| {
        let [table, op, block] = ["weir-table", "weir-op", "weir-block"].map(|name| request.header(name));
        format!("{table} {op} {block} {}", str::from_utf8(&request.body).unwrap())
    };
    let expected = [
        r#"chat+%C3%A9 insert 1 {"text": "hi", "n": 1e400}"#,
        r#"kv upsert 1 {"key":1,"value":2}"#,
        r#"kv delete 1 {"key":1}"#,
    ];
    assert_eq!(requests.iter().map(seen).collect::<Vec<_>>(), expected);
    for request in &requests {
        let expected = signature(request.header("webhook-id"), request.header("webhook-timestamp"), &request.body);
        assert_eq!(request.header("webhook-signature"), expected);
        assert_eq!(
            ["authorization", "content-type"].map(|name| request.header(name)),
            ["Bearer weir-tests", "application/json"]
        );
    }

    let mut blocks = Feed::of("example.Block", Vec::new());
    blocks.raw_block(vec![0, 1, 2]);
    blocks.finalize(1);
    blocks.drain(&sink(&blocks, "webhook", &receiver, None));
    assert_eq!(receiver.requests()[3].body, [0, 1, 2][..]);
}

#[test]
fn w1_a_reply_that_times_out_is_sent_again_freshly_signed_and_in_order() {
    let (receiver, mut feed) = (Receiver::start(), Feed::new(tables()));
    feed.block(&["log+0|1", "log+0|2", "log+0|3"]);
    feed.finalize(1);
    receiver.script(&[Reply::Status(200), Reply::Hang]);
    feed.drain(&sink(&feed, "webhook", &receiver, Some(2)));
    assert_eq!(
        receiver.distinct("feed").iter().map(|request| request.json()["value"].clone()).collect::<Value>(),
        json!([1, 2, 3])
    );
    let mut tries = receiver.requests();
    tries.retain(|request| request.json()["value"] == 2);
    assert_ne!(tries[0].header("webhook-timestamp"), tries[1].header("webhook-timestamp"));
    let fresh = signature(tries[0].header("webhook-id"), tries[1].header("webhook-timestamp"), &tries[0].body);
    assert_eq!(tries[1].header("webhook-signature"), fresh);
}

#[test]
fn w1_after_a_kill_the_same_request_comes_first_even_if_the_chain_has_forked() {
    let (receiver, mut feed) = (Receiver::start(), Feed::new(tables()));
    let cx = sink(&feed, "function", &receiver, None);
    feed.block(&["log+0|1"]);
    feed.block(&["log+0|2"]);
    receiver.script(&[Reply::Hang]);
    let live = Live::start(&cx);
    wait_for("a request", || receiver.requests().pop());
    live.kill();
    feed.fork(1);
    feed.block(&["log+0|3"]);
    feed.finalize(2);
    feed.drain(&cx);
    assert_eq!(summaries(&receiver.requests()), ["0:1 1:2", "0:1 1:2", "undo 1 1:3"]);
    assert_eq!(receiver.distinct("feed").len(), 2);
}

#[test]
fn w2_only_2xx_advances() {
    let (mut receiver, mut feed) = (Receiver::start(), Feed::new(tables()));
    let cx = sink(&feed, "function", &receiver, None);
    feed.block(&["log+0|1"]);
    for (reply, cause) in [
        (Reply::Status(400), "400"),
        (Reply::Status(410), "410"),
        (Reply::With(302, "location", "/moved"), "redirects"),
    ] {
        receiver.script(&[reply]);
        let error = feed.halts(&cx);
        assert_has(&error, &[cause, "\nhelp: "]);
        assert!(!error.contains("SECRET") && cx.activity.report().block.is_none(), "{error}");
    }
    assert_eq!(receiver.requests().len(), 3);

    receiver.script(&[Reply::Status(500), Reply::With(429, "retry-after", "2")]);
    feed.drain(&cx);
    let requests = receiver.requests();
    assert_eq!((requests.len(), receiver.distinct("feed").len()), (6, 1));
    assert!(requests[5].at - requests[4].at >= Duration::from_secs(2));

    receiver.stop();
    feed.block(&["log+0|2"]);
    let live = Live::start(&cx);
    let report = wait_for("a retry", || Some(live.report()).filter(|report| report.state == Phase::Retrying));
    assert!(!report.error.unwrap().contains("SECRET"));
    receiver.restart();
    live.wait_for_block(2);
    live.stop();
    assert_eq!(summaries(&receiver.distinct("feed")), ["0:1", "1:2"]);
}

#[test]
fn w2_a_backlog_from_a_long_outage_is_delivered_once_in_order_and_without_its_orphans() {
    let (mut receiver, mut feed) = (Receiver::start(), Feed::new(tables()));
    let live = Live::start(&sink(&feed, "function", &receiver, None));
    feed.block(&["log+0|1"]);
    live.wait_for_block(1);
    receiver.stop();
    feed.block(&["log+0|2"]);
    wait_for("a retry", || (live.report().state == Phase::Retrying).then_some(()));
    // An hour of Ethereum, with forks that are final long before the receiver is back.
    for block in 3..=300 {
        if block % 50 == 0 {
            feed.block(&["log+0|0"]);
            feed.fork(block - 1);
        }
        feed.block(&[format!("log+0|{block}")]);
    }
    feed.finalize(290);
    receiver.script(&[Reply::Status(503), Reply::With(503, "retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")]);
    receiver.restart();
    live.wait_for_block(300);
    assert_eq!(live.report().error, None);
    live.stop();
    let delivered = summaries(&receiver.distinct("feed")).join(" ");
    assert_eq!(delivered, Vec::from_iter((1..=300).map(|block| format!("{}:{block}", block - 1))).join(" "));
}

#[test]
fn w3_a_function_hears_of_a_reorg_and_a_webhook_never_sees_the_orphan() {
    let (function, webhook, eager) = (Receiver::start(), Receiver::start(), Receiver::start());
    let mut feed = Feed::new(tables());
    let cx = sink(&feed, "function", &function, None);
    let early =
        feed.sink_with(&format!("webhook:{}", eager.url()), SinkOptions { before_final: true, ..Default::default() });
    let live = Live::start(&sink(&feed, "webhook", &webhook, None));
    for (kept, record) in [(0, "log+0|10"), (1, "log+0|11"), (1, "log+0|12")] {
        feed.fork(kept);
        feed.block(&[record]);
        feed.finalize(1);
        feed.drain(&cx);
        feed.drain(&early);
        live.wait_for_block(1);
    }
    // Progress alone invokes nothing.
    feed.block::<&str>(&[]);
    feed.finalize(3);
    feed.drain(&cx);
    live.wait_for_block(3);
    live.stop();
    assert_eq!(summaries(&function.distinct("feed")), ["0:10", "1:11", "undo 1 1:12"]);
    let values = |receiver: &Receiver| {
        receiver.distinct("feed").iter().map(|request| request.json()["value"].clone()).collect::<Value>()
    };
    assert_eq!((values(&webhook), values(&eager)), (json!([10, 12]), json!([10, 11, 12])));

    feed.fork(1);
    assert_has(&feed.halts(&cx), &["weir sink reset out"]);
    block_on(weir_sinks::reset(&cx)).unwrap();
    feed.drain(&cx);
    assert_eq!(summaries(&function.distinct("feed"))[3..], ["undo 0", "0:10"]);
}
