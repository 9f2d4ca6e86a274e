//! Puts Ethereum's event-per-line protocol together into blocks. It does no I/O.

use anyhow::{Context, Result, bail, ensure};
use weir_chain::evm::model::{
    self, AccountCreation, BalanceChange, Call, CodeChange, GasChange, NonceChange, StorageChange, TransactionTrace,
};
use weir_chain::evm::model::{balance_change, gas_change};
use weir_stream::MAX_MESSAGE_BYTES;

use super::trace::Trace;
use super::words::Words;
use super::{encode, finish, header};
use crate::Block;

/// Hex takes two characters a byte, so more text than this cannot make a block that a stream takes.
const MAX_BLOCK_TEXT_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// What sets the versions of the protocol apart.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub has_ordinals: bool,
    /// Transactions come in any order, with their index, and each counts ordinals from zero.
    pub restarts_ordinals: bool,
    pub has_blobs: bool,
    /// The node prints the wrong caller for a delegate call.
    pub misnames_delegators: bool,
    pub is_polygon: bool,
}

impl Dialect {
    /// The form that has no `INIT`.
    pub const OLDEST: Self = Self {
        has_ordinals: false,
        restarts_ordinals: false,
        has_blobs: false,
        misnames_delegators: false,
        is_polygon: false,
    };

    pub fn of(version: &str, variant: &str) -> Option<Self> {
        let minor = ["2.0", "2.1", "2.2", "2.3", "2.4", "2.5"].iter().position(|known| *known == version)?;
        Some(Self {
            has_ordinals: true,
            restarts_ordinals: minor >= 3,
            has_blobs: minor >= 4,
            misnames_delegators: minor == 0,
            is_polygon: variant.eq_ignore_ascii_case("polygon"),
        })
    }
}

/// Gives each event its ordinal: the one on its line, or else its turn within the block.
pub struct Clock {
    pub dialect: Dialect,
    events: u64,
}

impl Clock {
    pub fn ordinal(&mut self, words: &mut Words<'_>) -> Result<u64> {
        self.events += 1;
        // The narrow type keeps the sums of rebasing from overflowing.
        if self.dialect.has_ordinals { words.number::<u32>().map(u64::from) } else { Ok(self.events) }
    }
}

pub struct Assembler {
    clock: Clock,
    /// `None` between blocks.
    number: Option<u64>,
    block: model::Block,
    trace: Option<Trace>,
    is_finalized: bool,
    /// The ordinal at which the first transaction starts.
    first_ordinal: u64,
    text_bytes: usize,
}

impl Assembler {
    pub fn new(dialect: Dialect) -> Self {
        Self {
            clock: Clock { dialect, events: 0 },
            number: None,
            block: model::Block::default(),
            trace: None,
            is_finalized: false,
            first_ordinal: 0,
            text_bytes: 0,
        }
    }

    pub fn open_block(&self) -> Option<u64> {
        self.number
    }

    pub fn transactions(&self) -> &[TransactionTrace] {
        &self.block.transaction_traces
    }

    /// Takes one line, and returns the block that it ends.
    pub fn take(&mut self, name: &str, mut words: Words<'_>) -> Result<Option<Block>> {
        if let "TRX_ENTER_POOL" | "TRX_DISCARDED" = name {
            return Ok(None);
        }
        // A short line can open a large structure.
        self.text_bytes += match name {
            "BEGIN_APPLY_TRX" => size_of::<TransactionTrace>() + size_of::<Call>(),
            "EVM_RUN_CALL" | "SYSTEM_CALL_START" => size_of::<Call>(),
            _ => size_of::<GasChange>(),
        };
        self.text_bytes += words.clone().rest().len();
        ensure!(self.text_bytes <= MAX_BLOCK_TEXT_BYTES, "the block is over the limit of {MAX_BLOCK_TEXT_BYTES} bytes");
        if name == "END_BLOCK" {
            return self.end_block(&mut words).map(Some);
        }
        self.event(name, &mut words)?;
        words.end().map(|()| None)
    }

    fn reset(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.clock.dialect))
    }

    fn event(&mut self, name: &str, words: &mut Words<'_>) -> Result<()> {
        match name {
            "BEGIN_BLOCK" => {
                self.reset();
                self.number = Some(words.number()?);
            }
            "FINALIZE_BLOCK" => {
                self.check_number(words.number()?)?;
                self.is_finalized = true;
            }
            "CANCEL_BLOCK" | "FAILED_APPLY_TRX" => {
                words.rest();
                self.reset();
            }
            "SKIPPED_TRX" => {
                words.rest();
                self.trace = None;
            }
            "BEGIN_APPLY_TRX" | "SYSTEM_CALL_START" if self.trace.is_some() => bail!("a transaction is still open"),
            "BEGIN_APPLY_TRX" => {
                let index = self.block.transaction_traces.len() as u32;
                self.trace = Some(Trace::begin(words, &mut self.clock, index)?);
            }
            "END_APPLY_TRX" => {
                let trace =
                    self.trace.take().filter(|trace| !trace.is_system_call).context("no transaction is open")?;
                self.block.transaction_traces.push(trace.end(words, &mut self.clock)?);
            }
            "SYSTEM_CALL_START" => self.trace = Some(Trace::system_call()),
            "SYSTEM_CALL_END" => {
                let trace = self.trace.take().filter(|trace| trace.is_system_call).context("no system call is open")?;
                self.block.system_calls.extend(trace.transaction.calls);
            }
            "BALANCE_CHANGE" | "CODE_CHANGE" | "CREATED_ACCOUNT" | "GAS_CHANGE" | "NONCE_CHANGE" | "STORAGE_CHANGE" => {
                self.change(name, words)?;
            }
            _ => self.call_event(name, words)?,
        }
        Ok(())
    }

    fn call_event(&mut self, name: &str, words: &mut Words<'_>) -> Result<()> {
        let (trace, clock) = (self.trace.as_mut().context("no transaction is open"), &mut self.clock);
        match name {
            "TRX_FROM" => trace?.set_sender(words.hex()?),
            "EVM_RUN_CALL" => trace?.enter_call(words, clock)?,
            "EVM_PARAM" => trace?.describe_call(words)?,
            "EVM_END_CALL" => trace?.leave_call(words, clock)?,
            "ADD_LOG" => trace?.add_log(words, clock)?,
            "ACCOUNT_WITHOUT_CODE" => trace?.call(words.number()?)?.executed_code = false,
            "EVM_REVERTED" => trace?.call(words.number()?)?.status_reverted = true,
            "EVM_CALL_FAILED" => {
                let (call, _gas_left) = (trace?.call(words.number()?)?, words.number::<u64>()?);
                (call.status_failed, call.failure_reason) = (true, String::from_utf8_lossy(words.rest()).into());
            }
            "EVM_KECCAK" => {
                trace?.call(words.number()?)?.keccak_preimages.insert(words.text()?.into(), words.text()?.into());
            }
            "SUICIDE_CHANGE" => {
                trace?.call(words.number()?)?.suicide = true;
                words.rest();
            }
            "GAS_EVENT" if !clock.dialect.has_ordinals => _ = words.rest(),
            _ => bail!("this protocol has no such message"),
        }
        Ok(())
    }

    fn change(&mut self, name: &str, words: &mut Words<'_>) -> Result<()> {
        let index = words.number()?;
        let is_outside = self.trace.is_none();
        // Outside a transaction the block keeps balances and code, and the rest is dropped.
        let mut outside = Call::default();
        let call = match &mut self.trace {
            Some(trace) => trace.call(index)?,
            None => &mut outside,
        };
        read_change(name, words, &mut self.clock, call)?;
        if is_outside {
            let balance = outside.balance_changes.first().map(|change| change.ordinal);
            let code = outside.code_changes.first().map(|change| change.ordinal);
            let account = outside.account_creations.first().map(|change| change.ordinal);
            if let Some(ordinal) = balance.or(code).or(account).filter(|_| self.block.transaction_traces.is_empty()) {
                self.first_ordinal = ordinal + 1;
            }
            self.block.balance_changes.append(&mut outside.balance_changes);
            self.block.code_changes.append(&mut outside.code_changes);
        }
        Ok(())
    }

    fn check_number(&self, number: u64) -> Result<()> {
        let open = self.number.context("no block is open")?;
        ensure!(number == open, "it names block {number}, and block {open} is open");
        Ok(())
    }

    fn end_block(&mut self, words: &mut Words<'_>) -> Result<Block> {
        let (number, size) = (words.number()?, words.number()?);
        let ending = header::ending(words.rest())?;
        self.check_number(number)?;
        self.check_number(ending.header.number)?;
        ensure!(self.is_finalized, "no FINALIZE_BLOCK came before it");
        ensure!(self.trace.is_none(), "a transaction is still open");
        let Self { mut block, first_ordinal, clock: Clock { dialect, .. }, .. } = self.reset();
        (block.ver, block.number, block.size) = (if dialect.has_ordinals { 3 } else { 1 }, number, size);
        (block.hash, block.uncles) = (ending.header.hash.clone(), ending.uncles);
        block.header = ending.header.into();
        finish::finish(&mut block, dialect, first_ordinal)?;
        Block::ethereum(encode::block(block).into(), ending.finalized)
    }
}

fn read_change(name: &str, words: &mut Words<'_>, clock: &mut Clock, call: &mut Call) -> Result<()> {
    match name {
        "BALANCE_CHANGE" => call.balance_changes.push(BalanceChange {
            address: words.hex()?,
            old_value: words.big_int()?,
            new_value: words.big_int()?,
            reason: words.reason::<balance_change::Reason>()?.into(),
            ordinal: clock.ordinal(words)?,
        }),
        "CODE_CHANGE" => call.code_changes.push(CodeChange {
            address: words.hex()?,
            old_hash: words.hex()?,
            old_code: words.hex()?,
            new_hash: words.hex()?,
            new_code: words.hex()?,
            ordinal: clock.ordinal(words)?,
        }),
        "GAS_CHANGE" => call.gas_changes.push(GasChange {
            old_value: words.number()?,
            new_value: words.number()?,
            reason: words.reason::<gas_change::Reason>()?.into(),
            ordinal: clock.ordinal(words)?,
        }),
        "NONCE_CHANGE" => call.nonce_changes.push(NonceChange {
            address: words.hex()?,
            old_value: words.number()?,
            new_value: words.number()?,
            ordinal: clock.ordinal(words)?,
        }),
        "STORAGE_CHANGE" => call.storage_changes.push(StorageChange {
            address: words.hex()?,
            key: words.hex()?,
            old_value: words.hex()?,
            new_value: words.hex()?,
            ordinal: clock.ordinal(words)?,
        }),
        _ => call.account_creations.push(AccountCreation { account: words.hex()?, ordinal: clock.ordinal(words)? }),
    }
    Ok(())
}
