use std::fs;
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tempfile::TempDir;
use weir_tests::sinks::Receiver;
use weir_tests::{Node, assert_has, free_port, json_lines, on_small_disk, plugin, succeed, wait_for, weir};

use crate::support::*;

fn wait_for_readiness(address: &str, code: u16, reason: &str) {
    wait_for(reason, || Some(answer(get(address, "/readyz"))).filter(|it| it.0 == code && it.1.contains(reason)));
}

#[test]
fn metrics_cover_every_part_and_logs_are_json() {
    let node = Node::start_with(&["--log-format", "json"]);
    node.ok(&["source", "add", "chain", "demo:interval=0,reorgs=0", "--from", "1", "--to", "30"]);
    node.ok(&["plugin", "load", &plugin("erc20_transfers"), "--name", "transfers"]);
    node.ok(&["sink", "add", "out", "null", "--input", "transfers"]);
    let done = "weir_part_block{kind=\"sink\",name=\"out\"} 30\n";
    let text = wait_for("the sink", || Some(answer(get(&node.http, "/metrics")).1).filter(|text| text.contains(done)));
    let lines = [
        "weir_ready 1\n",
        "weir_part_messages{kind=\"source\",name=\"chain\"} 30\n",
        "weir_part_state{kind=\"plugin\",name=\"transfers\",state=\"running\"} 1\n",
        &format!(
            "weir_part_records_total{{kind=\"plugin\",name=\"transfers\"}} {}\n",
            count_records(&node, "transfers")
        ),
        "weir_part_lag_messages{kind=\"sink\",name=\"out\"} 0\n",
        "weir_stream_head_sequence{stream=\"transfers\"} 29\n",
        "weir_store_bytes ",
        "# EOF\n",
    ];
    assert_has(&text, &lines);
    let logs = json_lines(&node.log());
    assert!(logs.iter().any(|line| line["level"] == "INFO" && line["message"].as_str().unwrap().contains("listening")));
}

#[test]
fn readiness_fails_on_a_stall_and_recovers_and_an_idle_part_is_no_stall() {
    let (node, mut receiver) = (Node::start_with(&["--stall-after", "1s"]), Receiver::start());
    node.ok(&["source", "add", "notes", "push"]);
    node.ok(&["source", "add", "slow", "demo:interval=3600s"]);
    node.ok(&["sink", "add", "hook", &format!("webhook:{}", receiver.url()), "--input", "notes"]);
    wait_for_readiness(&node.http, 503, "source `slow` has stalled");
    node.ok(&["source", "pause", "slow"]);
    wait_for_readiness(&node.http, 200, "ready");

    receiver.stop();
    assert_eq!(status(push(&node.http, "notes", "{}")), 200);
    wait_for_readiness(&node.http, 503, "sink `hook` has stalled");
    let metrics = answer(get(&node.http, "/metrics")).1;
    assert_has(&metrics, &["weir_part_stalled{kind=\"sink\",name=\"hook\"} 1", "weir_part_error{kind=\"sink\""]);
    assert_eq!(status(get(&node.http, "/healthz")), 200);
    let reader = token(&node, "reader", &["--scope", "read"]);
    assert_eq!(answer(get(&node.http, "/readyz")), (503, "not ready\n".into()), "a stranger learns no names");
    assert_has(&answer(get(&node.http, "/readyz").bearer_auth(reader)).1, &["hook"]);
    receiver.restart();
    wait_for_readiness(&node.http, 200, "ready");
}

/// Pushes until one is refused, and returns how many were acknowledged.
fn push_until_refused(address: &str) -> u64 {
    (0..1000).find(|n| status(push(address, "notes", &bulky(*n, 200_000))) != 200).expect("a refusal")
}

fn assert_stays_failed(address: &str) {
    assert_eq!(status(push(address, "notes", "{}")), 503);
    wait_for_readiness(address, 503, "the store has failed");
    assert_eq!(status(get(address, "/healthz")), 503);
}

fn assert_holds_and_goes_on(data: &std::path::Path, address: &str, acknowledged: u64) {
    let tail = json_lines(&succeed(weir(data).args(["stream", "tail", "notes", "--no-follow"])));
    let numbers: Vec<u64> = tail.iter().filter_map(|event| event["records"][0]["row"]["n"].as_u64()).collect();
    // The one that was refused may have reached the disk.
    assert!(acknowledged > 0 && (acknowledged..=acknowledged + 1).contains(&(numbers.len() as u64)));
    assert!(numbers.iter().copied().eq(0..numbers.len() as u64));
    wait_for("a push", || (status(push(address, "notes", "{}")) == 200).then_some(()));
    wait_for_readiness(address, 200, "ready");
    succeed(weir(data).arg("verify"));
}

#[test]
fn s2_a_failed_write_stops_acknowledgements_until_a_restart_and_loses_nothing() {
    let mut node = Node::start();
    node.ok(&["source", "add", "notes", "push"]);
    let pid = Pid::from_raw(node.pid() as i32);
    let limit = |current| prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    limit(Some(2 << 20));
    let acknowledged = push_until_refused(&node.http);
    limit(None);
    node.command(&["source", "resume", "notes"]).output().unwrap();
    assert_stays_failed(&node.http);
    if let Some(grpcurl) = weir_tests::tool("grpcurl") {
        let check = || succeed(Command::new(&grpcurl).args(["-plaintext", &node.grpc, "grpc.health.v1.Health/Check"]));
        wait_for("gRPC's health check to fail", || check().contains("NOT_SERVING").then_some(()));
    }
    node.restart();
    assert_holds_and_goes_on(&node.data_dir(), &node.http, acknowledged);
}

#[test]
fn s2_a_full_disk_fails_readiness_first_and_loses_nothing() {
    let Some(disk) = on_small_disk("watch::s2_a_full_disk_fails_readiness_first_and_loses_nothing", 80) else { return };
    let mut node = Node::start();
    node.ok(&["source", "add", "notes", "push"]);
    wait_for_readiness(&node.http, 200, "ready");
    fs::write(disk.join("ballast"), vec![1; 77 << 20]).unwrap();
    wait_for_readiness(&node.http, 503, "the disk is full");
    let acknowledged = push_until_refused(&node.http);
    fs::remove_file(disk.join("ballast")).unwrap();
    assert_stays_failed(&node.http);
    node.stop();
    node.restart();
    assert_holds_and_goes_on(&node.data_dir(), &node.http, acknowledged);
}

#[test]
fn s4_no_secret_shows_in_logs_errors_status_or_metrics() {
    use weir_tests::rpc::Anvil;

    let (Some(chain), mut receiver) = (Anvil::start(), Receiver::start()) else { return };
    let keyed = |url: &str| {
        let address = url.split('/').nth(2).unwrap();
        format!("http://user:SECRETa@{address}/?key=SECRETc")
    };
    let in_path = |url: &str| keyed(url).replace("/?", "/SECRETb?");
    let node = Node::start_with(&["--stall-after", "1s"]);
    let closed = format!("http://127.0.0.1:{}", free_port());
    let mut shown = node.fails(&["source", "add", "dead", &format!("evm-rpc:{}", in_path(&closed))]);
    let rpc = format!("evm-rpc:{}", keyed(&chain.url));
    shown += &node.ok(&["source", "add", "chain", &rpc, "--rpc-header", "x-key: SECRETd", "--rpc-poll-ms", "50"]);
    node.ok(&["source", "add", "notes", "push"]);
    let hook = format!("webhook:{}", in_path(&receiver.url()));
    shown += &node.ok(&["sink", "add", "hook", &hook, "--input", "notes", "--header", "x-key: SECRETe"]);
    let database = closed.replace("http://", "postgres://user:SECRETf@");
    shown += &node.fails(&["sink", "add", "db", &database, "--input", "notes"]);
    shown += &node.fails(&["--node", &in_path(&closed), "status"]);
    drop(chain);
    receiver.stop();
    assert_eq!(status(push(&node.http, "notes", "{}")), 200);
    node.wait_for_state("sources", "chain", "retrying");
    wait_for_readiness(&node.http, 503, "hook");

    let folder = TempDir::new().unwrap();
    let file = folder.path().join("weir.toml");
    for content in [format!("[sinks.hook]\ninput = 'notes'\nspec = '{hook}2'"), format!("[sinks.hook]\nspec = {hook}")]
    {
        fs::write(&file, content).unwrap();
        let output = node.command(&["apply", "--dry-run"]).arg(&file).output().unwrap();
        shown += &String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    }
    shown.extend(["/metrics", "/v1/status", "/readyz"].map(|path| answer(get(&node.http, path)).1));
    shown.extend([node.ok(&["status"]), node.ok(&["status", "--json"]), node.log()]);
    assert_has(&shown, &["weir_rpc_errors_total", "weir_part_error", "change sink `hook`: spec"]);
    let leaks: Vec<&str> = shown.lines().filter(|line| line.contains("SECRET")).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}
