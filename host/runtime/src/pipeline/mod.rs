//! One run of a plugin from the start of its inputs: its state, its journal and its output.
//!
//! - Output, state, undo data and input positions go to disk in one commit.
//! - A step that fails leaves nothing behind.
//! - A cut in an input undoes every step that rested on it, whether or not the plugin is halted.
//!
//! A plugin has one pipeline, and a second, in the shadow, while it replays.

mod commit;
mod executor;
mod feed;
mod journal;
mod lineup;
mod merge;
mod needs;
mod remote;
mod rollback;
mod schema;
mod stepping;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weir_stream::{Digest, Mark, Order, Stream, Writer};

use crate::{Build, Call, Environment, Invalidation, Manifest, Program, State, StatePage, StateQuery};
use commit::{Checkpoint, Committer};
use executor::Executor;
use feed::Feed;
use journal::{Entry, Journal};
use lineup::Lineup;
pub use lineup::Range;
use merge::{Guide, Merge, agreed_roots};
use remote::Remote;
pub use remote::{Assignment, Crew, Crews, Offer, RemoteSteps, StatelessRun};
pub(crate) use schema::{notices_schema, output_schema};

/// How much a pipeline does at a time. It changes speed and latency, and never a result.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// What it reads ahead of each input.
    pub read_bytes: usize,
    /// A turn ends after this many steps or this long, to look at inputs and commands again.
    pub turn_steps: usize,
    pub turn_time: Duration,
    /// While there is more to do, a commit waits for this long or this much.
    pub commit_time: Duration,
    pub commit_bytes: usize,
    /// How much state stays in memory.
    pub cache_bytes: usize,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            read_bytes: 2 << 20,
            turn_steps: 1024,
            turn_time: Duration::from_millis(20),
            commit_time: Duration::from_millis(250),
            commit_bytes: 8 << 20,
            cache_bytes: 128 << 20,
        }
    }
}

/// What a call of [`Pipeline::turn`] found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// There is more to do right now.
    Busy,
    /// All is committed, and nothing more can be done until an input changes.
    Idle,
    /// An input lost data that this pipeline took as final, so only a replay can go on.
    Stale,
}

/// Why a pipeline runs no steps.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Halt {
    pub reason: String,
    /// It may pass by itself, and is worth trying again later.
    pub is_passing: bool,
}

pub struct Pipeline {
    environment: Environment,
    build: Build,
    feeds: Vec<Feed>,
    merge: Merge,
    guide: Guide,
    journal: Journal,
    /// Holds the state between calls.
    call: Call,
    output: Writer,
    /// `None` in the shadow, and until a version declares notices.
    notices: Option<Writer>,
    /// Pages that the `invalidate` hook has yet to see.
    unannounced: VecDeque<Invalidation>,
    lineup: Lineup,
    current: Executor,
    candidate: Option<Executor>,
    /// A candidate that failed its first step, and why.
    rejection: Option<(u32, String)>,
    halt: Option<Halt>,
    records: u64,
    committer: Committer,
    remote: Remote,
}

impl Pipeline {
    /// Resumes `build`, or starts it with `version` if it has never committed.
    pub(crate) fn open(
        environment: &Environment,
        build: &Build,
        output: Writer,
        notices: Option<Writer>,
        program: impl Fn(u32) -> Result<Arc<dyn Program>>,
    ) -> Result<Self> {
        let store = &environment.store;
        let streams = build.inputs.iter().map(|name| store.stream(name)).collect::<Result<Vec<_>, _>>()?;
        let (committer, checkpoint, lineup, unannounced) = Committer::open(store, build, &streams)?;
        let Checkpoint { places, merge, journal, records } = checkpoint;
        let executor = |version| schema::executor(version, program(version)?, &output, notices.as_ref());
        let (current, candidate) = (executor(lineup.current())?, lineup.candidate.map(executor).transpose()?);
        let starts = schema::start_blocks(&streams, build.from_block);
        let inputs = current.manifest().inputs.iter().cloned();
        let feeds = streams.into_iter().zip(inputs).zip(starts).zip(places);
        Ok(Self {
            environment: environment.clone(),
            build: build.clone(),
            feeds: feeds.map(|(((stream, input), start), place)| Feed::new(stream, input, start, place)).collect(),
            merge,
            guide: Guide::default(),
            journal: Journal::open(store.clone(), build.space, journal)?,
            call: Call {
                state: Some(Box::new(State::open(store.clone(), build.space, environment.pace.cache_bytes)?)),
                stop: Some(environment.stop.clone().into()),
                ..Call::default()
            },
            output,
            notices,
            unannounced,
            lineup,
            current,
            candidate,
            rejection: None,
            halt: None,
            records,
            committer,
            remote: Remote::default(),
        })
    }

    /// Reads the inputs, applies their cuts, runs steps for a moment if `may_step`, and commits when due.
    pub fn turn(&mut self, may_step: bool) -> Result<Turn> {
        if may_step && let Some(turn) = self.turn_remotely()? {
            return Ok(turn);
        }
        let start = Instant::now();
        match self.read_inputs()? {
            Reading::Stale => return self.flush().map(|()| Turn::Stale),
            Reading::Failed(error) => {
                // Trying again is cheap, and the input may be mended.
                self.halt = Some(Halt { reason: format!("{error:#}"), is_passing: true });
                return self.flush().map(|()| Turn::Idle);
            }
            Reading::Done => {}
        }
        let mut is_busy = false;
        if may_step {
            self.announce_voided()?;
        }
        if let Some(roots) = agreed_roots(self.feeds.iter().map(|feed| feed.status.roots())) {
            self.output.inherit(roots);
            if may_step && self.halt.is_none() {
                is_busy = self.run_steps(start)?;
            }
            let fronts: Vec<_> = self.feeds.iter().map(Feed::front).collect();
            if let Some(progress) = self.merge.progress(&fronts).filter(|_| may_step) {
                self.output.advance(&progress);
            }
            is_busy |= may_step && self.halt.is_none() && self.feeds.iter().any(Feed::wants_reading);
        }
        self.settle();
        if is_busy && !self.environment.stop.is_cancelled() {
            self.commit_if_due()?;
            Ok(Turn::Busy)
        } else {
            self.flush()?;
            Ok(Turn::Idle)
        }
    }

    fn read_inputs(&mut self) -> Result<Reading> {
        let mut input = 0;
        while input < self.feeds.len() {
            match self.feeds[input].refresh(&self.environment) {
                Ok(None) => input += 1,
                Ok(Some(cut)) if self.is_past_undoing(&cut) => return Ok(Reading::Stale),
                Ok(Some(cut)) => {
                    self.roll_back(input, &cut)?;
                    // Other inputs may have been moved back too.
                    input = 0;
                }
                Err(error) => return Ok(Reading::Failed(error)),
            }
        }
        let schemas: Vec<_> = self.feeds.iter().map(|feed| &*feed.status.schema).collect();
        let own = &self.output.status().schema;
        let has_moved =
            Merge::new(&schemas) != self.merge || (own.order() == Order::Block && own.lane != schemas[0].lane);
        Ok(if has_moved { Reading::Stale } else { Reading::Done })
    }

    /// Whether its inputs were on different forks at the last turn, which then ran no step however many wait.
    pub(crate) fn is_between_forks(&self) -> bool {
        agreed_roots(self.feeds.iter().map(|feed| feed.status.roots())).is_none()
    }

    fn is_final(&self, entry: &Entry) -> bool {
        is_final(&self.merge, &self.feeds, entry)
    }

    /// Forgets how to undo the steps that have become final, and tells readers.
    fn settle(&mut self) {
        self.journal.settle(|entry| is_final(&self.merge, &self.feeds, entry));
        let marks = self.feeds.iter().map(|feed| &feed.status.finality.mark).enumerate();
        let mut mark = self.merge.least(marks).unwrap_or_default();
        let status = self.output.status();
        let (mut position, mut digest) = (status.length, status.digest);
        if let Some(first) = self.journal.entries().front() {
            (position, digest) = (first.output_length, Digest::from_slice(&first.output_digest).unwrap_or_default());
            if self.merge.order() == Order::Arrival {
                // Undoing this step would take progress back to there.
                mark.lower(&first.output_progress);
            }
        }
        self.output.finalize_with(position, digest, &mark);
    }

    pub fn build(&self) -> &Build {
        &self.build
    }

    pub fn output(&self) -> &Stream {
        self.output.stream()
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Stream> {
        self.feeds.iter().map(|feed| &feed.stream)
    }

    /// The next sequence that it needs of each input.
    pub fn positions(&self) -> Vec<u64> {
        self.feeds.iter().map(|feed| feed.place().position).collect()
    }

    /// The current version's.
    pub fn manifest(&self) -> &Manifest {
        self.current.manifest()
    }

    pub fn version(&self) -> u32 {
        self.current.version
    }

    /// The version that is on probation.
    pub fn candidate(&self) -> Option<u32> {
        self.lineup.candidate
    }

    pub fn ranges(&self) -> &[Range] {
        &self.lineup.ranges
    }

    pub fn steps(&self) -> u64 {
        self.journal.extent().steps
    }

    /// How many records it has written, undone ones included.
    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn progress(&self) -> &Mark {
        &self.output.status().progress
    }

    pub fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    /// Tries the step that it halted on again, at the next turn.
    pub fn retry(&mut self) {
        self.halt = None;
    }

    pub(crate) fn take_rejection(&mut self) -> Option<(u32, String)> {
        self.rejection.take()
    }

    pub(crate) fn set_caller(&mut self, caller: Option<Arc<dyn crate::Caller>>) {
        self.call.caller = caller;
    }

    /// Lets `version` try the next step. It fails if its tables differ by more than additions.
    pub(crate) fn propose(&mut self, version: u32, program: Arc<dyn Program>) -> Result<()> {
        self.candidate = Some(schema::executor(version, program, &self.output, self.notices.as_ref())?);
        self.lineup.candidate = Some(version);
        self.halt = None;
        Ok(())
    }

    pub(crate) fn notices(&self) -> Option<&Writer> {
        self.notices.as_ref()
    }

    /// Takes steps in the order that `earlier`, which must be flushed, took them. With `is_strict` it takes only
    /// those that are final, since a reorg may yet reorder the rest. Says whether there is such an order to keep.
    pub(crate) fn follow(&mut self, earlier: &Build, is_strict: bool) -> Result<bool> {
        let stored = Checkpoint::read(&self.environment.store, earlier.space)?;
        let is_alike = |stored: &Checkpoint| self.merge.is_by_arrival() && stored.merge == self.merge;
        let runs = |stored: Checkpoint| stored.journal.runs(&self.environment.store, earlier.space, is_strict);
        let guide = stored.filter(is_alike).map(runs).transpose()?.map(|runs| Guide { runs, is_strict });
        let is_guided = guide.is_some();
        self.guide = guide.unwrap_or_default();
        Ok(is_guided)
    }

    /// Reads state as it is on disk.
    pub fn read_state(&mut self, query: &StateQuery) -> Result<StatePage> {
        self.flush()?;
        let status = self.output.status();
        let length = query.sequence.map_or(status.length, |sequence| sequence.saturating_add(1));
        ensure!(length <= status.length, "the plugin has only written {} messages", status.length);
        ensure!(
            length >= status.finality.position,
            "state is only kept back to the last final message\nhelp: ask for sequence {} or later",
            status.finality.position.saturating_sub(1)
        );
        // The step that wrote the next message is the last one to start at this length.
        let entries = self.journal.entries();
        let first = match length == status.length {
            true => entries.len(),
            false => entries.partition_point(|entry| entry.output_length <= length).saturating_sub(1),
        };
        let mut undone = Vec::new();
        for index in first..entries.len() {
            undone.extend(self.journal.undo_of(index)?.into_iter().filter(|undo| undo.key.starts_with(&query.prefix)));
        }
        let epoch = status.epoch;
        Ok(StatePage { sequence: length.checked_sub(1), epoch, ..self.state().read_before(query, &undone)? })
    }

    fn state(&mut self) -> &mut State {
        self.call.state.as_mut().expect("guests hand the state back")
    }
}

enum Reading {
    Done,
    Stale,
    Failed(anyhow::Error),
}

fn is_final(merge: &Merge, feeds: &[Feed], entry: &Entry) -> bool {
    let finalities = feeds.iter().map(|feed| &feed.status.finality);
    !finalities.enumerate().any(|(input, finality)| entry.needs(merge, input, finality.position, &finality.mark))
}
