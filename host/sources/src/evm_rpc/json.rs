//! The results of the JSON-RPC methods. Only what places a block or a log is required, since chains differ in the rest.

use bytes::Bytes;
use serde::Deserialize;
use weir_chain::follow;

use super::hex::{Data, Fixed, Hash, Quantity, Topics};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub number: Quantity,
    pub hash: Hash,
    pub parent_hash: Hash,
    pub timestamp: Quantity,
}

/// A header with what tells whether the block may have logs.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outline {
    pub number: Quantity,
    pub hash: Hash,
    pub parent_hash: Hash,
    pub timestamp: Quantity,
    #[serde(default)]
    pub logs_bloom: Data,
    pub transactions: Vec<Hash>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Block {
    pub number: Quantity,
    pub hash: Hash,
    pub parent_hash: Hash,
    pub timestamp: Quantity,
    pub transactions: Vec<Transaction>,
    pub size: Option<Quantity>,
    pub sha3_uncles: Option<Data>,
    pub miner: Option<Data>,
    pub state_root: Option<Data>,
    pub transactions_root: Option<Data>,
    pub receipts_root: Option<Data>,
    pub logs_bloom: Option<Data>,
    pub difficulty: Option<Data>,
    pub total_difficulty: Option<Data>,
    pub gas_limit: Option<Quantity>,
    pub gas_used: Option<Quantity>,
    pub extra_data: Option<Data>,
    pub mix_hash: Option<Data>,
    pub nonce: Option<Data>,
    pub base_fee_per_gas: Option<Data>,
    pub withdrawals_root: Option<Data>,
    pub blob_gas_used: Option<Quantity>,
    pub excess_blob_gas: Option<Quantity>,
    pub parent_beacon_block_root: Option<Data>,
    pub requests_hash: Option<Data>,
    pub uncles: Option<Vec<Data>>,
    pub withdrawals: Option<Vec<Withdrawal>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Withdrawal {
    pub index: Quantity,
    pub validator_index: Quantity,
    pub address: Data,
    pub amount: Quantity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Transaction {
    pub hash: Hash,
    pub transaction_index: Option<Quantity>,
    pub r#type: Quantity,
    pub from: Data,
    pub to: Data,
    pub nonce: Data,
    pub value: Data,
    pub input: Data,
    pub gas: Data,
    pub gas_price: Data,
    pub max_fee_per_gas: Data,
    pub max_priority_fee_per_gas: Data,
    pub max_fee_per_blob_gas: Data,
    pub v: Data,
    pub r: Data,
    pub s: Data,
    pub access_list: Option<Vec<Access>>,
    pub blob_versioned_hashes: Option<Vec<Data>>,
    pub authorization_list: Option<Vec<Authorization>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Access {
    pub address: Data,
    pub storage_keys: Option<Vec<Data>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Authorization {
    #[serde(alias = "chain_id")]
    pub chain_id: Data,
    pub address: Data,
    pub nonce: Data,
    pub y_parity: Data,
    pub r: Data,
    pub s: Data,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Receipt {
    pub block_hash: Option<Hash>,
    pub transaction_hash: Hash,
    pub transaction_index: Quantity,
    pub r#type: Quantity,
    pub from: Data,
    pub to: Data,
    pub status: Option<Quantity>,
    pub root: Data,
    pub gas_used: Quantity,
    pub cumulative_gas_used: Quantity,
    pub effective_gas_price: Data,
    pub blob_gas_used: Option<Quantity>,
    pub blob_gas_price: Data,
    pub contract_address: Data,
    pub logs_bloom: Data,
    pub logs: Option<Vec<Log>>,
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Log {
    pub address: Fixed<20>,
    pub topics: Topics,
    pub data: Data,
    pub block_number: Quantity,
    pub block_hash: Hash,
    /// Zero if the node does not say.
    #[serde(default)]
    pub block_timestamp: Quantity,
    pub transaction_hash: Option<Hash>,
    #[serde(default)]
    pub transaction_index: Quantity,
    #[serde(default)]
    pub log_index: Quantity,
    pub removed: Option<bool>,
}

pub fn micros(seconds: u64) -> i64 {
    i64::try_from(seconds).unwrap_or(i64::MAX).saturating_mul(1_000_000)
}

pub fn link(number: u64, hash: &[u8], parent: &[u8], seconds: u64) -> follow::Header {
    follow::Header {
        number,
        hash: Bytes::copy_from_slice(hash),
        parent: Bytes::copy_from_slice(parent),
        parent_number: number.saturating_sub(1),
        time: micros(seconds),
        final_number: None,
    }
}

impl Header {
    pub fn link(&self) -> follow::Header {
        link(self.number.0, &self.hash.0, &self.parent_hash.0, self.timestamp.0)
    }
}

impl Outline {
    pub fn header(&self) -> Header {
        Header { number: self.number, hash: self.hash, parent_hash: self.parent_hash, timestamp: self.timestamp }
    }

    pub fn has_bloom(&self) -> bool {
        self.logs_bloom.has_bits()
    }
}

impl Data {
    pub fn has_bits(&self) -> bool {
        self.0.iter().any(|byte| *byte != 0)
    }
}

impl Receipt {
    pub fn logs(&self) -> &[Log] {
        self.logs.as_deref().unwrap_or_default()
    }

    pub fn belongs_to(&self, block: Hash) -> bool {
        self.block_hash == Some(block) && self.logs().iter().all(|log| log.block_hash == block)
    }
}

/// Raises the indexes that repeat or fall, so that each is unique. Some chains restart them in every transaction.
pub fn renumber<'a>(logs: impl IntoIterator<Item = &'a mut Log>) {
    let mut next = 0;
    for log in logs {
        log.log_index.0 = log.log_index.0.max(next);
        next = log.log_index.0.saturating_add(1);
    }
}
