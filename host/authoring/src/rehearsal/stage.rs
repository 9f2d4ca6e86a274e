//! One run of a plugin over its fixtures.
//!
//! Inputs are always merged by time, so that the order of steps does not depend on how they are fed.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use prost::bytes::Bytes;
use serde_json::value::RawValue;
use weir_runtime::{
    Call, Caller, Environment, Fault, Guest, Invalidation, Level, Loaded, Loader, LogLine, Manifest, Plugin, Program,
    Record, Settings, StateQuery, Step, Turn, Wiring,
};
use weir_stream::{EventKind, Mark, Message, Options, Order, Store, Stream, Writer};

use crate::fixture::Fixture;

const NAME: &str = "plugin";
/// A trial interrupts the plugin once in each part of its fixtures.
const PARTS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Trial {
    /// Straight through, with a fresh instance for each step whatever the plugin claims.
    Plain,
    Reuse,
    Restarts,
    /// Each part is first given under other block hashes, and then undone.
    Forks,
}

/// What a run left, as lines of text.
pub struct Outcome {
    pub records: Vec<String>,
    pub notices: Vec<String>,
    pub state: Vec<String>,
    pub log: Vec<String>,
    halt: Option<String>,
}

impl Outcome {
    pub fn check(&self) -> Result<()> {
        self.halt.clone().map_or(Ok(()), |reason| Err(anyhow!(reason).context("the plugin halted")))
    }
}

pub struct Stage {
    loaded: Loaded,
    fixtures: Vec<Fixture>,
    caller: Arc<dyn Caller>,
}

impl Stage {
    pub fn new(loaded: Loaded, mut fixtures: Vec<Fixture>, caller: Arc<dyn Caller>) -> Self {
        for Fixture { schema, messages, .. } in &mut fixtures {
            if schema.order() == Order::Arrival {
                schema.set_order(Order::Time);
                let mut latest = 0;
                for message in messages {
                    latest = message.mark.time.max(latest);
                    message.mark = Mark::of_time(latest);
                }
            }
        }
        Self { loaded, fixtures, caller }
    }

    pub fn messages(&self) -> usize {
        self.fixtures.iter().map(|fixture| fixture.messages.len()).sum()
    }

    pub fn claims_reuse(&self) -> bool {
        self.loaded.program.manifest().reuse_instance
    }

    pub fn run(&self, trial: Trial) -> Result<Outcome> {
        let folder = tempfile::tempdir()?;
        let store = Store::open(folder.path())?;
        let mut loaded = self.loaded.clone();
        if trial == Trial::Plain && self.claims_reuse() {
            loaded.program = Arc::new(Fresh(loaded.program));
        }
        let mut environment =
            Environment::new(store.clone(), Arc::new(Compiled(loaded.program.clone())), weir_chain::chains());
        let caller = self.caller.clone();
        environment.callers = Some(Arc::new(move |_| Ok(caller.clone())));

        let inputs: Vec<String> =
            loaded.program.manifest().inputs.iter().zip(1..).map(|(_, number)| format!("fixture{number}")).collect();
        let create = |(name, fixture): (&String, &Fixture)| store.create(name, fixture.schema.clone());
        let mut writers = inputs.iter().zip(&self.fixtures).map(create).collect::<Result<Vec<_>, _>>()?;
        writers.iter_mut().try_for_each(Writer::commit)?;
        let mut plugin =
            Plugin::create(environment.clone(), NAME, loaded, &Wiring { inputs, from_block: None }, false)?;

        let parts = if matches!(trial, Trial::Restarts | Trial::Forks) { PARTS } else { 1 };
        for times in self.windows(parts) {
            let has_blocks = |writer: &Writer| writer.status().schema.order() == Order::Block;
            self.feed(&mut writers, &times, |writer| !has_blocks(writer), Mark::clone)?;
            if trial == Trial::Forks {
                let before: Vec<_> = writers.iter().map(|writer| writer.status().clone()).collect();
                self.feed(&mut writers, &times, has_blocks, forked)?;
                settle(&mut plugin)?;
                for (writer, before) in writers.iter_mut().zip(before).filter(|(writer, _)| has_blocks(writer)) {
                    writer.cut(before.length, &before.progress)?;
                }
            }
            self.feed(&mut writers, &times, has_blocks, Mark::clone)?;
            settle(&mut plugin)?;
            if trial == Trial::Restarts {
                drop(plugin);
                plugin = Plugin::open(
                    environment.clone(),
                    Record::find(&store, NAME)?.context("the plugin is not stored")?,
                )?;
            }
        }
        self.end(&mut writers)?;
        settle(&mut plugin)?;
        let notices = store.stream(&Record::notices_of(NAME)).ok().map(|stream| lines(&stream, "notice"));
        let halt = plugin.live().halt().map(|halt| halt.reason.clone());
        // The cause of a halt is in its reason.
        let log = environment.logs.since(0).into_iter().filter(|line| halt.is_none() || line.level != Level::Error);
        Ok(Outcome {
            records: lines(plugin.live().output(), "record")?,
            notices: notices.transpose()?.unwrap_or_default(),
            state: state(&mut plugin)?,
            log: log.map(log_line).collect(),
            halt,
        })
    }

    /// Splits the messages' times into at most `parts` ranges.
    fn windows(&self, parts: usize) -> Vec<RangeInclusive<i64>> {
        let messages = self.fixtures.iter().flat_map(|fixture| &fixture.messages);
        let times = Vec::from_iter(messages.map(|message| message.mark.time).collect::<BTreeSet<_>>());
        times.chunks(times.len().div_ceil(parts).max(1)).map(|chunk| chunk[0]..=chunk[chunk.len() - 1]).collect()
    }

    /// Gives the chosen inputs their messages within `times`, and the progress that lets a merge run them.
    fn feed(
        &self,
        writers: &mut [Writer],
        times: &RangeInclusive<i64>,
        is_chosen: impl Fn(&Writer) -> bool,
        branch: fn(&Mark) -> Mark,
    ) -> Result<()> {
        let is_due = |message: &&Message| times.contains(&message.mark.time);
        for (writer, fixture) in writers.iter_mut().zip(&self.fixtures).filter(|(writer, _)| is_chosen(writer)) {
            for message in fixture.messages.iter().filter(is_due) {
                writer.append(branch(&message.mark), message.payload.clone(), message.view.clone())?;
            }
            if fixture.schema.order() == Order::Block {
                let chains = self.fixtures.iter().filter(|other| other.schema.order() == Order::Block);
                let same_chain = chains.filter(|other| other.schema.lane == fixture.schema.lane);
                let latest = same_chain.filter_map(|other| other.messages.iter().rfind(is_due));
                latest.for_each(|message| writer.advance(&branch(&message.mark)));
            } else {
                writer.advance(&Mark::of_time(*times.end()));
            }
            writer.commit()?;
        }
        Ok(())
    }

    /// Says that every input is complete past all the messages, which a merge waits for.
    fn end(&self, writers: &mut [Writer]) -> Result<()> {
        let marks = || self.fixtures.iter().filter_map(|fixture| Some(&fixture.messages.last()?.mark));
        let time = marks().map(|mark| mark.time).max().unwrap_or(0).saturating_add(1);
        let number = marks().filter_map(Mark::number).max().unwrap_or(0).saturating_add(1);
        for writer in writers {
            let has_blocks = writer.status().schema.order() == Order::Block;
            writer.advance(&if has_blocks { Mark::of_block(number, Bytes::new(), time) } else { Mark::of_time(time) });
            writer.commit()?;
        }
        Ok(())
    }
}

fn forked(mark: &Mark) -> Mark {
    let mut mark = mark.clone();
    if let Some(block) = &mut mark.block {
        block.hash = block.hash.iter().map(|byte| !byte).collect();
    }
    mark
}

fn settle(plugin: &mut Plugin) -> Result<()> {
    while plugin.turn(true)? == Turn::Busy {}
    Ok(())
}

fn log_line(line: LogLine) -> String {
    let block = line.block.map(|number| format!("block {number}: ")).unwrap_or_default();
    format!("{block}{}", line.message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
}

/// One line for each record, under the key `label`.
fn lines(stream: &Stream, label: &str) -> Result<Vec<String>> {
    let mut reader = stream.subscribe(Options { follow: false, ..Options::default() })?;
    let (schema, mut lines) = (stream.status().schema.clone(), Vec::new());
    while !reader.is_done() {
        for event in reader.poll()?.events {
            let EventKind::Data { message, .. } = event.kind else { continue };
            let mut json = Vec::new();
            weir_stream::json::put_records(&mut json, &schema, &message.payload)?;
            let block = message.mark.number().map(|number| format!("\"block\":{number},")).unwrap_or_default();
            let records: Vec<&RawValue> = serde_json::from_slice(&json)?;
            lines.extend(records.iter().map(|record| format!("{{{block}\"{label}\":{record}}}")));
        }
    }
    Ok(lines)
}

fn state(plugin: &mut Plugin) -> Result<Vec<String>> {
    let (mut query, mut lines) = (StateQuery { limit: 10_000, ..StateQuery::default() }, Vec::new());
    loop {
        let page = plugin.live().read_state(&query)?;
        let hex = const_hex::encode_prefixed;
        lines.extend(page.entries.iter().map(|(key, value)| format!("state {} = {}", hex(key), hex(value))));
        match page.entries.into_iter().next_back() {
            Some((key, _)) if page.more => query.after = Some(key),
            _ => return Ok(lines),
        }
    }
}

/// Spares a restart from compiling again.
struct Compiled(Arc<dyn Program>);

impl Loader for Compiled {
    fn load(&self, _: &[u8], _: &Settings) -> Result<Arc<dyn Program>> {
        Ok(self.0.clone())
    }
}

/// Gives each call a guest of its own, and so an instance of its own.
struct Fresh(Arc<dyn Program>);

impl Program for Fresh {
    fn manifest(&self) -> &Manifest {
        self.0.manifest()
    }

    fn guest(self: Arc<Self>) -> Box<dyn Guest> {
        Box::new(Self(self.0.clone()))
    }
}

impl Guest for Fresh {
    fn process(&mut self, step: &Step, call: &mut Call) -> Result<Bytes, Fault> {
        self.0.clone().guest().process(step, call)
    }

    fn invalidate(&mut self, invalidation: &Invalidation, call: &mut Call) -> Result<Bytes, Fault> {
        self.0.clone().guest().invalidate(invalidation, call)
    }
}
