//! A plugin over its lifetime: created, swapped, replayed and removed. Each change is one commit.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio_util::sync::CancellationToken;
use weir_stream::{Cut, Order, Schema, Space, Store, Txn, check_name};

use crate::pipeline::{notices_schema, output_schema};
use crate::{Build, Environment, Loaded, Pipeline, Record, Turn, Wiring};

/// What [`Plugin::finish_replay`] came to.
pub enum Replayed {
    /// The shadow took over, and readers lose this.
    Switched(Option<Cut>),
    /// The shadow has to go on first.
    Behind(Box<Pipeline>),
    /// The shadow was dropped. The record says whether another has taken its place.
    Dropped,
}

pub struct Plugin {
    environment: Environment,
    record: Record,
    live: Pipeline,
    is_stale: bool,
}

impl Plugin {
    pub fn create(environment: Environment, name: &str, loaded: Loaded, wiring: &Wiring, paused: bool) -> Result<Self> {
        check_name(name)?;
        let inputs = wiring.check(&environment, &loaded)?;
        let schema = output_schema(&loaded.program.manifest().tables, &inputs, wiring.from_block, None);
        let output = environment.store.create(name, schema)?;
        let mut record = Record {
            name: name.into(),
            paused,
            space: Space::random(),
            versions: Vec::new(),
            live: wiring.build(1),
            shadow: None,
            shadow_leads: false,
        };
        let mut live = Pipeline::open(&environment, &record.live, output, None, |_| Ok(loaded.program.clone()))?;
        live.set_caller(environment.caller(&loaded.settings, &wiring.inputs)?);
        live.publish_schemas()?;
        let mut txn = environment.store.begin();
        record.add(loaded.version(1), loaded.module, 1, &mut txn);
        let mut plugin = Self { environment, record, live, is_stale: false };
        plugin.commit(txn)?;
        Ok(plugin)
    }

    /// Resumes a stored plugin. It blocks while compiling.
    pub fn open(environment: Environment, record: Record) -> Result<Self> {
        let live = open_pipeline(&environment, &record, &record.live, &record.name)?;
        Ok(Self { environment, record, live, is_stale: false })
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn live(&mut self) -> &mut Pipeline {
        &mut self.live
    }

    /// The version that will run the next step.
    pub fn newest_version(&self) -> u32 {
        self.live.candidate().unwrap_or(self.live.version())
    }

    /// Whether an input lost final data, so that the plugin waits for its replay.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// See [`Pipeline::turn`]. A plugin that goes stale starts a replay by itself.
    pub fn turn(&mut self, may_step: bool) -> Result<Turn> {
        let turn = self.live.turn(may_step && !self.record.shadow_leads)?;
        if let Some((version, reason)) = self.live.take_rejection() {
            self.reject(version, reason);
            self.commit(self.environment.store.begin())?;
        }
        self.is_stale = turn == Turn::Stale;
        if self.is_stale && self.record.shadow.is_none() {
            let Build { inputs, from_block, .. } = self.record.live.clone();
            // A version on probation stays so, and gets its turn after the switch.
            let loaded = self.stored(self.live.version())?;
            self.start_shadow(
                self.live.version(),
                &loaded,
                &Wiring { inputs, from_block },
                self.environment.store.begin(),
            )?;
        }
        Ok(turn)
    }

    pub fn set_paused(&mut self, paused: bool) -> Result<()> {
        self.record.paused = paused;
        self.live.retry();
        self.commit(self.environment.store.begin())
    }

    /// A stored version, compiled. It blocks.
    pub fn stored(&self, version: u32) -> Result<Loaded> {
        stored(&self.environment, &self.record, version)
    }

    /// Puts `loaded` on probation: it takes over, with state and sequence, if its first step passes.
    /// Returns its number. An error changes nothing.
    pub fn swap(&mut self, loaded: Loaded, wiring: &Wiring) -> Result<u32> {
        ensure!(self.record.shadow.is_none(), "a replay is under way");
        self.live.manifest().check_swap(loaded.program.manifest(), &self.environment.chains)?;
        ensure!(
            wiring.inputs == self.record.live.inputs,
            "its inputs changed from `{}`",
            self.record.live.inputs.join("`, `")
        );
        ensure!(wiring.from_block == self.record.live.from_block, "its first block changed");
        ensure!(
            loaded.settings.allow_eth_call || !loaded.program.manifest().uses_eth_call,
            "it calls contracts, and needs --allow eth-call"
        );
        let caller = self.environment.caller(&loaded.settings, &wiring.inputs)?;
        let number = self.record.versions.len() as u32 + 1;
        self.live.propose(number, loaded.program.clone())?;
        if caller.is_some() {
            self.live.set_caller(caller);
        }
        let mut txn = self.environment.store.begin();
        self.record.add(loaded.version(number), loaded.module, self.live.version(), &mut txn);
        self.commit(txn)?;
        Ok(number)
    }

    /// Starts rebuilding with `loaded` in the shadow, in place of any earlier replay, whose
    /// pipeline must have been dropped. Returns the version's number. An error changes nothing.
    pub fn begin_replay(&mut self, loaded: Loaded, wiring: &Wiring) -> Result<u32> {
        wiring.check(&self.environment, &loaded)?;
        notices_schema(&loaded.program.manifest().notices, self.live.notices())?;
        self.drop_shadow("a later load replaced it")?;
        let number = self.record.versions.len() as u32 + 1;
        let mut txn = self.environment.store.begin();
        self.record.add(loaded.version(number), loaded.module.clone(), self.live.version(), &mut txn);
        self.start_shadow(number, &loaded, wiring, txn)?;
        Ok(number)
    }

    fn start_shadow(&mut self, version: u32, loaded: &Loaded, wiring: &Wiring, mut txn: Txn) -> Result<()> {
        let store = &self.environment.store;
        let inputs = wiring.inputs.iter().map(|name| store.stream(name)).collect::<Result<Vec<_>, _>>()?;
        let replaced: Arc<Schema> = self.live.output().status().schema.clone();
        let schema = output_schema(&loaded.program.manifest().tables, &inputs, wiring.from_block, Some(&replaced));
        let output = store.create(&Record::shadow_of(&self.record.name), schema)?;
        let build = wiring.build(version);
        // Its first checkpoint fixes the epochs that its schema was made for.
        Pipeline::open(&self.environment, &build, output, None, |_| Ok(loaded.program.clone()))?.stage(&mut txn)?;
        self.record.shadow = Some(build);
        self.commit(txn)
    }

    /// The pipeline of the replay that is under way. `stop` interrupts it.
    pub fn open_shadow(&mut self, stop: CancellationToken) -> Result<Pipeline> {
        self.live.flush()?;
        let build = self.record.shadow.as_ref().context("no replay is under way")?;
        let environment = Environment { stop, ..self.environment.clone() };
        let mut shadow = open_pipeline(&environment, &self.record, build, &Record::shadow_of(&self.record.name))?;
        shadow.follow(&self.record.live, !self.record.shadow_leads)?;
        Ok(shadow)
    }

    /// Switches to `shadow` if `turns` more turns bring it level with the live pipeline.
    pub fn finish_replay(&mut self, mut shadow: Pipeline, turns: usize) -> Result<Replayed> {
        self.live.flush()?;
        let is_guided = shadow.follow(&self.record.live, !self.record.shadow_leads)?;
        let mut turn = Turn::Busy;
        for _ in 0..turns {
            turn = shadow.turn(true)?;
            // A turn that is interrupted ends as if there were nothing to do.
            if self.environment.stop.is_cancelled() {
                return Ok(Replayed::Behind(Box::new(shadow)));
            }
            if turn != Turn::Busy {
                break;
            }
        }
        let has_caught_up = turn == Turn::Idle && !shadow.is_between_forks();
        if is_guided && !self.record.shadow_leads && has_caught_up && shadow.halt().is_none() {
            self.record.shadow_leads = true;
            self.commit(self.environment.store.begin())?;
            return self.finish_replay(shadow, turns);
        }
        let build = shadow.build().clone();
        if turn == Turn::Stale {
            drop(shadow);
            let (loaded, wiring) =
                (self.stored(build.first_version)?, Wiring { inputs: build.inputs, from_block: build.from_block });
            self.discard_shadow()?;
            self.start_shadow(build.first_version, &loaded, &wiring, self.environment.store.begin())?;
            return Ok(Replayed::Dropped);
        }
        let is_level = match shadow.halt().cloned() {
            Some(halt) if halt.is_passing => false,
            // What the stale pipeline holds is void, so even a part of the right output is better.
            Some(_) if self.is_stale && build.first_version == self.live.version() => true,
            Some(halt) => {
                drop(shadow);
                self.drop_shadow(&halt.reason)?;
                return Ok(Replayed::Dropped);
            }
            None => has_caught_up && (self.is_stale || has_reached(&shadow, &self.live)),
        };
        if !is_level {
            return Ok(Replayed::Behind(Box::new(shadow)));
        }
        let mut txn = self.environment.store.begin();
        let cut = self.live.switch_to(shadow, &mut txn)?;
        (self.record.live, self.record.shadow, self.is_stale) = (build, None, false);
        self.record.shadow_leads = false;
        self.commit(txn)?;
        Ok(Replayed::Switched(cut))
    }

    /// Gives up the replay, if there is one. Its pipeline must have been dropped.
    pub fn drop_shadow(&mut self, reason: &str) -> Result<()> {
        let version = self.record.shadow.as_ref().map(|shadow| shadow.first_version);
        if let Some(version) = version.filter(|version| *version != self.live.version()) {
            self.reject(version, reason.into());
        }
        self.discard_shadow()
    }

    fn discard_shadow(&mut self) -> Result<()> {
        let Some(shadow) = self.record.shadow.take() else { return Ok(()) };
        self.record.shadow_leads = false;
        let mut txn = self.environment.store.begin();
        self.environment.store.stream(&Record::shadow_of(&self.record.name))?.writer()?.remove(&mut txn);
        txn.discard(shadow.space);
        self.commit(txn)
    }

    /// Deletes a stored plugin that is not running, with its streams and state.
    pub fn remove(store: &Store, record: &Record) -> Result<()> {
        let mut txn = store.begin();
        for name in [record.name.clone(), Record::notices_of(&record.name), Record::shadow_of(&record.name)] {
            match store.stream(&name) {
                Ok(stream) => stream.writer()?.remove(&mut txn),
                Err(weir_stream::Error::NotFound(_)) => {}
                Err(error) => bail!(error),
            }
        }
        record.shadow.iter().chain([&record.live]).for_each(|build| txn.discard(build.space));
        record.remove(&mut txn);
        Ok(txn.commit()?)
    }

    fn reject(&mut self, version: u32, reason: String) {
        if let Some(version) = self.record.versions.iter_mut().find(|known| known.number == version) {
            version.rejected = Some(reason);
        }
    }

    fn commit(&mut self, mut txn: Txn) -> Result<()> {
        self.record.stage(&mut txn)?;
        self.live.stage(&mut txn)?;
        Ok(txn.commit()?)
    }
}

/// Whether a switch would not take readers back. Only watermarks on the same clock can tell.
fn has_reached(shadow: &Pipeline, live: &Pipeline) -> bool {
    let (new, old) = (shadow.output().status(), live.output().status());
    let chain = |schema: &Schema| {
        schema.coverage.as_ref().map(|coverage| coverage.chain_id.clone()).filter(|id| !id.is_empty())
    };
    let is_same_chain =
        new.schema.lane == old.schema.lane || chain(&new.schema).is_some_and(|id| Some(id) == chain(&old.schema));
    let is_comparable = is_same_chain && [&new, &old].iter().all(|status| status.schema.order() == Order::Block);
    !is_comparable || !(old.progress.is_after(&new.progress) || old.finality.mark.is_after(&new.finality.mark))
}

fn stored(environment: &Environment, record: &Record, version: u32) -> Result<Loaded> {
    let loaded = Loaded::new(
        &*environment.loader,
        record.module(&environment.store, version)?,
        record.version(version)?.settings.clone(),
    );
    loaded.with_context(|| format!("cannot load version {version}"))
}

fn open_pipeline(environment: &Environment, record: &Record, build: &Build, stream: &str) -> Result<Pipeline> {
    let store = &environment.store;
    let notices = store.stream(&Record::notices_of(stream)).ok().map(|stream| stream.writer()).transpose()?;
    let program = |version| Ok(stored(environment, record, version)?.program);
    let mut pipeline = Pipeline::open(environment, build, store.stream(stream)?.writer()?, notices, program)?;
    for version in pipeline.candidate().into_iter().chain([pipeline.version()]) {
        if let Some(caller) = environment.caller(&record.version(version)?.settings, &build.inputs)? {
            pipeline.set_caller(Some(caller));
        }
    }
    Ok(pipeline)
}
