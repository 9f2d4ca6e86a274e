//! Before a source follows its chain: history from a shared archive, and then from workers, joined in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use tokio::sync::watch;
use tokio::time::timeout;
use weir_firehose::archive::{Astray, Frontier, Receipt, Shared, base_of};
use weir_queue::Backlog;
use weir_stream::{Activity, Mark, Phase, blocking};

use super::Upstream;
use super::client::Client;
use super::head::Head;
use super::job::{RangeJob, first_from};
use crate::Context;
use crate::history::{History, Witness};

/// A job ends at a multiple of this, so that every node asks for the same ones.
const JOB_BLOCKS: u64 = 1000;
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

impl Witness for Arc<Client> {
    async fn block_from(&self, number: u64) -> Result<Mark> {
        let header = first_from(self, number).await?;
        Ok(Mark::of_block(header.number.0, header.hash.0.to_vec(), 0))
    }
}

/// Returns once the stream is near its last final block, or nobody else can bring it nearer.
pub async fn catch_up(urls: &[String], cx: &Context, archive: Shared) -> Result<()> {
    let streams = [cx.store.stream(&cx.name)?];
    let (upstream, activity) = (Upstream::open(urls, cx, &streams)?, Activity::default());
    let history = History { cx, archive, witness: upstream.client.clone(), activity: &activity };
    let watcher = upstream.watcher(&streams);
    let ended = tokio::select! {
        ended = history.catch_up(watcher.heads.subscribe()) => ended,
        error = upstream.watch(&watcher, &cx.activity, vec![activity.clone()]) => Err(error),
    };
    if let Some(queue) = activity.report().detail.remove("queue") {
        cx.activity.update(|report| _ = report.detail.insert("queue".into(), queue));
    }
    ended
}

impl History<'_, Arc<Client>> {
    async fn catch_up(&self, mut heads: watch::Receiver<Option<Head>>) -> Result<()> {
        heads.wait_for(Option::is_some).await?;
        let last_final = || heads.borrow().and_then(|head| head.final_number);
        let Some(end) = self.far_end(last_final())? else { return Ok(()) };
        self.insist(|| self.adopt(end, |_, _| Ok(()))).await?;
        let Some(queue) = &self.cx.config.options.queue else { return Ok(()) };
        let mut backlog = None;
        // A range is proved complete by the block after it, which must be final too.
        while let Some(end) = self.far_end(last_final())?.zip(last_final()).map(|(end, last)| base_of(end.min(last))) {
            let Some(mut frontier) = self.insist(|| self.frontier()).await?.filter(|it| it.next_block < end) else {
                break;
            };
            let backlog = match &mut backlog {
                Some(backlog) => backlog,
                none => none.insert(Backlog::open(queue)?),
            };
            self.have_fetched(backlog, &mut frontier, end).await?;
        }
        Ok(())
    }

    async fn frontier(&self) -> Result<Option<Frontier>> {
        let (archive, first) = (self.archive.clone(), self.settle_in().await?);
        blocking(move || archive.frontier(first)).await
    }

    /// Has workers fetch the blocks from the frontier to below `end`, and joins them.
    async fn have_fetched(
        &self,
        backlog: &mut Backlog<(Range<u64>, Receipt)>,
        frontier: &mut Frontier,
        end: u64,
    ) -> Result<()> {
        let anchor = self.insist(|| first_from(&self.witness, end)).await?;
        let first_block = self.insist(|| self.settle_in()).await?;
        let job = RangeJob::new(self.cx, self.archive.location(), first_block, &anchor)?;
        let (folder, mut next) = (self.archive.folder()?, frontier.next_block);
        loop {
            while next < end && backlog.has_room() {
                let (folder, blocks) = (folder.clone(), next..end.min((next / JOB_BLOCKS + 1) * JOB_BLOCKS));
                next = blocks.end;
                backlog.push(job.of(blocks.clone())?, move || {
                    let (folder, blocks) = (folder.clone(), blocks.clone());
                    async move { Ok(Receipt::find(&folder, &blocks).await?.map(|receipt| (blocks, receipt))) }
                });
            }
            self.report(backlog)?;
            let Ok(result) = timeout(REPORT_INTERVAL, backlog.next()).await else { continue };
            let Some((blocks, receipt)) = result? else { return Ok(()) };
            let mut wait = Duration::ZERO;
            while let Err(error) = self.join(frontier, &blocks, &receipt).await {
                self.sit_out(error, &mut wait).await?;
            }
        }
    }

    async fn join(&self, frontier: &mut Frontier, blocks: &Range<u64>, receipt: &Receipt) -> Result<()> {
        // It may be from before a rewind.
        let is_canonical = self.witness.has(receipt.marks.last().context("a range has no block")?).await?;
        ensure!(is_canonical, Astray(Receipt::file(&self.archive.folder()?, blocks).name));
        self.archive.join(frontier, blocks, receipt).await
    }

    fn report<T: Send + 'static>(&self, backlog: &Backlog<T>) -> Result<()> {
        let standing = backlog.standing();
        let shown = serde_json::to_value(&standing)?;
        self.activity.update(|report| _ = report.detail.insert("queue".into(), shown));
        match standing.trouble {
            Some(trouble) => self.activity.fail(Phase::Retrying, &anyhow!(trouble)),
            None => self.activity.enter(Phase::Running),
        }
        Ok(())
    }
}
