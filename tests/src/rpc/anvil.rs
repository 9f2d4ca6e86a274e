//! A real anvil, with Uniswap's own V2 contracts to deploy on it.

use std::process::{Command, Stdio};

use alloy_primitives::keccak256;
use serde_json::{Value, json};

use super::{Call, Outcome, Upstream, number};
use crate::{Process, free_port, tool, wait_for};

/// The first of anvil's own accounts.
const SENDER: &str = "0xf39fd6e51aad88f6f4ce6ab8827279cfffb92266";

pub struct Anvil {
    pub url: String,
    contracts: std::path::PathBuf,
    http: reqwest::blocking::Client,
    _process: Process,
}

impl Anvil {
    /// Mines only when told to. `finalized` is 16 blocks behind the head.
    pub fn start() -> Option<Self> {
        let (port, contracts) = (free_port().to_string(), tool("uniswap-v2-contracts")?);
        let mut command = Command::new(tool("anvil")?);
        command.args(["--host", "127.0.0.1", "--port", &port, "--no-mining", "--order", "fifo"]);
        let process = Process::spawn(command.args(["--slots-in-an-epoch", "8", "--quiet"]).stdout(Stdio::null()));
        wait_for("anvil to listen", || std::net::TcpStream::connect(format!("127.0.0.1:{port}")).ok());
        Some(Self { url: format!("http://127.0.0.1:{port}"), contracts, http: Default::default(), _process: process })
    }

    pub fn spec(&self) -> String {
        format!("evm-rpc:{}", self.url)
    }

    #[track_caller]
    pub fn ask(&self, method: &str, params: Value) -> Value {
        let outcome = self.answer(&Call { id: 1.into(), method: method.into(), params });
        outcome.unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    /// Mines what has been sent into one block and then empty ones, and returns the head.
    pub fn mine(&self, blocks: u64) -> u64 {
        self.ask("anvil_mine", json!([blocks]));
        self.head().0
    }

    /// Its number and hash.
    pub fn head(&self) -> (u64, String) {
        let block = self.ask("eth_getBlockByNumber", json!(["latest", false]));
        (number(&block["number"]), block["hash"].as_str().unwrap_or_default().into())
    }

    /// A transaction that calls a function whose arguments are all one word, given in hex.
    pub fn transaction(to: &str, signature: &str, arguments: &[&str]) -> Value {
        let data = format!("{}{}", const_hex::encode_prefixed(&keccak256(signature)[..4]), words(arguments));
        json!({"from": SENDER, "to": to, "data": data, "gas": "0x500000"})
    }

    /// Queues a [`transaction`](Self::transaction) for the next block.
    pub fn send(&self, to: &str, signature: &str, arguments: &[&str]) {
        self.ask("eth_sendTransaction", json!([Self::transaction(to, signature, arguments)]));
    }

    /// Deploys `ERC20` or `UniswapV2Factory` in a block of its own, and returns its address.
    pub fn deploy(&self, contract: &str, arguments: &[&str]) -> String {
        let artifact = std::fs::read(self.contracts.join(contract).with_extension("json")).expect("an artifact");
        let artifact: Value = serde_json::from_slice(&artifact).expect("an artifact's JSON");
        let data = format!("0x{}{}", artifact["bytecode"].as_str().expect("bytecode"), words(arguments));
        let hash = self.ask("eth_sendTransaction", json!([{"from": SENDER, "data": data, "gas": "0x500000"}]));
        self.mine(1);
        self.ask("eth_getTransactionReceipt", json!([hash]))["contractAddress"].as_str().expect("a contract").into()
    }
}

fn words(arguments: &[&str]) -> String {
    arguments.iter().map(|argument| format!("{:0>64}", argument.trim_start_matches("0x"))).collect()
}

impl Upstream for Anvil {
    fn answer(&self, call: &Call) -> Outcome {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": call.method, "params": call.params});
        let reply = self.http.post(&self.url).json(&request).send().and_then(|reply| reply.json::<Value>());
        let mut reply = reply.expect("anvil's reply");
        reply.get_mut("error").map(Value::take).map_or_else(|| Ok(reply["result"].take()), Err)
    }
}
