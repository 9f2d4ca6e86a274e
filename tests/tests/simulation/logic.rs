//! The plugins of the simulation: native code behind the runtime's `Program` trait.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weir_abi::wire::{Field, Fields, put_field};
use weir_runtime::{
    Call, Fault, Guest, Input, InputKind, Invalidation, Loader, Manifest, Program, Settings, State, Step,
};
use weir_stream::{Chain, Column, ColumnType, Filter, Message, Op, Parts, Record, Schema, Table, records};

pub const BLOCK_TYPE: &str = "sim.Block";
/// A plugin that reads a block with this value writes state, and then traps.
pub const POISON: u64 = 0xdead_0000;

/// What every message of the simulation holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Row {
    pub value: u64,
    /// The first input of the step that wrote it, from which the oracle learns the order of arrival.
    pub input: u64,
    /// The hash of its block, or 0.
    pub block: u64,
}

impl Row {
    pub fn encode(self) -> Bytes {
        let (mut row, mut out) = (Vec::new(), Vec::new());
        for (number, value) in [(1, self.value), (2, self.input), (3, self.block)] {
            put_field(&mut row, number, Field::Varint(value));
        }
        Record { table: 0, op: Op::Insert, row: &row }.put(&mut out);
        out.into()
    }

    pub fn decode_all(message: &[u8]) -> Vec<Self> {
        let row = |record: Record<'_>| match Fields(record.row).map(|field| field.unwrap().1).collect::<Vec<_>>()[..] {
            [Field::Varint(value), Field::Varint(input), Field::Varint(block)] => Self { value, input, block },
            ref other => panic!("not a row: {other:?}"),
        };
        records(message).map(|record| row(record.unwrap())).collect()
    }

    pub fn decode(message: &[u8]) -> Self {
        Self::decode_all(message)[0]
    }
}

pub fn tables() -> Vec<Table> {
    let column = |name: &str| Column { name: name.into(), r#type: ColumnType::U64.into(), ..Column::default() };
    vec![Table { name: "rows".into(), columns: ["value", "input", "block"].map(column).into(), ..Table::default() }]
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Reads {
    Blocks,
    EvenBlocks,
    Rows,
}

/// A module.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Logic {
    pub inputs: Vec<Reads>,
    pub salt: u64,
    pub is_stateful: bool,
    /// It writes a message in one step of this many.
    pub sparsity: u64,
    pub is_broken: bool,
}

/// The state that logic runs on: the runtime's, or the oracle's map.
pub trait Map {
    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>>;
    fn set(&mut self, key: &[u8], value: Option<Vec<u8>>);
    fn scan(&mut self, prefix: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)>;
}

pub fn mix(state: u64, value: u64) -> u64 {
    let mixed = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed ^ (mixed >> 29)
}

impl Logic {
    pub fn step(&self, items: &[(u32, Row)], state: &mut dyn Map) -> Option<Row> {
        let mut value =
            items.iter().fold(self.salt, |value, (input, row)| mix(mix(value, u64::from(*input)), row.value));
        for _ in 0..if self.is_stateful { 3 } else { 0 } {
            let key = [b'a' + (value >> 8) as u8 % 2, (value >> 16) as u8 % 5];
            let seen = match value % 4 {
                0 => state.get(&key).unwrap_or_default(),
                1 => state.scan(&key[..1]).into_iter().flat_map(|(key, value)| [key, value].concat()).collect(),
                _ => {
                    state.set(&key, (value % 16 != 2).then(|| value.to_be_bytes()[..value as usize % 7].into()));
                    Vec::new()
                }
            };
            value = seen.into_iter().fold(mix(value, 1), |value, byte| mix(value, byte.into()));
        }
        value.is_multiple_of(self.sparsity).then(|| Row { value, input: items[0].0.into(), block: items[0].1.block })
    }
}

impl Map for State {
    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        State::get(self, key).unwrap().map(|value| value.to_vec())
    }

    fn set(&mut self, key: &[u8], value: Option<Vec<u8>>) {
        State::set(self, key, value.as_deref()).unwrap();
    }

    fn scan(&mut self, prefix: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
        let mut all: Vec<(Vec<u8>, Vec<u8>)> = Vec::new();
        loop {
            match State::scan(self, prefix, all.last().map(|last| &last.0[..]), 2).unwrap() {
                page if page.is_empty() => return all,
                page => all.extend(page),
            }
        }
    }
}

/// Loads logic, and is the chain whose one filter passes even values.
pub struct Native;

struct Module(Logic, Manifest);

impl Loader for Native {
    fn load(&self, module: &[u8], _: &Settings) -> Result<Arc<dyn Program>> {
        let logic: Logic = serde_json::from_slice(module)?;
        let kind = |reads: Reads| match reads {
            Reads::Rows => InputKind::Rows(tables()),
            _ => InputKind::Chain {
                payload_type: BLOCK_TYPE.into(),
                filter: (reads == Reads::EvenBlocks).then(|| "even".into()),
            },
        };
        let inputs = logic.inputs.iter().map(|reads| Input { name: "in".into(), kind: kind(*reads) }).collect();
        Ok(Arc::new(Module(logic, Manifest { inputs, tables: tables(), notices: tables(), ..Manifest::default() })))
    }
}

impl Program for Module {
    fn manifest(&self) -> &Manifest {
        &self.1
    }

    fn guest(self: Arc<Self>) -> Box<dyn Guest> {
        Box::new(self.0.clone())
    }
}

impl Guest for Logic {
    fn process(&mut self, step: &Step, call: &mut Call) -> Result<Bytes, Fault> {
        let items: Vec<_> = step.items.iter().map(|item| (item.input, Row::decode(&item.data))).collect();
        assert!(items.iter().all(|(_, row)| row.block == items[0].1.block), "a step mixes two forks: {items:?}");
        let row = match call.state.as_deref_mut() {
            Some(state) => self.step(&items, state),
            None if self.is_stateful => return Err(Fault::NeedsState),
            None => self.step(&items, &mut std::collections::BTreeMap::new()),
        };
        if self.is_broken || items.iter().any(|(_, row)| row.value == POISON) {
            return Err(Fault::Failed("trapped".into()));
        }
        Ok(row.map(Row::encode).unwrap_or_default())
    }

    /// Repeats each voided row as a notice.
    fn invalidate(&mut self, page: &Invalidation, _: &mut Call) -> Result<Bytes, Fault> {
        if self.is_broken {
            return Err(Fault::Failed("trapped".into()));
        }
        Ok(page.voided.iter().flat_map(|voided| voided.records.to_vec()).collect())
    }
}

impl Chain for Native {
    fn payload_type(&self) -> &'static str {
        BLOCK_TYPE
    }

    fn view(&self, payload: &[u8]) -> Result<Bytes> {
        Ok(Bytes::copy_from_slice(payload))
    }

    fn plugin_filter(&self, _: &str, _: &Schema) -> Result<Arc<dyn Filter>> {
        Ok(Arc::new(Native))
    }

    fn client_filter(&self, _: &str, _: &Schema) -> Result<Arc<dyn Filter>> {
        Ok(Arc::new(Native))
    }
}

impl Filter for Native {
    fn parts(&self) -> Parts {
        Parts::View
    }

    fn apply(&self, message: &mut Message) -> Result<bool> {
        Ok(Row::decode(&message.view).value.is_multiple_of(2))
    }
}
