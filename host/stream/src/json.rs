//! Events, records and values as JSON.
//!
//! Bytes are `0x` hex, large integers are decimal strings, and times are RFC 3339.

use std::io::Write;

use serde_json::json;

use crate::{EventKind, Mark, Op, Record, RowError, Schema, Table, TableKind, Value, records};

fn put_text(out: &mut Vec<u8>, text: &str) {
    // Writing to a vector cannot fail.
    let _ = serde_json::to_writer(out, text);
}

fn put_hex(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(b"\"0x");
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    let _ = const_hex::encode_to_slice(bytes, &mut out[start..]);
    out.push(b'"');
}

fn put_number(out: &mut Vec<u8>, number: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

pub fn put_value(out: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::U64(number) => put_number(out, *number),
        Value::I64(number) => put_number(out, *number),
        Value::F64(number) if number.is_finite() => _ = serde_json::to_writer(out, number),
        Value::Null | Value::Bool(_) => _ = write!(out, "{value}"),
        Value::F64(_) | Value::Big(_) | Value::Timestamp(_) => _ = write!(out, "\"{value}\""),
        Value::Text(text) => put_text(out, text),
        Value::Bytes(bytes) => put_hex(out, bytes),
        // In valid JSON a line break is only ever white space.
        Value::Json(text) => out.extend(text.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r'))),
        Value::List(items) => {
            out.push(b'[');
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    out.push(b',');
                }
                put_value(out, item);
            }
            out.push(b']');
        }
    }
}

/// Writes decoded cells as an object. A delete shows only its key.
pub fn put_row(out: &mut Vec<u8>, table: &Table, op: Op, values: &[Value<'_>]) {
    if let (TableKind::Json, [object]) = (table.kind(), values) {
        return put_value(out, object);
    }
    out.push(b'{');
    let shown =
        table.columns.iter().zip(values).filter(|(column, _)| op != Op::Delete || table.key.contains(&column.name));
    for (index, (column, value)) in shown.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        put_text(out, &column.name);
        out.push(b':');
        put_value(out, value);
    }
    out.push(b'}');
}

pub fn op_name(op: Op) -> &'static str {
    match op {
        Op::Insert => "insert",
        Op::Upsert => "upsert",
        Op::Delete => "delete",
    }
}

/// Writes a `weir.v1.Records` message as an array of `{table, op, row}`.
pub fn put_records(out: &mut Vec<u8>, schema: &Schema, message: &[u8]) -> Result<(), RowError> {
    let mut values = Vec::new();
    out.push(b'[');
    for (index, record) in records(message).enumerate() {
        let record: Record<'_> = record?;
        let table = schema.table(&record)?;
        table.decode(&record, &mut values)?;
        out.extend_from_slice(if index > 0 { b",{\"table\":" } else { b"{\"table\":" });
        put_text(out, &table.name);
        out.extend_from_slice(b",\"op\":\"");
        out.extend_from_slice(op_name(record.op).as_bytes());
        out.extend_from_slice(b"\",\"row\":");
        put_row(out, table, record.op, &values);
        out.push(b'}');
    }
    out.push(b']');
    Ok(())
}

/// Writes `,"block":…,"time":…`, leaving out what the mark lacks.
fn put_mark_fields(out: &mut Vec<u8>, mark: &Mark) {
    if let Some(block) = &mark.block {
        out.extend_from_slice(b",\"block\":{\"number\":");
        put_number(out, block.number);
        if !block.hash.is_empty() {
            out.extend_from_slice(b",\"hash\":");
            put_hex(out, &block.hash);
        }
        out.push(b'}');
    }
    if mark.time != 0 {
        out.extend_from_slice(b",\"time\":");
        put_value(out, &Value::Timestamp(mark.time));
    }
}

/// Writes one event as an object, with no line break. `schema` is the last one announced.
pub fn put_event(out: &mut Vec<u8>, schema: &Schema, event: &EventKind, cursor: &str) -> Result<(), RowError> {
    let (kind, sequence, mark) = match event {
        EventKind::Schema(_) => ("schema", None, None),
        EventKind::Data { message, .. } => ("data", Some(message.sequence), Some(&message.mark)),
        EventKind::Invalidate(cut) => ("invalidate", Some(cut.sequence), Some(&cut.kept)),
        EventKind::Finalize { position, mark } => ("finalize", position.checked_sub(1), Some(mark)),
        EventKind::Heartbeat(mark) => ("heartbeat", None, Some(mark)),
    };
    let _ = write!(out, "{{\"type\":\"{kind}\"");
    if let Some(sequence) = sequence {
        out.extend_from_slice(b",\"sequence\":");
        put_number(out, sequence);
    }
    out.extend_from_slice(b",\"cursor\":");
    put_text(out, cursor);
    if let Some(mark) = mark {
        put_mark_fields(out, mark);
    }
    match event {
        EventKind::Schema(schema) => _ = write!(out, ",\"schema\":{}", describe_schema(schema)),
        EventKind::Data { message, is_final, .. } => {
            let _ = write!(out, ",\"final\":{is_final}");
            if schema.has_records() {
                out.extend_from_slice(b",\"records\":");
                put_records(out, schema, &message.payload)?;
            } else {
                out.extend_from_slice(b",\"payload\":");
                put_hex(out, &message.payload);
            }
        }
        EventKind::Invalidate(cut) if cut.below_final => out.extend_from_slice(b",\"below_final\":true"),
        _ => {}
    }
    out.push(b'}');
    Ok(())
}

pub fn describe_mark(mark: &Mark) -> serde_json::Value {
    let block = mark
        .block
        .as_ref()
        .map(|block| json!({"number": block.number, "hash": const_hex::encode_prefixed(&block.hash)}));
    json!({"block": block, "time": (mark.time != 0).then(|| Value::Timestamp(mark.time).to_string())})
}

pub fn describe_table(table: &Table) -> serde_json::Value {
    let columns = table.columns.iter().zip(1..).map(|(column, field)| {
        json!({"name": column.name, "field": field, "type": column.r#type().name(), "list": column.list, "nullable": column.nullable})
    });
    json!({
        "name": table.name,
        "kind": table.kind().as_str_name().trim_start_matches("TABLE_KIND_").to_lowercase(),
        "key": table.key,
        "columns": columns.collect::<Vec<_>>(),
    })
}

pub fn describe_schema(schema: &Schema) -> serde_json::Value {
    let coverage = schema.coverage.as_ref().map(|coverage| {
        json!({"chain_id": coverage.chain_id, "first_block": coverage.first_block, "detail": coverage.detail, "filter": coverage.filter})
    });
    json!({
        "payload_type": schema.payload_type,
        "order": schema.order().as_str_name().trim_start_matches("ORDER_").to_lowercase(),
        "coverage": coverage,
        "tables": schema.tables.iter().map(describe_table).collect::<Vec<_>>(),
    })
}
