//! One run: a random graph, a random history of events, and the check at the end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio_util::sync::CancellationToken;
use weir_runtime::{Environment, Loaded, Pace, Pipeline, Plugin, Record, Replayed, Settings, StateQuery, Turn, Wiring};
use weir_stream::{Parts, Store};

use crate::logic::{Logic, Native, Reads, Row};
use crate::oracle::{self, Clock, Content};
use crate::reader::Reader;
use crate::source::Source;

pub type Random = Xoshiro256PlusPlus;
/// How often each kind of event happened.
pub type Tally = BTreeMap<&'static str, u64>;

/// A plugin as the simulation made it.
struct Planned {
    name: String,
    wiring: Wiring,
    /// Each version, by number.
    versions: BTreeMap<u32, Logic>,
    has_replayed: bool,
}

/// What a crash loses.
struct Process {
    plugins: Vec<(Plugin, Option<Pipeline>)>,
    environment: Environment,
}

struct World {
    random: Random,
    sources: Vec<Source>,
    planned: Vec<Planned>,
    clocks: BTreeMap<String, Clock>,
    readers: Vec<Reader>,
    process: Option<Process>,
    /// Operators rewind and replay in some runs only, so that the others hold finality to the letter.
    may_cut_final: bool,
    tally: Tally,
    folder: tempfile::TempDir,
}

pub fn simulate(seed: u64) -> Tally {
    let mut world = World::new(seed);
    for _ in 0..world.random.random_range(50..250) {
        if let Err(error) = world.act() {
            assert!(world.store().failure().is_some(), "{error:?}");
            world.count("crash");
            world.restart();
        }
    }
    world.restart();
    world.settle().unwrap();
    world.check();
    world.tally
}

fn load(logic: &Logic) -> Loaded {
    Loaded::new(&Native, serde_json::to_vec(logic).unwrap().into(), Settings::default()).unwrap()
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Random::seed_from_u64(seed);
        let mut world = Self {
            may_cut_final: random.random_ratio(1, 3),
            random,
            sources: Vec::new(),
            planned: Vec::new(),
            clocks: BTreeMap::new(),
            readers: Vec::new(),
            process: None,
            tally: Tally::new(),
            // Syncs cost nothing in memory, and the crashes here are injected.
            folder: tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap(),
        };
        world.restart();
        for index in 0..world.random.random_range(1..=3) {
            let is_chain = index == 0 || world.random.random_ratio(3, 5);
            let source = Source::create(&world.store(), format!("source{index}"), is_chain);
            world.add_stream(&source.name, if is_chain { Clock::Chain(index) } else { Clock::Arrival });
            world.sources.push(source);
        }
        for _ in 0..world.random.random_range(1..=4) {
            world.add_plugin().unwrap();
        }
        world
    }

    fn count(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }

    fn store(&self) -> Store {
        self.process.as_ref().unwrap().environment.store.clone()
    }

    fn add_stream(&mut self, name: &str, clock: Clock) {
        self.clocks.insert(name.into(), clock);
        self.readers.extend([Reader::new(name.into(), false), Reader::new(name.into(), true)]);
    }

    fn add_plugin(&mut self) -> Result<()> {
        let random = &mut self.random;
        let names: Vec<&String> = self.clocks.keys().collect();
        let inputs: Vec<String> =
            (0..random.random_range(1..=3)).map(|_| names[random.random_range(0..names.len())].clone()).collect();
        let mut reads =
            |input: &String| match self.sources.iter().any(|source| source.name == *input && source.is_chain) {
                true if random.random() => Reads::Blocks,
                true => Reads::EvenBlocks,
                false => Reads::Rows,
            };
        let reads = inputs.iter().map(&mut reads).collect();
        let clock = oracle::clock_of(&inputs.iter().map(|input| self.clocks[input]).collect::<Vec<_>>());
        // Each step's row is what tells the oracle the order of arrival.
        let sparsity = if clock == Clock::Arrival { 1 } else { random.random_range(1..=3) };
        let logic = Logic {
            inputs: reads,
            salt: random.random(),
            is_stateful: random.random_ratio(3, 4),
            sparsity,
            is_broken: false,
        };
        let (name, wiring) = (format!("plugin{}", self.planned.len()), Wiring { inputs, from_block: None });
        let process = self.process.as_mut().unwrap();
        process.plugins.push((Plugin::create(process.environment.clone(), &name, load(&logic), &wiring, false)?, None));
        self.count(match clock {
            _ if wiring.inputs.len() == 1 => "single input",
            Clock::Chain(_) => "diamond",
            Clock::Time => "by time",
            Clock::Arrival => "by arrival",
        });
        self.add_stream(&name, clock);
        self.planned.push(Planned { name, wiring, versions: [(1, logic)].into(), has_replayed: false });
        Ok(())
    }

    /// Drops all that is in memory, with no flush, and opens the store again.
    fn restart(&mut self) {
        self.readers.iter_mut().for_each(Reader::disconnect);
        self.process = None;
        let store = Store::open(self.folder.path()).unwrap();
        let mut environment = Environment::new(store.clone(), Arc::new(Native), vec![Arc::new(Native)]);
        // Only counts end a turn or bring a commit, so that a seed always takes the same course.
        let never = Duration::from_secs(3600);
        environment.pace = Pace {
            read_bytes: [1, 1000, 1 << 20][self.random.random_range(0..3)],
            turn_steps: [1, 3, 40][self.random.random_range(0..3)],
            turn_time: never,
            commit_time: never,
            commit_bytes: usize::MAX,
            cache_bytes: [300, 1 << 20][self.random.random_range(0..2)],
        };
        let open = |planned: &Planned| {
            (Plugin::open(environment.clone(), Record::find(&store, &planned.name).unwrap().unwrap()).unwrap(), None)
        };
        self.process = Some(Process { plugins: self.planned.iter().map(open).collect(), environment });
    }

    fn act(&mut self) -> Result<()> {
        let store = self.store();
        let random = &mut self.random;
        let (source, plugin) = (random.random_range(0..self.sources.len()), random.random_range(0..self.planned.len()));
        let reader = random.random_range(0..self.readers.len());
        match random.random_range(0..200) {
            0..30 => self.sources[source].grow(&store, random)?,
            30..48 if self.sources[source].is_chain => {
                let below_final = self.may_cut_final && random.random_ratio(1, 10);
                self.sources[source].fork(&store, random, below_final)?;
                self.count(if below_final { "rewind" } else { "fork" });
            }
            48..80 => drop(self.readers[reader].read(&store, random, self.may_cut_final)?),
            80..86 => {
                self.readers[reader].restore(random);
                self.count("resume");
            }
            86..92 => self.load_version(plugin, false)?,
            92..95 => self.load_version(plugin, true)?,
            95..97 => store.cut_power_after(random.random_range(0..4)),
            97 if self.planned.len() < 6 => self.add_plugin()?,
            98..101 => store.collect_garbage()?,
            101..110 => self.process.as_mut().unwrap().plugins[plugin].0.live().flush()?,
            110..114 => {
                // The plugin alone is stopped, and loses what it had not committed.
                let process = self.process.as_mut().unwrap();
                drop(process.plugins.remove(plugin));
                let record = Record::find(&store, &self.planned[plugin].name)?.unwrap();
                process.plugins.insert(plugin, (Plugin::open(process.environment.clone(), record)?, None));
                self.count("restart");
            }
            114..120 => drop(self.turn(plugin, false)?),
            _ => drop(self.turn(plugin, true)?),
        }
        Ok(())
    }

    fn load_version(&mut self, index: usize, replay: bool) -> Result<()> {
        let (planned, (plugin, shadow)) =
            (&mut self.planned[index], &mut self.process.as_mut().unwrap().plugins[index]);
        if (replay && !self.may_cut_final) || (!replay && plugin.record().shadow.is_some()) {
            return Ok(());
        }
        let current = &planned.versions[&plugin.live().version()];
        let salt = if self.random.random_ratio(1, 3) { current.salt } else { self.random.random() };
        let logic = Logic { salt, is_broken: !replay && self.random.random_ratio(1, 4), ..current.clone() };
        planned.versions.insert(plugin.record().versions.len() as u32 + 1, logic.clone());
        if replay {
            *shadow = None;
            plugin.begin_replay(load(&logic), &planned.wiring)?;
        } else {
            plugin.swap(load(&logic), &planned.wiring)?;
            self.count("swap");
        }
        Ok(())
    }

    /// Does what the plugin's threads would do next. Says whether there is more.
    fn turn(&mut self, index: usize, may_step: bool) -> Result<bool> {
        let (plugin, shadow) = &mut self.process.as_mut().unwrap().plugins[index];
        let mut is_busy = plugin.turn(may_step)? == Turn::Busy;
        let mut events = Vec::from_iter(plugin.live().halt().map(|_| "halt"));
        if plugin.record().shadow.is_some() {
            is_busy = true;
            self.planned[index].has_replayed = true;
            let versions = &self.planned[index].versions;
            let logic = &versions[&plugin.record().shadow.as_ref().unwrap().first_version];
            let is_same =
                !plugin.is_stale() && plugin.live().ranges().iter().all(|range| versions[&range.version] == *logic);
            let mut pipeline = shadow.take().map_or_else(|| plugin.open_shadow(CancellationToken::new()), Ok)?;
            *shadow = match pipeline.turn(true)? {
                Turn::Busy => Some(pipeline),
                _ => match plugin.finish_replay(pipeline, self.random.random_range(1..4))? {
                    Replayed::Behind(pipeline) => Some(*pipeline),
                    Replayed::Switched(cut) => {
                        assert!(!(is_same && cut.is_some_and(|cut| cut.below_final)), "the same logic cut final data");
                        events.push("switch");
                        None
                    }
                    Replayed::Dropped => None,
                },
            };
        }
        events.into_iter().for_each(|event| self.count(event));
        Ok(is_busy)
    }

    fn settle(&mut self) -> Result<()> {
        let store = self.store();
        self.sources.iter_mut().try_for_each(|source| source.finish(&store))?;
        for index in 0..self.planned.len() {
            let turns = (0..100_000).take_while(|_| self.turn(index, true).unwrap()).count();
            assert!(turns < 100_000, "plugin{index} never comes to rest");
        }
        for reader in &mut self.readers {
            while reader.read(&store, &mut self.random, self.may_cut_final)? {}
        }
        Ok(store.collect_garbage()?)
    }

    fn check(&mut self) {
        let store = self.store();
        let payloads = |name: &str| {
            let stream = store.stream(name).unwrap();
            (0..).map_while(|sequence| stream.message(sequence, Parts::All).unwrap()).collect::<Vec<_>>()
        };
        let mut expected: BTreeMap<String, Content> =
            self.sources.iter().map(|source| (source.name.clone(), source.content())).collect();
        let mut rejections = 0;
        for (planned, (plugin, _)) in self.planned.iter().zip(&mut self.process.as_mut().unwrap().plugins) {
            let name = &planned.name;
            rejections += plugin.record().versions.iter().filter(|version| version.rejected.is_some()).count();
            let live = plugin.live();
            assert_eq!(live.halt(), None, "{name}");
            let messages = payloads(name);
            let actual: Content =
                messages.iter().map(|message| (message.mark.clone(), Row::decode(&message.payload))).collect();
            let ranges = live.ranges().to_vec();
            let logic_at =
                |step| &planned.versions[&ranges.iter().rfind(|range| range.first_step <= step).unwrap().version];
            let inputs: Vec<_> =
                planned.wiring.inputs.iter().map(|input| (self.clocks[input], &expected[input])).collect();
            let (content, state) =
                oracle::run(&inputs, logic_at, &actual.iter().map(|(_, row)| row.input).collect::<Vec<_>>());
            assert_eq!(actual, content, "the stream of {name}");
            let stored = live.read_state(&StateQuery { limit: 1000, ..StateQuery::default() }).unwrap().entries;
            assert_eq!(stored, Vec::from_iter(state), "the state of {name}");
            let status = live.output().status();
            let digest = content
                .iter()
                .fold(status.schema.seed_digest(), |digest, (mark, row)| digest.next(mark, &row.encode()));
            assert_eq!(status.digest, digest, "the digest of {name}");

            let notices: Vec<Row> = payloads(&Record::notices_of(name))
                .iter()
                .flat_map(|message| Row::decode_all(&message.payload))
                .collect();
            let voided = self
                .readers
                .iter()
                .filter(|reader| reader.stream == *name && !planned.has_replayed)
                .flat_map(|reader| &reader.voided);
            voided.for_each(|row| assert!(notices.contains(row), "{name} gave no notice of {row:?}"));
            expected.insert(name.clone(), content);
        }
        self.readers.iter().for_each(|reader| reader.assert_holds(&expected[&reader.stream]));
        (0..rejections).for_each(|_| self.count("rejection"));
    }
}
