//! The one suite that every sink passes, on the real binary.
//!
//! A chain that forks every few blocks feeds two plugins: one with a keyed table, and one that appends.
//! Meanwhile the node is killed at random points, the destination crashes, and a hot swap adds a column.
//! The destination must then hold what the stream holds, and the stream what a clean run gives.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use mongodb::bson::Bson;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;
use weir_tests::sinks::{Mongo, Nats, Postgres, Readers, Receiver, S3};
use weir_tests::{Node, json_lines, plugin, succeed, wait_for, weir};

use crate::parquet::{download, ranges};

/// Each stream is named after its table.
const STREAMS: [&str; 2] = ["balances", "rows"];
const KILLS: u32 = 9;

/// Rows as lines of `_cursor` and the columns, sorted.
type Lines = Vec<String>;

trait Destination {
    fn spec(&self, stream: &str) -> String;
    /// Crashes it, and starts it again.
    fn restart(&mut self);
    /// Its rows as JSON objects with a `_cursor`, in the form that `weir stream tail` gives values.
    fn rows(&self, stream: &str) -> Vec<Value>;

    fn is_final_only(&self) -> bool {
        false
    }

    fn options(&self) -> &[&str] {
        &[]
    }
}

fn lines(rows: impl IntoIterator<Item = Value>) -> Lines {
    let cell = |row: &Value, name| row[name].as_str().map_or_else(|| row[name].to_string(), String::from);
    let line =
        |row: Value| ["_cursor", "token", "holder", "balance", "count", "added"].map(|name| cell(&row, name)).join(" ");
    let mut lines: Lines = rows.into_iter().map(line).collect();
    lines.sort();
    lines
}

/// The last row of each key. In the append table, `count` differs in every row.
fn newest(rows: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let keyed = rows.into_iter().map(|row| (json!([row["token"], row["holder"], row["count"]]).to_string(), row));
    keyed.collect::<BTreeMap<_, _>>().into_values().collect()
}

fn with_cursor(mut row: Value, sequence: Value) -> Value {
    row["_cursor"] = sequence;
    row
}

/// The rows of the data events that no invalidation voids, in order. Sequences must have no gap or repeat.
fn changes(events: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let mut kept: Vec<Value> = Vec::new();
    for event in events {
        match event["type"].as_str().unwrap() {
            "invalidate" => kept.truncate(event["sequence"].as_u64().unwrap() as usize),
            "data" => {
                assert_eq!(event["sequence"], kept.len());
                kept.push(event);
            }
            _ => {}
        }
    }
    let rows = |event: &Value| -> Vec<Value> {
        let records = event["records"].as_array().unwrap().iter();
        records.map(|record| with_cursor(record["row"].clone(), event["sequence"].clone())).collect()
    };
    kept.iter().flat_map(rows).collect()
}

fn block(mark: &Value) -> u64 {
    mark["block"]["number"].as_u64().unwrap_or(0)
}

fn conforms(mut destination: impl Destination) {
    let (mut node, mut random) = (Node::start(), StdRng::seed_from_u64(5));
    let load_rows = |node: &Node, columns: &str| {
        node.ok(&["plugin", "load", &plugin("test_subject"), "--name", "rows", "--input", "chain", "--param", columns]);
    };
    node.ok(&["source", "add", "chain", "demo:interval=60ms,transfers=1,reorgs=3"]);
    node.ok(&["plugin", "load", &plugin("erc20_balances"), "--name", "balances", "--input", "chain"]);
    load_rows(&node, "columns=count");
    for stream in STREAMS {
        let (name, spec) = (format!("{stream}-out"), destination.spec(stream));
        node.ok(&[&["sink", "add", &name, &spec, "--input", stream], destination.options()].concat());
    }
    let sink = |node: &Node, stream: &str| {
        let report = node.part("sinks", &format!("{stream}-out"));
        assert_ne!(report["state"], "halted", "{report}");
        report
    };
    let wait_for_more = |node: &Node| {
        let head = block(&node.info("chain")["progress"]);
        wait_for("the sinks to go on", || {
            STREAMS.iter().all(|stream| sink(node, stream)["block"].as_u64() > Some(head)).then_some(())
        });
    };
    for kill in 0..KILLS {
        match kill {
            1 | 7 => wait_for_more(&node),
            3 => {
                destination.restart();
                wait_for_more(&node);
            }
            5 => load_rows(&node, "columns=count,added"),
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(random.random_range(0..400)));
        node.restart();
    }
    wait_for_more(&node);

    node.ok(&["source", "pause", "chain"]);
    let chain = node.info("chain");
    let (head, last_final) = (block(&chain["progress"]), block(&chain["final"]));
    assert!(chain["epoch"].as_u64() > Some(3) && last_final > 0, "{chain}");
    for stream in STREAMS {
        let is_settled = |info: &Value| info["progress"] == chain["progress"] && block(&info["final"]) == last_final;
        wait_for("the plugin to catch up", || Some(node.info(stream)).filter(is_settled));
    }
    // A sink that has started again and reports the last block cannot be on another branch.
    node.restart();
    let last = if destination.is_final_only() { last_final } else { head };
    for stream in STREAMS {
        let is_there = |report: &Value| report["state"] == "running" && report["block"] == last;
        wait_for("the sink to catch up", || Some(sink(&node, stream)).filter(is_there));
        let events = node.data(stream).into_iter().filter(|event| block(event) <= last);
        assert_eq!(lines(destination.rows(stream)), lines(newest(changes(events))), "{stream}");
    }
    let added: Vec<bool> = destination.rows("rows").iter().map(|row| row["added"] == "added").collect();
    assert!(added.contains(&true) && added.contains(&false));

    let (folder, to) = (TempDir::new().unwrap(), last_final.to_string());
    let clean = ["run", &plugin("erc20_balances"), "--source", "demo:interval=0,transfers=1,reorgs=0", "--to", &to];
    let clean = changes(json_lines(&succeed(weir(folder.path()).args(clean))));
    assert_eq!(changes(node.data("balances").into_iter().filter(|event| block(event) <= last_final)), clean);
}

impl Destination for Postgres {
    fn spec(&self, _: &str) -> String {
        self.url("postgres")
    }

    fn restart(&mut self) {
        Postgres::restart(self);
    }

    fn rows(&self, stream: &str) -> Vec<Value> {
        let query = match stream {
            "balances" => "SELECT _cursor, token, holder, balance::text FROM balances",
            _ => "TABLE rows",
        };
        json_lines(&self.sql("postgres", &format!("SELECT to_json(r) FROM ({query}) r")).replace(r"\\x", "0x"))
    }
}

impl Destination for Mongo {
    fn spec(&self, _: &str) -> String {
        self.url("app")
    }

    fn restart(&mut self) {
        Mongo::restart(self);
    }

    fn rows(&self, stream: &str) -> Vec<Value> {
        let cell =
            |(name, value): (String, Bson)| (name, value.as_i64().map_or_else(|| json!(value.as_str()), Value::from));
        self.documents("app", stream).into_iter().map(|document| document.into_iter().map(cell).collect()).collect()
    }
}

struct Parquet {
    bucket: Option<S3>,
    folder: TempDir,
    readers: Readers,
}

impl Parquet {
    fn path(&self, stream: &str) -> PathBuf {
        self.folder.path().join(stream)
    }
}

impl Destination for Parquet {
    fn spec(&self, stream: &str) -> String {
        format!("parquet:{}", self.bucket.as_ref().map_or(self.path(stream).display().to_string(), |s3| s3.url(stream)))
    }

    fn restart(&mut self) {
        self.bucket.iter_mut().for_each(S3::restart);
    }

    /// As DuckDB and pyarrow both read them.
    fn rows(&self, stream: &str) -> Vec<Value> {
        self.bucket.iter().for_each(|bucket| download(bucket, stream, self.folder.path()));
        assert!(ranges(&self.path(stream).join(stream)).len() > 1);
        let code = format!(
            "import json
rows = pq.read_table('{stream}', schema=pq.read_schema('{stream}/_common_metadata')).to_pylist()
assert rows == duckdb.read_parquet('{stream}/*.parquet', union_by_name=True).to_arrow_table().to_pylist()
for row in rows: print(json.dumps(row, default=lambda value: '0x' + value.hex()))"
        );
        let log = json_lines(&self.readers.python(&self.path(stream), &code));
        assert!(lines(log.clone()).windows(2).all(|pair| pair[0] != pair[1]), "a row is doubled");
        newest(log)
    }

    fn is_final_only(&self) -> bool {
        true
    }

    fn options(&self) -> &[&str] {
        &["--flush-seconds", "1"]
    }
}

struct Http {
    kind: &'static str,
    receiver: Receiver,
}

impl Destination for Http {
    fn spec(&self, _: &str) -> String {
        format!("{}:{}", self.kind, self.receiver.url())
    }

    fn restart(&mut self) {
        self.receiver.stop();
        std::thread::sleep(Duration::from_millis(500));
        self.receiver.restart();
    }

    fn rows(&self, stream: &str) -> Vec<Value> {
        let requests = self.receiver.distinct(stream).into_iter();
        if self.kind == "function" {
            return newest(changes(requests.flat_map(|request| request.json()["events"].as_array().unwrap().clone())));
        }
        let sequence = |request: &weir_tests::sinks::Request| request.header("weir-sequence").parse::<u64>().unwrap();
        let mut sequences: Vec<u64> = requests.clone().map(|request| sequence(&request)).collect();
        sequences.dedup();
        assert!(sequences.iter().copied().eq(0..sequences.len() as u64), "{sequences:?}");
        newest(requests.map(|request| with_cursor(request.json(), sequence(&request).into())))
    }

    fn is_final_only(&self) -> bool {
        self.kind == "webhook"
    }
}

impl Destination for Nats {
    fn spec(&self, _: &str) -> String {
        self.url()
    }

    fn restart(&mut self) {
        Nats::restart(self);
    }

    fn rows(&self, stream: &str) -> Vec<Value> {
        newest(changes(self.events(&format!("weir.{stream}"))))
    }
}

#[test]
fn nats() {
    Nats::start().into_iter().for_each(conforms);
}

#[test]
fn postgres() {
    Postgres::start().into_iter().for_each(conforms);
}

#[test]
fn mongodb_standalone() {
    Mongo::start(false).into_iter().for_each(conforms);
}

#[test]
fn mongodb_replica_set() {
    Mongo::start(true).into_iter().for_each(conforms);
}

#[test]
fn parquet_in_a_folder() {
    let Some(readers) = Readers::find() else { return };
    conforms(Parquet { bucket: None, folder: TempDir::new().unwrap(), readers });
}

#[test]
fn parquet_in_s3() {
    let (Some(bucket), Some(readers)) = (S3::start(), Readers::find()) else { return };
    conforms(Parquet { bucket: Some(bucket), folder: TempDir::new().unwrap(), readers });
}

#[test]
fn webhook() {
    conforms(Http { kind: "webhook", receiver: Receiver::start() });
}

#[test]
fn function() {
    conforms(Http { kind: "function", receiver: Receiver::start() });
}
