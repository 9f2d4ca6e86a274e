//! Writing another node's events into a stream, with the place to go on from.

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weir_client::{Batch, EventKind};
use weir_firehose::forked;
use weir_stream::{Area, Chain, Digest, Message, Schema, Space, Store, Txn, Writer};

use super::narrowed;

const PLACE: &[u8] = b"upstream";

/// Where the copy stands in the original. It is committed with the messages.
#[derive(Default, Serialize, Deserialize)]
pub struct Place {
    pub cursor: Option<String>,
    /// The original's sequence of the copy's first message.
    pub offset: u64,
}

impl Place {
    pub fn read(store: &Store, space: Space) -> Result<Self> {
        Ok(store
            .get(Area::Meta, &space.key(PLACE))?
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose()?
            .unwrap_or_default())
    }

    pub fn stage(&self, space: Space, txn: &mut Txn) -> Result<()> {
        txn.put(Area::Meta, space.key(PLACE), serde_json::to_vec(self)?);
        Ok(())
    }

    pub fn commit(&self, space: Space, writer: &mut Writer, mut txn: Txn) -> Result<()> {
        writer.stage(&mut txn)?;
        self.stage(space, &mut txn)?;
        Ok(txn.commit()?)
    }
}

pub struct Copy {
    pub writer: Writer,
    pub chain: Option<Arc<dyn Chain>>,
    pub place: Place,
    pub from: Option<u64>,
}

impl Copy {
    /// Commits all of the batch, or none of it.
    pub fn apply(&mut self, batch: Batch, space: Space) -> Result<()> {
        // A new schema comes before the cut that makes room for it.
        let (mut announced, mut txn) = (None, self.writer.stream().store().begin());
        for event in batch.events {
            match event.kind {
                EventKind::Schema(schema) => announced = Some(schema),
                EventKind::Invalidate(cut) if cut.below_final => {
                    self.writer.rewind(self.own(cut.sequence), &cut.kept)?
                }
                EventKind::Invalidate(cut) => {
                    let sequence = self.own(cut.sequence);
                    forked::cut(&mut self.writer, sequence, &cut.kept, &mut txn)?
                }
                EventKind::Data { message, .. } => {
                    self.adopt(announced.take())?;
                    self.append(message)?;
                }
                EventKind::Heartbeat(progress) => self.writer.advance(&progress),
                EventKind::Finalize { position, mark } => self.writer.finalize(self.own(position), &mark)?,
            }
            // Without a message, a cursor could lie before the block that the copy starts at.
            let has_started = self.from.is_none() || self.writer.status().length > 0;
            self.place.cursor = Some(event.cursor).filter(|cursor| has_started && !cursor.is_empty());
        }
        self.adopt(announced)?;
        self.writer.inherit(batch.roots);
        if self.writer.is_changed() { self.place.commit(space, &mut self.writer, txn) } else { Ok(()) }
    }

    fn own(&self, sequence: u64) -> u64 {
        sequence.saturating_sub(self.place.offset)
    }

    fn adopt(&mut self, schema: Option<Arc<Schema>>) -> Result<()> {
        let Some(schema) = schema else { return Ok(()) };
        let status = self.writer.status();
        // Each replica has a lane of its own, for the same blocks.
        let schema = Schema { lane: status.schema.lane.clone(), ..narrowed(Arc::unwrap_or_clone(schema), self.from) };
        weir_stream::check_tables(&schema.tables)
            .map_err(|reason| anyhow!("the server's schema is not valid: {reason}"))?;
        ensure!(
            schema.payload_type == status.schema.payload_type
                && (status.length == 0 || schema.can_read(&status.schema)),
            "the upstream stream's schema no longer fits the messages copied from it\nhelp: remove this source, and add it again"
        );
        self.writer.set_schema(schema);
        Ok(())
    }

    fn append(&mut self, message: Message) -> Result<()> {
        if message.mark.number() < self.from {
            return Ok(());
        }
        let status = self.writer.status();
        if self.from.is_some() && status.length == 0 {
            self.place.offset = message.sequence;
        }
        let Message { sequence, mark, digest, payload, .. } = message;
        ensure!(
            sequence == self.place.offset + status.length,
            "the server sent sequence {sequence} where {} was due",
            self.place.offset + status.length
        );
        if status.schema.has_records() {
            weir_stream::check_records(&status.schema.tables, &payload)
                .with_context(|| format!("message {sequence} is not valid"))?;
        }
        let view = self
            .chain
            .as_ref()
            .map(|chain| chain.view(&payload))
            .transpose()
            .with_context(|| format!("message {sequence} is not a valid block"))?;
        self.writer.append(mark, payload, view.unwrap_or_else(Bytes::new))?;
        ensure!(
            self.from.is_some() || [Digest::default(), self.writer.status().digest].contains(&digest),
            "message {sequence} does not follow from those copied before it\nhelp: `weir source rewind` to an earlier block, or add the source again"
        );
        Ok(())
    }
}
