//! `kill -9` at seeded moments, over a graph with forks, swaps, replays, pushes, the merger and sinks.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;
use weir_tests::sinks::{Mongo, Postgres, Readers};
use weir_tests::{Follower, Node, PATIENCE, plugin, wait_for};

use crate::load::{self, Actions, BALANCES, PURE, TAGGED, TRANSFERS, USERS, Worker, named, overview};
use crate::{files, setting, shim};

const CHAIN: &str = "demo:transfers=6,holders=40";
const SINKS: [&str; 5] = ["pg-transfers", "pg-balances", "mongo-transfers", "mongo-balances", "lake"];
/// Moments that a timer would seldom hit: a name, the shim's fault and path, and how many points to choose from.
const POINTS: [(&str, &str, &str, u64); 6] = [
    ("at a sync of the journal", "kill", "*.jnl", 400),
    ("losing what the journal had not synced", "cut", "*.jnl", 200),
    ("losing what the journal had not synced", "cut", "*.jnl", 50),
    ("in a flush or a compaction", "kill", "*/keyspaces/*", 60),
    ("while the merger wrote", "kill", "*/archive*", 20),
    ("while Parquet was written", "kill", "*/lake*", 60),
];
/// How long a node may run without reaching its point.
const POINT_TIME: Duration = Duration::from_secs(2);

struct Destinations {
    postgres: Postgres,
    mongo: Mongo,
    readers: Readers,
    folder: TempDir,
}

impl Destinations {
    fn start() -> Option<Self> {
        let (postgres, mongo, readers) = (Postgres::start()?, Mongo::start(false)?, Readers::find()?);
        Some(Self { postgres, mongo, readers, folder: TempDir::new().unwrap() })
    }

    fn add_sinks(&self, node: &Node, run: &str) {
        let (postgres, mongo) = (self.postgres.create(run), self.mongo.url(run));
        let lake = format!("parquet:{}/{run}/lake", self.folder.path().display());
        let sinks = [(&postgres, TRANSFERS), (&postgres, BALANCES), (&mongo, TRANSFERS), (&mongo, BALANCES)];
        for (name, (url, input)) in SINKS.iter().zip(sinks) {
            node.ok(&["sink", "add", name, url, "--input", input]);
        }
        node.ok(&["sink", "add", "lake", &lake, "--input", TRANSFERS, "--flush-seconds", "1"]);
    }

    /// Each table's rows, in order.
    fn contents(&self, run: &str) -> Vec<Vec<String>> {
        let lines = |text: String| text.lines().map(String::from).collect();
        let table = |name| lines(self.postgres.sql(run, &format!("SELECT t::text FROM {name} t ORDER BY 1")));
        let collection = |name| self.mongo.documents(run, name).iter().map(ToString::to_string).collect();
        let query = "SELECT t::text FROM 'lake/transfers/*.parquet' t ORDER BY 1";
        let lake = lines(self.readers.sql(&self.folder.path().join(run), &[query]));
        vec![table("transfers"), table("balances"), collection("transfers"), collection("balances"), lake]
    }
}

/// What the node has shown so far. It may never take any of it back, but by a new epoch.
#[derive(Default)]
struct Shown(BTreeMap<String, Value>);

impl Shown {
    fn observe(&mut self, node: &Node) -> Option<Value> {
        let overview = overview(&node.http)?;
        for now in overview["streams"].as_array().unwrap() {
            let name = now["name"].as_str().unwrap();
            let Some(then) = self.0.insert(name.into(), now.clone()).filter(|_| !name.ends_with(".replay")) else {
                continue;
            };
            let place = |stream: &Value| (stream["epoch"].as_u64(), stream["head"].as_u64());
            let stands = now["id"] == then["id"]
                && now["final"]["sequence"].as_u64() >= then["final"]["sequence"].as_u64()
                && (place(now) > place(&then) || (place(now) == place(&then) && now["digest"] == then["digest"]));
            assert!(stands, "a stream went back from\n{then}\nto\n{now}");
        }
        Some(overview)
    }

    /// Watches until the time is up, `is_over` holds, or the node has killed itself. Says whether it has.
    fn watch(&mut self, node: &mut Node, time: Duration, mut is_over: impl FnMut(&Value) -> bool) -> bool {
        let end = Instant::now() + time;
        while Instant::now() < end {
            if let Some(status) = node.ended() {
                assert_eq!(status.signal(), Some(9), "the node ended with {status}");
                return true;
            }
            if self.observe(node).is_some_and(|overview| is_over(&overview)) {
                break;
            }
            sleep(end.saturating_duration_since(Instant::now()).min(Duration::from_millis(30)));
        }
        false
    }
}

/// Starts the node and kills it. Returns the kind of moment.
fn run_and_kill(node: &mut Node, shown: &mut Shown, random: &mut Xoshiro256PlusPlus) -> &'static str {
    let (kind, fraction) = (random.random_range(0..10), random.random::<f64>());
    let point = POINTS.get(kind);
    let fault = point.map(|(_, fault, path, points)| shim::fault(fault, path, (fraction * *points as f64) as u64));
    node.launch(fault.as_ref().map_or(&[], |fault| fault));
    let is_working =
        |overview: &Value| overview["parts"].as_array().unwrap().iter().all(|part| part["state"] == "running");
    let moment = if kind == POINTS.len() {
        sleep(Duration::from_millis(300).mul_f64(fraction));
        "in the first 300 ms"
    } else {
        let time = if point.is_some() { POINT_TIME } else { Duration::from_millis(600).mul_f64(fraction) };
        let mut has_worked = false;
        let has_died = shown.watch(node, PATIENCE, |overview| (has_worked = is_working(overview), has_worked).1);
        assert!(has_died || has_worked, "a part does not start: {:?}", overview(&node.http));
        let has_died = has_died || shown.watch(node, time, |_| false);
        point.filter(|_| has_died).map_or("by the clock, with every part running", |point| point.0)
    };
    assert!(node.ended().is_none_or(|status| status.signal() == Some(9)), "the node ended by itself");
    node.kill();
    moment
}

/// Rebuilds a plugin from the archive with the same logic, which its readers should never notice.
fn replay(node: &Node) -> Worker<Value> {
    let (data, http) = (node.data_dir(), node.http.clone());
    Worker::start(Duration::from_secs(4), move |round| {
        let name = [BALANCES, USERS, "diamond"][round as usize % 3];
        let is_free = named(&overview(&http)?["parts"], name)["replay"].is_null();
        is_free.then(|| load::try_load(&data, name, &["--replay", "--cascade", "--detach"]))?
    })
}

fn wait_until_done(node: &Node, last: u64) {
    let mut places = Value::Null;
    // A long run takes longer than one wait to catch up, so each only asks for some progress.
    while let Some(moved) = wait_for("the graph to finish", || {
        let overview = overview(&node.http).unwrap();
        let mut parts = overview["parts"].as_array().unwrap().iter();
        let now: Value = parts.clone().map(|part| json!([part["block"], part["replay"]])).collect();
        let is_done = |part: &Value| part["name"] == "actions" || (part["block"] == last && part["replay"].is_null());
        let is_final = |name: &&str| named(&overview["streams"], name)["final"]["block"]["number"] == last;
        if parts.all(is_done) && PURE.iter().all(is_final) { Some(None) } else { (now != places).then_some(Some(now)) }
    }) {
        places = moved;
        sleep(Duration::from_millis(100));
    }
}

/// Each block was run once, by the version on record, and no acknowledged load is forgotten.
fn check_versions(node: &Node, loads: &[Value], last: u64) {
    for load in loads {
        let details = node.json(&["plugin", "inspect", load["name"].as_str().unwrap()]);
        let version = &details["versions"][load["version"].as_u64().unwrap() as usize - 1];
        assert_eq!(version["params"], load["params"], "{load}");
    }
    let (details, rows) = (node.json(&["plugin", "inspect", TAGGED]), node.data(TAGGED));
    assert_eq!(rows.len() as u64, last + 1);
    for (event, sequence) in rows.iter().zip(0..) {
        let mut ranges = details["ranges"].as_array().unwrap().iter();
        let range = ranges.rfind(|range| range["first_sequence"].as_u64() <= Some(sequence)).unwrap();
        let tag = &details["versions"][range["version"].as_u64().unwrap() as usize - 1]["params"]["tag"];
        assert_eq!(event["records"][0]["row"], json!({"tag": tag, "count": (sequence + 1).to_string(), "note": ""}));
    }
    let newest = loads.iter().rfind(|load| load["name"] == TAGGED).expect("a swap");
    assert!(details["version"].as_u64() >= newest["version"].as_u64(), "{newest} never took over");
}

/// Each event is there once, and a run with no kill over the recorded order gives the same rows.
fn check_pushes(node: &Node, postgres: &Postgres, actions: &Actions, count: usize) {
    let reader = Follower::start(&node.grpc, "actions");
    reader.wait_for_digest(&node.info("actions")["digest"]);
    assert_eq!(reader.seen().messages.len(), count);
    for message in &reader.seen().messages {
        assert!(message.payload.ends_with(actions.event(message.sequence).as_bytes()), "event {}", message.sequence);
    }
    let likes = || postgres.sql("killed", "SELECT sum(likes) FROM users");
    wait_for("every like to count once", || (likes() == count.to_string()).then_some(()));
    let digest = node.info(USERS)["digest"].take();
    node.ok(&["plugin", "load", &plugin(USERS), "--replay", "--cascade"]);
    assert_eq!(node.info(USERS)["digest"], digest);
}

fn check_against_clean_run(node: &Node, destinations: &Destinations, last: u64) -> usize {
    let clean = Node::start();
    clean.ok(&["source", "add", "chain", &format!("{CHAIN},interval=0,reorgs=0"), "--to", &last.to_string()]);
    load::load_pure_plugins(&clean);
    destinations.add_sinks(&clean, "clean");
    wait_until_done(&clean, last);
    let digests = |node: &Node| ["chain", PURE[0], PURE[1], PURE[2]].map(|name| node.info(name)["digest"].take());
    assert_eq!(digests(node), digests(&clean));
    let states = |node: &Node| PURE.map(|name| node.json(&["plugin", "state", name])["entries"].take());
    assert_eq!(states(node), states(&clean));
    let (killed, expected) = (destinations.contents("killed"), destinations.contents("clean"));
    for ((killed, expected), sink) in killed.iter().zip(&expected).zip(SINKS) {
        let counts = format!("{sink} has {} rows, and should have {}", killed.len(), expected.len());
        killed.iter().zip(expected).for_each(|(killed, expected)| assert_eq!(killed, expected, "{counts}"));
        assert!(!expected.is_empty() && killed.len() == expected.len(), "{counts}");
    }

    // Equal names also show that no file was left half written.
    let bundles = |node: &Node| {
        let merged = (last + 1) / 100 * 100 - 1;
        wait_for("the merger", || (node.part("sources", "chain")["archive"]["block"] == merged).then_some(()));
        let archive = node.data_dir().join("archive");
        let entry = |path: &Path| (path.strip_prefix(&archive).unwrap().to_owned(), std::fs::read(path).unwrap());
        let paths = files(&archive).into_iter().filter(|path| !path.parent().unwrap().ends_with("index"));
        paths.map(|path| entry(&path)).collect::<BTreeMap<_, _>>()
    };
    let (killed, clean) = (bundles(node), bundles(&clean));
    assert_eq!(Vec::from_iter(killed.keys()), Vec::from_iter(clean.keys()));
    assert!(killed == clean, "the bundles differ");
    assert_eq!(files(&destinations.folder.path().join("killed/lake/_weir/staging")), [] as [&Path; 0]);
    expected.iter().map(Vec::len).sum()
}

#[test]
fn s1_kills_over_forks_swaps_pushes_the_merger_and_sinks_leave_what_a_clean_run_leaves() {
    let (kills, seed, started) = (setting("WEIR_KILLS", 12), setting("WEIR_SEED", 1), Instant::now());
    let Some(destinations) = Destinations::start() else { return };
    let (mut node, chain) = (Node::start(), format!("{CHAIN},interval=10ms"));
    load::load_graph(&node, &chain);
    destinations.add_sinks(&node, "killed");
    node.ok(&["sink", "add", "pg-users", &destinations.postgres.url("killed"), "--input", USERS]);
    let actions = Actions::new(&node, 100_000);
    let clients = ["chain", BALANCES, USERS, TAGGED].map(|name| (name, Follower::start(&node.grpc, name)));
    let pusher = actions.push(&node, Duration::from_millis(20));
    let (swapper, replayer) = (load::swap(node.data_dir(), Duration::from_millis(400)), replay(&node));

    let (mut random, mut shown) = (Xoshiro256PlusPlus::seed_from_u64(seed), Shown::default());
    let mut moments = BTreeMap::<_, u64>::new();
    for kill in 1..=kills {
        *moments.entry(run_and_kill(&mut node, &mut shown, &mut random)).or_default() += 1;
        pusher.assert_alive();
        if kill % 50 == 0 {
            println!("{kill} kills after {:.0?}, at block {}", started.elapsed(), shown.0["chain"]["head"]);
        }
    }
    node.restart();
    let (pushes, swaps, replays) = (pusher.finish(), swapper.finish(), replayer.finish());

    // The chain gets an end, at which all of it is final.
    shown.observe(&node).unwrap();
    node.ok(&["source", "pause", "chain"]);
    let last = node.info("chain")["head"].as_u64().unwrap().max(100) + 20;
    let config = destinations.folder.path().join("weir.toml");
    std::fs::write(&config, format!("[sources.chain]\nspec = '{chain}'\nto = {last}")).unwrap();
    node.ok(&["apply", config.to_str().unwrap()]);
    node.ok(&["source", "resume", "chain"]);
    wait_until_done(&node, last);

    check_versions(&node, &[&swaps[..], &replays].concat(), last);
    check_pushes(&node, &destinations.postgres, &actions, pushes.len());
    let rows = check_against_clean_run(&node, &destinations, last);
    clients.iter().for_each(|(name, client)| client.wait_for_digest(&node.info(name)["digest"]));
    node.ok(&["verify"]);
    assert!(!node.log().contains("panicked"));

    let (forks, repeated) = (node.info("chain")["epoch"].take(), pushes.iter().filter(|it| **it).count());
    println!("{kills} kills with seed {seed} in {:.0?}: {moments:#?}", started.elapsed());
    println!("{last} blocks, {forks} forks, {} swaps, {} replays, {rows} rows in sinks", swaps.len(), replays.len());
    println!("{} pushes, of which {repeated} were stored but not acknowledged at first", pushes.len());
}
