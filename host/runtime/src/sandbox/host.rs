//! What a guest can call, and the limits that it runs under.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::component::{HasSelf, Linker, ResourceTable};
use wasmtime::{ResourceLimiter, Result, UpdateDeadline};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use weir_stream::Mark;

use super::bindings::{Plugin, config, eth_call, log, state, types};
use super::wasi::Surroundings;
use crate::{Call, Fault, Level, Settings, State};

pub const MAX_TABLE_ELEMENTS: usize = 100_000;
/// Streams, pollables and the like that one instance may hold open.
pub const MAX_HANDLES: usize = 10_000;
const MAX_ETH_CALLS: usize = 100_000;
/// Small calls can have large results, so those are counted after each few calls.
const ETH_CALLS_AT_ONCE: usize = 400;
const MAX_ETH_RESULT_BYTES: usize = 64 << 20;

/// The data of a store. It outlives each instance, so that a step allocates none of it.
pub struct Host {
    pub call: Call,
    pub surroundings: Arc<Surroundings>,
    settings: Arc<Settings>,
    mark: Mark,
    deadline: Instant,
    eth_calls: usize,
    eth_result_bytes: usize,
    /// Of all the instance's memories together.
    memory_bytes: usize,
    wasi: WasiCtx,
    handles: ResourceTable,
}

pub fn add_to_linker(linker: &mut Linker<Box<Host>>) -> Result<()> {
    Plugin::add_to_linker::<_, HasSelf<Host>>(linker, |host| host)
}

fn failed<T>(reason: String) -> Result<T> {
    Err(Fault::Failed(reason).into())
}

impl Host {
    pub fn new(settings: Arc<Settings>) -> Box<Self> {
        let surroundings = Arc::<Surroundings>::default();
        let mut host = Box::new(Self {
            call: Call::default(),
            wasi: surroundings.wasi(),
            surroundings,
            settings,
            mark: Mark::default(),
            deadline: Instant::now(),
            eth_calls: 0,
            eth_result_bytes: 0,
            memory_bytes: 0,
            handles: ResourceTable::new(),
        });
        host.forget_instance();
        host
    }

    pub fn begin(&mut self, mark: &Mark, seed: u64) {
        self.mark.clone_from(mark);
        self.surroundings.begin(mark.time, seed);
        self.deadline = Instant::now() + Duration::from_millis(self.settings.limits.step_ms);
        (self.eth_calls, self.eth_result_bytes) = (0, 0);
    }

    pub fn forget_instance(&mut self) {
        self.memory_bytes = 0;
        self.handles = ResourceTable::new();
        self.handles.set_max_capacity(MAX_HANDLES);
    }

    pub fn on_tick(&self) -> Result<UpdateDeadline> {
        if self.call.stop.as_ref().is_some_and(|stop| stop.is_cancelled()) {
            Err(Fault::Stopped.into())
        } else if Instant::now() > self.deadline {
            Err(Fault::Passing(format!("it ran for more than its time limit of {} ms", self.settings.limits.step_ms))
                .into())
        } else {
            Ok(UpdateDeadline::Continue(1))
        }
    }

    fn state(&mut self) -> Result<&mut State, Fault> {
        self.call.state.as_deref_mut().ok_or(Fault::NeedsState)
    }
}

impl WasiView for Box<Host> {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.handles }
    }
}

/// Growth past a limit traps. Were it only refused, the guest could go on with other output.
impl ResourceLimiter for Host {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        let (total, limit) = (self.memory_bytes.saturating_add(desired - current), self.settings.limits.memory_mib);
        if total > (limit as usize) << 20 {
            return failed(format!("it needs more than its memory limit of {limit} MiB"));
        }
        // The module's own maximum is the same on every machine.
        let is_allowed = maximum.is_none_or(|maximum| desired <= maximum);
        self.memory_bytes = if is_allowed { total } else { self.memory_bytes };
        Ok(is_allowed)
    }

    /// Left to itself, wasmtime would tell the guest that the machine has no memory to give.
    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        Err(Fault::Passing(format!("its memory could not grow: {error}")).into())
    }

    fn table_growing(&mut self, _current: usize, desired: usize, _maximum: Option<usize>) -> Result<bool> {
        if desired > MAX_TABLE_ELEMENTS {
            failed(format!("a table grew past {MAX_TABLE_ELEMENTS} elements"))
        } else {
            Ok(true)
        }
    }
}

impl types::Host for Host {}

impl config::Host for Host {
    fn params(&mut self) -> Result<Vec<(String, String)>> {
        Ok(self.settings.params.clone().into_iter().collect())
    }
}

impl state::Host for Host {
    fn get(&mut self, key: Vec<u8>) -> Result<Option<Vec<u8>>> {
        Ok(self.state()?.get(&key)?.map(|value| value.into_vec()))
    }

    fn set(&mut self, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        Ok(self.state()?.set(&key, Some(&value))?)
    }

    fn delete(&mut self, key: Vec<u8>) -> Result<()> {
        Ok(self.state()?.set(&key, None)?)
    }

    fn add(&mut self, key: Vec<u8>, delta: Vec<u8>) -> Result<Vec<u8>> {
        Ok(self.state()?.add(&key, &delta)?.into_vec())
    }

    fn scan(&mut self, prefix: Vec<u8>, after: Option<Vec<u8>>, limit: u32) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        Ok(self.state()?.scan(&prefix, after.as_deref(), limit as usize)?)
    }
}

impl log::Host for Host {
    fn write(&mut self, level: log::Level, message: String) -> Result<()> {
        let level = match level {
            log::Level::Debug => Level::Debug,
            log::Level::Info => Level::Info,
            log::Level::Warn => Level::Warn,
            log::Level::Error => Level::Error,
        };
        Ok(self.surroundings.log(level, &message)?)
    }
}

impl eth_call::Host for Host {
    fn call(&mut self, requests: Vec<eth_call::Request>) -> Result<Vec<Result<Vec<u8>, Vec<u8>>>> {
        let (Some(caller), true) = (&self.call.caller, self.settings.allow_eth_call) else {
            return failed("it made an eth-call, which needs --allow eth-call and an evm-rpc source".into());
        };
        let Some(block) = &self.mark.block else {
            return failed("it made an eth-call in a step that has no block".into());
        };
        // Waiting is free of the time limit, so the number of calls needs a limit of its own.
        self.eth_calls += requests.len();
        if self.eth_calls > MAX_ETH_CALLS {
            return failed(format!("it made more than {MAX_ETH_CALLS} eth-calls in one step"));
        }
        let checked = |request: eth_call::Request| Some((request.to.try_into().ok()?, request.data));
        let Some(requests) = requests.into_iter().map(checked).collect::<Option<Vec<_>>>() else {
            return failed("an eth-call's address does not have 20 bytes".into());
        };
        let (stop, mut results) = (self.call.stop.clone().unwrap_or_default(), Vec::new());
        for requests in requests.chunks(ETH_CALLS_AT_ONCE) {
            let start = Instant::now();
            let part = caller.call(block, requests, &stop);
            self.deadline += start.elapsed();
            let part =
                part.map_err(
                    |error| if stop.is_cancelled() { Fault::Stopped } else { Fault::Failed(format!("{error:#}")) },
                )?;
            self.eth_result_bytes += part.iter().map(|(Ok(data) | Err(data))| data.len()).sum::<usize>();
            if self.eth_result_bytes > MAX_ETH_RESULT_BYTES {
                return failed(format!("its eth-calls gave more than {} MiB in one step", MAX_ETH_RESULT_BYTES >> 20));
            }
            results.extend(part);
        }
        Ok(results)
    }
}
