//! Reaching a running plugin from other threads.

use anyhow::{Result, anyhow};
use tokio::runtime::Handle as Tokio;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use weir_stream::{Activity, Mark, Phase};

use super::{Driver, Retry, thread};
use crate::{Environment, Loaded, Logs, Plugin, Wiring};

/// What became of a hot swap by the time it was answered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probation {
    Passed,
    /// No step has come yet.
    Waiting,
    /// The old version took over again.
    Failed(String),
}

/// A hot swap, and the place from which its version applies.
#[derive(Debug, Clone)]
pub struct Swapped {
    pub version: u32,
    pub probation: Probation,
    pub after: Mark,
    pub first_sequence: u64,
}

/// A running plugin. Its methods wait for the step in hand.
#[derive(Clone)]
pub struct Handle {
    commands: mpsc::UnboundedSender<super::Command>,
    activity: Activity,
    logs: Logs,
    stop: CancellationToken,
    /// Cancelled once the thread has let go of the plugin's streams.
    ended: CancellationToken,
}

impl Handle {
    /// Starts the thread, on which `open` runs. With `ignore_pause`, a paused plugin runs all the same.
    pub fn spawn(
        name: &str,
        environment: &Environment,
        ignore_pause: bool,
        open: impl FnOnce(Environment) -> Result<Plugin> + Send + 'static,
    ) -> Result<Self> {
        let environment =
            Environment { logs: Logs::default(), stop: environment.stop.child_token(), ..environment.clone() };
        let (commands, inbox) = mpsc::unbounded_channel();
        let handle = Self {
            commands,
            activity: Activity::default(),
            logs: environment.logs.clone(),
            stop: environment.stop.clone(),
            ended: CancellationToken::new(),
        };
        let (tokio, activity, stop, ended) =
            (Tokio::current(), handle.activity.clone(), handle.stop.clone(), handle.ended.clone());
        let name = name.to_owned();
        thread(&name.clone(), move || {
            let _ended = ended.drop_guard();
            let _inside = tokio.enter();
            let run =
                || Driver::new(open(environment)?, tokio.clone(), activity.clone(), stop, ignore_pause).run(inbox);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
            if let Err(error) =
                outcome.unwrap_or_else(|_| Err(anyhow!("weir's own code panicked; the node's log has the details")))
            {
                activity.fail(Phase::Halted, &error);
                tracing::warn!(target: "weir_halts", "plugin `{name}` is not running: {error:#}");
            }
        })?;
        Ok(handle)
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    pub fn logs(&self) -> &Logs {
        &self.logs
    }

    /// Whether its thread is gone, after a stop or a fault of the host's.
    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Interrupts the step in hand, commits those before it, and waits for the thread.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.ended.cancelled().await;
    }

    /// Runs `task` on the plugin, between two steps.
    pub async fn with<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Plugin) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ask(|driver| task(&mut driver.plugin)).await
    }

    /// Answers once the new version has had its first step, if one is waiting.
    pub async fn swap(&self, loaded: Loaded, wiring: Wiring) -> Result<Swapped> {
        self.ask(move |driver| {
            let number = driver.plugin.swap(loaded, &wiring)?;
            let before = driver.plugin.live().output().status();
            driver.retry = Retry::default();
            driver.turn()?;
            driver.plugin.live().flush()?;
            let probation = match driver.plugin.record().version(number)?.rejected.clone() {
                Some(reason) => Probation::Failed(reason),
                None if driver.plugin.live().candidate().is_some() => Probation::Waiting,
                None => Probation::Passed,
            };
            let range = driver.plugin.live().ranges().last().filter(|range| range.version == number).cloned();
            let (after, first_sequence) =
                range.map_or((before.progress.clone(), before.length), |range| (range.after, range.first_sequence));
            Ok(Swapped { version: number, probation, after, first_sequence })
        })
        .await
    }

    /// Starts a replay, and returns the new version's number.
    pub async fn replay(&self, loaded: Loaded, wiring: Wiring) -> Result<u32> {
        self.ask(move |driver| {
            driver.stop_shadow();
            driver.plugin.begin_replay(loaded, &wiring)
        })
        .await
    }

    /// Gives up the replay that is under way.
    pub async fn cancel_replay(&self) -> Result<()> {
        self.ask(|driver| {
            driver.stop_shadow();
            driver.plugin.drop_shadow("its replay was cancelled")
        })
        .await
    }

    async fn ask<T: Send + 'static>(&self, task: impl FnOnce(&mut Driver) -> Result<T> + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(Box::new(move |driver| {
            let result = task(driver);
            driver.report();
            let _ = reply.send(result);
        }));
        match answer.await {
            Ok(result) => result,
            Err(_) => {
                self.ended.cancelled().await;
                Err(anyhow!(self.activity.report().error.unwrap_or_else(|| "the plugin has stopped".into())))
            }
        }
    }
}
