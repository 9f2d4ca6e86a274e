//! What the `evm-rpc` source costs, by itself: no plugin runs and no sink is written.
//!
//! **Calls.** One contract has 100 logs in 1,000,000 final blocks of a computed chain. The figure is every JSON-RPC
//! call that the endpoint saw, less the polls of the head, whose number depends on time alone.
//!
//! **Ingest.** `replay-rpc`, in a process of its own, serves recorded mainnet blocks. The source runs in this one,
//! from an empty store until its last block is durable. CPU is this process's user and system time. Wall time
//! includes waiting for the server, which is written in Python. The stored transfers are counted and checked.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use weir_sources::{Detail, SourceOptions};
use weir_stream::Parts;
use weir_tests::rpc::{Source, StoredLog, TRANSFER, bytes, rare_contract_calls};
use weir_tests::{Replay, cpu_seconds};

const DEFAULT_BLOCKS: u64 = 1000;

fn ingest(replay: &Replay, detail: Detail, blocks: u64, transfers: u64) -> Result<()> {
    let (from, to) = (Some(1.into()), Some(blocks));
    let mut source =
        Source::add(&[replay.spec()], SourceOptions { from, to, detail: Some(detail), ..Default::default() })?;
    source.filter(&json!({"logs": [{"topics": [[TRANSFER]]}]}).to_string())?;
    let (start, cpu_before) = (Instant::now(), cpu_seconds(std::process::id()));
    source.start().ended()?;
    let (wall, cpu) = (start.elapsed().as_secs_f64(), cpu_seconds(std::process::id()) - cpu_before);

    let topic = bytes(&TRANSFER.into());
    let is_transfer = |log: &StoredLog| log.topics.len() == 3 && log.topics[0] == topic && log.data.len() == 32;
    let mut stored = 0;
    for sequence in 0..source.status().length {
        let message = source.stream.message(sequence, Parts::View)?.context("a message is missing")?;
        stored += StoredLog::of_view(&message.view).into_iter().filter(is_transfer).count() as u64;
    }
    ensure!(stored == transfers, "{stored} transfers are stored, and the chain has {transfers}");
    let endpoint = source.endpoint(0);
    let megabytes = endpoint["bytes"].as_f64().context("no byte count")? / 1e6;
    let calls = &endpoint["calls"];
    println!("| {detail:?} | {calls} | {megabytes:.0} | {wall:.2} | {cpu:.2} | {:.0} |", megabytes / cpu);
    Ok(())
}

pub fn run(flags: &crate::Flags) -> Result<()> {
    let blocks = flags.blocks.unwrap_or(DEFAULT_BLOCKS);
    let replay = Replay::start(blocks + 100).context("replay-rpc is missing")?;
    let transfers = Replay::expect(blocks).and_then(|answers| answers["transfers"].as_u64()).context("no answers")?;
    println!("Ingesting {blocks} mainnet blocks with {transfers} transfers:\n");
    println!("| Detail | Calls | JSON (MB) | Wall (s) | CPU (s) | MB a CPU second |\n|---|--:|--:|--:|--:|--:|");
    for detail in [Detail::Logs, Detail::Full] {
        ingest(&replay, detail, blocks, transfers)?;
    }

    println!("\nOne contract with 100 logs in 1,000,000 blocks:\n");
    println!("| Endpoint's cap on a range | Calls, if logs have `blockTimestamp` | Calls, if not |\n|---|--:|--:|");
    for cap in [None, Some(100_000), Some(10_000), Some(2_000)] {
        let [timed, untimed] = [true, false].map(|timed_logs| rare_contract_calls(cap, timed_logs));
        println!("| {} | {timed} | {untimed} |", cap.map_or("none".into(), |cap| cap.to_string()));
    }
    Ok(())
}
