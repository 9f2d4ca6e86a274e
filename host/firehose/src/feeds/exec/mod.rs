//! `fire-exec:` launches an instrumented node, and keeps it running.
//!
//! A node prints each block once. So it is stopped with SIGTERM and read until it has gone, and it runs under a
//! [`relay`] that keeps whatever weir does not store.

mod link;
mod relay;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tokio_util::sync::CancellationToken;
use weir_chain::evm;
use weir_stream::secret;

use self::link::Link;
pub use self::link::RELAY_COMMAND;
pub use self::relay::run as run_relay;
use self::relay::{GRACE, Order};
use super::{Outlet, Probe};
use crate::fire::CutShort;

const PROBE_TIME: Duration = Duration::from_secs(5);
/// A node that has run this long is restarted without delay.
const STEADY_TIME: Duration = Duration::from_secs(60);
/// A relay takes longer than its node only while it waits for room on the disk.
const RELAY_TIME: Duration = GRACE.saturating_add(Duration::from_secs(5));

pub(super) fn describe(command: &str) -> String {
    let words = shell_words::split(command).unwrap_or_default();
    format!("{}{}", words.first().map_or("", String::as_str), if words.len() == 1 { "" } else { " …" })
}

pub(super) struct Exec {
    /// As they were written, and with their variables expanded.
    program: String,
    words: Vec<String>,
    /// The values of those variables, which a node may well print.
    secrets: Vec<String>,
    /// For what the node prints and weir does not store.
    folder: Option<PathBuf>,
    running: Option<Link>,
}

impl Exec {
    pub fn new(command: &str, folder: Option<PathBuf>) -> Result<Self> {
        let written = shell_words::split(command).context("the command has a quote that is not closed")?;
        let words = written.iter().map(|word| secret::expand(word)).collect::<Result<_>>()?;
        let names = command.split("${").skip(1).filter_map(|rest| rest.split_once('}'));
        let secrets = names.filter_map(|(name, _)| std::env::var(name).ok()).filter(|value| value.len() > 3).collect();
        let program = written.first().context("the command is empty")?.clone();
        Ok(Self { program, words, secrets, folder: folder.map(std::path::absolute).transpose()?, running: None })
    }

    /// The node that a probe launched, or else a new one.
    async fn node(&mut self) -> Result<Link> {
        if let Some(running) = self.running.take() {
            return Ok(running);
        }
        let (program, secrets) = (self.program.clone(), self.secrets.clone());
        let log = move |line: &str| {
            let line = secrets.iter().fold(line.to_owned(), |line, secret| line.replace(secret, "…"));
            tracing::info!("{program}: {line}");
        };
        let help = "help: check the path; the command is run directly, and not by a shell";
        let launched = Link::launch(&self.words, self.folder.as_deref(), log).await;
        launched.map_err(|error| anyhow!("cannot run `{}`: {error:#}\n{help}", self.program))
    }

    pub async fn probe(&mut self) -> Result<Probe> {
        let launched = self.node().await?;
        let probe = self.running.insert(launched).probe(PROBE_TIME).await;
        Ok(probe.unwrap_or_else(|| Probe::before_blocks(evm::PAYLOAD_TYPE)))
    }

    pub async fn run(mut self, outlet: &Outlet, stop: &CancellationToken) -> Result<()> {
        let mut delay = Duration::ZERO;
        while let Some(mut node) = stop.run_until_cancelled(self.node()).await.transpose()? {
            let (started, orders) = (Instant::now(), node.orders.clone());
            outlet.set_running().await?;
            let given_up = async {
                stop.cancelled().await;
                if !outlet.has_reached_end() {
                    orders.send(&Order::Stop);
                    tokio::time::sleep(RELAY_TIME).await;
                }
            };
            let has_ended = tokio::select! {
                read = node.drain(outlet) => read.or_else(|error| if error.is::<CutShort>() { Ok(true) } else { Err(error) }),
                () = given_up => Ok(false),
            };
            node.settle(&outlet.follower).await;
            // The relay may be waiting for room, and then a restart waits for the relay.
            if outlet.follower.stream().store().failure().is_some() {
                break;
            }
            match has_ended {
                Ok(true) => node.forget_rest(),
                Ok(false) => {}
                // Sent again, it would only halt the source again.
                Err(_) => orders.send(&Order::Forget(0..u64::MAX)),
            }
            let status = tokio::time::timeout(RELAY_TIME, node.close()).await.ok().and_then(Result::ok);
            has_ended.with_context(|| format!("the output of `{}`", self.program))?;
            if stop.is_cancelled() || outlet.has_reached_end() {
                break;
            } else if started.elapsed() > STEADY_TIME {
                delay = Duration::ZERO;
            }
            let how = status.map(|status| format!(" ({status})")).unwrap_or_default();
            stop.run_until_cancelled(outlet.retry(anyhow!("`{}` ended{how}", self.program), &mut delay)).await;
        }
        Ok(())
    }
}
