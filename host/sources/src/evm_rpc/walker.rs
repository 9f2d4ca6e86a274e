//! Brings one stream to the endpoint's head: forward by number, and back by hash to where a fork began.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use futures::{Stream, StreamExt, stream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use weir_chain::follow::{self, Body, Follower, ForkError, Placed};
use weir_stream::{Activity, Phase};

use super::client::{Client, Fatal};
use super::endpoint::Call;
use super::head::Head;
use super::health::backoff;
use super::hex::{Fixed, Hash};
use super::json::Header;

/// More missing heights in a row than this are a node's gap, and not the chain's.
pub const MAX_SKIPPED_HEIGHTS: u64 = 200;
/// Blocks are fetched in groups of about this size as stored.
const GROUP_BYTES: u64 = 512 << 10;
const MAX_GROUP_BLOCKS: u64 = 25;
/// A fault that passes within this many tries is not worth reporting.
const QUIET_TRIES: u32 = 3;

pub type Loaded = (follow::Header, Option<Body>);

/// Fetches blocks at one level of detail.
pub trait Loader: Send + Sync + 'static {
    /// The blocks at these heights, in order, without those that the endpoint lacks.
    fn by_number(&self, numbers: Range<u64>) -> impl Future<Output = Result<Vec<Loaded>>> + Send;

    fn by_hash(&self, hash: Hash) -> impl Future<Output = Result<Loaded>> + Send;

    /// Takes a faster way over what is deep in the past, if it has one.
    fn catch_up(_walker: &Walker<Self>, _head: Head) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

pub struct Walker<L: ?Sized> {
    pub client: Arc<Client>,
    pub loader: Arc<L>,
    pub follower: Follower,
    pub activity: Activity,
    /// Other feeds share the fork tree, so the longest branch wins and not the endpoint's.
    pub is_racing: bool,
}

impl<L: Loader> Walker<L> {
    /// Returns only if the stream cannot go on.
    pub async fn run(&self, mut heads: watch::Receiver<Option<Head>>) -> Result<()> {
        let (mut faults, mut stuck_at) = (0, None);
        heads.wait_for(Option::is_some).await?;
        loop {
            let head = (*heads.borrow_and_update()).context("the head is unknown")?;
            let Err(error) = self.reach(head, &heads).await else {
                faults = 0;
                heads.changed().await?;
                continue;
            };
            if error.is::<Fatal>() || matches!(error.downcast_ref(), Some(ForkError::BelowFinal { .. })) {
                return Err(error);
            }
            let next = self.follower.next_block();
            faults = if stuck_at.replace(next) == Some(next) { faults + 1 } else { 0 };
            let error = error.context(format!("cannot fetch block {next}"));
            if faults == QUIET_TRIES {
                tracing::warn!("{error:#}");
            }
            if faults >= QUIET_TRIES {
                self.activity.fail(Phase::Retrying, &error);
            }
            self.client.shun(self.client.leader());
            let _ = timeout(backoff(faults), heads.changed()).await;
        }
    }

    async fn reach(&self, head: Head, heads: &watch::Receiver<Option<Head>>) -> Result<()> {
        let follower = &self.follower;
        if follower.tip().is_none() && self.activity.report().state == Phase::Starting {
            self.checked().await?;
        }
        L::catch_up(self, head).await?;
        let target = match follower.to() {
            Some(to) if to < head.header.number.0 => self.header_from(to).await?,
            _ => head.header,
        };
        let number = target.number.0;
        if number > follower.next_block() {
            self.advance(follower.next_block()..number + 1, head.final_number).await?;
            if heads.has_changed()? {
                // The target may have been orphaned since.
                return Ok(());
            }
        }
        if number >= follower.first_open_block() {
            self.adopt(target.hash).await?;
        } else if follower.last_final().is_some_and(|last| last.number == number && last.hash != target.hash.0[..]) {
            self.client.distrust();
        }
        if let Some(final_number) = head.final_number {
            follower.finalize(&target.hash.0, final_number);
        }
        self.checked().await
    }

    /// Notes that the tip agrees with upstream, once any undo is durable.
    pub async fn checked(&self) -> Result<()> {
        if self.activity.report().state != Phase::Running {
            self.follower.flush().await?;
            self.activity.enter(Phase::Running);
        }
        Ok(())
    }

    /// See [`header_from`].
    pub async fn header_from(&self, number: u64) -> Result<Header> {
        header_from(&self.client, number).await
    }

    /// Makes the endpoint's branch the canonical one, even if it is no longer than ours.
    pub async fn adopt(&self, hash: Hash) -> Result<()> {
        if self.follower.is_canonical(&hash.0) {
            return Ok(());
        }
        self.link(self.loader.by_hash(hash).await?).await
    }

    async fn link(&self, (header, body): Loaded) -> Result<()> {
        let hash = header.hash.clone();
        let mut lowest = header.number;
        let mut doubted = false;
        let mut placed = self.follower.push(header, body).await?;
        while let Placed::Waiting(parent) = placed {
            if lowest <= self.follower.next_block() && !std::mem::replace(&mut doubted, true) {
                // What looks like a fork may be another chain altogether.
                self.client.distrust();
            }
            let (header, body) = self.loader.by_hash(Fixed(parent[..].try_into()?)).await?;
            if header.number >= lowest {
                bail!("block {lowest} has block {} for its parent", header.number);
            }
            lowest = header.number;
            placed = self.follower.push(header, body).await?;
        }
        if self.is_racing { Ok(()) } else { self.follower.choose(&hash).map(drop) }
    }

    /// Links the blocks at these heights, in order.
    async fn advance(&self, numbers: Range<u64>, final_number: Option<u64>) -> Result<()> {
        let mut groups = std::pin::pin!(groups(self.loader.clone(), numbers, self.client.limits.concurrency));
        while let Some(fetched) = groups.next().await {
            let (end, blocks) = fetched?;
            // A height that is missing was skipped, or else the next block's parent link fetches it.
            for (header, body) in blocks {
                self.link((follow::Header { final_number, ..header }, body)).await?;
                self.checked().await?;
            }
            if end > self.follower.next_block() + MAX_SKIPPED_HEIGHTS {
                return Err(lacking(self.follower.next_block()));
            }
        }
        Ok(())
    }
}

/// The first block at or above a height.
pub async fn header_from(client: &Client, number: u64) -> Result<Header> {
    for height in number..=number + MAX_SKIPPED_HEIGHTS {
        if let Some(header) = client.get(Call::block_at(height, false)).await? {
            return Ok(header);
        }
    }
    Err(lacking(number))
}

/// Fetches several groups of blocks at once. Each comes in order, with the height after it.
pub fn groups<L: Loader>(
    loader: Arc<L>,
    numbers: Range<u64>,
    concurrency: usize,
) -> impl Stream<Item = Result<(u64, Vec<Loaded>)>> {
    let (group, mut next) = (Arc::new(AtomicU64::new(1)), numbers.start);
    let size = group.clone();
    let groups = std::iter::from_fn(move || {
        let heights = next..numbers.end.min(next + size.load(Ordering::Relaxed));
        next = heights.end;
        let loader = loader.clone();
        let fetch = |heights: Range<u64>| async move { (heights.end, loader.by_number(heights).await) };
        (!heights.is_empty()).then(|| AbortOnDropHandle::new(tokio::spawn(fetch(heights))))
    });
    stream::iter(groups).buffered(concurrency).map(move |fetched| {
        let (end, blocks) = fetched?;
        let blocks = blocks?;
        let bytes = blocks.iter().filter_map(|(_, body)| body.as_ref()).map(|it| it.payload.len() + it.view.len());
        let fitting = GROUP_BYTES * blocks.len() as u64 / (bytes.sum::<usize>() as u64).max(1);
        let most = MAX_GROUP_BLOCKS.min(group.load(Ordering::Relaxed) * 2);
        group.store(fitting.clamp(1, most), Ordering::Relaxed);
        Ok((end, blocks))
    })
}

pub fn lacking(number: u64) -> anyhow::Error {
    anyhow::anyhow!(
        "the endpoint does not have block {number}\nhelp: if it has pruned that block, use an archive node or a later --from"
    )
}

/// Asks a few times for what a node just behind will have in a moment.
pub async fn insist<T, Attempt>(client: &Client, mut attempt: impl FnMut() -> Attempt) -> Result<Option<T>>
where
    Attempt: Future<Output = Result<Option<T>>>,
{
    for faults in 0..QUIET_TRIES {
        if let Some(found) = attempt().await? {
            return Ok(Some(found));
        }
        client.shun(client.leader());
        sleep(backoff(faults)).await;
    }
    Ok(None)
}
