//! The fork tree: headers in, decisions out. It knows no clock, socket or disk.
//!
//! - Blocks link by parent hash alone, so heights may be skipped.
//! - No block is applied before its parent, and nothing final is undone.
//! - The longest branch wins, and the first seen among equals, unless a head is [chosen](ForkTree::choose).

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use weir_stream::Mark;

/// Limits on the blocks that are held off the canonical chain.
const MAX_SIDE_BLOCKS: usize = 10_000;
const MAX_SIDE_BYTES: usize = 512 << 20;

/// What places a block in its chain.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Header {
    pub number: u64,
    pub hash: Bytes,
    pub parent: Bytes,
    /// `number - 1` if the feed cannot tell. The tree corrects it when it sees the parent.
    pub parent_number: u64,
    /// Microseconds since the Unix epoch.
    pub time: i64,
    /// If this block is canonical, its chain is final through this number.
    pub final_number: Option<u64>,
}

impl Header {
    pub fn mark(&self) -> Mark {
        Mark::of_block(self.number, self.hash.clone(), self.time)
    }
}

/// What the owner of a tree must do, in order.
#[derive(Debug, Clone, PartialEq)]
pub enum Step<T> {
    /// Void every block after this mark. It names no block if none is kept.
    Undo(Mark),
    Apply(Mark, T),
    /// Apply again a block that was undone.
    Redo(Mark),
    Finalize(Mark),
}

/// Where a block stands.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placed {
    Canonical,
    /// On a branch that does not win.
    Side,
    /// Before the start or the last final block, and so dropped.
    Old,
    /// It is held until the ancestor with this hash arrives.
    Waiting(Bytes),
}

/// The tree cannot go on. It has undone nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ForkError {
    #[error(
        "block {number} is on a branch that forks below block {final_number}, which is final\n\
         help: if that branch is the right one, `weir source rewind` to a block before the fork"
    )]
    BelowFinal { number: u64, final_number: u64 },
    #[error(
        "block {missing} never arrived, and too many later blocks are waiting for it\n\
         help: add a source that has block {missing}, or start after it with --from"
    )]
    Hole { missing: u64 },
}

struct Side<T> {
    header: Header,
    /// `None` for a block that was applied and then undone.
    body: Option<T>,
    bytes: usize,
}

/// Where a branch meets the canonical chain.
enum Base {
    /// After this many of the blocks that are not final.
    At(usize),
    BelowFinal,
    Unknown(Bytes),
}

pub struct ForkTree<T> {
    first: u64,
    /// The last final block.
    anchor: Option<Header>,
    /// The canonical blocks after the anchor, and their numbers by hash.
    chain: VecDeque<Header>,
    numbers: HashMap<Bytes, u64>,
    side: HashMap<Bytes, Side<T>>,
    side_bytes: usize,
    /// The side blocks, by parent.
    children: HashMap<Bytes, Vec<Bytes>>,
    steps: Vec<Step<T>>,
}

impl<T> ForkTree<T> {
    /// An empty tree for a chain that is followed from block `first`.
    pub fn new(first: u64) -> Self {
        Self {
            first,
            anchor: None,
            chain: VecDeque::new(),
            numbers: HashMap::new(),
            side: HashMap::new(),
            side_bytes: 0,
            children: HashMap::new(),
            steps: Vec::new(),
        }
    }

    /// A tree that goes on from the last final block and the blocks after it.
    pub fn resume<'a>(first: u64, last_final: &Mark, later: impl IntoIterator<Item = &'a Mark>) -> Self {
        let mut tree = Self::new(first);
        tree.anchor = tree.after_tip(last_final);
        for mark in later {
            if let Some(header) = tree.after_tip(mark) {
                tree.extend(header);
            }
        }
        tree
    }

    pub fn first(&self) -> u64 {
        self.first
    }

    pub fn tip(&self) -> Option<&Header> {
        self.chain.back().or(self.anchor.as_ref())
    }

    pub fn last_final(&self) -> Option<&Header> {
        self.anchor.as_ref()
    }

    /// Whether this is the last final block, or a canonical one after it.
    pub fn is_canonical(&self, hash: &[u8]) -> bool {
        self.length_through(hash).is_some()
    }

    /// The number of a missing block that later ones are waiting for.
    pub fn hole(&self) -> Option<u64> {
        let tip = self.tip().map(|tip| tip.number);
        let headers = self.side.values().map(|side| &side.header);
        let waiting = headers.filter(|header| Some(header.number) > tip && !self.side.contains_key(&header.parent));
        waiting.map(|header| header.parent_number).min()
    }

    /// The decisions made since the last call.
    pub fn take_steps(&mut self) -> Vec<Step<T>> {
        std::mem::take(&mut self.steps)
    }

    /// Takes a block whose body holds `bytes` of memory. Repeats change nothing.
    pub fn insert(&mut self, header: Header, body: T, bytes: usize) -> Result<Placed, ForkError> {
        let hash = header.hash.clone();
        if self.is_canonical(&hash) {
            if let Some(number) = header.final_number {
                self.finalize(&hash, number);
            }
            return Ok(Placed::Canonical);
        }
        let children = self.children.get(&hash).cloned().unwrap_or_default();
        for child in &children {
            if let Some(side) = self.side.get_mut(child) {
                side.header.parent_number = header.number;
            }
        }
        if header.number < self.first || self.is_final(header.number) {
            // Its number alone may show that its children start the stream, or fork too deep.
            for child in children {
                self.compete(&child)?;
            }
            return Ok(Placed::Old);
        }
        if !self.side.contains_key(&hash) {
            let is_full = self.side.len() >= MAX_SIDE_BLOCKS || self.side_bytes + bytes > MAX_SIDE_BYTES;
            if is_full && children.is_empty() && !self.is_canonical(&header.parent) {
                return Err(ForkError::Hole { missing: self.hole().unwrap_or(header.parent_number) });
            }
            self.hold(Side { header, body: Some(body), bytes });
        }
        self.compete(&hash)
    }

    /// Makes a block that the tree holds the tip, even of a shorter branch.
    /// Choosing a canonical block changes nothing: whoever names it is merely behind.
    pub fn choose(&mut self, hash: &[u8]) -> Result<Placed, ForkError> {
        if self.is_canonical(hash) {
            return Ok(Placed::Canonical);
        }
        let Some(number) = self.side.get(hash).map(|side| side.header.number) else { return Ok(Placed::Old) };
        match self.branch(hash) {
            (Base::At(length), branch) => self.switch(length, &branch),
            (Base::BelowFinal, _) => return Err(self.below_final(number)),
            (Base::Unknown(parent), _) => return Ok(Placed::Waiting(parent)),
        }
        Ok(Placed::Canonical)
    }

    /// Makes the chain of block `by` final through `number`, if that block is canonical.
    pub fn finalize(&mut self, by: &[u8], number: u64) {
        let Some(&highest) = self.numbers.get(by) else { return };
        let count = self.chain.partition_point(|header| header.number <= number.min(highest));
        let passed = self.chain.drain(..count).inspect(|header| _ = self.numbers.remove(&header.hash));
        if let Some(last) = passed.last() {
            self.steps.push(Step::Finalize(last.mark()));
            self.set_anchor(last);
        }
    }

    /// Jumps to a final block that is known to descend from the tip.
    pub fn skip_to(&mut self, last_final: &Mark) {
        let tip = self.tip().map(|tip| tip.number);
        if let Some(header) = self.after_tip(last_final).filter(|header| Some(header.number) >= tip) {
            self.chain.clear();
            self.numbers.clear();
            self.steps.push(Step::Finalize(header.mark()));
            self.set_anchor(header);
        }
    }

    /// Switches to the highest descendant of a side block, if that passes the tip.
    fn compete(&mut self, hash: &Bytes) -> Result<Placed, ForkError> {
        let base = self.branch(hash).0;
        if let Base::Unknown(parent) = base {
            return Ok(Placed::Waiting(parent));
        }
        let Some((number, best)) = self.highest_descendant(hash) else { return Ok(Placed::Old) };
        if self.tip().is_some_and(|tip| tip.number >= number) {
            return Ok(Placed::Side);
        }
        self.choose(&best)
    }

    fn highest_descendant(&self, hash: &Bytes) -> Option<(u64, Bytes)> {
        let mut best = &self.side.get(hash)?.header;
        let mut open = VecDeque::from([best]);
        while let Some(parent) = open.pop_front() {
            if parent.number > best.number {
                best = parent;
            }
            let children = self.children.get(&parent.hash).into_iter().flatten();
            let headers = children.filter_map(|child| Some(&self.side.get(child)?.header));
            open.extend(headers.filter(|child| child.number > parent.number));
        }
        Some((best.number, best.hash.clone()))
    }

    /// The side blocks from `hash` down, and what lies below them. Numbers must fall on the way, which ends any cycle.
    fn branch(&self, hash: &[u8]) -> (Base, Vec<Bytes>) {
        let mut branch = Vec::new();
        let mut lowest: Option<&Header> = None;
        while let Some(Side { header, .. }) = self.side.get(lowest.map_or(hash, |header| &header.parent))
            && lowest.is_none_or(|child| header.number < child.number)
        {
            branch.push(header.hash.clone());
            lowest = Some(header);
        }
        (lowest.map_or_else(|| Base::Unknown(Bytes::copy_from_slice(hash)), |header| self.base(header)), branch)
    }

    fn base(&self, header: &Header) -> Base {
        let parent_is_lower = self.numbers.get(&header.parent).is_none_or(|&number| number < header.number);
        match self.length_through(&header.parent) {
            Some(length) if parent_is_lower => Base::At(length),
            _ if self.is_final(header.parent_number) => Base::BelowFinal,
            _ if header.number == self.first || header.parent_number < self.first => Base::At(0),
            _ => Base::Unknown(header.parent.clone()),
        }
    }

    /// Keeps `length` of the blocks that are not final, and applies `branch`, which runs from its tip down.
    fn switch(&mut self, length: usize, branch: &[Bytes]) {
        if length < self.chain.len() {
            for header in self.chain.split_off(length) {
                self.numbers.remove(&header.hash);
                self.hold(Side { header, body: None, bytes: 0 });
            }
            self.steps.push(Step::Undo(self.tip().map(Header::mark).unwrap_or_default()));
        }
        let mut final_number = None;
        for hash in branch.iter().rev() {
            let Some(Side { header, body, .. }) = self.release(hash) else { continue };
            self.steps.push(match body {
                Some(body) => Step::Apply(header.mark(), body),
                None => Step::Redo(header.mark()),
            });
            final_number = final_number.max(header.final_number);
            self.extend(header);
        }
        if let (Some(tip), Some(number)) = (branch.first(), final_number) {
            self.finalize(tip, number);
        }
    }

    fn extend(&mut self, header: Header) {
        self.numbers.insert(header.hash.clone(), header.number);
        self.chain.push_back(header);
    }

    fn hold(&mut self, side: Side<T>) {
        self.side_bytes += side.bytes;
        self.children.entry(side.header.parent.clone()).or_default().push(side.header.hash.clone());
        self.side.insert(side.header.hash.clone(), side);
    }

    fn release(&mut self, hash: &[u8]) -> Option<Side<T>> {
        let side = self.side.remove(hash)?;
        self.side_bytes -= side.bytes;
        if let Some(siblings) = self.children.get_mut(&side.header.parent) {
            siblings.retain(|sibling| sibling != hash);
            if siblings.is_empty() {
                self.children.remove(&side.header.parent);
            }
        }
        Some(side)
    }

    fn set_anchor(&mut self, header: Header) {
        let passed = self.side.iter().filter(|(_, side)| side.header.number <= header.number);
        for hash in passed.map(|(hash, _)| hash.clone()).collect::<Vec<_>>() {
            self.release(&hash);
        }
        self.anchor = Some(header);
    }

    /// How many blocks that are not final lead up to and include a canonical one.
    fn length_through(&self, hash: &[u8]) -> Option<usize> {
        match self.numbers.get(hash) {
            Some(&number) => Some(self.chain.partition_point(|header| header.number <= number)),
            None => self.anchor.as_ref().filter(|anchor| anchor.hash == hash).map(|_| 0),
        }
    }

    fn is_final(&self, number: u64) -> bool {
        self.anchor.as_ref().is_some_and(|anchor| number <= anchor.number)
    }

    fn below_final(&self, number: u64) -> ForkError {
        ForkError::BelowFinal { number, final_number: self.anchor.as_ref().map_or(0, |anchor| anchor.number) }
    }

    /// The header of a block that follows the tip.
    fn after_tip(&self, mark: &Mark) -> Option<Header> {
        let block = mark.block.as_ref()?;
        Some(Header {
            number: block.number,
            hash: block.hash.clone(),
            parent: self.tip().map(|tip| tip.hash.clone()).unwrap_or_default(),
            parent_number: self.tip().map_or(self.first.saturating_sub(1), |tip| tip.number),
            time: mark.time,
            final_number: None,
        })
    }
}
