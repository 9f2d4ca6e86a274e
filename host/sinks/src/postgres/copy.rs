//! Column types, and rows in the binary format of `COPY`.

use std::borrow::Cow;

use weir_stream::{BigInt, Column, ColumnType, RowError, Table, TableKind, Value};

use crate::tables::{Row, clean_json};

/// The signature, no flags and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// PostgreSQL counts microseconds from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// A type's name as `format_type` gives it, its modifier, and its OID.
fn scalar(kind: ColumnType) -> (&'static str, &'static str, u32) {
    use ColumnType as T;
    match kind {
        T::Bool => ("boolean", "", 16),
        T::I32 => ("integer", "", 23),
        T::U32 | T::I64 => ("bigint", "", 20),
        T::F64 => ("double precision", "", 701),
        T::U64 => ("numeric", "(20,0)", 1700),
        T::U256 | T::I256 => ("numeric", "(78,0)", 1700),
        T::Bigint => ("numeric", "(155,0)", 1700),
        T::Text => ("text", "", 25),
        T::Bytes | T::Address => ("bytea", "", 17),
        T::Timestamp => ("timestamp with time zone", "", 1184),
        T::Json => ("jsonb", "", 3802),
    }
}

/// The type that a column is sent as.
pub fn wire_type(column: &Column) -> String {
    format!("{}{}", scalar(column.r#type()).0, if column.list { "[]" } else { "" })
}

/// The type and the constraints that a column is created with.
pub fn definition(column: &Column, is_required: bool) -> String {
    let (name, modifier, _) = scalar(column.r#type());
    match (column.list, is_required) {
        (true, _) => format!("{name}{modifier}[] NOT NULL DEFAULT '{{}}'"),
        (false, true) => format!("{name}{modifier} NOT NULL"),
        (false, false) => format!("{name}{modifier}"),
    }
}

pub struct Encoder<'a> {
    pub out: Vec<u8>,
    /// How many values held text that PostgreSQL cannot store.
    pub replaced: u64,
    values: Vec<Value<'a>>,
}

impl<'a> Encoder<'a> {
    pub fn new() -> Self {
        Self { out: HEADER.into(), replaced: 0, values: Vec::new() }
    }

    /// The cursor, the columns, and for a keyed table `gone`, `replaces_stored` and `until`.
    pub fn put_row(&mut self, table: &Table, row: &Row<'a>) -> Result<(), RowError> {
        let mut values = std::mem::take(&mut self.values);
        table.decode(&row.record, &mut values)?;
        let is_keyed = table.kind() == TableKind::Keyed;
        self.out.extend_from_slice(&(values.len() as i16 + if is_keyed { 4 } else { 1 }).to_be_bytes());
        self.put_fixed(row.message.sequence.to_be_bytes());
        for (index, value) in values.iter().enumerate() {
            self.put_value(table.columns.get(index).map_or(ColumnType::Json, Column::r#type), value);
        }
        if is_keyed {
            self.put_fixed([row.is_delete().into()]);
            self.put_fixed([row.replaces_stored.into()]);
            self.put_value(ColumnType::I64, &row.until.map_or(Value::Null, |until| Value::I64(until as i64)));
        }
        self.values = values;
        Ok(())
    }

    pub fn finish(&mut self) {
        self.out.extend_from_slice(&(-1i16).to_be_bytes());
    }

    fn put_fixed<const N: usize>(&mut self, bytes: [u8; N]) {
        self.put_bytes(&bytes);
    }

    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
        self.out.extend_from_slice(bytes);
    }

    /// Puts the length before what `put` writes.
    fn put_sized(&mut self, put: impl FnOnce(&mut Self)) {
        self.out.extend_from_slice(&[0; 4]);
        let start = self.out.len();
        put(self);
        let length = (self.out.len() - start) as u32;
        self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }

    fn put_value(&mut self, kind: ColumnType, value: &Value<'_>) {
        match value {
            Value::Null => self.out.extend_from_slice(&(-1i32).to_be_bytes()),
            Value::Bool(value) => self.put_fixed([u8::from(*value)]),
            Value::U64(value) if kind == ColumnType::U64 => self.put_numeric(&mut [*value], false),
            Value::U64(value) => self.put_fixed(value.to_be_bytes()),
            Value::I64(value) if kind == ColumnType::I32 => self.put_fixed((*value as i32).to_be_bytes()),
            Value::I64(value) => self.put_fixed(value.to_be_bytes()),
            Value::F64(value) => self.put_fixed(value.to_be_bytes()),
            Value::Big(value) => self.put_big(value),
            Value::Text(text) if text.contains('\0') => {
                self.replaced += 1;
                self.put_bytes(text.replace('\0', "\u{fffd}").as_bytes());
            }
            Value::Text(text) => self.put_bytes(text.as_bytes()),
            Value::Bytes(bytes) => self.put_bytes(bytes),
            Value::Timestamp(micros) => self.put_fixed((micros - EPOCH_MICROS).to_be_bytes()),
            Value::Json(text) => self.put_sized(|this| {
                let text = clean_json(text, false);
                this.replaced += u64::from(matches!(text, Cow::Owned(_)));
                // The version of the jsonb format.
                this.out.push(1);
                this.out.extend_from_slice(text.as_bytes());
            }),
            Value::List(items) => self.put_sized(|this| {
                // One dimension, no nulls, the items' type, the length, and the first index.
                for word in [1, 0, scalar(kind).2, items.len() as u32, 1] {
                    this.out.extend_from_slice(&word.to_be_bytes());
                }
                items.iter().for_each(|item| this.put_value(kind, item));
            }),
        }
    }

    fn put_big(&mut self, value: &BigInt<'_>) {
        self.put_numeric(&mut value.magnitude().into_limbs(), value.is_negative());
    }

    /// `limbs` is the magnitude, lowest first. A numeric has digits in base 10,000, highest first.
    fn put_numeric(&mut self, mut limbs: &mut [u64], is_negative: bool) {
        const FOUR_DIGITS: u128 = 10_000u128.pow(4);
        // Enough for 512 bits.
        let mut digits = [[0u8; 2]; 40];
        let mut start = digits.len();
        let mut push = |rest: &mut u64| {
            start -= 1;
            digits[start] = ((*rest % 10_000) as u16).to_be_bytes();
            *rest /= 10_000;
        };
        loop {
            let length = limbs.iter().rposition(|limb| *limb != 0).map_or(1, |last| last + 1);
            limbs = &mut limbs[..length];
            if length == 1 {
                break;
            }
            let mut rest = 0;
            for limb in limbs.iter_mut().rev() {
                let wide = u128::from(rest) << 64 | u128::from(*limb);
                (*limb, rest) = ((wide / FOUR_DIGITS) as u64, (wide % FOUR_DIGITS) as u64);
            }
            (0..4).for_each(|_| push(&mut rest));
        }
        while limbs[0] > 0 {
            push(&mut limbs[0]);
        }
        let digits = &digits[start..];
        let count = digits.len() as u16;
        self.put_sized(|this| {
            // The number of digits, the weight of the first, the sign, and the scale.
            for word in [count, count.saturating_sub(1), if is_negative { 0x4000 } else { 0 }, 0] {
                this.out.extend_from_slice(&word.to_be_bytes());
            }
            this.out.extend_from_slice(digits.as_flattened());
        });
    }
}
