//! One client's `Blocks` call.
//!
//! All that it knows of the client is its tip. At the start and after each reorg it undoes blocks until that
//! tip is canonical, and then subscribes from there, so a resume and a live fork are the same path.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tonic::Status;
use weir_stream::{EventKind, Message, Options, Parts, Start, Stream, Subscription};

use super::blocks::{Blocks, has_id};
use super::invalid;
use super::transform::Transform;
use crate::block::hash_of;
use crate::cursor::{BlockId, Cursor, Step};
use crate::pb::firehose::{ForkStep, Request, Response};
use crate::{Block, forked};

/// While blocks are being skipped, one is sent this often, so that the client's cursor moves.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);

pub enum Progress {
    More,
    /// Nothing will come until the stream changes.
    Waiting,
    Done,
}

/// The next message to read.
#[derive(Clone, Copy)]
struct Place {
    epoch: u64,
    position: u64,
}

pub struct Session {
    blocks: Blocks,
    transform: Transform,
    /// Counts back from the head while it is negative.
    start: i64,
    /// The client named a block, and did not just ask for the oldest or for some recent ones.
    is_start_exact: bool,
    stop: u64,
    final_only: bool,
    /// The block of the last step. The client no longer has it if `is_undone`.
    tip: Option<BlockId>,
    is_undone: bool,
    /// `None` while the tip has yet to be found in the stream.
    place: Option<Place>,
    /// With whether it skips blocks that do not match.
    subscription: Option<(Subscription, bool)>,
    /// The last final block, and the final position that it was read at.
    lib: Option<(u64, BlockId)>,
    last_sent: Option<Instant>,
    out: Vec<Response>,
}

impl Session {
    pub fn new(stream: Stream, request: Request) -> Result<Self> {
        let Request { mut start_block_num, cursor, stop_block_num, final_blocks_only, transforms } = request;
        let stop = if stop_block_num == 0 { u64::MAX } else { stop_block_num };
        if u64::try_from(start_block_num).is_ok_and(|start| start > stop) {
            bail!(invalid(format!("the start block {start_block_num} is after the stop block {stop}")));
        }
        let cursor = (!cursor.is_empty()).then(|| cursor.parse::<Cursor>()).transpose().map_err(invalid)?;
        if let Some(cursor) = &cursor {
            let is_final = matches!(cursor.step, Step::Final | Step::NewFinal) && cursor.block == cursor.lib;
            let refusal = "final_blocks_only cannot resume from a block that was not final";
            ensure!(is_final || !final_blocks_only, invalid(refusal));
            start_block_num = 0;
        }
        Ok(Self {
            transform: Transform::new(&transforms, &stream.status().schema)?,
            blocks: Blocks::new(stream),
            start: start_block_num,
            is_start_exact: start_block_num > 0,
            stop,
            final_only: final_blocks_only,
            is_undone: cursor.as_ref().is_some_and(|cursor| cursor.step == Step::Undo),
            tip: cursor.map(|cursor| cursor.block),
            place: None,
            subscription: None,
            lib: None,
            last_sent: None,
            out: Vec::new(),
        })
    }

    /// Reads a batch. It blocks on the disk only.
    pub fn poll(&mut self) -> (Vec<Response>, Result<Progress, Status>) {
        let progress = match self.place {
            Some(place) => self.read(place),
            None => self.find_place(),
        };
        (std::mem::take(&mut self.out), progress.map_err(super::status))
    }

    /// Finds where to go on from, or undoes one block on the way there.
    fn find_place(&mut self) -> Result<Progress> {
        let stream = self.blocks.stream.clone();
        let status = stream.status();
        let reached = if self.final_only { &status.finality.mark } else { &status.progress }.number();
        let position = match self.tip.clone() {
            None => {
                let Some(head) = status.progress.number() else { return Ok(Progress::Waiting) };
                if self.start < 0 {
                    self.start = head.saturating_add_signed(self.start) as i64;
                }
                let below = (self.start as u64).checked_sub(1).map(|below| self.blocks.at_or_below(below));
                let (below, start) = (below.transpose()?.flatten(), self.start as u64);
                if self.is_start_exact && below.is_none() {
                    let oldest = self.blocks.id_at(status.first)?.filter(|_| status.first > 0).map(|id| id.number);
                    let oldest = oldest.unwrap_or(status.schema.first_block());
                    let refusal =
                        format!("this node has no blocks before {oldest}\nhelp: start there, or at 0 for the oldest");
                    ensure!(start >= oldest, Status::out_of_range(refusal));
                }
                below.map_or(status.first, |below| below.sequence + 1)
            }
            Some(tip) if self.final_only && Some(tip.number) > reached => return Ok(Progress::Waiting),
            Some(tip) => match self.blocks.at_or_below(tip.number)? {
                Some(found) if has_id(&found, &tip.id) && !self.is_undone && tip.number >= self.stop => {
                    return Ok(Progress::Done);
                }
                Some(found) if has_id(&found, &tip.id) => found.sequence + u64::from(!self.is_undone),
                below => match forked::find(&stream, &hash_of(&tip.id))?.filter(|_| !self.final_only) {
                    Some(orphan) => return self.undo(orphan),
                    // The cursor is from a node that is ahead of this one.
                    None if Some(tip.number) > reached => return Ok(Progress::Waiting),
                    None if below.is_some() => bail!(invalid(format!(
                        "the cursor's block {tip} is not on this chain, and its fork is not known here\n\
                         help: start again from a final block, without a cursor"
                    ))),
                    None => match stream.message(status.first, Parts::All)? {
                        Some(first) => self.follows(&tip, first).map(|()| status.first)?,
                        None => return Ok(Progress::Waiting),
                    },
                },
            },
        };
        self.place = Some(Place { epoch: status.epoch, position });
        Ok(Progress::More)
    }

    /// A cursor from before the stream's first block is good only if nothing lies between them.
    fn follows(&self, tip: &BlockId, first: Message) -> Result<()> {
        let first = self.blocks.open(first)?.place;
        let gap = format!("the cursor is at block {}, and the oldest block here is {}", tip.number, first.num);
        ensure!(!self.is_undone && hash_of(&first.parent_id) == hash_of(&tip.id), Status::out_of_range(gap));
        Ok(())
    }

    fn undo(&mut self, orphan: Message) -> Result<Progress> {
        let block = self.blocks.open(self.transform.apply(orphan)?)?;
        let parent = BlockId { number: block.place.parent_num, id: block.place.parent_id.clone() };
        let had_parent = block.place.num > self.blocks.stream.status().schema.first_block().max(self.start as u64)
            && parent.number >= self.start as u64;
        if !std::mem::take(&mut self.is_undone) {
            self.send(block, Step::Undo)?;
        }
        self.tip = had_parent.then_some(parent);
        Ok(Progress::More)
    }

    fn read(&mut self, place: Place) -> Result<Progress> {
        let stream = self.blocks.stream.clone();
        let status = stream.status();
        let before_stop = self.tip.as_ref().is_none_or(|tip| tip.number.saturating_add(1) < self.stop);
        let skipping =
            self.transform.skipping().filter(|_| place.position < status.first_stored && before_stop).cloned();
        // The first block is always sent, and after it one now and then.
        let is_due = skipping.is_some() && self.last_sent.is_none_or(|sent| sent.elapsed() > PROGRESS_INTERVAL);
        let skips = skipping.is_some() && !is_due;
        let mut subscription = match self.subscription.take() {
            Some((subscription, skipped)) if skipped == skips => subscription,
            _ => stream.subscribe(Options {
                start: Start::Position { epoch: place.epoch, position: place.position },
                final_only: self.final_only,
                stop_block: (skips && self.stop < u64::MAX).then(|| self.stop - 1),
                filter: skipping.filter(|_| skips),
                ..Options::default()
            })?,
        };
        let batch = subscription.poll()?;
        let mut place = Place { epoch: batch.status.epoch, ..place };
        for event in batch.events {
            match event.kind {
                EventKind::Invalidate(_) => {
                    self.place = None;
                    return Ok(Progress::More);
                }
                EventKind::Data { message, is_final, .. } => {
                    let number = message.mark.number().unwrap_or(0);
                    let had = self.tip.as_ref().is_some_and(|tip| number <= tip.number && !self.is_undone);
                    place.position = message.sequence + 1;
                    if number > self.stop {
                        return Ok(Progress::Done);
                    } else if number < self.start as u64 || had {
                        continue;
                    }
                    self.send_new(if skips { message } else { self.transform.apply(message)? }, is_final)?;
                    if number == self.stop {
                        return Ok(Progress::Done);
                    } else if is_due {
                        self.place = Some(place);
                        return Ok(Progress::More);
                    }
                }
                _ => {}
            }
        }
        if subscription.is_done() {
            // All before the stop block has been searched, and it is sent whether it matches or not.
            self.place = Some(Place { position: stream.seek_block(self.stop)?, ..place });
            self.last_sent = None;
            return Ok(Progress::More);
        }
        self.place = Some(Place { position: subscription.cursor().position, ..place });
        let progress = if subscription.is_ready() { Progress::More } else { Progress::Waiting };
        self.subscription = Some((subscription, skips));
        Ok(progress)
    }

    fn send_new(&mut self, message: Message, is_final: bool) -> Result<()> {
        let mut block = self.blocks.open(message)?;
        if let Some(parent) = self.tip.as_ref().filter(|tip| tip.id == block.place.parent_id) {
            block.place.parent_num = parent.number;
        }
        (self.tip, self.is_undone) = (Some(BlockId { number: block.place.num, id: block.place.id.clone() }), false);
        self.send(block, if is_final { Step::NewFinal } else { Step::New })
    }

    fn send(&mut self, Block { mut place, payload }: Block, step: Step) -> Result<()> {
        let block = BlockId { number: place.num, id: place.id.clone() };
        let lib = match step {
            Step::NewFinal => None,
            // A block that is being undone, or that was read just before it became final, is not its own LIB.
            _ => self.lib()?.filter(|lib| lib.number < block.number),
        };
        let parent = || BlockId { number: place.parent_num, id: place.parent_id.clone() };
        let lib = if step == Step::NewFinal { block.clone() } else { lib.unwrap_or_else(parent) };
        let head = match (step, self.blocks.stream.status().length.checked_sub(1)) {
            (Step::Undo, Some(head)) => self.blocks.id_at(head)?,
            _ => None,
        };
        place.lib_num = lib.number;
        let fork_step = match step {
            Step::Undo => ForkStep::StepUndo,
            _ if self.final_only => ForkStep::StepFinal,
            _ => ForkStep::StepNew,
        };
        let cursor = Cursor { step, head: head.unwrap_or_else(|| block.clone()), block, lib }.to_string();
        self.out.push(Response { block: Some(payload), step: fork_step.into(), cursor, metadata: Some(place) });
        self.last_sent = Some(Instant::now());
        Ok(())
    }

    /// The last final block. While there is none, the parent of the stream's first stands in, as nothing can undo it.
    fn lib(&mut self) -> Result<Option<BlockId>> {
        let status = self.blocks.stream.status();
        let position = status.finality.position;
        if self.lib.as_ref().is_none_or(|(known, _)| *known != position) {
            let lib = match position.checked_sub(1).filter(|last| *last >= status.first) {
                Some(last) => self.blocks.id_at(last)?,
                None => {
                    let first = self.blocks.stream.message(status.first, Parts::All)?;
                    let first = first.map(|first| self.blocks.open(first)).transpose()?;
                    first.map(|Block { place, .. }| BlockId { number: place.parent_num, id: place.parent_id })
                }
            };
            self.lib = lib.map(|lib| (position, lib));
        }
        Ok(self.lib.clone().map(|(_, lib)| lib))
    }
}
