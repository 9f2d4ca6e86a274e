//! Blocks that a reorg removed, kept so that a client can fetch them, and undo them whole.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use prost::Message as _;
use weir_chain::follow::OnForked;
use weir_stream::{Area, Digest, Mark, Message, Parts, Store, Stream, Txn, Writer};

/// A forked block is kept until the final block is this far past it.
const KEPT_BLOCKS: u64 = 50_000;

/// Lies in [`Area::Blob`] under its hash. A key of number and hash in [`Area::Meta`] orders them for expiry.
#[derive(prost::Message)]
struct Stored {
    #[prost(message, required, tag = "1")]
    mark: Mark,
    #[prost(bytes = "bytes", tag = "2")]
    payload: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    view: Bytes,
}

fn key(stream: &str, suffix: &[u8]) -> Vec<u8> {
    [b"forked/", stream.as_bytes(), b"/", suffix].concat()
}

/// Keeps the forked blocks of the stream with this name, in the commit that cuts them.
pub fn keeper(stream: &str) -> OnForked {
    let stream = stream.to_owned();
    Arc::new(move |message, txn| {
        let Message { mark, payload, view, .. } = message.clone();
        // A stream of logs has no whole blocks to serve.
        if let Some(block) = mark.block.clone().filter(|_| !payload.is_empty()) {
            txn.put(Area::Blob, key(&stream, &block.hash), Stored { mark, payload, view }.encode_to_vec());
            txn.put(Area::Meta, key(&stream, &[&block.number.to_be_bytes()[..], &block.hash].concat()), block.hash);
        }
        Ok(())
    })
}

/// [`Writer::cut`], for a writer with no fork tree. The blocks that it removes are kept by `txn`.
pub fn cut(writer: &mut Writer, sequence: u64, kept: &Mark, txn: &mut Txn) -> Result<()> {
    let (status, keep) = (writer.status(), keeper(writer.stream().name()));
    if crate::block::has_whole_blocks(&status.schema) {
        for forked in sequence.max(status.finality.position)..status.length {
            keep(&writer.message(forked, Parts::All)?, txn)?;
        }
    }
    Ok(writer.cut(sequence, kept)?)
}

/// The message has no sequence or digest, as it is not part of the stream.
pub(crate) fn find(stream: &Stream, hash: &[u8]) -> Result<Option<Message>> {
    // A client may send any length, and the store's keys are bounded.
    let stored = stream.store().get(Area::Blob, &key(stream.name(), &hash[..hash.len().min(1024)]))?;
    let Some(Stored { mark, payload, view }) = stored.map(Stored::decode).transpose()? else { return Ok(None) };
    Ok(Some(Message { sequence: 0, mark, digest: Digest::default(), payload, view }))
}

pub(crate) fn expire(stream: &Stream) -> Result<()> {
    let status = stream.status();
    let mut oldest = status.finality.mark.number().unwrap_or(0).saturating_sub(KEPT_BLOCKS);
    // No reader can go on from below what pruning has left. If it has just moved again, the next call will do.
    if status.first > 0
        && let Ok(Some(first)) = stream.message(status.first, Parts::View)
    {
        oldest = oldest.max(first.mark.number().unwrap_or(0));
    }
    delete_below(stream.store(), stream.name(), oldest)
}

pub(crate) fn delete_below(store: &Store, stream: &str, number: u64) -> Result<()> {
    let (prefix, mut txn) = (key(stream, &[]), store.begin());
    for entry in store.scan(Area::Meta, &prefix) {
        let (listed, hash) = entry?;
        if u64::from_be_bytes(*listed[prefix.len()..].first_chunk().context("a forked block has no number")?) >= number
        {
            break;
        }
        txn.delete(Area::Blob, key(stream, &hash));
        txn.delete(Area::Meta, listed);
    }
    Ok(txn.commit()?)
}
