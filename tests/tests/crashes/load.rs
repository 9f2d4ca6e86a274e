//! The graph of the long runs, and the users who work on it meanwhile.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reqwest::blocking::Client;
use serde_json::Value;
use weir_tests::{Node, PATIENCE, plugin, wait_for, weir};

pub const TRANSFERS: &str = "erc20_transfers";
pub const BALANCES: &str = "erc20_balances";
/// The plugins whose output depends on the chain alone.
pub const PURE: [&str; 3] = [TRANSFERS, BALANCES, "diamond"];
/// Merges the chain with pushed events.
pub const USERS: &str = "user_activity";
/// Writes its version's tag in each row.
pub const TAGGED: &str = "tagged";

pub static HTTP: LazyLock<Client> = LazyLock::new(|| Client::builder().no_proxy().timeout(PATIENCE).build().unwrap());

pub fn load_pure_plugins(node: &Node) {
    for name in [TRANSFERS, BALANCES] {
        node.ok(&["plugin", "load", &plugin(name), "--input", "chain"]);
    }
    node.ok(&["plugin", "load", &plugin("diamond")]);
}

pub fn load_graph(node: &Node, chain: &str) {
    node.ok(&["source", "add", "chain", chain]);
    node.ok(&["source", "add", "actions", "push"]);
    load_pure_plugins(node);
    node.ok(&["plugin", "load", &plugin(USERS), "--input", "chain", "--input", "actions"]);
    node.ok(&["plugin", "load", &plugin("test_subject"), "--name", TAGGED, "--input", "chain", "--param", "tag=0"]);
}

/// What the dashboard shows, or `None` if the node does not answer. No part may have halted.
pub fn overview(http: &str) -> Option<Value> {
    let overview: Value = HTTP.get(format!("http://{http}/v1/status")).send().ok()?.json().ok()?;
    for part in overview["parts"].as_array().unwrap_or_else(|| panic!("{overview}")) {
        assert!(part["state"] != "halted", "{} has halted: {}", part["name"], part["error"]);
    }
    Some(overview)
}

/// The entry with this name among an overview's `parts` or `streams`.
pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap_or_else(|| panic!("{name} is gone"))
}

/// A thread that repeats some work, and gathers what it gives.
pub struct Worker<T> {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Vec<T>>>,
}

impl<T: Send + 'static> Worker<T> {
    pub fn start(pause: Duration, mut work: impl FnMut(u64) -> Option<T> + Send + 'static) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let is_stopped = stop.clone();
        let rounds = (0..).take_while(move |_| !is_stopped.load(Ordering::Relaxed));
        let thread = std::thread::spawn(move || rounds.filter_map(|round| (work(round), sleep(pause)).0).collect());
        Self { stop, thread: Some(thread) }
    }

    pub fn finish(mut self) -> Vec<T> {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }

    #[track_caller]
    pub fn assert_alive(&self) {
        assert!(self.thread.as_ref().is_some_and(|thread| !thread.is_finished()), "a worker has failed");
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

/// Pushed events that a seed decides. Their users hold tokens, so the order of the merge shows in the rows.
#[derive(Clone)]
pub struct Actions {
    users: Vec<String>,
    padding: String,
}

impl Actions {
    /// An event has half of `most_bytes` on average, which is what fills the journals.
    pub fn new(node: &Node, most_bytes: usize) -> Self {
        node.wait_for_block(TRANSFERS, 5);
        let rows = node.data(TRANSFERS).into_iter().take(4).map(|event| event["records"][0]["row"].clone());
        let mut noise = vec![0_u8; most_bytes / 2];
        Xoshiro256PlusPlus::seed_from_u64(0).fill(&mut noise[..]);
        Self { users: rows.map(|row| row["from"].to_string()).collect(), padding: const_hex::encode(noise) }
    }

    pub fn event(&self, number: u64) -> String {
        let user = &self.users[number as usize % self.users.len()];
        let padding = &self.padding[Xoshiro256PlusPlus::seed_from_u64(number).random_range(0..self.padding.len())..];
        // A large one goes past the journal, into a file of its own.
        let padding = if number % 100 == 50 { self.padding.repeat(25) } else { padding.into() };
        format!(r#"{{"type":"PostLiked","user":{user},"n":{number},"padding":"{padding}"}}"#)
    }

    /// Sends each until it is acknowledged. Gives for each whether an earlier try had been stored.
    pub fn push(&self, node: &Node, pause: Duration) -> Worker<bool> {
        let (actions, url) = (self.clone(), format!("http://{}/v1/streams/actions", node.http));
        Worker::start(pause, move |number| {
            let send = || HTTP.post(&url).header("idempotency-key", number).body(actions.event(number)).send();
            let reply: Value = wait_for("a push", || send().ok()?.error_for_status().ok()?.json().ok());
            assert_eq!(reply["sequence"], number, "an event was lost or doubled");
            reply["repeated"].as_bool()
        })
    }
}

/// Runs `plugin load`, and gives its report if the node acknowledged it.
pub fn try_load(data: &Path, module: &str, args: &[&str]) -> Option<Value> {
    let output = weir(data).args(["plugin", "load", "--json", &plugin(module)]).args(args).output().unwrap();
    output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap())
}

/// Swaps [`TAGGED`] for a version with a new tag, and a plugin that has readers for itself. Gives the reports.
pub fn swap(data: PathBuf, pause: Duration) -> Worker<Value> {
    Worker::start(pause, move |round| match round % 3 {
        2 => try_load(&data, BALANCES, &[]),
        _ => try_load(&data, "test_subject", &["--name", TAGGED, "--param", &format!("tag={}", round + 1)]),
    })
}
