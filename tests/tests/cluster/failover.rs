//! Two writers and two readers, of which any one dies while they are on different branches.

use weir_client::{Client, SubscribeRequest};
use weir_tests::cluster;
use weir_tests::rpc::Proxy;
use weir_tests::sinks::S3;
use weir_tests::{Follower, Node, RUNTIME, plugin, wait_for};

use crate::{add_copy, add_rpc, chain, hashes, hashes_of, wait_for_archive};

fn follow(nodes: &[&Node], stream: &str, final_only: bool) -> Follower {
    let _inside = RUNTIME.enter();
    let client = Client::new(nodes.iter().map(|node| format!("http://{}", node.grpc))).unwrap();
    Follower::with(&client, SubscribeRequest { stream: stream.into(), final_only, ..Default::default() })
}

fn seen_hashes(client: &Follower) -> Vec<String> {
    let seen = client.seen();
    assert_eq!(seen.error, None);
    seen.messages.iter().map(|message| const_hex::encode_prefixed(&message.mark.block.as_ref().unwrap().hash)).collect()
}

#[test]
fn killing_any_of_two_writers_and_two_readers_in_a_fork_leaves_every_client_right() {
    let Some(s3) = S3::start() else { return };
    let (archive, mut truth) = (cluster::direct(&s3, "history"), chain(1150));
    let rpcs = [(); 2].map(|()| Proxy::start(truth.clone()));
    let mut nodes = [&rpcs[0].url, &rpcs[1].url, "", ""].map(|url| cluster::node(&archive, url));
    nodes[..2].iter().for_each(|writer| add_rpc(writer, &[]));
    wait_for_archive(&nodes[0], "eth", 999);
    add_copy(&nodes[2], "eth", &[&nodes[0], &nodes[1]]);
    add_copy(&nodes[3], "eth", &[&nodes[1], &nodes[0]]);
    nodes.iter().for_each(|node| _ = node.ok(&["plugin", "load", &plugin("erc20_balances"), "--name", "balances"]));

    for victim in 0..4 {
        // Writer 0 and reader 2 are a pair, and so are 1 and 3. The clients start on the victim.
        let (side, twin) = (victim % 2, victim ^ 1);
        let replicas = [&nodes[victim], &nodes[twin]];
        let readers = [&nodes[2 + side], &nodes[3 - side]];
        let [blocks, downstream] = [replicas, readers].map(|nodes| follow(&nodes, "eth", false));
        let (finals, balances) = (follow(&replicas, "eth", true), follow(&replicas, "balances", false));
        // Readers go back to the writer that they prefer.
        for reader in &nodes[2..] {
            reader.ok(&["source", "resume", "eth"]);
        }

        // The victim's side goes down a branch, while the other is on the one that wins, or has seen neither.
        let (fork, mut orphan) = (truth.head - 5, truth.clone());
        orphan.fork(fork, truth.head + 8);
        rpcs[side].with(|chain| *chain = orphan.clone());
        truth.forks = [&orphan.forks[..], &[fork]].concat();
        truth.head += 40;
        if victim % 3 == 0 {
            rpcs[1 - side].with(|chain| *chain = truth.at(fork + 9));
        }
        let on_orphan = hashes_of(&orphan, 0);
        for client in [&blocks, &downstream] {
            wait_for("the branch that loses", || (seen_hashes(client) == on_orphan).then_some(()));
        }
        balances.wait_for_digest(&nodes[victim].wait_for_block("balances", orphan.head)["digest"]);
        nodes[victim].kill();
        wait_for("a client to move", || (blocks.seen().lost_connections > 0).then_some(()));
        rpcs.iter().for_each(|rpc| rpc.with(|chain| *chain = truth.clone()));

        let expected = hashes_of(&truth, 0);
        for (client, length) in
            [(&blocks, expected.len()), (&downstream, expected.len()), (&finals, expected.len() - 64)]
        {
            wait_for("the branch that wins", || (seen_hashes(client) == expected[..length]).then_some(()));
        }
        assert!(finals.seen().cuts.is_empty() && !blocks.seen().cuts.is_empty());
        balances.wait_for_digest(&nodes[twin].wait_for_block("balances", truth.head)["digest"]);
        let kept = balances.seen().messages.iter().map(|message| message.digest.to_string()).collect::<Vec<_>>();
        let fresh = Follower::start(&nodes[twin].grpc, "balances");
        fresh.wait_for_digest(&kept.last().unwrap().clone().into());
        assert!(fresh.seen().messages == balances.seen().messages);

        nodes[victim].restart();
        for node in &nodes {
            assert_eq!(node.wait_for_block("balances", truth.head)["digest"], *kept.last().unwrap());
        }
    }
    for node in &nodes {
        wait_for_archive(node, "eth", 1199);
        assert_eq!(hashes(node, "eth"), hashes_of(&truth, 0));
    }
}

#[test]
fn a_replica_that_does_not_have_the_stream_yet_is_passed_over() {
    let (empty, full) = (Node::start(), Node::start());
    full.ok(&["source", "add", "eth", "demo:interval=0", "--to", "20"]);
    let digest = &full.wait_for_block("eth", 20)["digest"];
    follow(&[&empty, &full], "eth", false).wait_for_digest(digest);
    let lost = follow(&[&empty, &full], "other", false);
    assert!(wait_for("the refusal", || lost.seen().error.clone()).contains("there is no stream `other`"));

    add_copy(&empty, "copy", &[&empty, &full]);
    assert_eq!(empty.wait_for_block("copy", 20)["digest"], *digest);
}
