//! weir beside other indexers, from an RPC endpoint to PostgreSQL or Parquet, on the same blocks.
//!
//! Each run gets a fresh PostgreSQL with its default settings, a fresh `replay-rpc` whose head is 300 blocks past
//! the range, and an empty data folder. The peers are run by `../shared/tools/peers/compare`, and weir is measured
//! as they are: wall time from start to exit, and the CPU time and peak memory that the kernel reports for the
//! indexer alone. Installing and building are not timed. weir's compile cache starts empty, as the peers' JIT does.
//! Every result is read back, and must equal `replay-rpc --expect`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use serde_json::{Value, json};
use tempfile::TempDir;
use weir_tests::sinks::{Postgres, Readers, Workload};
use weir_tests::{Replay, checkout, json_lines, plugin, shared, succeed, tool, tools_dir, weir};

use crate::Flags;
use crate::goals::{Goal::AtLeast, Goals};
use crate::measure::median;

const PAST_THE_END: u64 = 300;
const SIZES: [u64; 2] = [1000, 5000];
pub const ALL: [&str; 6] = ["weir", "weir-typescript", "envio", "subsquid", "ponder", "cryo"];
/// Those that the goals need. The rest are slow.
pub const USUAL: [&str; 3] = ["weir", "envio", "cryo"];
const FIGURES: [&str; 4] = ["cpu_s", "wall_s", "peak_rss_mb", "pg_cpu_s"];

/// Runs its arguments, and prints what they cost.
const MEASURE: &str = "
import json, resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
wall, usage = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps({'wall_s': wall, 'cpu_s': usage.ru_utime + usage.ru_stime, 'peak_rss_mb': usage.ru_maxrss // 1024}))";

/// The CPU seconds of a server and of its children, living and ended.
fn server_cpu_seconds(pid: u32) -> Result<f64> {
    let mut ticks = 0.0;
    for entry in fs::read_dir("/proc")?.flatten() {
        let Ok(stat) = fs::read_to_string(entry.path().join("stat")) else { continue };
        let fields: Vec<&str> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
        if entry.file_name() == *pid.to_string() || fields.get(1) == Some(&&*pid.to_string()) {
            ticks += fields.iter().skip(11).take(4).map(|field| field.parse::<f64>()).sum::<Result<f64, _>>()?;
        }
    }
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}

fn measure(command: &Command) -> Result<Value> {
    let mut measured = Command::new("python3");
    measured.args(["-c", MEASURE]).arg(command.get_program()).args(command.get_args());
    measured.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Ok(serde_json::from_str(&succeed(&mut measured))?)
}

fn run_weir(module: &str, workload: Workload, blocks: u64, expected: &Value) -> Result<Value> {
    let folder = TempDir::new()?;
    let server = Postgres::start().context("no PostgreSQL")?;
    let replay = Replay::start(blocks + PAST_THE_END).context("no replay-rpc")?;
    let sink = match workload {
        Workload::Parquet => format!("parquet:{}", folder.path().join("out").display()),
        _ => server.url("postgres"),
    };
    let mut command = weir(&folder.path().join("data"));
    command.args(["run", module, "--source", &replay.spec(), "--from", "1", "--to", &blocks.to_string()]);
    command.env("WEIR_CACHE_DIR", folder.path().join("cache"));
    let before = server_cpu_seconds(server.pid())?;
    let mut result = measure(command.args(["--sink", &sink]))?;
    result["pg_cpu_s"] = json!(server_cpu_seconds(server.pid())? - before);
    let found = workload.summarize(&server, &Readers::find().context("no DuckDB")?, folder.path());
    result["correct"] = json!(found.iter().all(|(name, value)| expected[name] == *value));
    Ok(result)
}

fn run_peer(peer: &str, workload: Workload, blocks: u64) -> Result<Value> {
    let initdb = tool("initdb").context("no PostgreSQL")?.canonicalize()?;
    let programs = initdb.parent().unwrap_or(Path::new("/"));
    let mut command = Command::new("python3");
    command.arg(shared("tools/peers/compare").context("no peers")?).arg(format!("{peer}:{}", workload.name()));
    command.args(["--blocks", &blocks.to_string(), "--timeout", &(300 + blocks).to_string()]);
    command.arg("--pg-bin").arg(programs).arg("--scratch").arg(tools_dir().join("peers"));
    command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH")?));
    let output = command.stderr(Stdio::inherit()).output()?;
    json_lines(str::from_utf8(&output.stdout)?).pop().with_context(|| format!("{peer} gave no result"))
}

/// `None` if the peer does not do that work.
fn run_once(peer: &str, workload: Workload, blocks: u64, expected: &Value) -> Result<Option<Value>> {
    Ok(Some(match (peer, workload) {
        ("weir", _) => run_weir(&plugin(workload.plugin()), workload, blocks, expected)?,
        ("cryo", Workload::Parquet) => run_peer(peer, workload, blocks)?,
        ("cryo", _) | (_, Workload::Parquet) => return Ok(None),
        ("weir-typescript", _) => {
            let script = checkout().join(format!("plugin-sdk/examples/{}.ts", workload.plugin()));
            let module = succeed(weir(TempDir::new()?.path()).args(["plugin", "build"]).arg(script));
            run_weir(module.trim(), workload, blocks, expected)?
        }
        _ => run_peer(peer, workload, blocks)?,
    }))
}

/// The medians of [`FIGURES`].
fn figures(peer: &str, workload: Workload, blocks: u64, passes: u32, expected: &Value) -> Result<Option<[f64; 4]>> {
    let results = (0..passes).map(|_| run_once(peer, workload, blocks, expected));
    let Some(results) = results.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
    ensure!(results.iter().all(|result| result["correct"] == true), "{peer} failed, or gave wrong {}", workload.name());
    Ok(Some(FIGURES.map(|name| median(results.iter().filter_map(|result| result[name].as_f64())))))
}

pub fn run(flags: &Flags, goals: &mut Goals) -> Result<()> {
    println!("| Blocks | Workload | Indexer | CPU s | Wall s | Peak MB | PostgreSQL's CPU s |");
    println!("|--:|---|---|--:|--:|--:|--:|");
    for blocks in flags.blocks.map_or(SIZES.into(), |blocks| vec![blocks]) {
        let expected = Replay::expect(blocks).context("no replay-rpc")?;
        // A long run evens out its own noise.
        let passes = if blocks > SIZES[0] { 1 } else { flags.passes };
        for workload in Workload::ALL {
            let (name, mut found) = (workload.name(), HashMap::new());
            for peer in &flags.peers {
                let Some(figures) = figures(peer, workload, blocks, passes, &expected)? else { continue };
                let [cpu, wall, memory, database] = figures;
                println!("| {blocks} | {name} | {peer} | {cpu:.2} | {wall:.2} | {memory:.0} | {database:.2} |");
                found.insert(peer.as_str(), figures);
            }
            let (job, peer, wanted): (_, _, &[_]) = match workload {
                Workload::Parquet => ("RPC to Parquet, all logs".into(), "cryo", &[AtLeast(2.0, "× less CPU")]),
                _ => (
                    format!("RPC to PostgreSQL, {name}"),
                    "Envio",
                    &[AtLeast(10.0, "× less CPU"), AtLeast(4.0, "× less wall time"), AtLeast(4.0, "× less memory")],
                ),
            };
            let Some((own, other)) = found.get("weir").zip(found.get(&*peer.to_lowercase())) else { continue };
            for (index, goal) in wanted.iter().enumerate() {
                goals.record(&format!("{job}, {blocks} blocks"), peer, *goal, other[index] / own[index]);
            }
        }
    }
    Ok(())
}
