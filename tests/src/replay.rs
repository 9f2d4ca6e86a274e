//! `replay-rpc`: a long chain made of recorded mainnet blocks, with its right answers.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{Process, shared, succeed};

const RECORDINGS: &str = "11058184 11098450 15573637 15753009 17053184 18000000 19433902 19433903";

pub struct Replay {
    pub url: String,
    _process: Process,
}

fn command(blocks: u64) -> Option<Command> {
    let mut command = Command::new("python3");
    command.arg(shared("tools/replay-rpc")?).arg(shared("data/rpc/ethereum")?).args(RECORDINGS.split(' '));
    command.args(["--blocks", &blocks.to_string(), "--lifetime", "3600"]);
    Some(command)
}

impl Replay {
    /// Serves blocks 0 to `head`. The last 64 are not final.
    pub fn start(head: u64) -> Option<Self> {
        let mut process = Process::spawn(command(head)?.stdout(Stdio::piped()));
        let mut url = String::new();
        BufReader::new(process.0.stdout.as_mut()?).read_line(&mut url).expect("the server's URL");
        Some(Self { url: url.trim().into(), _process: process })
    }

    /// `transfers`, `value_sum`, `pairs` and `balances_sha256` for blocks 1 to `last`.
    pub fn expect(last: u64) -> Option<Value> {
        Some(serde_json::from_str(&succeed(command(last)?.arg("--expect"))).expect("JSON answers"))
    }

    pub fn spec(&self) -> String {
        format!("evm-rpc:{}", self.url)
    }
}
