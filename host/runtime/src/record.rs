//! What the store's catalogue holds of a plugin.

use anyhow::{Context, Result};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weir_stream::{Area, Space, Store, Txn};

use crate::Settings;

const PREFIX: &str = "plugin/";
const SHADOW: &str = ".replay";
/// Older versions stay in the history, but their modules are dropped.
const KEPT_MODULES: usize = 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub paused: bool,
    /// Holds the modules.
    pub(crate) space: Space,
    /// Every version ever loaded. They are numbered from 1.
    pub versions: Vec<Version>,
    pub live: Build,
    /// The replay that is under way.
    pub shadow: Option<Build>,
    /// The replay has all of the final order of arrival, and alone takes further steps, so that no two orders arise.
    pub(crate) shadow_leads: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Version {
    pub number: u32,
    /// The module's digest, in hex.
    pub module: String,
    /// The name and version in its manifest.
    pub label: String,
    pub settings: Settings,
    /// Microseconds since the Unix epoch.
    pub loaded_at: i64,
    /// Why it never took over.
    pub rejected: Option<String>,
}

/// What a pipeline was started with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Build {
    /// Holds state, journal and positions.
    pub(crate) space: Space,
    pub first_version: u32,
    pub inputs: Vec<String>,
    pub from_block: Option<u64>,
}

impl Record {
    pub fn all(store: &Store) -> Result<Vec<Self>> {
        store.scan(Area::Meta, PREFIX.as_bytes()).map(|entry| Ok(serde_json::from_slice(&entry?.1)?)).collect()
    }

    pub fn find(store: &Store, name: &str) -> Result<Option<Self>> {
        if weir_stream::check_name(name).is_err() {
            return Ok(None);
        }
        Ok(store
            .get(Area::Meta, format!("{PREFIX}{name}").as_bytes())?
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose()?)
    }

    /// The streams that it reads, or will once its replay is done.
    pub fn inputs(&self) -> impl Iterator<Item = &String> {
        self.live.inputs.iter().chain(self.shadow.iter().flat_map(|shadow| &shadow.inputs))
    }

    pub fn version(&self, number: u32) -> Result<&Version> {
        self.versions
            .get((number as usize).wrapping_sub(1))
            .with_context(|| format!("plugin `{}` has no version {number}", self.name))
    }

    pub fn module(&self, store: &Store, number: u32) -> Result<Bytes> {
        let module = store.get(Area::Blob, &self.space.key(self.version(number)?.module.as_bytes()))?;
        module.with_context(|| format!("the module of version {number} is no longer kept\nhelp: load it from its file"))
    }

    pub fn notices_of(name: &str) -> String {
        format!("{name}.notices")
    }

    pub fn shadow_of(name: &str) -> String {
        format!("{name}{SHADOW}")
    }

    pub fn is_shadow(stream: &str) -> bool {
        stream.ends_with(SHADOW)
    }

    /// Adds a version, and drops modules that are neither recent nor `in_use`.
    pub(crate) fn add(&mut self, version: Version, module: Bytes, in_use: u32, txn: &mut Txn) {
        let is_stored = self.versions.iter().rev().take(KEPT_MODULES).any(|old| old.module == version.module);
        if !is_stored {
            txn.put(Area::Blob, self.space.key(version.module.as_bytes()), module);
        }
        self.versions.push(version);
        let (old, recent) = self.versions.split_at(self.versions.len().saturating_sub(KEPT_MODULES));
        let is_needed = |module: &str| recent.iter().chain(self.version(in_use)).any(|kept| kept.module == module);
        for version in old.last().filter(|version| !is_needed(&version.module)).into_iter() {
            txn.delete(Area::Blob, self.space.key(version.module.as_bytes()));
        }
    }

    pub(crate) fn stage(&self, txn: &mut Txn) -> Result<()> {
        txn.put(Area::Meta, format!("{PREFIX}{}", self.name), serde_json::to_vec(self)?);
        Ok(())
    }

    pub(crate) fn remove(&self, txn: &mut Txn) {
        txn.delete(Area::Meta, format!("{PREFIX}{}", self.name));
        txn.discard(self.space);
    }
}
