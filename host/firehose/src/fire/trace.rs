//! One transaction or system call, built from its events.

use anyhow::{Context, Result, ensure};
use weir_abi::wire::take_varint;
use weir_chain::evm::model::transaction_trace::Type;
use weir_chain::evm::model::{AccessTuple, Call, CallType, Log, TransactionTrace};

use super::assembler::Clock;
use super::header::receipt_logs;
use super::words::Words;

pub struct Trace {
    pub transaction: TransactionTrace,
    pub is_system_call: bool,
    /// The indexes of the calls under way.
    stack: Vec<u32>,
    logs: u32,
}

impl Trace {
    fn new(mut transaction: TransactionTrace, is_system_call: bool) -> Self {
        let (address, value) = (transaction.to.clone(), transaction.value.clone());
        transaction.calls.push(Call { index: 1, call_type: CallType::CALL.into(), address, value, ..Call::default() });
        Self { transaction, is_system_call, stack: Vec::new(), logs: 0 }
    }

    pub fn system_call() -> Self {
        Self::new(TransactionTrace::default(), true)
    }

    /// `index` stands if the line has none.
    pub fn begin(words: &mut Words<'_>, clock: &mut Clock, index: u32) -> Result<Self> {
        let dialect = clock.dialect;
        let mut transaction = TransactionTrace {
            hash: words.hex()?,
            to: words.hex()?,
            value: words.big_int()?,
            v: words.hex()?,
            r: curve_point(words.hex()?),
            s: curve_point(words.hex()?),
            gas_limit: words.number()?,
            gas_price: words.big_int()?,
            nonce: words.number()?,
            input: words.hex()?,
            index,
            ..TransactionTrace::default()
        };
        if dialect.has_ordinals {
            transaction.access_list = access_list(&words.hex()?).context("its access list is not valid")?;
            transaction.max_fee_per_gas = words.big_int()?;
            transaction.max_priority_fee_per_gas = words.big_int()?;
            transaction.r#type = words.number::<i32>()?.into();
        } else if words.has_more() {
            transaction.max_fee_per_gas = words.big_int()?;
            transaction.r#type = words.number::<i32>()?.into();
        }
        transaction.begin_ordinal = clock.ordinal(words)?;
        if dialect.restarts_ordinals {
            transaction.index = words.number()?;
            if words.has_more() {
                let blobs = (Some(words.number()?), words.big_int()?, words.hex_list()?);
                if transaction.r#type == Type::TRX_TYPE_BLOB {
                    (transaction.blob_gas, transaction.blob_gas_fee_cap, transaction.blob_hashes) = blobs;
                }
            }
        }
        Ok(Self::new(transaction, false))
    }

    pub fn end(self, words: &mut Words<'_>, clock: &mut Clock) -> Result<TransactionTrace> {
        let mut transaction = self.transaction;
        transaction.gas_used = words.number()?;
        let receipt = transaction.receipt.get_or_insert_default();
        (receipt.state_root, receipt.cumulative_gas_used) = (words.hex()?, words.number()?);
        receipt.logs_bloom = words.hex()?;
        transaction.end_ordinal = clock.ordinal(words)?;
        if clock.dialect.has_blobs {
            let blobs = (Some(words.number()?), words.big_int()?);
            if transaction.r#type == Type::TRX_TYPE_BLOB {
                (receipt.blob_gas_used, receipt.blob_gas_price) = blobs;
            }
        }
        receipt.logs = receipt_logs(words.rest())?;

        let calls = &mut transaction.calls;
        if transaction.to.is_empty() {
            ensure!(calls[0].call_type == CallType::CREATE, "the transaction has no recipient, and creates nothing");
            transaction.to = calls[0].address.clone();
        }
        for index in 0..calls.len() {
            let parent = calls[index].parent_index.checked_sub(1).and_then(|parent| calls.get(parent as usize));
            calls[index].state_reverted = calls[index].status_failed || parent.is_some_and(|it| it.state_reverted);
        }
        Ok(transaction)
    }

    /// Call 0 is the root too.
    pub fn call(&mut self, index: u32) -> Result<&mut Call> {
        let call = self.transaction.calls.get_mut(index.saturating_sub(1) as usize);
        call.with_context(|| format!("call {index} has not begun"))
    }

    pub fn set_sender(&mut self, from: Vec<u8>) {
        if let [root] = &mut self.transaction.calls[..]
            && root.caller.is_empty()
        {
            root.caller = from.clone();
        }
        self.transaction.from = from;
    }

    pub fn enter_call(&mut self, words: &mut Words<'_>, clock: &mut Clock) -> Result<()> {
        let (call_type, index, begin_ordinal) = (call_type(words)?.into(), words.number()?, clock.ordinal(words)?);
        let calls = &mut self.transaction.calls;
        if index == 1 {
            ensure!(self.stack.is_empty(), "call 1 begins within another");
            calls[0].call_type = call_type;
            // Firehose leaves it zero for a transaction's root, and its readers expect that.
            if self.is_system_call {
                calls[0].begin_ordinal = begin_ordinal;
            }
        } else {
            ensure!(index as usize == calls.len() + 1, "call {index} begins after call {}", calls.len());
            calls.push(Call { index, call_type, begin_ordinal, ..Call::default() });
        }
        self.stack.push(index);
        Ok(())
    }

    pub fn describe_call(&mut self, words: &mut Words<'_>) -> Result<()> {
        let call_type = call_type(words)?;
        let call = self.call(words.number()?)?;
        (call.caller, call.address, call.value) = (words.hex()?, words.hex()?, words.big_int()?);
        (call.gas_limit, call.input) = (words.number()?, words.hex()?);
        call.executed_code = call_type != CallType::CREATE && !call.input.is_empty();
        Ok(())
    }

    pub fn leave_call(&mut self, words: &mut Words<'_>, clock: &mut Clock) -> Result<()> {
        let index = words.number()?;
        ensure!(self.stack.pop() == Some(index), "call {index} is not the one under way");
        let (depth, parent_index) = (self.stack.len() as u32, self.stack.last().copied().unwrap_or(0));
        let call = self.call(index)?;
        (call.depth, call.parent_index) = (depth, parent_index);
        call.gas_consumed = call.gas_limit.wrapping_sub(words.number()?);
        (call.return_data, call.end_ordinal) = (words.hex()?, clock.ordinal(words)?);
        Ok(())
    }

    pub fn add_log(&mut self, words: &mut Words<'_>, clock: &mut Clock) -> Result<()> {
        let call = words.number()?;
        let log = Log {
            block_index: words.number()?,
            address: words.hex()?,
            topics: words.hex_list()?,
            data: words.hex()?,
            ordinal: clock.ordinal(words)?,
            index: self.logs,
        };
        self.logs += 1;
        self.call(call)?.logs.push(log);
        Ok(())
    }
}

fn call_type(words: &mut Words<'_>) -> Result<CallType> {
    words.parsed("a kind of call", |word| buffa::Enumeration::from_proto_name(str::from_utf8(word).ok()?))
}

/// Pads or cuts on the left to 32 bytes, unless it is empty.
fn curve_point(bytes: Vec<u8>) -> Vec<u8> {
    match bytes.len() {
        0 | 32 => bytes,
        length => [&[0; 32][length.min(32)..], &bytes[length.saturating_sub(32)..]].concat(),
    }
}

fn access_list(mut bytes: &[u8]) -> Option<Vec<AccessTuple>> {
    let mut list = Vec::new();
    let count = if bytes.is_empty() { 0 } else { take_varint(&mut bytes).ok()? };
    for _ in 0..count {
        let address = bytes.split_off(..20)?.to_vec();
        let keys = take_varint(&mut bytes).ok()?;
        let storage_keys = (0..keys).map(|_| bytes.split_off(..32).map(Vec::from)).collect::<Option<_>>()?;
        list.push(AccessTuple { address, storage_keys });
    }
    Some(list)
}
