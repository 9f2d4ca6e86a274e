//! Calling a module's exports, and explaining its traps.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use wasmtime::component::{
    ComponentExportIndex, ComponentNamedList, Instance, InstancePre, Lift, Lower, ResourceTableError,
};
use wasmtime::{PoolConcurrencyLimitError, Store, Trap, WasmBacktrace};
use weir_stream::Mark;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::REBUILD;
use super::bindings::{BatchRef, types};
use super::host::{Host, MAX_HANDLES};
use crate::{Call, Fault, Guest, Invalidation, Level, LogLine, Manifest, Program, Settings, Step};

/// The most that one call may return, or pass to the host.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 4 << 10;

type Records = Result<Vec<u8>, String>;

pub struct Module {
    code: Code,
    manifest: Manifest,
    process: ComponentExportIndex,
    invalidate: ComponentExportIndex,
}

#[derive(Clone)]
struct Code {
    pre: InstancePre<Box<Host>>,
    settings: Arc<Settings>,
}

impl Module {
    /// Asks the module for its manifest, and checks that it is a plugin.
    pub fn describe(pre: InstancePre<Box<Host>>, settings: Settings) -> anyhow::Result<Arc<Self>> {
        let export = |name: &str| {
            let index = pre.component().get_export_index(None, name);
            index.with_context(|| format!("it is not a weir plugin: it does not export `{name}`\n{REBUILD}"))
        };
        let (describe, process, invalidate) = (export("describe")?, export("process")?, export("invalidate")?);
        let params: Vec<_> = settings.params.clone().into_iter().collect();
        let code = Code { pre, settings: Arc::new(settings) };
        let manifest =
            Sandbox::new(code.clone(), false).run(&Mark::default(), 0, &mut Call::default(), |store, instance| {
                let other_version = |error| {
                    Fault::Failed(format!("it was built for another version of weir's interface: {error:#}\n{REBUILD}"))
                };
                instance.get_typed_func::<(BatchRef<'_>,), (Records,)>(&mut *store, process).map_err(other_version)?;
                instance
                    .get_typed_func::<(types::Invalidation,), (Records,)>(&mut *store, invalidate)
                    .map_err(other_version)?;
                let describe = instance
                    .get_typed_func::<_, (Result<types::Manifest, String>,)>(&mut *store, describe)
                    .map_err(other_version)?;
                Ok(describe.call(store, (params,))?.0)
            });
        let manifest = Manifest::from(manifest.map_err(|fault| match fault {
            Fault::NeedsState => anyhow!("it used state while describing itself"),
            fault => anyhow!("it failed to describe itself: {fault}"),
        })?);
        manifest.check().context("its manifest is not valid")?;
        Ok(Arc::new(Self { code, manifest, process, invalidate }))
    }
}

impl Program for Module {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn guest(self: Arc<Self>) -> Box<dyn Guest> {
        Box::new(Worker { sandbox: Sandbox::new(self.code.clone(), self.manifest.reuse_instance), module: self })
    }
}

struct Worker {
    module: Arc<Module>,
    sandbox: Sandbox,
}

impl Worker {
    fn call<P: ComponentNamedList + Lower>(
        &mut self,
        export: ComponentExportIndex,
        params: P,
        mark: &Mark,
        sequence: u64,
        call: &mut Call,
    ) -> Result<Bytes, Fault>
    where
        (Records,): Lift,
    {
        // A block's sequence depends on where its stream starts. Its hash does not.
        let seed = mark
            .block
            .as_ref()
            .map_or(sequence ^ mark.time as u64, |block| xxh3_64_with_seed(&block.hash, block.number));
        let records = self.sandbox.run(mark, seed, call, |store, instance| {
            Ok(instance.get_typed_func::<P, (Records,)>(&mut *store, export)?.call(store, params)?.0)
        })?;
        match records.len() {
            0..=MAX_OUTPUT_BYTES => Ok(records.into()),
            size => Err(Fault::Failed(format!(
                "it returned {size} bytes of records, and the limit is {} MiB a step",
                MAX_OUTPUT_BYTES >> 20
            ))),
        }
    }
}

impl Guest for Worker {
    fn process(&mut self, step: &Step, call: &mut Call) -> Result<Bytes, Fault> {
        let sequence = step.items.first().map_or(0, |item| item.sequence);
        self.call(self.module.process, (BatchRef::from(step),), &step.mark, sequence, call)
    }

    fn invalidate(&mut self, page: &Invalidation, call: &mut Call) -> Result<Bytes, Fault> {
        self.call(self.module.invalidate, (types::Invalidation::from(page),), &page.kept, page.sequence, call)
    }
}

/// Runs calls one at a time, each in a fresh instance unless the plugin asked for reuse.
struct Sandbox {
    code: Code,
    reuses_instance: bool,
    host: Option<Box<Host>>,
    kept: Option<(Store<Box<Host>>, Instance)>,
}

impl Sandbox {
    fn new(code: Code, reuses_instance: bool) -> Self {
        Self { code, reuses_instance, host: None, kept: None }
    }

    fn new_store(&mut self) -> Store<Box<Host>> {
        let host = self.host.take().unwrap_or_else(|| Host::new(self.code.settings.clone()));
        let mut store = Store::new(self.code.pre.engine(), host);
        store.limiter(|host| &mut **host);
        store.epoch_deadline_callback(|store| store.data().on_tick());
        store.set_hostcall_fuel(2 * MAX_OUTPUT_BYTES);
        store
    }

    fn run<T>(
        &mut self,
        mark: &Mark,
        seed: u64,
        call: &mut Call,
        enter: impl FnOnce(&mut Store<Box<Host>>, Instance) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Fault> {
        let (mut store, kept) = match self.kept.take() {
            Some((store, instance)) => (store, Some(instance)),
            None => (self.new_store(), None),
        };
        store.set_epoch_deadline(1);
        store.data_mut().begin(mark, seed);
        std::mem::swap(&mut store.data_mut().call, call);
        let instance = kept.map_or_else(|| self.code.pre.instantiate(&mut store), Ok);
        let outcome = instance.and_then(|instance| Ok((instance, enter(&mut store, instance)?)));
        std::mem::swap(&mut store.data_mut().call, call);
        call.logs = store.data().surroundings.take_lines();

        let result = match outcome {
            Ok((instance, Ok(value))) if self.reuses_instance => {
                self.kept = Some((store, instance));
                return Ok(value);
            }
            Ok((_, result)) => result.map_err(|reason| Fault::Failed(shortened(&reason).into())),
            Err(error) => Err(explain(&error, &call.logs)),
        };
        self.host.insert(store.into_data()).forget_instance();
        result
    }
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_ERROR_BYTES)]
}

/// The cause, what the guest said last, and its backtrace.
fn explain(error: &wasmtime::Error, logs: &[LogLine]) -> Fault {
    let mut fault = match (error.downcast_ref::<Fault>(), error.downcast_ref::<Trap>()) {
        (Some(fault), _) => fault.clone(),
        (_, Some(Trap::StackOverflow)) => Fault::Failed("it overflowed its stack".into()),
        (_, Some(trap)) => {
            // A panic prints its message, and then traps.
            let said = logs.iter().rev().take(8).take_while(|line| line.level == Level::Error).collect::<Vec<_>>();
            let said: Vec<&str> = said.iter().rev().map(|line| line.message.as_str()).collect();
            Fault::Failed(if said.is_empty() { trap.to_string() } else { shortened(&said.join("\n")).into() })
        }
        _ if matches!(error.downcast_ref(), Some(ResourceTableError::Full)) => {
            Fault::Failed(format!("it has more than {MAX_HANDLES} open WASI handles"))
        }
        _ if error.is::<PoolConcurrencyLimitError>() => Fault::Passing("too many plugins are running at once".into()),
        _ => Fault::Failed(shortened(&error.root_cause().to_string()).into()),
    };
    if let (Fault::Failed(text) | Fault::Passing(text), Some(backtrace)) =
        (&mut fault, error.downcast_ref::<WasmBacktrace>())
    {
        let _ =
            write!(text, "\n{}", shortened(&backtrace.to_string().replacen("error while executing at wasm ", "", 1)));
    }
    fault
}
