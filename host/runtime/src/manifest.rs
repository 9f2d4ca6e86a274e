//! What a plugin says of itself, and whether a stream or another version fits that.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use weir_stream::json::describe_table;
use weir_stream::{Chain, Filter, Message, Parts, Projection, Schema, Table, check_sizes, check_tables};

const MAX_INPUTS: usize = 64;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Manifest {
    pub name: String,
    pub version: String,
    pub inputs: Vec<Input>,
    pub start_block: Option<u64>,
    pub tables: Vec<Table>,
    pub notices: Vec<Table>,
    pub state_version: u32,
    pub reuse_instance: bool,
    pub uses_eth_call: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Input {
    pub name: String,
    pub kind: InputKind,
}

#[derive(Debug, Clone, PartialEq)]
pub enum InputKind {
    Chain { payload_type: String, filter: Option<String> },
    Rows(Vec<Table>),
}

impl Manifest {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.name.len().max(self.version.len()) <= 255, "its name or version has more than 255 bytes");
        ensure!((1..=MAX_INPUTS).contains(&self.inputs.len()), "it must have 1 to {MAX_INPUTS} inputs");
        self.inputs.iter().try_for_each(Input::check)?;
        check_tables(&self.tables).map_err(|reason| anyhow!(reason))?;
        check_tables(&self.notices).map_err(|reason| anyhow!("among its notices, {reason}"))
    }

    /// Why a running plugin with this manifest cannot be swapped for `new`, if it cannot.
    pub(crate) fn check_swap(&self, new: &Self, chains: &[Arc<dyn Chain>]) -> Result<()> {
        ensure!(
            new.state_version == self.state_version,
            "it expects state version {}, but the stored state is version {}",
            new.state_version,
            self.state_version
        );
        ensure!(
            new.inputs.len() == self.inputs.len(),
            "it has {} inputs instead of {}",
            new.inputs.len(),
            self.inputs.len()
        );
        for (old, new) in self.inputs.iter().zip(&new.inputs) {
            ensure!(
                old.canonical(chains)? == new.canonical(chains)?,
                "the filter or the tables of input `{}` changed",
                new.name
            );
        }
        Ok(())
    }

    pub fn describe(&self) -> serde_json::Value {
        let tables = |tables: &[Table]| tables.iter().map(describe_table).collect::<Vec<_>>();
        let inputs = self.inputs.iter().map(|input| match &input.kind {
            InputKind::Chain { payload_type, filter } => {
                let filter = filter.as_ref().and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
                json!({"name": input.name, "payload_type": payload_type, "filter": filter})
            }
            InputKind::Rows(wanted) => json!({"name": input.name, "tables": tables(wanted)}),
        });
        json!({
            "name": self.name,
            "version": self.version,
            "inputs": inputs.collect::<Vec<_>>(),
            "start_block": self.start_block,
            "tables": tables(&self.tables),
            "notices": tables(&self.notices),
            "state_version": self.state_version,
            "reuse_instance": self.reuse_instance,
            "uses_eth_call": self.uses_eth_call,
        })
    }
}

fn chain_of<'a>(chains: &'a [Arc<dyn Chain>], payload_type: &str) -> Result<&'a Arc<dyn Chain>> {
    let chain = chains.iter().find(|chain| chain.payload_type() == payload_type);
    chain.with_context(|| {
        format!("weir has no filters for `{payload_type}`\nhelp: leave the filter out, to get each payload as bytes")
    })
}

impl Input {
    fn check(&self) -> Result<()> {
        ensure!(self.name.len() <= 255, "an input's name has more than 255 bytes");
        match &self.kind {
            InputKind::Chain { payload_type, .. } => {
                ensure!(payload_type.len() <= 255, "a payload type has more than 255 bytes");
            }
            InputKind::Rows(wanted) => {
                check_sizes(wanted).map_err(|reason| anyhow!("in input `{}`, {reason}", self.name))?;
            }
        }
        Ok(())
    }

    /// The filter that turns messages of `stream` into this input's data, in their views.
    /// It fails with the reason if the stream does not fit.
    pub fn filter(&self, stream: &Schema, chains: &[Arc<dyn Chain>]) -> Result<Arc<dyn Filter>> {
        match &self.kind {
            InputKind::Chain { payload_type, .. } if *payload_type != stream.payload_type => {
                bail!("it holds `{}`, not `{payload_type}`", stream.payload_type)
            }
            InputKind::Chain { payload_type, filter: Some(json) } => {
                chain_of(chains, payload_type)?.plugin_filter(json, stream)
            }
            InputKind::Chain { filter: None, .. } => {
                let is_partial = stream.coverage.as_ref().is_some_and(|coverage| coverage.detail == "logs");
                ensure!(!is_partial, "it holds only logs, not whole blocks\nhelp: add a source with --detail full");
                Ok(Arc::new(WholePayload))
            }
            InputKind::Rows(_) if !stream.has_records() => bail!("it holds blocks, not rows"),
            InputKind::Rows(wanted) => {
                Ok(Arc::new(Projection::for_reader(&stream.tables, wanted).map_err(|reason| anyhow!(reason))?))
            }
        }
    }

    fn canonical(&self, chains: &[Arc<dyn Chain>]) -> Result<InputKind> {
        let mut kind = self.kind.clone();
        if let InputKind::Chain { payload_type, filter: Some(json) } = &mut kind {
            *json = chain_of(chains, payload_type)?.canonical_filter(json)?;
        }
        Ok(kind)
    }
}

struct WholePayload;

impl Filter for WholePayload {
    fn parts(&self) -> Parts {
        Parts::All
    }

    fn apply(&self, message: &mut Message) -> Result<bool> {
        message.view = std::mem::take(&mut message.payload);
        Ok(true)
    }
}
