//! The record of steps: how to undo those that are not final, and the order in which lanes took turns.

use std::collections::VecDeque;

use prost::Message;
use weir_stream::{Area, Error, Mark, Result, Space, Store, Txn};

use super::merge::{Key, Merge, Run};
use crate::state::Undo;

const ENTRIES: u8 = b'j';
const UNDO: u8 = b'u';
const RUNS: u8 = b'a';

/// Where the order of arrival stands.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Arrivals {
    /// How many runs came before `open`.
    #[prost(uint64, tag = "1")]
    closed: u64,
    #[prost(message, optional, tag = "2")]
    open: Option<Run>,
}

/// One step that is not final, with all that stood before it.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(message, required, tag = "1")]
    pub key: Key,
    /// The messages that it used, as parallel lists.
    #[prost(uint32, repeated, tag = "2")]
    pub inputs: Vec<u32>,
    #[prost(uint64, repeated, tag = "3")]
    pub sequences: Vec<u64>,
    #[prost(uint64, tag = "4")]
    pub output_length: u64,
    #[prost(bytes = "vec", tag = "5")]
    pub output_digest: Vec<u8>,
    #[prost(message, required, tag = "6")]
    pub output_progress: Mark,
    #[prost(message, required, tag = "7")]
    pub arrivals: Arrivals,
}

impl Entry {
    pub fn used(&self) -> impl Iterator<Item = (usize, u64)> {
        self.inputs.iter().map(|input| *input as usize).zip(self.sequences.iter().copied())
    }

    /// Whether the step would fall if `input` lost its messages from `sequence` on, and progress past `mark`.
    pub fn needs(&self, merge: &Merge, input: usize, sequence: u64, mark: &Mark) -> bool {
        self.used().any(|used| used.0 == input && used.1 >= sequence) || merge.rests_on(self.key, input, mark)
    }
}

#[derive(Message)]
struct UndoList {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Undo>,
}

/// What a checkpoint keeps of the journal.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Extent {
    #[prost(uint64, tag = "1")]
    final_steps: u64,
    #[prost(uint64, tag = "2")]
    pub steps: u64,
    #[prost(message, required, tag = "3")]
    arrivals: Arrivals,
}

impl Extent {
    /// The stored steps that are not final, oldest first.
    pub fn entries(&self, store: &Store, space: Space) -> impl Iterator<Item = Result<Entry>> {
        (self.final_steps..self.steps).map(move |step| {
            let bytes = store.get(Area::Meta, &space.numbered(ENTRIES, step))?;
            Ok(Entry::decode(
                bytes.ok_or_else(|| Error::Damaged(format!("step {step} is missing from a plugin's journal")))?,
            )?)
        })
    }

    /// The runs of every step so far, or of the final ones, oldest first.
    pub fn runs(&self, store: &Store, space: Space, final_only: bool) -> Result<VecDeque<Run>> {
        let first_open = self.entries(store, space).take(final_only.into()).next().transpose()?;
        let arrivals = first_open.map_or(self.arrivals, |entry| entry.arrivals);
        let closed = store.scan(Area::Meta, &space.key(&[RUNS])).take(arrivals.closed as usize);
        closed.map(|entry| Ok(Run::decode(entry?.1)?)).chain(arrivals.open.map(Ok)).collect()
    }
}

pub struct Journal {
    store: Store,
    space: Space,
    extent: Extent,
    entries: VecDeque<Entry>,
    /// The undo data of the last entries, which are not staged yet.
    unstaged: VecDeque<Vec<Undo>>,
    pub unstaged_bytes: usize,
    /// The steps whose entries the store holds.
    stored: std::ops::Range<u64>,
    closed_runs: Vec<(u64, Run)>,
}

impl Journal {
    pub fn open(store: Store, space: Space, extent: Extent) -> Result<Self> {
        let stored = extent.final_steps..extent.steps;
        let entries = extent.entries(&store, space).collect::<Result<_>>()?;
        Ok(Self {
            store,
            space,
            extent,
            entries,
            unstaged: VecDeque::new(),
            unstaged_bytes: 0,
            stored,
            closed_runs: Vec::new(),
        })
    }

    pub fn extent(&self) -> Extent {
        self.extent
    }

    pub fn arrivals(&self) -> Arrivals {
        self.extent.arrivals
    }

    pub fn entries(&self) -> &VecDeque<Entry> {
        &self.entries
    }

    /// Counts a step that is already final, as are all before it.
    pub fn push_final(&mut self) {
        self.extent.steps += 1;
        self.extent.final_steps += 1;
    }

    pub fn push(&mut self, entry: Entry, undo: Vec<Undo>) {
        self.extent.steps += 1;
        self.unstaged_bytes += undo.iter().map(Message::encoded_len).sum::<usize>();
        self.entries.push_back(entry);
        self.unstaged.push_back(undo);
    }

    pub fn note_arrival(&mut self, key: Key) {
        let arrivals = &mut self.extent.arrivals;
        let previous = arrivals.open.replace(Run { lane: key.lane, last_ordinal: key.ordinal });
        if let Some(run) = previous.filter(|run| run.lane != key.lane) {
            self.closed_runs.push((arrivals.closed, run));
            arrivals.closed += 1;
        }
    }

    /// Forgets the oldest steps, for as long as they are final.
    pub fn settle(&mut self, is_final: impl Fn(&Entry) -> bool) {
        while self.entries.front().is_some_and(&is_final) {
            if self.unstaged.len() == self.entries.len() {
                self.unstaged.pop_front();
            }
            self.entries.pop_front();
            self.extent.final_steps += 1;
        }
    }

    /// What the step at `index` among the entries replaced. Staged commits must be complete.
    pub fn undo_of(&self, index: usize) -> Result<Vec<Undo>> {
        match index.checked_sub(self.entries.len() - self.unstaged.len()) {
            Some(unstaged) => Ok(self.unstaged[unstaged].clone()),
            None => {
                let stored =
                    self.store.get(Area::Blob, &self.space.numbered(UNDO, self.extent.final_steps + index as u64))?;
                Ok(UndoList::decode(stored.unwrap_or_default())?.items)
            }
        }
    }

    /// Removes the newest step. Staged commits must be complete.
    pub fn pop(&mut self) -> Result<Option<(Entry, Vec<Undo>)>> {
        let Some(last) = self.entries.len().checked_sub(1) else { return Ok(None) };
        let undo = self.unstaged.pop_back().map_or_else(|| self.undo_of(last), Ok)?;
        self.extent.steps -= 1;
        Ok(self.entries.pop_back().inspect(|entry| self.extent.arrivals = entry.arrivals).map(|entry| (entry, undo)))
    }

    pub fn stage(&mut self, txn: &mut Txn) {
        let Extent { final_steps, steps, .. } = self.extent;
        let first_unstaged = steps - self.unstaged.len() as u64;
        let stored = std::mem::replace(&mut self.stored, final_steps..steps);
        for step in (stored.start..final_steps.min(stored.end)).chain(first_unstaged.max(stored.start)..stored.end) {
            txn.delete(Area::Meta, self.space.numbered(ENTRIES, step));
            txn.delete(Area::Blob, self.space.numbered(UNDO, step));
        }
        for (step, items) in (first_unstaged..).zip(self.unstaged.drain(..)) {
            txn.put(
                Area::Meta,
                self.space.numbered(ENTRIES, step),
                self.entries[(step - final_steps) as usize].encode_to_vec(),
            );
            if !items.is_empty() {
                txn.put(Area::Blob, self.space.numbered(UNDO, step), UndoList { items }.encode_to_vec());
            }
        }
        self.unstaged_bytes = 0;
        for (index, run) in self.closed_runs.drain(..) {
            txn.put(Area::Meta, self.space.numbered(RUNS, index), run.encode_to_vec());
        }
    }
}
