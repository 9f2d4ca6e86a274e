//! `parquet:`: a folder for each table, with files that are named by the range they cover.
//!
//! Only final data is written, so no file ever changes. A table's ranges have no gaps and no overlaps.

mod columns;
mod file;
mod folder;
mod infer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use rustix::fs::Access;
use weir_chain::objects;
use weir_stream::{Cursor, Order, Schema, TableKind};

use self::columns::Columns;
use self::file::File;
use self::folder::{Folder, Manifest, SCHEMA_FILE, STAGING, Series, file_path};
use self::infer::Inferred;
use crate::Context;
use crate::fault::{Outcome, halt};
use crate::sink::{Batch, Pace, Sink, Written};
use crate::tables::{Keys, Plan, Row, Rows, Shape};

const DEFAULT_FILE_MIB: u32 = 128;
const DEFAULT_FLUSH_SECONDS: u32 = 60;
/// For the unfinished row groups of all tables together.
const MEMORY_BYTES: usize = 96 << 20;

pub struct Parquet {
    cx: Context,
    shape: Shape,
    address: String,
    /// `None` until it is opened.
    open: Option<Open>,
}

struct Open {
    folder: Folder,
    /// With the cursor of all that has been written, which the next commit stores.
    manifest: Manifest,
    /// By table, from its first row on this connection.
    columns: Vec<Option<Columns>>,
    files: Vec<Option<File>>,
}

impl Parquet {
    pub fn new(cx: &Context, address: &str, schema: &Arc<Schema>) -> Outcome<Self> {
        let shape = Shape::new(cx, schema, str::to_owned)?;
        Ok(Self { cx: cx.clone(), shape, address: address.into(), open: None })
    }

    fn local_path(&self) -> Option<PathBuf> {
        objects::local_path(&self.address)
    }

    /// The folder with its manifest, if it has one. It creates nothing.
    async fn existing(&mut self) -> Outcome<Option<(Folder, Option<Manifest>)>> {
        if self.local_path().is_some_and(|path| !path.exists()) {
            return Ok(None);
        }
        let mut folder = Folder::new(objects::open_existing(&self.address)?);
        let manifest = folder.read().await?;
        Ok(Some((folder, manifest)))
    }

    async fn plan(&mut self, folder: &Folder, manifest: Option<&Manifest>) -> Outcome<Plan> {
        let claim = manifest.map(|manifest| manifest.claim.clone());
        if let Some(claim) = &claim {
            claim.check_writer(&self.cx)?;
            if !claim.is_held_by(&self.cx) && !claim.overlaps(&self.shape) {
                halt!("the folder holds `{}`, from another stream\nhelp: give each sink its own folder", claim.key());
            }
        }
        let plan = Plan::new(&self.cx, &self.shape, claim.iter().cloned().collect(), |_| true)?;
        for name in plan.adopted() {
            let is_known = claim.iter().flat_map(|claim| &claim.tables).any(|table| table.name == name);
            if !is_known && !folder.files(name).await?.is_empty() {
                return Err(Plan::not_empty(name).into());
            }
        }
        Ok(plan)
    }
}

impl Open {
    /// `start` begins the range of the table's first file. Returns how many rows had members that fit no column.
    async fn write(&mut self, shape: &Shape, number: usize, rows: &[Row<'_>], start: u64) -> Outcome<u64> {
        let (table, name) = (&shape.schema.tables[number], &shape.names[number]);
        let columns = match &mut self.columns[number] {
            Some(columns) => columns,
            unknown => {
                let series = self.manifest.tables.entry(name.clone()).or_insert(Series { next: start, inferred: None });
                if table.kind() == TableKind::Json && series.inferred.is_none() {
                    // One message, so that the columns do not depend on how the stream was batched.
                    let first = rows.iter().take_while(|row| row.message.sequence == rows[0].message.sequence);
                    series.inferred = Some(Inferred::from_objects(first.map(|row| row.record.row))?);
                }
                let columns = Columns::new(table, series.inferred.clone());
                let path = Path::from_iter([name, SCHEMA_FILE]);
                self.folder.store.put(&path, file::empty(&columns.schema)?.into()).await?;
                unknown.insert(columns)
            }
        };
        let file = match &mut self.files[number] {
            Some(file) => file,
            none => {
                let path = format!("{STAGING}/{:016x}", rand::random::<u64>());
                none.insert(File::new(self.folder.store.clone(), path.into(), &columns.schema)?)
            }
        };
        let (batch, with_extra) = columns.encode(rows)?;
        file.write(&batch).await?;
        Ok(with_extra)
    }
}

#[async_trait]
impl Sink for Parquet {
    fn pace(&self) -> Pace {
        let seconds = self.cx.config.options.flush_seconds.unwrap_or(DEFAULT_FLUSH_SECONDS);
        Pace { buffer_for: Duration::from_secs(seconds.into()), ..Pace::default() }
    }

    async fn check(&mut self) -> Outcome<Option<Cursor>> {
        if let Some(nearest) = self.local_path().as_ref().and_then(|path| path.ancestors().find(|path| path.exists()))
            && !(nearest.is_dir() && rustix::fs::access(nearest, Access::WRITE_OK).is_ok())
        {
            halt!("{} is not a folder that weir may write in\nhelp: choose another place", nearest.display());
        }
        let Some((folder, manifest)) = self.existing().await? else { return Ok(None) };
        Ok(self.plan(&folder, manifest.as_ref()).await?.claim.cursor)
    }

    async fn open(&mut self) -> Outcome<Option<Cursor>> {
        let mut folder = Folder::new(objects::open(&self.address)?);
        let earlier = folder.read().await?;
        let plan = self.plan(&folder, earlier.as_ref()).await?;
        let cursor = plan.claim.cursor.clone();
        if let (Some(earlier), None) = (&earlier, &cursor) {
            folder.empty(&earlier.claim).await?;
        }
        let (tables, moves) =
            earlier.filter(|_| cursor.is_some()).map(|old| (old.tables, old.moves)).unwrap_or_default();
        let mut manifest = Manifest { claim: plan.claim, tables, moves };
        folder.commit(&mut manifest).await?;
        match self.local_path() {
            // The store's own listing hides an upload that a kill cut short.
            Some(path) => _ = tokio::fs::remove_dir_all(path.join(STAGING)).await,
            None => folder.clear_stage().await?,
        }
        let (columns, files) = self.shape.names.iter().map(|_| (None, None)).unzip();
        self.open = Some(Open { folder, manifest, columns, files });
        Ok(cursor)
    }

    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written> {
        let Some(open) = &mut self.open else { halt!("the folder is not open") };
        // The files are a log of changes, so only those within one message are coalesced.
        let rows = Rows::new(&self.shape.schema, batch.events, 0, Keys::Exact)?;
        for (number, rows) in rows.0.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let start = match (self.shape.schema.order(), self.cx.config.options.from_sequence) {
                (Order::Block, Some(_)) => rows[0].message.mark.number().unwrap_or(0),
                (Order::Block, None) => self.shape.schema.first_block(),
                (_, first) => first.unwrap_or(0),
            };
            let with_extra = open.write(&self.shape, number, rows, start).await?;
            self.cx.count("rows_with_extra", with_extra);
        }
        open.manifest.claim.cursor = Some(batch.cursor.clone());
        if open.files.iter().flatten().map(File::memory).sum::<usize>() > MEMORY_BYTES
            && let Some(largest) = open.files.iter_mut().flatten().max_by_key(|file| file.memory())
        {
            largest.end_row_group().await?;
        }
        let most = (self.cx.config.options.file_mib.unwrap_or(DEFAULT_FILE_MIB) as usize) << 20;
        let is_full = open.files.iter().flatten().map(File::size).sum::<usize>() >= most;
        if is_full { self.flush().await.map(|()| Written::Committed) } else { Ok(Written::Buffered) }
    }

    async fn flush(&mut self) -> Outcome {
        let Some(Open { folder, manifest, files, .. }) = &mut self.open else { return Ok(()) };
        let Some(cursor) = &manifest.claim.cursor else { return Ok(()) };
        let last = match (self.shape.schema.order(), cursor.progress.number()) {
            (Order::Block, Some(block)) => block,
            _ => cursor.position.saturating_sub(1),
        };
        for (name, file) in self.shape.names.iter().zip(files) {
            let (Some(file), Some(series)) = (file.take(), manifest.tables.get_mut(name)) else { continue };
            let first = std::mem::replace(&mut series.next, last + 1);
            manifest.moves.push((file.finish().await?.into(), file_path(name, first, last).into()));
        }
        folder.commit(manifest).await
    }

    async fn reset(&mut self) -> Outcome {
        let Some((mut folder, Some(Manifest { mut claim, .. }))) = self.existing().await? else { return Ok(()) };
        if claim.is_reset_by(&self.cx, &self.shape)? {
            // With no cursor, opening finishes what a crash leaves of this.
            claim.cursor = None;
            let mut manifest = Manifest { claim, tables: Default::default(), moves: Vec::new() };
            folder.commit(&mut manifest).await?;
            folder.empty(&manifest.claim).await?;
        }
        Ok(())
    }

    async fn release(&mut self) -> Outcome {
        match self.existing().await? {
            Some((mut folder, Some(manifest))) if manifest.claim.is_held_by(&self.cx) => {
                folder.commit(&mut Manifest { claim: manifest.claim.released(), ..manifest }).await
            }
            _ => Ok(()),
        }
    }
}
