//! A stream's blocks by number and id, which is how Firehose names them.

use anyhow::Result;
use weir_chain::evm;
use weir_stream::{Message, Parts, Stream};

use crate::block::{hash_of, id_of};
use crate::cursor::BlockId;
use crate::{Block, forked};

pub struct Blocks {
    pub stream: Stream,
    pub payload_type: String,
}

pub fn has_id(message: &Message, id: &str) -> bool {
    message.mark.block.as_ref().is_some_and(|block| block.hash == hash_of(id))
}

impl Blocks {
    pub fn new(stream: Stream) -> Self {
        Self { payload_type: stream.status().schema.payload_type.clone(), stream }
    }

    pub fn open(&self, message: Message) -> Result<Block> {
        Block::of_message(&self.payload_type, &message)
    }

    pub fn id_at(&self, sequence: u64) -> Result<Option<BlockId>> {
        self.stream.message(sequence, Parts::View)?.map(|message| id_of(&self.payload_type, &message)).transpose()
    }

    pub fn final_number(&self) -> u64 {
        let status = self.stream.status();
        status.finality.mark.number().unwrap_or(status.schema.first_block().saturating_sub(1))
    }

    /// The last canonical block at or below a height, without its payload.
    pub fn at_or_below(&self, number: u64) -> Result<Option<Message>> {
        let status = self.stream.status();
        // Unless the chain skips heights, a block's number gives its sequence.
        if let Some(guess) = number.checked_sub(status.schema.first_block()).filter(|guess| *guess >= status.first)
            && let Some(message) = self.stream.message(guess, Parts::View)?
            && message.mark.number() == Some(number)
        {
            return Ok(Some(message));
        }
        let above = self.stream.seek_block(number.saturating_add(1))?;
        Ok(if above > status.first { self.stream.message(above - 1, Parts::View)? } else { None })
    }

    /// The canonical block at a height; or with an id, that block even if it was forked.
    pub fn find(&self, number: u64, id: Option<&str>) -> Result<Option<Message>> {
        let id = id.map(|id| if self.payload_type == evm::PAYLOAD_TYPE { id.to_ascii_lowercase() } else { id.into() });
        let fits = |it: &Message| it.mark.number() == Some(number) && id.as_ref().is_none_or(|id| has_id(it, id));
        let canonical = self.at_or_below(number)?.filter(fits);
        let canonical = canonical.map(|found| self.stream.message(found.sequence, Parts::All)).transpose()?;
        match (canonical.flatten().filter(fits), &id) {
            (None, Some(id)) => Ok(forked::find(&self.stream, &hash_of(id))?.filter(fits)),
            (found, _) => Ok(found),
        }
    }
}
