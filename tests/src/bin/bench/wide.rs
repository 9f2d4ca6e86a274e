//! Every source, sink and command, on a small input and on one ten times the size.
//!
//! The chain is made up, with 150 ERC-20 transfers a block among new holders. Each size has a node of its own.
//! A figure is the wall time of the real command, until its effect is durable or delivered, in one pass.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weir_tests::firehose::{Branch, INIT, MAIN, Pipe, files_ending};
use weir_tests::sinks::{Mongo, Postgres, Receiver};
use weir_tests::{Node, PATIENCE, plugin, succeed, weir};

use crate::Flags;
use crate::measure::{memory_kb, reach, rest, seconds};

const SMALL_BLOCKS: u64 = 300;
const REORG_BLOCKS: u64 = 64;
const CHAIN: Branch = Branch { transactions: 150, depth: 2 * REORG_BLOCKS, ..MAIN };

struct Run {
    node: Node,
    blocks: u64,
    /// Each job, with its seconds or megabytes.
    figures: Vec<(String, f64)>,
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !holds() {
        ensure!(started.elapsed() < 5 * PATIENCE, "timed out waiting for {what}");
        std::thread::sleep((started.elapsed() / 30).min(Duration::from_millis(100)));
    }
    Ok(())
}

impl Run {
    fn time<T>(&mut self, job: &str, work: impl FnOnce(&mut Node) -> Result<T>) -> Result<()> {
        rest(&self.node);
        let seconds = seconds(|| work(&mut self.node).map(drop)).with_context(|| job.to_owned())?;
        eprintln!("{} blocks: {job}: {seconds:.3} s", self.blocks);
        self.figures.push((format!("{job}, ms"), seconds * 1e3));
        Ok(())
    }

    fn note_memory(&mut self, when: &str) {
        self.figures.push((format!("Peak memory {when}, MB"), memory_kb(self.node.pid(), "VmHWM") / 1024.0));
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.node.data_dir().with_file_name(name)
    }

    /// Leaves stream `chain`, which reads the pipe that it returns.
    fn sources(&mut self) -> Result<Pipe> {
        let (pipe, log, last) = (Pipe::new(""), self.path("fire.log"), self.blocks - 1);
        let lines = INIT.to_owned() + &CHAIN.lines(0..self.blocks);
        fs::write(&log, &lines)?;
        fs::File::open(&log)?.sync_all()?;

        self.time("Source `fire-log:`", |node| {
            // Adding the source waits for its first block.
            std::thread::scope(|scope| {
                scope.spawn(|| node.ok(&["source", "add", "chain", &pipe.spec]));
                pipe.write(&lines);
            });
            reach(node, "chain", last)
        })?;
        rest(&self.node);
        let bundles = files_ending(&self.node.data_dir(), ".dbin.zst");
        let folder = bundles.first().and_then(|file| file.parent()).context("no bundle")?;
        let merged = 100 * bundles.len() as u64 - 1;
        for (kind, address, last) in [
            ("fire-exec", format!("tail -c +1 -f {}", text(&log)), last),
            ("bundles", text(folder), merged),
            ("firehose", format!("http://{}", self.node.grpc), last),
            ("node", format!("http://{}/chain", self.node.grpc), last),
        ] {
            let reader = Node::start();
            self.time(&format!("Source `{kind}:`"), |node| {
                reader.ok(&["source", "add", "copy", &format!("{kind}:{address}"), "--from", "0"]);
                let hash = reach(&reader, "copy", last)?.progress.and_then(|mark| mark.block).map(|block| block.hash);
                ensure!(hash.is_some_and(|hash| hash[..] == CHAIN.hash(last)), "{}", node.log());
                Ok(())
            })?;
        }
        Ok(pipe)
    }

    fn plugins(&mut self) -> Result<()> {
        let last = self.blocks - 1;
        for name in ["erc20_transfers", "erc20_balances"] {
            self.node.ok(&["plugin", "inspect", &plugin(name)]);
            self.time(&format!("`plugin load` of {name}"), |node| {
                node.ok(&["plugin", "load", &plugin(name), "--input", "chain"]);
                reach(node, name, last).map(drop)
            })?;
        }
        self.time("`plugin load --replay` of erc20_balances", |node| {
            node.ok(&["plugin", "load", &plugin("erc20_balances"), "--replay"]);
            until("the replay", || node.part("plugins", "erc20_balances")["version"] == 2)
        })
    }

    fn sinks(&mut self) -> Result<()> {
        let (postgres, mongo) =
            (Postgres::start().context("no PostgreSQL")?, Mongo::start(true).context("no MongoDB")?);
        let (receiver, last) = (Receiver::start(), self.blocks - 1);
        let last_final = last - CHAIN.depth;
        for (spec, input, last) in [
            ("null".into(), "erc20_transfers", last),
            (postgres.url("postgres"), "erc20_transfers", last),
            (postgres.url("postgres"), "erc20_balances", last),
            (mongo.url("weir"), "erc20_transfers", last),
            (mongo.url("weir"), "erc20_balances", last),
            (format!("webhook:{}", receiver.url()), "erc20_transfers", last_final),
            (format!("function:{}", receiver.url()), "erc20_transfers", last),
        ] {
            self.time(&format!("Sink `{}` of {input}", spec.split(':').next().unwrap_or_default()), |node| {
                node.ok(&["sink", "add", "timed", &spec, "--input", input]);
                until("the sink", || node.part("sinks", "timed")["block"] == last)
            })?;
            self.node.ok(&["sink", "remove", "timed"]);
        }
        let rows = postgres.sql("postgres", "SELECT count(*) FROM transfers");
        ensure!(rows == (150 * self.blocks).to_string(), "PostgreSQL has {rows} transfers");
        Ok(())
    }

    fn commands(&mut self, pipe: Pipe) -> Result<()> {
        let blocks = self.blocks;
        let fork = CHAIN.fork('b', blocks - REORG_BLOCKS).lines(blocks - REORG_BLOCKS..=blocks);
        self.time("A 64-block reorg, through both plugins", |node| {
            pipe.write(fork);
            reach(node, "erc20_transfers", blocks).and(reach(node, "erc20_balances", blocks))
        })?;
        self.time("`status`", |node| Ok(node.ok(&["status"])))?;
        self.time("`stream tail --json` of the transfers", |node| {
            let mut tail = node.command(&["stream", "tail", "erc20_transfers", "--no-follow", "--json"]);
            ensure!(tail.stdout(Stdio::null()).status()?.success());
            Ok(())
        })?;
        let (backup, restored) = (text(&self.path("backup")), self.path("restored"));
        self.time("`verify`", |node| Ok(node.ok(&["verify"])))?;
        self.time("`backup`", |node| Ok(node.ok(&["backup", &backup])))?;
        self.time("`restore`", |_| Ok(succeed(weir(&restored).args(["restore", &backup]))))?;
        self.note_memory("so far");
        self.node.ok(&["source", "pause", "chain"]);
        self.time("Restart after `kill -9`", |node| {
            node.restart();
            reach(node, "erc20_balances", blocks)
        })
    }

    /// The same blocks at both sizes, and ten times the plugins and streams.
    fn crowd(&mut self) -> Result<()> {
        let (count, last) = (self.blocks / 30, self.blocks);
        let from = (last - 200).to_string();
        self.time("10 or 100 more plugins over 200 blocks", |node| {
            let (names, module) = ((0..count).map(|index| format!("more{index}")), plugin("erc20_transfers"));
            names.clone().for_each(|name| _ = node.ok(&["plugin", "load", &module, "--name", &name, "--from", &from]));
            names.into_iter().try_for_each(|name| reach(node, &name, last).map(drop))
        })?;
        self.time("10 or 100 more push streams", |node| {
            (0..count).for_each(|index| _ = node.ok(&["source", "add", &format!("push{index}"), "push"]));
            Ok(())
        })?;
        self.time("`status` with those", |node| Ok(node.ok(&["status"])))?;
        self.note_memory("with those");
        self.time("Restart with those", |node| {
            node.restart();
            until("the plugins", || !node.ok(&["plugin", "list"]).contains("starting"))
        })
    }
}

fn figures(blocks: u64) -> Result<Vec<(String, f64)>> {
    let started = Instant::now();
    let node = Node::start();
    let figures = vec![("Start-up on an empty folder, ms".into(), started.elapsed().as_secs_f64() * 1e3)];
    let mut run = Run { node, blocks, figures };
    let pipe = run.sources()?;
    run.plugins()?;
    run.sinks()?;
    run.commands(pipe)?;
    run.crowd()?;
    Ok(run.figures)
}

pub fn run(flags: &Flags) -> Result<()> {
    // Fewer would leave no final bundle.
    let blocks = flags.blocks.unwrap_or(SMALL_BLOCKS).max(SMALL_BLOCKS);
    let (small, large) = (figures(blocks)?, figures(10 * blocks)?);
    println!("| | {blocks} blocks | {} blocks | Growth |\n|---|--:|--:|--:|", 10 * blocks);
    for ((job, small), (_, large)) in small.iter().zip(large) {
        println!("| {job} | {small:.0} | {large:.0} | {:.1} |", large / small);
    }
    Ok(())
}
