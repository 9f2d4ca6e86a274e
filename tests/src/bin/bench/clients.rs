//! A thousand live gRPC clients at ten blocks a second, with and without one that has stopped reading.
//!
//! Each has a connection of its own, and gets the 150 transfers of every block. A delay runs from writing a block to
//! the node's `fire-log:` until a client has its rows. The stalled client asks for all of history and reads none of it,
//! so its windows are full from the start. Memory is the growth of the node's resident size, over the clients' number.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use weir_client::{EventKind, Reader, Start, SubscribeRequest};
use weir_tests::firehose::{Branch, INIT, MAIN, Pipe};
use weir_tests::{Node, RUNTIME, client, cpu_seconds, plugin};

use crate::goals::{Goal::AtMost, Goals};
use crate::measure::{median, memory_kb, millis, percentile, reach, rest};

const CLIENTS: usize = 1000;
const HISTORY: u64 = 1500;
const BLOCKS: u64 = 30;
const ROUNDS: usize = 3;
const INTERVAL: Duration = Duration::from_millis(100);
const CHAIN: Branch = Branch { transactions: 150, ..MAIN };
const STREAM: &str = "erc20_transfers";

fn subscribe(node: &Node, sequence: u64) -> Result<Reader> {
    let request =
        SubscribeRequest { stream: STREAM.into(), start: Some(Start::Sequence(sequence)), ..Default::default() };
    let mut reader = client(&node.grpc).subscribe(request);
    RUNTIME.block_on(reader.next_or_lost())?;
    Ok(reader)
}

/// When each message below `end` came. The reader itself checks their sequences.
async fn arrivals(mut reader: Reader, end: u64) -> Result<(Reader, Vec<Instant>)> {
    let (mut times, mut next) = (Vec::new(), 0);
    while next < end {
        for event in reader.next_or_lost().await?.into_iter().flat_map(|batch| batch.events) {
            if let EventKind::Data { message, .. } = event.kind {
                times.push(Instant::now());
                next = message.sequence + 1;
            }
        }
    }
    Ok((reader, times))
}

struct Feed {
    pipe: Pipe,
    next: u64,
}

impl Feed {
    /// Sends some blocks at their pace, and returns every client's delay for each.
    fn delays(&mut self, readers: &mut Vec<Reader>) -> Result<Vec<f64>> {
        let lines: Vec<String> = (self.next..self.next + BLOCKS).map(|number| CHAIN.lines([number])).collect();
        self.next += BLOCKS;
        let tasks: Vec<_> = readers.drain(..).map(|reader| RUNTIME.spawn(arrivals(reader, self.next))).collect();
        let (started, mut sent) = (Instant::now(), Vec::new());
        for (line, index) in lines.iter().zip(1..) {
            std::thread::sleep((started + INTERVAL * index).saturating_duration_since(Instant::now()));
            sent.push(Instant::now());
            self.pipe.write(line);
        }
        let mut delays = Vec::new();
        for outcome in RUNTIME.block_on(try_join_all(tasks))? {
            let (reader, times) = outcome?;
            readers.push(reader);
            delays.extend(times.iter().zip(&sent).map(|(came, sent)| millis(*came - *sent)));
        }
        Ok(delays)
    }
}

pub fn run(goals: &mut Goals) -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )?;
    let node = Node::start();
    let mut feed = Feed { pipe: Pipe::new(INIT), next: HISTORY };
    node.ok(&["source", "add", "chain", &feed.pipe.spec]);
    feed.pipe.write(CHAIN.lines(0..HISTORY));
    node.ok(&["plugin", "load", &plugin(STREAM)]);
    reach(&node, STREAM, HISTORY - 1)?;
    feed.delays(&mut vec![subscribe(&node, feed.next)?])?;
    rest(&node);

    let before = memory_kb(node.pid(), "VmRSS");
    let mut readers = (0..CLIENTS).map(|_| subscribe(&node, feed.next)).collect::<Result<Vec<_>>>()?;
    feed.delays(&mut readers)?;
    let each = (memory_kb(node.pid(), "VmRSS") - before) / CLIENTS as f64;
    let (mut calm, mut stalled, cpu) = (Vec::new(), Vec::new(), cpu_seconds(node.pid()));
    for _ in 0..ROUNDS {
        calm.extend(feed.delays(&mut readers)?);
        let idler = subscribe(&node, 0)?;
        stalled.extend(feed.delays(&mut readers)?);
        RUNTIME.block_on(arrivals(idler, feed.next))?;
    }
    let deliveries = (calm.len() + stalled.len()) as f64;

    println!("| Delay to {CLIENTS} clients, ms | Median | p99 |\n|---|--:|--:|");
    for (label, delays) in [("None stalled", &calm), ("One stalled", &stalled)] {
        println!("| {label} | {:.1} | {:.1} |", median(delays.clone()), percentile(delays.clone(), 99));
    }
    println!("\nThe node's CPU: {:.0} µs a delivery.", (cpu_seconds(node.pid()) - cpu) * 1e6 / deliveries);
    let job = "1,000 live clients, one stalled";
    goals.record(job, "none stalled", AtMost(1.1, "× the median delay"), median(stalled) / median(calm));
    goals.record(job, "no clients", AtMost(100.0, " KB a client"), each);
    Ok(())
}
