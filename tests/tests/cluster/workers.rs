//! Backfills through the work queue.

use std::fs;

use futures::TryStreamExt;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use weir_tests::cluster::{self, RPC, Worker};
use weir_tests::firehose::files_ending;
use weir_tests::rpc::{Call, Chain, Proxy, Reply, Upstream, number};
use weir_tests::sinks::{Nats, S3, block_on};
use weir_tests::{Node, plugin, wait_for};

use crate::{add_rpc, chain, hashes, hashes_of, wait_for_archive, wait_for_error};

const SOURCE: (&str, &str) = ("sources", "eth");

/// The height of a call for a whole block.
fn fetched(call: &Call) -> Option<u64> {
    (call.method == "eth_getBlockByNumber" && call.params[1] == true).then(|| number(&call.params[0]))
}

/// The paths and checksums of the files below `prefix` that hold blocks.
fn files(s3: &S3, prefix: &str) -> Vec<(String, Option<String>)> {
    let listed: Vec<_> = block_on(s3.bucket().list(Some(&prefix.into())).try_collect()).unwrap();
    let files = listed.into_iter().map(|meta| (meta.location.as_ref()[prefix.len()..].to_owned(), meta.e_tag));
    let mut files: Vec<_> =
        files.filter(|(path, _)| !path.contains("/results/") && !path.contains("/index/")).collect();
    files.sort();
    files
}

fn joined(node: &Node, kind: &str, name: &str) -> u64 {
    node.part(kind, name)["queue"]["joined"].as_u64().unwrap_or(0)
}

fn load(node: &Node, module: &str, name: &str, options: &[&str]) {
    node.ok(&[&["plugin", "load", &plugin(module), "--name", name, "--input", "eth"], options].concat());
}

/// What must not depend on where a stream was made.
fn outcome(node: &Node, stream: &str, head: u64) -> [Value; 4] {
    let is_settled = |info: &Value| info["final"]["block"]["number"] == head - 64;
    node.wait_for_block(stream, head);
    let info = wait_for("finality", || Some(node.info(stream)).filter(is_settled));
    ["digest", "head", "progress", "final"].map(|field| info[field].clone())
}

#[test]
fn three_workers_of_which_one_is_killed_in_mid_range_give_the_digest_of_one_process() {
    let (Some(s3), Some(nats)) = (S3::start(), Nats::start()) else { return };
    // Heights are skipped on both sides of a border between ranges, and for a whole bundle and more across another.
    let chain = Chain { skipped: [999, 1000].into_iter().chain(2900..3099).collect(), ..chain(4250) };
    let [nodes, workers, doomed] = [(); 3].map(|()| Proxy::start(chain.clone()));
    doomed.on_request(|calls, _| {
        calls
            .iter()
            .filter_map(fetched)
            .any(|height| height % 1000 >= 450)
            .then(|| Reply { hangs: true, ..Reply::new(200, "") })
    });
    let mut node = cluster::node(&cluster::direct(&s3, "many"), &format!("{}/hunter2", nodes.url));
    add_rpc(&node, &["--from", "50", "--queue", &nats.url()]);
    wait_for_error(&node, SOURCE, "/error", "no worker serves the queue");
    let jobs = nats.messages("weir-work.default.jobs.>");
    let bodies: String = jobs.iter().map(|job| String::from_utf8_lossy(&job.payload)).collect();
    assert!(
        jobs.len() == 5 && bodies.contains("${RPC_URL}") && !bodies.contains("hunter2") && !bodies.contains("testtest")
    );
    let victim = Worker::start(&nats.url(), &doomed.url);
    wait_for("a range to be half written", || {
        files(&s3, "many").iter().find(|(path, _)| path.contains("300.side")).map(drop)
    });
    let others = [(); 2].map(|()| Worker::start(&nats.url(), &workers.url));
    drop(victim);
    node.restart();

    let alone = cluster::node(&cluster::direct(&s3, "one"), &doomed.url);
    doomed.on_request(|_, _| None);
    add_rpc(&alone, &["--from", "50"]);
    assert_eq!(outcome(&node, "eth", 4250), outcome(&alone, "eth", 4250));
    assert_eq!(joined(&node, "sources", "eth"), 5);
    assert_eq!(nodes.calls("").iter().filter_map(fetched).min(), Some(4100), "the node fetches only the rest");
    wait_for_archive(&alone, "eth", 4099);
    assert_eq!(files(&s3, "many"), files(&s3, "one"));
    assert_eq!(hashes(&node, "eth"), hashes_of(&chain, 50));
    node.ok(&["verify"]);

    // The same for a plugin, whose worker dies with a job in hand.
    let [first, second] = others;
    drop(second);
    kill_process(Pid::from_child(&first.process.0), Signal::STOP).unwrap();
    load(&node, "erc20_transfers", "transfers", &["--queue", &nats.url()]);
    load(&alone, "erc20_transfers", "transfers", &[]);
    let _others = [(); 2].map(|()| Worker::start(&nats.url(), &workers.url));
    drop(first);
    assert_eq!(outcome(&node, "transfers", 4250), outcome(&alone, "transfers", 4250));
    assert_eq!(joined(&node, "plugins", "transfers"), 4);
    for count in ["steps", "records"] {
        assert_eq!(node.part("plugins", "transfers")[count], alone.part("plugins", "transfers")[count]);
    }
}

#[test]
fn a_failing_job_is_shown_and_leaves_no_short_bundle() {
    let Some(mut nats) = Nats::start() else { return };
    let (folder, chain) = (TempDir::new().unwrap(), chain(2200));
    let [good, gappy] = [(); 2].map(|()| Proxy::start(chain.clone()));
    let astray = Proxy::start(Chain { seed: 2, ..chain.clone() });
    let node = cluster::node(folder.path().to_str().unwrap(), &good.url);
    add_rpc(&node, &["--queue", &nats.url()]);

    let worker = Worker::start(&nats.url(), &astray.url);
    let error = wait_for_error(&node, SOURCE, "/error", "the job for blocks 0 to 999 failed");
    assert!(error.contains("has another block 2100 than the node's"), "{error}");
    wait_for("the queue's line", || node.ok(&["status"]).find("eth: 1 workers, 0 jobs joined, 3 queued"));
    assert!(worker.process.terminate().success());
    assert_eq!(files_ending(folder.path(), ".zst").len(), 0);

    // Each of these stops with a job in hand.
    let stuck = Proxy::start(chain.clone());
    stuck.on_request(|_, _| Some(Reply { hangs: true, ..Reply::new(200, "") }));
    wait_for("a job to be blamed", || {
        let (before, worker) = (stuck.calls("").len(), Worker::start(&nats.url(), &stuck.url));
        wait_for("a job to be taken", || (stuck.calls("").len() > before).then_some(()));
        let is_blamed = worker.log().contains("5 workers stopped while they ran it");
        assert!(worker.process.terminate().success());
        is_blamed.then_some(())
    });

    // By number it lacks the last block of a bundle, and the last and the first of a range.
    let lacks = |call: &Call| ["0x63", "0x3e7", "0x3e8"].contains(&call.params[0].as_str().unwrap_or_default());
    gappy.on_call(move |call, chain| if lacks(call) { Ok(Value::Null) } else { chain.answer(call) });
    let _worker = Worker::start(&nats.url(), &gappy.url);
    nats.wipe();
    node.wait_for_block("eth", 2200);
    assert_eq!(hashes(&node, "eth"), hashes_of(&chain, 0));
    assert_eq!(joined(&node, "sources", "eth"), 3);
}

#[test]
fn a_plugin_gives_the_same_on_workers_whatever_it_does() {
    let Some(nats) = Nats::start() else { return };
    let (folder, rpc, queue) = (TempDir::new().unwrap(), Proxy::start(chain(3200)), nats.url() + "/plugins");
    let mut node = cluster::node(folder.path().to_str().unwrap(), &rpc.url);
    let worker = Worker::start(&queue, &rpc.url);
    add_rpc(&node, &["--queue", &queue]);
    node.wait_for_block("eth", 3200);
    let twins = |node: &Node, name: &str, options: &[&str]| {
        load(node, "test_subject", name, &[options, &["--queue", &queue]].concat());
        load(node, "test_subject", &format!("{name}-alone"), options);
    };
    let assert_alike = |node: &Node, name: &str| {
        assert_eq!(outcome(node, name, 3200), outcome(node, &format!("{name}-alone"), 3200), "{name}");
    };

    twins(&node, "counts", &["--from", "2000"]);
    assert_alike(&node, "counts");
    assert!(node.ok(&["status"]).contains("counts: it uses state, so it runs in the node"));

    let sparse = r#"input={"logs":[{"addresses":["0x00000000000000000000000000000000000000a0"]}]}"#;
    twins(
        &node,
        "traps",
        &["--from", "150", "--param=stateless=1", "--param=mode=trap", "--param=at=1500", "--param", sparse],
    );
    let [own, alone] = ["traps", "traps-alone"].map(|name| node.wait_for_state("plugins", name, "halted"));
    assert!(own["error"].as_str().unwrap().contains("failed on block 1505") && own["error"] == alone["error"], "{own}");
    assert_eq!(node.info("traps")["digest"], node.info("traps-alone")["digest"]);
    // The fixed version keeps the queue, and so does a replay.
    for options in [&["--param=mode="][..], &["--param=tag=new", "--replay"]] {
        let jobs = || worker.log().matches("ran plugin `traps`").count();
        let before = jobs();
        ["traps", "traps-alone"].iter().for_each(|name| load(&node, "test_subject", name, options));
        assert_alike(&node, "traps");
        assert!(jobs() > before, "{}", worker.log());
    }

    // With no worker, a second plugin of the same logic finds the results, and one of other logic waits.
    assert!(worker.process.terminate().success());
    let like = |name, tag| {
        load(
            &node,
            "test_subject",
            name,
            &[
                "--param=stateless=1",
                "--param=at=1500",
                "--param",
                sparse,
                "--param",
                tag,
                "--from",
                "150",
                "--queue",
                &queue,
            ],
        )
    };
    let results = files_ending(folder.path(), "");
    let damaged = results.iter().filter(|path| path.to_string_lossy().contains("/0000001000-0000001999."));
    assert!(damaged.map(|path| fs::write(path, "damaged").unwrap()).count() > 0);
    like("again", "tag=new");
    assert_eq!(outcome(&node, "again", 3200), outcome(&node, "traps", 3200));
    like("waits", "tag=other");
    node.restart();
    wait_for_error(&node, ("plugins", "waits"), "/error", "no worker serves the queue");
    load(&node, "test_subject", "waits", &["--queue", ""]);
    node.wait_for_block("waits", 3200);
}

#[test]
fn what_workers_cannot_do_is_refused_at_once() {
    let Some(nats) = Nats::start() else { return };
    let (folder, rpc, queue) = (TempDir::new().unwrap(), Proxy::start(chain(10)), nats.url());
    let node = cluster::node(folder.path().to_str().unwrap(), &rpc.url);
    let keyed = "s3://weir/x?endpoint=http://127.0.0.1:1&access_key_id=test&secret_access_key=hunter2";
    let (plain, careless) = (Node::start(), cluster::node(keyed, &rpc.url));
    let (path, user) = (format!("{}/v2/hunter2", rpc.spec()), rpc.spec().replace("//", "//me:hunter2@"));
    for (node, words, reason) in [
        (&node, &["demo"][..], "only from `evm-rpc`"),
        (&node, &[RPC, "--detail", "logs"], "only whole blocks"),
        (&node, &[&path], "may hold a key"),
        (&node, &["evm-rpc:http://127.0.0.1:1/${S3_KEY}/hunter2hunter2"], "may hold a key"),
        (&node, &[&user], "may hold a key"),
        (&node, &[RPC, "--rpc-header", "Key: hunter2"], "may hold a key"),
        (&plain, &[&rpc.spec()], "start the node with --archive"),
        (&careless, &[RPC], "`secret_access_key` written out"),
    ] {
        let error = node.fails(&[&["source", "add", "eth", "--queue", &queue], words].concat());
        assert!(error.contains(reason) && error.contains("help:") && !error.contains("hunter2"), "{error}");
    }
    for (queue, reason) in [
        ("redis://x", "write nats://"),
        ("nats://me:hunter2@127.0.0.1:1", "cannot connect"),
        ("nats://127.0.0.1:1/a.b", "names the queue"),
    ] {
        for error in
            [node.fails(&["source", "add", "eth", RPC, "--queue", queue]), node.fails(&["worker", "--queue", queue])]
        {
            assert!(error.contains(reason) && !error.contains("hunter2"), "{error}");
        }
    }
    add_rpc(&node, &["--detail", "logs"]);
    for (module, reason) in [("erc20_transfers", "`eth` has none there"), ("token_metadata", "calls contracts")] {
        let error = node.fails(&["plugin", "load", &plugin(module), "--queue", &queue]);
        assert!(error.contains(reason), "{error}");
    }
    assert_eq!(node.json(&["stream", "list"]).as_array().unwrap().len(), 1);
}
