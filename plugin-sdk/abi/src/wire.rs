//! The protobuf form of records and rows, read and written with no allocation.
//!
//! Row types are only known at run time, which generated protobuf code cannot serve.
//! A row's fields ascend, and every value that is not null is written, zero included.

use core::fmt;

/// The bytes are not the protobuf that was expected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed;

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("malformed protobuf")
    }
}

impl core::error::Error for Malformed {}

/// What a record does to its table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// Adds a row to an append or JSON table.
    Insert = 0,
    /// Adds or replaces a row of a keyed table.
    Upsert = 1,
    /// Removes a row of a keyed table. The row holds the key columns.
    Delete = 2,
}

/// One field's value, by wire type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field<'a> {
    /// Booleans, integers and timestamps.
    Varint(u64),
    /// The bits of a double.
    Fixed64(u64),
    /// Everything else.
    Bytes(&'a [u8]),
}

/// Maps a signed integer as protobuf's `sint64` does.
#[inline]
pub fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

/// The inverse of [`zigzag`].
#[inline]
pub fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}

/// Appends a varint.
#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Takes a varint from the front of `bytes`.
#[inline(always)]
pub fn take_varint(bytes: &mut &[u8]) -> Result<u64, Malformed> {
    let (value, length) = match **bytes {
        [only @ 0..0x80, ..] => (u64::from(only), 1),
        [low, high @ 0..0x80, ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, 2),
        _ => long_varint(bytes)?,
    };
    *bytes = &bytes[length..];
    Ok(value)
}

/// The value and its length. It takes the slice by value, so that callers keep theirs in registers.
fn long_varint(bytes: &[u8]) -> Result<(u64, usize), Malformed> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 && (index < 9 || byte < 2) {
            return Ok((value, index + 1));
        }
    }
    Err(Malformed)
}

/// Appends `value` after its length.
#[inline]
pub fn put_bytes(out: &mut Vec<u8>, value: &[u8]) {
    put_varint(out, value.len() as u64);
    out.extend_from_slice(value);
}

/// Takes what [`put_bytes`] wrote from the front of `bytes`.
#[inline(always)]
pub fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = usize::try_from(take_varint(bytes)?).map_err(|_| Malformed)?;
    bytes.split_off(..length).ok_or(Malformed)
}

/// Appends a field with its tag.
#[inline]
pub fn put_field(out: &mut Vec<u8>, number: u32, value: Field<'_>) {
    let tag = u64::from(number) << 3;
    match value {
        Field::Varint(value) => {
            put_varint(out, tag);
            put_varint(out, value);
        }
        Field::Fixed64(bits) => {
            put_varint(out, tag | 1);
            out.extend_from_slice(&bits.to_le_bytes());
        }
        Field::Bytes(bytes) => {
            put_varint(out, tag | 2);
            put_bytes(out, bytes);
        }
    }
}

/// The numbered fields of a message, in the order written. It ends at the first error.
#[derive(Debug, Clone)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline(always)]
    fn take_field(&mut self) -> Result<(u32, Field<'a>), Malformed> {
        let tag = take_varint(&mut self.0)?;
        let value = match tag & 7 {
            0 => Field::Varint(take_varint(&mut self.0)?),
            1 => {
                let (bits, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
                self.0 = rest;
                Field::Fixed64(u64::from_le_bytes(*bits))
            }
            2 => Field::Bytes(take_bytes(&mut self.0)?),
            _ => return Err(Malformed),
        };
        Ok((u32::try_from(tag >> 3).map_err(|_| Malformed)?, value))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u32, Field<'a>), Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        Some(self.take_field().inspect_err(|_| self.0 = &[]))
    }
}

/// One change to one table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Record<'a> {
    /// The table's position in its schema.
    pub table: u32,
    /// What happens to the row.
    pub op: Op,
    /// A protobuf message, or JSON text for a JSON table.
    pub row: &'a [u8],
}

impl<'a> Record<'a> {
    /// Appends this record to a `weir.v1.Records` message.
    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        let varint_size = |value: usize| (value | 1).ilog2() as usize / 7 + 1;
        let size = 4 + varint_size(self.table as usize) + varint_size(self.row.len()) + self.row.len();
        out.push(1 << 3 | 2);
        put_varint(out, size as u64);
        put_field(out, 1, Field::Varint(self.table.into()));
        put_field(out, 2, Field::Varint(self.op as u64));
        put_field(out, 3, Field::Bytes(self.row));
    }

    #[inline]
    fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut record = Record { table: 0, op: Op::Insert, row: &[] };
        for field in Fields(bytes) {
            match field? {
                (1, Field::Varint(table)) => record.table = table.try_into().map_err(|_| Malformed)?,
                (2, Field::Varint(0)) => record.op = Op::Insert,
                (2, Field::Varint(1)) => record.op = Op::Upsert,
                (2, Field::Varint(2)) => record.op = Op::Delete,
                (3, Field::Bytes(row)) => record.row = row,
                _ => return Err(Malformed),
            }
        }
        Ok(record)
    }
}

/// The records of a `weir.v1.Records` message.
#[inline]
pub fn records(message: &[u8]) -> impl Iterator<Item = Result<Record<'_>, Malformed>> + Clone {
    Fields(message).map(|field| match field? {
        (1, Field::Bytes(record)) => Record::parse(record),
        _ => Err(Malformed),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_round_trip_across_length_boundaries() {
        for (table, length) in [(0, 0), (1, 121), (127, 122), (128, 127), (3, 128), (70_000, 20_000)] {
            let row = vec![7; length];
            let record = Record { table, op: Op::Upsert, row: &row };
            let mut out = Vec::new();
            record.put(&mut out);
            record.put(&mut out);
            assert_eq!(records(&out).collect::<Vec<_>>(), [Ok(record), Ok(record)]);
            assert_eq!(records(&out[..out.len() - 1]).last(), Some(Err(Malformed)));
        }
    }

    #[test]
    fn varints_round_trip_and_refuse_overflow() {
        for value in [0, 1, -1, 300, i64::MIN, i64::MAX] {
            let mut out = Vec::new();
            put_varint(&mut out, zigzag(value));
            assert_eq!(take_varint(&mut &out[..]).map(unzigzag), Ok(value));
        }
        let too_large = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x02];
        assert_eq!(take_varint(&mut &too_large[..]), Err(Malformed));
    }
}
