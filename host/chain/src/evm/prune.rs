//! Blocks for clients. Fields are dropped on the wire, so that those newer than weir survive.

use anyhow::{Context, Result};
use buffa::Message as _;
use bytes::Bytes;
use weir_abi::evm::{Log, View};
use weir_abi::wire::{Field, Fields, Malformed, put_field};

use super::matcher::Matcher;
use super::pb::{Matches, TransactionMatch};
use super::{model, wire};

/// The block with only the transactions that have a match, each of them whole.
pub fn prune(payload: &[u8], matcher: &Matcher) -> Result<(Bytes, Matches)> {
    let mut matches = Matches::default();
    let pruned = retain(payload, |number, field| {
        let (wire::BLOCK_TRANSACTIONS, Field::Bytes(raw)) = (number, field) else { return Ok(true) };
        let transaction = wire::Transaction::parse(raw)?;
        let found = TransactionMatch {
            index: transaction.index as u32,
            transaction: matcher.transaction(&transaction),
            logs: matcher.logs(&transaction).map(|log| Ok(log?.0)).collect::<Result<_, _>>()?,
            calls: matcher.calls(&transaction).map(|call| Ok(call?.0)).collect::<Result<_, _>>()?,
        };
        let is_kept = matcher.changes || found.transaction || !found.logs.is_empty() || !found.calls.is_empty();
        matches.transactions.extend(is_kept.then_some(found));
        Ok(is_kept)
    })?;
    Ok((pruned, matches))
}

/// The block's version, hash, number, size and header.
pub fn header_only(payload: &[u8]) -> Result<Bytes> {
    Ok(retain(payload, |number, _| Ok(number <= wire::BLOCK_HEADER))?)
}

fn retain(message: &[u8], mut keep: impl FnMut(u32, Field<'_>) -> Result<bool, Malformed>) -> Result<Bytes, Malformed> {
    let mut out = Vec::new();
    for field in Fields(message) {
        let (number, value) = field?;
        if keep(number, value)? {
            put_field(&mut out, number, value);
        }
    }
    Ok(out.into())
}

/// A block with what a `logs` stream knows: number, hash, time, and logs under their transactions' hashes.
pub fn payload_of_view(view: &[u8]) -> Result<Bytes> {
    let build = || {
        let view = View::new(view)?;
        let (number, hash) = (view.header.number.get(), view.header.hash.to_vec());
        let mut block = model::Block { ver: 4, number, hash: hash.clone(), ..Default::default() };
        block.detail_level = model::block::DetailLevel::DETAILLEVEL_BASE.into();
        let header = block.header.get_or_insert_default();
        (header.number, header.hash) = (number, hash);
        header.timestamp.get_or_insert_default().seconds = view.header.timestamp.get() as i64;
        let place = |log: &Log| (log.transaction_index.get(), log.transaction_hash);
        for logs in view.rows::<Log>()?.chunk_by(|a, b| place(a) == place(b)) {
            let (index, hash) = place(&logs[0]);
            let mut transaction = model::TransactionTrace { index, hash: hash.to_vec(), ..Default::default() };
            for log in logs {
                transaction.receipt.get_or_insert_default().logs.push(model::Log {
                    address: log.address.to_vec(),
                    topics: log.topics.iter().take(log.topic_count.into()).map(Vec::from).collect(),
                    data: view.heap(log.data)?.to_vec(),
                    block_index: log.index.get(),
                    ..Default::default()
                });
            }
            block.transaction_traces.push(transaction);
        }
        Some(block.encode_to_bytes())
    };
    build().context(super::filter::BAD_VIEW)
}
