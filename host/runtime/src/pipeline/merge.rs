//! The order in which messages of several inputs become steps. It does no I/O.
//!
//! Inputs that follow the same blocks form a lane, and join block by block. Lanes merge
//! by time if all are time-ordered, and else by arrival.
//!
//! One question decides everything else: does a step rest on an input's progress past some
//! mark? It may run once it does not for any input's progress, it is final once it does
//! not for any input's final mark, and a cut undoes it if it does for the mark kept.

use std::collections::VecDeque;

use weir_stream::{Mark, Message, Order, Root, Schema};

use crate::{Item, Step};

/// A step's place in the merged order.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Key {
    #[prost(uint32, tag = "1")]
    pub lane: u32,
    #[prost(sint64, tag = "2")]
    pub time: i64,
    /// Within the lane: the block number, or the sequence where there are no blocks.
    #[prost(uint64, tag = "3")]
    pub ordinal: u64,
}

/// Consecutive steps of one lane, in an arrival merge.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Run {
    #[prost(uint32, tag = "1")]
    pub lane: u32,
    #[prost(uint64, tag = "2")]
    pub last_ordinal: u64,
}

/// What is known of one input.
pub struct Front<'a> {
    pub queue: &'a VecDeque<Message>,
    /// How far the input is complete once its queue is used up.
    pub progress: &'a Mark,
    /// More messages are stored past the queue.
    pub has_more: bool,
}

/// The order that an earlier version took, for a replay to follow.
#[derive(Default)]
pub struct Guide {
    pub runs: VecDeque<Run>,
    /// Whether to stop where the guide ends.
    pub is_strict: bool,
}

pub struct Planned {
    pub key: Key,
    pub step: Step,
    /// How many of the guide's runs were over before this step.
    pub runs_passed: usize,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Merge {
    /// Each input's lane. Lanes are numbered by their first input.
    #[prost(uint32, repeated, tag = "1")]
    lanes: Vec<u32>,
    /// Whether each input is block-ordered.
    #[prost(bool, repeated, tag = "2")]
    has_blocks: Vec<bool>,
    #[prost(enumeration = "Order", tag = "3")]
    order: i32,
}

impl Merge {
    pub fn new(inputs: &[&Schema]) -> Self {
        let has_blocks: Vec<bool> = inputs.iter().map(|schema| schema.order() == Order::Block).collect();
        let lane = |own: usize| {
            (0..own)
                .find(|&other| has_blocks[own] && has_blocks[other] && inputs[own].lane == inputs[other].lane)
                .unwrap_or(own)
        };
        let lanes: Vec<u32> = (0..inputs.len()).map(|input| lane(input) as u32).collect();
        let order = if has_blocks[0] && lanes.iter().all(|lane| *lane == 0) {
            Order::Block
        } else if inputs.iter().all(|schema| schema.order() != Order::Arrival) {
            Order::Time
        } else {
            Order::Arrival
        };
        Self { lanes, has_blocks, order: order.into() }
    }

    /// The lane of the first chain, or of the first input if there is none.
    pub fn main_lane(&self) -> u32 {
        self.has_blocks.iter().position(|has_blocks| *has_blocks).unwrap_or(0) as u32
    }

    pub fn lane(&self, input: usize) -> u32 {
        self.lanes[input]
    }

    /// Whether the order of steps is a matter of record, and not of the inputs alone.
    pub fn is_by_arrival(&self) -> bool {
        self.order() == Order::Arrival && self.lanes.iter().any(|lane| *lane != 0)
    }

    /// Whether the output's progress and final mark follow this input's.
    pub fn is_clock(&self, input: usize) -> bool {
        self.order() != Order::Arrival || self.lanes[input] == self.main_lane()
    }

    /// A clock input's watermark, as one of the output.
    pub fn as_output(&self, mark: &Mark) -> Mark {
        if self.order() == Order::Time { Mark::of_time(mark.time) } else { mark.clone() }
    }

    /// Whether a step's own mark proves progress.
    pub fn advances(&self, key: Key) -> bool {
        self.order() != Order::Arrival || (key.lane == self.main_lane() && self.has_blocks[key.lane as usize])
    }

    /// Whether a step rests on `input` being complete past `mark`.
    pub fn rests_on(&self, key: Key, input: usize, mark: &Mark) -> bool {
        let lane = self.lanes[input];
        if lane == key.lane {
            self.has_blocks[input] && Some(key.ordinal) > mark.number()
        } else {
            // The input's next message may have the mark's time, and then comes first if its lane does.
            self.order() == Order::Time && (key.time, key.lane) > (mark.time, lane)
        }
    }

    /// The least of the clock inputs' watermarks.
    pub fn least<'a>(&self, marks: impl Iterator<Item = (usize, &'a Mark)>) -> Option<Mark> {
        let marks = marks.filter(|(input, _)| self.is_clock(*input)).map(|(_, mark)| self.as_output(mark));
        marks.reduce(|least, mark| if least.is_after(&mark) { mark } else { least })
    }

    /// How far the output is complete once no step can run, if the inputs' heartbeats tell.
    pub fn progress(&self, fronts: &[Front<'_>]) -> Option<Mark> {
        let used_up = fronts.iter().enumerate().filter(|(_, front)| front.queue.is_empty());
        let least = self.least(used_up.map(|(input, front)| (input, front.progress)))?;
        let waits_before = |(input, front): (usize, &Front<'_>)| {
            self.is_clock(input) && front.queue.front().is_some_and(|next| !self.as_output(&next.mark).is_after(&least))
        };
        (!fronts.iter().enumerate().any(waits_before)).then_some(least)
    }

    fn key(&self, input: usize, message: &Message) -> Key {
        let block = message.mark.number().filter(|_| self.has_blocks[input]);
        Key { lane: self.lanes[input], time: message.mark.time, ordinal: block.unwrap_or(message.sequence) }
    }

    /// Up to `most` steps that can run now, in order.
    pub fn plan(&self, fronts: &[Front<'_>], guide: &Guide, most: usize) -> Vec<Planned> {
        let inputs = 0..fronts.len();
        let mut taken = vec![0; fronts.len()];
        let (mut planned, mut runs_passed) = (Vec::new(), 0);
        while planned.len() < most {
            let next = |input: usize| fronts[input].queue.get(taken[input]);
            let next_key = |input: usize| next(input).map(|message| self.key(input, message));
            // What an input has stored but not yet shown may come first.
            if self.is_by_arrival() && inputs.clone().any(|input| next(input).is_none() && fronts[input].has_more) {
                break;
            }
            let can_run = |key: &Key| {
                inputs.clone().all(|input| match next_key(input) {
                    Some(other) => other.lane != key.lane || other.ordinal >= key.ordinal,
                    None => !self.rests_on(*key, input, fronts[input].progress),
                })
            };
            let keys = inputs.clone().filter_map(next_key);
            let chosen = loop {
                match guide.runs.get(runs_passed) {
                    Some(run) => match keys
                        .clone()
                        .filter(can_run)
                        .find(|key| key.lane == run.lane && key.ordinal <= run.last_ordinal)
                    {
                        None => runs_passed += 1,
                        found => break found,
                    },
                    None if guide.is_strict => break None,
                    None if self.order() == Order::Arrival => {
                        break keys.filter(can_run).min_by_key(|key| (key.time, key.lane));
                    }
                    None if self.order() == Order::Block => break keys.min_by_key(|key| key.ordinal).filter(can_run),
                    None => break keys.min_by_key(|key| (key.time, key.lane, key.ordinal)).filter(can_run),
                }
            };
            let Some(key) = chosen else { break };
            let mut step = Step { mark: Mark::default(), items: Vec::with_capacity(1) };
            for input in inputs.clone() {
                let is_in_step = |message: &&Message| {
                    (self.lanes[input], self.key(input, message).ordinal) == (key.lane, key.ordinal)
                };
                if let Some(message) = fronts[input].queue.get(taken[input]).filter(is_in_step) {
                    step.mark.clone_from(&message.mark);
                    step.items.push(Item {
                        input: input as u32,
                        sequence: message.sequence,
                        data: message.view.clone(),
                    });
                    taken[input] += 1;
                }
            }
            planned.push(Planned { key, step, runs_passed });
        }
        planned
    }
}

/// The roots of all inputs, or `None` while two of them are on different forks of one.
pub fn agreed_roots(inputs: impl Iterator<Item = Vec<Root>>) -> Option<Vec<Root>> {
    let mut roots: Vec<Root> = inputs.flatten().collect();
    roots.sort_by(|a, b| (&a.stream_id, a.epoch).cmp(&(&b.stream_id, b.epoch)));
    roots.dedup();
    roots.windows(2).all(|pair| pair[0].stream_id != pair[1].stream_id).then_some(roots)
}
