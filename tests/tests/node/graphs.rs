//! Plugins that read plugins, and the commands that reach through a graph.

use serde_json::json;
use weir_tests::{Follower, Node, assert_has, client, plugin, wait_for};

use crate::push::post;
use crate::{DEMO, final_digest, load, node_with_chain, refuse_load, rows, state};

#[test]
fn a_diamond_never_mixes_two_forks_and_equals_a_clean_run() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=5ms,reorgs=3", "--to", "400"]);
    node.load_diamond();
    let mut tail = node.command(&["stream", "tail", "diamond", "--to-block", "400"]);
    let events = weir_tests::json_lines(&weir_tests::succeed(&mut tail));
    assert!(events.iter().any(|event| event["type"] == "invalidate"));
    // Orphaned rows too.
    for record in events.iter().filter_map(|event| event["records"].as_array()).flatten() {
        assert_eq!(record["row"]["net_received"], record["row"]["balance"]);
    }
    let clean = node_with_chain(400);
    clean.load_diamond();
    assert_eq!(final_digest(&node, "diamond", 400), final_digest(&clean, "diamond", 400));
    assert_eq!(state(&node, "diamond"), state(&clean, "diamond"));
}

#[test]
fn pushed_actions_join_transfers_through_forks_and_a_replay_keeps_their_order() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", DEMO]);
    node.ok(&["source", "add", "actions", "push"]);
    node.ok(&["plugin", "load", &plugin("erc20_transfers")]);
    node.ok(&["plugin", "load", &plugin("user_activity")]);
    node.wait_for_block("erc20_transfers", 3);
    let user = rows(&node, "erc20_transfers")[0].1["to"].clone();
    for like in 1..=20 {
        assert_eq!(post(&node, "actions", &[], json!({"type": "PostLiked", "user": user}).to_string()).0, 200);
        node.wait_for_block("user_activity", 10 * like);
    }
    node.ok(&["source", "pause", "chain"]);
    let progress = node.info("chain")["progress"].take();
    let last = wait_for("every like", || {
        let is_level = node.info("user_activity")["progress"] == progress;
        rows(&node, "user_activity").pop().filter(|(_, row)| is_level && row["likes"] == 20)
    });
    assert!(last.1["transfers_received"].as_u64() > Some(0), "{last:?}");
    let replayed = node.json(&["plugin", "load", &plugin("user_activity"), "--replay"]);
    assert_eq!((&replayed["action"], &replayed["invalidated_from"]), (&json!("replayed"), &json!(null)));
}

#[test]
fn the_invalidate_hook_gives_notice_of_each_voided_row_on_a_stream_that_is_never_cut() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=10ms,reorgs=3"]);
    node.ok(&["source", "pause", "chain"]);
    node.ok(&["plugin", "load", &plugin("payment_alerts")]);
    let mut tail = node.command(&["stream", "tail", "payment_alerts", "--to-block", "150"]);
    let tail = std::thread::spawn(move || weir_tests::succeed(&mut tail));
    node.ok(&["source", "resume", "chain"]);
    let (mut held, mut voided) = (Vec::new(), Vec::new());
    for event in weir_tests::json_lines(&tail.join().unwrap()) {
        match event["type"].as_str().unwrap() {
            "data" => held.push(event),
            "invalidate" => voided.extend(held.drain(event["sequence"].as_u64().unwrap() as usize..)),
            _ => {}
        }
    }
    let noticed: Vec<_> =
        rows(&node, "payment_alerts.notices").into_iter().map(|(_, mut row)| row["tx_hash"].take()).collect();
    assert!(!voided.is_empty());
    assert!(
        voided
            .iter()
            .flat_map(|event| event["records"].as_array().unwrap())
            .all(|record| noticed.contains(&record["row"]["tx_hash"]))
    );
    assert_eq!(node.info("payment_alerts.notices")["epoch"], 0);
}

#[test]
fn f3_a_rewind_needs_cascade_and_then_plugins_rebuild_with_nothing_applied_twice() {
    let node = node_with_chain(120);
    node.load_diamond();
    let before = (final_digest(&node, "diamond", 120), state(&node, "erc20_balances"));
    let request = weir_client::SubscribeRequest { stream: "chain".into(), final_only: true, ..Default::default() };
    let strict = Follower::with(&client(&node.grpc), request);
    strict.wait_for_digest(&node.info("chain")["digest"]);

    assert_has(
        &node.fails(&["source", "rewind", "chain", "--to", "50"]),
        &["plugin `erc20_balances`", "plugin `diamond`", "--cascade"],
    );
    assert_eq!(node.info("chain")["head"], 120);
    node.ok(&["source", "pause", "chain"]);
    node.ok(&["source", "rewind", "chain", "--to", "50", "--cascade"]);
    wait_for("the rebuild", || (node.info("diamond")["progress"]["block"]["number"] == 50).then_some(()));
    assert_has(&wait_for("a distinct error", || strict.seen().error.clone()), &["cut at sequence 51", "final-only"]);
    node.ok(&["source", "resume", "chain"]);
    assert_eq!((final_digest(&node, "diamond", 120), state(&node, "erc20_balances")), before);
}

#[test]
fn a_cascading_replay_rebuilds_what_is_downstream_on_this_node_and_the_next() {
    let (node, next) = (node_with_chain(60), Node::start());
    node.load_diamond();
    next.ok(&["source", "add", "diamond", &format!("node:{}/diamond", node.grpc)]);
    let before = final_digest(&next, "diamond", 60);
    let token = format!("--param=tokens={}", rows(&node, "erc20_transfers")[0].1["token"].as_str().unwrap());
    let clean = node_with_chain(60);
    for module in ["erc20_transfers", "erc20_balances"] {
        assert_has(
            &node.fails(&["plugin", "load", &plugin(module), &token, "--replay"]),
            &["plugin `diamond`", "--cascade"],
        );
        node.ok(&["plugin", "load", &plugin(module), &token, "--replay", "--cascade"]);
        clean.ok(&["plugin", "load", &plugin(module), &token]);
    }
    clean.ok(&["plugin", "load", &plugin("diamond")]);
    let after = final_digest(&clean, "diamond", 60);
    assert_ne!(after, before);
    wait_for("both nodes to change", || {
        [&node, &next].iter().all(|node| node.info("diamond")["digest"] == after).then_some(())
    });
}

#[test]
fn a_cycle_is_refused_and_so_is_removing_what_is_read() {
    let node = node_with_chain(5);
    node.load_diamond();
    let cycle = [
        "plugin",
        "load",
        &plugin("diamond"),
        "--name",
        "erc20_transfers",
        "--input",
        "diamond",
        "--input",
        "erc20_balances",
        "--replay",
        "--cascade",
    ];
    assert_has(&node.fails(&cycle), &["would make a cycle"]);
    assert_has(&refuse_load(&node, "chain", &["--input=chain"]), &["chain"]);
    assert_has(&node.fails(&["plugin", "remove", "erc20_balances"]), &["read by plugin `diamond`"]);
    assert_has(&node.fails(&["source", "remove", "chain"]), &["plugin `erc20_transfers`"]);
    let reader = Follower::start(&node.grpc, "diamond");
    reader.wait_for_digest(&final_digest(&node, "diamond", 5));
    for (kind, name) in
        [("plugin", "diamond"), ("plugin", "erc20_balances"), ("plugin", "erc20_transfers"), ("source", "chain")]
    {
        node.ok(&[kind, "remove", name]);
    }
    assert_eq!(node.json(&["stream", "list"]), json!([]));
    assert_has(&wait_for("its reader's error", || reader.seen().error.clone()), &["was removed"]);
}

#[test]
fn state_is_read_as_of_any_sequence_back_to_the_last_final_one() {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=5ms,reorgs=0"]);
    load(&node, "subject", &[]);
    node.wait_for_block("subject", 20);
    node.ok(&["source", "pause", "chain"]);
    let chain = node.info("chain");
    wait_for("the plugin", || {
        Some(node.info("subject")).filter(|info| (&info["head"], &info["final"]) == (&chain["head"], &chain["final"]))
    });
    let (last_final, head) = (chain["final"]["sequence"].as_u64().unwrap(), chain["head"].as_u64().unwrap());
    for sequence in last_final..=head {
        let page = node.json(&["plugin", "state", "subject", "count", "--at", &sequence.to_string()]);
        let count = u64::from_str_radix(&page["entries"][0]["value"].as_str().unwrap()[2..], 16).unwrap();
        assert_eq!((page["sequence"].as_u64(), count), (Some(sequence), sequence + 1));
    }
    assert_has(
        &node.fails(&["plugin", "state", "subject", "--at", "1"]),
        &[&format!("sequence {last_final} or later")],
    );
    assert_eq!(node.json(&["plugin", "state", "subject", "coun"])["entries"], json!([]));
}

#[test]
fn a_copy_can_start_at_a_block_and_fails_over_between_replicas() {
    let mut replicas = [Node::start(), Node::start()];
    for replica in &replicas {
        replica.ok(&["source", "add", "chain", "demo:interval=10ms", "--to", "300"]);
    }
    let specs = replicas.each_ref().map(|replica| format!("node:{}/chain", replica.grpc));
    let node = Node::start();
    node.ok(&["source", "add", "chain", &specs[0], &specs[1], "--from", "20"]);
    node.ok(&["plugin", "load", &plugin("erc20_transfers")]);
    node.wait_for_block("chain", 60);
    replicas[0].kill();
    replicas[1].ok(&["plugin", "load", &plugin("erc20_transfers"), "--from", "20"]);
    assert_eq!(final_digest(&node, "erc20_transfers", 300), final_digest(&replicas[1], "erc20_transfers", 300));
    assert_eq!(node.data("chain")[0]["block"]["number"], 20);
}
