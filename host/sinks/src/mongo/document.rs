//! Rows as BSON documents. No value loses a digit, and a declared column has one BSON type.

use std::borrow::Cow;

use mongodb::bson::oid::ObjectId;
use mongodb::bson::raw::{CString, cstr};
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, DateTime, Decimal128, RawArrayBuf, RawBson, RawDocumentBuf};
use serde_json::value::RawValue;
use weir_stream::{Column, ColumnType, Table, TableKind, Value};

use crate::tables::{CURSOR, Row, clean_json, field_name};

/// MongoDB takes 100 levels, and an undo document is two of them.
const MAX_DEPTH: usize = 96;
const RESERVED_FIELDS: [&str; 3] = ["_id", CURSOR, "_micros"];

/// Why a row cannot be a document.
pub type Unfit = String;

/// An id that sorts in the order of the stream.
pub fn place(sequence: u64, index: u32) -> ObjectId {
    let mut id = [0; 12];
    id[..8].copy_from_slice(&sequence.to_be_bytes());
    id[8..].copy_from_slice(&index.to_be_bytes());
    ObjectId::from_bytes(id)
}

/// A column's field. In a key, a leading `$` would be read as an operator.
pub fn name(column: &str) -> String {
    if column.trim_start_matches('_').starts_with('$') {
        format!("_{column}")
    } else {
        field_name(column, &RESERVED_FIELDS)
    }
}

fn key(name: &str) -> Result<CString, Unfit> {
    CString::try_from(name.replace('\0', "\u{fffd}")).map_err(|error| error.to_string())
}

pub struct Encoder<'a> {
    table: &'a Table,
    names: Vec<CString>,
    /// The column that is too large for hex: a block's payload.
    binary: Option<usize>,
    /// How many values held text that BSON cannot store.
    pub replaced: u64,
}

impl<'a> Encoder<'a> {
    pub fn new(table: &'a Table, is_blocks: bool) -> Result<Self, Unfit> {
        let names = table.columns.iter().map(|column| key(&name(&column.name))).collect::<Result<_, _>>()?;
        let binary = table.column("payload").filter(|_| is_blocks).map(|(index, _)| index);
        Ok(Self { table, names, binary, replaced: 0 })
    }

    /// The row's `_id`, and its document unless it is a delete.
    pub fn encode(&mut self, row: &Row<'_>) -> Result<(RawBson, Option<RawDocumentBuf>), Unfit> {
        let mut values = Vec::new();
        self.table.decode(&row.record, &mut values).map_err(|error| error.0)?;
        let id = match self.table.kind() {
            TableKind::Keyed => self.key(&values)?.into(),
            _ => RawBson::ObjectId(place(row.message.sequence, row.index)),
        };
        if row.is_delete() {
            return Ok((id, None));
        }
        let mut document = RawDocumentBuf::new();
        document.append(cstr!("_id"), id.as_raw_bson_ref());
        document.append(cstr!("_cursor"), row.message.sequence as i64);
        if let (TableKind::Json, [Value::Json(object)]) = (self.table.kind(), &values[..]) {
            let object = self.clean(object);
            self.put_members(&mut document, &object, 0)?;
            return Ok((id, Some(document)));
        }
        let mut micros = RawDocumentBuf::new();
        for (index, (column, value)) in self.table.columns.iter().zip(&values).enumerate() {
            let bson = match value {
                // Rows from before a column was added lack it too.
                Value::Null => continue,
                Value::Bytes(bytes) if self.binary == Some(index) => {
                    Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() }.into()
                }
                _ => self.value(column, value)?,
            };
            document.append(&self.names[index], bson);
            if is_finer_than_a_date(value) {
                micros.append(&self.names[index], exact_time(value));
            }
        }
        if !micros.is_empty() {
            document.append(cstr!("_micros"), micros);
        }
        Ok((id, Some(document)))
    }

    fn key(&mut self, values: &[Value<'_>]) -> Result<RawDocumentBuf, Unfit> {
        let (mut key, table) = (RawDocumentBuf::new(), self.table);
        for (index, column) in table.key.iter().filter_map(|name| table.column(name)) {
            let value = match &values[index] {
                time @ Value::Timestamp(_) => exact_time(time),
                other => self.value(column, other)?,
            };
            key.append(&self.names[index], value);
        }
        Ok(key)
    }

    fn value(&mut self, column: &Column, value: &Value<'_>) -> Result<RawBson, Unfit> {
        Ok(match value {
            Value::Null => RawBson::Null,
            Value::Bool(value) => RawBson::Boolean(*value),
            Value::U64(value) if column.r#type() == ColumnType::U32 => RawBson::Int64(*value as i64),
            // The coefficient, under the biased exponent of 10^0.
            Value::U64(value) => Decimal128::from_bytes((6176 << 113 | u128::from(*value)).to_le_bytes()).into(),
            Value::I64(value) if column.r#type() == ColumnType::I32 => RawBson::Int32(*value as i32),
            Value::I64(value) => RawBson::Int64(*value),
            Value::F64(value) => RawBson::Double(*value),
            Value::Big(_) | Value::Text(_) | Value::Bytes(_) => RawBson::String(value.to_string()),
            Value::Timestamp(micros) => DateTime::from_millis(micros.div_euclid(1000)).into(),
            Value::Json(text) => {
                let text = self.clean(text);
                self.json(text.trim(), 1)?
            }
            Value::List(items) => {
                items.iter().map(|item| self.value(column, item)).collect::<Result<RawArrayBuf, _>>()?.into()
            }
        })
    }

    fn clean<'t>(&mut self, json: &'t str) -> Cow<'t, str> {
        let clean = clean_json(json, true);
        self.replaced += u64::from(matches!(clean, Cow::Owned(_)));
        clean
    }

    /// Works on text, since `serde_json::Value` would round large numbers.
    fn json(&mut self, text: &str, depth: usize) -> Result<RawBson, Unfit> {
        if depth > MAX_DEPTH {
            return Err(format!("its JSON is nested more than {MAX_DEPTH} levels deep"));
        }
        Ok(match text.as_bytes().first() {
            Some(b'{') => {
                let mut document = RawDocumentBuf::new();
                self.put_members(&mut document, text, depth)?;
                document.into()
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|error| error.to_string())?;
                items.iter().map(|item| self.json(item.get(), depth + 1)).collect::<Result<RawArrayBuf, _>>()?.into()
            }
            Some(b'"') => RawBson::String(serde_json::from_str(text).map_err(|error| error.to_string())?),
            Some(b't') => RawBson::Boolean(true),
            Some(b'f') => RawBson::Boolean(false),
            Some(b'n') => RawBson::Null,
            _ => number(text),
        })
    }

    fn put_members(&mut self, document: &mut RawDocumentBuf, object: &str, depth: usize) -> Result<(), Unfit> {
        for (member, value) in crate::tables::members(object).map_err(|error| error.to_string())? {
            self.replaced += u64::from(member.contains('\0'));
            let member = if depth == 0 { field_name(&member, &RESERVED_FIELDS) } else { member };
            document.append(key(&member)?, self.json(value.get(), depth + 1)?);
        }
        Ok(())
    }
}

/// The plainest type that holds a JSON number exactly.
fn number(text: &str) -> RawBson {
    let integer = text.parse().ok().map(RawBson::Int64);
    let double = || crate::tables::exact_double(text).map(RawBson::Double);
    let decimal = || text.parse().ok().map(RawBson::Decimal128);
    integer.or_else(double).or_else(decimal).unwrap_or_else(|| RawBson::String(text.into()))
}

/// A BSON date has milliseconds.
fn is_finer_than_a_date(value: &Value<'_>) -> bool {
    match value {
        Value::Timestamp(micros) => micros % 1000 != 0,
        Value::List(items) => items.iter().any(is_finer_than_a_date),
        _ => false,
    }
}

fn exact_time(value: &Value<'_>) -> RawBson {
    match value {
        Value::Timestamp(micros) => RawBson::Int64(*micros),
        Value::List(items) => items.iter().map(exact_time).collect::<RawArrayBuf>().into(),
        _ => RawBson::Null,
    }
}
