//! Runs a plugin on a thread of its own, and its replay on a second one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures::future::select_all;
use serde_json::json;
use tokio::runtime::Handle as Tokio;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use weir_stream::{Activity, Mark, Phase, Status};

use crate::{Environment, Halt, Loaded, Logs, Pipeline, Plugin, Record, Replayed, Turn, Wiring};

/// wasmtime lets a guest use 512 KiB of it, and the host runs on top of that.
const STACK_BYTES: usize = 4 << 20;
/// How many turns a shadow gets to draw level while the live pipeline waits.
const SWITCH_TURNS: usize = 4;

type Command = Box<dyn FnOnce(&mut Driver) + Send>;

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
    commands: mpsc::UnboundedSender<Command>,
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

fn thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let builder = std::thread::Builder::new().name(format!("plugin-{name}")).stack_size(STACK_BYTES);
    builder.spawn(body).map(drop).context("cannot start a thread")
}

/// When to try a passing fault again.
#[derive(Default)]
struct Retry {
    failures: u32,
    at: Option<Instant>,
    steps: u64,
}

impl Retry {
    /// Clears the pipeline's halt if that is due. Returns how long to wait otherwise.
    fn poll(&mut self, pipeline: &mut Pipeline) -> Option<Duration> {
        if pipeline.steps() != self.steps {
            *self = Self { steps: pipeline.steps(), ..Self::default() };
        }
        if !pipeline.halt().is_some_and(|halt| halt.is_passing) {
            self.at = None;
            return None;
        }
        let at = *self.at.get_or_insert_with(|| Instant::now() + Duration::from_secs(1 << self.failures.min(8)));
        let left = at.saturating_duration_since(Instant::now());
        if left.is_zero() {
            (self.failures, self.at) = (self.failures + 1, None);
            pipeline.retry();
        }
        Some(left)
    }
}

/// Wakes when any input of a pipeline commits.
struct Inputs(Vec<watch::Receiver<std::sync::Arc<Status>>>);

impl Inputs {
    fn of(pipeline: &Pipeline) -> Self {
        Self(pipeline.inputs().map(weir_stream::Stream::watch).collect())
    }

    async fn changed_within(&mut self, limit: Option<Duration>) {
        let any = select_all(self.0.iter_mut().map(|input| Box::pin(input.changed())));
        let _ = tokio::time::timeout(limit.unwrap_or(Duration::from_secs(3600)), any).await;
    }
}

/// A replay that is running on its own thread.
struct Shadow {
    stop: CancellationToken,
    returned: oneshot::Receiver<Result<Pipeline>>,
}

struct Driver {
    plugin: Plugin,
    tokio: Tokio,
    activity: Activity,
    stop: CancellationToken,
    ignore_pause: bool,
    retry: Retry,
    shadow: Option<Shadow>,
    /// Why the replay is waiting to try again.
    shadow_halt: watch::Sender<Option<Halt>>,
    shown_halt: Option<Halt>,
}

impl Driver {
    fn new(plugin: Plugin, tokio: Tokio, activity: Activity, stop: CancellationToken, ignore_pause: bool) -> Self {
        Self {
            plugin,
            tokio,
            activity,
            stop,
            ignore_pause,
            retry: Retry::default(),
            shadow: None,
            shadow_halt: watch::Sender::new(None),
            shown_halt: None,
        }
    }

    fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) -> Result<()> {
        let result = self.serve(&mut inbox);
        self.stop_shadow();
        result.and_then(|()| self.plugin.live().flush())
    }

    fn serve(&mut self, inbox: &mut mpsc::UnboundedReceiver<Command>) -> Result<()> {
        while !self.stop.is_cancelled() {
            // Made before the turn, so that no commit during it is missed.
            let mut inputs = Inputs::of(self.plugin.live());
            let mut shadow_halt = self.shadow_halt.subscribe();
            let turn = self.turn()?;
            if self.shadow.is_none() && self.plugin.record().shadow.is_some() && self.may_step() {
                let stop = self.stop.child_token();
                let shadow = self.plugin.open_shadow(stop.clone())?;
                self.run_shadow(shadow, stop, Duration::ZERO)?;
            }
            self.report();
            let retry_in = self.retry.poll(self.plugin.live());
            let returned = async {
                match &mut self.shadow {
                    Some(shadow) => (&mut shadow.returned).await,
                    None => std::future::pending().await,
                }
            };
            let (command, returned) = self.tokio.block_on(async {
                tokio::select! {
                    biased;
                    command = inbox.recv() => (command.or_else(|| Some(Box::new(|driver: &mut Driver| driver.stop.cancel()))), None),
                    returned = returned => (None, Some(returned)),
                    () = std::future::ready(()), if turn == Turn::Busy || retry_in == Some(Duration::ZERO) => (None, None),
                    () = inputs.changed_within(retry_in) => (None, None),
                    _ = shadow_halt.changed() => (None, None),
                    () = self.stop.cancelled() => (None, None),
                }
            });
            if let Some(command) = command {
                command(self);
            }
            if let Some(returned) = returned {
                let stop = self.shadow.take().map(|shadow| shadow.stop).unwrap_or_default();
                self.finish_replay(returned.context("the replay's thread panicked")??, stop)?;
            }
        }
        Ok(())
    }

    fn may_step(&self) -> bool {
        self.ignore_pause || !self.plugin.record().paused
    }

    fn turn(&mut self) -> Result<Turn> {
        if !self.may_step() {
            self.stop_shadow();
        }
        self.plugin.turn(self.may_step())
    }

    /// Runs the shadow until it has nothing left to do, and then takes it back.
    fn run_shadow(&mut self, mut shadow: Pipeline, stop: CancellationToken, pause: Duration) -> Result<()> {
        let (back, returned) = oneshot::channel();
        let (tokio, stopped, shown) = (self.tokio.clone(), stop.clone(), self.shadow_halt.clone());
        thread(&Record::shadow_of(&self.plugin.record().name), move || {
            let _inside = tokio.enter();
            let rest = |time: Duration| _ = tokio.block_on(tokio::time::timeout(time, stopped.cancelled()));
            let mut retry = Retry::default();
            rest(pause);
            let result = loop {
                match shadow.turn(true) {
                    Err(error) => break Err(error),
                    Ok(_) if stopped.is_cancelled() => break Ok(shadow),
                    Ok(Turn::Busy) => {}
                    Ok(turn) => {
                        shown.send_replace(shadow.halt().filter(|halt| halt.is_passing).cloned());
                        let Some(wait) = retry.poll(&mut shadow).filter(|_| turn == Turn::Idle) else {
                            break Ok(shadow);
                        };
                        rest(wait);
                        retry.poll(&mut shadow);
                    }
                }
            };
            let _ = back.send(result);
        })?;
        self.shadow = Some(Shadow { stop, returned });
        Ok(())
    }

    fn stop_shadow(&mut self) {
        if let Some(shadow) = self.shadow.take() {
            shadow.stop.cancel();
            drop(self.tokio.block_on(shadow.returned));
            self.shadow_halt.send_replace(None);
        }
    }

    fn finish_replay(&mut self, shadow: Pipeline, stop: CancellationToken) -> Result<()> {
        if self.stop.is_cancelled() {
            return Ok(());
        }
        match self.plugin.finish_replay(shadow, SWITCH_TURNS)? {
            Replayed::Behind(shadow) => return self.run_shadow(*shadow, stop, Duration::from_millis(50)),
            Replayed::Switched(cut) => {
                let (name, from) = (self.plugin.record().name.clone(), cut.map(|cut| cut.sequence));
                let version = self.plugin.live().version();
                let effect =
                    from.map_or("no message changed".into(), |from| format!("messages from {from} on were replaced"));
                tracing::info!("plugin `{name}` switched to its replay with version {version}: {effect}");
                self.activity.update(|report| {
                    _ = report
                        .detail
                        .insert("last_replay".into(), json!({"version": version, "invalidated_from": from}))
                });
            }
            Replayed::Dropped => {}
        }
        let store = self.plugin.live().output().store().clone();
        self.tokio.spawn_blocking(move || store.collect_garbage());
        Ok(())
    }

    fn report(&mut self) {
        let is_paused = !self.may_step();
        let shadow_halt = self.shadow_halt.borrow().clone();
        let replay = self.plugin.record().shadow.as_ref().map(
            |shadow| json!({"version": shadow.first_version, "error": shadow_halt.as_ref().map(|halt| &halt.reason)}),
        );
        let halt = if self.plugin.is_stale() { shadow_halt } else { self.plugin.live().halt().cloned() };
        if let Some(new) = halt.as_ref().filter(|_| halt != self.shown_halt) {
            tracing::warn!(target: "weir_halts", "plugin `{}` halted: {}", self.plugin.record().name, new.reason);
        }
        self.shown_halt.clone_from(&halt);
        let live = self.plugin.live();
        self.activity.update(|report| {
            report.state = match &halt {
                _ if is_paused => Phase::Paused,
                Some(halt) if halt.is_passing => Phase::Retrying,
                Some(_) => Phase::Halted,
                None => Phase::Running,
            };
            report.error = halt.map(|halt| halt.reason);
            report.block = live.output().status().progress.number();
            report.position = live.positions().first().copied();
            for (key, value) in [
                ("version", json!(live.version())),
                ("on_probation", json!(live.candidate())),
                ("replay", json!(replay)),
                ("steps", json!(live.steps())),
                ("records", json!(live.records())),
            ] {
                report.detail.insert(key.into(), value);
            }
        });
    }
}
