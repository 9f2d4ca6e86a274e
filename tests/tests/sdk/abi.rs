//! `weir plugin new --abi`.

use std::collections::HashSet;
use std::fs;

use alloy_dyn_abi::{DynSolValue, EventExt};
use alloy_json_abi::{Event, JsonAbi};
use alloy_primitives::{B256, U256};
use serde_json::{Value, json};
use weir_tests::rpc::{Anvil, bytes, number};
use weir_tests::sdk::Desk;
use weir_tests::{Replay, assert_has, json_lines, shared};

use crate::LANGUAGES;

#[test]
fn every_shared_abi_gives_a_plugin_that_builds_and_decodes_each_event() {
    let Some(folder) = shared("data/abi") else { return };
    let (desk, mut built) = (Desk::new("abi_each"), HashSet::new());
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let (name, file) =
            (format!("abi_{}", path.file_stem().unwrap().display()).replace('.', "_"), path.to_str().unwrap());
        if name.contains("not_verified") {
            assert_has(&desk.fails(&["plugin", "new", &name, "--abi", file]), &["not verified", "help: "]);
            assert!(!desk.0.join(name).exists());
            continue;
        }
        desk.create(&name, "rust", &["--abi", file]);
        let source = desk.read(&format!("{name}/src/lib.rs"));
        let events = source.matches(".on_event(").count();
        if built.insert(source) {
            assert_has(&desk.ok(&["plugin", "test", &name]), &[&format!("ok: {events} records")]);
        }
    }
    assert!(built.len() >= 9);
}

/// Names and types that generated code could trip over.
const AWKWARD: &[&str] = &[
    "event Empty()",
    "event Names(uint8 type, address indexed from, bool, uint256 timestamp, int8 _self, int8 self, string $delete)",
    "event Sizes(uint24 a, int40 b, uint128 c, int256 d, bytes3 e, bytes f, int24 indexed g, function h)",
    "event Lists(uint8[] a, string[2] b, int24[] c, address[2][] d)",
    "event Hidden(uint256 a) anonymous",
];

/// More of those, with structs.
const STRUCTS: &str = r#"[
    {"type": "event", "name": "Names", "inputs": [
        {"name": "text", "type": "string", "indexed": true}, {"name": "list", "type": "uint8[]", "indexed": true},
        {"name": "pair", "type": "tuple", "indexed": true, "components": [{"name": "a", "type": "uint8"}]}]},
    {"type": "event", "name": "Nested", "inputs": [{"name": "e", "type": "tuple[2]", "components": [
        {"name": "tick", "type": "int24"}, {"name": "in", "type": "uint24[]"}, {"name": "", "type": "bytes"}]}]}
]"#;

/// A value as generated plugins store it. A struct is given as the list of its fields.
fn stored(value: &DynSolValue, is_in_json: bool) -> Value {
    let is_number = |bits: usize| bits <= if is_in_json { 32 } else { 64 };
    let integer = |text: String, bits| if is_number(bits) { serde_json::from_str(&text).unwrap() } else { text.into() };
    match value {
        DynSolValue::Bool(flag) => json!(flag),
        DynSolValue::Int(value, bits) => integer(value.to_string(), *bits),
        DynSolValue::Uint(value, bits) => integer(value.to_string(), *bits),
        DynSolValue::String(text) => json!(text),
        DynSolValue::Array(items) | DynSolValue::FixedArray(items) => {
            items.iter().map(|item| stored(item, is_in_json)).collect()
        }
        DynSolValue::Tuple(fields) => fields.iter().map(|field| stored(field, true)).collect(),
        other => const_hex::encode_prefixed(other.abi_encode_packed()).into(),
    }
}

fn without_names(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields.values().map(without_names).collect(),
        Value::Array(items) => items.iter().map(without_names).collect(),
        other => other.clone(),
    }
}

/// The log's block and index, then its fields, as alloy decodes them.
fn decoded(events: &[Event], log: &Value) -> Option<Vec<Value>> {
    let topics: Vec<B256> = serde_json::from_value(log["topics"].clone()).unwrap();
    events.iter().find_map(|event| {
        let fields = event.decode_log_parts(topics.iter().copied(), &bytes(&log["data"])).ok()?;
        let (mut indexed, mut body) = (fields.indexed.iter(), fields.body.iter());
        let values = event.inputs.iter().map(|input| if input.indexed { indexed.next() } else { body.next() }.unwrap());
        let place = ["blockNumber", "logIndex"].map(|key| json!(number(&log[key])));
        Some(place.into_iter().chain(values.map(|value| stored(value, false))).collect())
    })
}

/// Emits one log, by running creation code that copies its data and logs it.
fn emit(anvil: &Anvil, topics: &[B256], data: &[u8]) {
    let pushes: String = topics.iter().rev().map(|topic| format!("7f{topic:x}")).collect();
    let (size, start) = (format!("61{:04x}", data.len()), 14 + pushes.len() / 2);
    let code = format!("0x{size}61{start:04x}5f39{pushes}{size}5fa{}00{}", topics.len(), const_hex::encode(data));
    let sender = &anvil.ask("eth_accounts", json!([]))[0];
    anvil.ask("eth_sendTransaction", json!([{"from": sender, "data": code, "gas": "0x80000"}]));
}

/// A block whose logs have the wrong shape, apart from the last.
fn misshapen_logs() -> Option<Anvil> {
    let anvil = Anvil::start()?;
    let topic = |signature: &str| Event::parse(signature).unwrap().selector();
    let words = |values: &[U256]| values.iter().flat_map(U256::to_be_bytes::<32>).collect::<Vec<u8>>();
    let transfer = [topic("Transfer(address,address,uint256)"), B256::ZERO, B256::ZERO, B256::ZERO];
    for (topics, length) in [(1, 96), (4, 0), (3, 31), (3, 64)] {
        emit(&anvil, &transfer[..topics], &vec![0; length]);
    }
    let matched = [topic("OrdersMatched(bytes32[])")];
    for data in [[32, 2, 7].map(U256::from), [U256::from(32), U256::MAX, U256::ZERO], [U256::MAX; 3]] {
        emit(&anvil, &matched, &words(&data));
    }
    emit(&anvil, &[topic("Initialize(uint160,int24)")], &words(&[U256::ONE, U256::from(1 << 24)]));
    emit(&anvil, &transfer[..3], &words(&[U256::from(5)]));
    anvil.mine(20);
    Some(anvil)
}

#[test]
fn p9_each_language_decodes_real_logs_as_alloy_does_and_skips_misshapen_ones() {
    let (Some(folder), Some(chain), Some(anvil)) = (shared("data/abi"), Replay::start(100), misshapen_logs()) else {
        return;
    };
    let mut abi = JsonAbi::parse(AWKWARD.iter().copied()).unwrap();
    for file in ["seaport.json", "uniswap_v3_pool.json", "erc20.json"] {
        abi.events.extend(serde_json::from_slice::<JsonAbi>(&fs::read(folder.join(file)).unwrap()).unwrap().events);
    }
    let mut items: Vec<Value> = serde_json::from_value(json!(abi)).unwrap();
    items.extend(serde_json::from_str::<Vec<Value>>(STRUCTS).unwrap());
    let desk = Desk::new("abi_all");
    desk.write("all.json", json!(items).to_string());

    let request =
        json!({"jsonrpc": "2.0", "id": 1, "method": "eth_getLogs", "params": [{"fromBlock": "0x1", "toBlock": "0x8"}]});
    let logs: Value = reqwest::blocking::Client::new().post(&chain.url).json(&request).send().unwrap().json().unwrap();
    let events: Vec<Event> = abi.events().filter(|event| !event.anonymous).cloned().collect();
    let expected: Vec<_> = logs["result"].as_array().unwrap().iter().filter_map(|log| decoded(&events, log)).collect();

    let samples = LANGUAGES.map(|(language, _)| {
        let name = format!("all_{language}");
        desk.create(&name, language, &["--abi", "all.json"]);
        desk.ok(&["plugin", "test", &name]);
        let sample = json_lines(&desk.read(&format!("{name}/fixtures/snapshot.jsonl")));

        let records = desk.records(&name, &chain.spec(), 8);
        let of_table = |table: &'static str| records.iter().filter(move |record| record["table"] == table);
        assert_eq!(of_table("order_fulfilled").count(), 34);
        assert!(of_table("swap").any(|record| record["row"]["tick"].as_i64() < Some(0)));
        for (record, expected) in records.iter().zip(&expected) {
            let mut cells = without_names(&record["row"]).as_array().unwrap().clone();
            cells.drain(2..5);
            assert_eq!(&cells, expected, "{language}");
        }
        assert_eq!(records.len(), expected.len(), "{language}");

        desk.ok(&["plugin", "record", "--plugin", &name, "--source", &anvil.spec(), "--from", "1", "--to", "1"]);
        let output = desk.weir(&["plugin", "test", &name, "--update"]).output().unwrap();
        let counts =
            ["Transfer(address,address,uint256): 4", "OrdersMatched(bytes32[]): 3", "Initialize(uint160,int24): 1"];
        assert_has(&String::from_utf8_lossy(&output.stderr), &counts);
        assert_has(&String::from_utf8_lossy(&output.stdout), &["ok: 1 records"]);
        sample
    });
    assert_eq!(samples[0].len(), events.len() + 2);
    assert_eq!(samples[0], samples[1]);
    assert_eq!(samples[0], samples[2]);
    let names = samples[0].iter().find(|line| line["record"]["table"] == "names").unwrap();
    let columns: Vec<&String> = names["record"]["row"].as_object().unwrap().keys().skip(5).collect();
    assert_eq!(columns, ["type", "from", "arg2", "timestamp_2", "self", "self_2", "delete_2"]);
}

#[test]
fn an_abi_gives_the_same_project_however_it_was_saved() {
    let desk = Desk::new("abi_forms");
    let abi = json!(JsonAbi::parse(["event Ping(uint256 id)", "function ping()"]).unwrap());
    let address = "0xC02aaA39b223FE8D0A0e5C4F27eAD9083C756Cc2";
    let forms = [
        (abi.to_string(), address.to_owned()),
        (format!("\u{feff}{abi:#}\r\n").replace('\n', "\r\n"), address.to_lowercase()),
        (json!({"status": "1", "message": "OK", "result": abi.to_string()}).to_string(), address.to_uppercase()),
        (json!({"abi": abi}).to_string().replace(",\"anonymous\":false", ""), format!(" {address}")),
    ];
    for (number, (text, address)) in forms.iter().enumerate() {
        desk.write("abi.json", text);
        desk.create(&format!("form{number}"), "ts", &["--abi", "abi.json", "--address", address]);
        assert_eq!(desk.read(&format!("form{number}/plugin.ts")), desk.read("form0/plugin.ts"));
    }
    assert_has(&desk.read("form0/plugin.ts"), &[&address.to_lowercase()]);
}

#[test]
fn a_bad_abi_is_explained_and_writes_nothing() {
    let desk = Desk::new("abi_bad");
    let event = |name: &str, kind: &str| {
        json!([{"type": "event", "name": name, "inputs": [{"name": "a", "type": kind}]}]).to_string()
    };
    for (text, cause) in [
        (String::new(), "it is not JSON"),
        ("[".repeat(100_000), "it is not JSON"),
        ("{}".into(), "it holds no ABI"),
        ("[]".into(), "no event to index"),
        (r#"{"status":"0","message":"NOTOK","result":"Invalid API Key"}"#.into(), "Invalid API Key"),
        (event("A\"); boom(\"", "uint8"), "item 1 is not a valid event"),
        (event("A", "uint7"), "event A is not valid"),
        (event("A", "tuple"), "event A is not valid"),
        (event("A", "uint8[99999999999]"), "too large for any log"),
    ] {
        desk.write("abi.json", text);
        assert_has(
            &desk.fails(&["plugin", "new", "bad", "--abi", "abi.json"]),
            &["cannot use abi.json as an ABI", cause],
        );
        assert!(!desk.0.join("bad").exists());
    }
}
