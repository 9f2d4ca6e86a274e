//! Runs a plugin on a thread of its own, and its replay on a second one.

mod handle;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::select_all;
use serde_json::json;
use tokio::runtime::Handle as Tokio;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use weir_stream::{Activity, Phase, Status};

pub use self::handle::{Handle, Probation, Swapped};
use crate::{Halt, Pipeline, Plugin, Record, Replayed, Turn};

/// wasmtime lets a guest use 512 KiB of it, and the host runs on top of that.
const STACK_BYTES: usize = 4 << 20;
/// How many turns a shadow gets to draw level while the live pipeline waits.
const SWITCH_TURNS: usize = 4;

type Command = Box<dyn FnOnce(&mut Driver) + Send>;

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
