//! Turns a fork tree's decisions into a stream.
//!
//! A block with no body, such as one that a filter left nothing of, moves progress and writes no message.
//! Until it is final its mark is stored beside the stream, so that a restart knows every hash that can fork.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use prost::Message as _;
use weir_stream::{Area, Digest, Mark, Message, Parts, Schema, Space, Txn, Writer};

use super::{Body, ForkTree, Options, Step};

/// Gets each message that a reorg removes, payload included, and the commit that removes it.
pub type OnForked = Arc<dyn Fn(&Message, &mut Txn) -> Result<()> + Send + Sync>;

/// A block that is not final, and the stream as it stood after it.
struct Entry {
    mark: Mark,
    position: u64,
    digest: Digest,
    /// The key of its mark, if it has no message.
    key: Option<Vec<u8>>,
}

pub(super) struct Recorder {
    writer: Writer,
    options: Options,
    /// The last block to store. It is past `to` if an earlier run went further.
    end: Option<u64>,
    txn: Txn,
    tail: VecDeque<Entry>,
    /// Blocks that were undone and may come back, by hash.
    undone: HashMap<Bytes, (u64, Body)>,
}

impl Recorder {
    /// Reads where the stream stands.
    pub fn open<T>(writer: Writer, options: Options) -> Result<(Self, ForkTree<T>)> {
        let mut txn = writer.stream().store().begin();
        let status = writer.status();
        let finality = &status.finality;
        let mut marks = Vec::new();
        for sequence in finality.position..status.length {
            let Message { mark, digest, .. } = writer.message(sequence, Parts::View)?;
            marks.push((detached(mark), Ok(digest)));
        }
        for (key, mark) in stored_marks(&writer, options.space)? {
            if mark.is_after(&finality.mark) && !mark.is_after(&status.progress) {
                marks.push((mark, Err(key)));
            } else {
                txn.delete(Area::Meta, key);
            }
        }
        marks.sort_by_key(|(mark, _)| mark.number());
        let (mut position, mut digest) = (finality.position, finality.digest);
        let mut tail = VecDeque::new();
        for (mark, stored) in marks {
            if let Ok(own) = stored {
                (position, digest) = (position + 1, own);
            }
            tail.push_back(Entry { mark, position, digest, key: stored.err() });
        }
        let tree = ForkTree::resume(status.schema.first_block(), &finality.mark, tail.iter().map(|entry| &entry.mark));
        let end = options.to.map(|to| to.max(status.progress.number().unwrap_or(0)));
        Ok((Self { writer, options, end, txn, tail, undone: HashMap::new() }, tree))
    }

    /// Whether block `to` is final.
    pub fn is_done(&self) -> bool {
        self.options.to.is_some() && self.writer.status().finality.mark.number() >= self.options.to
    }

    pub fn is_all_final(&self) -> bool {
        self.tail.is_empty()
    }

    pub fn commit(&mut self) -> Result<()> {
        self.writer.stage(&mut self.txn)?;
        Ok(std::mem::replace(&mut self.txn, self.writer.stream().store().begin()).commit()?)
    }

    /// Corrects the coverage of an empty stream.
    pub fn start_at(&mut self, first_block: u64) {
        let mut schema = Schema::clone(&self.writer.status().schema);
        schema.coverage.get_or_insert_default().first_block = first_block;
        self.writer.set_schema(schema);
    }

    pub fn record(&mut self, step: Step<Option<Body>>) -> Result<()> {
        match step {
            Step::Apply(mark, body) => self.apply(mark, body),
            Step::Redo(mark) => {
                let body = mark.block.as_ref().and_then(|block| self.undone.remove(&block.hash));
                self.apply(mark, body.map(|(_, body)| body))
            }
            Step::Undo(kept) => self.undo(&kept),
            Step::Finalize(mark) => {
                self.finalize(mark);
                Ok(())
            }
        }
    }

    /// The tree runs on past `to`, since later blocks decide which branch is the longest.
    fn is_past_end(&self, mark: &Mark) -> bool {
        self.end.is_some() && mark.number() > self.end
    }

    fn apply(&mut self, mark: Mark, body: Option<Body>) -> Result<()> {
        if self.is_past_end(&mark) {
            return Ok(());
        }
        let mut key = None;
        if let Some(Body { payload, view }) = body {
            self.writer.append(mark.clone(), payload, view)?;
        } else {
            self.writer.advance(&mark);
            let number = mark.number().context("a block has no number")?.to_be_bytes();
            let key = key.insert([marks_prefix(&self.writer, self.options.space), number.into()].concat());
            self.txn.put(Area::Meta, key.clone(), mark.encode_to_vec());
        }
        let status = self.writer.status();
        self.tail.push_back(Entry { mark, position: status.length, digest: status.digest, key });
        Ok(())
    }

    fn undo(&mut self, kept: &Mark) -> Result<()> {
        while let Some(entry) = self.tail.pop_back_if(|entry| entry.mark.is_after(kept)) {
            if let Some(key) = entry.key {
                self.txn.delete(Area::Meta, key);
                continue;
            }
            let message = self.writer.message(entry.position - 1, Parts::All)?;
            if let Some(on_forked) = &self.options.on_forked {
                on_forked(&message, &mut self.txn)?;
            }
            if let Some(block) = entry.mark.block {
                self.undone.insert(block.hash, (block.number, Body { payload: message.payload, view: message.view }));
            }
        }
        let position = self.tail.back().map_or(self.writer.status().finality.position, |entry| entry.position);
        Ok(self.writer.cut(position, kept)?)
    }

    fn finalize(&mut self, mut mark: Mark) {
        if let Some(end) = self.end.filter(|_| self.is_past_end(&mark)) {
            // If that height was skipped, the block before it stands in.
            mark = self.writer.status().progress.clone();
            let block = mark.block.get_or_insert_default();
            block.number = block.number.max(end);
        }
        self.writer.advance(&mark);
        let finality = &self.writer.status().finality;
        let (mut position, mut digest) = (finality.position, finality.digest);
        while let Some(entry) = self.tail.pop_front_if(|entry| !entry.mark.is_after(&mark)) {
            (position, digest) = (entry.position, entry.digest);
            if let Some(key) = entry.key {
                self.txn.delete(Area::Meta, key);
            }
        }
        self.writer.finalize_with(position, digest, &mark);
        self.undone.retain(|_, (number, _)| Some(*number) > mark.number());
    }
}

/// Cuts a stream that is not being followed back to `block`, or to the last block before it whose hash is known.
pub fn rewind(writer: &mut Writer, space: Space, block: u64, txn: &mut Txn) -> Result<()> {
    let status = writer.status();
    if status.progress.number() <= Some(block) {
        return Ok(());
    }
    let position = writer.stream().seek_block(block + 1)?;
    let mut known = vec![status.finality.mark.clone()];
    known.extend(stored_marks(writer, space)?.into_iter().map(|(_, mark)| mark));
    if let Some(last) = position.checked_sub(1) {
        known.push(writer.message(last, Parts::View)?.mark);
    }
    let kept = known.into_iter().filter(|mark| mark.number() <= Some(block)).max_by_key(Mark::number);
    writer.rewind(position, &kept.unwrap_or_default())?;
    Ok(writer.stage(txn)?)
}

fn marks_prefix(writer: &Writer, space: Space) -> Vec<u8> {
    space.key(&[b"h", writer.stream().name().as_bytes(), b"/"].concat())
}

fn stored_marks(writer: &Writer, space: Space) -> Result<Vec<(Vec<u8>, Mark)>> {
    let entries = writer.stream().store().scan(Area::Meta, &marks_prefix(writer, space));
    entries.map(|entry| entry.map(|(key, value)| Ok((key.into(), Mark::decode(&value[..])?)))?).collect()
}

/// A stored hash shares the memory of its whole chunk.
fn detached(mut mark: Mark) -> Mark {
    if let Some(block) = &mut mark.block {
        block.hash = Bytes::copy_from_slice(&block.hash);
    }
    mark
}
