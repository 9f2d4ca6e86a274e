//! Starting far behind: a source first takes the blocks that a shared archive already has.

use std::time::Duration;

use anyhow::{Context as _, Result};
use weir_firehose::archive::{Astray, Shared};
use weir_stream::{Activity, Mark, Phase, Status, Txn, blocking};

use crate::Context;
use crate::evm_rpc::Fatal;

/// A source that is nearer than this to its last final block just fetches the rest.
pub const FAR_BEHIND: u64 = 1000;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// The source's upstream, which says what its chain is. Nothing is taken from the archive without its word.
pub trait Witness {
    /// The first block at or above a height.
    async fn block_from(&self, number: u64) -> Result<Mark>;

    /// Whether a block of the archive is on its chain.
    async fn has(&self, block: &Mark) -> Result<bool> {
        Ok(self.block_from(block.number().unwrap_or(0)).await?.block == block.block)
    }
}

pub struct History<'a, W> {
    pub cx: &'a Context,
    pub archive: Shared,
    pub witness: W,
    pub activity: &'a Activity,
}

impl Context {
    pub(crate) async fn shared_archive(&self) -> Result<Option<Shared>> {
        let (Some(archives), name) = (self.archives.clone(), self.name.clone()) else { return Ok(None) };
        blocking(move || archives.shared(&name)).await
    }
}

impl<W: Witness> History<'_, W> {
    /// The height after the last one that is final and wanted, if the stream is far behind that.
    pub fn far_end(&self, last_final: Option<u64>) -> Result<Option<u64>> {
        let status = self.cx.store.stream(&self.cx.name)?.status();
        let next = status.progress.number().map_or(status.schema.first_block(), |number| number + 1);
        let last = last_final.map(|number| number.min(self.cx.config.options.to.unwrap_or(u64::MAX)));
        Ok(last.map(|last| last.saturating_add(1)).filter(|end| end.saturating_sub(next) >= FAR_BEHIND))
    }

    /// Finds the stream's folder, and returns the stream's first block.
    pub async fn settle_in(&self) -> Result<u64> {
        let archive = self.archive.clone();
        let first = match blocking(move || archive.first_block()).await? {
            Some(first) => first,
            None => self.witness.block_from(self.cx.store.stream(&self.cx.name)?.status().schema.first_block()).await?,
        };
        self.archive.settle_in(&first).await?;
        first.number().context("the first message has no block")
    }

    /// Takes the archive's blocks below `end`, if they are of the witness's chain. `beside` adds to that commit.
    pub async fn adopt(&self, end: u64, beside: impl FnOnce(&Status, &mut Txn) -> Result<()>) -> Result<()> {
        let Some(stretch) = self.archive.survey(self.settle_in().await?, end).await? else { return Ok(()) };
        // The merger reports a conflict once it gets there, and the blocks then stay in the store.
        let (name, last) = (&self.cx.name, stretch.last_block());
        if !self.witness.has(last).await? {
            tracing::warn!("source `{name}` takes nothing from the archive, whose {last} is not on its chain");
            return Ok(());
        }
        self.archive.defer();
        match self.archive.adopt(&stretch, beside).await {
            Ok(true) => tracing::info!("source `{name}` took its history through {last} from the archive"),
            Ok(false) => {}
            Err(error) if error.is::<Astray>() => {
                tracing::warn!("source `{name}` takes nothing from the archive: {error}")
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Tries until it works, and shows why it does not. An error is one that trying again would not mend.
    pub async fn insist<T, Attempt>(&self, attempt: impl Fn() -> Attempt) -> Result<T>
    where
        Attempt: Future<Output = Result<T>>,
    {
        let mut wait = Duration::ZERO;
        loop {
            match attempt().await {
                Err(error) => self.sit_out(error, &mut wait).await?,
                outcome => return outcome,
            }
        }
    }

    /// Shows an error that may pass, and waits longer than the last time. Any other is returned.
    pub async fn sit_out(&self, error: anyhow::Error, wait: &mut Duration) -> Result<()> {
        let is_refusal = matches!(error.downcast_ref(), Some(weir_client::Error::Refused(_)));
        if is_refusal || error.is::<Astray>() || error.is::<Fatal>() || self.cx.store.failure().is_some() {
            return Err(error);
        }
        self.activity.fail(Phase::Retrying, &error);
        *wait = (*wait * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        tokio::time::sleep(*wait).await;
        Ok(())
    }
}
