//! The real binary against a real anvil, with real contracts and real reorgs.

use std::process::Command;

use serde_json::{Value, json};
use weir_sources::{Detail, SourceOptions};
use weir_tests::rpc::{Anvil, Proxy};
use weir_tests::{Node, plugin, succeed, tool, wait_for};

use crate::{DETAILS, follow, options};

const SUPPLY: &str = "0xffffffffffff";
const TRANSFER: &str = "transfer(address,uint256)";

fn add_source(node: &Node, name: &str, spec: &str, detail: &str) {
    node.ok(&["source", "add", name, spec, "--detail", detail, "--rpc-poll-ms", "20"]);
}

fn load(node: &Node, module: &str, name: &str, source: &str, more: &[&str]) {
    node.ok(&[&["plugin", "load", &plugin(module), "--name", name, "--input", source], more].concat());
}

#[track_caller]
fn wait_for_head(node: &Node, streams: &[&str], (_, hash): (u64, String)) {
    for stream in streams {
        wait_for("anvil's head", || (node.info(stream)["progress"]["block"]["hash"] == hash).then_some(()));
    }
}

/// The rows of one table, each with its block's number.
fn rows(node: &Node, stream: &str, table: &str) -> Vec<(u64, Value)> {
    let of_event = |event: Value| {
        let records = event["records"].as_array().unwrap().iter().filter(|record| record["table"] == table);
        records.map(|record| (event["block"]["number"].as_u64().unwrap(), record["row"].clone())).collect::<Vec<_>>()
    };
    node.data(stream).into_iter().flat_map(of_event).collect()
}

/// All that a plugin has made: its messages without their cursors, and its state.
fn work(node: &Node, name: &str) -> (Vec<[Value; 3]>, Value) {
    let messages =
        node.data(name).into_iter().map(|event| ["sequence", "block", "records"].map(|it| event[it].clone()));
    (messages.collect(), node.json(&["plugin", "state", name])["entries"].clone())
}

#[test]
fn balances_equal_a_clean_run_after_real_reorgs_and_grpcurl_reads_them() {
    let (Some(anvil), Some(grpcurl)) = (Anvil::start(), tool("grpcurl")) else { return };
    let token = anvil.deploy("ERC20", &[SUPPLY]);
    let pay = |holder: &str, value: &str| {
        anvil.send(&token, TRANSFER, &[holder, value]);
        anvil.mine(1);
    };
    let start = || {
        let node = Node::start();
        for detail in ["full", "logs"] {
            add_source(&node, &format!("eth-{detail}"), &anvil.spec(), detail);
            load(&node, "erc20_balances", detail, &format!("eth-{detail}"), &[]);
        }
        node
    };
    let (mut node, plugins) = (start(), ["full", "logs"]);
    for holder in ["0xa1", "0xa2", "0xa1", "0xa3"] {
        pay(holder, "0x10");
    }
    wait_for_head(&node, &plugins, anvil.head());

    // A branch of the same length.
    anvil.ask("anvil_reorg", json!([2, [[Anvil::transaction(&token, TRANSFER, &["0xa4", "0x7"]), 1]]]));
    wait_for_head(&node, &plugins, anvil.head());

    // A shorter branch.
    let snapshot = anvil.ask("evm_snapshot", json!([]));
    (0..3).for_each(|_| pay("0xa5", "0x1"));
    wait_for_head(&node, &plugins, anvil.head());
    anvil.ask("evm_revert", json!([snapshot]));
    pay("0xa2", "0x2");
    wait_for_head(&node, &plugins, anvil.head());

    // A reorg while weir is stopped, which is final by the time it is back.
    pay("0xa6", "0x3");
    wait_for_head(&node, &plugins, anvil.head());
    node.kill();
    anvil.ask("anvil_reorg", json!([1, [[Anvil::transaction(&token, TRANSFER, &["0xa1", "0x5"]), 0]]]));
    anvil.mine(80);
    pay("0xa7", "0x9");
    node.restart();
    wait_for_head(&node, &plugins, anvil.head());

    let clean = start();
    wait_for_head(&clean, &plugins, anvil.head());
    for name in plugins {
        assert_eq!(work(&node, name), work(&clean, "full"));
        assert_eq!(node.info(name)["digest"], clean.info(name)["digest"]);
        assert_eq!(node.info(name)["epoch"], 3);
    }
    let balances: std::collections::BTreeMap<_, _> =
        rows(&node, "full", "balances").into_iter().map(|(_, row)| (row["holder"].to_string(), row)).collect();
    assert_eq!(work(&node, "full").1.as_array().unwrap().len(), balances.len());
    let holders: Vec<_> = balances.values().filter(|row| !row["balance"].as_str().unwrap().starts_with('-')).collect();
    assert_eq!(holders.len(), 5, "a1, a2, a4, a7 and the deployer: {holders:?}");
    for row in holders {
        let call = Anvil::transaction(&token, "balanceOf(address)", &[row["holder"].as_str().unwrap()]);
        let held = weir_tests::rpc::number(&anvil.ask("eth_call", json!([call, "latest"])));
        assert_eq!(row["balance"], held.to_string(), "the contract's own balance");
    }

    let request = json!({"stream": "logs", "sequence": 0, "noFollow": true}).to_string();
    let output =
        succeed(Command::new(grpcurl).args(["-plaintext", "-d", &request, &node.grpc, "weir.v1.Streams/Subscribe"]));
    let events = serde_json::Deserializer::from_str(&output).into_iter::<Value>().map(Result::unwrap);
    let read = events.flat_map(|reply| reply["events"].as_array().cloned().unwrap_or_default());
    assert_eq!(read.filter(|event| event.get("data").is_some()).count(), work(&node, "logs").0.len(), "{output}");
}

#[test]
fn p8_a_factory_child_is_followed_from_its_own_block_live_and_in_backfill() {
    let Some(anvil) = Anvil::start() else { return };
    let factory = anvil.deploy("UniswapV2Factory", &["0x0"]);
    let [a, b, c] = [(); 3].map(|()| anvil.deploy("ERC20", &[SUPPLY]));
    let node = Node::start();
    add_source(&node, "eth", &anvil.spec(), "logs");
    let param = format!("factory={factory}");
    load(&node, "uniswap_v2", "live", "eth", &["--param", &param]);

    // One block creates a pair, funds it and swaps in it.
    let open_pair = |one: &str, other: &str| {
        let create = "createPair(address,address)";
        let pair = anvil.ask("eth_call", json!([Anvil::transaction(&factory, create, &[one, other]), "latest"]));
        let pair = format!("0x{}", &pair.as_str().unwrap()[26..]);
        anvil.send(&factory, create, &[one, other]);
        for amount in ["0x100000", "0x1000"] {
            [one, other].iter().for_each(|token| anvil.send(token, TRANSFER, &[&pair, amount]));
            match amount {
                "0x100000" => anvil.send(&pair, "mint(address)", &["0xa1"]),
                _ => anvil.send(&pair, "swap(uint256,uint256,address,bytes)", &["0x9", "0x0", "0xa1", "0x80", "0x0"]),
            }
        }
        (anvil.mine(1), Value::from(pair))
    };
    let seen = |node: &Node, name: &str, table: &str| -> Vec<(u64, Value)> {
        rows(node, name, table).into_iter().map(|(block, row)| (block, row["pair"].clone())).collect()
    };
    let kept = open_pair(&a, &b);
    let snapshot = anvil.ask("evm_snapshot", json!([]));
    let orphaned = open_pair(&a, &c);
    wait_for_head(&node, &["live"], anvil.head());
    assert_eq!(seen(&node, "live", "swaps"), [kept.clone(), orphaned]);

    anvil.ask("evm_revert", json!([snapshot]));
    let later = open_pair(&b, &c);
    wait_for_head(&node, &["live"], anvil.head());
    for table in ["pairs", "swaps"] {
        assert_eq!(seen(&node, "live", table), [kept.clone(), later.clone()]);
    }
    assert_eq!(rows(&node, "live", "swaps")[0].1["amount0_out"], "9");

    anvil.mine(80);
    add_source(&node, "history", &anvil.spec(), "logs");
    load(&node, "uniswap_v2", "backfill", "history", &["--param", &param]);
    wait_for_head(&node, &["live", "backfill"], anvil.head());
    assert_eq!(work(&node, "backfill"), work(&node, "live"));
}

#[test]
fn p10_token_metadata_is_read_through_a_reorg_and_a_replay_makes_no_call() {
    let Some(anvil) = Anvil::start() else { return };
    let first = anvil.deploy("ERC20", &[SUPPLY]);
    let proxy = Proxy::start(anvil);
    let node = Node::start();
    add_source(&node, "eth", &proxy.spec(), "logs");
    let module = plugin("token_metadata");
    assert!(node.fails(&["plugin", "load", &module, "--input", "eth"]).contains("--allow eth-call"));
    load(&node, "token_metadata", "tokens", "eth", &["--allow", "eth-call"]);
    let check = |want: &[(u64, &String)]| {
        wait_for_head(&node, &["tokens"], proxy.with(|anvil| anvil.head()));
        let row = |(block, token): &(u64, &String)| {
            let row = json!({"token": token, "first_block": block, "symbol": "UNI-V2", "decimals": 18});
            (*block, row)
        };
        assert_eq!(rows(&node, "tokens", "tokens"), want.iter().map(row).collect::<Vec<_>>());
    };
    let (snapshot, orphaned) =
        proxy.with(|anvil| (anvil.ask("evm_snapshot", json!([])), anvil.deploy("ERC20", &[SUPPLY])));
    check(&[(1, &first), (2, &orphaned)]);

    // The next branch is orphaned while the plugin is calling on it.
    proxy.with(|anvil| anvil.ask("evm_revert", json!([snapshot])));
    let mut snapshot = Some(proxy.with(|anvil| anvil.ask("evm_snapshot", json!([]))));
    proxy.on_request(move |calls, anvil| {
        let snapshot = snapshot.take_if(|_| calls[0].method == "eth_call")?;
        anvil.ask("evm_revert", json!([snapshot]));
        anvil.mine(2);
        None
    });
    let calls = proxy.calls("eth_call").len();
    proxy.with(|anvil| anvil.deploy("ERC20", &["0x1"]));
    wait_for("the call", || (proxy.calls("eth_call").len() > calls).then_some(()));
    let second = proxy.with(|anvil| anvil.deploy("ERC20", &["0x2"]));
    check(&[(1, &first), (4, &second)]);

    let calls = proxy.calls("eth_call").len();
    load(&node, "token_metadata", "again", "eth", &["--allow", "eth-call"]);
    wait_for_head(&node, &["again"], proxy.with(|anvil| anvil.head()));
    assert_eq!(work(&node, "again"), work(&node, "tokens"));
    assert_eq!(proxy.calls("eth_call").len(), calls);
}

#[test]
fn a_websocket_carries_calls_and_announces_heads() {
    let Some(anvil) = Anvil::start() else { return };
    let token = anvil.deploy("ERC20", &[SUPPLY]);
    let socket = anvil.spec().replace("http", "ws");
    // It never polls in time, so only an announcement can bring a block.
    let unhurried = |detail: Detail| SourceOptions { rpc_poll_ms: Some(3_600_000), ..options(detail) };
    let mut sources = DETAILS.map(|detail| match detail {
        Detail::Full => follow(std::slice::from_ref(&socket), unhurried(detail)),
        Detail::Logs => follow(&[anvil.spec(), socket.clone()], unhurried(detail)),
    });
    for transfers in 1..5 {
        for source in &mut sources {
            source.wait_for_tip(&anvil.head().1);
            assert_eq!(source.logs().len(), transfers);
        }
        anvil.send(&token, TRANSFER, &["0xa1", "0x1"]);
        anvil.mine(1);
    }
}
