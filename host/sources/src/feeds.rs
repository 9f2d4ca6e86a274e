//! Turns a source's specs into feeds, and races them.

use anyhow::{Context as _, Result, bail, ensure};
use futures::future::select_all;
use weir_chain::evm::PAYLOAD_TYPE;
use weir_chain::follow::Follower;
use weir_stream::{Activity, Phase, secret};

use crate::demo::Demo;
use crate::phase::{Needs, mirror};
use crate::{Context, SourceOptions, evm_rpc};

const KINDS: &str =
    "demo, evm-rpc:URL, firehose:URL, fire-log:FILE, fire-exec:COMMAND, bundles:DIR_OR_URL, node:URL/STREAM or push";

pub enum Feed {
    Demo(Demo),
    /// All of a source's endpoints, which stand in for one another.
    Rpc(Vec<String>),
}

/// What a feed knows of its chain before anything is stored.
pub struct Probe {
    pub payload_type: String,
    /// Empty if the feed cannot tell.
    pub chain_id: String,
    pub detail: String,
    /// Where it starts unless told otherwise. With none, at whichever block comes first.
    pub first: Option<u64>,
    pub head: Option<u64>,
}

impl Probe {
    pub fn evm(chain_id: String, head: u64) -> Self {
        Self { payload_type: PAYLOAD_TYPE.into(), chain_id, detail: "full".into(), first: Some(0), head: Some(head) }
    }
}

/// The URL of an `evm-rpc` spec.
pub fn rpc_url(spec: &str) -> Option<&str> {
    spec.strip_prefix("evm-rpc:")
}

/// A spec with no secret in it.
pub fn describe(spec: &str) -> String {
    match (rpc_url(spec), spec.split(':').next()) {
        (Some(url), _) => format!("evm-rpc:{}", secret::redact(&secret::expand(url).unwrap_or_default())),
        (_, Some("demo")) => format!("{spec} (synthetic)"),
        _ => "…".into(),
    }
}

pub fn parse(specs: &[String]) -> Result<Vec<Feed>> {
    let mut feeds = Vec::new();
    let urls: Vec<String> = specs.iter().filter_map(|spec| rpc_url(spec)).map(String::from).collect();
    if !urls.is_empty() {
        feeds.push(Feed::Rpc(urls));
    }
    for spec in specs.iter().filter(|spec| rpc_url(spec).is_none()) {
        match spec.split_once(':').unwrap_or((spec, "")) {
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
    pub async fn probe(&self, options: &SourceOptions) -> Result<Probe> {
        match self {
            Self::Demo(demo) => Ok(Probe::evm(demo.chain_id(), 0)),
            Self::Rpc(urls) => evm_rpc::probe(urls, options).await,
        }
    }

    /// Returns when its input ends, or it cannot go on.
    async fn run(&self, cx: &Context, follower: Follower, activity: &Activity) -> Result<()> {
        match self {
            Self::Demo(demo) => demo.run(follower, activity).await,
            Self::Rpc(urls) => evm_rpc::feed(urls, cx, follower, activity).await,
        }
    }
}

/// Runs the feeds until none is left. It fails if the last to stop did.
pub async fn race(feeds: &[Feed], cx: &Context, follower: Follower) -> Result<()> {
    let activities: Vec<Activity> = feeds.iter().map(|_| Activity::default()).collect();
    let all = async {
        let mut running: Vec<_> = (feeds.iter().zip(&activities))
            .map(|(feed, activity)| {
                let follower = follower.clone();
                Box::pin(async move { (feed.run(cx, follower, activity).await, activity) })
            })
            .collect();
        let mut halted = Vec::new();
        loop {
            let ((ended, activity), _, rest) = select_all(running).await;
            running = rest;
            match ended {
                _ if running.is_empty() && halted.is_empty() => return ended,
                _ if running.is_empty() => return ended.with_context(|| format!("after {}", halted.join("; "))),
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
    tokio::select! {
        ended = all => ended,
        never = mirror(&cx.activity, &activities, Needs::Any) => match never {},
    }
}
