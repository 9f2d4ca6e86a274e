//! `postgres://`: each batch is one transaction, which holds its rows, its undo data and its cursor.
//!
//! The table `_weir_sinks` has a row for each sink. Opening puts a new token there, and a
//! transaction starts by moving the cursor under that token, so an earlier writer changes nothing.

mod connect;
mod copy;
mod target;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::SinkExt;
use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;
use weir_stream::{Cursor, Schema, Table, TableKind};

use self::copy::Encoder;
use self::target::{Target, fit, has_sink_rows, qualified, quote};
use crate::Context;
use crate::fault::{Fault, Outcome, Remedy, halt};
use crate::sink::{Batch, Pace, Sink, Written};
use crate::tables::{CURSOR, Claim, Keys, Plan, RESERVED, Row, Rows, Shape, displaced};

pub use self::connect::configure;

/// Sinks take turns to create tables and claims. The number spells "weir".
const BEGIN_SETUP: &str = "BEGIN; SELECT pg_advisory_xact_lock(2003134834)";
/// Rows are sent in pieces of this size, so that the server works while the rest are encoded.
const PIECE_BYTES: usize = 64 << 10;

pub struct Postgres {
    cx: Context,
    shape: Shape,
    client: Client,
    _connection: AbortOnDropHandle<()>,
    schema: String,
    /// The table of claims, as SQL.
    claims: String,
    token: String,
    targets: Vec<Target>,
    /// Undo data below this sequence has been dropped.
    final_position: u64,
}

impl Postgres {
    pub async fn connect(cx: &Context, url: &str, schema: &Arc<Schema>) -> Outcome<Self> {
        let shape = Shape::new(cx, schema, fit)?;
        let (client, _connection) = connect::connect(url).await?;
        let current: Option<String> = client.query_one("SELECT current_schema()::text", &[]).await?.try_get(0)?;
        let Some(schema) = cx.config.options.db_schema.as_deref().map(fit).or(current) else {
            halt!("the connection's search path names no schema that exists\nhelp: pass --db-schema");
        };
        let (claims, _) = qualified(&schema, &format!("{RESERVED}_sinks"));
        let token = format!("{:016x}", rand::random::<u64>());
        let (cx, targets) = (cx.clone(), Vec::new());
        Ok(Self { cx, shape, client, _connection, schema, claims, token, targets, final_position: 0 })
    }

    async fn execute(&self, sql: &str) -> Outcome {
        Ok(self.client.batch_execute(sql).await?)
    }

    /// The names of the schema's tables, or `None` if there is no such schema.
    async fn tables(&self) -> Outcome<Option<Vec<String>>> {
        let sql = "SELECT ARRAY(SELECT relname::text FROM pg_class WHERE relnamespace = n.oid)
            FROM pg_namespace n WHERE nspname::text = $1";
        Ok(self.client.query_opt(sql, &[&self.schema]).await?.map(|row| row.try_get(0)).transpose()?)
    }

    /// Starts a transaction in which the claims stand still, and returns them with the schema's tables.
    async fn begin_setup(&self) -> Outcome<(Vec<Claim>, Vec<String>)> {
        self.execute(BEGIN_SETUP).await?;
        let tables = self.tables().await?;
        // `IF NOT EXISTS` would need the right to create even what exists.
        if tables.is_none() {
            self.execute(&format!("CREATE SCHEMA {}", quote(&self.schema))).await?;
        }
        let tables = tables.unwrap_or_default();
        if !tables.contains(&format!("{RESERVED}_sinks")) {
            let columns = "name text PRIMARY KEY, token text, cursor text, block bigint, claim text NOT NULL";
            self.execute(&format!("CREATE TABLE {} ({columns})", self.claims)).await?;
        }
        // The lock waits out a commit whose reply was lost.
        let mut claims = Vec::new();
        for row in self.client.query(&format!("SELECT claim, cursor FROM {} FOR UPDATE", self.claims), &[]).await? {
            claims.push(Claim::parse(row.try_get(0)?, row.try_get(1)?)?);
        }
        Ok((claims, tables))
    }

    /// Takes the destination and makes its tables, in a transaction that the caller ends.
    async fn set_up(&mut self) -> Outcome<Option<Cursor>> {
        let (claims, tables) = self.begin_setup().await?;
        let plan = Plan::new(&self.cx, &self.shape, claims, |name| tables.iter().any(|table| table == name))?;
        for claim in &plan.obsolete {
            for table in &claim.tables {
                let (name, undo) = qualified(&self.schema, &table.name);
                let dropped = if table.is_created { format!("{name}, {undo}") } else { undo };
                self.execute(&format!("DROP TABLE IF EXISTS {dropped}")).await?;
            }
            self.client.execute(&format!("DELETE FROM {} WHERE name = $1", self.claims), &[&claim.key()]).await?;
        }
        for name in plan.adopted() {
            if has_sink_rows(&self.client, &qualified(&self.schema, name).0).await? {
                return Err(Plan::not_empty(name).into());
            }
        }
        for (number, (table, claimed)) in self.shape.schema.tables.iter().zip(&plan.claim.tables).enumerate() {
            let names = qualified(&self.schema, &claimed.name);
            if number >= plan.carried {
                self.execute(&format!("DROP TABLE IF EXISTS {}", names.1)).await?;
            }
            let target = Target::prepare(&self.client, names, number, table, claimed.is_created).await;
            let about =
                |Fault { remedy, error }| Fault { remedy, error: error.context(format!("table `{}`", claimed.name)) };
            self.targets.push(target.map_err(about)?);
        }
        self.store(&plan.claim).await?;
        Ok(plan.claim.cursor)
    }

    /// Stores a claim under this connection's token. Its cursor stays as it is.
    async fn store(&self, claim: &Claim) -> Outcome {
        let sql = format!(
            "INSERT INTO {} (name, token, claim) VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET token = $2, claim = $3",
            self.claims
        );
        self.client.execute(&sql, &[&claim.key(), &self.token, &claim.json()]).await?;
        Ok(())
    }

    /// Starts a transaction by moving the cursor, which only the newest writer can.
    async fn begin(&self, cursor: &Cursor) -> Outcome {
        // None of these three holds text from a user.
        let block = cursor.progress.number().map_or("NULL".into(), |number| (number as i64).to_string());
        let (claims, token) = (&self.claims, &self.token);
        let sql = format!("BEGIN; UPDATE {claims} SET cursor = '{cursor}', block = {block} WHERE token = '{token}'");
        match self.client.simple_query(&sql).await?.last() {
            Some(tokio_postgres::SimpleQueryMessage::CommandComplete(1)) => Ok(()),
            _ => Err(displaced().into()),
        }
    }

    /// Writes the first `most` rows, and returns how many values it had to change.
    async fn apply(&self, batch: &Batch<'_>, rows: &Rows<'_>, mut most: usize) -> Outcome<u64> {
        if let Some((cut, _)) = batch.cut() {
            // Later tables may refer to earlier ones.
            self.execute(&self.targets.iter().rev().map(|target| target.invalidate(cut)).collect::<String>()).await?;
        }
        let mut replaced = 0;
        for ((table, target), rows) in self.shape.schema.tables.iter().zip(&self.targets).zip(&rows.0) {
            let rows = &rows[..rows.len().min(most)];
            most -= rows.len();
            if !rows.is_empty() {
                replaced += self.copy(table, target, rows).await?;
            }
        }
        Ok(replaced)
    }

    async fn copy(&self, table: &Table, target: &Target, rows: &[Row<'_>]) -> Outcome<u64> {
        let mut copy = pin!(self.client.copy_in::<_, Bytes>(&target.copy).await?);
        let mut encoder = Encoder::new();
        for row in rows {
            encoder.put_row(table, row)?;
            if encoder.out.len() >= PIECE_BYTES {
                copy.send(std::mem::replace(&mut encoder.out, Vec::with_capacity(PIECE_BYTES * 9 / 8)).into()).await?;
            }
        }
        encoder.finish();
        copy.send(encoder.out.into()).await?;
        copy.finish().await?;
        if !target.apply.is_empty() {
            self.execute(&target.apply).await?;
        }
        Ok(encoder.replaced)
    }

    /// Finds the row that makes a message fail, by writing fewer and fewer of them and rolling back.
    async fn blame(&self, batch: &Batch<'_>, rows: &Rows<'_>, mut fault: Fault) -> Outcome<Fault> {
        let (mut passes, mut fails) = (0, rows.count());
        while fails - passes > 1 {
            let middle = passes.midpoint(fails);
            self.execute("ROLLBACK; BEGIN; SET CONSTRAINTS ALL IMMEDIATE").await?;
            match self.apply(batch, rows, middle).await {
                Ok(_) => passes = middle,
                Err(new) if new.remedy == Remedy::Halt => (fails, fault) = (middle, new),
                Err(passing) => return Err(passing),
            }
        }
        let Some(row) = rows.0.iter().flatten().nth(passes) else { return Ok(fault) };
        let number = row.record.table as usize;
        let reason = format!("{:#}", fault.error);
        let reason = reason.split("\nhelp:").next().unwrap_or_default();
        Ok(row.refused(&self.shape.schema.tables[number], &self.shape.names[number], reason).into())
    }
}

#[async_trait]
impl Sink for Postgres {
    fn pace(&self) -> Pace {
        // The larger a batch, the more changes to one key it coalesces.
        let is_keyed = self.shape.schema.tables.iter().any(|table| table.kind() == TableKind::Keyed);
        Pace {
            batch_bytes: if is_keyed { 4 << 20 } else { 2 << 20 },
            interval: Duration::from_millis(100),
            ..Pace::default()
        }
    }

    async fn check(&mut self) -> Outcome<Option<Cursor>> {
        let cursor = self.set_up().await?;
        self.execute("ROLLBACK").await?;
        Ok(cursor)
    }

    async fn open(&mut self) -> Outcome<Option<Cursor>> {
        let cursor = self.set_up().await?;
        self.execute("COMMIT").await?;
        self.final_position = cursor.as_ref().map_or(0, |cursor| cursor.finality.position);
        Ok(cursor)
    }

    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written> {
        let finalized = self.final_position..batch.cursor.finality.position;
        let rows = Rows::new(&self.shape.schema, batch.events, finalized.end, Keys::WithoutNul)?;
        self.begin(batch.cursor).await?;
        let commit = async {
            let replaced = self.apply(batch, &rows, usize::MAX).await?;
            let targets = self.targets.iter().filter(|_| !finalized.is_empty());
            self.execute(&(targets.map(|target| target.finalize(&finalized)).collect::<String>() + "COMMIT")).await?;
            Outcome::Ok(replaced)
        };
        match commit.await {
            Ok(replaced) => self.cx.count("replaced_text", replaced),
            Err(fault) if fault.remedy != Remedy::Halt => return Err(fault),
            Err(fault) if batch.events.len() > 1 => return Err(Fault { remedy: Remedy::Narrow, ..fault }),
            Err(fault) => return Err(self.blame(batch, &rows, fault).await?),
        }
        self.final_position = finalized.end;
        Ok(Written::Committed)
    }

    async fn reset(&mut self) -> Outcome {
        let (claims, tables) = self.begin_setup().await?;
        for claim in claims {
            if !claim.is_reset_by(&self.cx, &self.shape)? {
                continue;
            }
            // Emptying a table keeps the views, grants and indexes that the user has added.
            for table in claim.tables.iter().rev() {
                let (name, undo) = qualified(&self.schema, &table.name);
                let empty = match (tables.contains(&table.name), table.is_created) {
                    (false, _) => String::new(),
                    (true, true) => format!("TRUNCATE {name}"),
                    (true, false) => format!("DELETE FROM {name} WHERE {CURSOR} IS NOT NULL"),
                };
                self.execute(&format!("{empty}; DROP TABLE IF EXISTS {undo}")).await?;
            }
            let sql = format!("UPDATE {} SET token = NULL, cursor = NULL, block = NULL WHERE name = $1", self.claims);
            self.client.execute(&sql, &[&claim.key()]).await?;
            return self.execute("COMMIT").await;
        }
        self.execute("ROLLBACK").await
    }

    async fn release(&mut self) -> Outcome {
        let (claims, _) = self.begin_setup().await?;
        let Some(claim) = claims.into_iter().find(|claim| claim.is_held_by(&self.cx)) else {
            return self.execute("ROLLBACK").await;
        };
        self.store(&claim.released()).await?;
        self.execute("COMMIT").await
    }
}
