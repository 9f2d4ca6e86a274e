//! The check that records pass before they are stored: they fit their tables, and no reader will choke on them.
//!
//! Two bytes can stand for a whole row of nulls, so a limit on bytes alone bounds no reader's memory.

use crate::row::table_of;
use crate::{MAX_MESSAGE_BYTES, RowError, Table, Value, records};

pub const MAX_RECORDS: u64 = 1_000_000;
/// Cells and list items.
const MAX_ROW_VALUES: usize = 1_000_000;
/// MongoDB, which takes the least, has room for this within an undo document.
const MAX_JSON_DEPTH: usize = 90;

/// What a row of this table takes as JSON before any value: its names.
fn width(table: &Table) -> usize {
    table.name.len() + table.columns.iter().map(|column| column.name.len() + r#""":null,"#.len()).sum::<usize>()
}

/// `json` is valid.
fn is_too_deep(json: &str) -> bool {
    if json.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count() <= MAX_JSON_DEPTH {
        return false;
    }
    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    json.bytes().any(|byte| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        match byte {
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
        depth > MAX_JSON_DEPTH
    })
}

/// Checks every record of a `weir.v1.Records` message, and counts them.
pub fn check_records(tables: &[Table], message: &[u8]) -> Result<u64, RowError> {
    let (mut count, mut widths, mut last) = (0, 0, None);
    for record in records(message) {
        let record = record?;
        let table = table_of(tables, &record)?;
        let (mut values, mut is_deep) = (0, false);
        table.visit(&record, |_, value| {
            values += 1;
            is_deep |= matches!(value, Value::Json(json) if is_too_deep(json));
        })?;
        last.take_if(|(number, _)| *number != record.table);
        widths += last.get_or_insert_with(|| (record.table, width(table))).1;
        count += 1;
        let name = &table.name;
        return Err(RowError(match () {
            () if is_deep => format!("JSON in table `{name}` is nested past the limit of {MAX_JSON_DEPTH} levels"),
            () if values > MAX_ROW_VALUES => {
                format!("a row of table `{name}` has {values} values, and the limit is {MAX_ROW_VALUES}")
            }
            () if count > MAX_RECORDS => format!("there are more records at once than the limit of {MAX_RECORDS}"),
            () if widths > MAX_MESSAGE_BYTES => {
                format!("as JSON, the records' column names alone pass the limit of {} MiB", MAX_MESSAGE_BYTES >> 20)
            }
            () => continue,
        }));
    }
    Ok(count)
}
