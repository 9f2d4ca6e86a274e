//! `sf.firehose.v2` on the real binary.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use buffa::Message as _;
use prost::Message as _;
use serde_json::Value;
use tonic::Code;
use weir_chain::evm::model;
use weir_firehose::cursor::{BlockId, Cursor, Step};
use weir_firehose::pb::Any;
use weir_firehose::pb::firehose::single_block_request::{self as by, Reference};
use weir_firehose::pb::firehose::{ForkStep, Request, Response, info_response::BlockIdEncoding};
use weir_firehose::pb::transform::{CallToFilter, CombinedFilter, LogFilter, MultiCallToFilter};
use weir_tests::firehose::*;
use weir_tests::{Process, checkout, json_lines, succeed, tool};

use crate::live::{Live, steps};

fn take(responses: &mut Responses, count: usize) -> Vec<Response> {
    responses.take(count).map(Result::unwrap).collect()
}

fn resume(response: &Response, stop: u64) -> Request {
    Request { cursor: response.cursor.clone(), ..range(0, stop) }
}

fn block(response: &Response) -> model::Block {
    model::Block::decode_from_slice(&response.block.as_ref().unwrap().value).unwrap()
}

fn transform(name: &str, value: impl prost::Message) -> Vec<Any> {
    vec![Any::new(&format!("sf.ethereum.transform.v1.{name}"), value.encode_to_vec())]
}

/// Applies steps as a client does, and checks that each fits.
fn apply(chain: &mut Vec<String>, response: &Response) {
    let place = response.metadata.as_ref().unwrap();
    if response.step() == ForkStep::StepUndo {
        assert_eq!(chain.pop().as_ref(), Some(&place.id));
    } else {
        assert!(chain.last().is_none_or(|tip| *tip == place.parent_id), "{}", steps([response]));
        chain.push(place.id.clone());
    }
}

#[test]
fn a_client_that_others_wrote_crosses_the_seam_a_fork_and_an_orphaned_cursor() {
    let Some(python) = tool("firehose-python") else { return };
    let live = Live::start(212);
    live.wait_for_archive(199);
    let client = |args: &[&str]| {
        let mut command = Command::new(&python);
        command.arg(checkout().join("tests/firehose-peers/client.py")).arg(&live.node.grpc).args(args);
        command
    };
    let short = |line: &Value| (line["step"].as_str().unwrap().to_owned(), line["hash"].as_str().unwrap().to_owned());
    let fork = MAIN.fork('b', 211);
    let undone = [212, 211].map(|number| ("STEP_UNDO".to_owned(), MAIN.id(number)));
    let new =
        |branch: Branch, numbers: std::ops::Range<u64>| numbers.map(move |it| ("STEP_NEW".to_owned(), branch.id(it)));

    let mut process = Process::spawn(client(&["--start", "95", "--stop", "213"]).stdout(Stdio::piped()));
    let lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
    let mut lines = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let history: Vec<Value> = lines.by_ref().take(118).collect();
    assert!(history.iter().map(short).eq(new(MAIN, 95..213)));
    live.feed(fork, 211..=213);
    assert!(lines.map(|line| short(&line)).eq(undone.clone().into_iter().chain(new(fork, 211..214))));
    assert!(process.0.wait().unwrap().success());

    live.feed(fork, 214..=320);
    live.wait_for_archive(299);
    let orphaned = history[117]["cursor"].as_str().unwrap();
    let resumed = json_lines(&succeed(&mut client(&[&format!("--cursor={orphaned}"), "--stop", "320"])));
    assert!(resumed.iter().map(short).eq(undone.into_iter().chain(new(fork, 211..321))));
    let fetched = json_lines(&succeed(&mut client(&[&format!("--cursor={orphaned}"), "--fetch"])));
    assert_eq!(fetched[0]["hash"], MAIN.id(212));
}

#[test]
fn c1_resuming_from_any_response_converges_even_after_a_restart() {
    let mut live = Live::start(12);
    let mut responses = live.client().blocks(range(8, 0)).unwrap();
    let mut seen = take(&mut responses, 5);
    live.feed(MAIN.fork('b', 11), 11..=13);
    seen.extend(take(&mut responses, 5));
    // The first branch wins after all.
    live.feed(MAIN, 13..=14);
    seen.extend(take(&mut responses, 7));
    assert_eq!(steps(&seen), "+8a +9a +10a +11a +12a -12a -11a +11b +12b +13b -13b -12b -11b +11a +12a +13a +14a");
    assert!(block(&seen[10]) == MAIN.fork('b', 11).model(13), "an undo has the whole block");
    let cursor: Cursor = seen[5].cursor.parse().unwrap();
    assert_eq!((cursor.step, cursor.block.number, cursor.head.number, cursor.lib.number), (Step::Undo, 12, 13, 8));

    let last = MAIN.fork('c', 13);
    live.feed(last, 13..=130);
    live.wait_for_archive(99);
    live.node.restart();
    let (client, mut chain) = (live.client(), Vec::new());
    for response in &seen {
        apply(&mut chain, response);
        let mut resumed = chain.clone();
        client.all(resume(response, 120)).unwrap().iter().for_each(|next| apply(&mut resumed, next));
        assert_eq!(resumed, Vec::from_iter((8..=120).map(|number| last.id(number))), "{}", steps([response]));
    }
}

#[test]
fn c3_readers_that_reach_the_head_during_forks_and_merges_miss_nothing() {
    let live = Live::start(250);
    let read = |request: Request| {
        let mut chain = Vec::new();
        live.client().blocks(request).unwrap().for_each(|response| apply(&mut chain, &response.unwrap()));
        chain
    };
    std::thread::scope(|scope| {
        let mut readers = vec![scope.spawn(|| read(Request { final_blocks_only: true, ..range(0, 495) }))];
        for head in (260..=500).step_by(10) {
            readers.push(scope.spawn(|| read(range(0, 500))));
            let losing = MAIN.fork('b', head - 3).lines(head - 3..head);
            live.pipe.write(MAIN.lines(head - 9..head - 3) + &losing + &MAIN.lines(head - 3..=head));
        }
        // No block comes after the last fork.
        for (index, reader) in readers.into_iter().enumerate() {
            let last = if index == 0 { 495 } else { 500 };
            assert_eq!(reader.join().unwrap(), Vec::from_iter((0..=last).map(|number| MAIN.id(number))));
        }
    });
}

#[test]
fn starts_stops_and_finality_follow_firehoses_rules() {
    let live = Live::start(110);
    live.wait_for_archive(99);
    let client = live.client();
    let of = |request| client.all(request).map(|responses| steps(&responses)).map_err(|status| status.code());
    assert_eq!(of(range(99, 100)).unwrap(), "+99a +100a");
    assert_eq!(of(range(-1, 110)).unwrap(), "+109a +110a");
    assert_eq!(of(range(-500, 1)).unwrap(), "+0a +1a");
    assert_eq!(steps(&take(&mut client.blocks(range(0, 0)).unwrap(), 2)), "+0a +1a");
    assert_eq!(of(range(5, 4)), Err(Code::InvalidArgument));
    assert_eq!(of(Request { cursor: "garbled".into(), ..range(0, 0) }), Err(Code::InvalidArgument));
    let nowhere = BlockId { number: 50, id: "ff".repeat(32) };
    let lost = Cursor { step: Step::New, block: nowhere.clone(), head: nowhere.clone(), lib: nowhere };
    assert_eq!(of(Request { cursor: lost.to_string(), ..range(0, 0) }), Err(Code::InvalidArgument));

    let [settled, open] = [50, 108].map(|number| client.all(range(number, number as u64)).unwrap().remove(0));
    let own = BlockId { number: 50, id: MAIN.id(50) };
    let expected = Cursor { step: Step::NewFinal, block: own.clone(), head: own.clone(), lib: own };
    assert_eq!(settled.cursor, expected.to_string());
    let place = open.metadata.clone().unwrap();
    assert_eq!((place.lib_num, place.parent_num, place.time), (105, 107, MAIN.block(108).place.time));
    assert_eq!(of(resume(&open, 108)).unwrap(), "");
    assert_eq!(of(Request { final_blocks_only: true, ..resume(&open, 0) }), Err(Code::InvalidArgument));
    assert_eq!(of(Request { final_blocks_only: true, ..resume(&settled, 52) }).unwrap(), "!51a !52a");

    let future = client.blocks(range(112, 113)).unwrap();
    let finals = client.blocks(Request { final_blocks_only: true, ..range(108, 110) }).unwrap();
    let mut late = client.blocks(range(110, 111)).unwrap();
    assert_eq!(steps(&take(&mut late, 1)), "+110a");
    live.feed(MAIN.fork('b', 109), 109..=116);
    let rest = [future, finals, late].map(|mut responses| steps(&take(&mut responses, usize::MAX)));
    assert_eq!(rest, ["+112b +113b", "!108a !109b !110b", "-110a +110b +111b"]);
}

#[test]
fn a_start_before_the_oldest_block_is_refused_unless_it_asks_for_the_oldest() {
    let node = weir_tests::Node::start();
    node.ok(&["source", "add", "eth", "demo:interval=0", "--from", "10", "--to", "12"]);
    node.wait_for_state("sources", "eth", "done");
    let first = |start| Client::new(&node.grpc).all(range(start, 12)).map(|all| all[0].metadata.clone().unwrap().num);
    assert_eq!([0, -100, 10, 11].map(|start| first(start).unwrap()), [10, 10, 10, 11]);
    let refusal = first(9).unwrap_err();
    assert!(refusal.code() == Code::OutOfRange && refusal.message().contains("before 10"), "{refusal}");
}

#[test]
fn transforms_prune_transactions_and_skip_only_history() {
    let live = Live::start(310);
    live.wait_for_archive(299);
    let client = live.client();
    let with = |transforms, start, stop| client.all(Request { transforms, ..range(start, stop) });
    let rare = vec![LogFilter { addresses: vec![RARE.to_vec().into()], ..Default::default() }];
    let filter = CombinedFilter { log_filters: rare, ..Default::default() };

    let found = with(transform("CombinedFilter", filter.clone()), 3, 250).unwrap();
    assert_eq!(steps(&found), "+3a +7a +107a +207a +250a");
    let mut expected = MAIN.model(107);
    expected.transaction_traces.remove(0);
    assert!(block(&found[2]) == expected && block(&found[4]).transaction_traces.is_empty());
    let found = with(transform("CombinedFilter", filter.clone()), 205, 302).unwrap();
    assert_eq!(steps(&found), "+205a +207a +300a +301a +302a");
    let all =
        with(transform("CombinedFilter", CombinedFilter { send_all_block_headers: true, ..filter }), 0, 310).unwrap();
    assert_eq!((all.len(), all.iter().map(|it| block(it).transaction_traces.len()).sum()), (311, 4));

    let call = CallToFilter { addresses: vec![COMMON.to_vec().into()], signatures: vec![SELECTOR.to_vec().into()] };
    let found = with(transform("MultiCallToFilter", MultiCallToFilter { call_filters: vec![call] }), 6, 7).unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|it| block(it).transaction_traces.len())), [2, 1]);

    // As graph-node follows the head.
    let mut heads = client.blocks(Request { transforms: transform("HeaderOnly", ()), ..range(-1, 0) }).unwrap();
    take(&mut heads, 2);
    live.feed(MAIN.fork('b', 310), 310..=311);
    let undo = take(&mut heads, 1);
    assert_eq!(steps(&undo), "-310a");
    assert!(block(&undo[0]) == model::Block { transaction_traces: Vec::new(), ..MAIN.model(310) });

    let empty = CombinedFilter { log_filters: vec![LogFilter::default()], ..Default::default() };
    for bad in [transform("CombinedFilter", ()), transform("CombinedFilter", empty), transform("LogFilter", ())] {
        assert_eq!(with(bad, 0, 1).unwrap_err().code(), Code::InvalidArgument);
    }
}

#[test]
fn fetch_and_info_answer_as_graph_node_asks() {
    let live = Live::start(110);
    let fork = MAIN.fork('b', 110);
    live.feed(fork, 110..=111);
    live.wait_for_archive(99);
    let mut client = live.client();
    let id = |reference| client.fetch(reference).map(|it| it.metadata.unwrap().id).map_err(|status| status.code());
    let by_hash = |num, hash| Reference::BlockHashAndNumber(by::BlockHashAndNumber { num, hash });
    assert_eq!(id(Reference::BlockNumber(by::BlockNumber { num: 0 })), Ok(MAIN.id(0)));
    assert_eq!(id(Reference::BlockNumber(by::BlockNumber { num: 110 })), Ok(fork.id(110)));
    assert_eq!(id(Reference::BlockNumber(by::BlockNumber { num: u64::MAX })), Err(Code::NotFound));
    assert_eq!(id(by_hash(42, format!("0x{}", MAIN.id(42).to_uppercase()))), Ok(MAIN.id(42)));
    assert_eq!(id(by_hash(110, MAIN.id(110))), Ok(MAIN.id(110)));
    assert_eq!(id(by_hash(109, MAIN.id(110))), Err(Code::NotFound));
    assert_eq!(id(by_hash(109, "z".repeat(70_000))), Err(Code::NotFound));

    let info = client.info().unwrap();
    assert_eq!((&*info.chain_name, info.block_id_encoding()), ("eth", BlockIdEncoding::Hex));
    assert_eq!((info.first_streamable_block_id, info.block_features), (MAIN.id(0), vec!["extended".to_owned()]));

    let other = Pipe::new("FIRE INIT 3.0 sf.acme.type.v1.Block\nFIRE BLOCK 7 Xz 5 Wx 2 0 AQI=\n");
    live.node.ok(&["source", "add", "acme", &other.spec]);
    live.node.wait_for_block("acme", 7);
    assert!(client.info().unwrap_err().message().contains("several streams of blocks: acme, eth"));
    client.stream = Some("acme");
    let found = client.all(range(0, 7)).unwrap().remove(0);
    assert_eq!(
        (found.block.unwrap(), found.metadata.unwrap().parent_id),
        (Any::new("sf.acme.type.v1.Block", vec![1, 2]), "Wx".into())
    );
    let transformed = client.all(Request { transforms: transform("HeaderOnly", ()), ..range(0, 7) });
    assert_eq!(transformed.unwrap_err().code(), Code::Unimplemented);
}

#[test]
fn a_filtered_weir_subscription_flags_what_matched() {
    let live = Live::start(210);
    live.wait_for_archive(199);
    let rare = const_hex::encode(RARE);
    let filter = format!(r#"{{"logs":[{{"addresses":["{rare}"]}}],"calls":[{{"addresses":["{rare}"]}}]}}"#);
    let request = weir_client::SubscribeRequest { stream: "eth".into(), filter, no_follow: true, ..Default::default() };
    let found = weir_tests::sinks::block_on(async {
        let client = weir_client::Client::new([format!("http://{}", live.node.grpc)]).unwrap();
        let (mut reader, mut found) = (client.subscribe(request), Vec::new());
        while let Some(batch) = reader.next().await.unwrap() {
            for event in batch.events {
                if let weir_client::EventKind::Data { message, .. } = event.kind {
                    let [only] = &weir_chain::evm::pb::Matches::decode(message.view).unwrap().transactions[..] else {
                        panic!("one transaction")
                    };
                    assert_eq!((only.index, &only.logs[..], &only.calls[..]), (1, &[0][..], &[0][..]));
                    found.push(message.sequence);
                }
            }
        }
        found
    });
    assert_eq!(found, [7, 107, 207]);
}

#[test]
fn a_client_waits_out_a_rewind_below_the_archive() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = folder.path().join("log");
    std::fs::write(&log, INIT.to_owned() + &MAIN.lines(0..=220)).unwrap();
    let node = weir_tests::Node::start();
    node.ok(&["source", "add", "eth", &format!("fire-log:{}", log.display())]);
    crate::live::wait_for_archive(&node, 199);
    let client = Client::new(&node.grpc);
    let mut following = client.blocks(range(220, 222)).unwrap();
    assert_eq!(steps(&take(&mut following, 1)), "+220a");

    std::fs::write(&log, INIT.to_owned() + &MAIN.lines(0..=230)).unwrap();
    node.ok(&["source", "rewind", "eth", "--to", "150"]);
    node.ok(&["source", "resume", "eth"]);
    assert_eq!(steps(&take(&mut following, 3)), "+221a +222a");
    assert!(client.all(range(0, 230)).unwrap().iter().map(block).eq((0..=230).map(|number| MAIN.model(number))));
}
