//! Replies that are partial, mixed up or unusual.

use std::collections::HashSet;

use buffa::Message as _;
use serde_json::{Value, json};
use weir_chain::evm::model::Block;
use weir_sources::Detail;
use weir_stream::Phase;
use weir_tests::rpc::{Call, Chain, Proxy, Reply, Upstream, number, quantity, refusal};

use crate::{DETAILS, assert_level, assert_same, bounded, follow, options};

/// Whether the call is about this block, by number or by hash.
fn is_about(call: &Call, chain: &Chain, block: u64) -> bool {
    let subject = call.params[0].get("blockHash").unwrap_or(&call.params[0]);
    *subject == quantity(block) || subject.as_str().is_some_and(|text| text.starts_with(&chain.hash(block)[..50]))
}

#[test]
fn r4_a_block_is_published_only_once_all_of_it_is_there() {
    type Spoil = fn(&Call, Value) -> Value;
    let spoilers: [Spoil; 3] = [
        |_, _| Value::Null,
        |call, result| {
            if call.method.contains("ByHash") || call.method.contains("ByNumber") { result } else { Value::Null }
        },
        |call, result| match call.method.as_str() {
            "eth_getBlockReceipts" => json!([result[0]]),
            "eth_getLogs" => json!([]),
            "eth_getTransactionReceipt" => Value::Null,
            _ => result,
        },
    ];
    std::thread::scope(|scope| {
        for (detail, spoil) in DETAILS.into_iter().flat_map(|detail| spoilers.map(|spoil| (detail, spoil))) {
            scope.spawn(move || {
                let proxy = Proxy::start(Chain::new(10));
                let mut source = follow(&[proxy.spec()], options(detail));
                assert_level(&mut source, &proxy);
                proxy.on_call(move |call, chain| {
                    chain
                        .answer(call)
                        .map(|result| if is_about(call, chain, 11) { spoil(call, result) } else { result })
                });
                proxy.with(|chain| chain.head = 11);
                source.wait_for_phase(Phase::Retrying);
                assert!(source.activity.report().error.unwrap().contains("block 11"));
                assert_eq!(source.status().progress.number(), Some(10));

                // The head is read again: that block never comes, and another takes its place.
                proxy.with(|chain| chain.fork(11, 13));
                proxy.on_call(|call, chain| chain.answer(call));
                assert_level(&mut source, &proxy);
                source.wait_for_phase(Phase::Running);
            });
        }
    });
}

#[test]
fn receipts_are_fetched_one_by_one_where_the_block_method_is_missing() {
    let proxy = Proxy::start(Chain::new(200));
    proxy.on_call(|call, chain| match call.method.as_str() {
        "eth_getBlockReceipts" => Err(refusal(-32601, "the method eth_getBlockReceipts does not exist")),
        _ => chain.answer(call),
    });
    assert_level(&mut follow(&[proxy.spec()], options(Detail::Full)), &proxy);
    assert_eq!(proxy.calls("eth_getTransactionReceipt").len(), 300);
    assert!(proxy.calls("eth_getBlockReceipts").len() <= 40, "it stops asking");
}

#[test]
fn r6_logs_and_receipts_of_another_block_are_discarded() {
    for (detail, wrong_index) in DETAILS.into_iter().flat_map(|detail| [(detail, false), (detail, true)]) {
        let proxy = Proxy::start(Chain { timed_logs: false, ..Chain::new(200) });
        let mut spoilt = HashSet::new();
        // The first answer about each block is from a sibling.
        proxy.on_call(move |call, chain| {
            let mut result = chain.answer(call)?;
            let is_range = call.range().is_some();
            if let Some(items) = result.as_array_mut().filter(|items| !(items.is_empty() || wrong_index && is_range))
                && spoilt.insert(number(&items[0]["blockNumber"]))
            {
                let item = &mut items[0];
                match wrong_index {
                    true => item["transactionIndex"] = quantity(9),
                    false => item["blockHash"] = format!("0x{:b>64}", "").into(),
                }
                item["data"] = "0xbad0".into();
                if let Some(logs) = item.get_mut("logs") {
                    logs[0]["data"] = "0xbad0".into();
                }
            }
            Ok(result)
        });
        let mut source = follow(&[proxy.spec()], bounded(detail, 125, 150));
        assert_level(&mut source, &proxy);
    }
}

#[test]
fn r8_repeated_indexes_and_system_logs_are_all_kept() {
    let zero = format!("0x{:064x}", 0);
    for detail in DETAILS {
        let proxy = Proxy::start(Chain::new(100));
        let system_hash = zero.clone();
        proxy.on_call(move |call, chain| {
            let mut result = chain.answer(call)?;
            for item in result.as_array_mut().into_iter().flatten() {
                let is_system = item["transactionIndex"] == "0x2";
                if is_system {
                    item["transactionHash"] = system_hash.as_str().into();
                }
                let log = if item.get("logs").is_some() { &mut item["logs"][0] } else { item };
                log["logIndex"] = "0x0".into();
                if is_system {
                    log["transactionHash"] = system_hash.as_str().into();
                }
            }
            if let Some(Value::Array(transactions)) = result.get_mut("transactions") {
                transactions.truncate(2);
            }
            Ok(result)
        });
        let mut source = follow(&[proxy.spec()], options(detail));
        source.wait_for_tip(&proxy.with(|chain| chain.hash(100)));
        let mut want = proxy.with(|chain| chain.stored_logs(0, 100));
        want.iter_mut().filter(|log| log.index == 2).for_each(|log| log.transaction_hash = vec![0; 32]);
        assert_same(&source.logs(), &want);
    }
}

#[test]
fn r6_logs_of_a_sibling_are_discarded_in_a_range_too() {
    // Logs that carry their time need no header, so only the block's other logs can give a stray one away.
    let proxy = Proxy::start(Chain::new(400));
    let mut is_first = true;
    proxy.on_call(move |call, chain| {
        let mut result = chain.answer(call)?;
        let logs = result.as_array_mut().filter(|_| call.range().is_some()).into_iter().flatten();
        if let Some(log) = logs.filter(|log| number(&log["blockNumber"]) == 103).last().filter(|_| is_first) {
            (log["blockHash"], log["data"], is_first) = (format!("0x{:b>64}", "").into(), "0xbad0".into(), false);
        }
        Ok(result)
    });
    assert_level(&mut follow(&[proxy.spec()], bounded(Detail::Logs, 0, 300)), &proxy);
}

#[test]
fn r9_unknown_types_are_kept_and_absent_fields_stay_absent() {
    let proxy = Proxy::start(Chain { transactions: |_| 4, ..Chain::new(1) });
    proxy.on_call(|call, chain| {
        let mut result = chain.answer(call)?;
        if call.params[1] == true {
            result.as_object_mut().unwrap().remove("size");
            result["baseFeePerGas"] = Value::Null;
            result["novelty"] = json!({"deep": [1, {"er": null}]});
            for (transaction, kind) in
                result["transactions"].as_array_mut().unwrap().iter_mut().zip([0x7e, 0x6a, 0x65, 0xf3])
            {
                transaction["type"] = quantity(kind);
                (transaction["to"], transaction["maxFeePerGas"]) = (Value::Null, Value::Null);
                transaction["mint"] = json!(12.5);
                transaction.as_object_mut().unwrap().remove("v");
            }
        }
        Ok(result)
    });
    let mut source = follow(&[proxy.spec()], options(Detail::Full));
    assert_level(&mut source, &proxy);
    let block = Block::decode_from_slice(&source.messages()[1].payload).unwrap();
    assert!(block.header.base_fee_per_gas.is_unset() && block.header.blob_gas_used.is_none());
    assert_eq!(
        block.transaction_traces.iter().map(|it| it.r#type.to_i32()).collect::<Vec<_>>(),
        [0x7e, 0x6a, 0x65, 0xf3]
    );
    for it in &block.transaction_traces {
        assert!(it.to.is_empty() && it.v.is_empty() && it.max_fee_per_gas.is_unset() && it.gas_price.is_unset());
        assert_eq!(it.value.bytes, [0], "zero is not absent");
    }
}

#[test]
fn r10_batch_replies_are_matched_by_id_and_what_is_missing_is_retried() {
    for detail in DETAILS {
        let proxy = Proxy::start(Chain { timed_logs: false, ..Chain::new(200) });
        let mut turn = 0;
        proxy.on_request(move |calls, chain| {
            let mut replies: Vec<Value> = calls.iter().rev().map(|call| call.envelope(chain.answer(call))).collect();
            turn += usize::from(calls.len() > 1);
            match turn % 6 {
                _ if calls.len() == 1 => return None,
                0 => _ = replies.pop(),
                1 => _ = replies[0].as_object_mut().unwrap().remove("id"),
                2 => replies[1] = calls[calls.len() - 2].envelope(Err(refusal(-32603, "internal error"))),
                3 => replies.iter_mut().for_each(|reply| reply["id"] = reply["id"].to_string().into()),
                _ => {}
            }
            Some(Reply::new(200, Value::Array(replies)))
        });
        assert_level(&mut follow(&[proxy.spec()], options(detail)), &proxy);
    }
}

#[test]
fn r10_batches_shrink_or_stop_when_refused() {
    type Refuse = fn() -> Reply;
    let refusals: [(usize, Refuse); 5] = [
        (5, || Reply::error(200, refusal(-32600, "batch too large"))),
        (5, || Reply::new(200, json!([{"id": 0, "error": refusal(-32600, "batch too large")}]))),
        (1, || Reply::error(400, refusal(-32600, "invalid request"))),
        (1, || Reply::error(403, refusal(-32000, "batch requests are not on your plan"))),
        (1, || Reply::new(400, "Bad Request")),
    ];
    std::thread::scope(|scope| {
        for (detail, (most, refuse)) in DETAILS.into_iter().flat_map(|detail| refusals.map(|it| (detail, it))) {
            scope.spawn(move || {
                let proxy = Proxy::start(Chain { timed_logs: false, ..Chain::new(150) });
                proxy.on_request(move |calls, _| (calls.len() > most).then(refuse));
                let mut source = follow(&[proxy.spec()], options(detail));
                assert_level(&mut source, &proxy);
                source.stop();
                assert!(source.endpoint(0)["batch"].as_u64().unwrap() <= 2 * most as u64, "{}", source.endpoint(0));
            });
        }
    });
}
