//! A plugin can hurt only itself, and its output depends on its input alone.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;
use tempfile::TempDir;
use weir_runtime::{Engine, Environment, Loaded, Plugin, Record, Settings, StateQuery, Turn, Wiring};
use weir_stream::{Mark, Order, Schema, Store};
use weir_tests::{Node, assert_has, plugin, wait_for};

use crate::limits::capped_with_chain;
use crate::{DEMO, final_digest, load, node_with_chain, refuse_load, rows, state};

pub fn error_of(node: &Node, name: &str) -> String {
    wait_for(&format!("{name} to fail"), || node.part("plugins", name)["error"].as_str().map(String::from))
}

#[test]
fn p1_a_plugin_that_loops_recurses_or_hogs_memory_stops_alone() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=20ms,reorgs=0"]);
    load(&node, "good", &[]);
    for (mode, cause) in [
        ("loop", "time limit of 1000 ms"),
        ("recurse", "overflowed its stack"),
        ("hog", "memory limit of 256 MiB"),
        ("sleep", "tried to sleep"),
    ] {
        let at_start = refuse_load(&node, mode, &[&format!("mode_at_start={mode}"), "--time-limit=1000"]);
        assert_has(&at_start, &["failed to describe itself", cause]);
        load(&node, mode, &[&format!("mode={mode}"), "at=5", "--time-limit=1000"]);
        wait_for("the fault", || {
            Some(error_of(&node, mode)).filter(|error| error.contains("block 5") && error.contains(cause))
        });
        assert_eq!(node.info(mode)["progress"]["block"]["number"], 4);
    }
    // Time may have run out because the machine was busy, so only that is tried again.
    node.wait_for_state("plugins", "loop", "retrying");
    node.wait_for_state("plugins", "hog", "halted");

    load(&node, "endless", &["mode=loop", "stateless=1", "--time-limit=3600000"]);
    let head = node.info("chain")["progress"]["block"]["number"].as_u64().unwrap();
    node.wait_for_block("good", head + 20);
    let mut node = node;
    assert!(node.stop().success(), "a shutdown interrupts the loop");
}

#[test]
fn p2_a_trap_keeps_nothing_of_its_block_and_a_fixed_version_resumes_there() {
    let node = node_with_chain(20);
    load(&node, "subject", &["mode=trap", "at=7", "tag=old"]);
    let halted = node.wait_for_state("plugins", "subject", "halted");
    assert_has(
        halted["error"].as_str().unwrap(),
        &["version 1 failed on block 7", "giving up", "src/lib.rs", "backtrace"],
    );
    assert_eq!((rows(&node, "subject").len(), &state(&node, "subject")[0]["value"]), (7, &json!("0x07")));
    assert_eq!(node.ok(&["plugin", "logs", "subject"]).matches("version 1 failed").count(), 1, "it is not retried");

    assert_eq!(load(&node, "subject", &["mode=", "tag=new"])["after"]["block"]["number"], 6);
    node.wait_for_block("subject", 20);
    for (block, row) in rows(&node, "subject") {
        assert_eq!(
            (&row["tag"], &row["count"]),
            (&json!(if block < 7 { "old" } else { "new" }), &json!((block + 1).to_string()))
        );
    }
}

#[test]
fn p4_globals_time_randomness_and_nan_are_the_same_live_batched_restarted_and_forked() {
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", DEMO, "--to", "150"]);
    load(&node, "live", &["mode=impure", "stateless=1"]);
    node.wait_for_block("live", 40);
    node.restart();
    let digest = final_digest(&node, "live", 150);
    assert!(node.info("chain")["epoch"].as_u64() > Some(0), "there were forks");
    load(&node, "batched", &["mode=impure", "stateless=1"]);
    assert_eq!(final_digest(&node, "batched", 150), digest);

    let notes: Vec<String> = rows(&node, "live").iter().map(|(_, row)| row["note"].as_str().unwrap().into()).collect();
    assert_has(&notes[1], &["0 Ok(1700000012) ", " 7ff8000000000000 "]);
    assert_ne!(notes[1].rsplit(' ').next(), notes[2].rsplit(' ').next(), "each step has its own randomness");
}

#[test]
fn p5_a_bad_host_call_or_a_flood_is_the_plugins_error() {
    let node = capped_with_chain(800, 3);
    for (mode, cause) in [
        ("bad_pointer", "out of bounds"),
        ("bad_offset", "out of bounds"),
        ("bad_length", "out of bounds"),
        ("bad_text", "utf-8"),
        ("bad_level", "discriminant"),
        ("empty_key", "key has 0 bytes"),
        ("long_key", "key has 65536 bytes"),
        ("flood_state", "MiB of state in one step"),
        ("flood_log", "logged more than"),
        ("flood_stdout", "logged more than"),
        ("flood_output", "the limit is 64 MiB"),
        ("bad_row", "does not fit table `rows`"),
    ] {
        load(&node, mode, &[&format!("mode={mode}"), "at=2", "--memory-limit=1024", "--time-limit=100000"]);
        assert_has(&error_of(&node, mode), &["failed on block 2", cause]);
        assert_eq!(
            (node.info(mode)["head"].take(), state(&node, mode)),
            (json!(1), json!([{"key": "0x636f756e74", "value": "0x02"}]))
        );
    }
    node.assert_stayed_under_cap();
}

#[test]
fn records_that_do_not_fit_their_schema_halt_their_plugin_and_the_others_keep_pace() {
    let node = Node::start_capped(400, Vec::new(), &[]);
    node.ok(&["source", "add", "chain", "demo:interval=50ms,reorgs=0"]);
    load(&node, "good", &[]);
    for (bytes, cause) in [
        ("0a05", "malformed"),
        ("0affffffffffffffffff01", "malformed"),
        ("0a041a020a09", "malformed"),
        ("0a020809", "table number 9"),
        ("0a021001", "take inserts"),
        ("0a00", "column `a` has no value"),
        ("0a041a021200", "no column number 2"),
        ("0a061a040a000a00", "repeated or out of order"),
        ("0a051a030a01ff", "not a valid text"),
    ] {
        load(&node, bytes, &["mode=bytes", "at=1", "columns=a", &format!("bytes={bytes}")]);
        assert_has(&error_of(&node, bytes), &["failed on block 1", cause]);
        assert_eq!(node.info(bytes)["head"], 0);
    }
    node.wait_for_block("good", node.info("chain")["head"].as_u64().unwrap() + 5);
    node.assert_stayed_under_cap();
}

#[test]
fn a_plugin_sees_no_files_or_environment_and_what_it_prints_is_its_log() {
    let node = node_with_chain(0);
    load(&node, "outside", &["mode=outside"]);
    load(&node, "talk", &["mode=talk"]);
    node.wait_for_block("outside", 0);
    node.wait_for_block("talk", 0);
    assert_eq!(rows(&node, "outside")[0].1["note"], "false 0");
    assert_has(&node.ok(&["plugin", "logs", "talk"]), &["warn  block 0: a warning", "info  block 0: on stdout"]);
}

/// A real module on a chain whose blocks are scripts, for forks at exact places.
pub struct Scripted {
    pub plugin: Plugin,
    environment: Environment,
    folder: TempDir,
}

pub fn scripted_version(environment: &Environment, tag: &str) -> Loaded {
    let params = [("input", "raw"), ("mode", "script"), ("tag", tag)].map(|(name, value)| (name.into(), value.into()));
    let module = std::fs::read(plugin("test_subject")).unwrap();
    Loaded::new(&*environment.loader, module.into(), Settings { params: params.into(), ..Settings::default() }).unwrap()
}

impl Scripted {
    fn open(folder: &TempDir) -> Environment {
        let engine = Engine::new(Some(&weir_tests::checkout().join("target/compile-cache/compiled"))).unwrap();
        Environment::new(Store::open(folder.path()).unwrap(), Arc::new(engine), Vec::new())
    }

    fn wiring() -> Wiring {
        Wiring { inputs: vec!["chain".into()], from_block: None }
    }

    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let environment = Self::open(&folder);
        let schema = Schema { payload_type: "test.Block".into(), order: Order::Block.into(), ..Schema::default() };
        environment.store.create("chain", schema).unwrap().commit().unwrap();
        let plugin = Plugin::create(
            environment.clone(),
            "subject",
            scripted_version(&environment, "v1"),
            &Self::wiring(),
            false,
        )
        .unwrap();
        Self { plugin, environment, folder }
    }

    pub fn restart(self) -> Self {
        drop((self.plugin, self.environment));
        let environment = Self::open(&self.folder);
        let plugin =
            Plugin::open(environment.clone(), Record::find(&environment.store, "subject").unwrap().unwrap()).unwrap();
        Self { plugin, environment, folder: self.folder }
    }

    pub fn swap(&mut self, tag: &str) {
        self.plugin.swap(scripted_version(&self.environment, tag), &Self::wiring()).unwrap();
    }

    /// Replaces the blocks from `first` on, and runs the plugin. Block n has sequence n.
    pub fn blocks(&mut self, first: u64, scripts: &[&str]) {
        let mark = |number: u64, script: &str| Mark::of_block(number, script.to_owned(), number as i64);
        let mut writer = self.environment.store.stream("chain").unwrap().writer().unwrap();
        writer.cut(first, &first.checked_sub(1).map(|kept| mark(kept, "")).unwrap_or_default()).unwrap();
        for (number, script) in (first..).zip(scripts) {
            writer.append(mark(number, script), Bytes::from(script.to_string()), Bytes::new()).unwrap();
        }
        writer.commit().unwrap();
        while self.plugin.turn(true).unwrap() == Turn::Busy {}
    }

    /// As `key=value` words, less the count of steps.
    pub fn state_at(&mut self, sequence: Option<u64>) -> String {
        let page = self
            .plugin
            .live()
            .read_state(&StateQuery { prefix: b"k".into(), after: None, limit: 100, sequence })
            .unwrap();
        let words = page.entries.iter().map(|(key, value)| format!("{}={}", key.escape_ascii(), value.escape_ascii()));
        words.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn p3_an_undo_after_a_restart_restores_state_byte_for_byte() {
    let mut run = Scripted::new();
    run.blocks(0, &["k2=a k3=b", "k1=new k2=x k2=y k3="]);
    assert_eq!((run.state_at(None), run.state_at(Some(0))), ("k1=new k2=y".into(), "k2=a k3=b".into()));
    let mut run = run.restart();
    run.blocks(1, &[]);
    assert_eq!(run.state_at(None), "k2=a k3=b");
    assert_eq!(run.restart().state_at(None), "k2=a k3=b");
}

#[test]
fn a_halted_plugin_applies_an_invalidation_and_then_tries_again() {
    let mut run = Scripted::new();
    run.blocks(0, &["k=0", "k=1", "k=2 trap"]);
    assert!(run.plugin.live().halt().is_some());
    run.blocks(1, &["k1=b", "k2=b"]);
    assert_eq!((run.plugin.live().halt().cloned(), run.state_at(None)), (None, "k=0 k1=b k2=b".into()));
}
