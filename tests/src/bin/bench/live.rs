//! From a new block on anvil to its row in PostgreSQL, beside Envio.
//!
//! A block with one ERC-20 transfer is mined at random moments. The clock starts as anvil is asked to mine, and stops
//! when a query, repeated every millisecond, sees the row. Each indexer runs alone, on a fresh chain and database.
//! Both hear of blocks through `newHeads`. Over plain HTTP both poll once a second, which hides all else.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use weir_tests::rpc::Anvil;
use weir_tests::sinks::Postgres;
use weir_tests::{PATIENCE, Process, RUNTIME, free_port, plugin, shared, succeed, tools_dir, weir};

use crate::Flags;
use crate::goals::{Goal::AtLeast, Goals};
use crate::measure::{median, millis, percentile};

const WARM_UP: usize = 5;
const SAMPLES: usize = 40;

fn start_weir(anvil: &Anvil, server: &Postgres, folder: &TempDir) -> Result<Command> {
    let mut command = weir(folder.path());
    command.args(["run", &plugin("erc20_transfers"), "--source", &anvil.spec().replace("http", "ws")]);
    command.args(["--from", "1", "--sink", &server.url("postgres")]);
    Ok(command)
}

/// The project that `peers` runs, with anvil's chain id, its socket, and no last block.
fn start_envio(anvil: &Anvil, server: &Postgres, _: &TempDir) -> Result<Command> {
    let (peers, scratch) = (shared("tools/peers").context("no peers")?, tools_dir().join("peers"));
    let path = format!("{}:{}", scratch.join("node/bin").display(), std::env::var("PATH")?);
    succeed(Command::new(peers.join("run")).args(["envio", "install", "--scratch"]).arg(&scratch).env("PATH", &path));
    let config = scratch.join("envio/config.yaml");
    let socket = format!("url: ${{RPC_URL}}\n      ws: {}", anvil.url.replace("http", "ws"));
    let text = fs::read_to_string(&config)?.replace("id: 1", "id: 31337").replace("url: ${RPC_URL}", &socket);
    fs::write(config, text.replace("    end_block: ${END_BLOCK}\n", ""))?;

    let mut command = Command::new("node");
    command.arg("--require").arg(peers.join("loopback.cjs")).args(["node_modules/.bin/envio", "start"]);
    command
        .current_dir(scratch.join("envio"))
        .env("PATH", path)
        .env("RPC_URL", &anvil.url)
        .env("WORKLOAD", "transfers");
    let (port, own_port) = (server.port.to_string(), free_port().to_string());
    let database = [("HOST", "127.0.0.1"), ("PORT", &port), ("USER", "postgres"), ("DATABASE", "postgres")];
    command.envs(database.map(|(name, value)| (format!("ENVIO_PG_{name}"), value)));
    command.envs([("ENVIO_INDEXER_PORT", &*own_port), ("ENVIO_HASURA", "false"), ("ENVIO_TUI", "false")]);
    Ok(command)
}

fn delays(start: fn(&Anvil, &Postgres, &TempDir) -> Result<Command>, table: &str, seed: u64) -> Result<[Vec<f64>; 2]> {
    let (anvil, server) = (Anvil::start().context("no anvil")?, Postgres::start().context("no PostgreSQL")?);
    // Deploying it mints, which is the first transfer.
    let (token, folder) = (anvil.deploy("ERC20", &["ffffffff"]), TempDir::new()?);
    let _indexer = Process::spawn(
        start(&anvil, &server, &folder)?.stdout(Stdio::null()).stderr(fs::File::create(folder.path().join("log"))?),
    );
    let (database, connection) =
        RUNTIME.block_on(tokio_postgres::connect(&server.url("postgres"), tokio_postgres::NoTls))?;
    RUNTIME.spawn(connection);
    let wait_for_rows = |rows: usize| {
        let (query, started) = (format!("SELECT count(*), sum(value)::bigint FROM {table}"), Instant::now());
        loop {
            let found = RUNTIME.block_on(database.query_typed(&query, &[])).unwrap_or_default();
            if let Some(row) = found.first().filter(|row| row.get::<_, i64>(0) == rows as i64) {
                ensure!(row.get::<_, i64>(1) == 0xffff_ffff + rows as i64 - 1, "{table} has wrong values");
                return Ok(());
            }
            ensure!(started.elapsed() < PATIENCE, "{table} never got row {rows}");
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    wait_for_rows(1)?;
    let (mut random, mut mining, mut delays) = (StdRng::seed_from_u64(seed), Vec::new(), Vec::new());
    for sent in 1..=WARM_UP + SAMPLES {
        anvil.send(&token, "transfer(address,uint256)", &["aa", "1"]);
        std::thread::sleep(Duration::from_millis(random.random_range(250..750)));
        let started = Instant::now();
        anvil.ask("anvil_mine", serde_json::json!([1]));
        mining.push(millis(started.elapsed()));
        wait_for_rows(1 + sent)?;
        delays.push(millis(started.elapsed()));
    }
    Ok([mining.split_off(WARM_UP), delays.split_off(WARM_UP)])
}

pub fn run(flags: &Flags, goals: &mut Goals) -> Result<()> {
    println!("| A new block to its row, ms | Median | p90 | Median of anvil's own mining |\n|---|--:|--:|--:|");
    let [own, other] =
        [("weir", start_weir as fn(&_, &_, &_) -> _, "transfers"), ("Envio", start_envio, "\"Transfer\"")].map(
            |(name, start, table)| {
                let [mining, delays] = delays(start, table, flags.seed)?;
                let [middle, high] = [50, 90].map(|percent| percentile(delays.clone(), percent));
                println!("| {name} | {middle:.1} | {high:.1} | {:.1} |", median(mining));
                anyhow::Ok(middle)
            },
        );
    goals.record("A new anvil block to its PostgreSQL row", "Envio", AtLeast(5.0, "× lower median"), other? / own?);
    Ok(())
}
