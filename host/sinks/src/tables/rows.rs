//! A batch as rows by table, with the changes to one key coalesced as far as undo allows.

use anyhow::anyhow;
use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use weir_abi::wire::{Field, Fields, put_field};
use weir_stream::{ColumnType, Event, EventKind, Message, Op, Record, RowError, Schema, Table, TableKind, records};

/// One row, or one version of a keyed row.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub message: &'a Message,
    /// The record's place in its message.
    pub index: u32,
    pub record: Record<'a>,
    /// It may be undone, and what it replaces is in the destination.
    pub replaces_stored: bool,
    /// The later message of this batch that replaces it, and that may be undone.
    pub until: Option<u64>,
}

/// How a destination compares keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    Exact,
    /// It stores NUL as U+FFFD, and so cannot tell them apart.
    WithoutNul,
}

/// By table number, in the order written.
pub struct Rows<'a>(pub Vec<Vec<Row<'a>>>);

impl<'a> Rows<'a> {
    /// A key keeps one version for all the messages below `final_position`, and one for each after.
    pub fn new(schema: &Schema, events: &'a [Event], final_position: u64, keys: Keys) -> Result<Self, RowError> {
        let mut tables = vec![Vec::new(); schema.tables.len()];
        let key_fields: Vec<Vec<u32>> = schema.tables.iter().map(key_fields).collect();
        let mut newest: HashMap<Vec<u8>, usize> = HashMap::new();
        let mut key = Vec::new();
        for event in events {
            let EventKind::Data { message, .. } = &event.kind else { continue };
            let is_final = message.sequence < final_position;
            for (record, index) in records(&message.payload).zip(0..) {
                let record = record?;
                let table = schema.table(&record)?;
                let rows: &mut Vec<Row<'a>> = &mut tables[record.table as usize];
                let row = Row { message, index, record, replaces_stored: false, until: None };
                if table.kind() != TableKind::Keyed {
                    rows.push(row);
                    continue;
                }
                put_key(&mut key, table, &key_fields[record.table as usize], &record, keys)?;
                match newest.entry_ref(&key[..]) {
                    EntryRef::Vacant(entry) => {
                        entry.insert(rows.len());
                        rows.push(Row { replaces_stored: !is_final, ..row });
                    }
                    EntryRef::Occupied(mut entry) => {
                        let earlier = &mut rows[*entry.get()];
                        if is_final || earlier.message.sequence == message.sequence {
                            *earlier = Row { replaces_stored: earlier.replaces_stored, ..row };
                        } else {
                            earlier.until = Some(message.sequence);
                            entry.insert(rows.len());
                            rows.push(row);
                        }
                    }
                }
            }
        }
        Ok(Self(tables))
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }
}

fn key_fields(table: &Table) -> Vec<u32> {
    table.columns.iter().zip(1..).filter(|(column, _)| table.key.contains(&column.name)).map(|(_, n)| n).collect()
}

/// Each value has one encoding, so keys are equal when their bytes are.
fn put_key(out: &mut Vec<u8>, table: &Table, fields: &[u32], record: &Record<'_>, keys: Keys) -> Result<(), RowError> {
    out.clear();
    out.extend_from_slice(&record.table.to_le_bytes());
    for field in Fields(record.row) {
        let (number, field) = field?;
        if !fields.contains(&number) {
            continue;
        }
        let is_text = table.columns[number as usize - 1].r#type() == ColumnType::Text;
        match field {
            Field::Bytes(text) if is_text && keys == Keys::WithoutNul && text.contains(&0) => {
                let text = String::from_utf8_lossy(text).replace('\0', "\u{fffd}");
                put_field(out, number, Field::Bytes(text.as_bytes()));
            }
            _ => put_field(out, number, field),
        }
    }
    Ok(())
}

impl Row<'_> {
    pub fn is_delete(&self) -> bool {
        self.record.op == Op::Delete
    }

    /// Names the table, the key and the block of a row that the destination does not take.
    pub fn refused(&self, table: &Table, name: &str, reason: &str) -> anyhow::Error {
        let mut values = Vec::new();
        let _ = table.decode(&self.record, &mut values);
        let cells = table.columns.iter().zip(&values).filter(|(column, _)| table.key.contains(&column.name));
        let key: Vec<String> = cells
            .map(|(column, value)| format!("{} = {}", column.name, shorten(&value.to_string()).escape_debug()))
            .collect();
        let row = if key.is_empty() { format!("record {}", self.index) } else { format!("the row {}", key.join(", ")) };
        let Message { mark, sequence, .. } = self.message;
        anyhow!(
            "table `{name}` refuses {row}, from {mark} (sequence {sequence}): {}\n\
             help: change the table so that it takes the row, and `weir sink resume`; or fix the plugin, and replay it",
            console::truncate_str(reason, 400, "…")
        )
    }
}

fn shorten(text: &str) -> String {
    text.chars().take(80).chain(text.chars().nth(80).map(|_| '…')).collect()
}
