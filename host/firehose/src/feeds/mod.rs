//! The sources of the Firehose family. Each pushes blocks into a fork tree, in which it may race others.

mod bundles;
mod exec;
mod log;
mod upstream;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio_util::sync::CancellationToken;
use weir_chain::evm::{self, Detail};
use weir_chain::follow::{Body, Follower, Header, Placed};
use weir_chain::objects;
use weir_stream::{Activity, Phase};

pub use self::exec::{RELAY_COMMAND, run_relay};
use crate::Block;

const KINDS: [&str; 4] = ["bundles", "fire-exec", "fire-log", "firehose"];

/// Whether a source's SPEC is one of these.
pub fn handles(spec: &str) -> bool {
    spec.split_once(':').is_some_and(|(kind, _)| KINDS.contains(&kind))
}

/// A SPEC with no secret in it. A command's arguments may hold one.
pub fn describe(spec: &str) -> String {
    match spec.split_once(':') {
        Some(("bundles", place)) => format!("bundles:{}", objects::describe(place)),
        Some(("fire-exec", command)) => format!("fire-exec:{}", exec::describe(command)),
        Some(("fire-log", _)) => spec.into(),
        Some(("firehose", url)) => format!("firehose:{}", upstream::describe(url)),
        _ => "…".into(),
    }
}

/// What a feed's blocks will be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Probe {
    pub payload_type: String,
    /// For [`weir_stream::Coverage::detail`].
    pub detail: String,
    /// Where the feed starts by itself, if that is known yet.
    pub first: Option<u64>,
}

impl Probe {
    /// For a feed that has no block yet. An Ethereum node that speaks Firehose traces its blocks.
    fn before_blocks(payload_type: &str) -> Self {
        let detail = if payload_type == evm::PAYLOAD_TYPE { Detail::Traces } else { Detail::Full };
        Self { payload_type: payload_type.into(), detail: detail.to_string(), first: None }
    }
}

enum Kind {
    Bundles(bundles::Bundles),
    Exec(exec::Exec),
    Log(log::Log),
    Upstream(upstream::Upstream),
}

pub struct Feed(Kind);

impl Feed {
    /// Checks a SPEC, and starts nothing. A node that it launches keeps in `unstored` what weir has not stored.
    pub fn new(spec: &str, unstored: Option<PathBuf>) -> Result<Self> {
        let (kind, rest) = spec.split_once(':').unwrap_or((spec, ""));
        ensure!(!rest.trim().is_empty(), "`{kind}:` needs something to read from after its colon");
        Ok(Self(match kind {
            "bundles" => Kind::Bundles(bundles::Bundles::new(rest)),
            "fire-exec" => Kind::Exec(exec::Exec::new(rest, unstored)?),
            "fire-log" => Kind::Log(log::Log::new(rest)?),
            "firehose" => Kind::Upstream(upstream::Upstream::new(rest)?),
            _ => bail!("`{kind}` is not a Firehose source"),
        }))
    }

    /// Looks at the first block. That may launch a node or take from stdin, so run this same feed afterwards.
    pub async fn probe(&mut self, from: Option<u64>) -> Result<Probe> {
        match &mut self.0 {
            Kind::Bundles(feed) => feed.probe(from).await,
            Kind::Exec(feed) => feed.probe().await,
            Kind::Log(feed) => feed.probe().await,
            Kind::Upstream(feed) => feed.probe(from).await,
        }
    }

    /// Ends at the end of its input, or after `stop`. An error halts it.
    pub async fn run(self, follower: Follower, activity: Activity, stop: CancellationToken) -> Result<()> {
        let outlet = Outlet { follower, activity };
        let ran = match self.0 {
            Kind::Exec(feed) => Some(feed.run(&outlet, &stop).await),
            Kind::Bundles(feed) => stop.run_until_cancelled(feed.run(&outlet)).await,
            Kind::Log(feed) => stop.run_until_cancelled(feed.run(&outlet)).await,
            Kind::Upstream(feed) => stop.run_until_cancelled(feed.run(&outlet)).await,
        };
        ran.unwrap_or(Ok(()))
    }
}

/// A block that is checked and has its view, which is work for the thread that read it.
struct Ready {
    header: Header,
    body: Body,
    payload_type: String,
    detail: Detail,
}

impl Ready {
    fn new(block: Block) -> Result<Self> {
        let payload_type = block.payload.type_name().to_owned();
        let (header, body) = block.into_parts()?;
        let detail = if payload_type == evm::PAYLOAD_TYPE { evm::detail_of(&body.payload)? } else { Detail::Full };
        Ok(Self { header, body, payload_type, detail })
    }

    fn probe(&self) -> Probe {
        Probe {
            payload_type: self.payload_type.clone(),
            detail: self.detail.to_string(),
            first: Some(self.header.number),
        }
    }
}

/// Where a feed's blocks go.
struct Outlet {
    follower: Follower,
    activity: Activity,
}

impl Outlet {
    async fn push(&self, block: Ready) -> Result<Placed> {
        let Ready { header, body, payload_type, detail } = block;
        let (number, schema) = (header.number, self.follower.stream().status().schema.clone());
        let held = &schema.payload_type;
        ensure!(
            payload_type == *held,
            "block {number} is a `{payload_type}`, and the stream holds `{held}`\nhelp: give it a source of its own"
        );
        let held: Detail = schema.coverage.as_ref().context("the stream has no coverage")?.detail.parse()?;
        ensure!(
            detail >= held || number < schema.first_block(),
            "block {number} has no traces, and the stream promises them\nhelp: add the source again with --detail full"
        );
        let placed = self.follower.push(header, Some(body)).await?;
        if placed == Placed::Canonical && self.follower.next_block() <= number {
            tracing::warn!("leaving out block {number}, which has the id of an earlier block");
        }
        self.activity.update(|report| report.upstream_head = report.upstream_head.max(Some(number)));
        if !matches!(placed, Placed::Waiting(_)) {
            self.set_running().await?;
        } else if self.activity.report().state != Phase::Retrying {
            let missing = self.follower.next_block();
            let help = "help: if they are lost, set the node that printed them back, or race a SPEC that has them";
            let stall = anyhow!("block {number} waits for earlier ones, and the next to store is {missing}\n{help}");
            tracing::warn!("{stall}");
            self.activity.fail(Phase::Retrying, &stall);
        }
        Ok(placed)
    }

    async fn set_running(&self) -> Result<()> {
        if self.activity.report().state != Phase::Running {
            self.follower.flush().await?;
            self.activity.enter(Phase::Running);
        }
        Ok(())
    }

    fn has_reached_end(&self) -> bool {
        self.follower.to().is_some_and(|to| self.follower.next_block() > to)
    }

    /// At the end of a finite input, all that was asked for must have come.
    fn finish(&self, input: &str) -> Result<()> {
        let next = self.follower.next_block();
        match (self.follower.hole(), self.follower.to()) {
            _ if self.has_reached_end() => Ok(()),
            (Some(missing), _) => bail!(
                "{input} lacks block {missing}, so the blocks after it cannot be published\n\
                 help: add what is missing from block {next} on, or start after block {missing} with --from"
            ),
            (None, Some(to)) => {
                bail!("{input} ends before block {next}, and --to is {to}\nhelp: add the rest, or lower --to")
            }
            (None, None) => {
                tracing::info!("{input} has ended before block {next}");
                Ok(())
            }
        }
    }

    /// Reports a failure that may pass, and waits longer each time.
    async fn retry(&self, error: anyhow::Error, delay: &mut Duration) {
        *delay = (*delay * 2).clamp(Duration::from_millis(250), Duration::from_secs(30));
        tracing::warn!("{error:#}; trying again in {delay:?}");
        self.activity.fail(Phase::Retrying, &error);
        tokio::time::sleep(*delay).await;
    }
}
