//! Turns an encoded block into the flat rows of [`weir_abi::evm`].

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use weir_abi::evm::{Builder, Call, Header, Log, NO_ROW, Optional, Transaction};
use zerocopy::FromZeros;

use super::changes::Changes;
use super::matcher::Matcher;
use super::wire::{self, fixed, word};

/// Transactions and logs. Two bytes of protobuf can make a row of two hundred.
const MAX_ROWS: u32 = 1_000_000;

/// The header and every receipt log.
pub fn stored_view(payload: &[u8]) -> Result<Bytes> {
    let build = || {
        let header = header(payload)?;
        let mut builder = Builder::default();
        let mut rows = 0;
        let mut count = || {
            rows += 1;
            ensure!(rows <= MAX_ROWS, "it has more than the limit of {MAX_ROWS} transactions and logs");
            Ok(())
        };
        for transaction in wire::transactions(payload) {
            let transaction = transaction?;
            count()?;
            for log in transaction.logs() {
                let log = log?;
                count()?;
                let row = Log { data: builder.store(log.data), ..log_row(&log, &transaction)? };
                builder.push(&row);
            }
        }
        anyhow::Ok(builder.finish(header).into())
    };
    build().context("the payload is not a valid Ethereum block")
}

/// The rows that match, or `None` if the block does not pass.
pub fn matching(payload: &[u8], matcher: &Matcher) -> Result<Option<Bytes>> {
    let mut builder = Builder::default();
    let mut changes = Changes::default();
    for transaction in wire::transactions(payload) {
        let transaction = transaction?;
        let matched = matcher.transaction(&transaction);
        let mut row = None;
        let mut own_row = |builder: &mut Builder| match row {
            Some(row) => anyhow::Ok(row),
            None => push_transaction(builder, &transaction, matched).map(|number| *row.insert(number)),
        };
        if matched {
            own_row(&mut builder)?;
        }
        for log in matcher.logs(&transaction) {
            let (_, log) = log?;
            let transaction_row = if matcher.log_transactions || matched { own_row(&mut builder)? } else { NO_ROW };
            let (data, transaction_row) = (builder.store(log.data), transaction_row.into());
            builder.push(&Log { data, transaction_row, ..log_row(&log, &transaction)? });
        }
        for call in matcher.calls(&transaction) {
            let transaction_row = own_row(&mut builder)?;
            push_call(&mut builder, &call?.1, transaction_row)?;
        }
        if matcher.changes {
            changes.add_transaction(&transaction, own_row(&mut builder)?)?;
        }
    }
    if matcher.changes {
        changes.add_block(payload)?;
        changes.push(&mut builder);
    }
    if builder.is_empty() && !matcher.every_block {
        return Ok(None);
    }
    Ok(Some(builder.finish(header(payload)?).into()))
}

/// A block's own fields. The row's version and offsets are zero.
pub fn header(payload: &[u8]) -> Result<Header> {
    let block = wire::Block::parse(payload)?;
    let header = wire::Header::parse(block.header.context("it has no header")?)?;
    Ok(Header {
        number: block.number.into(),
        timestamp: wire::Timestamp::parse(header.timestamp)?.seconds.into(),
        hash: fixed(block.hash)?,
        parent_hash: fixed(header.parent_hash)?,
        coinbase: fixed(header.coinbase)?,
        gas_used: header.gas_used.into(),
        gas_limit: header.gas_limit.into(),
        base_fee: optional_word(header.base_fee)?,
        ..Header::new_zeroed()
    })
}

fn optional_word(big_int: Option<&[u8]>) -> Result<Optional<[u8; 32]>> {
    Ok(Optional::new(big_int.map(word).transpose()?))
}

/// All of a log's row but its data.
#[inline]
fn log_row(log: &wire::Log<'_>, transaction: &wire::Transaction<'_>) -> Result<Log> {
    let mut topics = [[0; 32]; 4];
    for (slot, topic) in topics.iter_mut().zip(log.topics.as_slice()) {
        *slot = fixed(topic)?;
    }
    Ok(Log {
        address: fixed(log.address)?,
        topic_count: log.topics.as_slice().len() as u8,
        topics,
        data: FromZeros::new_zeroed(),
        index: (log.block_index as u32).into(),
        transaction_index: (transaction.index as u32).into(),
        transaction_hash: fixed(transaction.hash)?,
        transaction_row: NO_ROW.into(),
    })
}

fn push_transaction(builder: &mut Builder, transaction: &wire::Transaction<'_>, matched: bool) -> Result<u32> {
    let row = Transaction {
        hash: fixed(transaction.hash)?,
        index: (transaction.index as u32).into(),
        kind: (transaction.kind as u32).into(),
        status: transaction.status as u8,
        matched: matched.into(),
        from: fixed(transaction.from)?,
        to: Optional::new((!transaction.to.is_empty()).then_some(fixed(transaction.to)?)),
        nonce: transaction.nonce.into(),
        value: word(transaction.value)?,
        gas_limit: transaction.gas_limit.into(),
        gas_used: transaction.gas_used.into(),
        gas_price: optional_word(transaction.gas_price)?,
        max_fee_per_gas: optional_word(transaction.max_fee)?,
        max_priority_fee_per_gas: optional_word(transaction.max_priority_fee)?,
        input: builder.store(transaction.input),
    };
    Ok(builder.push(&row))
}

fn push_call(builder: &mut Builder, call: &wire::Call<'_>, transaction_row: u32) -> Result<()> {
    let row = Call {
        transaction_row: transaction_row.into(),
        index: (call.index as u32).into(),
        parent_index: (call.parent_index as u32).into(),
        depth: (call.depth as u32).into(),
        kind: call.kind as u8,
        failed: (call.failed != 0).into(),
        reverted: (call.reverted != 0).into(),
        caller: fixed(call.caller)?,
        address: fixed(call.address)?,
        value: word(call.value)?,
        gas_limit: call.gas_limit.into(),
        gas_used: call.gas_used.into(),
        input: builder.store(call.input),
        output: builder.store(call.output),
    };
    builder.push(&row);
    Ok(())
}
