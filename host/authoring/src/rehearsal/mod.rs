//! `weir plugin test` and `weir plugin dev`: the real sandbox and runner, over fixtures in a temporary store.

mod calls;
mod stage;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use similar::{ChangeTag, TextDiff};
use weir_client::Client;
use weir_runtime::{Engine, Input, InputKind, Loaded, Settings};
use weir_sources::{SourceConfig, SourceOptions};
use weir_stream::TableKind;

use crate::embedded::write;
use crate::fixture::Fixture;
use crate::project::Project;
use crate::{blocking, record, toolchain};
use calls::RecordedCalls;
use stage::{Outcome, Stage, Trial};

const DEMO_LAST_BLOCK: u64 = 20;
const SHOWN_LINES: usize = 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// Prints a line. Unlike `println!`, it does not panic on a closed pipe.
pub fn say(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

#[derive(clap::Args)]
struct Subject {
    /// A project's folder, a script or a .wasm file
    #[arg(default_value = ".")]
    path: PathBuf,
    /// A parameter for the plugin
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_pair)]
    params: Vec<(String, String)>,
    /// The folder of fixtures and the snapshot [default: the project's `fixtures`, or NAME.fixtures beside a file]
    #[arg(long, value_name = "DIR")]
    fixtures: Option<PathBuf>,
    /// Ask this endpoint for the eth-calls that the fixtures lack, and add its answers to them
    #[arg(long, value_name = "URL")]
    rpc: Option<String>,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no `=`")
}

/// A plugin's sources and fixtures, and what runs them.
struct Workshop {
    subject: Subject,
    project: Project,
    folder: PathBuf,
    engine: Engine,
    /// Stored streams that stand in for fixtures: by input, or under "" for the first.
    streams: BTreeMap<String, Fixture>,
}

impl Workshop {
    fn open(subject: Subject) -> Result<Self> {
        let project = Project::find(&subject.path)?;
        let folder = subject.fixtures.clone().unwrap_or_else(|| project.fixtures());
        let engine = Engine::new(Some(&toolchain::cache()?.join("compiled")))?;
        Ok(Self { subject, project, folder, engine, streams: BTreeMap::new() })
    }

    fn build(&self) -> Result<Stage> {
        let path = self.project.build()?;
        let settings = Settings {
            params: self.subject.params.iter().cloned().collect(),
            allow_eth_call: true,
            ..Settings::default()
        };
        let loaded =
            fs::read(&path).map_err(Into::into).and_then(|module| Loaded::new(&self.engine, module.into(), settings));
        let loaded = loaded.with_context(|| format!("cannot load {}", self.subject.path.display()))?;
        let inputs = &loaded.program.manifest().inputs;
        if let Some(unknown) =
            self.streams.keys().find(|name| !name.is_empty() && inputs.iter().all(|input| input.name != **name))
        {
            bail!("the plugin has no input `{unknown}`");
        }
        // Objects that were written by hand take their times from the other inputs.
        let recorded = inputs
            .iter()
            .enumerate()
            .map(|(index, input)| self.recorded(input, index == 0))
            .collect::<Result<Vec<_>>>()?;
        let clock: Vec<i64> = recorded
            .iter()
            .flatten()
            .take(1)
            .flat_map(|first| &first.messages)
            .map(|message| message.mark.time)
            .collect();
        let is_synthetic = recorded.iter().flatten().all(|fixture| {
            fixture.schema.coverage.as_ref().is_some_and(|coverage| coverage.chain_id.starts_with("synthetic"))
        });
        let complete =
            |(input, found): (&Input, Option<Fixture>)| found.map_or_else(|| self.written(input, &clock), Ok);
        let fixtures = inputs.iter().zip(recorded).map(complete).collect::<Result<_>>()?;
        let calls = RecordedCalls::open(self.folder.join("eth-calls.json"), self.subject.rpc.as_deref(), is_synthetic)?;
        Ok(Stage::new(loaded, fixtures, Arc::new(calls)))
    }

    fn recorded(&self, input: &Input, is_first: bool) -> Result<Option<Fixture>> {
        let path = Fixture::path(&self.folder, &input.name);
        if let Some(stream) = self.streams.get(&input.name).or(self.streams.get("").filter(|_| is_first)) {
            Ok(Some(stream.clone()))
        } else if path.exists() {
            Fixture::load(&path).map(Some)
        } else if matches!(input.kind, InputKind::Chain { .. }) {
            eprintln!(
                "input `{}` has no fixture, so it reads blocks 0 to {DEMO_LAST_BLOCK} of the demo chain",
                input.name
            );
            let options = SourceOptions { to: Some(DEMO_LAST_BLOCK), ..SourceOptions::default() };
            let demo = SourceConfig { specs: vec!["demo:interval=0,reorgs=0".into()], options };
            tokio::runtime::Handle::current().block_on(record::of_source(demo)).map(Some)
        } else {
            Ok(None)
        }
    }

    fn written(&self, input: &Input, clock: &[i64]) -> Result<Fixture> {
        let (name, path) = (&input.name, Fixture::path(&self.folder, &input.name).with_extension("jsonl"));
        let missing = format!("input `{name}` has no fixture\nhelp: run `weir plugin record STREAM --input {name}`");
        match &input.kind {
            InputKind::Rows(tables)
                if let [table] = &tables[..]
                    && table.kind() == TableKind::Json =>
            {
                ensure!(path.exists(), "{missing}, or write its objects in {}", path.display());
                Fixture::of_json(&path, &table.name, clock)
            }
            _ => Err(anyhow!(missing)),
        }
    }
}

/// The lines that differ, or `None` if none do.
fn changes(old: &[String], new: &[String]) -> Option<String> {
    let [old, new] = [old, new].map(|lines| lines.iter().map(String::as_str).collect::<Vec<_>>());
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_slices(&old, &new);
    let of_kind = |tag: ChangeTag| diff.iter_all_changes().filter(move |change| change.tag() == tag);
    let (removed, added) = (of_kind(ChangeTag::Delete).count(), of_kind(ChangeTag::Insert).count());
    // Half of each, so that a change to every row shows both its sides.
    let shown = [ChangeTag::Delete, ChangeTag::Insert].into_iter().flat_map(|tag| of_kind(tag).take(SHOWN_LINES / 2));
    let lines: String = shown.map(|change| format!("\n{} {}", change.tag(), change.value())).collect();
    (removed + added > 0).then(|| format!("{removed} removed, {added} added{lines}"))
}

fn show_log(outcome: &Outcome) {
    if let Some(earlier) = outcome.log.len().checked_sub(SHOWN_LINES).filter(|earlier| *earlier > 0) {
        eprintln!("({earlier} earlier log lines are left out)");
    }
    outcome.log.iter().rev().take(SHOWN_LINES).rev().for_each(|line| eprintln!("{line}"));
}

#[derive(clap::Args)]
pub struct Test {
    #[command(flatten)]
    subject: Subject,
    /// Accept the output as the new snapshot
    #[arg(long)]
    update: bool,
}

impl Test {
    pub fn execute(self) -> Result<()> {
        let workshop = Workshop::open(self.subject)?;
        let stage = workshop.build()?;
        let plain = stage.run(Trial::Plain)?;
        show_log(&plain);
        plain.check()?;
        say(format_args!(
            "ok: {} records from {} messages, and {} state entries",
            plain.records.len(),
            stage.messages(),
            plain.state.len()
        ))?;
        if plain.records.is_empty() {
            eprintln!("warning: the plugin wrote nothing\nhelp: `weir plugin record` saves blocks that it matches");
        }
        let reuse = stage.claims_reuse().then_some((Trial::Reuse, "reusing an instance"));
        let mut snapshot = plain.records.clone();
        for (trial, what) in reuse.into_iter().chain([(Trial::Restarts, "restarting"), (Trial::Forks, "a fork")]) {
            let outcome = stage.run(trial)?;
            outcome.check().with_context(|| format!("{what} breaks the plugin"))?;
            if let Some(changes) =
                changes(&plain.records, &outcome.records).or_else(|| changes(&plain.state, &outcome.state))
            {
                let help = if stage.claims_reuse() {
                    "\nhelp: keep what lasts in state, or drop the claim of reuse"
                } else {
                    ""
                };
                bail!("{what} changes the rows or the state: {changes}{help}");
            }
            say(format_args!("ok: {what} changes nothing"))?;
            snapshot.extend(outcome.notices);
        }
        compare(&workshop.folder.join("snapshot.jsonl"), &snapshot, self.update)
    }
}

fn compare(path: &Path, lines: &[String], update: bool) -> Result<()> {
    if update || !path.exists() {
        write(path, lines.iter().flat_map(|line| [line, "\n"]).collect::<String>())?;
        return say(format_args!("ok: wrote the snapshot {}", path.display()));
    }
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    match changes(&text.lines().map(String::from).collect::<Vec<_>>(), lines) {
        Some(changes) => {
            bail!("the output differs from {}: {changes}\nhelp: pass --update to accept it", path.display())
        }
        None => say("ok: the output equals the snapshot"),
    }
}

#[derive(clap::Args)]
pub struct Dev {
    #[command(flatten)]
    subject: Subject,
    /// Replay a stream of the data folder instead of a fixture
    #[arg(long, value_name = "[INPUT=]STREAM")]
    input: Vec<String>,
    /// The first block of that stream
    #[arg(long, value_name = "BLOCK", requires = "input")]
    from: Option<u64>,
    /// The last block of that stream
    #[arg(long, value_name = "BLOCK", requires = "input")]
    to: Option<u64>,
}

impl Dev {
    pub async fn execute(self, node: impl Future<Output = Result<Client>>) -> Result<()> {
        let mut workshop = Workshop::open(self.subject)?;
        if !self.input.is_empty() {
            let node = node.await?;
            for text in &self.input {
                let (input, stream) = text.split_once('=').unwrap_or(("", text));
                let fixture = record::of_stream(&node, stream, self.from, self.to).await?;
                let earlier = workshop.streams.insert(input.into(), fixture);
                ensure!(
                    earlier.is_none(),
                    "two streams are given for one input\nhelp: write each as --input INPUT=STREAM"
                );
            }
        }
        blocking(move || watch(&workshop)).await
    }
}

fn watch(workshop: &Workshop) -> Result<()> {
    let mut last = Vec::new();
    loop {
        let seen = workshop.project.watched(&workshop.folder);
        let run = workshop.build().and_then(|stage| stage.run(Trial::Plain));
        match run.inspect(show_log).and_then(|outcome| outcome.check().map(|()| outcome.records)) {
            Ok(records) => {
                let changes = changes(&last, &records).unwrap_or_else(|| "no change".into());
                say(format_args!("{} records: {changes}", records.len()))?;
                last = records;
            }
            Err(error) => eprintln!("error: {error:#}"),
        }
        say("watching for changes")?;
        while workshop.project.watched(&workshop.folder) == seen {
            std::thread::sleep(WATCH_INTERVAL);
        }
    }
}
