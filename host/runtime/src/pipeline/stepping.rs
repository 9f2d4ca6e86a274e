//! Running steps, keeping what they did, and judging a version on probation.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use weir_stream::{Mark, Order};

use super::executor::{Executor, Outcome, Output};
use super::feed::Feed;
use super::journal::Entry;
use super::merge::Planned;
use super::{Halt, Pipeline, Range};
use crate::{Call, Fault, Level, LogLine};

impl Pipeline {
    /// Says whether any step ran, in which case more may be able to.
    pub(super) fn run_steps(&mut self, start: Instant) -> Result<bool> {
        let fronts: Vec<_> = self.feeds.iter().map(Feed::front).collect();
        let planned = self.merge.plan(&fronts, &self.guide, self.environment.pace.turn_steps);
        let (mut done, deadline) = (0, start + self.environment.pace.turn_time);
        while done < planned.len() && self.halt.is_none() && !self.environment.stop.is_cancelled() {
            let rest = &planned[done..];
            if self.candidate.is_none() && self.current.threads_for(rest.len()) > 1 {
                for (planned, outcome) in rest.iter().zip(self.current.run_side_by_side(rest, &self.call, deadline)) {
                    self.current.uses_state |= matches!(outcome.result, Err(Fault::NeedsState));
                    let Some(output) = self.judge(outcome, &planned.step.mark, "on") else { break };
                    self.keep(planned, output)?;
                    done += 1;
                }
            } else if let Some(output) =
                self.attempt(&rest[0].step.mark, "on", |executor, call| executor.run(&rest[0].step, call))?
            {
                self.keep(&rest[0], output)?;
                done += 1;
            }
            if done > 0 && (Instant::now() > deadline || self.is_commit_large()) {
                break;
            }
        }
        if let Some(last) = planned[..done].last() {
            self.guide.runs.drain(..last.runs_passed);
        }
        Ok(self.halt.is_none() && (done < planned.len() || done == self.environment.pace.turn_steps))
    }

    /// Shows the `invalidate` hook what rollbacks removed, and writes its notices.
    pub(super) fn announce_voided(&mut self) -> Result<()> {
        while let Some(page) = self.unannounced.front().filter(|_| self.halt.is_none()).cloned() {
            self.state().is_read_only = true;
            let output = self.attempt(&page.kept, "in its invalidate hook, going back to", |executor, call| {
                executor.invalidate(&page, call)
            });
            self.state().is_read_only = false;
            let Some(output) = output? else { break };
            if let Some(notices) = self.notices.as_mut().filter(|_| output.count > 0) {
                let sequence = notices.append(page.kept, output.records, Bytes::new())?;
                notices.finalize(sequence + 1, &Mark::default())?;
            }
            self.unannounced.pop_front();
        }
        Ok(())
    }

    /// Makes one call with the candidate if there is one, and with the current version if there is none or that fails.
    fn attempt(
        &mut self,
        mark: &Mark,
        place: &str,
        call: impl Fn(&mut Executor, &mut Call) -> Outcome,
    ) -> Result<Option<Output>> {
        if let Some(mut candidate) = self.candidate.take() {
            let outcome = call(&mut candidate, &mut self.call);
            self.environment.logs.keep(mark.number(), outcome.logs);
            match outcome.result {
                Ok(output) => {
                    self.promote(candidate)?;
                    return Ok(Some(output));
                }
                Err(Fault::Stopped) => {
                    self.candidate = Some(candidate);
                    self.state().abort_step()?;
                    return Ok(None);
                }
                Err(fault) => {
                    let reason = self.report(candidate.version, place, mark, &fault);
                    (self.lineup.candidate, self.rejection) = (None, Some((candidate.version, reason)));
                    self.state().abort_step()?;
                }
            }
        }
        let outcome = call(&mut self.current, &mut self.call);
        let output = self.judge(outcome, mark, place);
        if output.is_none() {
            self.state().abort_step()?;
        }
        Ok(output)
    }

    fn promote(&mut self, mut candidate: Executor) -> Result<()> {
        let status = self.output.status();
        let range = Range {
            version: candidate.version,
            first_step: self.steps(),
            first_sequence: status.length,
            after: status.progress.clone(),
        };
        self.lineup.ranges.push(range);
        self.lineup.candidate = None;
        candidate.uses_state = self.current.uses_state;
        self.current = candidate;
        self.publish_schemas()
    }

    /// The output of a call of the current version, or `None` after halting if it must.
    fn judge(&mut self, outcome: Outcome, mark: &Mark, place: &str) -> Option<Output> {
        match outcome.result {
            Ok(output) => {
                self.environment.logs.keep(mark.number(), outcome.logs);
                return Some(output);
            }
            Err(Fault::NeedsState | Fault::Stopped) => {}
            Err(fault) => {
                self.environment.logs.keep(mark.number(), outcome.logs);
                let reason = self.report(self.current.version, place, mark, &fault);
                self.halt = Some(Halt { reason, is_passing: matches!(fault, Fault::Passing(_)) });
            }
        }
        None
    }

    fn report(&self, version: u32, place: &str, mark: &Mark, fault: &Fault) -> String {
        let at = if mark.block.is_some() || mark.time == 0 { mark.to_string() } else { format!("the event of {mark}") };
        let reason = format!("version {version} failed {place} {at}: {fault}");
        self.environment.logs.keep(mark.number(), [LogLine::new(Level::Error, &reason)]);
        reason
    }

    /// By arrival, steps prove little progress, and the progress before the first open step bounds finality.
    /// Without this, a replay would end less final than the run that it replaces, which heard each heartbeat.
    fn pass_final_marks(&mut self) {
        let mut clocks = self.feeds.iter().enumerate().filter(|(input, _)| self.merge.is_clock(*input));
        if clocks.all(|(_, feed)| feed.place().position >= feed.status.finality.position) {
            let marks = self.feeds.iter().map(|feed| &feed.status.finality.mark).enumerate();
            self.output.advance(&self.merge.least(marks).unwrap_or_default());
        }
    }

    /// Makes a step that passed part of the pipeline.
    fn keep(&mut self, planned: &Planned, output: Output) -> Result<()> {
        let Planned { key, step, .. } = planned;
        if self.merge.order() == Order::Arrival {
            self.pass_final_marks();
        }
        let status = self.output.status();
        let entry = Entry {
            key: *key,
            inputs: step.items.iter().map(|item| item.input).collect(),
            sequences: step.items.iter().map(|item| item.sequence).collect(),
            output_length: status.length,
            output_digest: status.digest.0.into(),
            output_progress: status.progress.clone(),
            arrivals: self.journal.arrivals(),
        };
        if self.journal.entries().is_empty() && self.is_final(&entry) {
            drop(self.state().end_step());
            self.journal.push_final();
        } else {
            let undo = self.state().end_step().collect();
            self.journal.push(entry, undo);
        }
        if self.merge.is_by_arrival() {
            self.journal.note_arrival(*key);
        }
        for item in &step.items {
            self.feeds[item.input as usize].queue.pop_front();
        }
        if output.count > 0 {
            self.records += output.count;
            self.committer.output_bytes += output.records.len();
            self.output.append(step.mark.clone(), output.records, Bytes::new())?;
        }
        if self.merge.advances(*key) {
            self.output.advance(&self.merge.as_output(&step.mark));
        }
        Ok(())
    }
}
