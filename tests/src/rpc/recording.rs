//! A node that has only some recorded blocks, the last of which is its head.

use std::fs::File;
use std::ops::RangeInclusive;
use std::path::Path;

use flate2::read::GzDecoder;
use serde_json::Value;

use super::{Call, Outcome, Upstream, refusal};

/// Each is `{"block": …, "receipts": […]}`.
pub struct Recording(pub Vec<Value>);

impl Recording {
    /// Reads `NUMBER.json.gz` for each number.
    pub fn read(folder: &Path, numbers: RangeInclusive<u64>) -> Self {
        let read = |number| {
            let file = File::open(folder.join(format!("{number}.json.gz"))).expect("a recording");
            serde_json::from_str(&std::io::read_to_string(GzDecoder::new(file)).expect("gzip")).expect("JSON")
        };
        Self(numbers.map(read).collect())
    }

    /// The logs of one of the blocks.
    pub fn logs(recorded: &Value) -> impl Iterator<Item = &Value> {
        let receipts = recorded["receipts"].as_array().into_iter().flatten();
        receipts.filter_map(|receipt| receipt["logs"].as_array()).flatten()
    }
}

impl Upstream for Recording {
    fn answer(&self, call: &Call) -> Outcome {
        let subject = call.params[0].get("blockHash").unwrap_or(&call.params[0]);
        let found = match subject.as_str() {
            Some("latest" | "finalized") => self.0.last(),
            _ => self.0.iter().find(|it| [&it["block"]["number"], &it["block"]["hash"]].contains(&subject)),
        };
        match (call.method.as_str(), found) {
            ("eth_chainId", _) => Ok("0x1".into()),
            ("eth_getBlockByNumber" | "eth_getBlockByHash", Some(found)) => {
                let mut block = found["block"].clone();
                let transactions = block["transactions"].as_array_mut().filter(|_| call.params[1] == false);
                for transaction in transactions.into_iter().flatten() {
                    *transaction = transaction["hash"].take();
                }
                Ok(block)
            }
            ("eth_getBlockReceipts", Some(found)) => Ok(found["receipts"].clone()),
            ("eth_getLogs", Some(found)) => Ok(Self::logs(found).cloned().collect()),
            ("eth_getBlockByNumber" | "eth_getBlockByHash" | "eth_getBlockReceipts", None) => Ok(Value::Null),
            _ => Err(refusal(-32601, "the method does not exist")),
        }
    }
}
