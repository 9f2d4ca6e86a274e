//! `firehose:`, against a real node, and against a scripted endpoint for its faults.

use std::sync::{Arc, Mutex};

use futures::stream::{self, BoxStream, StreamExt};
use tonic::Status;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use weir_firehose::pb::firehose::stream_server::{Stream, StreamServer};
use weir_firehose::pb::firehose::{ForkStep, Request, Response};
use weir_tests::firehose::*;
use weir_tests::{Node, wait_for};

use crate::live::{Live, ids, wait_for_tip};

#[test]
fn a_node_relays_another_through_a_fork_and_its_own_restart() {
    let live = Live::start(120);
    let mut relay = Node::start();
    relay.ok(&["source", "add", "eth", &format!("firehose:http://{}?compression=zstd", live.node.grpc), "--from", "0"]);
    wait_for_tip(&relay, "eth", MAIN, 120);
    let fork = MAIN.fork('b', 119);
    live.feed(fork, 119..=121);
    wait_for_tip(&relay, "eth", fork, 121);
    relay.kill();
    let last = MAIN.fork('c', 118);
    live.feed(last, 118..=140);
    relay.restart();
    wait_for_tip(&relay, "eth", last, 140);
    assert_eq!(relay.info("eth")["digest"], live.node.info("eth")["digest"]);
    wait_for("finality", || (relay.info("eth")["final"] == live.node.info("eth")["final"]).then_some(()));
}

/// An old endpoint, with no metadata and cursors of its own. Each call gives two blocks and then fails.
#[derive(Clone, Default)]
struct Flaky {
    cursors: Arc<Mutex<Vec<String>>>,
}

#[tonic::async_trait]
impl Stream for Flaky {
    type BlocksStream = BoxStream<'static, Result<Response, Status>>;

    async fn blocks(&self, request: tonic::Request<Request>) -> Result<tonic::Response<Self::BlocksStream>, Status> {
        let header = |name: &str| request.metadata().get(name).map_or("", |value| value.to_str().unwrap());
        if header("authorization") != "Bearer se+cret" {
            return Err(Status::unauthenticated(format!("bad token {}", header("authorization"))));
        }
        assert_eq!(header("grpc-encoding"), "gzip");
        let cursor = request.into_inner().cursor;
        let first = cursor.parse::<u64>().map_or(0, |last| last + 1);
        self.cursors.lock().unwrap().push(cursor);
        let response = |number: u64| {
            let (block, step) = (Some(MAIN.block(number).payload), ForkStep::StepNew.into());
            Ok(Response { block, step, cursor: number.to_string(), metadata: None })
        };
        let ending = match first {
            0 => stream::iter([Err(Status::unavailable("restarting"))]).boxed(),
            2 => stream::iter([Err(Status::cancelled("gone"))]).boxed(),
            4 => stream::empty().boxed(),
            _ => stream::pending().boxed(),
        };
        Ok(tonic::Response::new(stream::iter((first..8).take(2).map(response)).chain(ending).boxed()))
    }
}

#[test]
fn i3_an_upstream_that_fails_or_falls_silent_is_resumed_from_its_cursor() {
    let flaky = Flaky::default();
    let gzip = CompressionEncoding::Gzip;
    let server = serve(Routes::new(StreamServer::new(flaky.clone()).accept_compressed(gzip).send_compressed(gzip)));
    let node = Node::start();
    let spec = |token| format!("firehose:http://{}?compression=gzip&idle_seconds=2&token={token}", server.address);

    let refusal = node.fails(&["source", "add", "eth", &spec("wr0ng"), "--from", "0"]);
    assert!(refusal.contains("Unauthenticated") && !refusal.contains("wr0ng"), "{refusal}");

    node.ok(&["source", "add", "eth", &spec("se+cret"), "--from", "0"]);
    wait_for_tip(&node, "eth", MAIN, 7);
    wait_for("the stall to show", || {
        let source = node.part("sources", "eth");
        (source["state"] == "retrying" && source["error"].as_str()?.contains("silent for 2s")).then_some(())
    });
    wait_for("another call", || flaky.cursors.lock().unwrap().contains(&"7".into()).then_some(()));
    let mut cursors = flaky.cursors.lock().unwrap().clone();
    cursors.dedup();
    assert_eq!(cursors, ["", "1", "3", "5", "7"]);
    assert_eq!(ids(&node, "eth"), Vec::from_iter((0..8).map(|number| MAIN.id(number))));
    assert!(!(node.log() + &node.json(&["status"]).to_string()).contains("cret"));
}
