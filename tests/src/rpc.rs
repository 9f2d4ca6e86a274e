//! What the tests of sources share: chains to follow, a proxy that injects faults, and a source run in process.

mod anvil;
mod chain;
mod proxy;
mod source;

use std::sync::LazyLock;

use serde_json::Value;
use tokio::runtime::Runtime;

pub use anvil::Anvil;
pub use chain::{Chain, Finalized, TOKEN, TRANSFER};
pub use proxy::{Call, Outcome, Proxy, Reply, Upstream, refusal};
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
