//! A table's Arrow schema, and its rows as a record batch.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use arrow_array::RecordBatch;
use arrow_array::builder::{
    ArrayBuilder, BinaryBuilder, BooleanBuilder, Float64Builder, Int32Builder, Int64Builder, ListBuilder,
    StringBuilder, TimestampMicrosecondBuilder, UInt32Builder, UInt64Builder, make_builder,
};
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use weir_stream::{Column, ColumnType, Table, TableKind, Value, json};

use super::infer::{EXTRA, Inferred};
use crate::tables::{CURSOR, Row, field_name};

/// In a keyed table, whether the row is an upsert or a delete.
const OP: &str = "_op";

fn data_type(kind: ColumnType) -> DataType {
    use ColumnType as T;
    match kind {
        T::Bool => DataType::Boolean,
        T::U32 => DataType::UInt32,
        T::U64 => DataType::UInt64,
        T::I32 => DataType::Int32,
        T::I64 => DataType::Int64,
        T::F64 => DataType::Float64,
        // No decimal type has 78 digits, and SQL can cast decimal text to whatever it needs.
        T::U256 | T::I256 | T::Bigint | T::Text | T::Json => DataType::Utf8,
        T::Bytes | T::Address => DataType::Binary,
        T::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
    }
}

pub struct Columns {
    pub schema: SchemaRef,
    table: Table,
    /// For a JSON table.
    inferred: Option<Inferred>,
    /// The types of the fields after the cursor.
    kinds: Vec<(ColumnType, bool)>,
}

impl Columns {
    pub fn new(table: &Table, inferred: Option<Inferred>) -> Self {
        let own =
            |name: &str, nullable| Column { name: name.into(), r#type: ColumnType::Text.into(), list: false, nullable };
        let declared = inferred.as_ref().map_or_else(|| table.columns.clone(), Inferred::columns);
        let is_keyed = table.kind() == TableKind::Keyed;
        let mut columns: Vec<Column> = (declared.into_iter())
            .map(|column| Column {
                name: field_name(&column.name, &[CURSOR, OP, EXTRA]),
                nullable: column.nullable || column.list || (is_keyed && !table.key.contains(&column.name)),
                ..column
            })
            .collect();
        columns.extend(is_keyed.then(|| own(OP, false)));
        columns.extend(inferred.is_some().then(|| own(EXTRA, true)));
        let field = |column: &Column| match column.list {
            true => Field::new_list(&column.name, Field::new("element", data_type(column.r#type()), false), true),
            false => Field::new(&column.name, data_type(column.r#type()), column.nullable),
        };
        let fields = [Field::new(CURSOR, DataType::Int64, false)].into_iter().chain(columns.iter().map(field));
        let kinds = columns.iter().map(|column| (column.r#type(), column.list)).collect();
        Self { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), table: table.clone(), inferred, kinds }
    }

    /// Also returns how many rows have something in `_extra`.
    pub fn encode(&self, rows: &[Row<'_>]) -> Result<(RecordBatch, u64)> {
        let mut cursors = Int64Builder::with_capacity(rows.len());
        let fields = &self.schema.fields()[1..];
        let mut builders: Vec<_> = fields.iter().map(|field| make_builder(field.data_type(), rows.len())).collect();
        let (mut values, mut with_extra) = (Vec::new(), 0);
        for row in rows {
            cursors.append_value(row.message.sequence as i64);
            self.table.decode(&row.record, &mut values)?;
            if let (Some(inferred), [Value::Json(object)]) = (&self.inferred, &values[..]) {
                inferred.spread(object, |cells| {
                    with_extra += u64::from(cells.last() != Some(&Value::Null));
                    self.append(&mut builders, cells)
                })?;
                continue;
            }
            if self.table.kind() == TableKind::Keyed {
                values.push(Value::Text(json::op_name(row.record.op)));
            }
            self.append(&mut builders, &values)?;
        }
        let arrays = [ArrayBuilder::finish(&mut cursors)].into_iter().chain(builders.iter_mut().map(|b| b.finish()));
        Ok((RecordBatch::try_new(self.schema.clone(), arrays.collect())?, with_extra))
    }

    fn append(&self, builders: &mut [Box<dyn ArrayBuilder>], values: &[Value<'_>]) -> Result<()> {
        let mut cells = builders.iter_mut().zip(&self.kinds).zip(values);
        let appended = cells.try_for_each(|((builder, (kind, is_list)), value)| match value {
            Value::List(items) if *is_list => {
                let list = builder.as_any_mut().downcast_mut::<ListBuilder<Box<dyn ArrayBuilder>>>()?;
                items.iter().try_for_each(|item| append(list.values().as_mut(), *kind, item))?;
                list.append(true);
                Some(())
            }
            _ => append(builder.as_mut(), *kind, value),
        });
        appended.context("a value does not fit its column")
    }
}

/// `None` if the builder is not the one for `kind`.
#[inline]
fn append(builder: &mut dyn ArrayBuilder, kind: ColumnType, value: &Value<'_>) -> Option<()> {
    use ColumnType as T;
    let builder = builder.as_any_mut();
    macro_rules! put {
        ($builder:ty, $pattern:pat => $value:expr) => {{
            let builder = builder.downcast_mut::<$builder>()?;
            match value {
                $pattern => builder.append_value($value),
                _ => builder.append_null(),
            }
        }};
    }
    match (kind, value) {
        (_, Value::Big(number)) => {
            let builder = builder.downcast_mut::<StringBuilder>()?;
            write!(builder, "{number}").ok()?;
            builder.append_value("");
        }
        (T::Bool, _) => put!(BooleanBuilder, Value::Bool(value) => *value),
        (T::U32, _) => put!(UInt32Builder, Value::U64(value) => *value as u32),
        (T::U64, _) => put!(UInt64Builder, Value::U64(value) => *value),
        (T::I32, _) => put!(Int32Builder, Value::I64(value) => *value as i32),
        (T::I64, _) => put!(Int64Builder, Value::I64(value) => *value),
        (T::F64, _) => put!(Float64Builder, Value::F64(value) => *value),
        (T::Timestamp, _) => put!(TimestampMicrosecondBuilder, Value::Timestamp(value) => *value),
        (T::Bytes | T::Address, _) => put!(BinaryBuilder, Value::Bytes(bytes) => bytes),
        (T::U256 | T::I256 | T::Bigint | T::Text | T::Json, _) => {
            put!(StringBuilder, Value::Text(text) | Value::Json(text) => text)
        }
    }
    Some(())
}
