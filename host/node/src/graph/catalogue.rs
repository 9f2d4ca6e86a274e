//! The stored records of sources and sinks.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_sinks::SinkConfig;
use weir_sources::SourceConfig;
use weir_stream::{Area, Space, Store, Txn};

use super::blocking;
use crate::command::Kind;

#[derive(Clone, Serialize, Deserialize)]
pub struct SourceRecord {
    pub name: String,
    pub config: SourceConfig,
    pub space: Space,
    pub paused: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SinkRecord {
    pub name: String,
    pub input: String,
    pub config: SinkConfig,
    pub space: Space,
    pub paused: bool,
}

pub fn missing(kind: Kind, name: &str) -> String {
    format!("there is no {kind} `{name}`\nhelp: `weir {kind} list` shows them")
}

fn key(kind: Kind, name: &str) -> String {
    format!("{kind}/{name}")
}

pub trait Entry: Serialize + DeserializeOwned {
    const KIND: Kind;

    fn name(&self) -> &str;

    fn all(store: &Store) -> Result<Vec<Self>> {
        store
            .scan(Area::Meta, key(Self::KIND, "").as_bytes())
            .map(|entry| Ok(serde_json::from_slice(&entry?.1)?))
            .collect()
    }

    fn find(store: &Store, name: &str) -> Result<Option<Self>> {
        if weir_stream::check_name(name).is_err() {
            return Ok(None);
        }
        Ok(store
            .get(Area::Meta, key(Self::KIND, name).as_bytes())?
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose()?)
    }

    fn get(store: &Store, name: &str) -> Result<Self> {
        Self::find(store, name)?.with_context(|| missing(Self::KIND, name))
    }

    /// Stores this record, with whatever `txn` already holds.
    async fn commit(&self, mut txn: Txn) -> Result<()> {
        txn.put(Area::Meta, key(Self::KIND, self.name()), serde_json::to_vec(self)?);
        blocking(move || Ok(txn.commit()?)).await
    }

    async fn delete(&self, mut txn: Txn) -> Result<()> {
        txn.delete(Area::Meta, key(Self::KIND, self.name()));
        blocking(move || Ok(txn.commit()?)).await
    }
}

impl Entry for SourceRecord {
    const KIND: Kind = Kind::Source;

    fn name(&self) -> &str {
        &self.name
    }
}

impl Entry for SinkRecord {
    const KIND: Kind = Kind::Sink;

    fn name(&self) -> &str {
        &self.name
    }
}
