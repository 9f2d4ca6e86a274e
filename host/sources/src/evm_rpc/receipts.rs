//! Gets all of one block's receipts, and none of any other block's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use super::client::Client;
use super::endpoint::{Answer, Call};
use super::hex::Hash;
use super::json::Receipt;
use super::refusal::Cause;
use super::walker::insist;

pub struct Receipts {
    client: Arc<Client>,
    /// `eth_getBlockReceipts` has not been found missing.
    by_block: AtomicBool,
}

impl Receipts {
    pub fn new(client: Arc<Client>) -> Self {
        Self { client, by_block: true.into() }
    }

    /// The call for a whole block's receipts, if the endpoint has one. `block` is a hash or a hex number.
    pub fn call(&self, block: impl std::fmt::Display) -> Option<Call> {
        self.by_block.load(Ordering::Relaxed).then(|| Call::new("eth_getBlockReceipts", format_args!(r#""{block}""#)))
    }

    /// What came of [`Receipts::call`].
    pub fn take<T>(&self, answer: Answer<T>) -> Option<T> {
        answer.inspect_err(|it| _ = self.by_block.fetch_and(it.cause != Cause::NoMethod, Ordering::Relaxed)).ok()?
    }

    /// One receipt for each transaction, in their order, and then the block's other ones, which are the system's.
    pub async fn of(&self, block: Hash, transactions: &[Hash]) -> Result<Vec<Receipt>> {
        let receipts = insist(&self.client, || self.try_of(block, transactions)).await?;
        receipts.with_context(|| format!("the endpoint lacks receipts of block {block}"))
    }

    async fn try_of(&self, block: Hash, transactions: &[Hash]) -> Result<Option<Vec<Receipt>>> {
        let mut receipts: Vec<Receipt> = Vec::new();
        if let Some(call) = self.call(block) {
            match self.client.all(&[call]).await?.pop() {
                Some(Ok(None)) if !transactions.is_empty() => return Ok(None),
                answer => {
                    receipts.extend(answer.and_then(|answer| self.take::<Vec<Receipt>>(answer)).into_iter().flatten())
                }
            }
        }
        if !receipts.iter().all(|receipt| receipt.belongs_to(block)) {
            return Ok(None);
        }
        let positions: HashMap<Hash, usize> = transactions.iter().copied().zip(0..).collect();
        let mut listed: Vec<Option<Receipt>> = transactions.iter().map(|_| None).collect();
        let mut unlisted = Vec::new();
        for receipt in receipts {
            match positions.get(&receipt.transaction_hash) {
                Some(&position) => listed[position] = Some(receipt),
                None => unlisted.push(receipt),
            }
        }
        let missing: Vec<usize> = (0..listed.len()).filter(|&position| listed[position].is_none()).collect();
        let call = |&at: &usize| Call::new("eth_getTransactionReceipt", format_args!(r#""{}""#, transactions[at]));
        let found = self.client.get_all::<Receipt>(&missing.iter().map(call).collect::<Vec<_>>()).await?;
        for (position, receipt) in missing.into_iter().zip(found) {
            listed[position] =
                receipt.filter(|it| it.belongs_to(block) && it.transaction_hash == transactions[position]);
        }
        Ok(listed.into_iter().chain(unlisted.into_iter().map(Some)).collect())
    }
}
