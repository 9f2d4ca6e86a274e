//! What a load asks for: a compiled module with its settings, and the streams that it is to read.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use weir_stream::{Digest, Order, Space, Stream};

use crate::{Build, Environment, Loader, Program, Settings, Version};

/// What a [`Version`] knows its module by, in hex.
pub fn module_digest(module: &[u8]) -> String {
    const_hex::encode(Digest::of([module]).0)
}

/// A module that is compiled and ready to become a version.
#[derive(Clone)]
pub struct Loaded {
    pub module: Bytes,
    pub settings: Settings,
    pub program: Arc<dyn Program>,
}

impl Loaded {
    /// It blocks while compiling.
    pub fn new(loader: &dyn Loader, module: Bytes, settings: Settings) -> Result<Self> {
        Ok(Self { program: loader.load(&module, &settings)?, module, settings })
    }

    /// In hex.
    pub fn digest(&self) -> String {
        module_digest(&self.module)
    }

    /// Fails if a plugin could not be made of it with these inputs.
    pub fn check(&self, environment: &Environment, wiring: &Wiring) -> Result<()> {
        wiring.check(environment, self).map(drop)
    }

    pub(crate) fn version(&self, number: u32) -> Version {
        let manifest = self.program.manifest();
        let label = format!("{} {}", manifest.name, manifest.version);
        Version {
            number,
            module: self.digest(),
            label,
            settings: self.settings.clone(),
            loaded_at: weir_stream::now_micros(),
            rejected: None,
        }
    }
}

/// Where a plugin reads.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Wiring {
    /// A stream for each input of the manifest.
    pub inputs: Vec<String>,
    pub from_block: Option<u64>,
}

impl Wiring {
    /// The streams, if they hold all that `loaded` needs and it has been granted what it uses.
    pub(crate) fn check(&self, environment: &Environment, loaded: &Loaded) -> Result<Vec<Stream>> {
        let manifest = loaded.program.manifest();
        ensure!(
            self.inputs.len() == manifest.inputs.len(),
            "it has {} inputs, but {} streams were given",
            manifest.inputs.len(),
            self.inputs.len()
        );
        ensure!(
            loaded.settings.allow_eth_call || !manifest.uses_eth_call,
            "it calls contracts, which it has not been allowed to\nhelp: pass --allow eth-call"
        );
        environment.caller(&loaded.settings, &self.inputs)?;
        let streams = self.inputs.iter().map(|name| environment.store.stream(name)).collect::<Result<Vec<_>, _>>()?;
        let chain =
            streams.iter().map(|stream| stream.status().schema.clone()).find(|schema| schema.order() == Order::Block);
        ensure!(
            chain.is_some() || self.from_block.is_none(),
            "it has a first block, but no input that follows a chain"
        );
        for (input, stream) in manifest.inputs.iter().zip(&streams) {
            let (name, status) = (stream.name(), stream.status());
            input
                .filter(&status.schema, &environment.chains)
                .with_context(|| format!("stream `{name}` does not fit input `{}`", input.name))?;
            let is_main = chain
                .as_ref()
                .is_some_and(|chain| status.schema.order() == Order::Block && chain.lane == status.schema.lane);
            let from_block = self.from_block.filter(|_| is_main);
            // Refuses a start that the stream does not cover, or has pruned.
            stream.subscribe(weir_stream::Options { from_block, ..Default::default() })?;
        }
        Ok(streams)
    }

    pub(crate) fn build(&self, first_version: u32) -> Build {
        Build { space: Space::random(), first_version, inputs: self.inputs.clone(), from_block: self.from_block }
    }
}
