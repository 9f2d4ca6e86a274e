//! Plugins over stored blocks, beside the same jobs in the Substreams manner.
//!
//! - Blocks are the 17 public mainnet ones with traces, linked into a chain, and merged into bundles by the node.
//! - The baseline is `plugins/baseline`, in the same node: the same pooled instances, cores and store.
//!   It gets each whole block, and decodes it with substreams-ethereum's lazy views.
//! - A pass is `weir plugin load`, timed until the plugin's stream is durable through the last block.
//!   CPU is the node's. Modules are in the compile cache, and files in the page cache.
//! - Both must give the same digest. A figure is the mean of the passes, which alternate.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use weir_stream::Store;
use weir_tests::firehose::{append_final, mainnet_blocks, schema};
use weir_tests::{Node, RUNTIME, client, cpu_seconds, plugin, shared};

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 3000)]
    blocks: u64,
    #[arg(long, default_value_t = 3)]
    passes: u32,
}

#[derive(Default)]
struct Cost {
    wall: f64,
    cpu: f64,
    digest: bytes::Bytes,
}

/// Waits until the node has no background work left.
fn rest(node: &Node) {
    let mut before = f64::MIN;
    while cpu_seconds(node.pid()) - before > 0.015 {
        before = cpu_seconds(node.pid());
        std::thread::sleep(Duration::from_millis(1200));
    }
}

fn pass(node: &Node, load: &[&str], last: u64, total: &mut Cost) -> Result<()> {
    let reader = client(&node.grpc);
    rest(node);
    let (started, cpu) = (Instant::now(), cpu_seconds(node.pid()));
    node.ok(&[&["plugin", "load", "--name", "timed", "--input", "chain"], load].concat());
    total.digest = loop {
        let info = RUNTIME.block_on(reader.info("timed"))?;
        if info.progress.and_then(|mark| mark.number()) == Some(last) {
            break info.digest;
        }
        ensure!(started.elapsed() < weir_tests::PATIENCE, "{}", node.ok(&["status"]));
        std::thread::sleep(Duration::from_millis(5));
    };
    total.wall += started.elapsed().as_secs_f64();
    total.cpu += cpu_seconds(node.pid()) - cpu;
    node.ok(&["plugin", "remove", "timed"]);
    Ok(())
}

fn main() -> Result<()> {
    let Options { blocks, passes } = Options::parse();
    shared("data/firehose/one-blocks").context("no blocks")?;
    let mut node = Node::start();
    node.stop();
    {
        let mut writer = Store::open(&node.data_dir())?.create("chain", schema(0, "traces", ""))?;
        let mut chain = mainnet_blocks(blocks).peekable();
        while chain.peek().is_some() {
            append_final(&mut writer, chain.by_ref().take(20));
        }
    }
    node.restart();

    println!(
        "| Job, over {blocks} blocks | Way | Wall µs a block | CPU µs a block | Baseline ÷ weir, wall | CPU |\n|---|---|--:|--:|--:|--:|"
    );
    let per_block = |seconds: f64| seconds * 1e6 / (blocks * u64::from(passes)) as f64;
    for job in ["transfers", "balances"] {
        let (module, baseline, param) =
            (plugin(&format!("erc20_{job}")), plugin("baseline"), format!("--param=job={job}"));
        let loads = [&[&module[..]][..], &[&baseline[..], &param]];
        for load in loads {
            // Fills the compile cache.
            node.ok(&[&["plugin", "inspect"], load].concat());
        }
        let [mut own, mut other] = [Cost::default(), Cost::default()];
        for _ in 0..passes {
            pass(&node, loads[0], blocks - 1, &mut own)?;
            pass(&node, loads[1], blocks - 1, &mut other)?;
            ensure!(own.digest == other.digest, "the baseline gave other {job}");
        }
        let (wall, cpu) = (other.wall / own.wall, other.cpu / own.cpu);
        println!("| {job} | weir | {:.0} | {:.0} | {wall:.1} | {cpu:.1} |", per_block(own.wall), per_block(own.cpu));
        println!("| {job} | Substreams manner | {:.0} | {:.0} | | |", per_block(other.wall), per_block(other.cpu));
    }
    Ok(())
}
