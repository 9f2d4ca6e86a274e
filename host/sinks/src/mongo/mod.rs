//! `mongodb://`: a collection for each table, and `_weir_sinks` for the claims and cursors.
//!
//! On a replica set each batch is one transaction. A standalone server has none, so the order of
//! writes keeps one rule on both: undoing everything past the stored cursor, as opening does,
//! leaves only final changes, which a replay writes again with the same result.

mod collection;
mod document;
mod session;

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use async_trait::async_trait;
use mongodb::bson::raw::CString;
use mongodb::bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use weir_stream::{Cursor, Schema, TableKind};

use self::collection::{Collection, undo_name};
use self::session::Session;
use crate::Context;
use crate::fault::{Fault, Outcome, halt};
use crate::sink::{Batch, Pace, Sink, Written};
use crate::tables::{Claim, Keys, Plan, Rows, Shape, displaced};

pub use self::session::read_url;

const CLAIMS: &str = "_weir_sinks";
/// A namespace has at most 255 bytes, with the database's name and the prefix of an undo collection.
const MAX_NAME_BYTES: usize = 180;

pub struct Mongo {
    cx: Context,
    shape: Shape,
    session: Session,
    /// Undo data below this sequence has been dropped.
    final_position: u64,
}

/// The claims, each with the session that holds it, and the database's collections.
struct Survey {
    claims: Vec<(Claim, Bson)>,
    collections: Vec<String>,
}

fn collections(shape: &Shape) -> impl Iterator<Item = Collection<'_>> {
    shape.schema.tables.iter().zip(&shape.names).map(|(table, name)| Collection { table, name })
}

fn raw(document: Document) -> Outcome<RawDocumentBuf> {
    Ok(RawDocumentBuf::try_from(&document)?)
}

impl Mongo {
    pub async fn connect(cx: &Context, url: &str, schema: &Arc<Schema>) -> Outcome<Self> {
        let shape = Shape::new(cx, schema, str::to_owned)?;
        let is_illegal =
            |name: &&String| name.len() > MAX_NAME_BYTES || name.contains('$') || name.starts_with("system.");
        if let Some(name) = shape.names.iter().find(is_illegal) {
            halt!("a collection cannot be called `{name}`\nhelp: give it another name with --table OLD=NEW");
        }
        Ok(Self { cx: cx.clone(), shape, session: Session::connect(url).await?, final_position: 0 })
    }

    async fn survey(&mut self) -> Outcome<Survey> {
        let mut survey = Survey { claims: Vec::new(), collections: Vec::new() };
        for found in self.session.query(rawdoc! {"listCollections": 1, "nameOnly": true}).await? {
            survey.collections.push(found.get_str("name")?.into());
        }
        for stored in self.session.query(rawdoc! {"find": CLAIMS}).await? {
            let claim = Claim::parse(stored.get_str("claim")?, stored.get_str("cursor").ok())?;
            survey.claims.push((claim, Document::try_from(stored.get_document("session")?)?.into()));
        }
        Ok(survey)
    }

    async fn plan(&mut self, survey: &Survey) -> Outcome<Plan> {
        let claims = survey.claims.iter().map(|(claim, _)| claim.clone()).collect();
        let plan =
            Plan::new(&self.cx, &self.shape, claims, |name| survey.collections.iter().any(|found| found == name))?;
        for name in plan.adopted() {
            // With no transaction, an obsolete claim's first batch may have landed without its cursor.
            let is_known = plan.obsolete.iter().flat_map(|claim| &claim.tables).any(|table| table.name == name);
            let written = rawdoc! {"find": name, "filter": {"_cursor": {"$exists": true}}, "limit": 1};
            if !is_known && !self.session.query(written).await?.is_empty() {
                return Err(Plan::not_empty(name).into());
            }
        }
        Ok(plan)
    }

    /// Puts a claim under this session if `holder` still has it, and returns its cursor as it then stands.
    async fn seize(&mut self, claim: &Claim, holder: Option<&Bson>) -> Outcome<Option<Cursor>> {
        if let Some(holder) = holder {
            self.session.end(holder).await?;
        }
        let command = doc! {
            "findAndModify": CLAIMS, "query": {"_id": claim.key(), "session": {"$eq": holder}},
            "update": {"$set": {"session": self.session.id(), "claim": claim.json()}},
            "upsert": holder.is_none(), "new": true,
        };
        let reply = self.session.run(raw(command)?).await?;
        let raced = |_| Fault::passing(anyhow!("another writer is opening the destination"));
        Ok(Claim::parse(&claim.json(), reply.get_document("value").map_err(raced)?.get_str("cursor").ok())?.cursor)
    }

    /// Changes the claim, unless another session has taken it.
    async fn update(&mut self, key: &str, change: Document) -> Outcome {
        let command =
            raw(doc! {"update": CLAIMS, "updates": [{"q": {"_id": key, "session": self.session.id()}, "u": change}]})?;
        let reply = self.session.run(command).await?;
        if reply.get_i32("n").is_ok_and(|matched| matched == 1) { Ok(()) } else { Err(displaced().into()) }
    }

    async fn move_cursor(&mut self, cursor: &Cursor) -> Outcome {
        let block = cursor.progress.number().map(|number| number as i64);
        self.update(&self.shape.names[0].clone(), doc! {"$set": {"cursor": cursor.to_string(), "block": block}}).await
    }

    /// Deletes the documents that were written under a claim. The user's indexes and own documents stay.
    async fn empty(&mut self, claim: &Claim) -> Outcome {
        for table in &claim.tables {
            self.session.delete(&table.name, rawdoc! {"_cursor": {"$exists": true}}).await?;
            self.session.delete(&undo_name(&table.name), rawdoc! {}).await?;
        }
        Ok(())
    }

    /// Creates the collections, which a transaction might not, with an index on each key.
    async fn create(&mut self, existing: &[String], from: usize) -> Outcome {
        for Collection { table, name } in collections(&self.shape).skip(from) {
            let undo = (table.kind() == TableKind::Keyed).then(|| undo_name(name));
            for name in undo.into_iter().chain([name.into()]).filter(|name| !existing.contains(name)) {
                self.session.run(rawdoc! {"create": name}).await?;
            }
            if !table.key.is_empty() && !existing.iter().any(|found| found == name) {
                let mut key = RawDocumentBuf::new();
                for column in &table.key {
                    key.append(CString::try_from(document::name(column))?, 1);
                }
                self.session.run(rawdoc! {"createIndexes": name, "indexes": [{"key": key, "name": "key"}]}).await?;
            }
        }
        Ok(())
    }

    async fn invalidate(&mut self, sequence: u64) -> Outcome {
        for collection in collections(&self.shape) {
            collection.invalidate(&mut self.session, sequence).await?;
        }
        Ok(())
    }

    async fn finalize(&mut self, position: u64) -> Outcome {
        if std::mem::replace(&mut self.final_position, position) < position {
            for collection in collections(&self.shape) {
                collection.finalize(&mut self.session, position).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for Mongo {
    fn pace(&self) -> Pace {
        // A transaction has a minute, and must fit in the server's cache.
        Pace { batch_bytes: 512 << 10, interval: Duration::from_millis(100), ..Pace::default() }
    }

    async fn check(&mut self) -> Outcome<Option<Cursor>> {
        let survey = self.survey().await?;
        Ok(self.plan(&survey).await?.claim.cursor)
    }

    async fn open(&mut self) -> Outcome<Option<Cursor>> {
        let mut survey = self.survey().await?;
        let plan = self.plan(&survey).await?;
        let holder = |key: &str| survey.claims.iter().find(|(claim, _)| claim.key() == key).map(|(_, holder)| holder);
        for claim in &plan.obsolete {
            self.seize(claim, holder(claim.key())).await?;
            self.empty(claim).await?;
            for table in claim.tables.iter().filter(|table| table.is_created) {
                if let Some(index) = survey.collections.iter().position(|found| *found == table.name) {
                    self.session.run(rawdoc! {"drop": survey.collections.remove(index)}).await?;
                }
            }
            self.session.delete(CLAIMS, rawdoc! {"_id": claim.key()}).await?;
        }
        self.create(&survey.collections, plan.carried).await?;
        let cursor = self.seize(&plan.claim, holder(plan.claim.key()).filter(|_| plan.carried > 0)).await?;
        match &cursor {
            Some(cursor) => self.invalidate(cursor.position).await?,
            None => self.empty(&plan.claim).await?,
        }
        Ok(cursor)
    }

    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written> {
        let final_position = batch.cursor.finality.position;
        let rows = Rows::new(&self.shape.schema, batch.events, final_position, Keys::Exact)?;
        self.session.begin().await?;
        if let Some((sequence, cursor)) = batch.cut() {
            self.move_cursor(cursor).await?;
            self.invalidate(sequence).await?;
        } else if rows.count() > 0 {
            self.update(&self.shape.names[0].clone(), doc! {"$inc": {"batches": 1i64}}).await?;
        }
        let mut replaced = 0;
        for (collection, rows) in collections(&self.shape).zip(&rows.0).filter(|(_, rows)| !rows.is_empty()) {
            replaced += collection.write(&mut self.session, rows, self.shape.is_blocks).await?;
        }
        self.move_cursor(batch.cursor).await?;
        self.finalize(final_position).await?;
        self.session.commit().await?;
        self.cx.count("replaced_text", replaced);
        Ok(Written::Committed)
    }

    async fn reset(&mut self) -> Outcome {
        for (claim, holder) in self.survey().await?.claims {
            if claim.is_reset_by(&self.cx, &self.shape)? {
                self.seize(&claim, Some(&holder)).await?;
                // With no cursor, opening finishes what a crash leaves of this.
                self.update(claim.key(), doc! {"$unset": {"cursor": 1, "block": 1}}).await?;
                self.empty(&claim).await?;
            }
        }
        Ok(())
    }

    async fn release(&mut self) -> Outcome {
        for (claim, holder) in self.survey().await?.claims {
            if claim.is_held_by(&self.cx) {
                self.seize(&claim.released(), Some(&holder)).await?;
            }
        }
        Ok(())
    }
}
