//! Runs one version's steps, side by side until it first touches state, and checks what they return.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use bytes::Bytes;
use weir_stream::{Projection, Schema, Table, check_records};

use super::merge::Planned;
use crate::{Call, Fault, Guest, Invalidation, LogLine, Manifest, Program, Step};

/// Steps that run side by side hold their output in memory until all are done.
const PARALLEL_OUTPUT_BYTES: usize = 32 << 20;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// A call's checked records, numbered as the stream numbers them.
pub struct Output {
    pub records: Bytes,
    pub count: u64,
}

pub struct Outcome {
    pub result: Result<Output, Fault>,
    pub logs: Vec<LogLine>,
}

/// From a version's declared tables to a stream's.
pub struct Target {
    /// The stream's schema with this version's additions.
    pub schema: Schema,
    projection: Projection,
}

impl Target {
    pub fn new(schema: Schema, declared: &[Table]) -> Self {
        Self { projection: Projection::new(declared, &schema.tables), schema }
    }

    fn outcome(&self, declared: &[Table], result: Result<Bytes, Fault>, call: &mut Call) -> Outcome {
        let result = result.and_then(|records| {
            let count = check_records(declared, &records).map_err(|error| Fault::Failed(error.to_string()))?;
            Ok(Output {
                records: self.projection.apply(&records).map_err(|error| Fault::Failed(error.to_string()))?,
                count,
            })
        });
        Outcome { result, logs: std::mem::take(&mut call.logs) }
    }
}

pub struct Executor {
    pub version: u32,
    pub output: Target,
    pub notices: Target,
    pub uses_state: bool,
    pub program: Arc<dyn Program>,
    guests: Vec<Box<dyn Guest>>,
}

impl Executor {
    pub fn new(version: u32, program: Arc<dyn Program>, output: Schema, notices: Schema) -> Self {
        let manifest = program.manifest();
        Self {
            version,
            output: Target::new(output, &manifest.tables),
            notices: Target::new(notices, &manifest.notices),
            uses_state: false,
            guests: vec![program.clone().guest()],
            program,
        }
    }

    pub fn manifest(&self) -> &Manifest {
        self.program.manifest()
    }

    pub fn run(&mut self, step: &Step, call: &mut Call) -> Outcome {
        let result = self.guests[0].process(step, call);
        self.output.outcome(&self.program.manifest().tables, result, call)
    }

    /// `page` holds records as the output stream numbers them.
    pub fn invalidate(&mut self, page: &Invalidation, call: &mut Call) -> Outcome {
        let manifest = self.program.manifest();
        let as_declared = Projection::new(&self.output.schema.tables, &manifest.tables);
        let mut page = page.clone();
        let result = page
            .voided
            .iter_mut()
            .try_for_each(|voided| as_declared.apply(&voided.records).map(|records| voided.records = records));
        let result = result
            .map_err(|error| Fault::Failed(error.to_string()))
            .and_then(|()| self.guests[0].invalidate(&page, call));
        self.notices.outcome(&manifest.notices, result, call)
    }

    /// How many threads are worth starting for this many steps.
    pub fn threads_for(&self, steps: usize) -> usize {
        if self.uses_state { 1 } else { (steps / 8).clamp(1, *CORES) }
    }

    /// Runs the first of `planned` with no state, until one fails or `deadline` passes.
    ///
    /// Each plugin starts its own threads: in a shared pool, one that loops would hold up the others.
    pub fn run_side_by_side(&mut self, planned: &[Planned], like: &Call, deadline: Instant) -> Vec<Outcome> {
        let threads = self.threads_for(planned.len());
        while self.guests.len() < threads {
            self.guests.push(self.program.clone().guest());
        }
        let (next, bytes, is_over) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
        let (output, declared, caller, stop) =
            (&self.output, &self.program.manifest().tables, &like.caller, &like.stop);
        let work = |guest: &mut Box<dyn Guest>| {
            let mut call = Call { caller: caller.clone(), stop: stop.clone(), ..Call::default() };
            let mut done = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(planned) = planned.get(index) else { break };
                let outcome = output.outcome(declared, guest.process(&planned.step, &mut call), &mut call);
                let logged: usize = outcome.logs.iter().map(|line| size_of::<LogLine>() + line.message.len()).sum();
                let size =
                    outcome.result.as_ref().map_or(PARALLEL_OUTPUT_BYTES, |output| output.records.len() + logged);
                if bytes.fetch_add(size, Ordering::Relaxed) + size >= PARALLEL_OUTPUT_BYTES || Instant::now() > deadline
                {
                    is_over.store(true, Ordering::Relaxed);
                }
                done.push((index, outcome));
            }
            done
        };
        let (own, others) = self.guests[..threads].split_at_mut(1);
        let mut done = std::thread::scope(|scope| {
            let helpers: Vec<_> = others.iter_mut().map(|guest| scope.spawn(|| work(guest))).collect();
            let mut done = work(&mut own[0]);
            for helper in helpers {
                done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            done
        });
        done.sort_unstable_by_key(|(index, _)| *index);
        done.into_iter().map(|(_, outcome)| outcome).collect()
    }
}
