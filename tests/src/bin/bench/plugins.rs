//! Plugins over stored blocks: beside the same jobs in the Substreams manner, and on one core and two.
//!
//! - Blocks are the 17 public mainnet ones with traces, linked into a chain, and merged into bundles by the node.
//!   Each round of the 17 gets other holders: four in five are new, and the rest return from any earlier round.
//! - The baseline is `plugins/baseline`, in the same node: the same pooled instances, cores and store.
//!   It gets each whole block, and decodes it with substreams-ethereum's lazy views.
//! - A pass is `weir plugin load`, timed until the plugin's stream is durable through the last block.
//!   CPU is the node's. Modules are in the compile cache, and files in the page cache.
//! - Both must give the same digest.
//! - A bare write of as many bytes as the node wrote shows what the disk alone allows.

use std::collections::HashSet;
use std::io::Write;

use alloy_primitives::keccak256;
use anyhow::{Context, Result, ensure};
use weir_chain::evm::model;
use weir_firehose::archive::Archives;
use weir_stream::{Digest, Store};
use weir_tests::firehose::{append_final, mainnet_blocks_with, schema};
use weir_tests::{Node, plugin, shared};

use crate::Flags;
use crate::goals::{Goal::AtLeast, Goals};
use crate::measure::{Cost, cost, median, memory_kb, reach, restart_on, seconds};

const BLOCKS: u64 = 18_500;
const ROUND: u64 = 17;

/// Gives a block's ERC-20 transfers the holders of its round, and notes their keys.
fn change_holders(block: &mut model::Block, seed: u64, keys: &mut HashSet<[u8; 16]>) {
    let (round, transfer) = (block.number / ROUND, keccak256("Transfer(address,address,uint256)"));
    let receipts = block.transaction_traces.iter_mut().map(|it| it.receipt.get_or_insert_default());
    for log in receipts.flat_map(|receipt| &mut receipt.logs) {
        let [topic, from, to] = &mut log.topics[..] else { continue };
        if topic[..] != transfer || log.data.len() != 32 {
            continue;
        }
        for holder in [from, to] {
            let salt = |round: u64| Digest::of([&holder[..], &round.to_be_bytes(), &seed.to_be_bytes()]).0;
            let roll = u128::from_be_bytes(salt(round)) as u64;
            let salt = salt(if roll.is_multiple_of(5) { roll / 5 % (round + 1) } else { round });
            holder[12..28].copy_from_slice(&salt);
            keys.insert(Digest::of([&log.address[..], holder]).0);
        }
    }
}

/// Returns the number of balances.
fn fill(node: &Node, blocks: u64, seed: u64) -> Result<usize> {
    let (store, mut keys) = (Store::open(&node.data_dir())?, HashSet::new());
    store.create("chain", schema(0, "traces", ""))?.commit()?;
    let archives = Archives::attach(&store, None)?;
    let mut chain = mainnet_blocks_with(blocks, |block| change_holders(block, seed, &mut keys)).peekable();
    while chain.peek().is_some() {
        let mut writer = store.stream("chain")?.writer()?;
        (0..50).for_each(|_| append_final(&mut writer, chain.by_ref().take(20)));
        drop(writer);
        archives.catch_up()?;
        store.reclaim()?;
    }
    drop(chain);
    Ok(keys.len())
}

fn pass(node: &Node, load: &[&str], blocks: u64) -> Result<(Cost, bytes::Bytes)> {
    // Fills the compile cache.
    node.ok(&[&["plugin", "inspect"], load].concat());
    let measured = cost(node, || {
        node.ok(&[&["plugin", "load", "--name", "timed", "--input", "chain"], load].concat());
        Ok(reach(node, "timed", blocks - 1)?.digest)
    });
    node.ok(&["plugin", "remove", "timed"]);
    measured
}

/// The median of the passes, which must all give `digest`.
fn passes(node: &Node, load: &[&str], blocks: u64, count: u32, digest: &mut Option<bytes::Bytes>) -> Result<Cost> {
    let mut costs = Vec::new();
    for _ in 0..count {
        let (cost, found) = pass(node, load, blocks)?;
        ensure!(*digest.get_or_insert(found.clone()) == found, "{load:?} gave other rows");
        costs.push(cost);
    }
    let middle = |figure: fn(&Cost) -> f64| median(costs.iter().map(figure));
    Ok(Cost { wall: middle(|it| it.wall), cpu: middle(|it| it.cpu), written: middle(|it| it.written) })
}

/// The seconds that the same disk takes for this many bytes, synced every 8 MiB.
fn bare_write(node: &Node, bytes: f64) -> Result<f64> {
    let (mut file, piece) = (tempfile::tempfile_in(node.data_dir())?, vec![1; 8 << 20]);
    let pieces = (bytes / piece.len() as f64).round() as u64;
    seconds(|| (0..pieces).try_for_each(|_| Ok(file.write_all(&piece).and_then(|()| file.sync_data())?)))
}

pub fn run(flags: &Flags, goals: &mut Goals) -> Result<()> {
    let blocks = flags.blocks.unwrap_or(BLOCKS);
    shared("data/firehose/one-blocks").context("no blocks")?;
    let mut node = Node::start();
    node.stop();
    let keys = fill(&node, blocks, flags.seed)?;

    println!("{blocks} blocks in bundles, with {keys} balances:\n");
    println!(
        "| Job | Way | Wall µs a block | CPU µs a block | Peak MB | A bare write, µs a block |\n|---|---|--:|--:|--:|--:|"
    );
    let mut measure = |job: &str, way: &str, cores: &str, load: &[&str], count: u32, digest: &mut Option<_>| {
        restart_on(&mut node, cores);
        let cost = passes(&node, load, blocks, count, digest)?;
        let ([wall, cpu], peak) =
            ([cost.wall, cost.cpu].map(|time| time * 1e6 / blocks as f64), memory_kb(node.pid(), "VmHWM") / 1024.0);
        let bare = bare_write(&node, cost.written)? * 1e6 / blocks as f64;
        println!("| {job} | {way} | {wall:.0} | {cpu:.0} | {peak:.0} | {bare:.0} |");
        anyhow::Ok(cost)
    };
    let balances = format!("Balances over stored bundles, {:.1} million keys", keys as f64 / 1e6);
    for (job, title, goal) in [("transfers", "Transfers over stored bundles", 10.0), ("balances", &balances, 3.0)] {
        let (module, baseline, param) =
            (plugin(&format!("erc20_{job}")), plugin("baseline"), format!("--param=job={job}"));
        let digest = &mut None;
        let own = measure(job, "weir", "0,1", &[&module], flags.passes, digest)?;
        let other = measure(job, "Substreams manner", "0,1", &[&baseline, &param], 1, digest)?;
        goals.record(title, "the Substreams manner", AtLeast(goal, "× less CPU"), other.cpu / own.cpu);
        goals.record(title, "the Substreams manner", AtLeast(goal, "× less wall time"), other.wall / own.wall);
        if job == "transfers" {
            let alone = measure(job, "weir, on one core", "0", &[&module], flags.passes, digest)?;
            goals.record("Transfers on two cores", "one core", AtLeast(1.7, "×"), alone.wall / own.wall);
            let alone = measure(job, "Substreams manner, on one core", "0", &[&baseline, &param], 1, digest)?;
            goals.record("Decoding whole blocks on two cores", "one core", AtLeast(1.7, "×"), alone.wall / other.wall);
        }
    }
    Ok(())
}
