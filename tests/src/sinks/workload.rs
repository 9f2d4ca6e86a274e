//! The jobs that weir is compared with other indexers on, and reading their results back.

use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Postgres, Readers};
use crate::rpc::TRANSFER;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// Every ERC-20 transfer, to PostgreSQL.
    Transfers,
    /// Each holder's balance, to PostgreSQL.
    Balances,
    /// Every log, to Parquet.
    Parquet,
}

impl Workload {
    pub const ALL: [Self; 3] = [Self::Transfers, Self::Balances, Self::Parquet];

    pub fn name(self) -> &'static str {
        ["transfers", "balances", "parquet"][self as usize]
    }

    pub fn plugin(self) -> &'static str {
        ["erc20_transfers", "erc20_balances", "logs"][self as usize]
    }

    /// Two of the answers that `replay-rpc --expect` gives, from the database `postgres` or from `folder/out`.
    pub fn summarize(self, server: &Postgres, readers: &Readers, folder: &Path) -> [(&'static str, Value); 2] {
        let count_and_sum = match self {
            Self::Transfers => server.sql("postgres", "SELECT count(*), sum(value) FROM transfers"),
            Self::Balances => {
                let line = "format('0x%s 0x%s %s', encode(token, 'hex'), encode(holder, 'hex'), balance)";
                let lines = server.sql("postgres", &format!("SELECT {line} FROM balances ORDER BY 1")) + "\n";
                let digest = const_hex::encode(Sha256::digest(&lines));
                return [("pairs", json!(lines.lines().count())), ("balances_sha256", json!(digest))];
            }
            Self::Parquet => {
                let rows = "zip(*pq.read_table('out/logs', columns=['topics', 'data']).to_pydict().values())";
                let is_transfer = format!("len(t) == 3 and t[0].hex() == '{}' and len(d) == 32", &TRANSFER[2..]);
                let values = format!("[int.from_bytes(d, 'big') for t, d in {rows} if {is_transfer}]");
                readers.python(folder, &format!("values = {values}\nprint(len(values), sum(values), sep='|')"))
            }
        };
        let (count, sum) = count_and_sum.split_once('|').expect("two cells");
        [("transfers", json!(count.parse::<u64>().expect("a count"))), ("value_sum", json!(sum))]
    }
}
