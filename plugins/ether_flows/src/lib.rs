//! Ether moved by calls at any depth, and the balances that result. No log shows these, so it needs traces.

use weir_sdk::evm::{CallKind, Changed};
use weir_sdk::prelude::*;

#[derive(Row)]
struct Payments {
    tx_hash: B256,
    call_index: u32,
    from: Address,
    to: Address,
    value: U256,
}

#[derive(Row)]
#[row(key(account))]
struct Balances {
    account: Address,
    balance: U256,
}

#[weir_sdk::plugin]
fn ether_flows(plugin: &mut Plugin) {
    plugin.table::<Payments>().table::<Balances>();
    let chain = plugin.chain();
    chain.on_call(|call, cx| {
        // A delegate call shows its parent's value, and moves none.
        if call.value().is_zero() || !matches!(call.kind(), CallKind::Call | CallKind::Create) {
            return Ok(());
        }
        cx.emit(&Payments {
            tx_hash: call.transaction().hash(),
            call_index: call.index(),
            from: call.caller(),
            to: call.address(),
            value: call.value(),
        })
    });
    chain.on_change(|change, cx| match change.what() {
        Changed::Balance(_) => cx.emit(&Balances { account: change.address(), balance: change.new_value() }),
        _ => Ok(()),
    });
}
