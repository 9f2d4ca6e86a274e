//! Lays out an endless stream of rows as tables.
//!
//! Columns only ever widen, and the heading is repeated when they do. Hex is shortened
//! to fit the terminal; numbers never are.

use console::{Alignment, measure_text_width, pad_str, style, truncate_str};
use weir_stream::{ColumnType, EventKind, Mark, Message, Op, RowError, Schema, Table, TableKind, Value, records};

const GAP: &str = "  ";
/// Hex that is longer than a hash is always shortened.
const LONGEST_HEX: usize = 66;
const LONGEST_TEXT: usize = 240;

/// A heading, and the side that its cells keep to.
type Heading = (String, Alignment);

#[derive(Clone, Default)]
struct Layout {
    widths: Vec<usize>,
    is_short: bool,
}

pub struct Tables {
    terminal_width: usize,
    /// By table number.
    layouts: Vec<Layout>,
    /// The table whose heading was printed last.
    current: Option<usize>,
}

impl Tables {
    pub fn new(terminal_width: usize) -> Self {
        Self { terminal_width, layouts: Vec::new(), current: None }
    }

    pub fn render(&mut self, schema: &Schema, event: &EventKind) -> Result<String, RowError> {
        let mut out = String::new();
        match event {
            EventKind::Schema(_) => (self.layouts, self.current) = (Vec::new(), None),
            EventKind::Data { message, .. } if schema.has_records() => self.put_records(&mut out, schema, message)?,
            EventKind::Data { message, .. } => self.put_block(&mut out, message),
            EventKind::Invalidate(cut) => {
                let cause = if cut.below_final { "rewind" } else { "reorg" };
                let line = format!("<< {cause}: all after {} is void (from sequence {})", cut.kept, cut.sequence);
                out = format!("{}\n", style(line).yellow().bold());
            }
            EventKind::Finalize { .. } | EventKind::Heartbeat(_) => {}
        }
        Ok(out)
    }

    fn put_block(&mut self, out: &mut String, message: &Message) {
        let Mark { block, time } = &message.mark;
        let hash = Value::Bytes(block.as_ref().map_or(&[], |block| &block.hash));
        let row = vec![place(message).1, hash, Value::Timestamp(*time), Value::U64(message.payload.len() as u64)];
        let headings = [right(place(message).0), left("hash"), left("time"), right("bytes")];
        self.put_rows(out, 0, "blocks", &headings, &[row]);
    }

    fn put_records(&mut self, out: &mut String, schema: &Schema, message: &Message) -> Result<(), RowError> {
        let records = records(&message.payload).collect::<Result<Vec<_>, _>>()?;
        for run in records.chunk_by(|a, b| a.table == b.table) {
            let table = schema.table(&run[0])?;
            let mut rows = Vec::new();
            for record in run {
                let mut row = Vec::new();
                table.decode(record, &mut row)?;
                row.insert(0, place(message).1);
                if table.kind() == TableKind::Keyed {
                    row.push(Value::Text(if record.op == Op::Delete { "deleted" } else { "" }));
                }
                rows.push(row);
            }
            self.put_rows(out, run[0].table as usize, &table.name, &headings(place(message).0, table), &rows);
        }
        Ok(())
    }

    fn put_rows(&mut self, out: &mut String, table: usize, title: &str, headings: &[Heading], rows: &[Vec<Value<'_>>]) {
        if self.layouts.len() <= table {
            self.layouts.resize(table + 1, Layout::default());
        }
        let layout = &mut self.layouts[table];
        let names: Vec<String> = headings.iter().map(|(name, _)| name.clone()).collect();
        let old_widths = layout.widths.clone();
        let lines = loop {
            let cells = |row: &Vec<Value<'_>>| row.iter().map(|value| cell(value, layout.is_short)).collect();
            let lines: Vec<Vec<String>> = rows.iter().map(cells).collect();
            layout.widths.resize(names.len(), 0);
            for line in lines.iter().chain([&names]) {
                for (width, cell) in layout.widths.iter_mut().zip(line) {
                    *width = measure_text_width(cell).max(*width);
                }
            }
            let total: usize = layout.widths.iter().map(|width| width + GAP.len()).sum();
            if layout.is_short || total <= self.terminal_width {
                break lines;
            }
            *layout = Layout { widths: Vec::new(), is_short: true };
        };
        let join = |line: &[String]| {
            let cells = line.iter().zip(&layout.widths).zip(headings);
            let padded: Vec<_> = cells.map(|((cell, width), (_, side))| pad_str(cell, *width, *side, None)).collect();
            padded.join(GAP).trim_end().to_owned()
        };
        if self.current != Some(table) {
            out.push_str(&format!("\n{}\n", style(title).cyan().bold()));
        }
        if self.current.replace(table) != Some(table) || layout.widths != old_widths {
            out.push_str(&format!("{}\n", style(join(&names)).bold()));
        }
        out.extend(lines.iter().map(|line| join(line) + "\n"));
    }
}

fn left(name: &str) -> Heading {
    (name.into(), Alignment::Left)
}

fn right(name: &str) -> Heading {
    (name.into(), Alignment::Right)
}

/// The first column: its heading and its value.
fn place(message: &Message) -> (&'static str, Value<'static>) {
    match message.mark.number() {
        Some(number) => ("block", Value::U64(number)),
        None => ("sequence", Value::U64(message.sequence)),
    }
}

fn headings(first: &str, table: &Table) -> Vec<Heading> {
    use ColumnType as T;
    let columns = table.columns.iter().map(|column| match column.r#type() {
        T::U32 | T::U64 | T::I32 | T::I64 | T::F64 | T::U256 | T::I256 | T::Bigint => right(&column.name),
        _ => left(&column.name),
    });
    let last = match table.kind() {
        TableKind::Append => None,
        TableKind::Keyed => Some(left("")),
        TableKind::Json => Some(left("record")),
    };
    [right(first)].into_iter().chain(columns).chain(last).collect()
}

fn cell(value: &Value<'_>, is_short: bool) -> String {
    match value {
        Value::Null => String::new(),
        Value::Bytes(bytes @ [a, b, .., y, z]) if 2 + 2 * bytes.len() > if is_short { 12 } else { LONGEST_HEX } => {
            format!("0x{a:02x}{b:02x}…{y:02x}{z:02x}")
        }
        // Anyone can put text on a chain, so it must not be able to drive the terminal.
        Value::Text(text) | Value::Json(text) => {
            let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
            let plain: String = text.chars().take(LONGEST_TEXT + 1).map(escape).collect();
            truncate_str(&plain, LONGEST_TEXT, "…").into_owned()
        }
        Value::List(items) => {
            let items: Vec<String> = items.iter().map(|item| cell(item, is_short)).collect();
            format!("[{}]", items.join(", "))
        }
        other => other.to_string(),
    }
}
