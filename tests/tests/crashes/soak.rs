//! A long run with forks, swaps, pushes, pruning, and clients that come and go. What the node uses must level off.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;
use weir_client::{Start, SubscribeRequest};
use weir_tests::sinks::Postgres;
use weir_tests::{Follower, Node, Process, client, cpu_seconds, wait_for, weir};

use crate::load::{self, Actions, BALANCES, PURE, TAGGED, USERS, Worker, named, overview};
use crate::{copy_folder, files, journals, setting};

const RETAINED: u64 = 2000;
const MEMORY_CAP_MIB: u64 = 512;
const SAMPLE_TIME: Duration = Duration::from_secs(2);
/// A restart would hide a leak, so every few samples a copy of the data folder is opened instead.
const SAMPLES_PER_COPY: usize = 10;
const STREAMS: [&str; 7] = ["chain", "actions", PURE[0], PURE[1], PURE[2], USERS, TAGGED];

/// Each measure, and by how much beyond a tenth its last third may pass its middle third.
const MEASURES: [(&str, f64); 6] = [
    ("memory, MiB", 4.0),
    ("descriptors", 4.0),
    ("threads", 2.0),
    ("journals, MiB", 16.0),
    ("store, MiB", 32.0),
    ("recovery, CPU ms", 40.0),
];

type Sample = [Option<f64>; MEASURES.len()];

fn status_field(node: &Node, name: &str) -> f64 {
    weir_tests::status_figure(node.pid(), name) as f64
}

/// Less those of the store's tables, of which fjall keeps up to 900 open, and which so follow the store's size.
fn descriptors(node: &Node) -> f64 {
    let (tables, open) = (node.data_dir().join("store/keyspaces"), fs::read_dir(format!("/proc/{}/fd", node.pid())));
    let targets = open.unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| !(target.starts_with(&tables) && target.exists())).count() as f64
}

fn disk_mib(paths: Vec<PathBuf>) -> f64 {
    paths.iter().filter_map(|path| path.metadata().ok()).map(|file| file.blocks() as f64 / 2048.0).sum()
}

/// The CPU time of opening the store as a kill would leave it now. The clock would measure the machine's load.
fn recovery_ms(node: &Node) -> f64 {
    let (copy, pid) = (TempDir::new().unwrap(), Pid::from_raw(node.pid() as i32).unwrap());
    kill_process(pid, Signal::STOP).unwrap();
    waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
    for name in ["FORMAT", "store"] {
        copy_folder(&node.data_dir().join(name), &copy.path().join(name));
    }
    kill_process(pid, Signal::CONT).unwrap();
    let mut opener = Process::spawn(weir(copy.path()).args(["stream", "list"]).stdout(Stdio::null()));
    waitid(WaitId::Pid(Pid::from_child(&opener.0)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    let seconds = cpu_seconds(opener.0.id());
    assert!(opener.0.wait().unwrap().success(), "a copy of the store does not open");
    seconds * 1000.0
}

fn sample(node: &Node, with_recovery: bool) -> Sample {
    node.assert_stayed_under_cap();
    [
        Some(status_field(node, "VmRSS") / 1024.0),
        Some(descriptors(node)),
        Some(status_field(node, "Threads")),
        Some(disk_mib(journals(&node.data_dir()))),
        Some(disk_mib(files(&node.data_dir().join("store")))),
        with_recovery.then(|| recovery_ms(node)),
    ]
}

/// The value that nine in ten samples stay under, which is the top of a sawtooth but not a lone spike.
fn level(samples: &[Sample], measure: usize) -> f64 {
    let mut values: Vec<f64> = samples.iter().filter_map(|sample| sample[measure]).collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() * 9 / 10).copied().unwrap_or(f64::NAN)
}

/// Prints each third's levels, and returns the measures that still grow.
fn judge(name: &str, node: &Node, samples: &[Sample]) -> Vec<String> {
    println!("{name}, with a peak of {:.0} MiB, by thirds:", status_field(node, "VmHWM") / 1024.0);
    let mut growing = Vec::new();
    for (index, (measure, slack)) in MEASURES.iter().enumerate() {
        let third =
            |number: usize| level(&samples[samples.len() * number / 3..samples.len() * (number + 1) / 3], index);
        let [first, middle, last] = [0, 1, 2].map(third);
        println!("  {measure:18}{first:8.0}{middle:8.0}{last:8.0}");
        if last.is_nan() || last > middle * 1.1 + slack {
            growing.push(format!("{name}: {measure}"));
        }
    }
    growing
}

/// Keeps a few clients at a time: over gRPC, over HTTP, and some that never read. None says goodbye.
fn visit(node: &Node, archive: &Node) -> Worker<()> {
    let (grpc, http, archive) = (node.grpc.clone(), node.http.clone(), archive.grpc.clone());
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut present: [(Option<Follower>, Option<TcpStream>); 8] = Default::default();
    Worker::start(Duration::from_millis(400), move |_| {
        let stream = STREAMS[random.random_range(0..STREAMS.len())];
        let head = |name| Some(named(&overview(&http)?["streams"], name)["head"].as_u64().unwrap_or(0));
        let follow = |grpc: &str, stream: &str, from: u64, stop_sequence| {
            let start = Some(Start::Sequence(from));
            let request = SubscribeRequest { stream: stream.into(), start, stop_sequence, ..Default::default() };
            (Some(Follower::with(&client(grpc), request)), None)
        };
        let visitor = match random.random_range(0..4) {
            0 => follow(&grpc, stream, head(stream)?.saturating_sub(100), None),
            1 => {
                let from = random.random_range(0..=head("chain")?);
                follow(&archive, "chain", from, Some(from + 150))
            }
            kind => {
                let mut socket = TcpStream::connect(&http).unwrap();
                write!(socket, "GET /v1/streams/{stream}?last=20 HTTP/1.1\r\nHost: {http}\r\n\r\n").unwrap();
                if kind == 2 {
                    let mut answer = [0; 12];
                    socket.read_exact(&mut answer).unwrap();
                    assert_eq!(&answer, b"HTTP/1.1 200");
                }
                (None, Some(socket))
            }
        };
        let (left, _) = std::mem::replace(&mut present[random.random_range(0..8)], visitor);
        assert_eq!(left.and_then(|left| left.seen().error.take()), None);
        Some(())
    })
}

#[test]
#[ignore = "it takes half an hour: `make soak`"]
fn s3_memory_descriptors_threads_journals_and_start_time_level_off() {
    let time = Duration::from_secs(60 * setting("WEIR_MINUTES", 30));
    let Some(postgres) = Postgres::start() else { return };
    let mut nodes = [&["--retain", &RETAINED.to_string()][..], &[]]
        .map(|args| Node::start_capped(MEMORY_CAP_MIB, Vec::new(), args));
    let (names, [node, archive]) = (["the node that prunes", "its replica, which archives"], &nodes);
    // Fast enough to pass the 50,000 blocks for which the replica keeps forked ones.
    load::load_graph(node, "demo:interval=10ms,transfers=30,holders=500");
    node.ok(&["sink", "add", "db", &postgres.create("soak"), "--input", BALANCES]);
    node.ok(&["sink", "add", "out", "null", "--input", "diamond"]);
    archive.ok(&["source", "add", "chain", &format!("node:http://{}/chain", node.grpc)]);
    let pusher = Actions::new(node, 20_000).push(node, Duration::from_millis(100));
    let (swapper, visitors) = (load::swap(node.data_dir(), Duration::from_secs(3)), visit(node, archive));

    let (started, mut samples) = (Instant::now(), [Vec::new(), Vec::new()]);
    for round in (0..).take_while(|_| started.elapsed() < time) {
        std::thread::sleep(SAMPLE_TIME);
        for ((node, samples), name) in nodes.iter().zip(&mut samples).zip(names) {
            overview(&node.http).expect("an answer");
            samples.push(sample(node, round % SAMPLES_PER_COPY == 0));
            if round % (3 * SAMPLES_PER_COPY) == 0 {
                println!("{:4} s {:5.0?} {name}", started.elapsed().as_secs(), samples[round].map(Option::unwrap));
            }
        }
        pusher.assert_alive();
        visitors.assert_alive();
    }
    let (pushes, swaps, visits) = (pusher.finish().len(), swapper.finish().len(), visitors.finish().len());
    let end = overview(&node.http).unwrap();
    let (blocks, forks) = ["head", "epoch"].map(|field| &named(&end["streams"], "chain")[field]).into();
    println!("{blocks} blocks, {forks} forks, {swaps} swaps, {pushes} pushes, {visits} clients");
    let cores = nodes.each_ref().map(|node| cpu_seconds(node.pid()) / started.elapsed().as_secs_f64());
    println!("the nodes used {cores:.2?} of a core");
    let growing: Vec<_> = (0..2).flat_map(|index| judge(names[index], &nodes[index], &samples[index])).collect();

    // A graph that had stalled would level off too.
    archive.wait_for_block("chain", blocks.as_u64().unwrap());
    wait_for("the sinks", || {
        ["db", "out"].iter().all(|sink| node.part("sinks", sink)["block"].as_u64() >= blocks.as_u64()).then_some(())
    });
    for stream in STREAMS.map(|name| named(&end["streams"], name)) {
        assert!(stream["head"].as_u64() < stream["first"].as_u64().map(|first| first + 2 * RETAINED), "{stream}");
    }
    for (node, name) in nodes.iter_mut().zip(names) {
        let killed = Instant::now();
        node.restart();
        println!("{name} answers {:.2?} after a kill", killed.elapsed());
        node.ok(&["verify"]);
    }
    assert!(growing.is_empty(), "these still grow: {growing:?}");
}
