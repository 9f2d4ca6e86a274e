//! The host's side of `eth-call`.

use std::sync::Arc;

use serde_json::json;
use tokio_util::sync::CancellationToken;
use weir_sources::{Detail, EthCaller, SourceOptions};
use weir_stream::BlockRef;
use weir_tests::rpc::{Chain, Proxy, RUNTIME, Reply, Source, Upstream, bytes, refusal};

use crate::options;

fn caller(source: &Source) -> Arc<EthCaller> {
    let _inside = RUNTIME.enter();
    weir_sources::eth_caller(&source.config, &source.store, source.space).unwrap().unwrap()
}

fn block(proxy: &Proxy<Chain>, number: u64) -> BlockRef {
    BlockRef { number, hash: bytes(&proxy.with(|chain| chain.hash(number)).into()).into() }
}

#[test]
fn p10_passing_faults_are_hidden_reverts_are_not_and_no_call_is_made_twice() {
    let proxy = Proxy::start(Chain::new(10));
    let source =
        Source::add(&[proxy.spec()], SourceOptions { rpc_timeout_ms: Some(1000), ..options(Detail::Logs) }).unwrap();
    let mut faults = vec![Reply { hangs: true, ..Reply::new(200, "[") }, Reply::new(429, "")];
    proxy.on_request(move |calls, _| if calls[0].method == "eth_call" { faults.pop() } else { None });
    proxy.on_call(|call, chain| match call.params[0]["data"].as_str() {
        Some("0x02") => Err(json!({"code": 3, "message": "execution reverted", "data": "0x08c379a0"})),
        Some("0x03") => Err(refusal(-32000, "invalid opcode: INVALID")),
        _ => chain.answer(call),
    });
    let requests = [1, 2, 3, 1].map(|data| ([7; 20], vec![data]));
    let want = [Ok(vec![1]), Err(vec![0x08, 0xc3, 0x79, 0xa0]), Err(vec![]), Ok(vec![1])];
    let stop = CancellationToken::new();
    assert_eq!(caller(&source).call(&block(&proxy, 5), &requests, &stop).unwrap(), want);
    let made = proxy.calls("eth_call");
    assert!(made.iter().all(|call| call.params[1]["blockHash"] == proxy.with(|chain| chain.hash(5))));

    assert_eq!(caller(&source).call(&block(&proxy, 5), &requests, &stop).unwrap(), want);
    assert_eq!(proxy.calls("eth_call").len(), made.len());
    assert_eq!(caller(&source).call(&block(&proxy, 6), &requests, &stop).unwrap(), want);
    assert!(proxy.calls("eth_call").len() > made.len(), "another block has its own answers");
}

#[test]
fn p10_pruned_state_an_orphaned_block_and_a_stop_each_end_the_call() {
    let proxy = Proxy::start(Chain::new(10));
    let source = Source::add(&[proxy.spec()], options(Detail::Logs)).unwrap();
    let (requests, stop, orphan) = ([([7; 20], vec![1])], CancellationToken::new(), block(&proxy, 9));
    let error = |block: &BlockRef| caller(&source).call(block, &requests, &stop).unwrap_err().to_string();

    proxy.with(|chain| chain.fork(9, 10));
    assert!(error(&orphan).contains("reorg"));

    proxy.on_call(|call, chain| match call.method.as_str() {
        "eth_call" => Err(refusal(-32000, "missing trie node 5e2f (path )")),
        _ => chain.answer(call),
    });
    assert!(error(&block(&proxy, 5)).contains("archive node"));

    let stopper = stop.clone();
    proxy.on_request(move |_, _| (stopper.cancel(), Some(Reply::new(503, ""))).1);
    assert!(error(&block(&proxy, 5)).contains("stopped"));
}
