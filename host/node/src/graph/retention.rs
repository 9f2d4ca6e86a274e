//! `--retain`: dropping old messages, and refusing the changes that would need them.
//!
//! Pruning never passes finality, nor any plugin or sink, running or not.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use weir_runtime::Record;
use weir_stream::{Error, Options, Order, Phase, Stream, StreamId};

use super::{Entry, Node, SinkRecord, SourceRecord, blocking, wiring};
use crate::command::{Command, Kind};

/// After a change, readers that are about to be added get this long to arrive.
const SETTLING: Duration = Duration::from_secs(60);
const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A stream's writer does the pruning, and should not be kept from its own work for long.
const STEP_MESSAGES: u64 = 10_000;

/// How much of each stream to keep, at least.
#[derive(Debug, Clone, Copy)]
pub enum Retain {
    Messages(u64),
    /// Back from the stream's newest time.
    Age(Duration),
}

pub fn parse_duration(text: &str) -> Result<Duration> {
    let seconds = || {
        let (number, unit) = text.split_at_checked(text.find(|letter: char| !letter.is_ascii_digit())?)?;
        let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];
        let (_, each) = units.into_iter().find(|(name, _)| *name == unit.trim())?;
        Some(u64::from(number.parse::<u32>().ok()?) * each)
    };
    seconds().map(Duration::from_secs).context("write a whole number and s, m, h, d or w, such as 30d")
}

impl FromStr for Retain {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let count = text.replace(['_', ','], "").parse().map(Self::Messages);
        let retain = count.or_else(|_| parse_duration(text).map(Self::Age));
        retain.ok().context("write a number of messages, or an age in s, m, h, d or w, such as 30d")
    }
}

/// Keeps pruning and changes of the graph apart.
#[derive(Default)]
pub struct Pruning(Mutex<Changes>);

#[derive(Default)]
struct Changes {
    under_way: usize,
    last: Option<Instant>,
    /// How many messages were gone at the last round.
    pruned: u64,
}

/// Nothing is pruned while this lives, nor for a while after a change that new readers may follow.
pub struct Hold<'a> {
    node: &'a Node,
    /// For a command that may add nothing: how many streams there were. Frequent swaps must not stop all pruning.
    streams: Option<usize>,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut changes = self.node.pruning.0.lock();
        changes.under_way -= 1;
        if self.streams != Some(self.node.store.streams().len()) {
            changes.last = Some(Instant::now());
        }
    }
}

/// Decides when the disk is worth compacting, so that the work stays in proportion to what was dropped.
#[derive(Default)]
struct Reclaimer {
    /// Each stream's first message at the last compaction.
    firsts: HashMap<StreamId, u64>,
    not_before: Option<Instant>,
}

impl Node {
    pub(super) fn hold_pruning(&self, command: &Command) -> Hold<'_> {
        self.pruning.0.lock().under_way += 1;
        // A new reader is checked against what is stored now, so no earlier request may still land.
        self.store.streams().iter().for_each(Stream::cancel_prune);
        let may_add_nothing =
            matches!(command, Command::PluginLoad { .. } | Command::PluginRollback { .. } | Command::Backup { .. });
        Hold { node: self, streams: may_add_nothing.then(|| self.store.streams().len()) }
    }

    /// Prunes until the node stops.
    pub fn start_retention(self: &Arc<Self>, retain: Retain) {
        let node = self.clone();
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            let mut reclaimer = Reclaimer::default();
            loop {
                let node = node.clone();
                let round = blocking(move || {
                    let has_more = node.prune(retain).and_then(|has_more| {
                        node.reclaim(&mut reclaimer)?;
                        Ok(has_more)
                    });
                    Ok((has_more, reclaimer))
                });
                let Ok((has_more, back)) = round.await else { return };
                reclaimer = back;
                // The usual cause is a stream or a plugin that changed during the round.
                let has_more = has_more.inspect_err(|error| tracing::debug!("cannot prune: {error:#}"));
                tokio::time::sleep(if has_more.unwrap_or(false) { BUSY_TICK } else { IDLE_TICK }).await;
            }
        }));
    }

    /// Takes one step on each stream. Says whether the next should follow soon.
    fn prune(&self, retain: Retain) -> Result<bool> {
        let mut changes = self.pruning.0.lock();
        let plugins = Record::all(&self.store)?;
        // What reads a replayed plugin may have to rebuild too, from all of its inputs.
        if plugins.iter().any(|plugin| plugin.shadow.is_some()) {
            changes.last = Some(Instant::now());
        }
        if changes.under_way > 0 || changes.last.is_some_and(|last| last.elapsed() < SETTLING) {
            return Ok(false);
        }
        let streams: Vec<_> = self.store.streams().into_iter().map(|stream| (stream.status(), stream)).collect();
        let needs = self.needs(&plugins)?;
        let (mut has_more, pruned) = (false, streams.iter().map(|(status, _)| status.first).sum());
        for (status, stream) in streams {
            let old = match retain {
                Retain::Messages(count) => status.length.saturating_sub(count),
                Retain::Age(age) => stream.seek_age(age)?,
            };
            let needed = needs.iter().filter(|(input, _)| input == stream.name()).map(|(_, position)| *position);
            // The last final message stays, as the parent of whatever comes next.
            let limit = needed.fold(old.min(status.finality.position.saturating_sub(1)), u64::min);
            let position = limit.min(status.first + STEP_MESSAGES);
            if position > status.first {
                stream.prune(status.epoch, position)?;
                has_more |= position < limit;
                // A plugin with no new input would not commit by itself.
                if let Ok(plugin) = self.plugin(wiring::owner(stream.name())) {
                    tokio::spawn(async move { plugin.with(|plugin| plugin.live().flush()).await });
                }
            }
        }
        // A writer that is idle takes no step, however often it is asked.
        Ok(std::mem::replace(&mut changes.pruned, pruned) != pruned && has_more)
    }

    /// For each input of each plugin and sink, the first sequence that it may still read.
    fn needs(&self, plugins: &[Record]) -> Result<Vec<(String, u64)>> {
        let mut needs = Vec::new();
        for plugin in plugins {
            needs.extend(plugin.live.inputs.iter().cloned().zip(plugin.live.needs(&self.store)?));
        }
        for sink in SinkRecord::all(&self.store)? {
            let report = self.sinks.lock().get(&sink.name).map(|task| task.activity.report());
            // Only its destination knows where a paused sink is, and a halted one may need a reset.
            let position = report.filter(|report| report.state != Phase::Halted).and_then(|report| report.position);
            needs.push((sink.input, position.unwrap_or(0)));
        }
        Ok(needs)
    }

    fn reclaim(&self, reclaimer: &mut Reclaimer) -> Result<()> {
        let statuses: Vec<_> = self.store.streams().iter().map(Stream::status).collect();
        let is_due = statuses.iter().any(|status| {
            let dropped = status.first.saturating_sub(reclaimer.firsts.get(&status.id).copied().unwrap_or(0));
            dropped > (status.length - status.first) / 4
        });
        if !is_due || reclaimer.not_before.is_some_and(|time| time > Instant::now()) {
            return Ok(());
        }
        let start = Instant::now();
        for source in SourceRecord::all(&self.store)?.into_iter().filter(|it| crate::push::is_push(&it.config)) {
            crate::push::forget_pruned_keys(&self.store.stream(&source.name)?, source.space)?;
        }
        self.store.reclaim().inspect_err(|error| tracing::warn!("cannot reclaim disk: {error}"))?;
        reclaimer.firsts = statuses.iter().map(|status| (status.id, status.first)).collect();
        reclaimer.not_before = Some(Instant::now() + (20 * start.elapsed()).max(Duration::from_secs(5)));
        Ok(())
    }

    /// Refuses a rewind that would cut into what was pruned, or make a reader start again from there.
    pub(super) fn check_rewindable(&self, name: &str, keep_block: u64) -> Result<()> {
        let mut cuts_final = false;
        for stream in self.streams_of(name) {
            let status = stream.status();
            ensure!(
                status.first == 0 || stream.seek_block(keep_block.saturating_add(1))? > status.first,
                "cannot rewind source `{name}`: block {keep_block} was pruned\nhelp: rewind to a later block"
            );
            cuts_final |= status.finality.mark.number() > Some(keep_block);
        }
        if cuts_final { self.check_rebuildable(name, false) } else { Ok(()) }
    }

    /// Refuses to cut final data from `name` if one of its readers would then need pruned messages.
    /// With `is_rebuilt`, its own stream starts afresh.
    pub(super) fn check_rebuildable(&self, name: &str, is_rebuilt: bool) -> Result<()> {
        let readers = wiring::readers(&self.store, name, false)?;
        let is_fresh = |input: &str| (is_rebuilt && input == name) || readers.contains(&(Kind::Plugin, input.into()));
        for (kind, reader) in &readers {
            let (inputs, from_block) = match Record::find(&self.store, reader)?.filter(|_| *kind == Kind::Plugin) {
                Some(plugin) => (plugin.live.inputs, plugin.live.from_block),
                None => (vec![SinkRecord::get(&self.store, reader)?.input], None),
            };
            for input in inputs.iter().filter(|input| !is_fresh(input)) {
                let stream = self.store.stream(input)?;
                let from_block = from_block.filter(|_| stream.status().schema.order() == Order::Block);
                if let Err(Error::Pruned { oldest, .. }) =
                    stream.subscribe(Options { from_block, ..Options::default() })
                {
                    bail!(
                        "{kind} `{reader}` would have to start again, but `{input}` was pruned below sequence {oldest}\n\
                         help: remove that {kind} first"
                    );
                }
            }
        }
        Ok(())
    }
}
