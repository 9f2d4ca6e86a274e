//! Polygon's own transactions and logs, arranged as its RPC shows them.

use alloy_primitives::{Bloom, BloomInput, hex, keccak256};
use weir_chain::evm::model::{Block, Call, CallType, Log, TransactionTrace};

const SYSTEM: [u8; 20] = hex!("fffffffffffffffffffffffffffffffffffffffe");
const VALIDATORS: [u8; 20] = hex!("0000000000000000000000000000000000001000");
const STATE_SYNC: [u8; 20] = hex!("0000000000000000000000000000000000001001");
const FEES: [u8; 20] = hex!("0000000000000000000000000000000000001010");
const FEE_TOPIC: [u8; 32] = hex!("4dfe1bbbcf077ddc3e01291eea2d5c70c2b422b415d95645b9adcfd678cb1d63");

/// Whether a call's log reaches the receipt. The log of a fee outlives a failure.
pub fn survives(call_is_reverted: bool, log: &Log) -> bool {
    !call_is_reverted || (log.address == FEES && log.topics.len() == 4 && log.topics[0] == FEE_TOPIC)
}

/// Moves the system transactions to the end, with the state syncs merged into one. Returns how many there are.
pub fn gather_system_transactions(block: &mut Block) -> usize {
    let transactions = &mut block.transaction_traces;
    let mut extract = |to: [u8; 20]| transactions.extract_if(.., |it| it.from == SYSTEM && it.to == to).collect();
    let (syncs, validators): (Vec<_>, Vec<_>) = (extract(STATE_SYNC), extract(VALIDATORS));
    let ordinary = transactions.len();
    let mut index = transactions.iter().map(|it| it.index.saturating_add(1)).max().unwrap_or(0);
    let hash = keccak256([b"matic-bor-receipt-", &block.number.to_be_bytes()[..], &block.hash].concat());
    let merged = (!syncs.is_empty()).then(|| merge(syncs, hash.to_vec()));
    for transaction in merged.into_iter().chain(validators) {
        transactions.push(TransactionTrace { index, ..transaction });
        index = index.saturating_add(1);
    }
    transactions.len() - ordinary
}

fn merge(parts: Vec<TransactionTrace>, hash: Vec<u8>) -> TransactionTrace {
    let all_calls = || parts.iter().flat_map(|part| &part.calls);
    let root = Call {
        index: 1,
        call_type: CallType::CALL.into(),
        caller: vec![0; 20],
        address: vec![0; 20],
        begin_ordinal: all_calls().map(|call| call.begin_ordinal).min().unwrap_or(0),
        end_ordinal: all_calls().map(|call| call.end_ordinal).max().unwrap_or(0),
        ..Call::default()
    };
    let mut merged = TransactionTrace {
        hash,
        from: vec![0; 20],
        to: vec![0; 20],
        begin_ordinal: parts.iter().map(|part| part.begin_ordinal).min().unwrap_or(0),
        end_ordinal: parts.iter().map(|part| part.end_ordinal).max().unwrap_or(0),
        calls: vec![root],
        ..TransactionTrace::default()
    };
    let receipt = merged.receipt.get_or_insert_default();
    for part in parts {
        let (placed, first_log) = (merged.calls.len() as u32, receipt.logs.len());
        for mut call in part.calls {
            receipt.logs.extend(call.logs.iter().filter(|log| survives(call.state_reverted, log)).cloned());
            call.index += placed;
            call.depth += 1;
            call.parent_index = if call.parent_index == 0 { 1 } else { call.parent_index + placed };
            merged.calls.push(call);
        }
        receipt.logs[first_log..].sort_by_key(|log| log.block_index);
    }
    let mut bloom = Bloom::ZERO;
    for value in receipt.logs.iter().flat_map(|log| log.topics.iter().chain([&log.address])) {
        bloom.accrue(BloomInput::Raw(value));
    }
    receipt.logs_bloom = bloom.to_vec();
    merged
}
