//! Changing a running plugin: hot swaps, rollbacks and replays.

use std::process::Stdio;

use serde_json::{Value, json};
use weir_tests::{Follower, Node, Process, assert_has, plugin, wait_for};

use crate::sandbox::Scripted;
use crate::{DEMO, args, final_digest, load, node_with_chain, refuse_load, rows, subject};

/// Each block was run once, by the version that `inspect` names for it, on the state that the last one left.
fn assert_each_block_ran_once_on_record(node: &Node) {
    let details = node.json(&["plugin", "inspect", "subject"]);
    for (sequence, (block, row)) in rows(node, "subject").into_iter().enumerate() {
        let ranges = details["ranges"].as_array().unwrap();
        let range = ranges.iter().rfind(|range| range["first_sequence"].as_u64().unwrap() <= block).unwrap();
        let version = &details["versions"][range["version"].as_u64().unwrap() as usize - 1];
        assert_eq!((block, &row["count"]), (sequence as u64, &json!((block + 1).to_string())));
        assert_eq!(row["tag"], version["params"]["tag"], "block {block}");
    }
}

/// Pauses the chain, and waits until the plugin has all of it.
fn settle(node: &Node) -> Value {
    node.ok(&["source", "pause", "chain"]);
    let progress = node.info("chain")["progress"].take();
    wait_for("the plugin to catch up", || Some(node.info("subject")).filter(|info| info["progress"] == progress))["digest"].take()
}

#[test]
fn a_hundred_swaps_under_load_lose_and_repeat_nothing_and_no_client_reconnects() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", DEMO]);
    load(&node, "subject", &["tag=0"]);
    let client = Follower::start(&node.grpc, "subject");
    for swap in 1..=100 {
        assert_eq!(load(&node, "subject", &[&format!("tag={swap}")])["version"], swap + 1);
        wait_for("its first step", || node.part("plugins", "subject")["on_probation"].is_null().then_some(()));
    }
    client.wait_for_digest(&settle(&node));
    assert_eq!(client.seen().lost_connections, 0);
    assert!(!client.seen().cuts.is_empty(), "there were forks");
    assert_eq!(node.json(&["plugin", "inspect", "subject"])["ranges"].as_array().unwrap().len(), 101);
    assert_each_block_ran_once_on_record(&node);
}

#[test]
fn p6_a_kill_in_mid_swap_leaves_each_block_to_one_version_on_record() {
    let mut node = Node::start();
    node.ok(&["source", "add", "chain", DEMO]);
    load(&node, "subject", &["tag=first"]);
    let client = Follower::start(&node.grpc, "subject");
    let started = std::time::Instant::now();
    load(&node, "subject", &["tag=second"]);
    let swap_time = started.elapsed();
    for round in 0..12 {
        let mut command = node.command(&args(&subject("subject", &[&format!("tag={round}")])));
        let _swapping = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
        std::thread::sleep(swap_time * (round + 4) / 10);
        node.restart();
    }
    client.wait_for_digest(&settle(&node));
    assert_each_block_ran_once_on_record(&node);
}

#[test]
fn p6_a_fork_across_a_swap_reverts_both_versions_and_moves_the_boundary_down() {
    let mut run = Scripted::new();
    run.blocks(0, &["k=0", "k1=v1"]);
    run.swap("v2");
    let mut run = run.restart();
    run.blocks(2, &["k2=v2", "k="]);
    let boundaries = |run: &mut Scripted| {
        run.plugin.live().ranges().iter().map(|range| (range.version, range.first_sequence)).collect::<Vec<_>>()
    };
    assert_eq!(boundaries(&mut run), [(1, 0), (2, 2)]);
    run.blocks(1, &["k3=b"]);
    assert_eq!((run.state_at(None), boundaries(&mut run)), ("k=0 k3=b".into(), vec![(1, 0), (2, 1)]));
}

#[test]
fn p7_a_module_that_does_not_fit_is_refused_and_the_old_version_goes_on() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", DEMO]);
    load(&node, "subject", &["tag=v1"]);
    let client = Follower::start(&node.grpc, "subject");

    let export = |name: &str| format!(r#"(func (export "{name}") (canon lift (core func $i "f")))"#);
    let exports = ["describe", "process", "invalidate"].map(export).concat();
    let other_abi =
        format!(r#"(component (core module $m (func (export "f"))) (core instance $i (instantiate $m)) {exports})"#);
    let good = std::fs::read(plugin("test_subject")).unwrap();
    for (module, cause) in [
        (good[..good.len() / 2].to_vec(), "not a valid module"),
        (
            wat::parse_str(r#"(component (import "acme:ledger/api" (instance (export "f" (func)))))"#).unwrap(),
            "acme:ledger/api",
        ),
        (wat::parse_str("(component)").unwrap(), "does not export `describe`"),
        (wat::parse_str(r#"(module (import "env" "output" (func)))"#).unwrap(), "not a weir plugin"),
        (wat::parse_str(other_abi).unwrap(), "another version of weir's interface"),
    ] {
        let path = node.data_dir().with_file_name("bad.wasm");
        std::fs::write(&path, module).unwrap();
        assert_has(&node.fails(&["plugin", "load", path.to_str().unwrap(), "--name", "subject"]), &[cause, "\nhelp: "]);
    }
    for (param, cause) in [
        ("columns=tag,count", "column `note` is gone"),
        ("state_version=2", "it expects state version 2, but the stored state is version 0"),
        (r#"input={"logs":[{}]}"#, "filter"),
        ("--from=3", "first block changed"),
    ] {
        assert_has(
            &refuse_load(&node, "subject", &[param]),
            &[cause, "version 1 is still running", "help: pass --replay"],
        );
    }

    // Whether its first step comes before or after the reply, it never takes over.
    node.command(&args(&subject("subject", &["mode=trap", "tag=bad"]))).output().unwrap();
    wait_for("its rejection", || {
        Some(node.json(&["plugin", "inspect", "subject"]))
            .filter(|details| details["versions"][1]["state"] == "rejected")
    });
    client.wait_for_digest(&settle(&node));
    assert!(rows(&node, "subject").iter().all(|(_, row)| row["tag"] == "v1"));
    assert_each_block_ran_once_on_record(&node);
    assert_eq!(
        (client.seen().lost_connections, node.part("plugins", "subject")["state"].take()),
        (0, json!("running"))
    );
}

#[test]
fn a_column_added_in_the_middle_moves_no_field_and_a_rollback_restores_params() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=10ms,reorgs=0"]);
    let run_on = || node.wait_for_block("subject", node.info("chain")["head"].as_u64().unwrap_or(0) + 3);
    load(&node, "subject", &["tag=v1"]);
    run_on();
    load(&node, "subject", &["tag=v2", "columns=tag,extra,count,note"]);
    run_on();
    load(&node, "subject", &["tag=v3"]);
    run_on();
    assert_eq!(node.json(&["plugin", "rollback", "subject"])["params"]["tag"], "v2");
    run_on();
    let columns = node.json(&["stream", "schema", "subject"])["tables"][0]["columns"].take();
    assert_eq!(
        (&columns[1]["name"], &columns[3]["name"], &columns[3]["nullable"]),
        (&json!("count"), &json!("extra"), &json!(true))
    );
    let mut seen: Vec<String> = rows(&node, "subject")
        .iter()
        .map(|(_, row)| format!("{} {}", row["tag"], row["extra"]).replace('"', ""))
        .collect();
    seen.dedup();
    assert_eq!(seen, ["v1 null", "v2 extra", "v3 extra", "v2 extra"]);
    settle(&node);
    assert_each_block_ran_once_on_record(&node);
}

#[test]
fn a_replay_keeps_its_client_served_and_invalidates_only_what_differs() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=3ms,reorgs=0"]);
    load(&node, "subject", &[]);
    let client = Follower::start(&node.grpc, "subject");
    node.wait_for_block("subject", 100);

    let same = load(&node, "subject", &["state_version=2", "--replay"]);
    assert_eq!((&same["action"], &same["invalidated_from"]), (&json!("replayed"), &Value::Null));

    // A replay that cannot finish shows that the old version serves meanwhile.
    load(&node, "subject", &["mode=loop", "at=50", "--time-limit=3600000", "--replay", "--detach"]);
    let served = client.seen().messages.len();
    wait_for("more messages", || (client.seen().messages.len() > served + 50).then_some(()));
    wait_for("the replay's progress", || {
        Some(node.part("plugins", "subject")).filter(|plugin| plugin["replay"]["version"] == 3)
    });
    node.ok(&["plugin", "cancel", "subject"]);
    assert_has(
        &refuse_load(&node, "subject", &["mode=trap", "at=50", "--replay"]),
        &["version 4 failed on block 50", "version 2 is still running"],
    );
    assert!(client.seen().cuts.is_empty());

    assert_eq!(load(&node, "subject", &["mode=outside", "at=60", "--replay"])["invalidated_from"], 60);
    client.wait_for_digest(&settle(&node));
    let seen = client.seen();
    let cuts: Vec<_> = seen.cuts.iter().map(|cut| (cut.sequence, cut.kept.number(), cut.below_final)).collect();
    assert_eq!((cuts, seen.lost_connections), (vec![(60, Some(59), true)], 0));
    assert_eq!(node.json(&["stream", "list"]).as_array().unwrap().len(), 2, "no shadow is left");
}

#[test]
fn a_replay_survives_a_restart_and_may_change_the_schema() {
    let mut node = node_with_chain(300);
    load(&node, "subject", &[]);
    let old = final_digest(&node, "subject", 300);
    node.ok(&["plugin", "pause", "subject"]);
    load(&node, "subject", &["columns=count", "--replay", "--detach"]);
    node.restart();
    assert_eq!(
        (node.part("plugins", "subject")["state"] != "halted", node.info("subject")["digest"].take()),
        (true, old)
    );
    node.ok(&["plugin", "resume", "subject"]);
    node.restart();
    wait_for("the switch", || Some(node.part("plugins", "subject")).filter(|plugin| plugin["version"] == 2));
    load(&node, "clean", &["columns=count"]);
    assert_eq!(final_digest(&node, "subject", 300), final_digest(&node, "clean", 300));
}
