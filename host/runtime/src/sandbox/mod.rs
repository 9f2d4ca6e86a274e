//! The WebAssembly sandbox: compiling modules, and running each step in a fresh pooled instance.

mod bindings;
mod cache;
mod host;
mod instance;
mod wasi;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use wasmparser::Parser;
use wasmtime::component::{Component, Linker};
use wasmtime::{Cache, Config, Enabled, PoolingAllocationConfig, WasmBacktraceDetails};

use crate::{Loader, Program, Settings};
use host::Host;
use instance::Module;

pub const MAX_MODULE_BYTES: usize = 128 << 20;
/// How many steps can run at once, over all plugins.
const INSTANCES: u32 = 512;
/// How often running steps look at their deadline.
const TICK: Duration = Duration::from_millis(50);
const REBUILD: &str = "help: build it with weir-sdk for wasm32-wasip2, or against wit/plugin.wit";

/// Compiles and runs modules. A process needs one.
pub struct Engine {
    engine: wasmtime::Engine,
    linker: Linker<Box<Host>>,
    cache: Option<Cache>,
}

impl Engine {
    /// Compiled code is kept in `cache`, which only the node's owner may be able to write.
    pub fn new(cache: Option<&Path>) -> Result<Self> {
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(INSTANCES)
            .total_memories(INSTANCES)
            .total_tables(4 * INSTANCES)
            .total_core_instances(32 * INSTANCES)
            .max_core_instances_per_component(128)
            .max_memories_per_component(2)
            .max_tables_per_component(16)
            .max_tables_per_module(4)
            .table_elements(host::MAX_TABLE_ELEMENTS)
            .max_core_instance_size(4 << 20)
            .max_component_instance_size(16 << 20)
            // Resetting the pages that a step touched is far cheaper than faulting them in again.
            .linear_memory_keep_resident(8 << 20)
            .table_keep_resident(64 << 10)
            .pagemap_scan(Enabled::Auto);
        let mut config = Config::new();
        config
            .allocation_strategy(pool)
            .epoch_interruption(true)
            .cranelift_nan_canonicalization(true)
            .relaxed_simd_deterministic(true)
            .wasm_backtrace_details(WasmBacktraceDetails::Enable);
        let cache = cache.map(cache::open).transpose()?;
        config.cache(cache.clone());
        let engine = wasmtime::Engine::new(&config)?;
        let weak = engine.weak();
        std::thread::Builder::new().name("weir-clock".into()).spawn(move || {
            while weak.upgrade().inspect(wasmtime::Engine::increment_epoch).is_some() {
                std::thread::sleep(TICK);
            }
        })?;
        let mut linker = Linker::new(&engine);
        wasi::add_to_linker(&mut linker)?;
        host::add_to_linker(&mut linker)?;
        Ok(Self { engine, linker, cache })
    }

    /// Leaves the code in the cache, and runs none of it.
    pub fn compile(&self, module: &[u8]) -> Result<Component> {
        ensure!(module.len() <= MAX_MODULE_BYTES, "it has {} bytes, and the limit is {MAX_MODULE_BYTES}", module.len());
        let component = Component::from_binary(&self.engine, &as_component(module)?).map_err(|error| {
            anyhow!("it is not a valid module: {error:#}\nhelp: the file may be cut short; build it again")
        })?;
        self.cache.iter().for_each(cache::add_checksums);
        Ok(component)
    }
}

impl Loader for Engine {
    fn load(&self, module: &[u8], settings: &Settings) -> Result<Arc<dyn Program>> {
        let pre = self
            .linker
            .instantiate_pre(&self.compile(module)?)
            .map_err(|error| anyhow!("it imports what weir does not provide: {error:#}\n{REBUILD}"))?;
        Ok(Module::describe(pre, settings.clone())?)
    }
}

/// Wraps a core module that wit-bindgen built.
fn as_component(module: &[u8]) -> Result<Cow<'_, [u8]>> {
    if Parser::is_component(module) {
        return Ok(module.into());
    }
    if !Parser::is_core_wasm(module) {
        bail!("it is not a WebAssembly module\nhelp: pass the .wasm file that the plugin's build wrote");
    }
    let encoder = wit_component::ComponentEncoder::default().validate(true).module(module);
    let component = encoder.and_then(|mut encoder| encoder.encode());
    Ok(component.map_err(|error| anyhow!("it is not a weir plugin: {error:#}\n{REBUILD}"))?.into())
}
