//! The host's filters, against a plain reading of a fully decoded mainnet block.

use alloy_primitives::{B256, keccak256};
use buffa::Message as _;
use bytes::Bytes;
use prost::Message as _;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use weir_abi::evm::{Call, Change, Log, NO_ROW, Transaction, View};
use weir_chain::evm::{Evm, FilterSpec, model, pb::Matches};
use weir_stream::{Chain, Digest, Filter, Mark, Message, Parts};
use weir_tests::firehose::{MAIN, schema};
use weir_tests::shared;

fn mainnet() -> Option<(model::Block, Message)> {
    let payload = std::fs::read(shared("data/firehose/blocks/ethereum_mainnet_block_16021772.binpb")?).unwrap();
    Some((model::Block::decode_from_slice(&payload).unwrap(), message(payload.into())))
}

fn message(payload: Bytes) -> Message {
    Message {
        sequence: 0,
        mark: Mark::default(),
        digest: Digest::default(),
        view: Evm.view(&payload).unwrap(),
        payload,
    }
}

/// Gives the filter only the parts that it asks for.
fn apply(filter: &dyn Filter, message: &Message) -> Option<Message> {
    let mut message = message.clone();
    if filter.parts() == Parts::View {
        message.payload.clear();
    }
    filter.apply(&mut message).unwrap().then_some(message)
}

fn rows(filter: Value, message: &Message) -> Option<Bytes> {
    let filter = Evm.plugin_filter(&filter.to_string(), &schema(0, "traces", "")).unwrap();
    apply(&*filter, message).map(|message| message.view)
}

fn hex(bytes: &[u8]) -> String {
    const_hex::encode_prefixed(bytes)
}

fn takes(list: &Value, value: Option<&[u8]>) -> bool {
    let list = list.as_array().map_or(&[][..], Vec::as_slice);
    list.is_empty() || value.is_some_and(|value| list.contains(&hex(value).into()))
}

fn any(entries: &Value, holds: impl Fn(&Value) -> bool) -> bool {
    entries.as_array().is_some_and(|entries| entries.iter().any(holds))
}

#[test]
fn the_stored_view_has_the_header_and_every_receipt_log() {
    let Some((block, message)) = mainnet() else { return };
    let view = View::new(&message.view).unwrap();
    assert_eq!(
        (view.header.number.get(), view.header.timestamp.get()),
        (16021772, block.header.timestamp.seconds as u64)
    );
    assert_eq!((&view.header.hash[..], &view.header.parent_hash[..]), (&block.hash[..], &block.header.parent_hash[..]));
    assert_eq!(view.header.base_fee.get(), Some(B256::left_padding_from(&block.header.base_fee_per_gas.bytes).0));
    let logs = block.transaction_traces.iter().flat_map(|it| it.receipt.logs.iter().map(move |log| (it, log)));
    let rows = view.rows::<Log>().unwrap();
    assert_eq!(rows.len(), 306);
    for (row, (transaction, log)) in rows.iter().zip(logs) {
        assert_eq!((&row.address[..], view.heap(row.data).unwrap()), (&log.address[..], &log.data[..]));
        assert_eq!(row.topics[..row.topic_count.into()].concat(), log.topics.concat());
        assert_eq!((row.index.get(), row.transaction_index.get()), (log.block_index, transaction.index));
        assert_eq!(row.transaction_hash[..], transaction.hash);
    }
    assert!(Evm.view(&message.payload[..message.payload.len() / 2]).is_err());
}

#[test]
fn random_filters_agree_with_a_plain_reading() {
    let Some((block, message)) = mainnet() else { return };
    let transactions = &block.transaction_traces;
    let logs: Vec<_> = transactions.iter().flat_map(|it| &it.receipt.logs).collect();
    let calls: Vec<_> = transactions.iter().flat_map(|it| &it.calls).collect();
    let topics = |position: usize| logs.iter().filter_map(|log| log.topics.get(position)).map(|it| hex(it)).collect();
    let pools: [Vec<String>; 7] = [
        logs.iter().map(|log| hex(&log.address)).collect(),
        topics(0),
        topics(2),
        transactions.iter().map(|it| hex(&it.from)).collect(),
        calls.iter().map(|call| hex(&call.address)).collect(),
        calls.iter().filter_map(|call| call.input.get(..4)).map(hex).collect(),
        vec![hex(&[9; 20])],
    ];
    let (mut random, mut passed) = (rand::rngs::StdRng::seed_from_u64(1), 0);
    for round in 0..120 {
        let mut some = |pool: usize| {
            let count = [0, 1, 1, 3, 12][random.random_range(0..5)];
            pools[pool].sample(&mut random, count).cloned().collect::<Vec<_>>()
        };
        let mut filter = json!({"logs": [
            {"addresses": some(0), "topics": [some(1), [], some(2)]},
            {"addresses": ([some(6), some(0), pools[6].clone()].concat()), "topics": [some(1)]},
        ]});
        match round % 4 {
            0 => filter["log_transactions"] = true.into(),
            1 => filter["transactions"] = json!([{"from": some(3), "to": some(4), "selectors": some(5)}]),
            2 => filter["calls"] = json!([{"addresses": some(4), "selectors": some(5)}]),
            _ => {}
        }
        let is_log = |log: &model::Log| {
            let topic = |entry: &Value, at: usize| takes(&entry["topics"][at], log.topics.get(at).map(|it| &it[..]));
            any(&filter["logs"], |it| takes(&it["addresses"], Some(&log.address)) && (0..4).all(|at| topic(it, at)))
        };
        let is_call = |call: &model::Call| {
            any(&filter["calls"], |it| {
                takes(&it["addresses"], Some(&call.address)) && takes(&it["selectors"], call.input.get(..4))
            })
        };
        let is_transaction = |trace: &model::TransactionTrace| {
            any(&filter["transactions"], |it| {
                takes(&it["from"], Some(&trace.from))
                    && takes(&it["to"], Some(&trace.to))
                    && takes(&it["selectors"], trace.input.get(..4))
            })
        };
        let has_log = |it: &model::TransactionTrace| it.receipt.logs.iter().any(is_log);
        let has_more = |it: &model::TransactionTrace| is_transaction(it) || it.calls.iter().any(is_call);
        let kept: Vec<_> = transactions.iter().filter(|it| has_log(it) || has_more(it)).cloned().collect();

        let client = apply(&*Evm.client_filter(&filter.to_string(), &schema(0, "traces", "")).unwrap(), &message);
        let plugin = rows(filter.clone(), &message);
        assert_eq!((client.is_some(), plugin.is_some()), (!kept.is_empty(), !kept.is_empty()), "{filter}");
        let (Some(client), Some(plugin)) = (client, plugin) else { continue };
        passed += 1;

        let view = View::new(&plugin).unwrap();
        let found = view.rows::<Log>().unwrap().iter().map(|row| (row.index.get(), view.heap(row.data).unwrap()));
        assert!(
            found.eq(logs.iter().filter(|log| is_log(log)).map(|log| (log.block_index, &log.data[..]))),
            "{filter}"
        );
        let found = view.rows::<Call>().unwrap().iter().map(|row| (&row.caller[..], view.heap(row.input).unwrap()));
        assert!(found.eq(calls.iter().filter(|it| is_call(it)).map(|it| (&it.caller[..], &it.input[..]))), "{filter}");
        let with_rows = kept.iter().filter(|it| has_more(it) || round % 4 == 0);
        let own = view.rows::<Transaction>().unwrap();
        let found = own.iter().map(|row| (&row.hash[..], row.matched == 1));
        assert!(found.eq(with_rows.map(|it| (&it.hash[..], is_transaction(it)))), "{filter}");
        for log in view.rows::<Log>().unwrap().iter().filter(|log| round % 4 == 0 || log.transaction_row != NO_ROW) {
            assert_eq!(own[log.transaction_row.get() as usize].hash, log.transaction_hash);
        }

        for (found, trace) in Matches::decode(client.view).unwrap().transactions.iter().zip(&kept) {
            assert_eq!((found.index, found.transaction), (trace.index, is_transaction(trace)));
            assert!((0..).zip(&trace.receipt.logs).filter(|it| is_log(it.1)).map(|it| it.0).eq(found.logs.clone()));
            assert!((0..).zip(&trace.calls).filter(|it| is_call(it.1)).map(|it| it.0).eq(found.calls.clone()));
        }
        let pruned = model::Block::decode_from_slice(&client.payload).unwrap();
        assert!(pruned == model::Block { transaction_traces: kept, ..block.clone() }, "{filter}");
    }
    assert!((60..120).contains(&passed), "{passed}");
}

#[test]
fn changes_chain_from_one_to_the_next_without_the_reverted_ones() {
    let Some(folder) = shared("data/firehose/one-blocks") else { return };
    let files = weir_tests::firehose::files_ending(&folder, ".zst");
    let (mut known, mut chained, mut failed) = (std::collections::HashMap::new(), 0, 0);
    for block in files[..4].iter().flat_map(|file| weir_tests::firehose::read_dbin(file)) {
        let rows = rows(json!({"changes": true}), &message(block.payload.value)).unwrap();
        let view = View::new(&rows).unwrap();
        failed += view.rows::<Transaction>().unwrap().iter().filter(|row| row.status > 1).count();
        for change in view.rows::<Change>().unwrap() {
            if let Some(before) = known.insert((change.kind, change.address, change.key), change.new) {
                assert_eq!(before, change.old, "{change:?}");
                chained += 1;
            }
        }
    }
    assert!(chained > 2000 && failed > 5, "{chained} {failed}");
}

#[test]
fn a_block_passes_only_with_a_match_unless_every_block_is_asked_for() {
    let message = message(MAIN.block(3).payload.value);
    let nobody = json!([{"addresses": [hex(&[9; 20])]}]);
    assert_eq!(rows(json!({"logs": nobody}), &message), None);
    let header = rows(json!({"logs": nobody, "every_block": true}), &message).unwrap();
    let header = View::new(&header).unwrap();
    assert_eq!((header.header.number.get(), header.rows::<Log>().unwrap().len()), (3, 0));
    assert_eq!(rows(json!({"logs": [{}]}), &message).unwrap().as_ptr(), message.view.as_ptr());
}

#[test]
fn a_hundred_thousand_addresses_are_one_look_up() {
    let Some((block, message)) = mainnet() else { return };
    let logs: Vec<_> = block.transaction_traces.iter().flat_map(|it| &it.receipt.logs).collect();
    let many = (0..100_000u32).map(|it| hex(&keccak256(it.to_be_bytes())[..20])).chain([hex(&logs[0].address)]);
    let filter = json!({"logs": many.map(|address| json!({"addresses": [address]})).collect::<Vec<_>>()}).to_string();
    let filter = Evm.plugin_filter(&filter, &schema(0, "logs", &filter)).unwrap();
    assert_eq!(filter.parts(), Parts::View);
    let found = View::new(&apply(&*filter, &message).unwrap().view).unwrap().rows::<Log>().unwrap().len();
    assert_eq!(found, logs.iter().filter(|log| log.address == logs[0].address).count());
}

#[test]
fn a_filter_has_one_canonical_form_and_clear_errors() {
    let (a, b, topic) = (hex(&[0xab; 20]), hex(&[0xcd; 20]), hex(&[0xef; 32]));
    let canonical = |filter: Value| Evm.canonical_filter(&filter.to_string()).map_err(|error| error.to_string());
    let tidy = canonical(json!({"logs": [{"addresses": [a, b], "topics": [[topic]]}]})).unwrap();
    let untidy = json!({"changes": false, "logs": [
        {"addresses": [b.to_uppercase(), a[2..]], "topics": [[topic, topic], null, []]},
        {"addresses": [a], "topics": [[topic]]},
    ]});
    assert_eq!(canonical(untidy).unwrap(), tidy);
    assert_eq!(FilterSpec::parse(&format!("\u{feff}{tidy}\r\n")).unwrap().to_json(), tidy);
    for (filter, says) in [
        (json!({"log": []}), "unknown field `log`"),
        (json!({"logs": [{"address": [a]}]}), "unknown field `address`"),
        (json!({"calls": [{"selectors": ["0x1234"]}]}), "`0x1234` is not 4 bytes of hex"),
        (json!({"logs": [{"topics": [[], [], [], [], []]}]}), "at most 4 topics"),
        (json!({}), "selects nothing"),
    ] {
        let error = canonical(filter).unwrap_err();
        assert!(error.contains(says) && error.contains("\nhelp: "), "{error}");
    }
}

#[test]
fn a_filter_that_needs_more_than_the_stream_covers_is_refused() {
    let [a, b, c] = [1, 2, 3].map(|byte| hex(&[byte; 20]));
    let [x, y] = [1, 2].map(|byte| hex(&[byte; 32]));
    let fetched = json!({"logs": [{"addresses": [a, b], "topics": [[x]]}, {"addresses": [a], "topics": [[y]]}]});
    let logs = |addresses: Value, topics: Value| json!({"logs": [{"addresses": addresses, "topics": topics}]});
    for (filter, detail, refusal) in [
        (logs(json!([a]), json!([[x, y], [x]])), "logs", None),
        (logs(json!([a, b]), json!([[x, y]])), "logs", Some("not fetched with")),
        (logs(json!([c]), json!([[x]])), "logs", Some("not fetched with")),
        (logs(json!([]), json!([[x]])), "logs", Some("not fetched with")),
        (logs(json!([a]), json!([])), "logs", Some("not fetched with")),
        (json!({"every_block": true}), "logs", Some("asks for every block, which needs `full`")),
        (json!({"transactions": [{}]}), "logs", Some("asks for transactions, which needs `full`")),
        (json!({"transactions": [{}]}), "full", None),
        (
            json!({"calls": [{}]}),
            "full",
            Some("asks for calls, which needs `traces` detail, and the stream has `full`"),
        ),
        (json!({"changes": true}), "full", Some("asks for state changes")),
    ] {
        let error = Evm.plugin_filter(&filter.to_string(), &schema(0, detail, &fetched.to_string())).err();
        let error = error.map(|error| error.to_string());
        assert_eq!(error.is_some(), refusal.is_some(), "{filter}: {error:?}");
        assert!(error.unwrap_or_default().contains(refusal.unwrap_or_default()), "{filter}");
    }
}

#[test]
fn a_client_of_a_logs_stream_gets_a_block_made_from_the_view() {
    let stored = Message { payload: Bytes::new(), ..message(MAIN.block(3).payload.value) };
    let all = r#"{"logs":[{}]}"#;
    let sent = apply(&*Evm.client_filter(all, &schema(0, "logs", all)).unwrap(), &stored).unwrap();
    let logs =
        |block: model::Block| block.transaction_traces.iter().map(|it| it.receipt.logs.clone()).collect::<Vec<_>>();
    assert_eq!(logs(model::Block::decode_from_slice(&sent.payload).unwrap()), logs(MAIN.model(3)));
}
