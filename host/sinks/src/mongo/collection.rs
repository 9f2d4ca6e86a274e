//! Writing and undoing the documents of one table.
//!
//! A keyed table has an undo collection, which says for each change that is not final what the
//! document was before it. Undo documents are written oldest first and before the change, and
//! removed newest first and after the restore. So an undo can be repeated from any point of a crash.

use hashbrown::HashMap;
use mongodb::bson::raw::cstr;
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use weir_stream::{Table, TableKind};

use super::document::{Encoder, place};
use super::session::{Session, Write, parts};
use crate::fault::{Fault, Outcome, Remedy};
use crate::tables::{RESERVED, Row};

/// MongoDB's 16 MiB, less room for the fields that wrap a document in a command or an undo document.
const MAX_DOCUMENT_BYTES: usize = (16 << 20) - (16 << 10);
const UNDO_PAGE: i32 = 1000;

pub fn undo_name(collection: &str) -> String {
    format!("{RESERVED}_undo_{collection}")
}

/// What a document is to be: `None` for absent.
type Version<'a> = (RawDocumentBuf, Option<&'a RawDocument>);

pub struct Collection<'a> {
    pub table: &'a Table,
    pub name: &'a str,
}

fn by_id(id: RawBsonRef<'_>) -> RawDocumentBuf {
    let mut filter = RawDocumentBuf::new();
    filter.append(cstr!("_id"), id);
    filter
}

impl Collection<'_> {
    fn is_keyed(&self) -> bool {
        self.table.kind() == TableKind::Keyed
    }

    fn refused(&self, row: &Row<'_>, reason: &str) -> Fault {
        Fault { remedy: Remedy::Narrow, error: row.refused(self.table, self.name, reason) }
    }

    /// Names the row behind a write that the server refused.
    fn blame<'r>(&self, session: &Session, mut rows: impl Iterator<Item = &'r Row<'r>>, fault: Fault) -> Fault {
        match session.refused.and_then(|index| rows.nth(index)) {
            Some(row) if fault.remedy == Remedy::Halt => self.refused(row, &fault.error.to_string()),
            _ => fault,
        }
    }

    /// Returns how many values it had to change.
    pub async fn write(&self, session: &mut Session, rows: &[Row<'_>], is_blocks: bool) -> Outcome<u64> {
        let mut encoder = Encoder::new(self.table, is_blocks).map_err(anyhow::Error::msg)?;
        let mut encoded = Vec::with_capacity(rows.len());
        for row in rows {
            let (id, document) = encoder.encode(row).map_err(|reason| self.refused(row, &reason))?;
            let filter = by_id(id.as_raw_bson_ref());
            let size = filter.as_bytes().len() + document.as_ref().map_or(0, |document| document.as_bytes().len());
            if size > MAX_DOCUMENT_BYTES {
                let reason = format!("its document has {size} bytes, and the limit is {MAX_DOCUMENT_BYTES}");
                return Err(self.refused(row, &reason));
            }
            encoded.push((filter, document));
        }
        if !self.is_keyed() {
            let documents: Vec<_> = encoded.into_iter().filter_map(|(_, document)| document).collect();
            let inserted = session.write(Write::Insert, self.name, &documents).await;
            inserted.map_err(|fault| self.blame(session, rows.iter(), fault))?;
            return Ok(encoder.replaced);
        }
        self.save(session, rows, &encoded).await?;
        let last = || rows.iter().zip(&encoded).filter(|(row, _)| row.until.is_none());
        let versions = last().map(|(_, (filter, document))| (filter.clone(), document.as_deref())).collect();
        let upserts = last().map(|(row, _)| row).filter(|row| !row.is_delete());
        self.put(session, versions).await.map_err(|fault| self.blame(session, upserts, fault))?;
        Ok(encoder.replaced)
    }

    /// Writes the undo documents of the changes that are not final.
    async fn save(
        &self,
        session: &mut Session,
        rows: &[Row<'_>],
        encoded: &[(RawDocumentBuf, Option<RawDocumentBuf>)],
    ) -> Outcome {
        let changes = || rows.iter().zip(encoded);
        let wanted: Vec<_> = changes().filter(|(row, _)| row.replaces_stored).map(|(_, (id, _))| id.clone()).collect();
        let mut stored = HashMap::new();
        for part in parts(&wanted) {
            let ids: RawArrayBuf = part.iter().filter_map(|filter| filter.get("_id").ok().flatten()).collect();
            for document in session.query(rawdoc! {"find": self.name, "filter": {"_id": {"$in": ids}}}).await? {
                stored.insert(by_id(document.get_document("_id")?.into()).into_bytes(), document);
            }
        }
        let mut undone = Vec::new();
        for (row, (filter, document)) in changes() {
            if row.replaces_stored {
                undone.push((row.message.sequence, filter, stored.get(filter.as_bytes())));
            }
            undone.extend(row.until.map(|until| (until, filter, document.as_ref())));
        }
        undone.sort_by_key(|(sequence, ..)| *sequence);
        let entry = |((sequence, filter, before), index): ((u64, &RawDocumentBuf, Option<&RawDocumentBuf>), u32)| {
            let before = before.map_or(RawBson::Null, |before| before.clone().into());
            rawdoc! {"_id": place(sequence, index), "filter": filter.clone(), "before": before}
        };
        let entries: Vec<_> = undone.into_iter().zip(0..).map(entry).collect();
        session.write(Write::Insert, &undo_name(self.name), &entries).await
    }

    /// Applies at most one version a key.
    async fn put(&self, session: &mut Session, versions: Vec<Version<'_>>) -> Outcome {
        let (mut deletes, mut upserts) = (Vec::new(), Vec::new());
        for (filter, document) in versions {
            match document {
                Some(document) => upserts.push(rawdoc! {"q": filter, "u": document.to_owned(), "upsert": true}),
                None => deletes.push(rawdoc! {"q": filter, "limit": 1}),
            }
        }
        session.write(Write::Delete, self.name, &deletes).await?;
        session.write(Write::Update, self.name, &upserts).await
    }

    /// Takes back the messages from `sequence` on.
    pub async fn invalidate(&self, session: &mut Session, sequence: u64) -> Outcome {
        let from = rawdoc! {"$gte": place(sequence, 0)};
        if !self.is_keyed() {
            // The ids that MongoDB gives the user's own documents start with the time, which no sequence reaches.
            let ours = rawdoc! {"$gte": place(sequence, 0), "$lt": place(1 << 56, 0)};
            return session.delete(self.name, rawdoc! {"_id": ours, "_cursor": {"$gte": sequence as i64}}).await;
        }
        let undo = undo_name(self.name);
        loop {
            let newest = rawdoc! {
                "find": &*undo, "filter": {"_id": from.clone()}, "sort": {"_id": -1},
                "limit": UNDO_PAGE, "batchSize": UNDO_PAGE, "singleBatch": true,
            };
            let page = session.query(newest).await?;
            if page.is_empty() {
                return Ok(());
            }
            let (mut oldest, mut removals) = (HashMap::new(), Vec::new());
            for entry in &page {
                let filter = entry.get_document("filter")?;
                oldest.insert(filter.as_bytes(), (filter.to_owned(), entry.get_document("before").ok()));
                removals.push(rawdoc! {"q": {"_id": entry.get_object_id("_id")?}, "limit": 1});
            }
            self.put(session, oldest.into_values().collect()).await?;
            session.write(Write::Delete, &undo, &removals).await?;
        }
    }

    /// Drops the undo documents of the messages below `position`.
    pub async fn finalize(&self, session: &mut Session, position: u64) -> Outcome {
        if self.is_keyed() {
            session.delete(&undo_name(self.name), rawdoc! {"_id": {"$lt": place(position, 0)}}).await?;
        }
        Ok(())
    }
}
