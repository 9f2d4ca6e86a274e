//! What the tests of sources share: chains to follow, a proxy that injects faults, and a source run in process.

mod anvil;
mod chain;
mod proxy;
mod recording;
mod source;

use std::sync::LazyLock;

use serde_json::{Value, json};
use tokio::runtime::Runtime;
use weir_sources::{Detail, SourceOptions};

pub use anvil::Anvil;
pub use chain::{Chain, Finalized, TOKEN, TRANSFER};
pub use proxy::{Call, Outcome, Proxy, Reply, Upstream, refusal};
pub use recording::Recording;
pub use source::{Source, StoredLog};

/// For the servers and sources of tests, which are themselves plain blocking code.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime"));

/// Reads a JSON-RPC quantity.
#[track_caller]
pub fn number(value: &Value) -> u64 {
    let digits = value.as_str().and_then(|text| text.strip_prefix("0x"));
    digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or_else(|| panic!("{value} is no quantity"))
}

/// Reads JSON-RPC bytes or a quantity of any size. Null is empty.
#[track_caller]
pub fn bytes(value: &Value) -> Vec<u8> {
    let digits = value.as_str().unwrap_or_default().trim_start_matches("0x");
    const_hex::decode(format!("{}{digits}", "0".repeat(digits.len() % 2))).expect("hex")
}

pub fn quantity(number: u64) -> Value {
    format!("{number:#x}").into()
}

/// Indexes a contract with 100 logs in 1,000,000 blocks through an endpoint that caps ranges, checks what is stored,
/// and counts the calls, less the polls of the head.
pub fn rare_contract_calls(cap: Option<u64>, timed_logs: bool) -> usize {
    let transactions = |number| u64::from(number % 10_000 == 7);
    let chain = Chain { transactions, timed_logs, ..Chain::new(1_000_100) };
    let proxy = Proxy::start(chain.clone());
    proxy.on_call(move |call, chain| match call.range().zip(cap) {
        Some(((first, last), cap)) if last - first >= cap => Err(refusal(-32602, "the block range is too wide")),
        _ => chain.answer(call),
    });
    let options = SourceOptions { to: Some(1_000_000), detail: Some(Detail::Logs), ..SourceOptions::default() };
    let mut source = Source::add(&[proxy.spec()], options).expect("a source");
    let filter = json!({"logs": [{"addresses": [TOKEN]}]}).to_string();
    source.filter(&filter).expect("a filter").start().ended().expect("the whole range");
    assert_eq!(source.logs(), chain.stored_logs(0, 1_000_000));
    proxy.calls("").iter().filter(|call| call.params[0] != "latest" && call.params[0] != "finalized").count()
}
