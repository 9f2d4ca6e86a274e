//! Typed rows. Derive [`Row`](macro@Row) on a struct whose fields are [`Column`]s.
//!
//! | Rust | Column |
//! |---|---|
//! | `bool`, `f64`, `String` | `bool`, `f64`, `text` |
//! | `u8` to `u64`, `i8` to `i64` | `u32` or `u64`, `i32` or `i64` |
//! | `u128`, `i128`, alloy's `U256`, `I24` and the like | the narrowest of those, `u256` and `i256` that holds it |
//! | [`BigInt`](crate::BigInt) | `bigint` |
//! | `Address` | `address` |
//! | `B256`, `FixedBytes<N>`, `Bytes`, `Vec<u8>` | `bytes` |
//! | [`Timestamp`] | `timestamp` |
//! | [`Json`](serde_json::Value) | `json` |
//! | `Option<T>`, `Vec<T>` | a nullable column, a list |

use alloy_primitives::{Address, Bytes, FixedBytes, I128, Signed, U128, U256, Uint};
use weir_abi::wire::{Field, put_field, put_varint, unzigzag, zigzag};
pub use weir_sdk_macros::Row;

use crate::Timestamp;
use crate::value::{signed_from_bytes, widen, with_shortest};
use crate::wit::{self, ColumnType};

/// A row of a table. Derive it.
pub trait Row: Sized {
    /// Its table. The address identifies the row type.
    fn table() -> &'static Table;

    /// Appends the row as protobuf.
    fn put(&self, out: &mut Vec<u8>);

    /// Reads what [`Row::put`] wrote.
    fn take(row: &[u8]) -> Option<Self>;
}

/// A row of a keyed table. `#[row(key(…))]` derives it.
pub trait Keyed: Row {
    /// The key's field, or a tuple of its fields.
    type Key;

    /// Appends the key's columns as protobuf.
    fn put_key(key: &Self::Key, out: &mut Vec<u8>);

    /// Reads the key's columns from a row.
    fn take_key(row: &[u8]) -> Option<Self::Key>;
}

/// A table's declaration.
#[derive(Debug, Clone, Copy)]
pub struct Table {
    /// Its name in the stream and in sinks.
    pub name: &'static str,
    /// Its columns in order. A table of JSON objects has none.
    pub columns: &'static [ColumnSpec],
    /// The names of its key or unique columns.
    pub key: &'static [&'static str],
    /// Whether it takes upserts and deletes, as opposed to inserts.
    pub is_keyed: bool,
}

/// A column's declaration.
#[derive(Debug, Clone, Copy)]
pub struct ColumnSpec {
    name: &'static str,
    kind: ColumnType,
    is_list: bool,
    nullable: bool,
}

impl ColumnSpec {
    /// A column that holds `T`.
    pub const fn of<T: Column>(name: &'static str) -> Self {
        Self { name, kind: T::KIND, is_list: T::IS_LIST, nullable: T::NULLABLE }
    }
}

/// A table that a plugin reads or writes.
#[derive(Clone, Copy)]
pub(crate) enum Declared {
    Typed(&'static Table),
    Json(&'static str),
}

impl Declared {
    #[inline]
    pub fn holds<R: Row>(&self) -> bool {
        matches!(self, Self::Typed(table) if std::ptr::eq(*table, R::table()))
    }

    pub fn holds_json(&self, name: &str) -> bool {
        matches!(self, Self::Json(own) if *own == name)
    }

    pub fn to_wit(self) -> wit::Table {
        let (table, kind) = match self {
            Self::Typed(table) if table.is_keyed => (*table, wit::TableKind::Keyed),
            Self::Typed(table) => (*table, wit::TableKind::Append),
            Self::Json(name) => (Table { name, columns: &[], key: &[], is_keyed: false }, wit::TableKind::Json),
        };
        let column = |&ColumnSpec { name, kind, is_list, nullable }: &ColumnSpec| wit::Column {
            name: name.into(),
            kind,
            is_list,
            nullable,
        };
        let key = table.key.iter().map(|name| name.to_string()).collect();
        wit::Table { name: table.name.into(), kind, columns: table.columns.iter().map(column).collect(), key }
    }
}

/// A type that a row's field may have. The [module](self) lists them.
#[diagnostic::on_unimplemented(note = "the docs of `weir_sdk::row` list the column types")]
pub trait Column: Sized {
    #[doc(hidden)]
    const KIND: ColumnType;
    #[doc(hidden)]
    const IS_LIST: bool = false;
    #[doc(hidden)]
    const NULLABLE: bool = false;

    #[doc(hidden)]
    fn put(&self, number: u32, out: &mut Vec<u8>);

    /// Adds one field to what has been read. `None` if it is of another type.
    #[doc(hidden)]
    fn take(slot: &mut Option<Self>, field: Field<'_>) -> Option<()>;

    /// The value when the row has no such field.
    #[doc(hidden)]
    fn absent() -> Option<Self> {
        None
    }
}

/// A [`Column`] that can be an item of a list. `u8` is none, because `Vec<u8>` is bytes.
pub trait ListItem: Column {}

/// Implements [`Column`] from a writer and a reader of one field.
macro_rules! column {
    ([$($generics:tt)*] $type:ty, $kind:expr, |$value:ident, $number:ident, $out:ident| $put:expr, $field:pat => $take:expr) => {
        impl<$($generics)*> Column for $type {
            const KIND: ColumnType = $kind;

            #[inline]
            fn put(&self, $number: u32, $out: &mut Vec<u8>) {
                let $value = self;
                $put
            }

            #[inline]
            fn take(slot: &mut Option<Self>, field: Field<'_>) -> Option<()> {
                #[allow(irrefutable_let_patterns)]
                let $field = field else { return None };
                *slot = Some($take);
                Some(())
            }
        }
    };
    ($type:ty, $kind:ident, |$value:ident| $put:expr, $field:pat => $take:expr) => {
        column!([] $type, ColumnType::$kind, |$value, number, out| put_field(out, number, $put), $field => $take);
    };
}

macro_rules! integers {
    ($($unsigned:ty, $unsigned_kind:ident, $signed:ty, $signed_kind:ident;)*) => {$(
        column!($unsigned, $unsigned_kind, |value| Field::Varint((*value).into()), Field::Varint(raw) => raw.try_into().ok()?);
        column!($signed, $signed_kind, |value| Field::Varint(zigzag((*value).into())), Field::Varint(raw) => unzigzag(raw).try_into().ok()?);
    )*};
}

integers! {
    u8, Uint32, i8, Int32;
    u16, Uint32, i16, Int32;
    u32, Uint32, i32, Int32;
    u64, Uint64, i64, Int64;
}

column!(bool, Boolean, |value| Field::Varint((*value).into()), Field::Varint(raw) => raw != 0);
column!(f64, Double, |value| Field::Fixed64(value.to_bits()), Field::Fixed64(bits) => f64::from_bits(bits));
column!(Timestamp, Timestamp, |value| Field::Varint(zigzag(value.0)), Field::Varint(raw) => Timestamp(unzigzag(raw)));
column!(String, Text, |value| Field::Bytes(value.as_bytes()), Field::Bytes(raw) => str::from_utf8(raw).ok()?.into());
column!(Vec<u8>, Bytes, |value| Field::Bytes(value), Field::Bytes(raw) => raw.to_vec());
column!(Bytes, Bytes, |value| Field::Bytes(value), Field::Bytes(raw) => Bytes::copy_from_slice(raw));
column!(
    serde_json::Value, Json, |value| Field::Bytes(value.to_string().as_bytes()),
    Field::Bytes(raw) => serde_json::from_slice(raw).ok()?
);
column!(
    [] Address, ColumnType::Address, |value, number, out| put_prefix(out, number, &value.0.0, 20),
    Field::Bytes(raw) => raw.try_into().ok()?
);
column!(
    [const N: usize] FixedBytes<N>, ColumnType::Bytes, |value, number, out| put_prefix(out, number, &value.0, N),
    Field::Bytes(raw) => raw.try_into().ok()?
);
column!(
    [] u128, ColumnType::Uint256, |value, number, out| U128::from(*value).put(number, out),
    field => single::<U128>(field)?.to()
);
column!(
    [] i128, ColumnType::Int256, |value, number, out| I128::unchecked_from(*value).put(number, out),
    field => single::<I128>(field)?.try_into().ok()?
);
column!(
    [const BITS: usize, const LIMBS: usize] Uint<BITS, LIMBS>,
    match BITS {
        ..=32 => ColumnType::Uint32,
        33..=64 => ColumnType::Uint64,
        65..=256 => ColumnType::Uint256,
        _ => panic!("an unsigned column has at most 256 bits; use BigInt"),
    },
    |value, number, out| match BITS {
        ..=64 => value.to::<u64>().put(number, out),
        _ => {
            let wide = U256::from_limbs_slice(value.as_limbs());
            let length = wide.byte_len();
            put_prefix(out, number, &(wide << (256 - 8 * length)).to_be_bytes::<32>(), length)
        }
    },
    field => match field {
        Field::Varint(raw) => Self::try_from(raw).ok()?,
        Field::Bytes(raw) => Self::try_from_be_slice(raw)?,
        Field::Fixed64(_) => return None,
    }
);
column!(
    [const BITS: usize, const LIMBS: usize] Signed<BITS, LIMBS>,
    match BITS {
        ..=32 => ColumnType::Int32,
        33..=64 => ColumnType::Int64,
        65..=256 => ColumnType::Int256,
        257..=512 => ColumnType::Bigint,
        _ => panic!("a signed column has at most 512 bits"),
    },
    |value, number, out| match BITS {
        ..=64 => (widen(*value).as_limbs()[0] as i64).put(number, out),
        _ => with_shortest(widen(*value), |bytes| put_field(out, number, Field::Bytes(bytes))),
    },
    field => match field {
        Field::Varint(raw) => signed_from_bytes(&unzigzag(raw).to_be_bytes())?,
        Field::Bytes(raw) => signed_from_bytes(raw)?,
        Field::Fixed64(_) => return None,
    }
);

/// Writes the first `length` bytes. A copy of constant size is inlined, where any other calls into the host.
#[inline]
fn put_prefix<const N: usize>(out: &mut Vec<u8>, number: u32, bytes: &[u8; N], length: usize) {
    put_varint(out, u64::from(number) << 3 | 2);
    put_varint(out, length as u64);
    out.extend_from_slice(bytes);
    out.truncate(out.len() - (N - length));
}

#[inline]
fn single<T: Column>(field: Field<'_>) -> Option<T> {
    let mut slot = None;
    T::take(&mut slot, field)?;
    slot
}

macro_rules! list_items {
    ($($type:ty),*) => {$(impl ListItem for $type {})*};
}

list_items!(bool, u16, u32, u64, u128, i8, i16, i32, i64, i128, f64);
list_items!(String, Vec<u8>, Bytes, Address, Timestamp, serde_json::Value);
impl<const N: usize> ListItem for FixedBytes<N> {}
impl<const BITS: usize, const LIMBS: usize> ListItem for Uint<BITS, LIMBS> {}
impl<const BITS: usize, const LIMBS: usize> ListItem for Signed<BITS, LIMBS> {}

impl<T: ListItem> Column for Vec<T> {
    const KIND: ColumnType = T::KIND;
    const IS_LIST: bool = true;

    #[inline]
    fn put(&self, number: u32, out: &mut Vec<u8>) {
        self.iter().for_each(|item| item.put(number, out));
    }

    fn take(slot: &mut Option<Self>, field: Field<'_>) -> Option<()> {
        slot.get_or_insert_default().push(single(field)?);
        Some(())
    }

    fn absent() -> Option<Self> {
        Some(Vec::new())
    }
}

impl<T: Column> Column for Option<T> {
    const KIND: ColumnType = match T::IS_LIST || T::NULLABLE {
        true => panic!("a list or an option cannot be optional; a missing list is an empty one"),
        false => T::KIND,
    };
    const NULLABLE: bool = true;

    #[inline]
    fn put(&self, number: u32, out: &mut Vec<u8>) {
        if let Some(value) = self {
            value.put(number, out);
        }
    }

    fn take(slot: &mut Option<Self>, field: Field<'_>) -> Option<()> {
        T::take(slot.get_or_insert_default(), field)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}
