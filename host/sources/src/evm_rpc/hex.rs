//! The scalars of Ethereum's JSON, decoded straight from the reply's text.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// Bytes of a known length.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fixed<const N: usize>(pub [u8; N]);

pub type Hash = Fixed<32>;

/// A number that fits 64 bits. Null is zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(pub u64);

/// Bytes of any length, or a big-endian number. Null is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Data(pub Vec<u8>);

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Topics {
    pub count: u8,
    /// Zero past `count`.
    pub values: [[u8; 32]; 4],
}

/// One of two results, told apart by shape, so that a mixed batch is read in one pass.
pub enum Either<O, L> {
    Object(O),
    List(L),
}

impl<const N: usize> Default for Fixed<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> fmt::Display for Fixed<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&const_hex::encode_prefixed(self.0))
    }
}

impl Data {
    /// The low 64 bits.
    pub fn low(&self) -> u64 {
        self.0.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
    }
}

impl Topics {
    pub fn as_slice(&self) -> &[[u8; 32]] {
        &self.values[..self.count.into()]
    }
}

/// A value that is hex text, though some nodes send a bare number or null.
trait Scalar: Default {
    const NAME: &str;

    fn from_hex(digits: &str) -> Option<Self>;
}

impl<const N: usize> Scalar for Fixed<N> {
    const NAME: &str = "a hash or an address";

    #[inline]
    fn from_hex(digits: &str) -> Option<Self> {
        const_hex::decode_to_array(digits).ok().map(Self)
    }
}

impl Scalar for Quantity {
    const NAME: &str = "a 64-bit number";

    #[inline]
    fn from_hex(digits: &str) -> Option<Self> {
        if digits.is_empty() { Some(Self(0)) } else { u64::from_str_radix(digits, 16).ok().map(Self) }
    }
}

impl Scalar for Data {
    const NAME: &str = "hex";

    #[inline]
    fn from_hex(digits: &str) -> Option<Self> {
        let is_even = digits.len().is_multiple_of(2);
        if is_even { const_hex::decode(digits) } else { const_hex::decode(format!("0{digits}")) }.ok().map(Self)
    }
}

struct Reader<T>(PhantomData<T>);

impl<T: Scalar> Visitor<'_> for Reader<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::NAME)
    }

    #[inline]
    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        let digits = text.strip_prefix("0x").or_else(|| text.is_empty().then_some(text));
        digits.and_then(T::from_hex).ok_or_else(|| E::custom(format_args!("`{text:.70}` is not {}", T::NAME)))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&format!("{number:#x}"))
    }

    fn visit_unit<E: Error>(self) -> Result<T, E> {
        Ok(T::default())
    }
}

impl<'de, const N: usize> Deserialize<'de> for Fixed<N> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Reader(PhantomData))
    }
}

impl<'de> Deserialize<'de> for Quantity {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader(PhantomData))
    }
}

impl<'de> Deserialize<'de> for Data {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader(PhantomData))
    }
}

impl<'de> Visitor<'de> for Topics {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of topics")
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Fixed(topic)) = list.next_element()? {
            let slot = self.values.get_mut(usize::from(self.count));
            *slot.ok_or_else(|| A::Error::custom("a log has more than 4 topics"))? = topic;
            self.count += 1;
        }
        Ok(self)
    }

    fn visit_unit<E: Error>(self) -> Result<Self, E> {
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Topics {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

struct ShapeReader<O, L>(PhantomData<(O, L)>);

impl<'de, O: Deserialize<'de>, L: Deserialize<'de>> Visitor<'de> for ShapeReader<O, L> {
    type Value = Either<O, L>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        O::deserialize(MapAccessDeserializer::new(map)).map(Either::Object)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        L::deserialize(SeqAccessDeserializer::new(list)).map(Either::List)
    }
}

impl<'de, O: Deserialize<'de>, L: Deserialize<'de>> Deserialize<'de> for Either<O, L> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShapeReader(PhantomData))
    }
}

impl<O, L> Either<O, L> {
    pub fn object(self) -> Option<O> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }

    pub fn list(self) -> Option<L> {
        if let Self::List(list) = self { Some(list) } else { None }
    }
}
