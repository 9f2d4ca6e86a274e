//! Renumbering records from one list of tables to another, matched by name.
//!
//! A plugin numbers tables and columns by its own declaration, and a stream by the
//! order in which they first appeared.

use bytes::Bytes;
use weir_abi::wire::{Fields, Malformed, put_field};

use crate::{Filter, Message, Parts, Record, Table, TableKind, records};

/// Where a table and each of its columns go. What has no place is dropped.
#[derive(Debug, Clone)]
struct Route {
    table: u32,
    /// `None` when the row can be copied as it is.
    fields: Option<Vec<Option<u32>>>,
}

#[derive(Debug, Clone)]
pub struct Projection {
    routes: Vec<Option<Route>>,
    is_identity: bool,
}

impl Projection {
    /// Keeps what both lists have.
    pub fn new(from: &[Table], to: &[Table]) -> Self {
        let route = |table: &Table| {
            let index = to.iter().position(|target| answers(from, table, target))?;
            let number = |name: &str| to[index].column(name).map(|(position, _)| position as u32 + 1);
            let fields: Vec<_> = table.columns.iter().map(|column| number(&column.name)).collect();
            let is_moved = fields.iter().zip(1..).any(|(field, own)| *field != Some(own));
            Some(Route { table: index as u32, fields: is_moved.then_some(fields) })
        };
        let routes: Vec<_> = from.iter().map(route).collect();
        let stays = |(route, own): (&Option<Route>, u32)| {
            route.as_ref().is_some_and(|route| route.table == own && route.fields.is_none())
        };
        Self { is_identity: routes.iter().zip(0..).all(stays), routes }
    }

    /// For a reader that needs all of `wanted`. Fails with what the stream lacks.
    pub fn for_reader(stream: &[Table], wanted: &[Table]) -> Result<Self, String> {
        for target in wanted {
            let Some(table) = stream.iter().find(|table| answers(stream, table, target)) else {
                return Err(match (target.name.as_str(), target.kind()) {
                    ("", _) => "it does not have exactly one table of JSON objects".into(),
                    (name, TableKind::Json) => format!("it has no JSON table `{name}`"),
                    (name, _) => format!("it has no table `{name}` with columns"),
                });
            };
            for column in &target.columns {
                match table.column(&column.name) {
                    Some((_, found)) if found.has_type_of(column) && (column.nullable || !found.nullable) => {}
                    Some((_, found)) => {
                        return Err(format!("column `{}.{}` is {found}, not {column}", table.name, column.name));
                    }
                    None => return Err(format!("table `{}` has no column `{}`", table.name, column.name)),
                }
            }
        }
        Ok(Self::new(stream, wanted))
    }

    /// Rewrites a `weir.v1.Records` message, or shares it if nothing moves.
    pub fn apply(&self, message: &Bytes) -> Result<Bytes, Malformed> {
        if self.is_identity {
            return Ok(message.clone());
        }
        let (mut out, mut row, mut cells) = (Vec::with_capacity(message.len()), Vec::new(), Vec::new());
        for record in records(message) {
            let record = record?;
            let Some(Some(route)) = self.routes.get(record.table as usize) else { continue };
            let Some(fields) = &route.fields else {
                Record { table: route.table, ..record }.put(&mut out);
                continue;
            };
            for field in Fields(record.row) {
                let (number, value) = field?;
                if let Some(Some(number)) = fields.get((number as usize).wrapping_sub(1)) {
                    cells.push((*number, value));
                }
            }
            cells.sort_by_key(|(number, _)| *number);
            row.clear();
            cells.drain(..).for_each(|(number, value)| put_field(&mut row, number, value));
            Record { table: route.table, op: record.op, row: &row }.put(&mut out);
        }
        Ok(out.into())
    }
}

/// Whether `table`, one of `tables`, is the one that `target` means.
fn answers(tables: &[Table], table: &Table, target: &Table) -> bool {
    let is_json = |table: &Table| table.kind() == TableKind::Json;
    let is_only_json = || is_json(table) && tables.iter().filter(|table| is_json(table)).count() == 1;
    is_json(table) == is_json(target) && (table.name == target.name || target.name.is_empty() && is_only_json())
}

/// Passes the messages that have any wanted record, and puts those records in the view.
impl Filter for Projection {
    fn parts(&self) -> Parts {
        Parts::All
    }

    fn apply(&self, message: &mut Message) -> anyhow::Result<bool> {
        message.view = Projection::apply(self, &message.payload)?;
        Ok(!message.view.is_empty())
    }
}
