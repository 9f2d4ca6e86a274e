//! What a plugin returns from a step.

use std::sync::LazyLock;

use bytes::Bytes;
use serde_json::value::RawValue;
use weir_abi::wire::{Field, put_field};
use weir_stream::{Column, ColumnType, Op, Projection, Record, Schema, Table, TableKind, check_records, json};

const CELLS: [(ColumnType, Field<'_>); 14] = [
    (ColumnType::U64, Field::Varint(u64::MAX)),
    (ColumnType::Bool, Field::Varint(1)),
    (ColumnType::U32, Field::Varint(7)),
    (ColumnType::I32, Field::Varint(7)),
    (ColumnType::I64, Field::Varint(7)),
    (ColumnType::F64, Field::Fixed64(1.5f64.to_bits())),
    (ColumnType::U256, Field::Bytes(&[0xff; 32])),
    (ColumnType::I256, Field::Bytes(&[0x80; 32])),
    (ColumnType::Bigint, Field::Bytes(&[0x80; 64])),
    (ColumnType::Text, Field::Bytes(b"a\"b")),
    (ColumnType::Bytes, Field::Bytes(b"\0")),
    (ColumnType::Address, Field::Bytes(&[1; 20])),
    (ColumnType::Timestamp, Field::Varint(1 << 51)),
    (ColumnType::Json, Field::Bytes(b"[1,\n{\"a\":\"\\n\"}]")),
];

/// As a plugin declares them, and as a stream has them after swaps, with all in another order.
static SCHEMAS: LazyLock<[Schema; 2]> = LazyLock::new(|| {
    let table = |name: &str, kind: TableKind, list, nullable| {
        let column = |(kind, _): (ColumnType, _)| {
            let is_key = kind == ColumnType::U64;
            Column { name: kind.name(), r#type: kind.into(), list: list && !is_key, nullable: nullable && !is_key }
        };
        Table { name: name.into(), kind: kind.into(), columns: CELLS.map(column).into(), key: vec!["u64".into()] }
    };
    let declared = vec![
        table("keyed", TableKind::Keyed, false, false),
        table("optional", TableKind::Append, false, true),
        table("lists", TableKind::Append, true, false),
        Table::json("objects"),
    ];
    let mut stored: Vec<Table> = declared.iter().rev().cloned().collect();
    stored.iter_mut().for_each(|table| table.columns.reverse());
    [declared, stored].map(|tables| Schema { tables, ..Schema::default() })
});

fn as_json(schema: &Schema, message: &[u8]) -> String {
    let mut out = Vec::new();
    json::put_records(&mut out, schema, message).expect("records that were checked");
    String::from_utf8(out).expect("UTF-8")
}

/// Records that pass the check print as one line of JSON, and renumbering them changes no value.
pub fn records(input: &[u8]) -> Option<()> {
    let [declared, stored] = &*SCHEMAS;
    let count = check_records(&declared.tables, input).ok()?;
    let text = as_json(declared, input);
    assert_eq!(serde_json::from_str::<Vec<&RawValue>>(&text).unwrap().len() as u64, count);
    assert!(!text.contains(['\n', '\r']));
    let moved = Projection::new(&declared.tables, &stored.tables).apply(&Bytes::copy_from_slice(input)).unwrap();
    assert_eq!(check_records(&stored.tables, &moved), Ok(count));
    let back = Projection::new(&stored.tables, &declared.tables).apply(&moved).unwrap();
    assert_eq!(as_json(declared, &back), text);
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let row = |columns: usize| {
        let mut row = Vec::new();
        CELLS.iter().zip(1..).take(columns).for_each(|((_, cell), number)| put_field(&mut row, number, *cell));
        row
    };
    let (whole, key) = (row(CELLS.len()), row(1));
    let records = [
        Record { table: 0, op: Op::Upsert, row: &whole },
        Record { table: 0, op: Op::Delete, row: &key },
        Record { table: 1, op: Op::Insert, row: &key },
        Record { table: 2, op: Op::Insert, row: &whole },
        Record { table: 3, op: Op::Insert, row: br#" {"a": [1e400, "\ud800"]}"# },
    ];
    let encode = |record: Record<'_>| {
        let mut message = Vec::new();
        record.put(&mut message);
        message
    };
    records.map(encode).into()
}
