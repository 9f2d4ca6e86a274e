//! Made-up blocks.

use alloy_primitives::{Address, B256, Bytes, U256, keccak256};
use alloy_sol_types::SolEvent;
use weir_abi::evm::{self as flat, Builder, NO_ROW, Optional};
use zerocopy::FromZeros;

use crate::Result;
use crate::chain::Selection;
use crate::evm::Block;

pub(super) fn hash(number: u64) -> B256 {
    keccak256(number.to_be_bytes())
}

pub(super) fn seconds(number: u64) -> u64 {
    number * 12
}

/// A block for [`Test`](super::Test). Its time is 12 seconds for each unit of its number.
#[derive(Debug, Clone)]
pub struct TestBlock {
    pub(super) number: u64,
    transactions: Vec<TestTransaction>,
    logs: Vec<TestLog>,
    changes: Vec<flat::Change>,
}

/// A transaction of a [`TestBlock`].
#[derive(Debug, Clone, Default)]
pub struct TestTransaction {
    /// Its sender.
    pub from: Address,
    /// Its recipient.
    pub to: Option<Address>,
    /// The wei that it sends.
    pub value: U256,
    /// Its calldata.
    pub input: Bytes,
    /// Whether it failed.
    pub failed: bool,
}

#[derive(Debug, Clone)]
struct TestLog {
    transaction: usize,
    address: Address,
    topics: Vec<B256>,
    data: Vec<u8>,
}

impl TestBlock {
    /// An empty block.
    pub fn new(number: u64) -> Self {
        Self { number, transactions: Vec::new(), logs: Vec::new(), changes: Vec::new() }
    }

    /// Adds a transaction with its own call. The logs added next belong to it.
    pub fn transaction(mut self, transaction: TestTransaction) -> Self {
        self.transactions.push(transaction);
        self
    }

    /// Adds an event that `contract` emits.
    pub fn event(self, contract: Address, event: &impl SolEvent) -> Self {
        let log = event.encode_log_data();
        self.log(contract, log.topics(), &log.data)
    }

    /// Adds a log of any shape, with up to four topics.
    pub fn log(mut self, contract: Address, topics: &[B256], data: &[u8]) -> Self {
        assert!(topics.len() <= 4, "a log has at most four topics");
        if self.transactions.is_empty() {
            self.transactions.push(TestTransaction::default());
        }
        let transaction = self.transactions.len() - 1;
        self.logs.push(TestLog { transaction, address: contract, topics: topics.into(), data: data.into() });
        self
    }

    /// Adds a write to a storage slot.
    pub fn storage_change(mut self, contract: Address, slot: B256, old: U256, new: U256) -> Self {
        self.changes.push(flat::Change {
            kind: flat::Change::STORAGE,
            address: contract.into(),
            key: slot.0,
            old: old.to_be_bytes(),
            new: new.to_be_bytes(),
            transaction_row: NO_ROW.into(),
            ..flat::Change::new_zeroed()
        });
        self
    }

    /// What the host would send for these filters, if anything.
    pub(super) fn select(&self, selection: &Selection<'_>) -> Result<Option<Vec<u8>>> {
        let transactions = vec![true; self.transactions.len()];
        let all = Matched { logs: vec![true; self.logs.len()], calls: transactions.clone(), transactions };
        Block::with(&self.encode(&all, selection), |block| {
            let matched = Matched {
                transactions: block
                    .transactions()
                    .map(|t| selection.transactions.iter().any(|f| f.matches(t)))
                    .collect(),
                logs: block.logs().map(|log| selection.logs.iter().any(|f| f.matches(log))).collect(),
                calls: block.all_calls().map(|call| selection.calls.iter().any(|f| f.matches(call))).collect(),
            };
            let has_match =
                [&matched.transactions, &matched.logs, &matched.calls].iter().any(|rows| rows.contains(&true));
            let has_step = selection.every_block || has_match || block.changes().next().is_some();
            Ok(has_step.then(|| self.encode(&matched, selection)))
        })
    }

    fn encode(&self, matched: &Matched, selection: &Selection<'_>) -> Vec<u8> {
        let mut builder = Builder::default();
        for (position, transaction) in self.transactions.iter().enumerate() {
            let mut logs = self.logs.iter().zip(0u32..).collect::<Vec<_>>();
            logs.retain(|(log, index)| log.transaction == position && matched.logs[*index as usize]);
            let mut row = flat::Transaction::new_zeroed();
            row.hash = keccak256([self.number, position as u64].map(u64::to_be_bytes).concat()).0;
            row.index = (position as u32).into();
            row.status = if transaction.failed { 2 } else { 1 };
            row.matched = matched.transactions[position].into();
            row.from = transaction.from.into();
            row.to = Optional::new(transaction.to.map(Into::into));
            row.value = transaction.value.to_be_bytes();
            row.input = builder.store(&transaction.input);
            let is_for_logs = selection.log_transactions && !logs.is_empty();
            let is_sent = is_for_logs || matched.transactions[position] || matched.calls[position];
            let row_number = if is_sent { builder.push(&row) } else { NO_ROW };
            if matched.calls[position] {
                builder.push(&own_call(&row, row_number));
            }
            for (log, index) in logs {
                let flat = flat::Log {
                    address: log.address.into(),
                    topic_count: log.topics.len() as u8,
                    topics: std::array::from_fn(|position| log.topics.get(position).copied().unwrap_or_default().0),
                    data: builder.store(&log.data),
                    index: index.into(),
                    transaction_index: row.index,
                    transaction_hash: row.hash,
                    transaction_row: if is_for_logs { row_number } else { NO_ROW }.into(),
                };
                builder.push(&flat);
            }
        }
        for change in self.changes.iter().filter(|_| selection.changes) {
            builder.push(change);
        }
        let mut header = flat::Header::new_zeroed();
        header.number = self.number.into();
        header.timestamp = seconds(self.number).into();
        header.hash = hash(self.number).0;
        header.parent_hash = hash(self.number.wrapping_sub(1)).0;
        builder.finish(header)
    }
}

/// Which rows the filters match. Each transaction has one call.
struct Matched {
    transactions: Vec<bool>,
    logs: Vec<bool>,
    calls: Vec<bool>,
}

fn own_call(transaction: &flat::Transaction, row: u32) -> flat::Call {
    let failed = (transaction.status != 1).into();
    flat::Call {
        transaction_row: row.into(),
        index: 1.into(),
        kind: 1,
        failed,
        reverted: failed,
        caller: transaction.from,
        address: transaction.to.value,
        value: transaction.value,
        input: transaction.input,
        ..flat::Call::new_zeroed()
    }
}
