//! Real blocks of many chains, as their providers returned them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use buffa::Message as _;
use serde_json::Value;
use serde_json::value::RawValue;
use weir_chain::evm::model::{Block, TransactionTrace};
use weir_sources::{Detail, SourceOptions};
use weir_tests::rpc::{Proxy, Recording, Source, StoredLog, bytes, number};
use weir_tests::{json_lines, plugin, succeed, weir};

use crate::assert_same;

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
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
        let height = file.file_prefix().unwrap().to_str().unwrap().parse().unwrap();
        let recording = Recording::read(file.parent().unwrap(), height..=height);
        let block = &recording.0[0]["block"];
        let stored = |log| StoredLog::of_json(log, number(&block["timestamp"]));
        let logs: Vec<_> = Recording::logs(&recording.0[0]).map(stored).collect();
        let hash = block["hash"].as_str().unwrap().to_owned();
        let proxy = Proxy::start(recording);
        for detail in [None, Some(Detail::Logs)] {
            let options = SourceOptions { from: Some(height.into()), detail, ..SourceOptions::default() };
            let mut source = Source::add(&[proxy.spec()], options).unwrap();
            source.filter(r#"{"logs":[{}]}"#).unwrap().start().wait_for_tip(&hash);
            assert_same(&source.logs(), &logs);
            if detail.is_none() {
                let stored = Block::decode_from_slice(&source.messages()[0].payload).unwrap();
                proxy.with(|recording| check_block(&stored, &recording.0[0]));
            }
        }
    }
}

/// The rows of one of ethereum-etl's exports, as text by column, since values exceed 64 bits.
fn exported(file: &Path) -> Vec<HashMap<String, String>> {
    let text = fs::read_to_string(file).unwrap();
    if file.extension().unwrap() == "csv" {
        let mut lines = text.lines().map(|line| line.split(',').map(String::from));
        let names = lines.next().unwrap();
        return lines.map(|values| names.clone().zip(values).collect()).collect();
    }
    let row = |line| {
        let row: HashMap<String, &RawValue> = serde_json::from_str(line).unwrap();
        row.into_iter().map(|(name, value)| (name, value.get().trim_matches('"').to_owned())).collect()
    };
    text.lines().map(row).collect()
}

#[test]
fn weir_run_agrees_with_ethereum_etl_on_erc20_transfers() {
    const THEIRS: [&str; 7] =
        ["block_number", "log_index", "transaction_hash", "token_address", "from_address", "to_address", "value"];
    const OURS: [&str; 7] = ["block_number", "log_index", "tx_hash", "token", "from", "to", "value"];
    let Some(data) = weir_tests::shared("data") else { return };
    for (file, folder, first, last, count) in [
        ("17173049_17173050.jsonl", "ethereum-etl-derived", 17_173_049, 17_173_050, 282),
        ("1755634_1755635.jsonl", "ethereum", 1_755_634, 1_755_635, 1),
        ("483920.csv", "ethereum", 483_920, 483_920, 2),
    ] {
        let recording = Recording::read(&data.join("rpc").join(folder), first..=last);
        // ethereum-etl also lists ERC-721 transfers, which have a fourth topic.
        let tokens = recording.0.iter().flat_map(Recording::logs).filter(|log| items(&log["topics"]).len() == 4);
        let erc721: Vec<_> =
            tokens.map(|log| ["blockNumber", "logIndex"].map(|it| number(&log[it]).to_string())).collect();
        let rows = exported(&data.join(format!("expected/token_transfers_{file}")));
        let mut want: Vec<_> = rows.iter().map(|row| THEIRS.map(|name| row[name].clone())).collect();
        want.retain(|row| erc721.iter().all(|place| place[..] != row[..2]));
        assert_eq!(want.len(), count);

        let proxy = Proxy::start(recording);
        for detail in [&[][..], &["--detail", "full"]] {
            let folder = tempfile::tempdir().unwrap();
            let mut run = weir(folder.path());
            run.args(["run", &plugin("erc20_transfers"), "--source", &proxy.spec()]).args(detail);
            let events = json_lines(&succeed(run.args(["--from", &first.to_string(), "--to", &last.to_string()])));
            let records = events.iter().flat_map(|event| items(&event["records"]));
            let got: Vec<_> = records.map(|it| OURS.map(|name| it["row"][name].to_string().replace('"', ""))).collect();
            assert_eq!(got, want);
        }
    }
}
