//! Clocks, percentiles, and what a node's work costs.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weir_stream::pb::StreamInfo;
use weir_tests::{Node, PATIENCE, RUNTIME, client, cpu_seconds, status_figure, succeed};

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() * percent / 100).or(values.last()).copied().unwrap_or(f64::NAN)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 50)
}

pub fn median_of(passes: u32, mut pass: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(median((0..passes).map(|_| pass()).collect::<Result<Vec<_>>>()?))
}

/// `VmRSS` for now, or `VmHWM` for the peak.
pub fn memory_kb(pid: u32, field: &str) -> f64 {
    status_figure(pid, field) as f64
}

fn bytes_written(node: &Node) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{}/io", node.pid()))?;
    Ok(text.lines().find_map(|line| line.strip_prefix("wchar: ")).context("no count of bytes written")?.parse()?)
}

/// Waits until the node has no background work left, and returns its CPU seconds so far.
pub fn rest(node: &Node) -> f64 {
    let mut before = f64::MIN;
    while cpu_seconds(node.pid()) - before > 0.015 {
        before = cpu_seconds(node.pid());
        std::thread::sleep(Duration::from_millis(400));
    }
    before
}

#[derive(Clone, Copy)]
pub struct Cost {
    pub wall: f64,
    /// The node's, with the background work that the job leaves behind.
    pub cpu: f64,
    /// The bytes that it wrote.
    pub written: f64,
}

pub fn cost<T>(node: &Node, job: impl FnOnce() -> Result<T>) -> Result<(Cost, T)> {
    let written = || bytes_written(node);
    let (cpu, bytes, started) = (rest(node), written()?, Instant::now());
    let result = job()?;
    Ok((Cost { wall: started.elapsed().as_secs_f64(), cpu: rest(node) - cpu, written: written()? - bytes }, result))
}

/// Returns as soon as the stream is durable through `block`.
pub fn reach(node: &Node, stream: &str, block: u64) -> Result<StreamInfo> {
    let (client, started) = (client(&node.grpc), Instant::now());
    loop {
        let info = RUNTIME.block_on(client.info(stream))?;
        if info.progress.as_ref().and_then(|mark| mark.number()) >= Some(block) {
            return Ok(info);
        }
        ensure!(started.elapsed() < 5 * PATIENCE, "{}", node.ok(&["status"]));
        std::thread::sleep((started.elapsed() / 50).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}

/// Starts the node again on the cores given, which it inherits from this thread.
pub fn restart_on(node: &mut Node, cores: &str) {
    let pin = |cores: &str| succeed(Command::new("taskset").args(["-cp", cores, &std::process::id().to_string()]));
    let all = format!("0-{}", std::thread::available_parallelism().map_or(0, |cores| cores.get() - 1));
    pin(cores);
    node.restart();
    pin(&all);
}
