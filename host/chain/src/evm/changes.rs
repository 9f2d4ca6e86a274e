//! Gathers the state changes of a block that took effect, in execution order.

use anyhow::Result;
use weir_abi::evm::{Builder, Change, NO_ROW};
use zerocopy::FromZeros;

use super::model::balance_change::Reason;
use super::wire::{self, fixed, repeated, word};

/// A transaction that fails still pays for its gas, and a failed deposit still mints.
const LASTING_REASONS: [Reason; 6] = [
    Reason::REASON_GAS_BUY,
    Reason::REASON_GAS_REFUND,
    Reason::REASON_REWARD_TRANSACTION_FEE,
    Reason::REASON_REWARD_BLOB_FEE,
    Reason::REASON_REWARD_FEE_RESET,
    Reason::REASON_INCREASE_MINT,
];

/// Each row with its new code.
#[derive(Default)]
pub struct Changes<'a>(Vec<(Change, &'a [u8])>);

impl<'a> Changes<'a> {
    pub fn add_transaction(&mut self, transaction: &wire::Transaction<'a>, row: u32) -> Result<()> {
        for call in transaction.calls() {
            let call = call?;
            if call.reverted == 0 {
                self.add_call(&call, row)?;
            } else if call.depth == 0 {
                self.add_failed(transaction, &call, row)?;
            }
        }
        Ok(())
    }

    /// Adds what happened outside any transaction.
    pub fn add_block(&mut self, block: &'a [u8]) -> Result<()> {
        for call in repeated(block, wire::BLOCK_SYSTEM_CALLS) {
            let call = wire::Call::parse(call?)?;
            if call.reverted == 0 {
                self.add_call(&call, NO_ROW)?;
            }
        }
        self.add_balances_and_code(block, [wire::BLOCK_BALANCE_CHANGES, wire::BLOCK_CODE_CHANGES], origin(NO_ROW, 0))
    }

    pub fn push(mut self, builder: &mut Builder) {
        self.0.sort_by_key(|(change, _)| change.ordinal.get());
        for (change, code) in self.0 {
            let row = Change { code: builder.store(code), ..change };
            builder.push(&row);
        }
    }

    /// Of a failed transaction there remain its fees, its sender's nonce and its EIP-7702 delegations.
    fn add_failed(&mut self, transaction: &wire::Transaction<'a>, root: &wire::Call<'a>, row: u32) -> Result<()> {
        let mut authorities = Vec::new();
        for authorization in repeated(transaction.raw, wire::TRANSACTION_AUTHORIZATIONS) {
            let authorization = wire::Authorization::parse(authorization?)?;
            if authorization.discarded == 0 {
                authorities.push(fixed(authorization.authority)?);
            }
        }
        let mut all = Self::default();
        all.add_call(root, row)?;
        let sender = fixed(transaction.from)?;
        self.0.extend(all.0.into_iter().filter(|(change, _)| match change.kind {
            Change::BALANCE => LASTING_REASONS.iter().any(|reason| *reason as u32 == change.reason.get()),
            Change::NONCE => change.address == sender || authorities.contains(&change.address),
            Change::CODE => authorities.contains(&change.address),
            _ => false,
        }));
        Ok(())
    }

    fn add_call(&mut self, call: &wire::Call<'a>, transaction_row: u32) -> Result<()> {
        let origin = origin(transaction_row, call.index as u32);
        for change in repeated(call.raw, wire::CALL_STORAGE_CHANGES) {
            let wire::StorageChange { address, key, old, new, ordinal, .. } = wire::StorageChange::parse(change?)?;
            let row = Change { kind: Change::STORAGE, key: fixed(key)?, old: fixed(old)?, new: fixed(new)?, ..origin };
            self.add(row, address, ordinal, &[])?;
        }
        for change in repeated(call.raw, wire::CALL_NONCE_CHANGES) {
            let wire::NonceChange { address, old, new, ordinal, .. } = wire::NonceChange::parse(change?)?;
            let (old, new) = (fixed(&old.to_be_bytes())?, fixed(&new.to_be_bytes())?);
            self.add(Change { kind: Change::NONCE, old, new, ..origin }, address, ordinal, &[])?;
        }
        self.add_balances_and_code(call.raw, [wire::CALL_BALANCE_CHANGES, wire::CALL_CODE_CHANGES], origin)
    }

    fn add_balances_and_code(&mut self, message: &'a [u8], [balances, codes]: [u32; 2], origin: Change) -> Result<()> {
        for change in repeated(message, balances) {
            let wire::BalanceChange { address, old, new, reason, ordinal, .. } = wire::BalanceChange::parse(change?)?;
            let reason = (reason as u32).into();
            let row = Change { kind: Change::BALANCE, old: word(old)?, new: word(new)?, reason, ..origin };
            self.add(row, address, ordinal, &[])?;
        }
        for change in repeated(message, codes) {
            let wire::CodeChange { address, old, new, code, ordinal, .. } = wire::CodeChange::parse(change?)?;
            self.add(
                Change { kind: Change::CODE, old: fixed(old)?, new: fixed(new)?, ..origin },
                address,
                ordinal,
                code,
            )?;
        }
        Ok(())
    }

    fn add(&mut self, row: Change, address: &[u8], ordinal: u64, code: &'a [u8]) -> Result<()> {
        self.0.push((Change { address: fixed(address)?, ordinal: ordinal.into(), ..row }, code));
        Ok(())
    }
}

fn origin(transaction_row: u32, call_index: u32) -> Change {
    Change { transaction_row: transaction_row.into(), call_index: call_index.into(), ..Change::new_zeroed() }
}
