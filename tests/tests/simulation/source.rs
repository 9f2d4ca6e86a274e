//! The simulation's sources: chains that fork, and pushed events.

use bytes::Bytes;
use rand::RngExt;
use weir_stream::{Digest, Mark, Order, RECORDS_TYPE, Result, Schema, Store};

use crate::logic::{BLOCK_TYPE, POISON, Row, tables};
use crate::oracle::Content;
use crate::world::Random;

/// What a source's stream holds. It changes only when a commit has succeeded.
#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub is_chain: bool,
    /// Blocks with no row only move progress, as on a stream of logs.
    blocks: Vec<(Mark, Option<Row>)>,
    final_count: usize,
}

impl Source {
    pub fn create(store: &Store, name: String, is_chain: bool) -> Self {
        let seed = Digest::of([name.as_bytes()]).to_bytes();
        let schema = match is_chain {
            true => Schema {
                payload_type: BLOCK_TYPE.into(),
                order: Order::Block.into(),
                lane: seed.clone(),
                seed,
                ..Schema::default()
            },
            false => Schema { payload_type: RECORDS_TYPE.into(), tables: tables(), seed, ..Schema::default() },
        };
        store.create(&name, schema).unwrap().commit().unwrap();
        Self { name, is_chain, blocks: Vec::new(), final_count: 0 }
    }

    pub fn content(&self) -> Content {
        self.blocks.iter().filter_map(|(mark, row)| Some((mark.clone(), (*row)?))).collect()
    }

    fn first_poisoned(&self) -> usize {
        self.blocks.iter().position(|(_, row)| row.is_some_and(|row| row.value == POISON)).unwrap_or(self.blocks.len())
    }

    pub fn grow(&mut self, store: &Store, random: &mut Random) -> Result<()> {
        self.change(store, random, self.blocks.len())
    }

    /// The new branch may be longer, equal, shorter or empty.
    pub fn fork(&mut self, store: &Store, random: &mut Random, below_final: bool) -> Result<()> {
        let lowest = if below_final { 0 } else { self.final_count };
        let kept = random.random_range(lowest.max(self.blocks.len().saturating_sub(8))..=self.blocks.len());
        self.change(store, random, kept)
    }

    fn change(&mut self, store: &Store, random: &mut Random, kept: usize) -> Result<()> {
        let mut next = self.clone();
        next.blocks.truncate(kept);
        for _ in 0..if random.random_ratio(1, 20) { 24 } else { random.random_range(0..4) } {
            let (number, time) = next.blocks.last().map_or((0, 1), |(mark, _)| (mark.number().unwrap_or(0), mark.time));
            // Times tie often, and heights are sometimes skipped.
            let (number, time, hash) =
                (number + random.random_range(1..=2), time + random.random_range(0..3), random.random::<u64>());
            next.blocks.push(match self.is_chain {
                true => {
                    let value = if random.random_ratio(1, 60) { POISON } else { random.random() };
                    (
                        Mark::of_block(number, hash.to_be_bytes().to_vec(), time),
                        random.random_ratio(4, 5).then_some(Row { value, input: 0, block: hash }),
                    )
                }
                false => (Mark::of_time(time), Some(Row { value: hash, input: 0, block: 0 })),
            });
        }
        let lag = if self.is_chain { random.random_range(0..8) } else { 0 };
        next.final_count =
            self.final_count.min(kept).max(next.blocks.len().saturating_sub(lag).min(next.first_poisoned()));
        self.commit(store, next, kept)
    }

    /// Forks any poison away, and makes all final, far into the future.
    pub fn finish(&mut self, store: &Store) -> Result<()> {
        let (mut next, kept) = (self.clone(), self.first_poisoned());
        next.blocks.truncate(kept);
        if self.is_chain {
            next.blocks.push((Mark::of_block(1 << 20, vec![1], 1 << 20), None));
        }
        next.final_count = next.blocks.len();
        self.commit(store, next, kept)
    }

    fn commit(&mut self, store: &Store, next: Self, kept: usize) -> Result<()> {
        let place = |count: usize| {
            let mark = next.blocks[..count].last().filter(|_| self.is_chain).map(|(mark, _)| mark.clone());
            (next.blocks[..count].iter().filter(|(_, row)| row.is_some()).count() as u64, mark.unwrap_or_default())
        };
        let mut writer = store.stream(&self.name)?.writer()?;
        let (sequence, mark) = place(kept);
        if kept < self.final_count {
            writer.rewind(sequence, &mark)?
        } else {
            writer.cut(sequence, &mark)?
        }
        for (mark, row) in &next.blocks[kept..] {
            match row.map(Row::encode) {
                Some(row) => {
                    _ = writer.append(mark.clone(), row.clone(), if self.is_chain { row } else { Bytes::new() })?
                }
                None => writer.advance(mark),
            }
        }
        let (position, mark) = place(next.final_count);
        writer.finalize(position, &mark)?;
        writer.commit()?;
        *self = next;
        Ok(())
    }
}
