//! The `evm-rpc` and `demo` sources: against recorded blocks, injected faults and a real anvil.

mod anvil;
mod calls;
mod demo;
mod endpoints;
mod forks;
mod ranges;
mod recorded;
mod replies;
mod secrets;
mod tree;

use serde_json::json;
use weir_sources::{Detail, SourceOptions};
use weir_tests::rpc::{Chain, Proxy, Source, StoredLog, TRANSFER};

const DETAILS: [Detail; 2] = [Detail::Full, Detail::Logs];

/// Matches every log of a [`Chain`], and is still a filter.
fn transfers() -> String {
    json!({"logs": [{"topics": [[TRANSFER]]}]}).to_string()
}

fn options(detail: Detail) -> SourceOptions {
    SourceOptions { detail: Some(detail), rpc_poll_ms: Some(10), ..SourceOptions::default() }
}

fn bounded(detail: Detail, from: u64, to: u64) -> SourceOptions {
    SourceOptions { from: Some(from.into()), to: Some(to), ..options(detail) }
}

/// A running source that stores every log.
fn follow(specs: &[String], options: SourceOptions) -> Source {
    let mut source = Source::add(specs, options).unwrap();
    source.filter(&transfers()).unwrap().start();
    source
}

/// Waits until the source is level with the proxy's chain, and checks all that it holds.
#[track_caller]
fn assert_level(source: &mut Source, proxy: &Proxy<Chain>) {
    let chain = proxy.with(|chain| chain.clone());
    let (first, last) = (source.status().schema.first_block(), source.config.options.to.unwrap_or(chain.head));
    source.wait_for_tip(&chain.hash(chain.heights(0, last).next_back().unwrap()));
    assert_same(&source.logs(), &chain.stored_logs(first, last));
    if source.config.options.detail == Some(Detail::Full) {
        let numbers: Vec<_> = source.messages().iter().map(|message| message.mark.number().unwrap()).collect();
        assert_eq!(numbers, chain.heights(first, last).collect::<Vec<_>>());
    }
}

#[track_caller]
fn assert_same(got: &[StoredLog], want: &[StoredLog]) {
    for (got, want) in got.iter().zip(want) {
        assert_eq!(got, want);
    }
    assert_eq!(got.len(), want.len(), "the number of logs");
}
