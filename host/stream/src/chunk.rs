//! How messages are laid out in the store: many to a value, since fjall's cost is per key.
//!
//! A chunk is a format byte and then messages, each
//! `sequence | mark | digest | has view | view, or else payload`.
//! The payload of a message with a view lies apart, so that reading views never loads it.

use bytes::Bytes;
use weir_abi::wire::{Malformed, put_bytes, put_varint, take_bytes, take_varint, unzigzag, zigzag};

use crate::{BlockRef, Digest, Mark, Message};

const FORMAT: u8 = 1;

/// A chunk is closed once it has this many bytes.
const TARGET_BYTES: usize = 128 << 10;

pub(crate) fn put_mark(out: &mut Vec<u8>, mark: &Mark) {
    put_varint(out, zigzag(mark.time));
    out.push(mark.block.is_some().into());
    if let Some(block) = &mark.block {
        put_varint(out, block.number);
    }
}

pub(crate) fn take_mark(bytes: &mut &[u8]) -> Result<Mark, Malformed> {
    let time = unzigzag(take_varint(bytes)?);
    let block = match take_varint(bytes)? {
        0 => None,
        _ => Some(BlockRef { number: take_varint(bytes)?, hash: Bytes::new() }),
    };
    Ok(Mark { block, time })
}

pub(crate) fn take_array<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (array, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
    *bytes = rest;
    Ok(*array)
}

fn inline(message: &Message) -> &Bytes {
    if message.view.is_empty() { &message.payload } else { &message.view }
}

/// Encodes consecutive messages. Each chunk comes with its last sequence, which is its key.
pub(crate) fn encode(mut messages: &[Message]) -> Vec<(u64, Vec<u8>)> {
    let mut chunks = Vec::new();
    while !messages.is_empty() {
        let (mut count, mut size) = (0, 1);
        while count < messages.len() && size < TARGET_BYTES {
            size += inline(&messages[count]).len() + 80;
            count += 1;
        }
        let mut out = Vec::with_capacity(size);
        out.push(FORMAT);
        for message in &messages[..count] {
            put_varint(&mut out, message.sequence);
            put_mark(&mut out, &message.mark);
            if let Some(block) = &message.mark.block {
                put_bytes(&mut out, &block.hash);
            }
            out.extend_from_slice(&message.digest.0);
            out.push((!message.view.is_empty()).into());
            put_bytes(&mut out, inline(message));
        }
        chunks.push((messages[count - 1].sequence, out));
        messages = &messages[count..];
    }
    chunks
}

/// The messages share the chunk's memory.
pub(crate) fn decode(chunk: &Bytes) -> Result<Vec<Message>, Malformed> {
    let mut rest = chunk.strip_prefix(&[FORMAT]).ok_or(Malformed)?;
    let mut messages = Vec::new();
    while !rest.is_empty() {
        let sequence = take_varint(&mut rest)?;
        let mut mark = take_mark(&mut rest)?;
        if let Some(block) = &mut mark.block {
            block.hash = chunk.slice_ref(take_bytes(&mut rest)?);
        }
        let digest = Digest(take_array(&mut rest)?);
        let has_view = take_varint(&mut rest)? != 0;
        let body = chunk.slice_ref(take_bytes(&mut rest)?);
        let (payload, view) = if has_view { (Bytes::new(), body) } else { (body, Bytes::new()) };
        messages.push(Message { sequence, mark, digest, payload, view });
    }
    Ok(messages)
}
