//! Runs a plugin under plain `cargo test`, with working state, params, filters and reorgs.
//!
//! ```
//! use weir_sdk::prelude::*;
//! use weir_sdk::testing::{Test, TestBlock};
//!
//! sol! { event Ping(); }
//!
//! #[derive(Row)]
//! struct Pings { total: BigInt }
//!
//! const SEEN: Sums<()> = Sums::new("seen");
//!
//! fn pings(plugin: &mut Plugin) {
//!     plugin.table::<Pings>();
//!     plugin.chain().on_event(|_: Ping, _, cx| cx.emit(&Pings { total: SEEN.add(&(), 1) }));
//! }
//!
//! let mut test = Test::new(pings)?;
//! let output = test.block(TestBlock::new(1).event(Address::ZERO, &Ping {}))?;
//! assert_eq!(output.rows::<Pings>()?[0].total, BigInt::ONE);
//! test.reorg(0)?;
//! assert_eq!(SEEN.get(&())?, BigInt::ZERO);
//! # Ok::<(), Error>(())
//! ```

mod block;

use std::cell::RefCell;
use std::rc::Rc;

use alloy_primitives::Address;
use alloy_sol_types::SolCall;
pub use block::{TestBlock, TestTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_abi::wire::Op;

use crate::host::native::{CURRENT, Host};
use crate::invalidation::{json_rows, read, typed_rows};
use crate::row::{Declared, Keyed, Row};
use crate::{Context, Error, Plugin, Result, Timestamp, host, param, wit};

/// A plugin with a host of its own. Outside its steps, state reads see the `Test` that was used last.
pub struct Test {
    define: fn(&mut Plugin),
    host: Rc<RefCell<Host>>,
    steps: Vec<Step>,
}

struct Step {
    block: Option<u64>,
    input: u32,
    /// The length of the state's journal before it.
    writes: usize,
    records: Vec<u8>,
}

/// What one step, or the `invalidate` hook, emitted.
pub struct Output {
    tables: Vec<Declared>,
    records: Vec<u8>,
}

fn block_ref(number: u64) -> wit::BlockRef {
    wit::BlockRef { number, hash: block::hash(number).to_vec() }
}

impl Test {
    /// Loads a plugin with no params and empty state.
    pub fn new(define: fn(&mut Plugin)) -> Result<Self> {
        Self::with_params(define, &[])
    }

    /// Loads a plugin as `--param NAME=VALUE` would.
    pub fn with_params(define: fn(&mut Plugin), params: &[(&str, &str)]) -> Result<Self> {
        let params = params.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let test = Self { define, host: Rc::new(Host { params, ..Host::default() }.into()), steps: Vec::new() };
        let manifest = test.start().describe("test", "0", host::params())?;
        test.host.borrow_mut().may_call = manifest.uses_eth_call;
        Ok(test)
    }

    /// Sets what a contract returns to a call. Any other call reverts.
    pub fn answer<C: SolCall>(&mut self, contract: Address, function: &C, value: &C::Return) -> &mut Self {
        self.host.borrow_mut().returns.insert((contract.to_vec(), function.abi_encode()), C::abi_encode_returns(value));
        self
    }

    /// Runs a block through the input named `chain`.
    pub fn block(&mut self, block: TestBlock) -> Result<Output> {
        self.block_on("chain", block)
    }

    /// Runs a block through one input of several. Its filters apply as they do on the host.
    pub fn block_on(&mut self, input: &str, block: TestBlock) -> Result<Output> {
        let plugin = self.start();
        let input = position(&plugin, input)?;
        match block.select(&plugin.inputs[input].chain.selection()?)? {
            Some(data) => self.step(plugin, input, Some(block.number), data),
            None => Ok(Output { tables: plugin.tables, records: Vec::new() }),
        }
    }

    /// Runs rows that another plugin wrote for a block.
    pub fn rows<R: Row>(&mut self, input: &str, block: u64, rows: &[R]) -> Result<Output> {
        self.records(input, Some(block), |cx| rows.iter().try_for_each(|row| cx.emit(row)))
    }

    /// Runs deletes that another plugin wrote for a block.
    pub fn deletes<R: Keyed>(&mut self, input: &str, block: u64, keys: &[R::Key]) -> Result<Output> {
        self.records(input, Some(block), |cx| keys.iter().try_for_each(|key| cx.delete::<R>(key)))
    }

    /// Runs one pushed request.
    pub fn push(&mut self, input: &str, objects: &[impl Serialize]) -> Result<Output> {
        self.records(input, None, |cx| objects.iter().try_for_each(|object| cx.emit_json("", object)))
    }

    /// Undoes every step from the first of a block after `kept`, and returns the notices of the `invalidate` hook.
    /// Unlike the host, it does not run the other inputs' later steps again.
    pub fn reorg(&mut self, kept: u64) -> Result<Output> {
        let plugin = self.start();
        let first = self.steps.iter().position(|step| step.block > Some(kept)).unwrap_or(self.steps.len());
        let undone = self.steps.split_off(first);
        let mut records = Vec::new();
        if let Some(&Step { input, writes, .. }) = undone.first() {
            self.host.borrow_mut().roll_back(writes);
            let written = self.steps.iter().filter(|step| !step.records.is_empty()).count() as u64;
            let messages = undone.into_iter().filter(|step| !step.records.is_empty()).zip(written..);
            let void = |(step, sequence): (Step, u64)| wit::Voided {
                sequence,
                block: step.block.map(block_ref),
                records: step.records,
            };
            let voided: Vec<_> = messages.map(void).collect();
            if !voided.is_empty() {
                let event =
                    wit::Invalidation { input, sequence: self.sequence(input), kept: Some(block_ref(kept)), voided };
                self.host.borrow_mut().is_read_only = true;
                let result = plugin.invalidate(&event);
                self.host.borrow_mut().is_read_only = false;
                records = result?;
            }
        }
        Ok(Output { tables: plugin.notices, records })
    }

    /// The lines that the plugin has logged.
    pub fn log(&self) -> Vec<String> {
        self.host.borrow().log.clone()
    }

    fn start(&self) -> Plugin {
        CURRENT.set(self.host.clone());
        param::replace_values(host::params());
        Plugin::new(self.define)
    }

    fn sequence(&self, input: u32) -> u64 {
        self.steps.iter().filter(|step| step.input == input).count() as u64
    }

    fn records(
        &mut self,
        input: &str,
        block: Option<u64>,
        fill: impl Fn(&mut Context<'_>) -> Result,
    ) -> Result<Output> {
        let plugin = self.start();
        let position = position(&plugin, input)?;
        let mut cx = Context::new(&plugin.inputs[position].tables, "", 0);
        fill(&mut cx).map_err(|_| Error::plain(format!("input `{input}` has no handler for these records")))?;
        let data = cx.records;
        self.step(plugin, position, block, data)
    }

    fn step(&mut self, plugin: Plugin, input: usize, block: Option<u64>, data: Vec<u8>) -> Result<Output> {
        let input = input as u32;
        let time = block.or_else(|| self.steps.iter().rev().find_map(|step| step.block)).map_or(0, block::seconds);
        let batch = wit::Batch {
            block: block.map(block_ref),
            time: Timestamp::from_seconds(time as i64).0,
            items: vec![wit::Item { input, sequence: self.sequence(input), data }],
        };
        let writes = self.host.borrow().journal.len();
        let records = plugin.process(&batch).inspect_err(|_| self.host.borrow_mut().roll_back(writes))?;
        self.steps.push(Step { block, input, writes, records: records.clone() });
        Ok(Output { tables: plugin.tables, records })
    }
}

fn position(plugin: &Plugin, input: &str) -> Result<usize> {
    let found = plugin.inputs.iter().position(|declared| declared.name == input);
    found.ok_or_else(|| Error::plain(format!("the plugin has no input `{input}`")))
}

impl Output {
    /// Whether nothing was emitted.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The rows emitted to one table, in order.
    pub fn rows<R: Row>(&self) -> Result<Vec<R>> {
        typed_rows(&self.tables, self.messages())
    }

    /// The keys deleted from one table, in order.
    pub fn deletes<R: Keyed>(&self) -> Result<Vec<R::Key>> {
        let position = self.tables.iter().position(Declared::holds::<R>);
        read(R::table().name, position, self.messages(), |op| op == Op::Delete, R::take_key)
    }

    /// The objects emitted to one JSON table, in order.
    pub fn json<T: DeserializeOwned>(&self, table: &str) -> Result<Vec<T>> {
        json_rows(&self.tables, table, self.messages())
    }

    fn messages(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.records.as_slice())
    }
}

impl std::fmt::Debug for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} records", weir_abi::wire::records(&self.records).count())
    }
}
