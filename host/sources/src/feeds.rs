//! Turns a source's specs into feeds, and races them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::select_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use weir_chain::evm::{self, PAYLOAD_TYPE};
use weir_chain::follow::{Follower, follow};
use weir_firehose::feeds as firehose;
use weir_stream::{Activity, Phase, Writer, secret};

use crate::demo::Demo;
use crate::phase::{Needs, mirror};
use crate::{Context, Detail, SourceOptions, StartBlock, evm_rpc};

const KINDS: &str =
    "demo, evm-rpc:URL, firehose:URL, fire-log:FILE, fire-exec:COMMAND, bundles:DIR_OR_URL, node:URL/STREAM or push";

/// A probe may launch a node or take from stdin, so the feed that made it is kept for the source's first run.
static PROBED: Mutex<BTreeMap<Origin, Box<firehose::Feed>>> = Mutex::new(BTreeMap::new());
const PROBED_LIFETIME: Duration = Duration::from_secs(600);

/// What a Firehose feed was made from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    spec: String,
    /// For a launched node: where the blocks wait that it printed, and weir did not store.
    unstored: Option<PathBuf>,
}

impl Origin {
    fn feed(self) -> Result<Feed> {
        let mut probed = PROBED.lock();
        let kept = probed.remove(&self);
        // A node that a probe launched under another spec or name would be in this one's way.
        probed.retain(|it, _| it.spec != self.spec && (it.unstored.is_none() || it.unstored != self.unstored));
        let new = || firehose::Feed::new(&self.spec, self.unstored.clone()).map(Box::new);
        Ok(Feed::Firehose(kept.map_or_else(new, Ok)?, self))
    }
}

pub enum Feed {
    Demo(Demo),
    /// All of a source's endpoints, which stand in for one another.
    Rpc(Vec<String>),
    Firehose(Box<firehose::Feed>, Origin),
}

/// What a feed knows of its chain before anything is stored.
pub struct Probe {
    pub payload_type: String,
    /// Empty if the feed cannot tell.
    pub chain_id: String,
    pub detail: String,
    /// Where it starts by itself, if it does and that is known yet.
    pub first: Option<u64>,
    pub head: Option<u64>,
}

impl Probe {
    pub fn evm(chain_id: String, head: u64) -> Self {
        Self { payload_type: PAYLOAD_TYPE.into(), chain_id, detail: "full".into(), first: None, head: Some(head) }
    }
}

/// The URL of an `evm-rpc` spec.
pub fn rpc_url(spec: &str) -> Option<&str> {
    spec.strip_prefix("evm-rpc:")
}

pub fn rpc_urls(specs: &[String]) -> Vec<String> {
    specs.iter().filter_map(|spec| rpc_url(spec)).map(String::from).collect()
}

/// A spec with no secret in it.
pub fn describe(spec: &str) -> String {
    match (rpc_url(spec), spec.split(':').next()) {
        (Some(url), _) => format!("evm-rpc:{}", secret::redact(&secret::expand(url).unwrap_or_default())),
        (_, Some("demo")) => format!("{spec} (synthetic)"),
        _ => firehose::describe(spec),
    }
}

/// Reads the specs of a source of blocks, and starts nothing.
pub fn check_specs(config: &crate::SourceConfig) -> Result<()> {
    parse(&config.specs, None).map(drop)
}

/// `folder` is the source's own.
pub fn parse(specs: &[String], folder: Option<&Path>) -> Result<Vec<Feed>> {
    let (mut feeds, mut launched) = (Vec::new(), 0..);
    let urls = rpc_urls(specs);
    if !urls.is_empty() {
        feeds.push(Feed::Rpc(urls));
    }
    for spec in specs.iter().filter(|spec| rpc_url(spec).is_none()) {
        match spec.split_once(':').unwrap_or((spec, "")) {
            (kind, _) if firehose::handles(spec) => {
                // By number, since a node's flags may change between one run and the next.
                let number = (kind == "fire-exec").then(|| launched.next()).flatten();
                let unstored = folder.zip(number).map(|(folder, number): (_, u32)| folder.join(number.to_string()));
                feeds.push(Origin { spec: spec.clone(), unstored }.feed()?);
            }
            ("demo", options) => {
                ensure!(
                    specs.len() == 1,
                    "`demo` makes up its own chain, and cannot race\nhelp: give it a source of its own"
                );
                feeds.push(Feed::Demo(Demo::parse(options)?));
            }
            ("http" | "https" | "ws" | "wss", _) => {
                bail!("a bare URL does not say what kind of source it is\nhelp: write evm-rpc:{}", secret::redact(spec))
            }
            ("evm-rpc", _) => bail!("`evm-rpc` needs a URL\nhelp: write evm-rpc:https://…"),
            (kind, _) => bail!("`{kind:.24}` is not a kind of source\nhelp: use {KINDS}"),
        }
    }
    ensure!(!feeds.is_empty(), "the source has no spec\nhelp: use {KINDS}");
    Ok(feeds)
}

impl Feed {
    /// Only `--from` says where an endpoint or the demo starts.
    pub fn starts_anywhere(&self) -> bool {
        !matches!(self, Self::Firehose(..))
    }

    pub async fn probe(self, options: &SourceOptions) -> Result<Probe> {
        match self {
            Self::Demo(demo) => Ok(Probe::evm(demo.chain_id(), 0)),
            Self::Rpc(urls) => evm_rpc::probe(&urls, options).await,
            Self::Firehose(mut feed, origin) => {
                let from = match options.from {
                    Some(StartBlock::Number(number)) => Some(number),
                    _ => None,
                };
                let firehose::Probe { payload_type, mut detail, first } = feed.probe(from).await?;
                if options.detail == Some(Detail::Full) {
                    detail = evm::Detail::Full.to_string();
                }
                PROBED.lock().insert(origin.clone(), feed);
                tokio::spawn(async move {
                    tokio::time::sleep(PROBED_LIFETIME).await;
                    PROBED.lock().remove(&origin);
                });
                Ok(Probe { payload_type, chain_id: String::new(), detail, first, head: None })
            }
        }
    }

    /// Returns when its input ends, it cannot go on, or after `stop`.
    async fn run(self, cx: &Context, follower: Follower, activity: &Activity, stop: &CancellationToken) -> Result<()> {
        let ran = match self {
            Self::Demo(demo) => stop.run_until_cancelled(demo.run(follower, activity)).await,
            Self::Rpc(urls) => stop.run_until_cancelled(evm_rpc::feed(&urls, cx, follower, activity)).await,
            Self::Firehose(feed, _) => Some(feed.run(follower, activity.clone(), stop.clone()).await),
        };
        ran.unwrap_or(Ok(()))
    }
}

/// Runs the feeds into `writer`, and gives each the time to wind down: a node prints a block only once.
pub async fn run(feeds: Vec<Feed>, cx: &Context, writer: Writer) -> Result<()> {
    let stop = cx.cancel.child_token();
    let ((hand_over, follower), (report, outcome)) = (oneshot::channel(), oneshot::channel());
    let following = async {
        let _stop_feeds = stop.drop_guard_ref();
        follow(writer, cx.follow_options(), async |follower| {
            let _ = hand_over.send(follower);
            outcome.await?
        })
        .await
    };
    let feeding = async {
        if let Ok(follower) = follower.await {
            let _ = report.send(race(feeds, cx, follower, &stop).await);
        }
    };
    tokio::join!(following, feeding).0
}

/// Runs the feeds until none is left. It fails if the last to stop did.
async fn race(feeds: Vec<Feed>, cx: &Context, follower: Follower, stop: &CancellationToken) -> Result<()> {
    let activities: Vec<Activity> = feeds.iter().map(|_| Activity::default()).collect();
    let all = async {
        let mut running: Vec<_> = (feeds.into_iter().zip(&activities))
            .map(|(feed, activity)| {
                let follower = follower.clone();
                Box::pin(async move { (feed.run(cx, follower, activity, stop).await, activity) })
            })
            .collect();
        let mut halted = Vec::new();
        loop {
            let ((ended, activity), _, rest) = select_all(running).await;
            running = rest;
            match ended {
                _ if running.is_empty() => return ended,
                Ok(()) => activity.enter(Phase::Done),
                Err(error) => {
                    tracing::warn!(source = cx.name, "a feed halted, and the others go on: {error:#}");
                    halted.push(format!("{error:#}"));
                    activity.fail(Phase::Halted, &error);
                    activity.update(|report| _ = report.detail.insert("halted_feeds".into(), halted.clone().into()));
                }
            }
        }
    };
    let ended = tokio::select! {
        ended = all => ended,
        never = mirror(&cx.activity, &activities, Needs::Any) => match never {},
    };
    let head = activities.iter().filter_map(|activity| activity.report().upstream_head).max();
    cx.activity.update(|report| report.upstream_head = head);
    ended
}
