//! Real blocks of many chains, as their providers returned them.

use std::fs;

use buffa::Message as _;
use serde_json::{Value, json};
use weir_chain::evm::model::{Block, TransactionTrace};
use weir_sources::{Detail, SourceOptions};
use weir_tests::rpc::{Call, Outcome, Proxy, Source, StoredLog, Upstream, bytes, number, refusal};

use crate::assert_same;

/// A node whose head is the one block that it has.
struct Recording(Value);

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

impl Recording {
    fn logs(&self) -> impl Iterator<Item = &Value> {
        items(&self.0["receipts"]).iter().flat_map(|receipt| items(&receipt["logs"]))
    }
}

impl Upstream for Recording {
    fn answer(&self, call: &Call) -> Outcome {
        let block = &self.0["block"];
        let is_own = [&block["number"], &block["hash"], &json!("latest")].contains(&&call.params[0]);
        match call.method.as_str() {
            "eth_chainId" => Ok("0x1".into()),
            "eth_getLogs" => Ok(self.logs().cloned().collect()),
            "eth_getBlockByNumber" | "eth_getBlockByHash" if !is_own => Ok(Value::Null),
            "eth_getBlockByNumber" | "eth_getBlockByHash" => {
                let mut block = block.clone();
                for transaction in
                    block["transactions"].as_array_mut().unwrap().iter_mut().filter(|_| call.params[1] == false)
                {
                    *transaction = transaction["hash"].take();
                }
                Ok(block)
            }
            "eth_getBlockReceipts" if is_own => Ok(self.0["receipts"].clone()),
            _ => Err(refusal(-32601, "the method does not exist")),
        }
    }
}

fn check_transaction(got: &TransactionTrace, want: &Value, receipt: &Value) {
    let to = if want["to"].is_null() { &receipt["contractAddress"] } else { &want["to"] };
    for (name, got, want) in [
        ("hash", &got.hash, &want["hash"]),
        ("from", &got.from, &want["from"]),
        ("to", &got.to, to),
        ("input", &got.input, &want["input"]),
        ("value", &got.value.bytes, &want["value"]),
        ("gasPrice", &got.gas_price.bytes, &want["gasPrice"]),
        ("maxFeePerGas", &got.max_fee_per_gas.bytes, &want["maxFeePerGas"]),
        ("maxPriorityFeePerGas", &got.max_priority_fee_per_gas.bytes, &want["maxPriorityFeePerGas"]),
        ("maxFeePerBlobGas", &got.blob_gas_fee_cap.bytes, &want["maxFeePerBlobGas"]),
        ("v", &got.v, &want["v"]),
        ("r", &got.r, &want["r"]),
        ("s", &got.s, &want["s"]),
        ("root", &got.receipt.state_root, &receipt["root"]),
        ("logsBloom", &got.receipt.logs_bloom, &receipt["logsBloom"]),
    ] {
        assert_eq!(*got, bytes(want), "{name}");
    }
    for (name, got, want) in [
        ("type", got.r#type.to_i32() as u64, &want["type"]),
        ("index", got.index.into(), &want["transactionIndex"]),
        ("nonce", got.nonce, &want["nonce"]),
        ("gas", got.gas_limit, &want["gas"]),
        ("gasUsed", got.gas_used, &receipt["gasUsed"]),
        ("cumulativeGasUsed", got.receipt.cumulative_gas_used, &receipt["cumulativeGasUsed"]),
    ] {
        assert_eq!(got, if want.is_null() { 0 } else { number(want) }, "{name}");
    }
    let status = receipt["status"].as_str().map_or(0, |status| if status == "0x1" { 1 } else { 2 });
    assert_eq!(got.status.to_i32(), status);
    assert_eq!(got.blob_hashes, items(&want["blobVersionedHashes"]).iter().map(bytes).collect::<Vec<_>>());
    assert_eq!(got.access_list.len(), items(&want["accessList"]).len());
    assert_eq!(got.set_code_authorizations.len(), items(&want["authorizationList"]).len());
    assert_eq!(got.receipt.logs.len(), items(&receipt["logs"]).len());
}

fn check_block(got: &Block, recording: &Value) {
    let (header, want) = (&got.header, &recording["block"]);
    for (name, got) in [
        ("hash", &got.hash),
        ("parentHash", &header.parent_hash),
        ("miner", &header.coinbase),
        ("stateRoot", &header.state_root),
        ("receiptsRoot", &header.receipt_root),
        ("extraData", &header.extra_data),
        ("baseFeePerGas", &header.base_fee_per_gas.bytes),
        ("difficulty", &header.difficulty.bytes),
    ] {
        assert_eq!(*got, bytes(&want[name]), "{name}");
    }
    assert_eq!([got.number, got.size, header.gas_used], ["number", "size", "gasUsed"].map(|name| number(&want[name])));
    assert_eq!(got.withdrawals.len(), items(&want["withdrawals"]).len());
    assert_eq!(got.transaction_traces.len(), items(&want["transactions"]).len());
    for (index, transaction) in got.transaction_traces.iter().enumerate() {
        check_transaction(transaction, &want["transactions"][index], &recording["receipts"][index]);
    }
}

#[test]
fn every_recorded_block_is_stored_as_its_provider_gave_it() {
    let Some(folder) = weir_tests::shared("data/rpc") else { return };
    let entries = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = entries(folder).flat_map(entries).collect();
    assert!(files.len() >= 60);
    for file in files {
        println!("{}", file.display());
        let text = std::io::read_to_string(flate2::read::GzDecoder::new(fs::File::open(&file).unwrap())).unwrap();
        let recording = Recording(serde_json::from_str(&text).unwrap());
        let block = &recording.0["block"];
        let (from, hash) = (Some(number(&block["number"]).into()), block["hash"].as_str().unwrap().to_owned());
        let logs: Vec<_> = recording.logs().map(|log| StoredLog::of_json(log, number(&block["timestamp"]))).collect();
        let proxy = Proxy::start(recording);
        for detail in [None, Some(Detail::Logs)] {
            let mut source =
                Source::add(&[proxy.spec()], SourceOptions { from, detail, ..Default::default() }).unwrap();
            source.filter(r#"{"logs":[{}]}"#).unwrap().start().wait_for_tip(&hash);
            assert_same(&source.logs(), &logs);
            if detail.is_none() {
                let stored = Block::decode_from_slice(&source.messages()[0].payload).unwrap();
                proxy.with(|recording| check_block(&stored, &recording.0));
            }
        }
    }
}
