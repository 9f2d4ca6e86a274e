//! The event-per-line protocol, against the output of Firehose's own reader.

use std::fs;

use buffa::{Enumeration, Message as _};
use serde_json::{Value, json};
use weir_abi::wire::{Field, Fields, take_varint};
use weir_chain::evm::model;
use weir_firehose::fire::{Item, Reader};
use weir_tests::firehose::files_ending;
use weir_tests::shared;

/// Fields as `number name type`. The golden files write bytes as hex, and are otherwise protobuf's JSON.
fn fields(message: &str) -> &'static str {
    match message {
        "Block" => {
            "1 ver u32, 2 hash hex, 3 number u64, 4 size u64, 5 header Header, 6 uncles [Header, \
             10 transactionTraces [Trace, 11 balanceChanges [Balance, 20 codeChanges [Code, 21 systemCalls [Call"
        }
        "Header" => {
            "1 parentHash hex, 2 uncleHash hex, 3 coinbase hex, 4 stateRoot hex, 5 transactionsRoot hex, \
             6 receiptRoot hex, 7 logsBloom hex, 8 difficulty Big, 9 number u64, 10 gasLimit u64, 11 gasUsed u64, \
             12 timestamp time, 13 extraData hex, 14 mixHash hex, 15 nonce u64, 16 hash hex, 17 totalDifficulty Big, \
             18 baseFeePerGas Big, 19 withdrawalsRoot hex, 20 txDependency Rows, 22 blobGasUsed u64, \
             23 excessBlobGas u64, 24 parentBeaconRoot hex"
        }
        "Trace" => {
            "1 to hex, 2 nonce u64, 3 gasPrice Big, 4 gasLimit u64, 5 value Big, 6 input hex, 7 v hex, 8 r hex, 9 s hex, \
             10 gasUsed u64, 11 maxFeePerGas Big, 12 type type, 13 maxPriorityFeePerGas Big, 14 accessList [Access, \
             20 index u32, 21 hash hex, 22 from hex, 25 beginOrdinal u64, 26 endOrdinal u64, 30 status status, \
             31 receipt Receipt, 32 calls [Call, 33 blobGas u64, 34 blobGasFeeCap Big, 35 blobHashes [hex"
        }
        "Call" => {
            "1 index u32, 2 parentIndex u32, 3 depth u32, 4 callType call, 5 caller hex, 6 address hex, 7 value Big, \
             8 gasLimit u64, 9 gasConsumed u64, 10 statusFailed bool, 11 failureReason text, 12 statusReverted bool, \
             13 returnData hex, 14 input hex, 15 executedCode bool, 16 suicide bool, 20 keccakPreimages map, \
             21 storageChanges [Storage, 22 balanceChanges [Balance, 24 nonceChanges [Nonce, 25 logs [Log, \
             26 codeChanges [Code, 28 gasChanges [Gas, 30 stateReverted bool, 31 beginOrdinal u64, 32 endOrdinal u64, \
             33 accountCreations [Account"
        }
        "Receipt" => {
            "1 stateRoot hex, 2 cumulativeGasUsed u64, 3 logsBloom hex, 4 logs [Log, 5 blobGasUsed u64, 6 blobGasPrice Big"
        }
        "Log" => "1 address hex, 2 topics [hex, 3 data hex, 4 index u32, 6 blockIndex u32, 7 ordinal u64",
        "Storage" => "1 address hex, 2 key hex, 3 oldValue hex, 4 newValue hex, 5 ordinal u64",
        "Balance" => "1 address hex, 2 oldValue Big, 3 newValue Big, 4 reason balance, 5 ordinal u64",
        "Nonce" => "1 address hex, 2 oldValue u64, 3 newValue u64, 4 ordinal u64",
        "Code" => "1 address hex, 2 oldHash hex, 3 oldCode hex, 4 newHash hex, 5 newCode hex, 6 ordinal u64",
        "Gas" => "1 oldValue u64, 2 newValue u64, 3 reason gas, 4 ordinal u64",
        "Account" => "1 account hex, 2 ordinal u64",
        "Access" => "1 address hex, 2 storageKeys [hex",
        "Big" => "1 bytes hex",
        "Rows" => "1 val [Row",
        "Row" => "1 val packed",
        "Entry" => "1 key text, 2 value text",
        other => panic!("no message {other}"),
    }
}

fn name<E: Enumeration>(value: u64) -> Value {
    E::from_i32(value as i32).unwrap().proto_name().into()
}

fn value(kind: &str, field: Field) -> Value {
    match (kind, field) {
        ("u32", Field::Varint(number)) => number.into(),
        ("u64", Field::Varint(number)) => number.to_string().into(),
        ("bool", Field::Varint(number)) => (number != 0).into(),
        ("type", Field::Varint(number)) => name::<model::transaction_trace::Type>(number),
        ("status", Field::Varint(number)) => name::<model::TransactionTraceStatus>(number),
        ("call", Field::Varint(number)) => name::<model::CallType>(number),
        ("balance", Field::Varint(number)) => name::<model::balance_change::Reason>(number),
        ("gas", Field::Varint(number)) => name::<model::gas_change::Reason>(number),
        ("hex", Field::Bytes(bytes)) => const_hex::encode(bytes).into(),
        ("text", Field::Bytes(bytes)) => str::from_utf8(bytes).unwrap().into(),
        ("time", Field::Bytes(bytes)) => {
            let seconds = take_varint(&mut bytes.get(1..).unwrap_or(&[0])).unwrap();
            chrono::DateTime::from_timestamp(seconds as i64, 0).unwrap().format("%FT%TZ").to_string().into()
        }
        ("packed", Field::Bytes(mut bytes)) => {
            std::iter::from_fn(|| take_varint(&mut bytes).ok()).map(|number| number.to_string()).collect()
        }
        (message, Field::Bytes(bytes)) => to_json(message, bytes),
        other => panic!("{other:?}"),
    }
}

fn to_json(message: &str, bytes: &[u8]) -> Value {
    let mut object = json!({});
    for field in Fields(bytes) {
        let (number, field) = field.unwrap();
        let declared = fields(message).split(", ").find_map(|it| it.strip_prefix(&format!("{number} ")));
        let (key, kind) = declared.unwrap_or_else(|| panic!("{message} has field {number}")).split_once(' ').unwrap();
        if kind == "map" {
            let entry = value("Entry", field);
            object[key][entry["key"].as_str().unwrap()] = entry["value"].clone();
        } else if let Some(kind) = kind.strip_prefix('[') {
            let list = object.as_object_mut().unwrap().entry(key).or_insert(json!([]));
            list.as_array_mut().unwrap().push(value(kind, field));
        } else {
            object[key] = value(kind, field);
        }
    }
    object
}

/// The blocks of a log, or its transactions if it has no block.
fn assemble(log: &[u8]) -> anyhow::Result<Vec<Value>> {
    let (mut reader, mut found) = (Reader::new(log), Vec::new());
    while let Some(item) = reader.read()? {
        if let Item::Block(block) = item {
            found.push(to_json("Block", &block.payload.value));
        }
    }
    found.extend(reader.open_transactions().iter().map(|trace| to_json("Trace", &trace.encode_to_vec())));
    Ok(found)
}

fn difference(path: String, ours: &Value, theirs: &Value) -> Option<String> {
    match (ours, theirs) {
        _ if ours == theirs => None,
        (Value::Object(a), Value::Object(b)) => {
            a.keys().chain(b.keys()).find_map(|key| difference(format!("{path}.{key}"), &ours[key], &theirs[key]))
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            (0..a.len()).find_map(|index| difference(format!("{path}[{index}]"), &a[index], &b[index]))
        }
        _ => Some(format!("{path}: {:.300} and not {:.300}", ours.to_string(), theirs.to_string())),
    }
}

#[test]
fn every_golden_file_is_reproduced() {
    let Some(folder) = shared("data/firehose/dmlog") else { return };
    let goldens = files_ending(&folder, ".golden.json");
    assert_eq!(goldens.len(), 15);
    let check = |golden: &std::path::PathBuf| {
        let log = golden.to_str().unwrap().strip_suffix(".golden.json").unwrap();
        let theirs: Value = serde_json::from_slice(&fs::read(golden).unwrap()).unwrap();
        match assemble(&fs::read(log).unwrap()) {
            Ok(ours) if ours.is_empty() => Some(format!("{log}: nothing")),
            Ok(ours) => difference(log.into(), &ours.into(), &theirs),
            Err(error) => Some(format!("{log}: {error:#}")),
        }
    };
    let differences: Vec<String> = goldens.iter().filter_map(check).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn an_unknown_reason_is_refused_with_its_line() {
    let Some(log) = shared("data/firehose/dmlog/block_unknown_balance_change.dmlog") else { return };
    assert_eq!(
        format!("{:#}", assemble(&fs::read(log).unwrap()).unwrap_err()),
        "line 4 (byte 90): cannot read `BALANCE_CHANGE`: field 5 is not a known reason: `something_that_will_never_match`"
    );
}

fn test_chain() -> Option<String> {
    Some(fs::read_to_string(shared("data/firehose/dmlog/firehose-logs.dmlog")?).unwrap())
}

#[test]
fn a_log_saved_by_an_editor_gives_the_same_bytes() {
    let Some(log) = test_chain() else { return };
    let items = |log: String| {
        let mut reader = Reader::new(log.as_bytes());
        std::iter::from_fn(|| reader.read().unwrap()).collect::<Vec<_>>()
    };
    let saved = format!("\u{feff}{}", log.replace('\n', " \r\n").trim_end());
    assert!(items(saved) == items(log));
}

/// Leaves out what the older form does not carry, or what it orders differently.
fn without_ordinals(value: &mut Value) {
    if let Some(object) = value.as_object_mut() {
        let is_delegate = object.get("callType").is_some_and(|kind| kind == "DELEGATE");
        object.retain(|key, _| {
            !key.to_lowercase().ends_with("ordinal") && key != "ver" && !(is_delegate && key == "caller")
        });
        object.values_mut().for_each(without_ordinals);
    }
    value.as_array_mut().into_iter().flatten().for_each(without_ordinals);
}

#[test]
fn the_older_form_without_ordinals_gives_the_same_blocks() {
    let Some(log) = test_chain() else { return };
    let mut older = String::new();
    for line in log.lines().filter(|line| line.starts_with("FIRE ") && !line.starts_with("FIRE INIT")) {
        let mut words: Vec<&str> = line.split(' ').skip(1).collect();
        match words[0] {
            "BEGIN_APPLY_TRX" if words[14] == "0" => words.truncate(11),
            "END_APPLY_TRX" => _ = words.remove(5),
            "EVM_RUN_CALL" | "EVM_END_CALL" | "CREATED_ACCOUNT" | "ADD_LOG" => _ = words.pop(),
            name if name.ends_with("_CHANGE") && name != "SUICIDE_CHANGE" => _ = words.pop(),
            "TRX_FROM" => older += "DMLOG GAS_EVENT 1 2 before_call 21000\n",
            _ => {}
        }
        older += &format!("DMLOG {}\n", words.join(" "));
    }
    let (mut old, mut new) = (assemble(older.as_bytes()).unwrap().into(), assemble(log.as_bytes()).unwrap().into());
    assert_eq!((&old as &Value)[34]["ver"], 1);
    without_ordinals(&mut old);
    without_ordinals(&mut new);
    assert_eq!(difference(String::new(), &old, &new), None);
}

#[test]
fn no_damage_to_a_log_makes_the_reader_panic() {
    use rand::{RngExt, SeedableRng};
    let Some(log) = shared("data/firehose/dmlog/polygon_disordered.dmlog") else { return };
    let (log, mut random) = (fs::read_to_string(log).unwrap(), rand::rngs::StdRng::seed_from_u64(6));
    let mut refused = 0;
    for _ in 0..1500 {
        let mut lines: Vec<Vec<&str>> = log.lines().map(|line| line.split(' ').collect()).collect();
        let (line, other) = (random.random_range(0..lines.len()), random.random_range(0..lines.len()));
        let word = random.random_range(0..lines[line].len());
        match random.random_range(0..3) {
            0 => {
                lines[line][word] = ["", "0", "2", "4294967295", "18446744073709551615", "é"][random.random_range(0..6)]
            }
            1 => lines.swap(line, other),
            _ => _ = lines.remove(line),
        }
        let damaged: String = lines.iter().map(|words| words.join(" ") + "\n").collect();
        let mut reader = Reader::new(damaged.as_bytes());
        refused += std::iter::from_fn(|| reader.read().transpose()).any(|item| item.is_err()) as u32;
    }
    assert!(refused > 300, "{refused}");
}
