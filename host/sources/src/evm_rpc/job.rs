//! A worker's job: fetching a range of final blocks into the archive.
//!
//! A bundle is never replaced, so none is written before parent links show that it is complete.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use bytes::Bytes;
use futures::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use weir_chain::evm::PAYLOAD_TYPE;
use weir_chain::follow;
use weir_firehose::archive::{Location, RangeWriter, Receipt};
use weir_queue::Job;
use weir_stream::{Digest, Space};

use super::client::Client;
use super::endpoint::Call;
use super::full::FullLoader;
use super::hex::Fixed;
use super::identity::Identity;
use super::json::Header;
use super::walker::{Loaded, Loader, groups, header_from, lacking};
use crate::{Context, SourceOptions};

pub const RANGE_JOB: &str = "blocks-1";
/// Without this, a job whose endpoints are gone would hold its worker for ever.
const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PLAIN_WORD: usize = 12;
/// Blocks that wait to be packed.
const BLOCKS_AHEAD: usize = 16;

/// URLs and headers keep their `${VAR}`, for the worker to expand.
#[derive(Clone, Serialize, Deserialize)]
pub struct RangeJob {
    location: Location,
    urls: Vec<String>,
    options: SourceOptions,
    chain_id: u64,
    /// The stream's.
    first_block: u64,
    /// A final block past the range, which the worker's endpoint must have.
    anchor: (u64, [u8; 32]),
    blocks: Range<u64>,
}

/// Refuses what may be a key, unless it is a `${VAR}`.
pub fn check_has_no_secret(urls: &[String], options: &SourceOptions) -> Result<()> {
    for url in urls {
        let after_scheme = url.split_once("://").map_or(&url[..], |(_, rest)| rest).trim_end_matches('/');
        let user = after_scheme.split(['/', '?']).next().and_then(|authority| authority.rsplit_once('@'));
        let path = after_scheme.split_once(['/', '?']).map(|(_, path)| path);
        let may_hold_key = path.is_some_and(|path| !path.contains("${") || has_long_word(path));
        ensure!(
            !may_hold_key && user.is_none_or(|(user, _)| user.ends_with('}')),
            "an endpoint's URL may hold a key, which jobs would carry to workers\n\
             help: write it as 'evm-rpc:${{RPC_URL}}', and set that variable for the node and the workers"
        );
    }
    ensure!(
        options.rpc_header.iter().all(|header| header
            .split_once(':')
            .is_some_and(|(_, value)| value.contains("${") && !has_long_word(value))),
        "an --rpc-header may hold a key, which jobs would carry to workers\n\
         help: write its value as ${{VAR}}, and set that variable for the node and the workers"
    );
    Ok(())
}

/// Outside its variables. `v2` and `Bearer` are too short to be keys.
fn has_long_word(text: &str) -> bool {
    let mut written = text.split("${").enumerate().map(|(index, part)| match part.split_once('}') {
        Some((_, after)) if index > 0 => after,
        _ => part,
    });
    written.any(|part| part.split(['/', '?', '&', '=', ' ']).any(|word| word.len() > LONGEST_PLAIN_WORD))
}

impl RangeJob {
    /// The pattern of a source's jobs.
    pub(super) fn new(cx: &Context, location: Location, first_block: u64, anchor: &Header) -> Result<Self> {
        let urls = crate::feeds::rpc_urls(&cx.config.specs);
        let options = SourceOptions { queue: None, ..cx.config.options.clone() };
        check_has_no_secret(&urls, &options)?;
        weir_chain::objects::check_has_no_secret(&location.place)?;
        let chain_id = cx.store.stream(&cx.name)?.status().schema.coverage.clone().unwrap_or_default().chain_id;
        let (chain_id, anchor) =
            (chain_id.parse().context("the stream has no chain id")?, (anchor.number.0, anchor.hash.0));
        Ok(Self { location, urls, options, chain_id, first_block, anchor, blocks: 0..0 })
    }

    pub(super) fn of(&self, blocks: Range<u64>) -> Result<Job> {
        let job = Self { blocks, ..self.clone() };
        let key = const_hex::encode(Digest::of([&serde_json::to_vec(&(&job.location, &job.blocks))?[..]]).0);
        Ok(Job { kind: RANGE_JOB.into(), key, label: job.label(), body: serde_json::to_vec(&job)?.into() })
    }

    fn label(&self) -> String {
        format!("blocks {} to {}", self.blocks.start, self.blocks.end.saturating_sub(1))
    }
}

/// Runs range jobs. It keeps its last client, with what that has learnt of the endpoints.
#[derive(Default)]
pub struct RangeWorker(Mutex<Option<Arc<Client>>>);

impl RangeWorker {
    /// Says what it did.
    pub async fn run(&self, body: &[u8]) -> Result<String> {
        let job: RangeJob = serde_json::from_slice(body).context("the job is not valid")?;
        ensure!(!job.blocks.is_empty(), "the job has no blocks");
        job.options.check()?;
        let (folder, label) = (job.location.open()?, job.label());
        if Receipt::file(&folder, &job.blocks).exists().await? {
            return Ok(format!("found {label} in {}", folder.shown()));
        }
        let client = Client::shared(&job.urls, &job.options, Space(job.chain_id))?;
        *client.identity.lock() = Identity { chain_id: Some(job.chain_id), ..Identity::default() };
        client.endpoints.iter().for_each(|endpoint| endpoint.health.lock().pardon());
        *self.0.lock() = Some(client.clone());
        let fetch = Fetch { loader: Arc::new(FullLoader::new(client.clone())), client, job };
        let (parent, last) = fetch.patiently(fetch.borders()).await?;

        let mut writer = RangeWriter::new(folder.clone(), PAYLOAD_TYPE, fetch.job.blocks.clone(), parent.clone())?;
        let (blocks, mut inbox) = mpsc::channel::<Loaded>(BLOCKS_AHEAD);
        let packing = spawn_blocking(move || {
            while let Some((header, body)) = inbox.blocking_recv() {
                writer.push(&header, body.context("a block has no body")?)?;
            }
            anyhow::Ok(writer)
        });
        let fetched = fetch.in_order(parent.1, &last, blocks).await;
        let writer = packing.await??;
        fetched?;
        spawn_blocking(|| writer.finish()).await??;
        Ok(format!("put {label} in {}", folder.shown()))
    }
}

/// The first block at or above a height. A height that the endpoint only lacks is not taken as skipped.
pub async fn first_from(client: &Client, height: u64) -> Result<Header> {
    match header_from(client, height).await? {
        header if header.number.0 == height => Ok(header),
        _ => Ok(across(client, height).await?.0),
    }
}

/// As [`first_from`], with that block's parent.
async fn across(client: &Client, height: u64) -> Result<(Header, Header)> {
    let mut above = header_from(client, height).await?;
    loop {
        let parent: Option<Header> = client.get(Call::block_of(above.parent_hash, false)).await?;
        let parent = parent.filter(|parent| parent.hash == above.parent_hash && parent.number.0 < above.number.0);
        let parent = parent.ok_or_else(|| lacking(above.number.0.saturating_sub(1)))?;
        if parent.number.0 < height {
            return Ok((above, parent));
        }
        above = parent;
    }
}

struct Fetch {
    job: RangeJob,
    client: Arc<Client>,
    loader: Arc<FullLoader>,
}

impl Fetch {
    /// Waits for `work` for as long as some endpoint is in order.
    async fn patiently<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match (timeout(PATIENCE, &mut work).await, self.client.trouble()) {
                (Ok(outcome), _) => return outcome,
                (Err(_), Some(trouble)) => return Err(anyhow!("cannot use the RPC endpoint {trouble}")),
                (Err(_), None) => {}
            }
        }
    }

    /// The number and the hash of the block before the range, and the hash of the last block in it.
    async fn borders(&self) -> Result<((Option<u64>, Bytes), Bytes)> {
        let RangeJob { anchor, blocks, first_block, .. } = &self.job;
        ensure!(
            header_from(&self.client, anchor.0).await?.hash.0 == anchor.1,
            "the worker's endpoint has another block {} than the node's\nhelp: give workers endpoints of the same chain",
            anchor.0
        );
        let (before, parent) = match blocks.start == *first_block {
            true => (None, first_from(&self.client, blocks.start).await?.parent_hash),
            false => {
                across(&self.client, blocks.start).await.map(|(_, parent)| (Some(parent.number.0), parent.hash))?
            }
        };
        let last = across(&self.client, blocks.end).await?.1;
        Ok(((before, parent.0.to_vec().into()), last.hash.0.to_vec().into()))
    }

    /// Sends the blocks after the one with the hash `tip`, through the one with the hash `last`.
    async fn in_order(&self, mut tip: Bytes, last: &Bytes, blocks: mpsc::Sender<Loaded>) -> Result<()> {
        let mut next = self.job.blocks.start;
        let mut groups =
            std::pin::pin!(groups(self.loader.clone(), self.job.blocks.clone(), self.client.limits.concurrency));
        while tip != last {
            let group = match self.patiently(async { groups.next().await.transpose() }).await? {
                Some((_, group)) => group,
                None => vec![self.by_hash(last).await?],
            };
            for block in group {
                // A height that is missing was skipped, or else the next block's parent link fetches it.
                let mut branch = vec![block];
                while let Some((follow::Header { parent, number, .. }, _)) =
                    branch.last().filter(|it| it.0.parent != tip)
                {
                    let (parent, number) = (self.by_hash(parent).await?, *number);
                    ensure!(
                        (next..number).contains(&parent.0.number),
                        "block {number} does not follow the blocks before it"
                    );
                    branch.push(parent);
                }
                for block in branch.into_iter().rev() {
                    ensure!(
                        (next..self.job.blocks.end).contains(&block.0.number),
                        "block {} is out of order",
                        block.0.number
                    );
                    (tip, next) = (block.0.hash.clone(), block.0.number + 1);
                    blocks.send(block).await.ok().context("the blocks could not be packed")?;
                }
            }
        }
        Ok(())
    }

    async fn by_hash(&self, hash: &[u8]) -> Result<Loaded> {
        self.patiently(self.loader.by_hash(Fixed(hash.try_into()?))).await
    }
}
