//! The ERC-20 jobs in the Substreams manner, at its best: each whole block is copied into the
//! instance and decoded there with lazy views, and each balance takes a get and a set.
//!
//! `--param job=transfers` or `job=balances`. The rows are those of the two examples, byte for byte.
#![cfg(target_family = "wasm")]

use foldhash::fast::FixedState;
use indexmap::IndexMap;
use substreams_ethereum_core::buffa::LazyMessageView;
use substreams_ethereum_core::pb::eth::v2::__buffa::lazy_view::BlockLazyView;
use weir_sdk::prelude::*;
use weir_sdk::state::Amount;

const TRANSFER: B256 = b256!("ddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef");
const BALANCES: Map<(Address, Address), BigInt> = Map::new("balances");

#[derive(Row)]
#[row(unique(block_number, log_index))]
struct Transfers {
    block_number: u64,
    log_index: u32,
    timestamp: Timestamp,
    tx_hash: B256,
    token: Address,
    from: Address,
    to: Address,
    value: U256,
}

#[derive(Row)]
#[row(key(token, holder))]
struct Balances {
    token: Address,
    holder: Address,
    balance: BigInt,
}

fn each_transfer(payload: &[u8], timestamp: Timestamp, mut take: impl FnMut(Transfers) -> Result) -> Result {
    let Ok(block) = BlockLazyView::decode_lazy(payload) else { bail!("the block is malformed") };
    for transaction in block.transactions() {
        for log in transaction.receipt().iter().flat_map(|receipt| receipt.logs.iter()).flatten() {
            if let ([topic, from, to], Ok(value)) = (&log.topics[..], <[u8; 32]>::try_from(log.data))
                && *topic == TRANSFER
            {
                take(Transfers {
                    block_number: block.number,
                    log_index: log.block_index,
                    timestamp,
                    tx_hash: B256::from_slice(transaction.hash),
                    token: Address::from_slice(log.address),
                    from: Address::from_slice(&from[12..]),
                    to: Address::from_slice(&to[12..]),
                    value: U256::from_be_bytes(value),
                })?;
            }
        }
    }
    Ok(())
}

fn balances(payload: &[u8], cx: &mut Context<'_>) -> Result {
    let mut changes: IndexMap<_, BigInt, _> = IndexMap::with_capacity_and_hasher(512, FixedState::default());
    each_transfer(payload, cx.time(), |Transfers { token, from, to, value, .. }| {
        *changes.entry((token, from)).or_default() -= value.to_bigint();
        *changes.entry((token, to)).or_default() += value.to_bigint();
        Ok(())
    })?;
    for (key @ (token, holder), change) in changes {
        let balance = BALANCES.get(&key)?.unwrap_or_default() + change;
        BALANCES.set(&key, &balance);
        cx.emit(&Balances { token, holder, balance })?;
    }
    Ok(())
}

#[weir_sdk::plugin]
fn baseline(plugin: &mut Plugin) {
    const BLOCK: &str = "sf.ethereum.type.v2.Block";
    if plugin.param::<String>("job").get().is_ok_and(|job| job == "balances") {
        plugin.table::<Balances>().chain().on_payload(BLOCK, balances);
    } else {
        plugin
            .table::<Transfers>()
            .chain()
            .on_payload(BLOCK, |payload, cx| each_transfer(payload, cx.time(), |row| cx.emit(&row)));
    }
}
