//! A source's life, from checking its settings to cutting its streams.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use tokio_util::sync::CancellationToken;
use weir_chain::evm::{self, FilterSpec};
use weir_chain::follow;
use weir_firehose::archive::Archives;
use weir_stream::{Activity, Coverage, Digest, Order, Schema, Space, Store, Stream};

use crate::feeds::{self, Feed, Probe};
use crate::{Detail, EthCaller, SourceConfig, StartBlock, evm_rpc, node};

/// All that a running source is given.
pub struct Context {
    pub name: String,
    pub config: SourceConfig,
    pub store: Store,
    /// For what the source keeps beside its streams.
    pub space: Space,
    /// Without them, it takes no history from others.
    pub archives: Option<Arc<Archives>>,
    pub activity: Activity,
    pub cancel: CancellationToken,
}

impl Context {
    pub(crate) fn follow_options(&self) -> follow::Options {
        let options = &self.config.options;
        let on_forked = Some(weir_firehose::forked::keeper(&self.name));
        follow::Options { to: options.to, adopt_start: options.from.is_none(), space: self.space, on_forked }
    }

    /// The streams that hold a filter's logs each.
    pub(crate) fn filter_streams(&self) -> Vec<Stream> {
        filter_streams(&self.store, &self.name)
    }
}

fn filter_streams(store: &Store, name: &str) -> Vec<Stream> {
    let prefix = format!("{name}.");
    store.streams().into_iter().filter(|stream| stream.name().starts_with(&prefix)).collect()
}

/// Where a source keeps files of its own. Whoever removes the source deletes it.
pub fn folder(store: &Store, name: &str) -> PathBuf {
    store.path().join("sources").join(name)
}

/// Checks a new source, and returns its settings with the start resolved, and its stream's schema. It stores nothing.
pub async fn prepare(mut config: SourceConfig, folder: Option<&Path>) -> Result<(SourceConfig, Schema)> {
    if node::handles(&config) {
        return node::prepare(config).await;
    }
    let feeds = feeds::parse(&config.specs, folder)?;
    let options = &mut config.options;
    options.check()?;
    let logs_only = options.detail == Some(Detail::Logs);
    ensure!(
        !logs_only || supports_logs_detail(&config.specs),
        "only `evm-rpc` can fetch logs alone\nhelp: leave out --detail"
    );
    let genesis = feeds.iter().any(Feed::starts_anywhere).then_some(0);
    let mut probes = Vec::new();
    for feed in feeds {
        probes.push(feed.probe(options).await?);
    }
    let probe = probes.into_iter().try_fold(None, |known, probe| agree(known, probe).map(Some))?.context("no feed")?;
    let first = match options.from {
        None => probe.first.or(genesis),
        Some(StartBlock::Number(number)) => Some(number),
        Some(StartBlock::BehindHead(offset)) => {
            let head = probe.head.context("this source cannot tell its head\nhelp: pass a number to --from")?;
            Some(head.saturating_sub(offset))
        }
    };
    if let (Some(first), Some(to)) = (first, options.to) {
        ensure!(
            first <= to,
            "the source would start at block {first}, after its end at {to}\nhelp: check --from and --to"
        );
    }
    options.from = first.map(StartBlock::Number);
    let coverage = Coverage {
        chain_id: probe.chain_id,
        first_block: first.unwrap_or_default(),
        detail: if logs_only { evm::Detail::Logs.to_string() } else { probe.detail },
        filter: String::new(),
    };
    let lane = rand::random::<[u8; 16]>().to_vec().into();
    let schema = Schema { payload_type: probe.payload_type, order: Order::Block.into(), lane, ..Schema::default() };
    Ok((config, covering(schema, coverage)))
}

/// Refuses a `--queue` that workers could not serve, on a node whose `--archive` is `archive`.
pub async fn check_queue(config: &SourceConfig, archive: Option<&str>) -> Result<()> {
    let Some(queue) = &config.options.queue else { return Ok(()) };
    ensure!(
        supports_logs_detail(&config.specs),
        "workers fetch only from `evm-rpc` endpoints\nhelp: leave out --queue"
    );
    ensure!(
        config.options.detail != Some(Detail::Logs),
        "workers fill the archive, which holds only whole blocks\nhelp: leave out --queue, or pass --detail full"
    );
    let archive = archive.context(
        "workers cannot reach an archive in the data folder\nhelp: start the node with --archive s3://BUCKET/PREFIX",
    )?;
    weir_chain::objects::check_has_no_secret(archive)?;
    evm_rpc::check_has_no_secret(&feeds::rpc_urls(&config.specs), &config.options)?;
    weir_queue::check(queue).await
}

/// Racing feeds must give the same blocks.
fn agree(known: Option<Probe>, new: Probe) -> Result<Probe> {
    let Some(known) = known else { return Ok(new) };
    for (what, one, other) in [
        ("block type", &known.payload_type, &new.payload_type),
        ("chain", &known.chain_id, &new.chain_id),
        ("detail", &known.detail, &new.detail),
    ] {
        if one != other && !one.is_empty() && !other.is_empty() {
            bail!(
                "the specs differ in their {what}: {one} and {other}\nhelp: add them as separate sources, or to race traced blocks with others, pass --detail full"
            );
        }
    }
    Ok(Probe {
        chain_id: known.chain_id.max(new.chain_id),
        first: known.first.into_iter().chain(new.first).min(),
        head: known.head.max(new.head),
        ..known
    })
}

fn covering(schema: Schema, coverage: Coverage) -> Schema {
    let Coverage { chain_id, first_block, detail, filter } = &coverage;
    let seed = Digest::of([chain_id.as_bytes(), &first_block.to_be_bytes(), detail.as_bytes(), filter.as_bytes()]);
    Schema { seed: seed.to_bytes(), coverage: Some(coverage), ..schema }
}

/// Writes the source's streams until it is cancelled, its input ends, or block `to` is final.
/// It retries what may pass, so an error means that it has halted.
pub async fn run(cx: Context) -> Result<()> {
    if node::handles(&cx.config) {
        return node::run(cx).await;
    }
    cx.config.options.check()?;
    let feeds = feeds::parse(&cx.config.specs, Some(&folder(&cx.store, &cx.name)))?;
    if let (Some(Detail::Logs), [Feed::Rpc(urls)]) = (cx.config.options.detail, &feeds[..]) {
        return evm_rpc::run_logs(urls, &cx).await;
    }
    if let ([Feed::Rpc(urls)], Some(archive)) = (&feeds[..], cx.shared_archive().await?) {
        let Some(ended) = cx.cancel.run_until_cancelled(evm_rpc::catch_up(urls, &cx, archive)).await else {
            return Ok(());
        };
        ended?;
    }
    feeds::run(feeds, &cx, cx.store.stream(&cx.name)?.writer()?).await
}

/// The specs, with no secret in them.
pub fn describe(config: &SourceConfig) -> String {
    if node::handles(config) {
        return node::describe(config);
    }
    config.specs.iter().map(|spec| feeds::describe(spec)).collect::<Vec<_>>().join(" ")
}

/// Voids all that a stopped source holds after `last_kept_block`, final or not. It blocks.
pub fn rewind(store: &Store, name: &str, space: Space, config: &SourceConfig, last_kept_block: u64) -> Result<()> {
    if node::handles(config) {
        return node::rewind(store, name, space, last_kept_block);
    }
    let streams = filter_streams(store, name).into_iter().chain([store.stream(name)?]);
    let mut writers = streams.map(|stream| stream.writer()).collect::<Result<Vec<_>, _>>()?;
    let mut txn = store.begin();
    for writer in &mut writers {
        follow::rewind(writer, space, last_kept_block, &mut txn)?;
    }
    Ok(txn.commit()?)
}

pub fn supports_logs_detail(specs: &[String]) -> bool {
    !specs.is_empty() && specs.iter().all(|spec| feeds::rpc_url(spec).is_some())
}

/// The stream that a plugin with this filter reads. If that makes a new one, the next [`run`] fills it. It blocks.
pub fn stream_for(store: &Store, name: &str, config: &SourceConfig, filter_json: &str) -> Result<String> {
    if config.options.detail != Some(Detail::Logs) {
        return Ok(name.into());
    }
    let spec = FilterSpec::parse(filter_json)?;
    let filter = spec.to_json();
    let own = format!("{name}.{}", const_hex::encode(&Digest::of([filter.as_bytes()]).0[..8]));
    if store.stream(&own).is_err() {
        let handle = Schema::clone(&store.stream(name)?.status().schema);
        let coverage = Coverage { filter, ..handle.coverage.clone().unwrap_or_default() };
        let schema = covering(handle, coverage);
        spec.check_coverage(&schema)?;
        store.create(&own, schema)?.commit()?;
    }
    Ok(own)
}

/// Runs `eth_call` on the source's endpoints, if it has any. Call this inside the tokio runtime.
pub fn eth_caller(config: &SourceConfig, store: &Store, space: Space) -> Result<Option<Arc<EthCaller>>> {
    let urls = feeds::rpc_urls(&config.specs);
    (!urls.is_empty()).then(|| EthCaller::new(&urls, &config.options, store, space).map(Arc::new)).transpose()
}
