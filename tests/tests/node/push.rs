//! Pushing events over HTTP.

use std::io::Write;

use reqwest::blocking::Client;
use serde_json::{Value, json};
use weir_tests::{Node, assert_has, wait_for};

use crate::{load, rows};

pub fn post(node: &Node, stream: &str, headers: &[(&str, &str)], body: impl Into<String>) -> (u16, Value) {
    let request = Client::new().post(format!("http://{}/v1/streams/{stream}", node.http)).body(body.into());
    let response = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send().unwrap();
    (response.status().as_u16(), response.json().unwrap())
}

fn node_with_events() -> Node {
    let node = Node::start();
    node.ok(&["source", "add", "events", "push"]);
    node
}

#[test]
fn an_object_an_array_and_json_lines_are_each_one_final_message_and_one_step() {
    let node = node_with_events();
    load(&node, "subject", &["input=json"]);
    for (sequence, (body, events)) in
        [(r#"{"n":0}"#, 1), (r#"[{"n":1},{"n":2}]"#, 2), ("{\"n\":3}\n{\"n\":4}\n", 2)].into_iter().enumerate()
    {
        assert_eq!(
            post(&node, "events", &[], body),
            (200, json!({"sequence": sequence, "events": events, "repeated": false}))
        );
    }
    assert_eq!(
        Vec::from_iter(rows(&node, "events").into_iter().map(|(_, row)| row)),
        [0, 1, 2, 3, 4].map(|n| json!({"n": n}))
    );
    wait_for("three final steps", || (node.info("subject")["final"]["sequence"] == 2).then_some(()));
}

#[test]
fn i4_a_resend_after_a_lost_reply_and_a_kill_adds_nothing() {
    let mut node = node_with_events();
    let mut lost = std::net::TcpStream::connect(&node.http).unwrap();
    write!(lost, "POST /v1/streams/events HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: k1\r\nContent-Length: 7\r\n\r\n{{\"n\":1}}").unwrap();
    wait_for("the event", || node.info("events")["head"].as_u64());
    node.restart();
    let key = [("Idempotency-Key", "k1")];
    assert_eq!(
        post(&node, "events", &key, r#"{ "n": 1 }"#),
        (200, json!({"sequence": 0, "events": 1, "repeated": true}))
    );
    assert_eq!(post(&node, "events", &key, r#"{"n":2}"#).0, 422);

    let replies: Vec<_> = std::thread::scope(|scope| {
        let racing: Vec<_> =
            (0..8).map(|_| scope.spawn(|| post(&node, "events", &[("Idempotency-Key", "k2")], "{}").1)).collect();
        racing.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(replies.iter().all(|reply| reply["sequence"] == 1));
    assert_eq!(replies.iter().filter(|reply| reply["repeated"] == false).count(), 1);
    node.restart();
    assert_eq!(node.info("events")["head"], 1, "what was acknowledged is durable");
}

#[test]
fn i4_a_bad_request_stores_nothing() {
    let node = node_with_events();
    let long_key = "k".repeat(256);
    for (stream, header, body, status, cause) in [
        ("events", None, r#"[{"n":1}, 2]"#, 400, "event 2"),
        ("events", None, "{\"n\":1}\n{\"n\":", 400, "line 2"),
        ("events", Some(("Idempotency-Key", &long_key[..])), "{}", 400, "255"),
        ("events", Some(("Content-Encoding", "gzip")), "{}", 415, "plain JSON"),
        ("events", Some(("Origin", "https://elsewhere.example")), "{}", 403, "other sites"),
        ("nowhere", None, "{}", 404, "source add"),
    ] {
        let (got, reply) = post(&node, stream, header.as_slice(), body);
        assert_eq!(got, status, "{reply}");
        assert_has(reply["error"].as_str().unwrap(), &[cause]);
    }
    let mut oversize = std::net::TcpStream::connect(&node.http).unwrap();
    write!(
        oversize,
        "POST /v1/streams/events HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 16777217\r\n\r\n"
    )
    .unwrap();
    assert_has(&std::io::read_to_string(oversize).unwrap(), &["413", "16 MiB"]);
    node.ok(&["source", "pause", "events"]);
    assert_eq!(post(&node, "events", &[], "{}").0, 503);
    assert_eq!(node.info("events")["head"], Value::Null);
}
