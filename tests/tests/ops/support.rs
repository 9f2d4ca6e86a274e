//! What these tests share.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::Value;
use weir_tests::{Node, PATIENCE, Process, wait_for, weir};

pub const FAST_DEMO: &str = "demo:interval=5ms";

pub fn client() -> Client {
    Client::builder().no_proxy().timeout(PATIENCE).build().unwrap()
}

pub fn get(address: &str, path: &str) -> RequestBuilder {
    client().get(format!("http://{address}{path}"))
}

pub fn push(address: &str, stream: &str, body: &str) -> RequestBuilder {
    client().post(format!("http://{address}/v1/streams/{stream}")).body(body.to_owned())
}

/// The status and the body.
pub fn answer(request: RequestBuilder) -> (u16, String) {
    let response = request.send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

pub fn status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

/// Server-sent events, each with its id.
pub fn events(response: Response) -> impl Iterator<Item = (Option<String>, Value)> {
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let mut id = None;
    BufReader::new(response).lines().map_while(Result::ok).filter_map(move |line| {
        if let Some(own) = line.strip_prefix("id: ") {
            id = Some(own.to_owned());
        }
        let event = serde_json::from_str(line.strip_prefix("data: ")?).unwrap();
        Some((id.take(), event))
    })
}

/// Applies an event to a reader's copy of a stream, which leaves out what differs between readers.
pub fn fold(kept: &mut Vec<Value>, event: &Value) {
    match event["type"].as_str().unwrap() {
        "data" => {
            assert_eq!(event["sequence"], kept.len());
            kept.push(serde_json::json!([event["block"], event["records"]]));
        }
        "invalidate" => kept.truncate(event["sequence"].as_u64().unwrap() as usize),
        "error" => panic!("{event}"),
        _ => {}
    }
}

pub fn copy_of(node: &Node, stream: &str) -> Vec<Value> {
    let mut kept = Vec::new();
    node.data(stream).iter().for_each(|event| fold(&mut kept, event));
    kept
}

pub fn count_records(node: &Node, stream: &str) -> usize {
    node.data(stream).iter().map(|event| event["records"].as_array().unwrap().len()).sum()
}

pub fn token(node: &Node, name: &str, rights: &[&str]) -> String {
    node.ok(&[&["token", "create", name], rights].concat()).trim().into()
}

/// `weir serve` with arguments of the caller's own, once it answers.
pub fn serve(data: &Path, command: &mut Command) -> Process {
    let mut process = Process::spawn(command.env("WEIR_LOG", "off"));
    wait_for("the node to answer", || {
        assert!(process.0.try_wait().unwrap().is_none(), "the node stopped");
        weir(data).arg("status").output().ok().filter(|output| output.status.success())
    });
    process
}

/// Every file under a folder, with its size.
pub fn files(folder: &Path) -> Vec<(std::path::PathBuf, u64)> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> = entries
        .flat_map(|entry| match entry.metadata() {
            Ok(metadata) if metadata.is_file() => vec![(entry.path(), metadata.len())],
            _ => files(&entry.path()),
        })
        .collect();
    found.sort();
    found
}

/// A JSON event of about `bytes` that does not compress well.
pub fn bulky(number: u64, bytes: usize) -> String {
    let noise: Vec<u8> = (0..bytes / 16).flat_map(|_| rand::random::<[u8; 8]>()).collect();
    format!(r#"{{"n":{number},"noise":"{}"}}"#, const_hex::encode(noise))
}
