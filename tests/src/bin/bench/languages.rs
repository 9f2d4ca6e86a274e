//! What the two ERC-20 plugins cost in each language, over stored blocks.
//!
//! A node stores `replay-rpc`'s blocks, and then runs one plugin at a time. The figures are the node's own CPU time,
//! which covers reading, filtering, running and committing. Each module is compiled beforehand. Loading it is measured
//! on a run over the last block alone, and taken off. The languages' streams must end in the same digest, and hold
//! as many transfers as the server says. `peers` runs the TypeScript plugins into PostgreSQL, beside Envio.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use weir_tests::sdk::script;
use weir_tests::{Node, Replay, cpu_seconds, plugin};

use crate::goals::{Goal::AtLeast, Goals};
use crate::measure::{reach, rest, restart_on};

const LANGUAGES: [(&str, &str); 3] = [("Rust", "wasm"), ("TypeScript", "ts"), ("Python", "py")];
/// So that all of the range is final.
const PAST_THE_END: u64 = 300;

/// The node's CPU seconds, and the wall seconds, from loading a module until it has run blocks `first` to `last`.
fn measure(node: &Node, module: &str, name: &str, first: u64, last: u64) -> (f64, f64) {
    let (before, start) = (cpu_seconds(node.pid()), Instant::now());
    node.ok(&["plugin", "load", module, "--name", name, "--input", "eth", "--from", &first.to_string()]);
    reach(node, name, last).expect("the last block");
    (cpu_seconds(node.pid()) - before, start.elapsed().as_secs_f64())
}

pub fn run(flags: &crate::Flags, goals: &mut Goals) -> Result<()> {
    let blocks = flags.blocks.unwrap_or(1000);
    let chain = Replay::start(blocks + PAST_THE_END).context("replay-rpc is missing")?;
    let transfers = Replay::expect(blocks).and_then(|expected| expected["transfers"].as_u64()).context("no answers")?;
    let mut node = Node::start();
    node.ok(&["source", "add", "eth", &chain.spec(), "--detail", "logs", "--from", "1", "--to", &blocks.to_string()]);
    // This fills the stream of `Transfer` logs that all of them read.
    measure(&node, &plugin("erc20_transfers"), "fetch", 1, blocks);

    println!("{blocks} stored blocks, with {transfers} transfers:\n");
    println!("| Plugin | Language | Module, MB | Load, CPU s | Run, CPU s | Run, wall s | CPU µs a transfer |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    for job in ["erc20_transfers", "erc20_balances"] {
        for (language, extension) in LANGUAGES {
            let source = if extension == "wasm" { plugin(job) } else { script(&format!("{job}.{extension}")) };
            let module = node.ok(&["plugin", "build", &source]).trim().to_owned();
            node.ok(&["plugin", "inspect", &module]);
            let name = format!("{job}_{extension}");
            let (load_cpu, load_wall) = measure(&node, &module, &format!("{name}_last"), blocks, blocks);
            let (cpu, wall) = measure(&node, &module, &name, 1, blocks);

            let is_like_rust = node.info(&name)["digest"] == node.info(&format!("{job}_wasm"))["digest"];
            ensure!(is_like_rust, "{job} gives other rows in {language} than in Rust");
            let records = &node.part("plugins", &name)["records"];
            ensure!(job != "erc20_transfers" || *records == transfers, "{name} gave {records} rows, not {transfers}");

            let (cpu, wall, megabytes) =
                (cpu - load_cpu, wall - load_wall, std::fs::metadata(&module)?.len() as f64 / 1e6);
            let each = 1e6 * cpu / transfers as f64;
            println!("| {job} | {language} | {megabytes:.1} | {load_cpu:.2} | {cpu:.2} | {wall:.2} | {each:.1} |");
        }
    }
    let module = node.ok(&["plugin", "build", &script("erc20_transfers.ts")]).trim().to_owned();
    let [one, two] = [("0", "one"), ("0,1", "two")].map(|(cores, name)| {
        restart_on(&mut node, cores);
        rest(&node);
        measure(&node, &module, name, 1, blocks).1
    });
    ensure!(node.info("one")["digest"] == node.info("two")["digest"], "two cores gave other rows than one");
    goals.record("Transfers in TypeScript on two cores", "one core", AtLeast(1.7, "×"), one / two);
    Ok(())
}
