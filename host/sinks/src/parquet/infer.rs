//! Columns for JSON objects that have no declared schema.
//!
//! They are inferred once, so that all of a table's files agree. A member that has no column,
//! or does not fit its column exactly, is kept in `_extra`.

use anyhow::Result;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use weir_stream::{Column, ColumnType, Value};

use crate::tables::{clean_json, exact_double, members};

pub const EXTRA: &str = "_extra";
/// An object that is used as a map would otherwise make a column of each key.
const MAX_COLUMNS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Bool,
    Integer,
    Float,
    Text,
    /// Any value, as JSON text.
    Json,
}

impl Kind {
    /// `None` for null, which fits every kind.
    fn of(json: &str) -> Option<Self> {
        Some(match json {
            "null" => return None,
            "true" | "false" => Self::Bool,
            _ if json.starts_with('"') => Self::Text,
            _ if json.parse::<i64>().is_ok() => Self::Integer,
            _ if exact_double(json).is_some() => Self::Float,
            _ => Self::Json,
        })
    }

    fn join(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            _ => Self::Json,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inferred(IndexMap<String, Kind>);

impl Inferred {
    pub fn from_objects<'a>(objects: impl Iterator<Item = &'a [u8]>) -> Result<Self> {
        let mut kinds: IndexMap<String, Option<Kind>> = IndexMap::new();
        for object in objects {
            for (name, value) in members(&clean_json(str::from_utf8(object)?, true))? {
                if kinds.len() < MAX_COLUMNS || kinds.contains_key(&name) {
                    let known = kinds.entry(name).or_default();
                    *known = known.iter().copied().chain(Kind::of(value.get())).reduce(Kind::join);
                }
            }
        }
        Ok(Self(kinds.into_iter().map(|(name, kind)| (name, kind.unwrap_or(Kind::Json))).collect()))
    }

    pub fn columns(&self) -> Vec<Column> {
        let column = |(name, kind): (&String, &Kind)| {
            let kind = match kind {
                Kind::Bool => ColumnType::Bool,
                Kind::Integer => ColumnType::I64,
                Kind::Float => ColumnType::F64,
                Kind::Text => ColumnType::Text,
                Kind::Json => ColumnType::Json,
            };
            Column { name: name.clone(), r#type: kind.into(), list: false, nullable: true }
        };
        self.0.iter().map(column).collect()
    }

    /// Passes `take` a value for each column, and then one for `_extra`.
    pub fn spread(&self, object: &str, take: impl FnOnce(&[Value<'_>]) -> Result<()>) -> Result<()> {
        let object = clean_json(object, true);
        let mut cells = vec![Value::Null; self.0.len()];
        let (mut texts, mut extra) = (Vec::new(), IndexMap::new());
        for (name, value) in members(&object)? {
            let json = value.get();
            let Some((index, _, kind)) = self.0.get_full(&name) else {
                extra.insert(name, value);
                continue;
            };
            let cell = match kind {
                _ if json == "null" => Some(Value::Null),
                Kind::Bool => json.parse().ok().map(Value::Bool),
                Kind::Integer => json.parse().ok().map(Value::I64),
                Kind::Float => exact_double(json).map(Value::F64),
                Kind::Text => serde_json::from_str::<String>(json).ok().map(|text| {
                    texts.push((index, text));
                    Value::Null
                }),
                Kind::Json => Some(Value::Json(json)),
            };
            match cell {
                Some(cell) => cells[index] = cell,
                None => _ = extra.insert(name, value),
            }
        }
        for (index, text) in &texts {
            cells[*index] = Value::Text(text);
        }
        let extra = (!extra.is_empty()).then(|| serde_json::to_string(&extra)).transpose()?;
        cells.push(extra.as_deref().map_or(Value::Null, Value::Json));
        take(&cells)
    }
}
