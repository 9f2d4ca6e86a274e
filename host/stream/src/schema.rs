//! The rules for names, tables and changes to them.

use std::collections::HashSet;
use std::fmt;

use crate::{Column, ColumnType, Digest, Error, Result, Schema, Table, TableKind};

/// The payload type of every stream that holds rows.
pub const RECORDS_TYPE: &str = "weir.v1.Records";

const MAX_TABLES: usize = 1024;
const MAX_COLUMNS: usize = 1024;
/// A schema opens every subscription, and a stock gRPC client takes 4 MiB.
const MAX_ALL_COLUMNS: usize = 10_000;
const MAX_IDENTIFIER_BYTES: usize = 255;

/// Checks the name that a user gave a source, a plugin or a sink.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    match is_plain && (1..=64).contains(&name.len()) && !name.starts_with('-') {
        true => Ok(()),
        false => Err(Error::BadName(name.into())),
    }
}

/// Checks that there are not too many tables or columns, and that no name is too long.
pub fn check_sizes(tables: &[Table]) -> Result<(), String> {
    let widths = || tables.iter().map(|table| table.columns.len().max(table.key.len()));
    let columns = tables.iter().flat_map(|table| table.columns.iter().map(|column| &column.name));
    let names = tables.iter().flat_map(|table| table.key.iter().chain([&table.name])).chain(columns);
    for (what, count, most) in [
        ("tables", tables.len(), MAX_TABLES),
        ("columns in a table", widths().max().unwrap_or(0), MAX_COLUMNS),
        ("columns in all", widths().sum(), MAX_ALL_COLUMNS),
        ("bytes in a name", names.map(String::len).max().unwrap_or(0), MAX_IDENTIFIER_BYTES),
    ] {
        if count > most {
            return Err(format!("there are {count} {what}, and the limit is {most}"));
        }
    }
    Ok(())
}

/// Checks the tables that a plugin declares.
pub fn check_tables(tables: &[Table]) -> Result<(), String> {
    check_sizes(tables)?;
    check_identifiers("table", tables.iter().map(|table| &table.name))?;
    tables.iter().try_for_each(|table| table.check().map_err(|reason| format!("table `{}`: {reason}", table.name)))
}

fn check_identifiers<'a>(what: &str, names: impl Iterator<Item = &'a String>) -> Result<(), String> {
    let mut seen = HashSet::new();
    for name in names {
        if name.is_empty() || name.contains(char::is_control) {
            return Err(format!("a {what}'s name is empty, or has control characters"));
        }
        if !seen.insert(name) {
            return Err(format!("{what} `{name}` appears twice"));
        }
    }
    Ok(())
}

impl Table {
    /// A table of JSON objects.
    pub fn json(name: &str) -> Self {
        Self { name: name.into(), kind: TableKind::Json.into(), ..Self::default() }
    }

    pub fn column(&self, name: &str) -> Option<(usize, &Column)> {
        self.columns.iter().enumerate().find(|(_, column)| column.name == name)
    }

    fn check(&self) -> Result<(), String> {
        check_identifiers("column", self.columns.iter().map(|column| &column.name))?;
        check_identifiers("key column", self.key.iter())?;
        if (self.kind() == TableKind::Json) != self.columns.is_empty() {
            return Err("a JSON table has no columns, and any other has at least one".into());
        }
        if self.kind() == TableKind::Keyed && self.key.is_empty() {
            return Err("it is keyed, but names no key".into());
        }
        for name in &self.key {
            let (_, column) =
                self.column(name).ok_or_else(|| format!("its key names `{name}`, which is not a column"))?;
            if column.nullable || column.list || matches!(column.r#type(), ColumnType::Json | ColumnType::F64) {
                return Err(format!(
                    "key column `{name}` is {column}, and a key cannot be optional, a list, a float or JSON"
                ));
            }
        }
        Ok(())
    }

    /// Appends the columns that only `declared` has. Older rows lack them, so they are nullable.
    fn extend(&mut self, declared: &Table) -> Result<(), String> {
        if self.kind != declared.kind || self.key != declared.key {
            return Err("its kind or key changed".into());
        }
        for column in &self.columns {
            let (_, new) = declared.column(&column.name).ok_or_else(|| format!("column `{}` is gone", column.name))?;
            if !new.has_type_of(column) || (new.nullable && !column.nullable) {
                return Err(format!("column `{}` changed from {column} to {new}", column.name));
            }
        }
        for column in &declared.columns {
            if self.column(&column.name).is_none() {
                self.columns.push(Column { nullable: !column.list, ..column.clone() });
            }
        }
        Ok(())
    }
}

impl Column {
    pub(crate) fn has_type_of(&self, other: &Column) -> bool {
        self.r#type == other.r#type && self.list == other.list
    }
}

impl ColumnType {
    pub fn name(self) -> String {
        self.as_str_name().trim_start_matches("COLUMN_TYPE_").to_lowercase()
    }
}

/// Shows the column's type.
impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let optional = if self.nullable { "optional " } else { "" };
        let list = if self.list { "list of " } else { "" };
        write!(f, "{optional}{list}{}", self.r#type().name())
    }
}

impl Schema {
    /// Whether payloads are `weir.v1.Records`, as opposed to blocks.
    pub fn has_records(&self) -> bool {
        self.payload_type == RECORDS_TYPE
    }

    pub fn seed_digest(&self) -> Digest {
        Digest::from_slice(&self.seed).unwrap_or_default()
    }

    pub fn first_block(&self) -> u64 {
        self.coverage.as_ref().map_or(0, |coverage| coverage.first_block)
    }

    /// This schema with what `declared` adds, at the end, so that no number moves.
    /// Fails with the reason if `declared` differs by more than additions.
    pub fn extended(&self, declared: &[Table]) -> Result<Self, String> {
        let mut schema = self.clone();
        for table in &mut schema.tables {
            let name = table.name.clone();
            let new = declared.iter().find(|new| new.name == name).ok_or_else(|| format!("table `{name}` is gone"))?;
            table.extend(new).map_err(|reason| format!("in table `{name}`, {reason}"))?;
        }
        let added = declared.iter().filter(|new| self.tables.iter().all(|old| old.name != new.name));
        schema.tables.extend(added.cloned());
        Ok(schema)
    }

    /// Whether the messages of a stream with schema `old` mean the same under this one.
    pub fn can_read(&self, old: &Schema) -> bool {
        let same_table = |(old, new): (&Table, &Table)| {
            (&old.name, old.kind, &old.key) == (&new.name, new.kind, &new.key) && new.columns.starts_with(&old.columns)
        };
        (&self.payload_type, self.order, &self.seed) == (&old.payload_type, old.order, &old.seed)
            && self.tables.len() >= old.tables.len()
            && old.tables.iter().zip(&self.tables).all(same_table)
    }
}
