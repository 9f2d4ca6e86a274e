//! A plugin that misbehaves on request. It uses the WIT directly, since the SDK would stop most of this.
//!
//! Each step counts itself in state and writes a row. Its params are:
//!
//! | | |
//! |---|---|
//! | `mode`, `at` | what else to do, and from which block or sequence on |
//! | `tag` | written in each row, to tell versions apart |
//! | `input` | `json`, `raw`, or a filter; by default every EVM block |
//! | `columns` | its table's text columns, or with `:json`, `:list` or `:optional` others |
//! | `width`, `name_bytes` | in place of those, so many optional columns, with names so long |
//! | `tables`, `inputs` | how many of each it has |
//! | `size` | how far some modes go on block 0. Each block adds one |
//! | `bytes` | in hex, what the mode `bytes` returns |
//! | `state_version`, `stateless` | |
#![cfg(target_family = "wasm")]

use std::collections::{BTreeMap, HashSet};
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use weir::plugin::types::{ChainInput, Column, ColumnType, Input, InputKind, Table, TableKind};
use weir::plugin::{config, eth_call, log, state};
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
        let column = |text: &str| {
            let (name, kind) = text.split_once(':').unwrap_or((text, ""));
            let (is_list, nullable) = (kind == "list", kind == "optional");
            let kind = if kind == "json" { ColumnType::Json } else { ColumnType::Text };
            Column { name: name.into(), kind, is_list, nullable }
        };
        let digits = params.number("name_bytes") as usize;
        let columns: Vec<Column> = match params.number("width") {
            0 => params.columns().map(column).collect(),
            width => (0..width).map(|number| column(&format!("{number:0digits$}:optional"))).collect(),
        };
        let names = |first: &str, count| (1..count).map(|number| format!("{first}{number}")).collect::<Vec<_>>();
        let [inputs, tables] = [("in", "inputs"), ("rows", "tables")]
            .map(|(first, count)| [vec![first.into()], names(first, params.number(count))].concat());
        Ok(Manifest {
            name: "subject".into(),
            version: "1".into(),
            inputs: inputs.into_iter().map(|name| Input { name, kind: kind.clone() }).collect(),
            start_block: None,
            tables: tables.iter().map(|name| table(name, TableKind::Append, columns.clone())).collect(),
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
        if let Some(records) = strain(mode, (params.number("size") + place) as usize, params.get("bytes", "")) {
            return Ok(records);
        }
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

/// The modes that go as far as `size` says, or that return no sound records.
fn strain(mode: &str, size: usize, hex: &str) -> Option<Vec<u8>> {
    let (mut row, mut records) = (Vec::new(), Vec::new());
    match mode {
        "key" => state::set(&vec![7; size], b"value"),
        "value" => state::set(b"key", &vec![7; size]),
        "keys" => (0..size).for_each(|number| state::set(&number.to_be_bytes(), b"value")),
        // Each step has keys of its own, so that none replaces a value.
        "values" => (0..size).for_each(|number| state::set(&(size << 8 | number).to_be_bytes(), &vec![7; 1 << 20])),
        "handles" => (0..size).for_each(|_| _ = get_stdout()),
        "calls" => _ = eth_call::call(&vec![eth_call::Request { to: vec![0; 20], data: Vec::new() }; size]),
        "nested" => put_field(&mut row, 1, Field::Bytes(("[".repeat(size) + &"]".repeat(size)).as_bytes())),
        "list" => row = b"\x0a\0".repeat(size),
        "rows" => records = b"\x0a\0".repeat(size),
        "bytes" => records.extend((0..hex.len()).step_by(2).flat_map(|at| u8::from_str_radix(&hex[at..at + 2], 16))),
        // SAFETY: this is unsound on purpose. The vector goes straight to the host, which must refuse it.
        "bad_offset" => records = unsafe { Vec::from_raw_parts(0xffff_ff00 as *mut u8, 0x1000, 0x1000) },
        // SAFETY: as above.
        "bad_length" => records = unsafe { Vec::from_raw_parts(0x100 as *mut u8, 0x7000_0000, 0x7000_0000) },
        _ => return None,
    }
    if !row.is_empty() {
        Record { table: 0, op: Op::Insert, row: &row }.put(&mut records);
    }
    Some(records)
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

#[link(wasm_import_module = "weir:plugin/log@1.0.0")]
unsafe extern "C" {
    #[link_name = "write"]
    fn raw_log(level: u32, text: *const u8, length: usize);
}

#[link(wasm_import_module = "wasi:cli/stdout@0.2.0")]
unsafe extern "C" {
    #[link_name = "get-stdout"]
    safe fn get_stdout() -> u32;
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
        // SAFETY: as above.
        "bad_text" => unsafe { raw_log(0, b"\xff".as_ptr(), 1) },
        // SAFETY: as above.
        "bad_level" => unsafe { raw_log(9, b"x".as_ptr(), 1) },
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
