//! Pushed events: how many a node takes, and how soon a client sees what a plugin made of one.
//!
//! - Client and node share the machine, over loopback. Each event is 90 bytes, and every reply means durable.
//! - Latency is from sending a request to getting the `user_activity` example's row over gRPC, one at a time.
//!   That takes two commits: the event's and the row's.
//! - The bare sync overwrites 256 bytes of a file that is already allocated, in the same folder, with `fdatasync`.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weir_client::{EventKind, SubscribeRequest};
use weir_tests::{Node, RUNTIME, client, plugin};

use crate::goals::{Goal::AtMost, Goals};
use crate::measure::{millis, percentile};

const EVENT: &str =
    "{\"type\":\"PostLiked\",\"user\":\"0x00000000000000000000000000000000000000aa\",\"post\":12345678}\n";
const SAMPLES: usize = 2000;
const RUN: Duration = Duration::from_secs(2);

async fn post(http: &reqwest::Client, url: &str, body: bytes::Bytes) -> Result<()> {
    http.post(url).body(body).send().await?.error_for_status()?.bytes().await?;
    Ok(())
}

/// Returns the p99.
fn percentiles(what: &str, times: Vec<Duration>) -> f64 {
    let [median, p99] = [50, 99].map(|percent| percentile(times.iter().copied().map(millis), percent));
    println!("| {what} | {median:.2} | {p99:.2} |");
    p99
}

fn bare_syncs(node: &Node) -> Result<Vec<Duration>> {
    let file = std::fs::File::create(node.data_dir().with_file_name("bare"))?;
    file.set_len(64 << 20)?;
    file.sync_all()?;
    let sync = |index: usize| {
        let started = Instant::now();
        file.write_all_at(&[1; 256], 256 * index as u64)?;
        file.sync_data()?;
        Ok(started.elapsed())
    };
    (0..SAMPLES).map(sync).collect()
}

async fn latencies(node: &Node, http: &reqwest::Client) -> Result<[Vec<Duration>; 3]> {
    let (url, client) = (format!("http://{}/v1/streams/actions", node.http), client(&node.grpc));
    let mut reader =
        client.subscribe(SubscribeRequest { stream: "user_activity".into(), ..SubscribeRequest::default() });
    reader.next().await?;
    let [mut round_trips, mut replies, mut rows] = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        let started = Instant::now();
        client.info("actions").await?;
        round_trips.push(started.elapsed());

        let started = Instant::now();
        post(http, &url, EVENT.into()).await?;
        replies.push(started.elapsed());
        while !reader
            .next()
            .await?
            .context("the stream ended")?
            .events
            .iter()
            .any(|event| matches!(event.kind, EventKind::Data { .. }))
        {}
        rows.push(started.elapsed());
    }
    Ok([round_trips, replies, rows])
}

async fn throughput(node: &Node, http: &reqwest::Client, clients: usize, events: usize) -> Result<()> {
    let name = format!("load-{clients}-{events}");
    node.ok(&["source", "add", &name, "push"]);
    let (url, body) = (format!("http://{}/v1/streams/{name}", node.http), bytes::Bytes::from(EVENT.repeat(events)));
    let started = Instant::now();
    let one_client = async |_| {
        let mut sent = 0_u64;
        while started.elapsed() < RUN {
            post(http, &url, body.clone()).await?;
            sent += 1;
        }
        anyhow::Ok(sent)
    };
    let sent: u64 = futures::future::try_join_all((0..clients).map(one_client)).await?.iter().sum();
    let rate = sent as f64 / started.elapsed().as_secs_f64();
    ensure!(node.info(&name)["head"] == sent - 1, "the stream does not hold every request");
    println!("| {clients} | {events} | {rate:.0} | {:.0} |", rate * events as f64);
    Ok(())
}

pub fn run(goals: &mut Goals) -> Result<()> {
    let node = Node::start();
    node.ok(&["source", "add", "chain", "demo:interval=0", "--to", "1"]);
    node.ok(&["source", "add", "actions", "push"]);
    node.ok(&["plugin", "load", &plugin("user_activity")]);
    let http = reqwest::Client::builder().no_proxy().build()?;

    println!("| Latency, ms | Median | p99 |\n|---|--:|--:|");
    let sync = percentiles("Bare `fdatasync`", bare_syncs(&node)?);
    let [round_trips, replies, rows] = RUNTIME.block_on(latencies(&node, &http))?;
    let round_trip = percentiles("gRPC round trip", round_trips);
    percentiles("Push to its reply", replies);
    let job = "Push to a gRPC client, through a plugin";
    let ratio = percentiles(job, rows) / (2.0 * sync + round_trip);
    goals.record(job, "two bare syncs and a gRPC round trip", AtMost(3.0, "× at p99"), ratio);

    println!("\n| Clients | Events a request | Requests a second | Events a second |\n|--:|--:|--:|--:|");
    for (clients, events) in [(1, 1), (64, 1), (8, 1000)] {
        RUNTIME.block_on(throughput(&node, &http, clients, events))?;
    }
    Ok(())
}
