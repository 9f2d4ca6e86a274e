//! What workers add to the CPU of a backfill, and how many requests S3 gets.
//!
//! `replay-rpc` serves recorded mainnet blocks, and SeaweedFS holds the archive. One node does each job alone, and
//! another with three workers; both must end in the same digest. CPU is that of every weir process and of nats-server.
//! A proxy in this process counts the requests.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use weir_client::{EventKind, SubscribeRequest};
use weir_tests::cluster::{self, Gate, RPC, Worker};
use weir_tests::sinks::{Nats, S3, block_on};
use weir_tests::{Node, RUNTIME, Replay, client, cpu_seconds, plugin, wait_for};

use crate::Flags;
use crate::goals::{Goal::AtMost, Goals};
use crate::measure::{memory_kb, reach, rest};

/// Each process then reads more than its cache holds.
const DEFAULT_BLOCKS: u64 = 12_000;
const WORKERS: usize = 3;

type Requests = BTreeMap<String, usize>;

struct Outcome {
    /// Seconds of the node, the workers and nats-server.
    cpu: [f64; 3],
    peak_worker_mb: f64,
    requests: Requests,
    digest: bytes::Bytes,
}

impl Outcome {
    fn total(&self) -> f64 {
        self.cpu.iter().sum()
    }
}

struct Rig<'a> {
    node: Node,
    gate: Gate,
    nats: Option<&'a Nats>,
    workers: Vec<Worker>,
    last: u64,
}

impl Rig<'_> {
    /// Runs a command, and waits until `stream` has the last block and the archive is complete.
    fn measure(&mut self, stream: &str, command: &[&str]) -> Result<Outcome> {
        let queue = self.nats.map(Nats::url);
        let pids = || self.workers.iter().map(|worker| worker.process.0.id());
        let cpu =
            || [rest(&self.node), pids().map(cpu_seconds).sum(), self.nats.map_or(0.0, |nats| cpu_seconds(nats.pid()))];
        let before = cpu();
        self.gate.take();
        self.node.ok(&[command, &queue.as_ref().map_or(Vec::new(), |url| vec!["--queue", url])].concat());
        let digest = reach(&self.node, stream, self.last)?.digest;
        wait_for("the archive", || (self.node.part("sources", "eth")["archive"]["block"] == self.last).then_some(()));
        let after = cpu();
        let peaks = pids().map(|pid| memory_kb(pid, "VmHWM")).collect::<Vec<_>>();
        let peak_worker_mb = peaks.into_iter().fold(0.0, f64::max) / 1e3;
        Ok(Outcome {
            cpu: [0, 1, 2].map(|part| after[part] - before[part]),
            peak_worker_mb,
            requests: self.gate.take(),
            digest,
        })
    }
}

fn read_all(node: &Node, blocks: u64) -> Result<()> {
    let mut reader =
        client(&node.grpc).subscribe(SubscribeRequest { stream: "eth".into(), no_follow: true, ..Default::default() });
    RUNTIME.block_on(async {
        let mut count = 0;
        while let Some(batch) = reader.next_or_lost().await? {
            count += batch.events.iter().filter(|event| matches!(event.kind, EventKind::Data { .. })).count() as u64;
        }
        ensure!(count == blocks, "{count} blocks came, of {blocks}");
        Ok(())
    })
}

pub fn run(flags: &Flags, goals: &mut Goals) -> Result<()> {
    let blocks = flags.blocks.unwrap_or(DEFAULT_BLOCKS).next_multiple_of(1000);
    let (s3, nats) = (S3::start().context("weed is missing")?, Nats::start().context("nats-server is missing")?);
    let (replay, last) = (Replay::start(blocks + 100).context("replay-rpc is missing")?, blocks - 1);
    let mut rigs = [("alone", None), ("shared", Some(&nats))].map(|(prefix, nats)| {
        let gate = Gate::open(&s3, prefix);
        let workers =
            nats.iter().flat_map(|nats| [(); WORKERS].map(|()| Worker::start(&nats.url(), &replay.url))).collect();
        Rig { node: cluster::node(&gate.archive, &replay.url), gate, nats, workers, last }
    });
    let (to, module) = (last.to_string(), plugin("erc20_transfers"));
    let mut compare = |stream: &str, command: &[&str]| {
        let outcomes = [rigs[0].measure(stream, command)?, rigs[1].measure(stream, command)?];
        ensure!(outcomes[0].digest == outcomes[1].digest, "the digests of `{stream}` differ");
        Ok(outcomes)
    };
    let ingest = compare("eth", &["source", "add", "eth", RPC, "--to", &to])?;
    let mut passes = Vec::new();
    // The first is not counted, as it starts each engine and compiles the module. Each has a limit of its own, so that it finds no earlier result.
    for pass in 0..=flags.passes {
        let (name, limit) = (format!("transfers-{pass}"), (10_000 + pass).to_string());
        passes.push(compare(
            &name,
            &["plugin", "load", &module, "--name", &name, "--input", "eth", "--time-limit", &limit],
        )?);
    }
    passes.remove(0);
    passes.sort_by(|a, b| (a[1].total() / a[0].total()).total_cmp(&(b[1].total() / b[0].total())));
    let transfers = passes.swap_remove(passes.len() / 2);

    let micros = |seconds: f64| seconds * 1e6 / blocks as f64;
    let mut traffic = Vec::new();
    println!("CPU µs a block, over {blocks} mainnet blocks:\n");
    println!(
        "| Job | One process | With workers | Node | Workers | nats-server | Added | A worker's peak MB |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    );
    for (job, [alone, shared]) in [("RPC into the archive", ingest), ("Transfers over the archive", transfers)] {
        let ([node, workers, nats], added) = (shared.cpu.map(micros), 100.0 * (shared.total() / alone.total() - 1.0));
        let (one, all, peak) = (micros(alone.total()), micros(shared.total()), shared.peak_worker_mb);
        println!("| {job} | {one:.0} | {all:.0} | {node:.0} | {workers:.0} | {nats:.0} | {added:+.0}% | {peak:.0} |");
        goals.record(&format!("{job}, CPU added by workers"), "one process", AtMost(15.0, "%"), added);
        traffic.extend([
            (format!("{job}, one process"), alone.requests),
            (format!("{job}, with workers"), shared.requests),
        ]);
    }

    let Rig { node: writer, gate, .. } = &rigs[1];
    let (reader, started) = (cluster::node(&gate.archive, ""), Instant::now());
    reader.ok(&["source", "add", "eth", &format!("node:{}/eth", writer.grpc)]);
    reach(&reader, "eth", last)?;
    let (start_time, idle) = (started.elapsed().as_secs_f64(), rest(&reader));
    let start_requests: usize = gate.take().values().sum();
    read_all(&reader, blocks)?;
    let serving = micros(rest(&reader) - idle);
    traffic.push(("Serving whole blocks".into(), gate.take()));

    println!("\n| S3 requests per 1,000 blocks | PUT | GET | HEAD | LIST |\n|---|--:|--:|--:|--:|");
    for (job, requests) in traffic {
        let rate = |method: &str| format!("{:.1}", *requests.get(method).unwrap_or(&0) as f64 * 1e3 / blocks as f64);
        println!("| {job} | {} |", ["PUT", "GET", "HEAD", "LIST"].map(rate).join(" | "));
    }
    println!(
        "\nAn empty node has all the blocks after {start_time:.2} s and {start_requests} requests, its peer's included."
    );
    println!(
        "Serving them takes {serving:.0} µs of its CPU a block, and {:.0} MB at the peak.",
        memory_kb(reader.pid(), "VmHWM") / 1e3
    );

    let files: Vec<_> = block_on(s3.bucket().list(Some(&"shared".into())).try_collect())?;
    let kilobytes = |folder: &str| {
        let own = files.iter().filter(|file| file.location.as_ref().contains(folder));
        own.map(|file| file.size as f64).sum::<f64>() / 1e3 / blocks as f64
    };
    let ([bundles, sides, indexes], results) = (
        ["/merged-blocks/", "/side/", "/index/"].map(kilobytes),
        kilobytes("/results/plugins/") / f64::from(flags.passes + 1),
    );
    println!(
        "KB a block in the archive: bundles {bundles:.1}, side files {sides:.1}, indexes {indexes:.1}, the plugin's results {results:.1}."
    );
    Ok(())
}
