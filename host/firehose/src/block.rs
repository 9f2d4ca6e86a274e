//! A block as Firehose describes it, and how that maps to a stream's message.
//!
//! An Ethereum block says its own place, and its view holds its logs. For any other chain
//! the payload is opaque, so the view holds the [`BlockMetadata`].

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message as _;
use prost_types::Timestamp;
use weir_chain::evm::{self, Evm};
use weir_chain::follow::{Body, Header};
use weir_stream::{Chain, MAX_MESSAGE_BYTES, Message, Order, Schema};

use crate::cursor::BlockId;
use crate::pb::Any;
use crate::pb::firehose::BlockMetadata;

/// With no word on finality, Firehose takes a block this far back as final.
pub(crate) const DEFAULT_FINAL_DEPTH: u64 = 200;

const MAX_ID_BYTES: usize = 256;

#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    pub place: BlockMetadata,
    pub payload: Any,
}

/// The hash that a stream keeps for a block's id: its bytes if it is hex, and else its text.
pub(crate) fn hash_of(id: &str) -> Bytes {
    const_hex::decode(id).map_or_else(|_| Bytes::copy_from_slice(id.as_bytes()), Bytes::from)
}

/// The id of a message's block. It needs no payload.
pub(crate) fn id_of(payload_type: &str, message: &Message) -> Result<BlockId> {
    let block = message.mark.block.as_ref().context("the message has no block")?;
    let id = match payload_type {
        evm::PAYLOAD_TYPE => const_hex::encode(&block.hash),
        _ => BlockMetadata::decode(&message.view[..])?.id,
    };
    Ok(BlockId { number: block.number, id })
}

/// Whether a stream has every block of a chain, and each of them whole.
pub(crate) fn has_whole_blocks(schema: &Schema) -> bool {
    let is_sparse = schema.coverage.as_ref().is_some_and(|coverage| coverage.detail == evm::Detail::Logs.as_str());
    schema.order() == Order::Block && !schema.has_records() && !is_sparse
}

impl Block {
    /// An Ethereum block. Without `lib_num` it takes the usual depth as final.
    pub fn ethereum(payload: Bytes, lib_num: Option<u64>) -> Result<Self> {
        let header = evm::header(&payload).context("the payload is not a valid Ethereum block")?;
        let num = header.number.get();
        let place = BlockMetadata {
            num,
            id: const_hex::encode(header.hash),
            parent_num: num.saturating_sub(1),
            parent_id: const_hex::encode(header.parent_hash),
            lib_num: lib_num.unwrap_or(num.saturating_sub(DEFAULT_FINAL_DEPTH)).min(num),
            time: Some(Timestamp { seconds: header.timestamp.get() as i64, nanos: 0 }),
        };
        Ok(Self { place, payload: Any::new(evm::PAYLOAD_TYPE, payload) })
    }

    /// The block of a message that was read with its payload.
    pub(crate) fn of_message(payload_type: &str, message: &Message) -> Result<Self> {
        if payload_type == evm::PAYLOAD_TYPE {
            return Self::ethereum(message.payload.clone(), None);
        }
        ensure!(!message.view.is_empty(), "the stream does not record its blocks' parents");
        let place = BlockMetadata::decode(&message.view[..])?;
        Ok(Self { place, payload: Any::new(payload_type, message.payload.clone()) })
    }

    /// Checks the block, and makes what the fork tree takes.
    pub fn into_parts(self) -> Result<(Header, Body)> {
        let Self { mut place, payload } = self;
        let size = payload.value.len();
        ensure!(size <= MAX_MESSAGE_BYTES, "the block has {size} bytes, over the limit of {MAX_MESSAGE_BYTES}");
        ensure!(place.num < i64::MAX as u64, "the block's number {} is out of range", place.num);
        ensure!(
            !place.id.is_empty() && place.id.len().max(place.parent_id.len()) <= MAX_ID_BYTES,
            "block {} has no id, or one of over {MAX_ID_BYTES} bytes",
            place.num
        );
        let view = if payload.type_name() == evm::PAYLOAD_TYPE {
            let own = Self::ethereum(payload.value.clone(), None)?.place;
            let agrees = |outer: &str, inner: &str| significant(outer).eq_ignore_ascii_case(significant(inner));
            ensure!(
                place.num == own.num && agrees(&place.id, &own.id) && agrees(&place.parent_id, &own.parent_id),
                "it is announced as block {} ({}, after {}), but the payload is block {} ({}, after {})",
                place.num,
                place.id,
                place.parent_id,
                own.num,
                own.id,
                own.parent_id
            );
            // Racing sources must agree on these to the byte.
            (place.id, place.parent_id, place.time) = (own.id, own.parent_id, own.time);
            Evm.view(&payload.value)?
        } else {
            place.encode_to_vec().into()
        };
        ensure!(place.id != place.parent_id, "block {} is its own parent", place.num);
        let Timestamp { seconds, nanos } = place.time.unwrap_or_default();
        let header = Header {
            number: place.num,
            hash: hash_of(&place.id),
            parent: hash_of(&place.parent_id),
            parent_number: place.parent_num.min(place.num.saturating_sub(1)),
            time: seconds.saturating_mul(1_000_000).saturating_add((nanos / 1000).into()),
            final_number: Some(place.lib_num.min(place.num)),
        };
        Ok((header, Body { payload: payload.value, view }))
    }
}

fn significant(hex: &str) -> &str {
    hex.trim_start_matches("0x").trim_start_matches('0')
}
