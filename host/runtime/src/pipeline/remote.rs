//! Final steps that run elsewhere: how a worker runs them, and how a pipeline joins what they gave.
//!
//! A worker has no state, so a step that passes there gives what it would give here. A worker stops at a step
//! that fails or needs state, and the pipeline runs that one itself. So no result depends on where it was made.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use prost::Message as _;
use tokio_util::sync::CancellationToken;
use weir_stream::{Archive, Chain, Mark, Schema, Stream};

use super::executor::Executor;
use super::{Pipeline, Turn};
use crate::{Call, Fault, Item, LogLine, Logs, Program, Step};

/// A worker stops early at this much output.
const MAX_RESULT_BYTES: usize = 256 << 20;
const KEPT_LOG_LINES: usize = 100;
/// How long a turn waits for workers, before it looks at commands again.
const WAIT: Duration = Duration::from_millis(100);

/// What consecutive messages of a plugin's one input gave.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RemoteSteps {
    /// Every message from the job's first to below this has been run, or did not match.
    #[prost(uint64, tag = "1")]
    pub end: u64,
    /// The mark of the last of them.
    #[prost(message, required, tag = "2")]
    through: Mark,
    #[prost(message, repeated, tag = "3")]
    steps: Vec<RemoteStep>,
    /// The step at `end` used state.
    #[prost(bool, tag = "4")]
    pub needs_state: bool,
    /// The last [`LogLine`]s, in JSON.
    #[prost(bytes = "vec", tag = "5")]
    logs: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct RemoteStep {
    #[prost(uint64, tag = "1")]
    sequence: u64,
    #[prost(message, required, tag = "2")]
    mark: Mark,
    #[prost(bytes = "bytes", tag = "3")]
    records: Bytes,
    #[prost(uint64, tag = "4")]
    count: u64,
}

impl RemoteSteps {
    /// Its protobuf encoding, in parts that share the records' memory.
    pub fn into_parts(mut self) -> Vec<Bytes> {
        use prost::encoding::{WireType::LengthDelimited, encode_key, encode_varint};
        let steps = std::mem::take(&mut self.steps);
        let mut parts = vec![self.encode_to_vec().into()];
        for mut step in steps {
            let (length, records, mut head) = (step.encoded_len(), std::mem::take(&mut step.records), Vec::new());
            encode_key(3, LengthDelimited, &mut head);
            encode_varint(length as u64, &mut head);
            head.append(&mut step.encode_to_vec());
            if !records.is_empty() {
                encode_key(3, LengthDelimited, &mut head);
                encode_varint(records.len() as u64, &mut head);
            }
            parts.extend([head.into(), records].into_iter().filter(|part| !part.is_empty()));
        }
        parts
    }
}

/// What a [`Crew`] has for a pipeline.
pub enum Offer {
    /// They start at or before the pipeline's position, and end after it.
    Steps(RemoteSteps),
    /// Workers are at it.
    NotYet,
    /// The pipeline must run the next step itself.
    Nothing,
}

/// The workers of one version in one pipeline.
pub trait Crew: Send {
    /// `position` is the next message of the input that is needed. It blocks for up to `wait`.
    fn offer(&mut self, position: u64, wait: Duration) -> Result<Offer>;
}

/// Who asks for a crew.
pub struct Assignment<'a> {
    /// The plugin's stream, or its shadow.
    pub output: &'a Stream,
    /// The output's schema, with the version's tables.
    pub schema: &'a Schema,
    pub input: &'a Stream,
    pub version: u32,
}

/// Gives a crew to a version that was loaded with a queue.
pub type Crews = dyn Fn(&Assignment<'_>) -> Result<Option<Box<dyn Crew>>> + Send + Sync;

/// A pipeline's crew, and what it was made for.
#[derive(Default)]
pub(super) struct Remote {
    version: u32,
    epoch: u64,
    crew: Option<Box<dyn Crew>>,
}

impl Pipeline {
    /// Takes a turn by joining the steps of workers, or by waiting for them. `None` leaves the turn to the pipeline.
    pub(super) fn turn_remotely(&mut self) -> Result<Option<Turn>> {
        let is_plain = self.halt.is_none() && self.candidate.is_none() && self.journal.entries().is_empty();
        let ([feed], Some(crews), true) = (&mut self.feeds[..], &self.environment.crews, is_plain) else {
            return Ok(None);
        };
        let (place, version) = (feed.place(), self.current.version);
        if (self.remote.version, self.remote.epoch) != (version, place.epoch) {
            let (output, schema) = (self.output.stream(), &self.current.output.schema);
            let crew = crews(&Assignment { output, schema, input: &feed.stream, version })?;
            self.remote = Remote { version, epoch: place.epoch, crew };
        }
        let Some(crew) = self.remote.crew.as_mut().filter(|_| self.unannounced.is_empty()) else { return Ok(None) };
        let (mut position, first_block) = (place.position, self.output.status().schema.first_block());
        // Jobs are named by where they start, so the first must not depend on how far a turn here happened to come.
        if position == 0 && first_block > feed.status.schema.first_block() {
            let found = feed.stream.seek_block(first_block).ok();
            let Some(found) = found.filter(|found| (1..feed.stream.status().first_stored).contains(found)) else {
                return Ok(None);
            };
            position = found;
            feed.restart_at(found);
        }
        let offer = crew.offer(position, WAIT)?;
        let (status, cut) = feed.stream.cut_since(place.epoch)?;
        match offer {
            Offer::Nothing => return Ok(None),
            Offer::NotYet => self.flush()?,
            Offer::Steps(_) if cut.is_some() => {}
            Offer::Steps(steps) => {
                feed.restart_at(steps.end);
                self.output.inherit(status.roots());
                feed.status = status;
                self.join(steps, position, first_block)?;
            }
        }
        Ok(cut.is_none().then_some(if self.environment.stop.is_cancelled() { Turn::Idle } else { Turn::Busy }))
    }

    fn join(&mut self, remote: RemoteSteps, position: u64, first_block: u64) -> Result<()> {
        let is_due = |step: &RemoteStep| step.sequence >= position && step.mark.number() >= Some(first_block);
        for RemoteStep { mark, records, count, .. } in remote.steps.into_iter().filter(is_due) {
            self.journal.push_final();
            if count > 0 {
                self.records += count;
                self.committer.output_bytes += records.len();
                self.output.append(mark, records, Bytes::new())?;
            }
        }
        self.output.advance(&remote.through);
        for line in serde_json::from_slice::<Vec<LogLine>>(&remote.logs).unwrap_or_default() {
            self.environment.logs.keep(line.block, [line]);
        }
        self.settle();
        self.commit_if_due()
    }
}

/// Runs a plugin with one input over archived messages, with no store.
pub struct StatelessRun<'a> {
    pub program: Arc<dyn Program>,
    pub chains: &'a [Arc<dyn Chain>],
    pub input: &'a Schema,
    pub output: &'a Schema,
    pub stop: CancellationToken,
}

impl StatelessRun<'_> {
    /// It blocks, and fails only in ways that may pass.
    pub fn over(self, archive: &dyn Archive, sequences: Range<u64>) -> Result<RemoteSteps> {
        let [input] = &self.program.manifest().inputs[..] else { bail!("the plugin has several inputs") };
        let filter = input.filter(self.input, self.chains)?;
        let mut executor = Executor::new(0, self.program.clone(), self.output.clone(), Schema::default());
        let (mut call, logs) = (Call { stop: Some(self.stop.clone().into()), ..Call::default() }, Logs::default());
        let (mut done, mut bytes) = (RemoteSteps { end: sequences.start, ..RemoteSteps::default() }, 0);
        'reading: while done.end < sequences.end {
            for mut message in archive.read(done.end, filter.parts(), Some(&*filter))? {
                if bytes >= MAX_RESULT_BYTES {
                    break 'reading;
                }
                let (sequence, mark) = (message.sequence, message.mark.clone());
                if filter.apply(&mut message)? {
                    let step =
                        Step { mark: mark.clone(), items: vec![Item { input: 0, sequence, data: message.view }] };
                    let outcome = executor.run(&step, &mut call);
                    let output = match outcome.result {
                        Ok(output) => output,
                        Err(fault @ (Fault::Passing(_) | Fault::Stopped)) => {
                            bail!("the plugin failed on {mark}: {fault}")
                        }
                        Err(fault @ (Fault::Failed(_) | Fault::NeedsState)) => {
                            done.needs_state = fault == Fault::NeedsState;
                            break 'reading;
                        }
                    };
                    logs.keep(mark.number(), outcome.logs);
                    bytes += output.records.len();
                    done.steps.push(RemoteStep {
                        sequence,
                        mark: step.mark,
                        records: output.records,
                        count: output.count,
                    });
                }
                (done.end, done.through) = (sequence + 1, mark);
            }
            anyhow::ensure!(!self.stop.is_cancelled(), Fault::Stopped);
        }
        let lines = logs.since(0);
        done.logs = serde_json::to_vec(&lines[lines.len().saturating_sub(KEPT_LOG_LINES)..])?;
        Ok(done)
    }
}
