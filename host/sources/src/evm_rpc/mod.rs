//! The `evm-rpc` source: any chain that speaks Ethereum's JSON-RPC, through the endpoints that people really have.
//!
//! From the bottom up: a [`transport`] carries requests to an [`endpoint`], and the [`client`] picks among endpoints.
//! The [`head`] is watched once for the source. A [`walker`] brings each stream up to it, with blocks from
//! [`full`], or from [`logs`] and [`ranges`].

mod backfill;
mod buffer;
mod call;
mod client;
mod convert;
mod doubt;
mod endpoint;
mod full;
mod head;
mod health;
mod hex;
mod identity;
mod job;
mod json;
mod logs;
mod queries;
mod range;
mod ranges;
mod receipts;
mod refusal;
mod transport;
mod walker;

use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use futures::future::join_all;
use tokio::time::{Instant, sleep_until};
use weir_chain::evm::FilterSpec;
use weir_chain::follow::{Follower, follow};
use weir_stream::{Activity, Area, Stream};

pub use backfill::catch_up;
pub use call::EthCaller;
pub use client::Fatal;
pub use convert::{MODEL_VERSION, stored, timestamp};
pub use job::{RANGE_JOB, RangeWorker, check_has_no_secret};

use crate::feeds::Probe;
use crate::phase::{Needs, mirror};
use crate::{Context, SourceOptions};
use client::Client;
use endpoint::Call;
use full::FullLoader;
use head::Watcher;
use health::Condition;
use hex::Fixed;
use identity::{Identity, Verdict};
use logs::{BlockLogs, LogsLoader};
use walker::Walker;

/// How long a new source waits for an endpoint that is failing, and for one that asks it to slow down.
const PROBE_PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);
const THROTTLED_PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
const GENESIS_KEY: &[u8] = b"genesis";

/// Checks that some endpoint answers, and that those which do serve one chain.
pub async fn probe(urls: &[String], options: &SourceOptions) -> Result<Probe> {
    let client = Client::new(urls, options)?;
    let start = Instant::now();
    loop {
        let verdicts = join_all((0..urls.len()).map(|index| client.verify(index))).await;
        for (endpoint, verdict) in client.endpoints.iter().zip(&verdicts) {
            if let Verdict::Wrong(reason) = verdict {
                bail!("{}: {reason}\nhelp: a source's endpoints must all serve one chain", endpoint.transport.label);
            }
        }
        if verdicts.iter().any(|verdict| matches!(verdict, Verdict::Right)) {
            break;
        }
        let (not_before, patience) = match &*client.endpoints[client.leader()].health.lock() {
            it if matches!(it.condition, Condition::Throttled(_)) => (it.not_before, THROTTLED_PATIENCE),
            it => (it.not_before, PROBE_PATIENCE),
        };
        if not_before > start + patience {
            return Err(unusable(&client));
        }
        sleep_until(not_before).await;
    }
    let latest = tokio::time::timeout(THROTTLED_PATIENCE, client.get::<json::Header>(Call::block_tagged("latest")));
    let head = latest.await.map_err(|_| unusable(&client))??.context("the endpoint has no latest block")?;
    let chain_id = client.identity.lock().chain_id.unwrap_or_default();
    Ok(Probe::evm(chain_id.to_string(), head.number.0))
}

fn unusable(client: &Client) -> anyhow::Error {
    let reason = client.trouble().unwrap_or_else(|| "it does not answer".into());
    anyhow::anyhow!(
        "cannot use the RPC endpoint {reason}\nhelp: check the URL and its key, and that the node is running"
    )
}

/// The feed at `full` detail.
pub async fn feed(urls: &[String], cx: &Context, follower: Follower, activity: &Activity) -> Result<()> {
    let streams = [follower.stream().clone()];
    let upstream = Upstream::open(urls, cx, &streams)?;
    let client = upstream.client.clone();
    let loader = Arc::new(FullLoader::new(client.clone()));
    let is_racing = cx.config.specs.len() > urls.len();
    let walker = Walker { client, loader, follower, activity: Activity::default(), is_racing };
    let watcher = upstream.watcher(&streams);
    tokio::select! {
        ended = walker.run(watcher.heads.subscribe()) => ended,
        error = upstream.watch(&watcher, activity, vec![walker.activity.clone()]) => Err(error),
    }
}

/// A whole source at `logs` detail. Its streams share the head, the endpoints and each new block's logs.
pub async fn run_logs(urls: &[String], cx: &Context) -> Result<()> {
    let streams = cx.filter_streams();
    let upstream = Upstream::open(urls, cx, &streams)?;
    let watcher = upstream.watcher(&streams);
    let blocks = Arc::new(BlockLogs::new(upstream.client.clone()));
    let activities: Vec<Activity> = streams.iter().map(|_| Activity::default()).collect();
    // One stream's halt stops the others, which are then awaited so that their writers are dropped.
    let stop = cx.cancel.child_token();
    let fill = async |stream: &Stream, activity: &Activity| {
        let filter = stream.status().schema.coverage.clone().unwrap_or_default().filter;
        let loader = Arc::new(LogsLoader::new(blocks.clone(), &FilterSpec::parse(&filter)?));
        follow(stream.writer()?, cx.follow_options(), async |follower| {
            let walker = Walker {
                client: upstream.client.clone(),
                loader,
                follower,
                activity: activity.clone(),
                is_racing: false,
            };
            stop.run_until_cancelled(walker.run(watcher.heads.subscribe())).await.unwrap_or(Ok(()))
        })
        .await?;
        activity.enter(weir_stream::Phase::Done);
        anyhow::Ok(())
    };
    let fills = streams
        .iter()
        .zip(&activities)
        .map(|(stream, activity)| futures::TryFutureExt::inspect_err(fill(stream, activity), |_| stop.cancel()));
    let mut all = std::pin::pin!(async {
        let ended: Result<()> = join_all(fills).await.into_iter().collect();
        if streams.is_empty() && cx.config.options.to.is_none() {
            stop.cancelled().await;
        }
        ended
    });
    tokio::select! {
        ended = &mut all => ended,
        error = upstream.watch(&watcher, &cx.activity, activities.clone()) => {
            stop.cancel();
            all.await.and(Err(error))
        }
    }
}

/// A running source's hold on its client.
struct Upstream<'a> {
    cx: &'a Context,
    client: Arc<Client>,
}

impl<'a> Upstream<'a> {
    /// Tells the client which chain is stored.
    fn open(urls: &[String], cx: &'a Context, streams: &[Stream]) -> Result<Self> {
        let client = Client::shared(urls, &cx.config.options, cx.space)?;
        let coverage = cx.store.stream(&cx.name)?.status().schema.coverage.clone().unwrap_or_default();
        let genesis = cx.store.get(Area::Meta, &cx.space.key(GENESIS_KEY))?;
        let genesis = genesis.and_then(|hash| hash[..].try_into().ok()).map(Fixed);
        *client.identity.lock() =
            Identity { chain_id: coverage.chain_id.parse().ok(), genesis, streams: streams.into() };
        client.endpoints.iter().for_each(|endpoint| endpoint.health.lock().pardon());
        Ok(Self { cx, client })
    }

    fn watcher(&self, streams: &[Stream]) -> Watcher<'_> {
        let stored = streams.iter().filter_map(|stream| stream.status().progress.number()).max();
        Watcher::new(&self.client, &self.cx.config.options, stored.unwrap_or_default())
    }

    /// Watches the head, and reports on it and on `parts`, until the source must halt.
    async fn watch(&self, watcher: &Watcher<'_>, activity: &Activity, mut parts: Vec<Activity>) -> anyhow::Error {
        parts.insert(0, Activity::default());
        tokio::select! {
            error = watcher.run(&parts[0]) => error,
            Err(error) = self.remember_genesis(watcher) => error,
            never = mirror(activity, &parts, Needs::All) => match never {},
        }
    }

    async fn remember_genesis(&self, watcher: &Watcher<'_>) -> Result<()> {
        watcher.heads.subscribe().wait_for(Option::is_some).await.map(drop)?;
        let (store, key) = (&self.cx.store, self.cx.space.key(GENESIS_KEY));
        let genesis = self.client.identity.lock().genesis;
        if let (Some(genesis), None) = (genesis, store.get(Area::Meta, &key)?) {
            let mut txn = store.begin();
            txn.put(Area::Meta, key, genesis.0.to_vec());
            tokio::task::spawn_blocking(|| txn.commit()).await??;
        }
        Ok(())
    }
}

impl Drop for Upstream<'_> {
    fn drop(&mut self) {
        self.client.identity.lock().streams.clear();
        self.cx.activity.update(|report| _ = report.detail.insert("endpoints".into(), self.client.report()));
    }
}
