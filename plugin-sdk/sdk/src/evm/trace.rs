//! Calls and state changes, which need a source at `traces` detail.

use alloy_primitives::{Address, B256, Selector, U256};
use alloy_sol_types::SolCall;
use weir_abi::evm as flat;

use super::{Block, Transaction};

impl<'a> Block<'a> {
    /// The matching calls that took effect, in order.
    pub fn calls(self) -> impl Iterator<Item = Call<'a>> {
        self.all_calls().filter(|call| !call.reverted())
    }

    /// The matching calls, those that were reverted included.
    pub fn all_calls(self) -> impl Iterator<Item = Call<'a>> {
        self.rows().iter().map(move |row| Call { block: self, row })
    }

    /// Every change to an account that took effect, in order, if the input has an
    /// [`on_change`](crate::Input::on_change) handler.
    pub fn changes(self) -> impl Iterator<Item = Change<'a>> {
        self.rows().iter().map(move |row| Change { block: self, row })
    }
}

/// A call at any depth of a transaction.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    block: Block<'a>,
    row: &'a flat::Call,
}

/// The instruction that made a [`Call`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// `CALL`, or the transaction itself.
    Call,
    /// `CALLCODE`.
    CallCode,
    /// `DELEGATECALL`.
    Delegate,
    /// `STATICCALL`.
    Static,
    /// `CREATE` or `CREATE2`.
    Create,
    /// The source does not say.
    Unknown,
}

impl<'a> Call<'a> {
    fn row(self) -> &'a flat::Call {
        self.row
    }

    fields! {
        /// Its position within its transaction, counted from 1.
        index -> u32 = |row| row.index.get();
        /// The index of the call that made it, or 0.
        parent_index -> u32 = |row| row.parent_index.get();
        /// How many calls are around it.
        depth -> u32 = |row| row.depth.get();
        /// How it was made.
        kind -> CallKind = |row| match row.kind {
            1 => CallKind::Call,
            2 => CallKind::CallCode,
            3 => CallKind::Delegate,
            4 => CallKind::Static,
            5 => CallKind::Create,
            _ => CallKind::Unknown,
        };
        /// Whether this call itself failed.
        failed -> bool = |row| row.failed != 0;
        /// Whether it had no effect, because it or a call around it failed.
        reverted -> bool = |row| row.reverted != 0;
        /// Who made it.
        caller -> Address = |row| row.caller.into();
        /// The account called.
        address -> Address = |row| row.address.into();
        /// The wei that it carries.
        value -> U256 = |row| U256::from_be_bytes(row.value);
        /// The most gas that it could use.
        gas_limit -> u64 = |row| row.gas_limit.get();
        /// The gas that it used.
        gas_used -> u64 = |row| row.gas_used.get();
    }

    /// Its transaction.
    pub fn transaction(self) -> Transaction<'a> {
        self.block.transaction_at(self.row.transaction_row.get()).expect("the host sends each call's transaction")
    }

    /// Its calldata.
    pub fn input(self) -> &'a [u8] {
        self.block.heap(self.row.input)
    }

    /// What it returned.
    pub fn output(self) -> &'a [u8] {
        self.block.heap(self.row.output)
    }

    /// The first four bytes of its calldata.
    pub fn selector(self) -> Option<Selector> {
        self.input().first_chunk().map(Selector::from)
    }

    /// Its arguments, if it calls the function `C`.
    pub fn decode<C: SolCall>(self) -> Option<C> {
        C::abi_decode_validate(self.input()).ok()
    }
}

/// A change to an account.
#[derive(Debug, Clone, Copy)]
pub struct Change<'a> {
    block: Block<'a>,
    row: &'a flat::Change,
}

/// What a [`Change`] changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Changed {
    /// This storage slot.
    Storage(B256),
    /// The balance, for this `sf.ethereum.type.v2.BalanceChange.Reason`.
    Balance(u32),
    /// The nonce.
    Nonce,
    /// The code. The values are its hashes.
    Code,
}

impl<'a> Change<'a> {
    fn row(self) -> &'a flat::Change {
        self.row
    }

    fields! {
        /// The account.
        address -> Address = |row| row.address.into();
        /// Which part of it.
        what -> Changed = |row| match row.kind {
            flat::Change::STORAGE => Changed::Storage(row.key.into()),
            flat::Change::BALANCE => Changed::Balance(row.reason.get()),
            flat::Change::NONCE => Changed::Nonce,
            _ => Changed::Code,
        };
        /// The value before.
        old_value -> U256 = |row| U256::from_be_bytes(row.old);
        /// The value after.
        new_value -> U256 = |row| U256::from_be_bytes(row.new);
        /// The [index](Call::index) of the call that made it, or 0.
        call_index -> u32 = |row| row.call_index.get();
        /// Its place in the block's execution.
        ordinal -> u64 = |row| row.ordinal.get();
    }

    /// Its block.
    pub fn block(self) -> Block<'a> {
        self.block
    }

    /// Its transaction. A change by the block itself, such as a reward, has none.
    pub fn transaction(self) -> Option<Transaction<'a>> {
        self.block.transaction_at(self.row.transaction_row.get())
    }

    /// The new code, if that is what changed.
    pub fn code(self) -> &'a [u8] {
        self.block.heap(self.row.code)
    }
}
