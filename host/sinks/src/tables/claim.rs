//! The record that a destination keeps of who writes which tables, and how far they have come.
//!
//! Deciding is done here, with no I/O. Each sink stores claims in its own way.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use prost::Message as _;
use serde::{Deserialize, Serialize};
use weir_stream::{Cursor, Schema};

use super::Shape;
use crate::Context;

/// Covers the claim, and the layout of the tables and the undo data under it.
const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    format: u32,
    /// `None` once released.
    writer: Option<Writer>,
    /// The `weir.v1.Schema` that the tables were made for, in base64.
    schema: String,
    pub tables: Vec<Claimed>,
    /// Stored apart, since it changes with each commit.
    #[serde(skip)]
    pub cursor: Option<Cursor>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Writer {
    id: String,
    name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claimed {
    pub name: String,
    /// False for a table that the user made.
    pub is_created: bool,
}

/// How a sink takes its destination.
pub struct Plan {
    pub claim: Claim,
    /// How many of its tables an earlier claim had. The rest must hold no other writer's rows.
    pub carried: usize,
    /// Claims with no data left, whose tables have to go first.
    pub obsolete: Vec<Claim>,
}

/// The error of a writer that finds itself locked out.
pub fn displaced() -> anyhow::Error {
    anyhow!("another writer has taken the destination\nhelp: remove one of the two sinks")
}

fn id(cx: &Context) -> String {
    format!("{:016x}", cx.space.0)
}

impl Claim {
    pub fn parse(json: &str, cursor: Option<&str>) -> Result<Self> {
        let claim = serde_json::from_str::<Self>(json).ok().filter(|claim| !claim.tables.is_empty());
        let claim = claim.filter(|claim| claim.format == FORMAT).context(
            "the destination was written in a format that this weir cannot read\nhelp: use the weir that wrote it",
        )?;
        let cursor = cursor.map(str::parse).transpose().ok().context(
            "the cursor that the destination holds is damaged\nhelp: restore the destination, or write somewhere else",
        )?;
        Ok(Self { cursor, ..claim })
    }

    pub fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// What it is stored under. Tables are only ever added, so this stays.
    pub fn key(&self) -> &str {
        &self.tables[0].name
    }

    pub fn is_held_by(&self, cx: &Context) -> bool {
        self.writer.as_ref().is_some_and(|writer| writer.id == id(cx))
    }

    pub fn released(self) -> Self {
        Self { writer: None, ..self }
    }

    /// Whether a reset of this sink empties it. Another writer's claim on the same tables is an error.
    pub fn is_reset_by(&self, cx: &Context, shape: &Shape) -> Result<bool> {
        if !self.is_held_by(cx) && self.overlaps(shape) {
            self.check_writer(cx)?;
            return Ok(cx.config.options.take_over);
        }
        Ok(self.is_held_by(cx))
    }

    pub fn overlaps(&self, shape: &Shape) -> bool {
        self.tables.iter().any(|table| shape.names.contains(&table.name))
    }

    pub fn check_writer(&self, cx: &Context) -> Result<()> {
        match &self.writer {
            Some(writer) if !self.is_held_by(cx) && !cx.config.options.take_over => bail!(
                "`{}` already has a writer, the sink `{}`\n\
                 help: write somewhere else, or `weir sink remove` that one; if it is gone for good, pass --take-over",
                self.key(),
                writer.name
            ),
            _ => Ok(()),
        }
    }

    fn fits(&self, shape: &Shape) -> bool {
        let old = STANDARD.decode(&self.schema).ok().and_then(|bytes| Schema::decode(&bytes[..]).ok());
        old.is_some_and(|old| shape.schema.can_read(&old))
            && self.tables.iter().zip(&shape.names).all(|(table, name)| table.name == *name)
    }
}

impl Plan {
    /// `exists` says whether the destination has a table.
    pub fn new(cx: &Context, shape: &Shape, claims: Vec<Claim>, exists: impl Fn(&str) -> bool) -> Result<Self> {
        let (mut earlier, mut obsolete) = (None, Vec::new());
        for claim in claims.into_iter().filter(|claim| claim.overlaps(shape) || claim.is_held_by(cx)) {
            // Dropping every table is how users start again by hand.
            if !claim.tables.iter().any(|table| exists(&table.name)) {
                obsolete.push(claim);
                continue;
            }
            claim.check_writer(cx)?;
            let missing = claim.tables.iter().find(|table| !exists(&table.name));
            let help = match claim.is_held_by(cx) {
                true => format!("help: `weir sink reset {}` empties the destination, and writes it again", cx.name),
                false => "help: write somewhere else, or remove those tables".into(),
            };
            if claim.fits(shape) && missing.is_none() && earlier.is_none() {
                earlier = Some(claim);
            } else if claim.cursor.as_ref().is_none_or(|cursor| cursor.position == 0) {
                obsolete.push(claim);
            } else {
                ensure!(missing.is_none(), "table `{}` is gone\n{help}", missing.map_or("", |table| &table.name));
                bail!("`{}` holds rows of another stream, or of tables that have changed since\n{help}", claim.key());
            }
        }
        let (mut tables, cursor) = earlier.map(|claim| (claim.tables, claim.cursor)).unwrap_or_default();
        let carried = tables.len();
        let is_dropped = |name: &str| {
            obsolete.iter().flat_map(|claim| &claim.tables).any(|table| table.is_created && table.name == name)
        };
        let added = shape.names.iter().skip(carried);
        tables.extend(added.map(|name| Claimed { name: name.clone(), is_created: !exists(name) || is_dropped(name) }));
        let writer = Some(Writer { id: id(cx), name: cx.name.clone() });
        let schema = STANDARD.encode(shape.schema.encode_to_vec());
        Ok(Self { claim: Claim { format: FORMAT, writer, schema, tables, cursor }, carried, obsolete })
    }

    /// The tables that the user made, and that no claim has covered until now.
    pub fn adopted(&self) -> impl Iterator<Item = &str> {
        self.claim.tables[self.carried..].iter().filter(|table| !table.is_created).map(|table| &*table.name)
    }

    pub fn not_empty(table: &str) -> anyhow::Error {
        anyhow!("`{table}` holds rows from a writer that left no cursor\nhelp: empty it, or pass --table {table}=NEW")
    }
}
