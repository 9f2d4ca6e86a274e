//! The `node:URL/STREAM` source: a copy of another node's stream, with its cuts and its finality.
//!
//! Several SPECs name replicas of one stream, and are tried in turn. A copy of a whole
//! stream has the same sequences and digests as the original.

mod copy;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use url::Url;
use weir_chain::follow::IDLE_COMMIT;
use weir_client::{Client, EventKind, Start, SubscribeRequest};
use weir_firehose::archive::Shared;
use weir_stream::secret::{expand, is_loopback, redact};
use weir_stream::{Cursor, Digest, Mark, Order, Parts, Phase, Schema, Space, Status, Store, Txn, blocking};

use self::copy::{Copy, Place};
use crate::history::{History, Witness};
use crate::{Context, SourceConfig, SourceOptions, StartBlock};

const PREFIX: &str = "node:";

pub fn handles(config: &SourceConfig) -> bool {
    config.specs.iter().any(|spec| spec.starts_with(PREFIX))
}

/// The node's URL and the stream's name.
fn split(spec: &str) -> Option<(String, &str)> {
    let (address, stream) = spec.strip_prefix(PREFIX)?.trim_end_matches('/').rsplit_once('/')?;
    let scheme = if address.contains("://") { "" } else { "http://" };
    // What holds these is no stream's name, and may be a token that is out of place.
    (!address.ends_with('/') && !stream.contains(['?', '#', '@'])).then(|| (format!("{scheme}{address}"), stream))
}

pub fn describe(config: &SourceConfig) -> String {
    let one =
        |spec: &String| split(spec).map_or(PREFIX.into(), |(url, stream)| format!("{PREFIX}{}/{stream}", redact(&url)));
    config.specs.iter().map(one).collect::<Vec<_>>().join(" ")
}

fn connect(config: &SourceConfig) -> Result<(Client, String)> {
    let (mut clients, mut name) = (Vec::new(), None);
    for spec in &config.specs {
        let spec = expand(spec)?;
        let parsed = split(&spec).and_then(|(url, stream)| Some((Url::parse(&url).ok()?, stream)));
        let (url, stream) =
            parsed.context("a SPEC does not name a node's stream\nhelp: write each as node:http://HOST:PORT/STREAM")?;
        ensure!(
            name.get_or_insert_with(|| stream.to_owned()) == stream,
            "the SPECs name different streams\nhelp: several SPECs must be replicas of one stream"
        );
        let client = Client::new([url.origin().ascii_serialization()])?;
        let token = url.password().or(Some(url.username())).filter(|token| !token.is_empty());
        ensure!(
            token.is_none() || spec.contains("://") || url.host_str().is_some_and(is_loopback),
            "a SPEC has a token and no scheme\nhelp: write node:https://…, or node:http://… to send it in the clear"
        );
        clients.push(match token {
            Some(token) => client.with_token(token).context("the token has characters that a header cannot hold")?,
            None => client,
        });
    }
    let client = clients.into_iter().reduce(Client::or).context("the source has no SPEC")?;
    Ok((client, name.unwrap_or_default()))
}

fn first_block(config: &SourceConfig) -> Option<u64> {
    match config.options.from {
        Some(StartBlock::Number(number)) => Some(number),
        _ => None,
    }
}

/// The original's schema, for a copy that starts at `from`.
fn narrowed(mut schema: Schema, from: Option<u64>) -> Schema {
    if let Some(from) = from {
        schema.seed = Digest::of([&schema.seed[..], &from.to_be_bytes()]).to_bytes();
        schema.coverage.get_or_insert_default().first_block = from;
    }
    schema
}

pub async fn prepare(mut config: SourceConfig) -> Result<(SourceConfig, Schema)> {
    let SourceOptions { from, to, .. } = config.options;
    ensure!(
        config.options == SourceOptions { from, to, ..Default::default() },
        "a node: source takes only --from and --to"
    );
    let (client, name) = connect(&config)?;
    let info = client.info(&name).await.map_err(|error| match error {
        weir_client::Error::Unreachable(_) => {
            anyhow!("{}: {error}\nhelp: check that it runs, and that this is its --grpc address", describe(&config))
        }
        refused => refused.into(),
    })?;
    let mut schema = info.schema.context("the server gave no schema")?;
    weir_stream::check_tables(&schema.tables)
        .map_err(|reason| anyhow!("the server's schema is not valid: {reason}"))?;
    ensure!(
        schema.order() == Order::Block || (from, to) == (None, None),
        "--from and --to need a stream that follows one chain"
    );
    let from = from.map(|from| match from {
        StartBlock::Number(number) => number,
        StartBlock::BehindHead(offset) => {
            info.progress.and_then(|head| head.number()).unwrap_or(0).saturating_sub(offset).max(schema.first_block())
        }
    });
    ensure!(
        from.is_none_or(|from| from >= schema.first_block()),
        "`{name}` starts at block {}\nhelp: pass that or a later --from",
        schema.first_block()
    );
    config.options.from = from.filter(|from| *from > schema.first_block()).map(Into::into);
    if schema.lane.is_empty() {
        schema.lane = Space::random().key(&[]).into();
    }
    let from = first_block(&config);
    Ok((config, narrowed(schema, from)))
}

/// The replicas, and their name for the stream.
struct Peers<'a>(&'a Client, &'a str);

impl Witness for Peers<'_> {
    async fn block_from(&self, number: u64) -> Result<Mark> {
        let request = SubscribeRequest {
            stream: self.1.into(),
            start: Some(Start::Block(number)),
            no_follow: true,
            ..Default::default()
        };
        let mut reader = self.0.subscribe(request);
        let mut lost = 0;
        loop {
            let batch = match reader.next_or_lost().await {
                Err(weir_client::Error::Unreachable(_)) if lost < self.0.replicas() => {
                    lost += 1;
                    continue;
                }
                batch => batch?.with_context(|| format!("the other node does not have block {number} yet"))?,
            };
            for event in batch.events {
                if let EventKind::Data { message, .. } = event.kind {
                    return Ok(message.mark);
                }
            }
        }
    }
}

/// Takes from the archive what the original has put there, so that only the rest is copied.
async fn catch_up(cx: &Context, peers: Peers<'_>, archive: Shared) -> Result<()> {
    archive.defer();
    let history = History { cx, archive, witness: peers, activity: &cx.activity };
    // A cursor of the copy's own is one that any replica can match.
    let resume_there = |status: &Status, txn: &mut Txn| {
        Place { cursor: Some(Cursor::at_head(status).to_string()), offset: 0 }.stage(cx.space, txn)
    };
    let attempt = || async {
        let Peers(client, stream) = history.witness;
        let last_final = client.info(stream).await?.r#final.and_then(|finality| finality.mark?.number());
        match history.far_end(last_final)? {
            Some(end) => history.adopt(end, resume_there).await,
            None => Ok(()),
        }
    };
    history.insist(attempt).await
}

pub async fn run(cx: Context) -> Result<()> {
    let (client, stream) = connect(&cx.config)?;
    // A copy with a later start has digests of its own.
    if let Some(archive) = cx.shared_archive().await?.filter(|_| first_block(&cx.config).is_none()) {
        let caught_up = cx.cancel.run_until_cancelled(catch_up(&cx, Peers(&client, &stream), archive)).await;
        caught_up.transpose()?;
    }
    let writer = cx.store.stream(&cx.name)?.writer()?;
    let chain = weir_chain::chain(&writer.status().schema.payload_type);
    let mut copy = Copy { writer, chain, place: Place::read(&cx.store, cx.space)?, from: first_block(&cx.config) };
    let start = match (&copy.place.cursor, copy.writer.status().length) {
        (Some(cursor), _) => Some(Start::Cursor(cursor.clone())),
        (None, 0) => copy.from.map(Start::Block),
        (None, length) => Some(Start::Sequence(copy.place.offset + length)),
    };
    let mut reader = client.subscribe(SubscribeRequest { stream, start, ..SubscribeRequest::default() });
    while cx.config.options.to.is_none_or(|to| copy.writer.status().finality.mark.number() < Some(to)) {
        let mut next = std::pin::pin!(cx.cancel.run_until_cancelled(reader.next_or_lost()));
        let received = loop {
            match tokio::time::timeout(IDLE_COMMIT, &mut next).await {
                Ok(received) => break received,
                Err(_) => copy = blocking(move || Ok(copy.writer.commit().map(|()| copy)?)).await?,
            }
        };
        let batch = match received {
            None | Some(Ok(None)) => break,
            Some(Ok(Some(batch))) => batch,
            Some(Err(lost @ weir_client::Error::Unreachable(_))) => {
                cx.activity.fail(Phase::Retrying, &lost.into());
                continue;
            }
            Some(Err(refused)) => bail!(refused),
        };
        let space = cx.space;
        copy = blocking(move || copy.apply(batch, space).map(|()| copy)).await?;
        cx.activity.enter(Phase::Running);
    }
    Ok(())
}

pub fn rewind(store: &Store, name: &str, space: Space, last_kept_block: u64) -> Result<()> {
    let stream = store.stream(name)?;
    ensure!(
        stream.status().schema.order() == Order::Block,
        "it does not follow one chain\nhelp: remove the source, and add it again"
    );
    let length = stream.seek_block(last_kept_block.saturating_add(1))?;
    let last = length.checked_sub(1).map(|last| stream.message(last, Parts::View)).transpose()?.flatten();
    let mut writer = stream.writer()?;
    writer.rewind(length, &last.map_or_else(Mark::default, |last| last.mark))?;
    Place { cursor: None, ..Place::read(store, space)? }.commit(space, &mut writer, store.begin())
}
