//! The folder's layout, and how a commit makes files appear.
//!
//! Files are uploaded to `_weir/staging`. The commit is the creation of the next numbered manifest
//! in `_weir/state`, which only one writer can do. It holds the cursor and lists the staged files,
//! which then move into their tables' folders. Whoever opens the folder finishes those moves.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::infer::Inferred;
use crate::fault::{Fault, Outcome};
use crate::tables::Claim;

const STATE: &str = "_weir/state";
pub const STAGING: &str = "_weir/staging";
/// An empty file with the table's newest schema. Readers of the folder pass over it.
pub const SCHEMA_FILE: &str = "_common_metadata";

/// What a table's files have in common.
#[derive(Serialize, Deserialize)]
pub struct Series {
    /// Where the range of the next file starts.
    pub next: u64,
    pub inferred: Option<Inferred>,
}

pub struct Manifest {
    pub claim: Claim,
    pub tables: BTreeMap<String, Series>,
    /// From the stage to their places.
    pub moves: Vec<(String, String)>,
}

/// The claim stamps the format.
#[derive(Serialize, Deserialize)]
struct Stored<T, M> {
    claim: Box<RawValue>,
    cursor: Option<String>,
    tables: T,
    moves: M,
}

pub struct Folder {
    pub store: Arc<dyn ObjectStore>,
    /// The number of the manifest that was last read or written.
    number: u64,
}

pub fn file_path(table: &str, first: u64, last: u64) -> Path {
    Path::from_iter([table, &format!("{first:012}-{last:012}.parquet")])
}

fn is_range_file(name: &str) -> bool {
    let range = name.strip_suffix(".parquet").and_then(|range| range.split_once('-'));
    range.is_some_and(|(first, last)| [first, last].iter().all(|end| end.len() >= 12 && end.parse::<u64>().is_ok()))
}

fn manifest_path(number: u64) -> Path {
    format!("{STATE}/{number:012}.json").into()
}

/// For a step that an earlier try may have done.
fn unless_gone(result: object_store::Result<()>) -> Outcome {
    match result {
        Err(Error::NotFound { .. }) => Ok(()),
        other => Ok(other?),
    }
}

impl Folder {
    pub fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self { store, number: 0 }
    }

    async fn list(&self, folder: Path) -> Outcome<Vec<Path>> {
        Ok(self.store.list(Some(&folder)).map_ok(|object| object.location).try_collect().await?)
    }

    async fn manifests(&self) -> Outcome<Vec<u64>> {
        let paths = self.list(STATE.into()).await?;
        Ok(paths.iter().filter_map(|path| path.filename()?.strip_suffix(".json")?.parse().ok()).collect())
    }

    pub async fn read(&mut self) -> Outcome<Option<Manifest>> {
        let Some(number) = self.manifests().await?.into_iter().max() else { return Ok(None) };
        self.number = number;
        let path = manifest_path(number);
        let bytes = self.store.get(&path).await?.bytes().await?;
        let Stored { claim, cursor, tables, moves } = serde_json::from_slice(&bytes)
            .with_context(|| format!("{path} is damaged, or is from a newer weir\nhelp: write to another folder"))?;
        let mut manifest = Manifest { claim: Claim::parse(claim.get(), cursor.as_deref())?, tables, moves };
        // Not every S3 server answers "not found" to a move that has been made already.
        let staged = self.list(STAGING.into()).await?;
        manifest.moves.retain(|(from, _)| staged.iter().any(|path| path.as_ref() == from));
        Ok(Some(manifest))
    }

    /// Writes the next manifest, and then makes its moves.
    pub async fn commit(&mut self, manifest: &mut Manifest) -> Outcome {
        let Manifest { claim, tables, moves } = &*manifest;
        let cursor = claim.cursor.as_ref().map(ToString::to_string);
        let claim = RawValue::from_string(claim.json()).context("cannot encode the claim")?;
        let json =
            serde_json::to_vec(&Stored { claim, cursor, tables, moves }).context("cannot encode the manifest")?;
        // Opening again tells a rival from this writer's own request whose reply was lost.
        let raced = || Fault::passing(anyhow!("the folder was changed by another writer"));
        self.number += 1;
        match self.store.put_opts(&manifest_path(self.number), json.into(), PutMode::Create.into()).await {
            Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => return Err(raced()),
            other => other?,
        };
        // A rival that is far ahead has deleted the manifest of this number.
        let numbers = self.manifests().await?;
        if numbers.iter().any(|number| *number > self.number) {
            return Err(raced());
        }
        for (from, to) in std::mem::take(&mut manifest.moves) {
            let parse = |path| Path::parse(path).context("the manifest names a path that is not valid");
            unless_gone(self.store.rename(&parse(from)?, &parse(to)?).await)?;
        }
        self.delete(numbers.into_iter().filter(|number| *number < self.number).map(manifest_path).collect()).await
    }

    /// The Parquet files in a table's folder, whoever wrote them.
    pub async fn files(&self, table: &str) -> Outcome<Vec<Path>> {
        let mut paths = self.list(Path::from_iter([table])).await?;
        paths.retain(|path| path.extension() == Some("parquet"));
        Ok(paths)
    }

    /// Deletes what was written under a claim, and nothing else.
    pub async fn empty(&self, claim: &Claim) -> Outcome {
        for table in &claim.tables {
            let mut paths = self.list(Path::from_iter([&*table.name])).await?;
            paths.retain(|path| {
                path.parts().count() == 2
                    && path.filename().is_some_and(|name| name == SCHEMA_FILE || is_range_file(name))
            });
            self.delete(paths).await?;
        }
        Ok(())
    }

    pub async fn clear_stage(&self) -> Outcome {
        self.delete(self.list(STAGING.into()).await?).await
    }

    async fn delete(&self, paths: Vec<Path>) -> Outcome {
        for path in paths {
            unless_gone(self.store.delete(&path).await)?;
        }
        Ok(())
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        // Its text already holds that of its causes.
        match error {
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
                anyhow!("{error}\nhelp: check the credentials, and that they may list, write and delete").into()
            }
            Error::Generic { .. } | Error::NotFound { .. } => Self::passing(anyhow!("{error}")),
            _ => anyhow!("{error}").into(),
        }
    }
}
