//! Getting a pipeline's work to disk. In history, one commit is written while the next is computed.

use std::collections::VecDeque;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Result, anyhow};
use prost::Message;
use weir_stream::{Area, Cut, Space, Store, Stream, Txn};

use super::Pipeline;
use super::feed::{Feed, Place};
use super::journal::Extent;
use super::lineup::Lineup;
use super::merge::Merge;
use crate::{Build, Invalidation};

const CHECKPOINT: &[u8] = b"checkpoint";
const LINEUP: &[u8] = b"lineup";
const UNANNOUNCED: &[u8] = b"voided";

#[derive(Clone, PartialEq, Message)]
pub struct Checkpoint {
    #[prost(message, repeated, tag = "1")]
    pub places: Vec<Place>,
    #[prost(message, required, tag = "2")]
    pub merge: Merge,
    #[prost(message, required, tag = "3")]
    pub journal: Extent,
    #[prost(uint64, tag = "4")]
    pub records: u64,
}

impl Checkpoint {
    pub fn read(store: &Store, space: Space) -> Result<Option<Self>> {
        read(store, Area::Meta, space, CHECKPOINT)
    }
}

#[derive(Message)]
struct Pages {
    #[prost(message, repeated, tag = "1")]
    pages: Vec<Invalidation>,
}

fn read<T: Message + Default>(store: &Store, area: Area, space: Space, key: &[u8]) -> Result<Option<T>> {
    Ok(store.get(area, &space.key(key))?.map(T::decode).transpose().map_err(weir_stream::Error::from)?)
}

/// Knows what was last staged, so that only changes are written.
pub struct Committer {
    checkpoint: Option<Checkpoint>,
    lineup: Option<Lineup>,
    unannounced: VecDeque<Invalidation>,
    pub output_bytes: usize,
    last: Instant,
    under_way: Option<JoinHandle<weir_stream::Result<()>>>,
}

impl Committer {
    pub fn open(
        store: &Store,
        build: &Build,
        inputs: &[Stream],
    ) -> Result<(Self, Checkpoint, Lineup, VecDeque<Invalidation>)> {
        let pages: Option<Pages> = read(store, Area::Blob, build.space, UNANNOUNCED)?;
        let committer = Self {
            checkpoint: Checkpoint::read(store, build.space)?,
            lineup: read(store, Area::Meta, build.space, LINEUP)?,
            unannounced: pages.unwrap_or_default().pages.into(),
            output_bytes: 0,
            last: Instant::now(),
            under_way: None,
        };
        let checkpoint = committer.checkpoint.clone().unwrap_or_else(|| {
            let statuses: Vec<_> = inputs.iter().map(Stream::status).collect();
            Checkpoint {
                places: statuses.iter().map(|status| Place { epoch: status.epoch, position: 0 }).collect(),
                merge: Merge::new(&statuses.iter().map(|status| &*status.schema).collect::<Vec<_>>()),
                ..Checkpoint::default()
            }
        });
        let lineup = committer.lineup.clone().unwrap_or_else(|| Lineup::new(build.first_version));
        let unannounced = committer.unannounced.clone();
        Ok((committer, checkpoint, lineup, unannounced))
    }

    /// Returns once the commit under way, if any, is durable.
    pub fn wait(&mut self) -> Result<()> {
        let Some(commit) = self.under_way.take() else { return Ok(()) };
        Ok(commit.join().map_err(|_| anyhow!("a commit panicked"))??)
    }
}

/// Whoever opens the pipeline next must find the store at rest.
impl Drop for Committer {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

impl Pipeline {
    pub(super) fn is_commit_large(&mut self) -> bool {
        self.committer.output_bytes + self.journal.unstaged_bytes + self.state().dirty_bytes()
            >= self.environment.pace.commit_bytes
    }

    pub(super) fn commit_if_due(&mut self) -> Result<()> {
        if self.is_commit_large() || self.committer.last.elapsed() >= self.environment.pace.commit_time {
            let mut txn = self.environment.store.begin();
            self.stage(&mut txn)?;
            self.committer.under_way =
                Some(std::thread::Builder::new().name("weir-commit".into()).spawn(move || txn.commit())?);
        }
        Ok(())
    }

    /// Makes all work so far durable and visible.
    pub fn flush(&mut self) -> Result<()> {
        let mut txn = self.environment.store.begin();
        self.stage(&mut txn)?;
        Ok(txn.commit()?)
    }

    /// Moves all work so far into `txn`, which must then be committed.
    pub(crate) fn stage(&mut self, txn: &mut Txn) -> Result<()> {
        self.committer.wait()?;
        self.state().stage(txn)?;
        self.journal.stage(txn);
        for writer in self.notices.iter_mut().chain([&mut self.output]) {
            writer.stage(txn)?;
        }
        let (space, staged) = (self.build.space, &mut self.committer);
        let checkpoint = Checkpoint {
            places: self.feeds.iter().map(Feed::place).collect(),
            merge: self.merge.clone(),
            journal: self.journal.extent(),
            records: self.records,
        };
        if staged.checkpoint.as_ref() != Some(&checkpoint) {
            txn.put(Area::Meta, space.key(CHECKPOINT), staged.checkpoint.insert(checkpoint).encode_to_vec());
        }
        if staged.lineup.as_ref() != Some(&self.lineup) {
            txn.put(Area::Meta, space.key(LINEUP), staged.lineup.insert(self.lineup.clone()).encode_to_vec());
        }
        if staged.unannounced != self.unannounced {
            staged.unannounced.clone_from(&self.unannounced);
            txn.put(
                Area::Blob,
                space.key(UNANNOUNCED),
                Pages { pages: self.unannounced.clone().into() }.encode_to_vec(),
            );
        }
        (staged.output_bytes, staged.last) = (0, Instant::now());
        Ok(())
    }

    /// Becomes `shadow`, under its own stream's name. Both must have been flushed.
    /// Returns what the stream's readers lose.
    pub(crate) fn switch_to(&mut self, mut shadow: Pipeline, txn: &mut Txn) -> Result<Option<Cut>> {
        if shadow.output.status().schema.can_read(&self.output.status().schema) {
            shadow.unannounced = std::mem::take(&mut self.unannounced);
        }
        std::mem::swap(self, &mut shadow);
        let mut old = shadow;
        std::mem::swap(&mut self.output, &mut old.output);
        let cut = self.output.switch_to(old.output, txn)?;
        txn.discard(old.build.space);
        (self.notices, self.guide, self.remote) = (old.notices, Default::default(), Default::default());
        self.call.stop = old.call.stop;
        self.environment = old.environment;
        self.adopt_notices()?;
        // A rebuild with the same version leaves a swap waiting. A replay with another overtakes it.
        if let Some(candidate) = old.candidate.filter(|_| old.current.version == self.current.version) {
            self.propose(candidate.version, candidate.program)?;
            self.call.caller = old.call.caller;
        }
        self.stage(txn)?;
        Ok(cut)
    }
}
