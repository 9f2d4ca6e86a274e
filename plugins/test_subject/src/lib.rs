//! A plugin that misbehaves on request. It uses the WIT directly, since the SDK would stop most of this.
//!
//! Each step counts itself in state and writes a row. Its params are:
//!
//! | | |
//! |---|---|
//! | `mode`, `at` | what else to do, and from which block or sequence on |
//! | `tag` | written in each row, to tell versions apart |
//! | `input` | `json`, `raw`, or a filter; by default every EVM block |
//! | `columns` | its table's text columns |
//! | `state_version`, `stateless` | |
#![cfg(target_family = "wasm")]

use std::collections::{BTreeMap, HashSet};
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use weir::plugin::types::{ChainInput, Column, ColumnType, Input, InputKind, Table, TableKind};
use weir::plugin::{config, log, state};
use weir_abi::wire::{Field, Op, Record, put_field};

wit_bindgen::generate!({ path: "../../wit/plugin.wit" });

struct Subject;
export!(Subject);

struct Params(BTreeMap<String, String>);

impl Params {
    fn get<'a>(&'a self, name: &str, default: &'a str) -> &'a str {
        self.0.get(name).map_or(default, String::as_str)
    }

    fn number(&self, name: &str) -> u64 {
        self.get(name, "0").parse().expect("a number")
    }

    fn columns(&self) -> impl Iterator<Item = &str> {
        self.get("columns", "tag,count,note").split(',')
    }
}

impl Guest for Subject {
    fn describe(params: Vec<(String, String)>) -> Result<Manifest, String> {
        let params = Params(params.into_iter().collect());
        misbehave(params.get("mode_at_start", ""));
        let table = |name: &str, kind, columns| Table { name: name.into(), kind, columns, key: Vec::new() };
        let chain = |payload_type: &str, filter: Option<&str>| {
            InputKind::Chain(ChainInput { payload_type: payload_type.into(), filter: filter.map(String::from) })
        };
        let kind = match params.get("input", r#"{"every_block":true}"#) {
            "json" => InputKind::Rows(vec![table("", TableKind::Json, Vec::new())]),
            "raw" => chain("test.Block", None),
            filter => chain(weir_abi::evm::PAYLOAD_TYPE, Some(filter)),
        };
        let column = |name: &str| Column { name: name.into(), kind: ColumnType::Text, is_list: false, nullable: false };
        Ok(Manifest {
            name: "subject".into(),
            version: "1".into(),
            inputs: vec![Input { name: "in".into(), kind }],
            start_block: None,
            tables: vec![table("rows", TableKind::Append, params.columns().map(column).collect())],
            notices: Vec::new(),
            state_version: params.number("state_version") as u32,
            reuse_instance: false,
            uses_eth_call: false,
        })
    }

    fn process(batch: Batch) -> Result<Vec<u8>, String> {
        let params = Params(config::params().into_iter().collect());
        let place = batch.block.as_ref().map_or(batch.items[0].sequence, |block| block.number);
        let count = match params.get("stateless", "") {
            "" => state::add(b"count", &[1]).iter().fold(0, |count, byte| count << 8 | u64::from(*byte)),
            _ => place,
        };
        let mode = if place >= params.number("at") { params.get("mode", "") } else { "" };
        let note = match mode {
            "script" => obey(&String::from_utf8_lossy(&batch.items[0].data)),
            mode => misbehave(mode),
        };
        let mut row = Vec::new();
        for (column, number) in params.columns().zip(1..) {
            let text = match column {
                "tag" => params.get("tag", "").into(),
                "count" => count.to_string(),
                "note" => note.clone(),
                other => other.into(),
            };
            put_field(
                &mut row,
                number,
                if mode == "bad_row" { Field::Varint(1) } else { Field::Bytes(text.as_bytes()) },
            );
        }
        let mut records = Vec::new();
        Record { table: 0, op: Op::Insert, row: &row }.put(&mut records);
        if mode == "trap" {
            Record { table: 0, op: Op::Insert, row: &row }.put(&mut records);
            panic!("giving up with {} bytes of records", records.len());
        }
        Ok(records)
    }

    fn invalidate(_: Invalidation) -> Result<Vec<u8>, String> {
        Ok(Vec::new())
    }
}

/// Runs words such as `k=v` (set), `k=` (delete) and `trap`.
fn obey(script: &str) -> String {
    for word in script.split_whitespace() {
        match word.split_once('=').expect("told to trap") {
            (key, "") => state::delete(key.as_bytes()),
            (key, value) => state::set(key.as_bytes(), value.as_bytes()),
        }
    }
    script.into()
}

#[link(wasm_import_module = "weir:plugin/state@1.0.0")]
unsafe extern "C" {
    #[link_name = "delete"]
    fn raw_delete(key: *mut u8, length: usize);
}

fn recurse(depth: u64) -> u64 {
    if black_box(true) { black_box(recurse(depth + 1)) + 1 } else { depth }
}

fn forever(mut act: impl FnMut(u64)) {
    (0..).for_each(|round| act(black_box(round)));
}

fn misbehave(mode: &str) -> String {
    static STEPS: AtomicU64 = AtomicU64::new(0);
    match mode {
        "loop" => forever(|_| ()),
        "recurse" => return recurse(0).to_string(),
        "hog" => forever(|_| std::mem::forget(black_box(Vec::<u8>::with_capacity(16 << 20)))),
        "sleep" => std::thread::sleep(Duration::from_secs(3600)),
        "empty_key" => state::set(b"", b"value"),
        "long_key" => state::set(&[7; 65_536], b"value"),
        "flood_state" => forever(|round| state::set(&round.to_be_bytes(), &vec![0; 1 << 20])),
        "flood_log" => forever(|_| log::write(log::Level::Info, &"x".repeat(1000))),
        "flood_stdout" => forever(|_| println!("{:1000}", "x")),
        "flood_output" => return "x".repeat(65 << 20),
        "large" => return "x".repeat(9 << 20),
        "medium" => return "x".repeat(100 << 10),
        // SAFETY: the host checks the pointer before it reads, and this module never reads it.
        "bad_pointer" => unsafe { raw_delete(0xffff_ff00 as *mut u8, 0x1000) },
        "impure" => {
            let order: Vec<u8> = (0..8).collect::<HashSet<u8>>().into_iter().collect();
            let nan = (black_box(0.0_f64) / black_box(0.0)).to_bits();
            let time = SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs());
            return format!("{} {time:?} {order:?} {nan:x} {}", STEPS.fetch_add(1, Ordering::Relaxed), random());
        }
        "outside" => return format!("{} {}", std::fs::read_dir("/").is_ok(), std::env::vars().count()),
        "talk" => {
            log::write(log::Level::Warn, "a warning");
            println!("on stdout");
        }
        _ => {}
    }
    String::new()
}

fn random() -> u64 {
    #[link(wasm_import_module = "wasi:random/random@0.2.0")]
    unsafe extern "C" {
        #[link_name = "get-random-u64"]
        safe fn get_random_u64() -> u64;
    }
    get_random_u64()
}
