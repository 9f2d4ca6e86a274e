//! The node's JSON reports, worded for people.

use std::fmt::Write;

use comfy_table::{Table, presets};
use serde_json::Value;

use crate::command::Kind;

/// Plugins and servers choose some of what is shown, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n' && character != '\t', "\u{fffd}")
}

/// What failed, then the rest indented, with `help:` lines at the margin.
pub fn error(error: &anyhow::Error) -> String {
    let text = printable(&format!("{error:#}"));
    let lines = text
        .lines()
        .enumerate()
        .map(|(index, line)| if index == 0 || line.starts_with("help:") { line.into() } else { format!("  {line}") });
    lines.collect::<Vec<_>>().join("\n")
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A row for each of `rows`. Each column is a heading and a JSON pointer.
pub fn table(rows: &Value, columns: &[(&str, &str)]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|(heading, _)| heading));
    for row in items(rows) {
        table.add_row(columns.iter().map(|(_, pointer)| text(row.pointer(pointer).unwrap_or(&Value::Null))));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

fn mark(mark: &Value) -> String {
    match (&mark["block"]["number"], &mark["time"]) {
        (Value::Null, Value::Null) => "the start".into(),
        (Value::Null, time) => text(time),
        (number, _) => format!("block {number}"),
    }
}

pub fn status(status: &Value) -> String {
    let [version, grpc, http, data] = ["version", "grpc", "http", "data_dir"].map(|field| text(&status[field]));
    let mut out = format!("weir {version}: gRPC on {grpc}, HTTP on {http}, data in {data}\n");
    if let Some(error) = status["store_error"].as_str() {
        let _ = writeln!(out, "the store has failed, and takes no writes until a restart: {error}");
    }
    for (kind, field) in [(Kind::Source, "sources"), (Kind::Plugin, "plugins"), (Kind::Sink, "sinks")] {
        let _ = write!(out, "\n{}", parts(kind, &status[field]));
    }
    out
}

pub fn parts(kind: Kind, parts: &Value) -> String {
    if items(parts).is_empty() {
        return format!("no {kind}s\n");
    }
    let own: &[(&str, &str)] = match kind {
        Kind::Source => &[("UPSTREAM", "/upstream_head"), ("HEAD", "/head"), ("SPEC", "/spec")],
        Kind::Plugin => &[("HEAD", "/head"), ("VERSION", "/version"), ("INPUTS", "/inputs")],
        Kind::Sink => &[("INPUT", "/input"), ("SPEC", "/spec")],
    };
    let heading = kind.to_string().to_uppercase();
    let mut out = table(parts, &[&[(&heading[..], "/name"), ("STATE", "/state"), ("BLOCK", "/block")], own].concat());
    for part in items(parts) {
        let name = text(&part["name"]);
        if let Some(error) = part["error"].as_str() {
            let _ = writeln!(out, "{name}: {}", error.replace('\n', "\n  "));
        }
        if let Some(error) = part["archive"]["error"].as_str() {
            let _ = writeln!(out, "{name}: cannot archive: {error}");
        }
        if let Some(queue) = part.get("queue") {
            let [workers, queued, joined, failures] =
                ["workers", "queued", "joined", "failures"].map(|field| &queue[field]);
            let _ = match queue["note"].as_str() {
                Some(note) => writeln!(out, "{name}: {note}"),
                None if *queued == 0 => Ok(()),
                None => {
                    writeln!(out, "{name}: {workers} workers, {joined} jobs joined, {queued} queued, {failures} failed")
                }
            };
        }
        if part["replay"].is_object() {
            let _ = writeln!(out, "{name}: replaying {}", text(&part["replay"]));
        }
        for endpoint in items(&part["endpoints"]) {
            let [url, state, calls, requests, errors] =
                ["url", "state", "calls", "requests", "errors"].map(|field| text(&endpoint[field]));
            let error = endpoint["error"].as_str().map(|error| format!(": {error}")).unwrap_or_default();
            let _ =
                writeln!(out, "{name}: {url} {state}, {calls} calls in {requests} requests, {errors} errors{error}");
        }
    }
    out
}

pub fn streams(streams: &Value) -> String {
    let columns = [
        ("STREAM", "/name"),
        ("HEAD", "/head"),
        ("FINAL", "/final/sequence"),
        ("BLOCK", "/progress/block/number"),
        ("TYPE", "/payload_type"),
    ];
    if items(streams).is_empty() { "no streams".into() } else { table(streams, &columns) }
}

pub fn stream(info: &Value) -> String {
    let [name, kind, head, digest, epoch] =
        ["name", "payload_type", "head", "digest", "epoch"].map(|field| text(&info[field]));
    let (progress, last_final, final_mark) =
        (mark(&info["progress"]), text(&info["final"]["sequence"]), mark(&info["final"]));
    format!(
        "stream    {name} ({kind})\nhead      {head}\nprogress  {progress}\nfinal     {last_final}, {final_mark}\ndigest    {digest}\nepoch     {epoch}"
    )
}

fn tables(heading: &str, tables: &Value) -> String {
    let mut out = String::new();
    for one in items(tables) {
        let key = if items(&one["key"]).is_empty() { String::new() } else { format!(", key ({})", text(&one["key"])) };
        let _ = writeln!(out, "{heading} {}: {}{key}", text(&one["name"]), text(&one["kind"]));
        for column in items(&one["columns"]) {
            let flag = |field: &str, word| if column[field] == true { word } else { "" };
            let _ = writeln!(
                out,
                "  {:<20} {}{}{}",
                text(&column["name"]),
                flag("nullable", "optional "),
                flag("list", "list of "),
                text(&column["type"])
            );
        }
    }
    out
}

pub fn schema(schema: &Value) -> String {
    let coverage = &schema["coverage"];
    let mut out = format!("{}, in {} order", text(&schema["payload_type"]), text(&schema["order"]));
    for (field, words) in
        [("chain_id", "of chain"), ("first_block", "from block"), ("detail", "at detail"), ("filter", "matching")]
    {
        if !coverage[field].is_null() && coverage[field] != "" {
            let _ = write!(out, ", {words} {}", text(&coverage[field]));
        }
    }
    out + "\n" + &tables("table", &schema["tables"])
}

pub fn manifest(manifest: &Value) -> String {
    let mut out = format!(
        "{} {}, state version {}\n",
        text(&manifest["name"]),
        text(&manifest["version"]),
        manifest["state_version"]
    );
    if let Some(block) = manifest["start_block"].as_u64() {
        let _ = writeln!(out, "starts at block {block}");
    }
    for input in items(&manifest["inputs"]) {
        let name = text(&input["name"]);
        let _ = match (input["payload_type"].as_str(), &input["filter"]) {
            (Some(payload), Value::Null) => writeln!(out, "input {name}: whole {payload}"),
            (Some(payload), filter) => writeln!(out, "input {name}: {payload} matching {filter}"),
            (None, _) => write!(out, "{}", tables(&format!("input {name}: table"), &input["tables"])),
        };
    }
    out += &(tables("table", &manifest["tables"]) + &tables("notice", &manifest["notices"]));
    let calls =
        if manifest["uses_eth_call"] == true { ", and call contracts if loaded with --allow eth-call" } else { "" };
    let instance = if manifest["reuse_instance"] == true {
        "one instance runs many steps"
    } else {
        "each step runs in a fresh instance"
    };
    out + &format!("may keep state and log{calls}; has no files, network or environment\n{instance}")
}

pub fn plugin(plugin: &Value) -> String {
    let mut out = parts(Kind::Plugin, &Value::Array(vec![plugin.clone()]));
    let versions = [
        ("VERSION", "/version"),
        ("STATE", "/state"),
        ("LOADED", "/loaded_at"),
        ("MODULE", "/module"),
        ("LABEL", "/label"),
        ("PARAMS", "/params"),
    ];
    let _ = write!(out, "\n{}\n\n{}\n", manifest(&plugin["manifest"]), table(&plugin["versions"], &versions));
    for range in items(&plugin["ranges"]) {
        let _ = writeln!(
            out,
            "version {} ran from sequence {}, after {}",
            range["version"],
            range["first_sequence"],
            mark(&range["after"])
        );
    }
    for version in items(&plugin["versions"]).iter().filter(|version| version["rejected"].is_string()) {
        let _ = writeln!(
            out,
            "version {} was turned down: {}",
            version["version"],
            text(&version["rejected"]).replace('\n', "\n  ")
        );
    }
    out
}

pub fn load(report: &Value) -> String {
    let (name, version) = (text(&report["name"]), &report["version"]);
    let mut out = match report["action"].as_str() {
        Some("created") => format!("loaded plugin `{name}`, reading {}", text(&report["inputs"])),
        Some("replaying") => {
            format!("plugin `{name}` is replaying with version {version}; `weir status` shows how far it is")
        }
        Some("replayed") => match report["invalidated_from"].as_u64() {
            Some(sequence) => format!(
                "plugin `{name}` runs version {version}; its messages from sequence {sequence} on were replaced"
            ),
            None => format!("plugin `{name}` runs version {version}; none of its messages changed"),
        },
        _ => format!(
            "swapped plugin `{name}` to version {version}, which applies after {}; earlier rows stay as they are",
            mark(&report["after"])
        ),
    };
    if report["on_probation"] == true {
        out += "\nif its first step fails, the previous version takes over again";
    }
    if report["params"].as_object().is_some_and(|params| !params.is_empty()) {
        let _ = write!(out, "\nparameters: {}", text(&report["params"]));
    }
    out
}

pub fn log_line(line: &Value) -> String {
    let time = weir_stream::Value::Timestamp(line["time"].as_i64().unwrap_or(0) / 1000 * 1000);
    let block = line["block"].as_u64().map(|block| format!("block {block}: ")).unwrap_or_default();
    format!("{time} {:<5} {block}{}", text(&line["level"]), text(&line["message"]))
}

pub fn state(page: &Value) -> String {
    let more = if page["more"] == true { "there are more; pass --after with the last key" } else { "" };
    format!(
        "as of sequence {}\n{}{more}",
        text(&page["sequence"]),
        table(&page["entries"], &[("KEY", "/key"), ("VALUE", "/value")])
    )
}
