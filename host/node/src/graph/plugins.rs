//! Loading, swapping, replaying and removing plugins.

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use serde_json::{Value, json};
use weir_runtime::{Handle, Loaded, Plugin, Probation, Record, Settings, Wiring};
use weir_stream::json::describe_mark;

use super::catalogue::missing;
use super::{Node, blocking};
use crate::command::{Kind, LoadOptions, Replay};

impl Node {
    pub fn start_plugin(&self, record: Record, ignore_pause: bool) -> Result<Handle> {
        let name = record.name.clone();
        let handle =
            Handle::spawn(&name, &self.environment, ignore_pause, |environment| Plugin::open(environment, record))?;
        self.plugins.lock().insert(name, handle.clone());
        Ok(handle)
    }

    /// Stores a new plugin, and starts it. `is_for_run` stores it as paused, but runs it all the same.
    pub async fn create_plugin(&self, name: &str, loaded: Loaded, wiring: Wiring, is_for_run: bool) -> Result<Handle> {
        let (created, outcome) = tokio::sync::oneshot::channel();
        let own_name = name.to_owned();
        let handle = Handle::spawn(name, &self.environment, is_for_run, move |environment| {
            Plugin::create(environment, &own_name, loaded, &wiring, is_for_run).inspect(|_| _ = created.send(()))
        })?;
        if outcome.await.is_err() {
            handle.stop().await;
            bail!(handle.activity().report().error.unwrap_or_default());
        }
        self.plugins.lock().insert(name.into(), handle.clone());
        Ok(handle)
    }

    pub fn plugin(&self, name: &str) -> Result<Handle> {
        self.plugins.lock().get(name).cloned().with_context(|| missing(Kind::Plugin, name))
    }

    pub(super) fn plugin_record(&self, name: &str) -> Result<Record> {
        Record::find(&self.store, name)?.with_context(|| missing(Kind::Plugin, name))
    }

    /// The plugin, started again if a fault outside its own code had ended it.
    fn running_plugin(&self, name: &str) -> Result<Handle> {
        match self.plugin(name)? {
            handle if handle.has_ended() => self.start_plugin(self.plugin_record(name)?, false),
            handle => Ok(handle),
        }
    }

    pub async fn compile(&self, module: Bytes, settings: Settings) -> Result<Loaded> {
        let loader = self.environment.loader.clone();
        blocking(move || Loaded::new(&*loader, module, settings)).await
    }

    /// The settings of the last version that was not turned down.
    fn settings_of(&self, name: &str) -> Result<Settings> {
        let versions = Record::find(&self.store, name)?.map(|record| record.versions).unwrap_or_default();
        Ok(versions
            .into_iter()
            .rfind(|version| version.rejected.is_none())
            .map(|version| version.settings)
            .unwrap_or_default())
    }

    pub(super) async fn load_plugin(
        &self,
        name: Option<String>,
        module: Bytes,
        options: LoadOptions,
        replay: Replay,
    ) -> Result<Value> {
        let settings = |name: &str| self.settings_of(name).map(|base| options.over(base));
        let (name, loaded) = match name {
            Some(name) => (name.clone(), self.compile(module, settings(&name)?).await?),
            None => match self.compile(module.clone(), settings("")?).await {
                // Only the module can say which plugin it is, and so which settings it keeps.
                Ok(first) => {
                    let name = first.program.manifest().name.clone();
                    let kept = settings(&name)?;
                    (name, if kept == first.settings { first } else { self.compile(module, kept).await? })
                }
                Err(error) => self.load_as_known(module, &options).await?.ok_or(error)?,
            },
        };
        self.install(&name, loaded, &options, replay).await
    }

    /// A module with required parameters describes itself only once it has those of the plugin that it replaces.
    async fn load_as_known(&self, module: Bytes, options: &LoadOptions) -> Result<Option<(String, Loaded)>> {
        for record in Record::all(&self.store)? {
            let base = self.settings_of(&record.name)?;
            if base.params.is_empty() {
                continue;
            }
            if let Ok(loaded) = self.compile(module.clone(), options.over(base)).await
                && loaded.program.manifest().name == record.name
            {
                return Ok(Some((record.name, loaded)));
            }
        }
        Ok(None)
    }

    pub(super) async fn roll_back_plugin(&self, name: String, version: Option<u32>, replay: Replay) -> Result<Value> {
        let (record, newest) =
            self.running_plugin(&name)?.with(|plugin| Ok((plugin.record().clone(), plugin.newest_version()))).await?;
        let previous = || {
            record
                .versions
                .iter()
                .rfind(|known| known.number < newest && known.rejected.is_none())
                .map(|known| known.number)
        };
        let version = version.or_else(previous).with_context(|| format!("plugin `{name}` has no earlier version"))?;
        let loaded =
            self.compile(record.module(&self.store, version)?, record.version(version)?.settings.clone()).await?;
        self.install(&name, loaded, &LoadOptions::default(), replay).await
    }

    async fn install(&self, name: &str, loaded: Loaded, options: &LoadOptions, replay: Replay) -> Result<Value> {
        let _alone = self.changing.lock().await;
        let program = loaded.program.clone();
        let manifest = program.manifest();
        let running = Record::find(&self.store, name)?.map(|_| self.running_plugin(name)).transpose()?;
        let mut previous = Wiring { inputs: Vec::new(), from_block: manifest.start_block };
        if let Some(handle) = &running {
            let (build, start) =
                handle.with(|plugin| Ok((plugin.record().live.clone(), plugin.live().manifest().start_block))).await?;
            previous = Wiring {
                inputs: build.inputs,
                from_block: if start == manifest.start_block { build.from_block } else { manifest.start_block },
            };
            if replay.replay {
                self.check_rebuildable(name, true)?;
                self.check_cascade(name, replay.cascade)?;
            }
        }
        let mut inputs = self.choose_inputs(name, manifest, &options.inputs, &previous.inputs)?;
        if let Some(queue) = &loaded.settings.queue {
            self.crews.check(manifest, &inputs).await?;
            // A swap must not fail because a queue that it may never need is down.
            if self.settings_of(name)?.queue.as_ref() != Some(queue) {
                weir_queue::check(queue).await?;
            }
        }
        let created = self.narrow_inputs(manifest, &mut inputs).await?;
        let wiring = Wiring { inputs, from_block: options.from.or(previous.from_block) };
        let mut report = json!({"name": name, "inputs": wiring.inputs, "params": loaded.settings.params});
        let outcome = match running {
            None => self
                .create_plugin(name, loaded, wiring, false)
                .await
                .map(|_| json!({"action": "created", "version": 1})),
            Some(handle) if replay.replay => {
                handle.replay(loaded, wiring).await.map(|version| json!({"action": "replaying", "version": version}))
            }
            Some(handle) => swap(&handle, loaded, wiring).await,
        };
        self.settle_new_streams(&created, outcome.is_ok()).await?;
        super::report::merge(&mut report, outcome?);
        Ok(report)
    }

    /// Resuming also tries a halted plugin's step again.
    pub(super) async fn pause_plugin(&self, name: &str, paused: bool) -> Result<()> {
        self.running_plugin(name)?.with(move |plugin| plugin.set_paused(paused)).await
    }

    pub async fn remove_plugin(&self, name: &str) -> Result<()> {
        self.plugin_record(name)?;
        let running = self.plugins.lock().remove(name);
        if let Some(handle) = running {
            handle.stop().await;
        }
        let (store, record) = (self.store.clone(), self.plugin_record(name)?);
        blocking(move || Plugin::remove(&store, &record)).await
    }

    pub(super) async fn inspect_plugin(&self, name: &str) -> Result<Value> {
        let handle = self.plugin(name)?;
        let details = handle.with(|plugin| {
            let record = plugin.record().clone();
            let live = plugin.live();
            let versions = record.versions.iter().map(|version| {
                let is_replaying = record.shadow.as_ref().is_some_and(|shadow| shadow.first_version == version.number);
                let state = match version.number {
                    _ if version.rejected.is_some() => "rejected",
                    number if number == live.version() => "current",
                    number if Some(number) == live.candidate() => "on probation",
                    _ if is_replaying => "replaying",
                    _ => "earlier",
                };
                let loaded_at = weir_stream::Value::Timestamp(version.loaded_at).to_string();
                json!({
                    "version": version.number, "state": state, "label": version.label, "module": version.module,
                    "params": version.settings.params, "allow_eth_call": version.settings.allow_eth_call,
                    "limits": version.settings.limits, "loaded_at": loaded_at, "rejected": version.rejected,
                })
            });
            let ranges = live.ranges().iter().map(|range| {
                json!({"version": range.version, "first_step": range.first_step, "first_sequence": range.first_sequence, "after": describe_mark(&range.after)})
            });
            Ok(json!({"manifest": live.manifest().describe(), "versions": versions.collect::<Vec<_>>(), "ranges": ranges.collect::<Vec<_>>()}))
        });
        let details = details.await?;
        let mut report = self.report_plugin(&self.plugin_record(name)?);
        super::report::merge(&mut report, details);
        Ok(report)
    }
}

/// Swaps, and says what runs now if that is refused.
pub async fn swap(handle: &Handle, loaded: Loaded, wiring: Wiring) -> Result<Value> {
    let outcome = handle.swap(loaded, wiring).await;
    let version = handle.activity().report().detail.get("version").cloned().unwrap_or_default();
    match outcome {
        Ok(swapped) => match swapped.probation {
            Probation::Failed(reason) => bail!("{reason}\nversion {version} has taken over again"),
            probation => Ok(json!({
                "action": "swapped",
                "version": swapped.version,
                "on_probation": probation == Probation::Waiting,
                "after": describe_mark(&swapped.after),
                "first_sequence": swapped.first_sequence,
            })),
        },
        Err(error) => Err(anyhow!(
            "{error:#}\nversion {version} is still running\nhelp: pass --replay to rebuild beside the running version"
        )),
    }
}
