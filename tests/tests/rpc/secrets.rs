//! Keys stay out of all that the real binary shows.

use std::io::Read;

use weir_tests::rpc::{Chain, Proxy, Reply, refusal};
use weir_tests::{Node, free_port, wait_for, weir};

const SECRETS: [&str; 5] = ["USERKEY1", "PASSKEY2", "PATHKEY3", "QUERYKEY4", "HEADERKEY5"];

fn keyed(scheme: &str, address: &str) -> String {
    format!("evm-rpc:{scheme}://USERKEY1:PASSKEY2@{address}/v2/PATHKEY3?token=QUERYKEY4")
}

#[track_caller]
fn assert_hidden(shown: &str) {
    assert!(SECRETS.iter().all(|secret| !shown.contains(secret)), "{shown}");
}

#[test]
fn s4_no_key_shows_in_errors_logs_status_or_metrics() {
    let proxy = Proxy::start(Chain::new(10));
    let address = proxy.url.trim_start_matches("http://");
    let dead = format!("127.0.0.1:{}", free_port());
    let node = Node::start();
    let header = ["--rpc-header", "X-Key: Bearer HEADERKEY5", "--rpc-poll-ms", "20"];
    node.ok(&[&["source", "add", "eth", &keyed("http", address), &keyed("ws", &dead)][..], &header].concat());
    node.wait_for_block("eth", 10);
    assert!(proxy.header("authorization").unwrap().starts_with("Basic "));
    let status = node.ok(&["status"]);
    assert!(
        status.contains(&format!("http://{address}/…")) && status.contains("healthy") && status.contains("calls"),
        "{status}"
    );

    // The provider echoes every key.
    proxy.on_request(|_, _| Some(Reply::error(401, refusal(-32002, &format!("unknown key {}", SECRETS.join(" "))))));
    wait_for("the error", || node.part("sources", "eth")["error"].as_str()?.contains("unknown key").then_some(()));
    let mut metrics = String::new();
    reqwest::blocking::get(format!("http://{}/metrics", node.http)).unwrap().read_to_string(&mut metrics).unwrap();
    for shown in
        [node.ok(&["status"]), node.ok(&["status", "--json"]), node.ok(&["source", "list"]), metrics, node.log()]
    {
        assert_hidden(&shown);
    }

    let folder = tempfile::tempdir().unwrap();
    for spec in [keyed("http", address), keyed("https", &dead), keyed("ftp", &dead), keyed("http", &dead)[8..].into()] {
        let mut run = weir(folder.path());
        run.env("WEIR_LOG", "debug").args(["run", &weir_tests::plugin("logs"), "--source", &spec]).args(header);
        let output = run.output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_hidden(&String::from_utf8_lossy(&output.stderr));
    }
}
