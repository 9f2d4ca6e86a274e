use weir_tests::{Node, assert_has, plugin};

use crate::support::*;

#[test]
fn a_reader_that_keeps_leaving_resumes_by_last_event_id_through_reorgs() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=20ms,reorgs=3", "--to", "100"]);
    node.ok(&["plugin", "load", &plugin("erc20_transfers")]);
    let (mut kept, mut last_id, mut is_over) = (Vec::new(), String::new(), false);
    while !is_over {
        let request = get(&node.http, "/v1/streams/erc20_transfers?from=0&to_block=100");
        for (id, event) in events(request.header("last-event-id", &last_id).send().unwrap()).take(7) {
            fold(&mut kept, &event);
            last_id = id.unwrap_or(last_id);
            is_over |= event["type"] == "end";
        }
    }
    assert!(node.info("chain")["epoch"].as_u64() > Some(0));
    assert!(kept.len() >= 100);
    assert_eq!(kept, copy_of(&node, "erc20_transfers"));
}

#[test]
fn starts_are_exact_and_bad_ones_are_refused_with_the_reason() {
    let node = Node::start();
    node.ok(&["source", "add", "notes", "push"]);
    (0..5).for_each(|n| assert_eq!(status(push(&node.http, "notes", &format!("{{\"n\":\n{n}}}"))), 200));
    let read =
        |query: &str| events(get(&node.http, &format!("/v1/streams/notes?follow=false&{query}")).send().unwrap());
    let sequences = |query| -> Vec<u64> {
        read(query).filter(|(_, it)| it["type"] == "data").map(|(_, it)| it["sequence"].as_u64().unwrap()).collect()
    };
    assert_eq!((sequences("last=2"), sequences("from=4"), sequences("last=9").len()), (vec![3, 4], vec![4], 5));
    assert!(read("from=9").all(|(id, _)| id.is_none()), "an id would resume before the start");

    for (path, code, reason) in [
        ("notes?cursor=nonsense", 400, "garbled"),
        ("notes?form=1", 400, "unknown field `form`"),
        ("notes?from=1&last=1", 400, "only one of"),
        ("nothing", 404, "no stream `nothing`"),
    ] {
        let (status, body) = answer(get(&node.http, &format!("/v1/streams/{path}")));
        assert_eq!(status, code, "{path}");
        assert_has(&body, &[reason]);
    }
}
