//! What a plugin declares.

use std::fmt::Display;
use std::str::FromStr;

use crate::place::{self, Place};
use crate::row::{Declared, Row};
use crate::{Context, Error, Input, Invalidation, Param, Result, Timestamp, param, wit};

type Hook = Box<dyn Fn(&Invalidation<'_>, &mut Context<'_>) -> Result>;
type Check = Box<dyn Fn() -> Result>;

/// A plugin's tables, inputs, params and hooks. The function under [`#[plugin]`](macro@crate::plugin) fills it in.
pub struct Plugin {
    pub(crate) inputs: Vec<Input>,
    pub(crate) tables: Vec<Declared>,
    pub(crate) notices: Vec<Declared>,
    params: Vec<(&'static str, Check)>,
    hook: Option<Hook>,
    start_block: Option<u64>,
    state_version: u32,
    reuse_instance: bool,
    uses_eth_call: bool,
}

impl Plugin {
    /// Declares a table that handlers [`emit`](Context::emit) to.
    pub fn table<R: Row>(&mut self) -> &mut Self {
        self.tables.push(Declared::Typed(R::table()));
        self
    }

    /// Declares a table of JSON objects with no fixed columns, for [`emit_json`](Context::emit_json).
    pub fn json_table(&mut self, name: &'static str) -> &mut Self {
        self.tables.push(Declared::Json(name));
        self
    }

    /// The input named `chain`, for a plugin that reads one chain.
    pub fn chain(&mut self) -> &mut Input {
        self.input("chain")
    }

    /// The input of this name, declared at first use. `--input` gives streams to inputs in that order.
    pub fn input(&mut self, name: &'static str) -> &mut Input {
        let position = self.inputs.iter().position(|input| input.name == name).unwrap_or_else(|| {
            self.inputs.push(Input::new(name));
            self.inputs.len() - 1
        });
        &mut self.inputs[position]
    }

    /// Declares a param that must be given. A missing, bad or undeclared param is refused at load.
    pub fn param<T: FromStr<Err: Display> + 'static>(&mut self, name: &'static str) -> Param<T> {
        self.declare(Param { name, parse: param::required })
    }

    /// Declares a param that may be left out.
    pub fn optional_param<T: FromStr<Err: Display> + 'static>(&mut self, name: &'static str) -> Param<Option<T>> {
        self.declare(Param { name, parse: param::optional })
    }

    /// Declares a param of values separated by commas or spaces. Left out, it is an empty list.
    pub fn list_param<T: FromStr<Err: Display> + 'static>(&mut self, name: &'static str) -> Param<Vec<T>> {
        self.declare(Param { name, parse: param::list })
    }

    fn declare<T: 'static>(&mut self, param: Param<T>) -> Param<T> {
        self.params.push((param.name, Box::new(move || param.get().map(drop))));
        param
    }

    /// Declares a table that the [`on_invalidate`](Self::on_invalidate) hook emits to.
    pub fn notice<R: Row>(&mut self) -> &mut Self {
        self.notices.push(Declared::Typed(R::table()));
        self
    }

    /// Runs after a reorg has removed rows of this plugin. State and rows are already rolled back.
    ///
    /// The hook may read state, and emit [notices](Self::notice) to the stream `NAME.notices`, which no reorg cuts.
    /// A long rollback makes several calls.
    pub fn on_invalidate(&mut self, hook: impl Fn(&Invalidation<'_>, &mut Context<'_>) -> Result + 'static) {
        self.hook = Some(Box::new(hook));
    }

    /// The first block to read, unless `--from` says otherwise.
    pub fn start_block(&mut self, number: u64) -> &mut Self {
        self.start_block = Some(number);
        self
    }

    /// Raise this from 0 when the types in state change. A hot swap is then refused, and needs `--replay`.
    pub fn state_version(&mut self, version: u32) -> &mut Self {
        self.state_version = version;
        self
    }

    /// Claims that no step depends on what an earlier one left in memory, so that costly set-up may be kept in a
    /// `static`. `weir plugin test` checks the claim.
    pub fn reuse_instance(&mut self) -> &mut Self {
        self.reuse_instance = true;
        self
    }

    /// Declares that handlers use [`eth_call`](crate::eth_call), which must then be granted at load.
    pub fn uses_eth_call(&mut self) -> &mut Self {
        self.uses_eth_call = true;
        self
    }

    #[inline]
    pub(crate) fn new(define: fn(&mut Self)) -> Self {
        let mut plugin = Self {
            inputs: Vec::new(),
            tables: Vec::new(),
            notices: Vec::new(),
            params: Vec::new(),
            hook: None,
            start_block: None,
            state_version: 0,
            reuse_instance: false,
            uses_eth_call: false,
        };
        place::enter(Place::Step);
        define(&mut plugin);
        plugin
    }

    pub(crate) fn describe(&self, name: &str, version: &str, params: Vec<(String, String)>) -> Result<wit::Manifest> {
        let known: Vec<&str> = self.params.iter().map(|(name, _)| *name).collect();
        if let Some((unknown, _)) = params.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(Error::plain(format!("there is no param `{unknown}`\nhelp: this plugin takes {known}")));
        }
        param::replace_values(params);
        self.params.iter().try_for_each(|(_, check)| check())?;
        if self.hook.is_some() == self.notices.is_empty() {
            return Err(Error::plain("`on_invalidate` and `notice` only work together\nhelp: call both, or neither"));
        }
        let to_wit = |tables: &[Declared]| tables.iter().map(|table| table.to_wit()).collect();
        Ok(wit::Manifest {
            name: name.replace('-', "_"),
            version: version.into(),
            inputs: self.inputs.iter().map(Input::describe).collect::<Result<_>>()?,
            start_block: self.start_block,
            tables: to_wit(&self.tables),
            notices: to_wit(&self.notices),
            state_version: self.state_version,
            reuse_instance: self.reuse_instance,
            uses_eth_call: self.uses_eth_call,
        })
    }

    pub(crate) fn process(&self, batch: &wit::Batch) -> Result<Vec<u8>> {
        // Output is seldom larger than input, and capacity that stays untouched is free.
        let mut cx = Context::new(&self.tables, "table", batch.items.iter().map(|item| item.data.len()).sum());
        cx.block_number = batch.block.as_ref().map(|block| block.number);
        cx.time = Timestamp(batch.time);
        for item in &batch.items {
            self.inputs[item.input as usize].process(item, &mut cx)?;
        }
        Ok(cx.records)
    }

    pub(crate) fn invalidate(&self, event: &wit::Invalidation) -> Result<Vec<u8>> {
        let mut cx = Context::new(&self.notices, "notice", 0);
        cx.block_number = event.kept.as_ref().map(|block| block.number);
        if let Some(hook) = &self.hook {
            hook(&Invalidation { event, plugin: self }, &mut cx)?;
        }
        Ok(cx.records)
    }
}
