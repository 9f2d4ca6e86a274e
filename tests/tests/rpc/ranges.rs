//! `logs` detail: ranges, their completeness, filters, and what it all costs in calls.

use std::collections::HashSet;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use weir_sources::{Detail, SourceOptions};
use weir_tests::rpc::{Chain, Finalized, Proxy, Reply, Source, TOKEN, TRANSFER, Upstream, bytes, refusal};

use crate::{assert_level, assert_same, bounded, follow, options, transfers};

fn width((first, last): (u64, u64)) -> u64 {
    last - first + 1
}

#[test]
fn r1_a_refused_range_is_split_and_later_widened() {
    let hidden = json!({"code": -32000, "message": "server error", "data": {"details": "block range is too wide"}});
    for (status, error) in [
        (200, refusal(-32005, "query returned more than 10000 results")),
        (200, refusal(-32602, "Log response size exceeded")),
        (200, hidden),
        (400, refusal(-32600, "You can make eth_getLogs requests with up to a 20 block range")),
        (413, refusal(-32614, "eth_getLogs is limited")),
    ] {
        let proxy = Proxy::start(Chain { transactions: |number| (number % 9 == 0).into(), ..Chain::new(20_100) });
        let is_refused = |range: (u64, u64)| range.0 < 300 && width(range) > 20;
        proxy.on_request(move |calls, chain| {
            calls.iter().any(|call| call.range().is_some_and(is_refused)).then(|| match status {
                200 => Reply::answering(calls, |call| call.range().map_or(chain.answer(call), |_| Err(error.clone()))),
                _ => Reply::error(status, error.clone()),
            })
        });
        let mut source = follow(&[proxy.spec()], bounded(Detail::Logs, 0, 20_000));
        source.ended().unwrap();
        assert_level(&mut source, &proxy);

        let mut served: Vec<_> = proxy.ranges().into_iter().filter(|range| !is_refused(*range)).collect();
        // The end of a range is asked for again, after its last log.
        served.sort_by_key(|(first, last)| (*last, *first));
        served.dedup_by_key(|(_, last)| *last);
        assert!(served.windows(2).all(|pair| pair[0].1 + 1 == pair[1].0), "no overlap: {served:?}");
        assert!(served.iter().any(|range| width(*range) > 1000), "it widens: {served:?}");
    }
}

#[test]
fn r2_each_retry_is_smaller_and_a_single_block_goes_to_receipts() {
    let transactions = |number| if number == 77 { 30 } else { number % 2 };
    let proxy = Proxy::start(Chain { transactions, ..Chain::new(300) });
    proxy.on_call(|call, chain| match chain.answer(call)? {
        Value::Array(logs) if call.method == "eth_getLogs" && logs.len() > 20 => {
            let filter = &call.params[0];
            let hint = format!("Try with this block range [{}, {}]", filter["fromBlock"], filter["toBlock"]);
            Err(refusal(-32005, &format!("query returned more than 20 results. {hint}")))
        }
        other => Ok(other),
    });
    let mut source = follow(&[proxy.spec()], bounded(Detail::Logs, 0, 200));
    source.ended().unwrap();
    assert_level(&mut source, &proxy);
    let widths: Vec<_> = proxy.ranges().into_iter().filter(|it| (it.0..=it.1).contains(&77)).map(width).collect();
    assert!(widths.is_sorted_by(|one, next| one > next) && widths.last() == Some(&1), "{widths:?}");
    assert_eq!(proxy.calls("eth_getBlockReceipts").len(), 1);
}

#[test]
fn a_reply_that_is_cut_at_a_cap_without_a_word_is_split() {
    let proxy = Proxy::start(Chain { transactions: |_| 9, ..Chain::new(400) });
    proxy.on_call(|call, chain| match chain.answer(call)? {
        Value::Array(logs) => Ok(logs.into_iter().take(1000).collect()),
        other => Ok(other),
    });
    let mut source = follow(&[proxy.spec()], bounded(Detail::Logs, 0, 300));
    source.ended().unwrap();
    assert_level(&mut source, &proxy);
}

#[test]
fn r5_near_the_head_no_answer_of_a_lagging_node_is_believed() {
    // Heads come from node A, and logs always from node B, even within one batch. Finality is instant.
    let proxy = Proxy::start(Chain { finalized: Finalized::Behind(0), ..Chain::new(100) });
    proxy.on_call(
        |call, chain| if call.method == "eth_getLogs" { chain.at(95).answer(call) } else { chain.answer(call) },
    );
    let mut source = follow(&[proxy.spec()], SourceOptions { from: Some(90.into()), ..options(Detail::Logs) });
    assert_level(&mut source, &proxy);
    assert_eq!(source.logs().last().unwrap().block, 99);
}

#[test]
fn r5_in_history_no_answer_of_a_lagging_node_is_believed() {
    // Requests take turns between the nodes, in batches and without.
    for (batch, turns) in [(50, 2), (50, 3), (1, 2), (1, 3)] {
        let proxy = Proxy::start(Chain::new(1000));
        let mut source =
            Source::add(&[proxy.spec()], SourceOptions { rpc_batch: Some(batch), ..bounded(Detail::Logs, 0, 900) })
                .unwrap();
        let mut turn = 0;
        proxy.on_request(move |calls, chain| {
            turn += u64::from(calls.iter().any(|call| call.range().is_some()));
            let is_b = calls.iter().any(|call| call.range().is_some()) && turn % turns == 0;
            is_b.then(|| Reply::answering(calls, |call| chain.at(95).answer(call)))
        });
        source.filter(&transfers()).unwrap().start().ended().unwrap();
        assert_level(&mut source, &proxy);
    }
}

#[test]
fn r5_a_node_whose_logs_trail_its_blocks_is_waited_for() {
    let proxy = Proxy::start(Chain::new(1000));
    proxy.on_call(|call, chain| chain.at(if call.method == "eth_getLogs" { 95 } else { chain.head }).answer(call));
    let mut source = follow(&[proxy.spec()], options(Detail::Logs));
    source.wait_for_phase(weir_stream::Phase::Retrying);
    assert!(source.activity.report().error.unwrap().contains("finds nothing in block 935"));
    assert!(source.status().progress.number() <= Some(95));

    // Now a gateway sends each call its own way, and two in three reach the node that is behind.
    let mut turn = 0;
    proxy.on_call(move |call, chain| {
        turn += u64::from(call.method == "eth_getLogs");
        chain.at(if call.method == "eth_getLogs" && turn % 3 > 0 { 95 } else { chain.head }).answer(call)
    });
    assert_level(&mut source, &proxy);
}

#[test]
fn r5_a_gateway_that_splits_batches_over_a_node_far_behind_loses_no_log() {
    std::thread::scope(|scope| {
        // The node joins once the backfill has begun, so that no check at the start can find it.
        for (seed, share) in (0..12).zip([0.03, 0.05, 0.1].into_iter().cycle()) {
            scope.spawn(move || {
                let proxy =
                    Proxy::start(Chain { transactions: |number| (number % 30 == 7).into(), ..Chain::new(3100) });
                let (mut random, mut has_joined) = (StdRng::seed_from_u64(seed), false);
                proxy.on_call(move |call, chain| match call.range() {
                    Some(range) if width(range) > 100 => Err(refusal(-32602, "the block range is too wide")),
                    range => {
                        has_joined |= range.is_some();
                        chain.at(if has_joined && random.random_bool(share) { 5 } else { chain.head }).answer(call)
                    }
                });
                // One request at a time, so that a seed decides which calls the node gets.
                let options =
                    SourceOptions { rpc_concurrency: Some(1), rpc_poll_ms: None, ..bounded(Detail::Logs, 0, 3000) };
                let mut source = follow(&[proxy.spec()], options);
                source.ended().unwrap();
                assert_level(&mut source, &proxy);
            });
        }
    });
}

#[test]
fn r7_receipts_decide_when_logs_are_empty_whatever_the_bloom() {
    let blooms =
        [None, Some(json!("0x")), Some(json!(format!("0x{:0512x}", 0))), Some(json!(format!("0x{:f>512}", "")))];
    for bloom in blooms {
        // With a true bloom, holes in history are found as well.
        let holes = if bloom.is_none() { vec![21, 22, 190] } else { vec![190] };
        let proxy = Proxy::start(Chain::new(200));
        proxy.on_call(move |call, chain| {
            let mut result = chain.answer(call)?;
            if let (Some(own), Some(bloom)) = (result.get_mut("logsBloom"), &bloom) {
                own.clone_from(bloom);
            } else if let (Some(logs), "eth_getLogs") = (result.as_array_mut(), call.method.as_str()) {
                logs.retain(|log| !holes.contains(&weir_tests::rpc::number(&log["blockNumber"])));
            }
            Ok(result)
        });
        let mut source = Source::add(&[proxy.spec()], options(Detail::Logs)).unwrap();
        assert_level(source.filter(r#"{"logs":[{}]}"#).unwrap().start(), &proxy);
    }
}

#[test]
fn each_filter_has_a_stream_that_is_fetched_once() {
    let word = |number: u64| format!("0x{number:064x}");
    let either_side =
        json!({"logs": [{"topics": [[TRANSFER], [word(3)]]}, {"topics": [[], null, [word(3), word(4)]]}]});
    let by_address = json!({"logs": [{"addresses": [TOKEN]}]});
    let proxy = Proxy::start(Chain::new(500));
    let all = proxy.with(|chain| chain.stored_logs(0, 503));
    let mut source = Source::add(&[proxy.spec()], options(Detail::Logs)).unwrap();
    let tip = proxy.with(|chain| chain.hash(500));

    source.filter(&by_address.to_string()).unwrap().start().wait_for_tip(&tip);
    source.stop();
    let (first, fetched) = (source.stream.clone(), proxy.ranges().len());
    let want: Vec<_> = all.iter().filter(|log| log.address == bytes(&TOKEN.into())).cloned().collect();
    assert_same(&source.logs(), &want);

    source.filter(&either_side.to_string()).unwrap().start().wait_for_tip(&tip);
    let want: Vec<_> =
        all.iter().filter(|log| log.block % 5 == 3 || [3, 4].contains(&(log.block % 7))).cloned().collect();
    assert_same(&source.logs(), &want);
    let later = proxy.calls("eth_getLogs").into_iter().filter(|call| call.range().is_some()).skip(fetched);
    assert!(later.into_iter().all(|call| call.params[0].get("address").is_none()), "the first is not fetched again");

    // A new block is fetched once for both.
    let tip = proxy.with(|chain| (chain.head = 501, chain.hash(501)).1);
    source.wait_for_tip(&tip);
    source.filter(&by_address.to_string().replace("a0", "A0")).unwrap().wait_for_tip(&tip);
    assert_eq!(source.stream.name(), first.name());
    assert_eq!(proxy.calls("eth_getLogs").iter().filter(|call| call.params[0]["blockHash"] == tip).count(), 1);

    let error = source.filter(r#"{"transactions":[{}]}"#).err().unwrap().to_string();
    assert!(error.contains("--detail full"), "{error}");
}

#[test]
fn long_address_lists_stay_within_what_nodes_take() {
    for (count, calls_per_range) in [(2_500u64, 3), (100_000, 1)] {
        let addresses: Vec<_> = (0..count).map(|index| format!("0x{:040x}", 0xa1 + index * 2)).collect();
        let proxy = Proxy::start(Chain::new(100));
        let mut source = Source::add(&[proxy.spec()], bounded(Detail::Logs, 1, 15)).unwrap();
        let filter = json!({"logs": [{"addresses": addresses, "topics": [[TRANSFER]]}]});
        source.filter(&filter.to_string()).unwrap().start().ended().unwrap();
        let mut want = proxy.with(|chain| chain.stored_logs(1, 15));
        want.retain(|log| log.index == 1);
        assert_same(&source.logs(), &want);
        let lists = proxy.calls("eth_getLogs").into_iter().filter(|call| call.range().is_some());
        assert_eq!(
            HashSet::<_>::from_iter(lists.map(|call| call.params[0]["address"].to_string())).len(),
            calls_per_range
        );
        let listed = |call: &weir_tests::rpc::Call| call.params[0]["address"].as_array().map_or(0, Vec::len);
        assert!(proxy.calls("eth_getLogs").iter().all(|call| listed(call) <= 1000));
    }
}

#[test]
fn calls_for_a_rare_contract_grow_with_matches_and_ranges() {
    for (cap, timed_logs, most_calls) in [(None, true, 80), (None, false, 180), (Some(10_000), true, 400)] {
        let calls = weir_tests::rpc::rare_contract_calls(cap, timed_logs);
        assert!(calls <= most_calls, "{calls} calls with a cap of {cap:?}");
    }
}
