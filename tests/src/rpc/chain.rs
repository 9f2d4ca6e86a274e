//! A chain that is computed as it is asked for, so that it can be a million blocks long, fork, and skip heights.

use serde_json::{Value, json};

use super::{Call, Outcome, StoredLog, Upstream, bytes, number, quantity, refusal};

pub const TRANSFER: &str = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef";
/// Emits the first log of each block. Every later one has an address of its own.
pub const TOKEN: &str = "0x00000000000000000000000000000000000000a0";

#[derive(Clone, Copy)]
pub enum Finalized {
    Behind(u64),
    At(u64),
    Unsupported,
}

#[derive(Clone)]
pub struct Chain {
    pub id: u64,
    /// Chains with different seeds share no hash.
    pub seed: u64,
    pub head: u64,
    pub finalized: Finalized,
    /// The first height of each branch, oldest first.
    pub forks: Vec<u64>,
    pub skipped: Vec<u64>,
    /// How many transactions a block has. Each has one log.
    pub transactions: fn(u64) -> u64,
    /// Whether logs carry `blockTimestamp`.
    pub timed_logs: bool,
}

impl Chain {
    pub fn new(head: u64) -> Self {
        let transactions = |number| number % 4;
        let finalized = Finalized::Behind(64);
        Self { id: 1, seed: 1, head, finalized, forks: Vec::new(), skipped: Vec::new(), transactions, timed_logs: true }
    }

    /// Replaces the blocks from `first` on with a branch that ends at `head`.
    pub fn fork(&mut self, first: u64, head: u64) {
        self.forks.push(first);
        self.head = head;
    }

    /// The same chain on a node that has got this far.
    pub fn at(&self, head: u64) -> Self {
        Self { head, ..self.clone() }
    }

    pub fn hash(&self, number: u64) -> String {
        self.id_of(number, u64::MAX)
    }

    /// The heights in a range that have a block.
    pub fn heights(&self, first: u64, last: u64) -> impl DoubleEndedIterator<Item = u64> {
        (first..=last.min(self.head)).filter(|number| !self.skipped.contains(number))
    }

    /// Every log in a range, as a source should store it.
    pub fn stored_logs(&self, first: u64, last: u64) -> Vec<StoredLog> {
        let logs = self.heights(first, last).flat_map(|number| self.logs(number));
        logs.map(|log| StoredLog::of_json(&log, timestamp(number(&log["blockNumber"])))).collect()
    }

    /// Hashes spell out their place, so that no index is needed to find them.
    fn id_of(&self, number: u64, transaction: u64) -> String {
        let branch = self.forks.iter().rposition(|first| *first <= number).map_or(0, |index| index + 1);
        format!("0x{:016x}{branch:016x}{number:016x}{transaction:016x}", self.seed)
    }

    /// The block and the transaction of a canonical hash.
    fn place(&self, hash: &str) -> Option<(u64, u64)> {
        let part = |at: usize| u64::from_str_radix(hash.get(at..at + 16)?, 16).ok();
        let (number, transaction) = (part(34)?, part(50)?);
        (number <= self.head && self.id_of(number, transaction) == hash).then_some((number, transaction))
    }

    fn find(&self, name: &Value) -> Result<Option<u64>, Value> {
        let found = match (name.as_str().unwrap_or_default(), self.finalized) {
            ("latest", _) => self.heights(0, self.head).next_back(),
            ("finalized", Finalized::Behind(depth)) => self.heights(0, self.head.saturating_sub(depth)).next_back(),
            ("finalized", Finalized::At(number)) => Some(number),
            ("finalized", Finalized::Unsupported) => return Err(refusal(-32602, "invalid block tag")),
            (hash, _) if hash.len() == 66 => self.place(hash).map(|(number, _)| number),
            _ if self.skipped.contains(&number(name)) => return Err(refusal(12, "requested epoch was a null round")),
            _ => Some(number(name)).filter(|number| *number <= self.head),
        };
        Ok(found)
    }

    fn logs(&self, number: u64) -> impl Iterator<Item = Value> {
        (0..(self.transactions)(number)).map(move |index| self.log(number, index))
    }

    fn log(&self, number: u64, index: u64) -> Value {
        let hash = self.id_of(number, index);
        let mut log = json!({
            "address": format!("0x{:040x}", 0xa0 + index),
            "topics": [TRANSFER, format!("0x{:064x}", number % 5), format!("0x{:064x}", number % 7)],
            "data": hash,
            "blockNumber": quantity(number),
            "blockHash": self.hash(number),
            "transactionHash": hash,
            "transactionIndex": quantity(index),
            "logIndex": quantity(index),
            "removed": false,
        });
        if self.timed_logs {
            log["blockTimestamp"] = quantity(timestamp(number));
        }
        log
    }

    fn receipt(&self, number: u64, index: u64) -> Value {
        json!({
            "blockHash": self.hash(number),
            "blockNumber": quantity(number),
            "transactionHash": self.id_of(number, index),
            "transactionIndex": quantity(index),
            "status": "0x1",
            "gasUsed": "0x5208",
            "logs": [self.log(number, index)],
        })
    }

    fn block(&self, number: u64, full: bool) -> Value {
        let count = (self.transactions)(number);
        let transaction = |index| match self.id_of(number, index) {
            hash if full => json!({
                "hash": hash, "transactionIndex": quantity(index), "type": "0x2", "from": TOKEN, "to": TOKEN,
                "nonce": "0x1", "value": "0x0", "input": "0x", "gas": "0x5208", "maxFeePerGas": "0x7", "v": "0x1",
            }),
            hash => hash.into(),
        };
        let parent = (0..number).rfind(|height| !self.skipped.contains(height));
        json!({
            "number": quantity(number),
            "hash": self.hash(number),
            "parentHash": parent.map_or_else(|| format!("0x{:064x}", 0), |parent| self.hash(parent)),
            "timestamp": quantity(timestamp(number)),
            "logsBloom": format!("0x{count:0512x}"),
            "size": "0x100",
            "transactions": (0..count).map(transaction).collect::<Vec<_>>(),
        })
    }

    /// As a node that is behind does, this answers for the blocks it has and says nothing of the rest.
    fn filtered_logs(&self, filter: &Value) -> Value {
        let (first, last) = match filter["blockHash"].as_str() {
            Some(hash) => self.place(hash).map_or((1, 0), |(number, _)| (number, number)),
            None => (number(&filter["fromBlock"]), number(&filter["toBlock"])),
        };
        let takes = |list: &Value, value: &Value| list.as_array().is_none_or(|list| list.contains(value));
        let matches = |log: &Value| {
            takes(&filter["address"], &log["address"])
                && (0..4).all(|position| takes(&filter["topics"][position], &log["topics"][position]))
        };
        self.heights(first, last).flat_map(|number| self.logs(number)).filter(matches).collect()
    }
}

fn timestamp(number: u64) -> u64 {
    1_700_000_000 + 12 * number
}

impl Upstream for Chain {
    fn answer(&self, call: &Call) -> Outcome {
        let subject = &call.params[0];
        let receipts = |number| (0..(self.transactions)(number)).map(|index| self.receipt(number, index)).collect();
        let result = match call.method.as_str() {
            "eth_chainId" => Some(quantity(self.id)),
            "eth_blockNumber" => Some(quantity(self.head)),
            "eth_getBlockByNumber" | "eth_getBlockByHash" => {
                self.find(subject)?.map(|number| self.block(number, call.params[1] == true))
            }
            "eth_getBlockReceipts" => self.find(subject)?.map(receipts),
            "eth_getTransactionReceipt" => {
                self.place(subject.as_str().unwrap_or_default()).map(|(number, index)| self.receipt(number, index))
            }
            "eth_getLogs" => Some(self.filtered_logs(subject)),
            // Every contract echoes its input.
            "eth_call" => match self.find(&call.params[1]["blockHash"])? {
                Some(_) => Some(const_hex::encode_prefixed(bytes(&subject["data"])).into()),
                None => return Err(refusal(-32000, "header for hash not found")),
            },
            _ => return Err(refusal(-32601, "the method does not exist")),
        };
        Ok(result.unwrap_or_default())
    }
}
