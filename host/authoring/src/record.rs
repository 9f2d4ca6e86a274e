//! `weir plugin record`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use tokio_util::sync::CancellationToken;
use weir_client::{Client, Start, SubscribeRequest};
use weir_sources::{Detail, SourceConfig, SourceOptions, StartBlock};
use weir_stream::{Activity, Options, Order, Schema, Space, Store};

use crate::fixture::Fixture;
use crate::project::Project;
use crate::rehearsal::say;

const POLL: Duration = Duration::from_millis(20);
/// A recording is watched by someone, so it gives up on a source that keeps failing.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(id = "origin", required = true, multiple = false, args = ["stream", "source"])]
pub struct Record {
    /// A stream in the data folder
    stream: Option<String>,
    /// Fetch from this source instead, with no node: evm-rpc:URL, firehose:URL, demo and so on
    #[arg(long, value_name = "SPEC", requires = "to")]
    source: Option<String>,
    /// The plugin that the fixture is for
    #[arg(long, default_value = ".", value_name = "PATH")]
    plugin: PathBuf,
    /// The input that it is for [default: `chain` for blocks, and otherwise the stream's name]
    #[arg(long, value_name = "NAME")]
    input: Option<String>,
    #[command(flatten)]
    options: SourceOptions,
}

impl Record {
    pub async fn execute(self, node: impl Future<Output = Result<Client>>) -> Result<()> {
        let folder = Project::find(&self.plugin)?.fixtures();
        let fixture = match (&self.stream, self.source) {
            (Some(stream), _) => {
                let from = self.options.from.map(|from| match from {
                    StartBlock::Number(number) => Ok(number),
                    StartBlock::BehindHead(_) => Err(anyhow!("--from takes a number when a stream is recorded")),
                });
                of_stream(&node.await?, stream, from.transpose()?, self.options.to).await?
            }
            (None, source) => {
                of_source(SourceConfig { specs: source.into_iter().collect(), options: self.options }).await?
            }
        };
        let (Some(first), Some(last)) = (fixture.messages.first(), fixture.messages.last()) else {
            bail!("that range holds no message\nhelp: `weir stream info` shows what a stream covers");
        };
        let named = self.input.or(self.stream.filter(|_| fixture.schema.has_records()));
        let path = Fixture::path(&folder, named.as_deref().unwrap_or("chain"));
        fixture.save(&path)?;
        let count = fixture.messages.len();
        say(format_args!("wrote {}: {count} messages, from {} to {}", path.display(), first.mark, last.mark))?;
        say("next: weir plugin test --update")
    }
}

/// `from` and `to` are blocks, or sequences on a stream that has no blocks.
pub async fn of_stream(node: &Client, stream: &str, from: Option<u64>, to: Option<u64>) -> Result<Fixture> {
    let info = node.info(stream).await?;
    let mut request = SubscribeRequest { stream: stream.into(), no_follow: true, ..SubscribeRequest::default() };
    let reached = if info.schema.is_some_and(|schema| schema.order() == Order::Block) {
        (request.start, request.stop_block) = (from.map(Start::Block), to);
        info.progress.and_then(|mark| mark.number())
    } else {
        (request.start, request.stop_sequence) = (from.map(Start::Sequence), to);
        info.head
    };
    ensure!(
        to <= reached,
        "stream `{stream}` has not reached {} yet\nhelp: lower --to, or wait",
        to.unwrap_or_default()
    );
    let (mut reader, mut fixture) = (node.subscribe(request), Fixture::new(Schema::default()));
    while let Some(batch) = reader.next_or_lost().await? {
        batch.events.into_iter().try_for_each(|event| fixture.apply(event.kind))?;
    }
    Ok(fixture)
}

/// Runs a source in a temporary folder until it has reached its `to`.
pub async fn of_source(config: SourceConfig) -> Result<Fixture> {
    const NAME: &str = "source";
    ensure!(
        config.options.detail != Some(Detail::Logs),
        "a source is recorded at full detail\nhelp: to keep only some logs, record the stream that `weir run` stored"
    );
    let folder = tempfile::tempdir()?;
    let store = Store::open(folder.path())?;
    let (config, schema) = weir_sources::prepare(config, Some(&weir_sources::folder(&store, NAME))).await?;
    let (name, last) = (NAME.to_owned(), config.options.to.context("a recording needs --to")?);
    store.create(&name, schema)?.commit()?;
    let stream = store.stream(&name)?;
    let (activity, cancel) = (Activity::default(), CancellationToken::new());
    let context = weir_sources::Context {
        name,
        config,
        store,
        space: Space::random(),
        archives: None,
        activity: activity.clone(),
        cancel: cancel.clone(),
    };
    let reached = || stream.status().progress.number();
    let watch = async {
        let mut healthy = tokio::time::Instant::now();
        while reached() < Some(last) && healthy.elapsed() < PATIENCE {
            tokio::time::sleep(POLL).await;
            if activity.report().error.is_none() {
                healthy = tokio::time::Instant::now();
            }
        }
        cancel.cancel();
        std::future::pending().await
    };
    tokio::select! {
        result = weir_sources::run(context) => result?,
        () = watch => {}
    }
    let trouble = activity.report().error.map(|error| format!(": {error}")).unwrap_or_default();
    ensure!(reached() >= Some(last), "the source ended before block {last}{trouble}");
    let mut reader = stream.subscribe(Options { follow: false, stop_block: Some(last), ..Options::default() })?;
    let mut fixture = Fixture::new(Schema::default());
    while let Some(batch) = reader.next().await? {
        batch.events.into_iter().try_for_each(|event| fixture.apply(event.kind))?;
    }
    Ok(fixture)
}
