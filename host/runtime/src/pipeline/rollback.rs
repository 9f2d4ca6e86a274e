//! Undoing the steps that an input's cut has voided.

use anyhow::Result;
use weir_stream::{Cut, Mark, Order, Parts};

use super::Pipeline;
use crate::{Invalidation, Voided};

const PAGE_MESSAGES: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;

impl Pipeline {
    /// Whether `cut` may reach steps whose undo data is gone.
    pub(super) fn is_past_undoing(&self, cut: &Cut) -> bool {
        let final_mark = &self.output.status().finality.mark;
        match self.merge.order() {
            Order::Block => final_mark.is_after(&cut.kept),
            Order::Time | Order::Arrival => cut.below_final && (self.steps() > 0 || *final_mark != Mark::default()),
        }
    }

    pub(super) fn roll_back(&mut self, input: usize, cut: &Cut) -> Result<()> {
        self.committer.wait()?;
        let entries = self.journal.entries();
        let first_undone = entries.iter().position(|entry| entry.needs(&self.merge, input, cut.sequence, &cut.kept));
        let status = self.output.status();
        let (mut length, mut kept) = (status.length, status.progress.clone());
        for _ in first_undone.map_or(0..0, |first| first..entries.len()) {
            let Some((entry, undo)) = self.journal.pop()? else { break };
            self.state().restore(undo)?;
            for (used, sequence) in entry.used() {
                self.feeds[used].restart_at(sequence);
            }
            length = entry.output_length;
            if self.merge.order() == Order::Arrival {
                kept.lower(&entry.output_progress);
            }
        }
        self.feeds[input].accept(cut);
        if self.merge.is_clock(input) {
            kept.lower(&self.merge.as_output(&cut.kept));
        }
        self.collect_voided(input, cut, length)?;
        self.output.cut(length, &kept)?;
        self.lineup.cut(self.steps(), length, &kept);
        // The step that failed may be gone.
        self.halt = None;
        Ok(())
    }

    /// Sets aside the output from `length` on, for the `invalidate` hook.
    fn collect_voided(&mut self, input: usize, cut: &Cut, length: u64) -> Result<()> {
        if crate::Record::is_shadow(self.output().name())
            || self.candidate.as_ref().unwrap_or(&self.current).manifest().notices.is_empty()
        {
            return Ok(());
        }
        let (mut voided, mut bytes) = (Vec::new(), 0);
        let end = self.output.status().length;
        for sequence in length..end {
            let message = self.output.message(sequence, Parts::All)?;
            bytes += message.payload.len();
            voided.push(Voided { sequence, mark: message.mark, records: message.payload });
            if sequence + 1 == end || voided.len() == PAGE_MESSAGES || bytes >= PAGE_BYTES {
                let voided = std::mem::take(&mut voided);
                self.unannounced.push_back(Invalidation {
                    input: input as u32,
                    sequence: cut.sequence,
                    kept: cut.kept.clone(),
                    voided,
                });
                bytes = 0;
            }
        }
        Ok(())
    }
}
