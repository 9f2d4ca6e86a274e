//! `full` detail: every block with its transactions and receipts.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::client::{Client, found};
use super::convert;
use super::endpoint::Call;
use super::hex::{Either, Hash};
use super::json::{Block, Receipt};
use super::receipts::Receipts;
use super::walker::{Loaded, Loader, insist};

type Fetched = (Block, Option<Vec<Receipt>>);

pub struct FullLoader {
    client: Arc<Client>,
    receipts: Receipts,
}

impl FullLoader {
    pub fn new(client: Arc<Client>) -> Self {
        Self { receipts: Receipts::new(client.clone()), client }
    }

    /// Each block with its receipts beside it, which saves a round trip. Blocks that the endpoint lacks are left out.
    async fn fetch(&self, blocks: Vec<(Call, Option<Call>)>) -> Result<Vec<Fetched>> {
        let calls: Vec<Call> =
            blocks.iter().flat_map(|(block, rest)| [block].into_iter().chain(rest)).cloned().collect();
        let mut answers = self.client.all::<Either<Block, Vec<Receipt>>>(&calls).await?.into_iter();
        let mut fetched = Vec::new();
        for (call, receipts) in blocks {
            let block = found(answers.next().context("an answer is missing")?, &call)?.and_then(Either::object);
            let receipts = receipts.and_then(|_| self.receipts.take(answers.next()?)?.list());
            fetched.extend(block.map(|block| (block, receipts)));
        }
        Ok(fetched)
    }

    /// Fetches by hash the receipts that do not fit their block exactly.
    async fn complete(&self, fetched: Vec<Fetched>) -> Result<Vec<Loaded>> {
        let whole = fetched.into_iter().map(|(block, receipts)| async {
            let has_nothing =
                block.transactions.is_empty() && !block.logs_bloom.as_ref().is_some_and(|it| it.has_bits());
            let receipts = match receipts.or_else(|| has_nothing.then(Vec::new)) {
                Some(receipts) if fit(&block, &receipts) => receipts,
                _ => {
                    let hashes: Vec<Hash> = block.transactions.iter().map(|transaction| transaction.hash).collect();
                    self.receipts.of(block.hash, &hashes).await?
                }
            };
            anyhow::Ok((block, receipts))
        });
        let whole = futures::future::try_join_all(whole).await?;
        let convert = |(block, receipts)| convert::stored(&convert::block(block, receipts));
        let converted = move || whole.into_iter().map(convert).map(|it| it.map(|(header, body)| (header, Some(body))));
        tokio::task::spawn_blocking(|| converted().collect()).await?
    }
}

fn fit(block: &Block, receipts: &[Receipt]) -> bool {
    receipts.len() == block.transactions.len()
        && receipts.iter().zip(&block.transactions).all(|(receipt, transaction)| {
            receipt.belongs_to(block.hash)
                && receipt.transaction_hash == transaction.hash
                && transaction.transaction_index.is_none_or(|index| index == receipt.transaction_index)
                && receipt.logs().iter().all(|log| log.transaction_index == receipt.transaction_index)
        })
}

impl Loader for FullLoader {
    async fn by_number(&self, numbers: Range<u64>) -> Result<Vec<Loaded>> {
        let calls = |number| (Call::block_at(number, true), self.receipts.call(format_args!("{number:#x}")));
        let mut fetched = self.fetch(numbers.clone().map(calls).collect()).await?;
        // For a skipped height, some nodes answer with the block before it.
        fetched.retain(|(block, _)| numbers.contains(&block.number.0));
        fetched.dedup_by_key(|(block, _)| block.hash);
        self.complete(fetched).await
    }

    async fn by_hash(&self, hash: Hash) -> Result<Loaded> {
        let attempt = || async {
            let mut fetched = self.fetch(vec![(Call::block_of(hash, true), self.receipts.call(hash))]).await?;
            fetched.retain(|(block, _)| block.hash == hash);
            Ok(self.complete(fetched).await?.pop())
        };
        insist(&self.client, attempt).await?.with_context(|| format!("the endpoint does not have block {hash}"))
    }
}
