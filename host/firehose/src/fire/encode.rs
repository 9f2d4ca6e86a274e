//! Encodes an assembled block, the same way every time.
//!
//! The generated code writes a map in random order, so calls are encoded apart and their preimages sorted.

use std::collections::BTreeMap;
use std::mem::take;

use buffa::Message;
use weir_abi::wire::{Field, put_field};
use weir_chain::evm::model::{Block, Call, TransactionTrace};

const BLOCK_TRANSACTIONS: u32 = 10;
const BLOCK_SYSTEM_CALLS: u32 = 21;
const TRANSACTION_CALLS: u32 = 32;
const CALL_PREIMAGES: u32 = 20;

pub fn block(mut block: Block) -> Vec<u8> {
    let (transactions, system_calls) = (take(&mut block.transaction_traces), take(&mut block.system_calls));
    let out = with(block.encode_to_vec(), BLOCK_TRANSACTIONS, transactions.into_iter().map(transaction));
    with(out, BLOCK_SYSTEM_CALLS, system_calls.into_iter().map(call))
}

fn transaction(mut transaction: TransactionTrace) -> Vec<u8> {
    let calls = take(&mut transaction.calls);
    with(transaction.encode_to_vec(), TRANSACTION_CALLS, calls.into_iter().map(call))
}

fn call(mut call: Call) -> Vec<u8> {
    let preimages: BTreeMap<String, String> = call.keccak_preimages.drain().collect();
    let entry = |(hash, preimage): (String, String)| with(with(Vec::new(), 1, [hash]), 2, [preimage]);
    with(call.encode_to_vec(), CALL_PREIMAGES, preimages.into_iter().map(entry))
}

/// Adds the entries of a repeated field to an encoded message.
fn with(mut message: Vec<u8>, number: u32, entries: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    for entry in entries {
        put_field(&mut message, number, Field::Bytes(entry.as_ref()));
    }
    message
}
