//! Reading rows by their table's columns, and checking that they fit.

use std::fmt;

use alloy_primitives::{U256, U512};
use chrono::{DateTime, SecondsFormat};
use weir_abi::int::{MAX_BIGINT_BYTES, extend_signed, is_negative, trim_signed};
use weir_abi::wire::{Field, Fields, Malformed, unzigzag};

use crate::{Column, ColumnType, Op, Record, Schema, Table, TableKind};

/// Years 1 to 9999, which every sink can store.
const TIMESTAMPS: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;

/// A record does not fit its schema.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RowError(pub String);

impl From<Malformed> for RowError {
    fn from(error: Malformed) -> Self {
        Self(error.to_string())
    }
}

/// One cell, borrowed from its row.
#[derive(Debug, Clone, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    U64(u64),
    I64(i64),
    F64(f64),
    /// A `u256`, an `i256` or a `bigint`.
    Big(BigInt<'a>),
    Text(&'a str),
    /// Bytes or an address.
    Bytes(&'a [u8]),
    /// Microseconds since the Unix epoch.
    Timestamp(i64),
    Json(&'a str),
    List(Vec<Value<'a>>),
}

/// An integer of up to 512 bits. It displays in decimal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BigInt<'a> {
    /// Big-endian in the shortest form; two's complement if `signed`.
    pub bytes: &'a [u8],
    pub signed: bool,
}

impl BigInt<'_> {
    pub fn is_negative(&self) -> bool {
        self.signed && is_negative(self.bytes)
    }

    /// The absolute value.
    pub fn magnitude(&self) -> U512 {
        match extend_signed::<64>(self.bytes).filter(|_| self.is_negative()) {
            Some(wide) => U512::from_be_bytes(wide).wrapping_neg(),
            None => U512::from_be_slice(self.bytes),
        }
    }
}

impl fmt::Display for BigInt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_negative() {
            f.write_str("-")?;
        }
        let magnitude = self.magnitude();
        match (u128::try_from(magnitude), U256::checked_from_limbs_slice(magnitude.as_limbs())) {
            (Ok(small), _) => f.write_str(itoa::Buffer::new().format(small)),
            (_, Some(medium)) => write!(f, "{medium}"),
            _ => write!(f, "{magnitude}"),
        }
    }
}

/// The form that people read: decimal, `0x` hex and RFC 3339.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::U64(value) => value.fmt(f),
            Self::I64(value) => value.fmt(f),
            Self::F64(value) => value.fmt(f),
            Self::Big(value) => value.fmt(f),
            Self::Text(text) | Self::Json(text) => f.write_str(text),
            Self::Bytes(bytes) => f.write_str(&const_hex::encode_prefixed(bytes)),
            Self::Timestamp(micros) => match DateTime::from_timestamp_micros(*micros) {
                Some(time) => f.write_str(&time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
                None => micros.fmt(f),
            },
            Self::List(items) => {
                let items: Vec<String> = items.iter().map(Value::to_string).collect();
                write!(f, "[{}]", items.join(", "))
            }
        }
    }
}

fn json_text(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok()?;
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok().map(|_| text)
}

impl Column {
    /// One value, or one item of a list. `None` if the field is not of this column's type.
    #[inline(always)]
    fn value<'a>(&self, field: Field<'a>) -> Option<Value<'a>> {
        use ColumnType as T;
        let signed = |bytes: &'a [u8], most: usize| {
            (bytes.len() <= most && trim_signed(bytes).len() == bytes.len())
                .then_some(Value::Big(BigInt { bytes, signed: true }))
        };
        match (self.r#type(), field) {
            (T::Bool, Field::Varint(value @ 0..=1)) => Some(Value::Bool(value == 1)),
            (T::U32, Field::Varint(value @ 0..=0xffff_ffff)) | (T::U64, Field::Varint(value)) => {
                Some(Value::U64(value))
            }
            (T::I32, Field::Varint(value @ 0..=0xffff_ffff)) | (T::I64, Field::Varint(value)) => {
                Some(Value::I64(unzigzag(value)))
            }
            (T::Timestamp, Field::Varint(value)) => {
                Some(unzigzag(value)).filter(|time| TIMESTAMPS.contains(time)).map(Value::Timestamp)
            }
            (T::F64, Field::Fixed64(bits)) => Some(Value::F64(f64::from_bits(bits))),
            (T::U256, Field::Bytes(bytes)) if bytes.len() <= 32 && bytes.first() != Some(&0) => {
                Some(Value::Big(BigInt { bytes, signed: false }))
            }
            (T::I256, Field::Bytes(bytes)) => signed(bytes, 32),
            (T::Bigint, Field::Bytes(bytes)) => signed(bytes, MAX_BIGINT_BYTES),
            (T::Text, Field::Bytes(bytes)) => str::from_utf8(bytes).ok().map(Value::Text),
            (T::Json, Field::Bytes(bytes)) => json_text(bytes).map(Value::Json),
            (T::Bytes, Field::Bytes(bytes)) => Some(Value::Bytes(bytes)),
            (T::Address, Field::Bytes(bytes)) if bytes.len() == 20 => Some(Value::Bytes(bytes)),
            _ => None,
        }
    }
}

impl Table {
    /// Replaces `values` with the record's cells, one per column. A JSON table gives one [`Value::Json`].
    /// In a delete, columns outside the key may be null.
    pub fn decode<'a>(&self, record: &Record<'a>, values: &mut Vec<Value<'a>>) -> Result<(), RowError> {
        let blank = |column: &Column| if column.list { Value::List(Vec::new()) } else { Value::Null };
        // A list keeps its memory from one row to the next.
        values.resize(self.columns.len(), Value::Null);
        for (cell, column) in values.iter_mut().zip(&self.columns) {
            match cell {
                Value::List(items) if column.list => items.clear(),
                _ => *cell = blank(column),
            }
        }
        self.visit(
            record,
            #[inline(always)]
            |index, value| match values.get_mut(index) {
                Some(Value::List(items)) => items.push(value),
                Some(cell) => *cell = value,
                None => values.push(value),
            },
        )
    }

    /// Checks the record, and passes each value to `take` with its column's position.
    #[inline]
    pub(crate) fn visit<'a>(
        &self,
        record: &Record<'a>,
        mut take: impl FnMut(usize, Value<'a>),
    ) -> Result<(), RowError> {
        let unfit =
            |reason: fmt::Arguments<'_>| RowError(format!("a record does not fit table `{}`: {reason}", self.name));
        let kind = self.kind();
        if (kind == TableKind::Keyed) == (record.op == Op::Insert) {
            return Err(unfit(format_args!("keyed tables take upserts and deletes, and others take inserts")));
        }
        if kind == TableKind::Json {
            let object = json_text(record.row).filter(|text| text.trim_start().starts_with('{'));
            take(0, Value::Json(object.ok_or_else(|| unfit(format_args!("it is not a JSON object")))?));
            return Ok(());
        }
        let check_absent = |columns: &[Column]| {
            let is_required = |column: &&Column| {
                !column.nullable && !column.list && (record.op != Op::Delete || self.key.contains(&column.name))
            };
            columns
                .iter()
                .find(is_required)
                .map_or(Ok(()), |column| Err(unfit(format_args!("column `{}` has no value", column.name))))
        };
        let mut seen = 0;
        for field in Fields(record.row) {
            let (number, field) = field.map_err(|error| unfit(format_args!("{error}")))?;
            let index = (number as usize).wrapping_sub(1);
            let column =
                self.columns.get(index).ok_or_else(|| unfit(format_args!("there is no column number {number}")))?;
            if index > seen {
                check_absent(&self.columns[seen..index])?;
            } else if index < seen && !(column.list && index + 1 == seen) {
                return Err(unfit(format_args!("column `{}` is repeated or out of order", column.name)));
            }
            seen = index + 1;
            take(
                index,
                column.value(field).ok_or_else(|| {
                    unfit(format_args!("column `{}` is not a valid {}", column.name, column.r#type().name()))
                })?,
            );
        }
        check_absent(&self.columns[seen..])
    }
}

impl Schema {
    /// The table that a record names.
    pub fn table(&self, record: &Record<'_>) -> Result<&Table, RowError> {
        table_of(&self.tables, record)
    }
}

pub(crate) fn table_of<'a>(tables: &'a [Table], record: &Record<'_>) -> Result<&'a Table, RowError> {
    tables
        .get(record.table as usize)
        .ok_or_else(|| RowError(format!("a record names table number {}, which is not declared", record.table)))
}
