//! The schemas of a plugin's streams, from its manifest and its inputs.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use weir_stream::{Coverage, Digest, Order, RECORDS_TYPE, Schema, Stream, Table, Writer};

use super::Pipeline;
use super::executor::{Executor, Target};
use super::merge::Merge;
use crate::{Program, Record};

fn seed(chain_id: &str, tables: &[Table]) -> bytes::Bytes {
    Digest::of([chain_id.as_bytes(), tables.first().map_or(&[][..], |table| table.name.as_bytes())]).to_bytes()
}

/// The first block that the plugin reads of each input. `from` applies to the first chain.
///
/// A lane starts where all of its inputs do, since a step before that would be incomplete.
pub fn start_blocks(inputs: &[Stream], from: Option<u64>) -> Vec<Option<u64>> {
    let schemas: Vec<_> = inputs.iter().map(|stream| stream.status().schema.clone()).collect();
    let merge = Merge::new(&schemas.iter().map(|schema| &**schema).collect::<Vec<_>>());
    let start = |input: usize| {
        let lane = merge.lane(input);
        let firsts = schemas
            .iter()
            .enumerate()
            .filter(|(other, _)| merge.lane(*other) == lane)
            .map(|(_, schema)| schema.first_block());
        firsts.chain(from.filter(|_| lane == merge.main_lane())).max()
    };
    (0..inputs.len()).map(|input| start(input).filter(|_| schemas[input].order() == Order::Block)).collect()
}

/// The schema of a new output stream. If the tables of `replaced` are unchanged they keep
/// their numbers, so that a replay with the same output has the same digests.
pub fn output_schema(declared: &[Table], inputs: &[Stream], from: Option<u64>, replaced: Option<&Schema>) -> Schema {
    let statuses: Vec<_> = inputs.iter().map(Stream::status).collect();
    let merge = Merge::new(&statuses.iter().map(|status| &*status.schema).collect::<Vec<_>>());
    let main = merge.main_lane() as usize;
    let chain_id =
        statuses[main].schema.coverage.as_ref().map(|coverage| coverage.chain_id.clone()).unwrap_or_default();
    let kept = replaced.and_then(|old| old.extended(declared).ok().filter(|new| new.tables.starts_with(&old.tables)));
    let tables = kept.map_or_else(|| declared.to_vec(), |schema| schema.tables);
    Schema {
        payload_type: RECORDS_TYPE.into(),
        seed: seed(&chain_id, &tables),
        tables,
        order: merge.order().into(),
        lane: if merge.order() == Order::Block { statuses[0].schema.lane.clone() } else { bytes::Bytes::new() },
        coverage: start_blocks(inputs, from)[main].map(|first_block| Coverage {
            chain_id,
            first_block,
            ..Coverage::default()
        }),
    }
}

/// The schema of the notices once `declared` are among them. Old notices stay, and so do their tables.
pub fn notices_schema(declared: &[Table], existing: Option<&Writer>) -> Result<Schema> {
    let Some(existing) = existing.map(|writer| &writer.status().schema) else {
        return Ok(Schema {
            payload_type: RECORDS_TYPE.into(),
            tables: declared.to_vec(),
            seed: seed("notices", declared),
            ..Schema::default()
        });
    };
    let dropped = existing.tables.iter().filter(|old| declared.iter().all(|new| new.name != old.name));
    let all: Vec<Table> = declared.iter().chain(dropped).cloned().collect();
    existing.extended(&all).map_err(|reason| {
        anyhow!("among its notices, {reason}; notices are never rewritten, so give that table a new name")
    })
}

pub fn executor(
    version: u32,
    program: Arc<dyn Program>,
    output: &Writer,
    notices: Option<&Writer>,
) -> Result<Executor> {
    let manifest = program.manifest();
    let output = output.status().schema.extended(&manifest.tables).map_err(|reason| anyhow!(reason))?;
    let notices = notices_schema(&manifest.notices, notices)?;
    Ok(Executor::new(version, program, output, notices))
}

impl Pipeline {
    /// Gives the streams the tables and columns that the current version adds.
    pub(crate) fn publish_schemas(&mut self) -> Result<()> {
        self.output.set_schema(self.current.output.schema.clone());
        let schema = &self.current.notices.schema;
        match &mut self.notices {
            Some(notices) => notices.set_schema(schema.clone()),
            None if schema.tables.is_empty() => {}
            none => {
                *none = Some(
                    self.environment.store.create(&Record::notices_of(self.output.stream().name()), schema.clone())?,
                )
            }
        }
        Ok(())
    }

    /// Fits a version that ran in the shadow to the notices that its plugin already has.
    pub(super) fn adopt_notices(&mut self) -> Result<()> {
        let declared = &self.current.manifest().notices;
        self.current.notices = Target::new(notices_schema(declared, self.notices.as_ref())?, declared);
        self.publish_schemas()
    }
}
