//! Turns a block and its receipts into `sf.ethereum.type.v2.Block`. What a provider leaves out stays absent.

use std::collections::HashSet;

use anyhow::Result;
use buffa::Message as _;
use buffa_types::google::protobuf::Timestamp;
use weir_chain::evm::Evm;
use weir_chain::evm::model::{self, BigInt, TransactionTraceStatus, block::DetailLevel};
use weir_chain::follow::{self, Body};
use weir_stream::Chain as _;

use super::hex::{Data, Quantity};
use super::json::{self, Block, Receipt, Transaction};

/// The `ver` of the blocks that weir makes.
pub const MODEL_VERSION: i32 = 4;

pub fn timestamp(seconds: u64) -> Timestamp {
    Timestamp { seconds: seconds.try_into().unwrap_or(i64::MAX), ..Timestamp::default() }
}

/// A block as the fork tree takes it.
pub fn stored(block: &model::Block) -> Result<(follow::Header, Body)> {
    let payload = block.encode_to_vec();
    let view = Evm.view(&payload)?;
    let header =
        json::link(block.number, &block.hash, &block.header.parent_hash, block.header.timestamp.seconds as u64);
    Ok((header, Body { payload: payload.into(), view }))
}

fn bytes(data: Option<Data>) -> Vec<u8> {
    data.unwrap_or_default().0
}

fn number(quantity: Option<Quantity>) -> u64 {
    quantity.unwrap_or_default().0
}

fn big(data: impl Into<Option<Data>>) -> Option<BigInt> {
    data.into().filter(|data| !data.0.is_empty()).map(|data| BigInt { bytes: data.0 })
}

fn list(items: Option<Vec<Data>>) -> Vec<Vec<u8>> {
    items.into_iter().flatten().map(|data| data.0).collect()
}

/// `receipts` are in the order of the transactions. Any more are the system's, and get a transaction each.
pub fn block(block: Block, mut receipts: Vec<Receipt>) -> model::Block {
    let mut indexes = HashSet::new();
    if !receipts.iter().flat_map(Receipt::logs).all(|log| indexes.insert(log.log_index)) {
        json::renumber(receipts.iter_mut().flat_map(|receipt| receipt.logs.iter_mut().flatten()));
    }
    let mut listed = block.transactions.into_iter();
    let mut ordinal = 0;
    let transaction_traces = (0..).zip(receipts).map(|(position, receipt)| {
        let transaction = listed.next().unwrap_or_else(|| unlisted(&receipt));
        trace(transaction, receipt, position, &mut ordinal)
    });
    let header = model::BlockHeader {
        number: block.number.0,
        hash: block.hash.0.into(),
        parent_hash: block.parent_hash.0.into(),
        timestamp: timestamp(block.timestamp.0).into(),
        uncle_hash: bytes(block.sha3_uncles),
        coinbase: bytes(block.miner),
        state_root: bytes(block.state_root),
        transactions_root: bytes(block.transactions_root),
        receipt_root: bytes(block.receipts_root),
        logs_bloom: bytes(block.logs_bloom),
        difficulty: big(block.difficulty).into(),
        total_difficulty: big(block.total_difficulty).into(),
        gas_limit: number(block.gas_limit),
        gas_used: number(block.gas_used),
        extra_data: bytes(block.extra_data),
        mix_hash: bytes(block.mix_hash),
        nonce: block.nonce.unwrap_or_default().low(),
        base_fee_per_gas: big(block.base_fee_per_gas).into(),
        withdrawals_root: bytes(block.withdrawals_root),
        blob_gas_used: block.blob_gas_used.map(|gas| gas.0),
        excess_blob_gas: block.excess_blob_gas.map(|gas| gas.0),
        parent_beacon_root: block.parent_beacon_block_root.map(|root| root.0),
        requests_hash: block.requests_hash.map(|hash| hash.0),
        ..Default::default()
    };
    let withdrawals = block.withdrawals.into_iter().flatten().map(|withdrawal| model::Withdrawal {
        index: withdrawal.index.0,
        validator_index: withdrawal.validator_index.0,
        address: withdrawal.address.0,
        amount: withdrawal.amount.0,
    });
    model::Block {
        ver: MODEL_VERSION,
        detail_level: DetailLevel::DETAILLEVEL_BASE.into(),
        number: block.number.0,
        hash: block.hash.0.into(),
        size: number(block.size),
        header: header.into(),
        uncles: list(block.uncles).into_iter().map(|hash| model::BlockHeader { hash, ..Default::default() }).collect(),
        transaction_traces: transaction_traces.collect(),
        withdrawals: withdrawals.collect(),
        ..Default::default()
    }
}

fn unlisted(receipt: &Receipt) -> Transaction {
    Transaction {
        hash: receipt.transaction_hash,
        transaction_index: Some(receipt.transaction_index),
        r#type: receipt.r#type,
        from: receipt.from.clone(),
        to: receipt.to.clone(),
        ..Transaction::default()
    }
}

fn trace(transaction: Transaction, receipt: Receipt, position: u64, ordinal: &mut u64) -> model::TransactionTrace {
    let mut next_ordinal = || {
        *ordinal += 1;
        *ordinal
    };
    let begin_ordinal = next_ordinal();
    let logs = (0..).zip(receipt.logs.into_iter().flatten()).map(|(index, log)| model::Log {
        address: log.address.0.into(),
        topics: log.topics.as_slice().iter().map(Vec::from).collect(),
        data: log.data.0,
        index,
        block_index: log.log_index.0 as u32,
        ordinal: next_ordinal(),
    });
    let outcome = model::TransactionReceipt {
        state_root: receipt.root.0,
        cumulative_gas_used: receipt.cumulative_gas_used.0,
        logs_bloom: receipt.logs_bloom.0,
        logs: logs.collect(),
        blob_gas_used: receipt.blob_gas_used.map(|gas| gas.0),
        blob_gas_price: big(receipt.blob_gas_price).into(),
        ..Default::default()
    };
    let status = match receipt.status {
        None => TransactionTraceStatus::UNKNOWN,
        Some(Quantity(1)) => TransactionTraceStatus::SUCCEEDED,
        Some(_) => TransactionTraceStatus::FAILED,
    };
    let access_list = transaction
        .access_list
        .into_iter()
        .flatten()
        .map(|access| model::AccessTuple { address: access.address.0, storage_keys: list(access.storage_keys) });
    let authorizations = transaction.authorization_list.into_iter().flatten().map(|it| model::SetCodeAuthorization {
        chain_id: it.chain_id.0,
        address: it.address.0,
        nonce: it.nonce.low(),
        v: it.y_parity.low() as u32,
        r: it.r.0,
        s: it.s.0,
        ..Default::default()
    });
    let blob_hashes = list(transaction.blob_versioned_hashes);
    model::TransactionTrace {
        hash: transaction.hash.0.into(),
        index: transaction.transaction_index.map_or(position, |index| index.0) as u32,
        r#type: (transaction.r#type.0 as i32).into(),
        from: transaction.from.0,
        to: if transaction.to.0.is_empty() { receipt.contract_address.0 } else { transaction.to.0 },
        nonce: transaction.nonce.low(),
        value: big(transaction.value).into(),
        input: transaction.input.0,
        gas_limit: transaction.gas.low(),
        gas_used: receipt.gas_used.0,
        gas_price: big(transaction.gas_price).or(big(receipt.effective_gas_price)).into(),
        max_fee_per_gas: big(transaction.max_fee_per_gas).into(),
        max_priority_fee_per_gas: big(transaction.max_priority_fee_per_gas).into(),
        v: transaction.v.0,
        r: transaction.r.0,
        s: transaction.s.0,
        access_list: access_list.collect(),
        blob_gas: outcome.blob_gas_used.filter(|_| !blob_hashes.is_empty()),
        blob_gas_fee_cap: big(transaction.max_fee_per_blob_gas).into(),
        blob_hashes,
        set_code_authorizations: authorizations.collect(),
        status: status.into(),
        receipt: outcome.into(),
        begin_ordinal,
        end_ordinal: next_ordinal(),
        ..Default::default()
    }
}
