//! The bytes of keys and values in state.

use alloy_primitives::{Address, Bytes, FixedBytes, Signed, Uint};

use crate::Timestamp;

/// A key or a value in state. Derive it on a struct whose fields are `Stored`.
///
/// Integers, addresses, fixed bytes, text and tuples of them sort as bytes in their natural order.
/// Lists and `Bytes` sort by length first.
pub trait Stored: Sized {
    /// Appends a form that shows by itself where it ends.
    fn store(&self, out: &mut Vec<u8>);

    /// Takes what [`Stored::store`] wrote from the front of `bytes`.
    fn load(bytes: &mut &[u8]) -> Option<Self>;
}

impl<const N: usize> Stored for FixedBytes<N> {
    #[inline]
    fn store(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }

    #[inline]
    fn load(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off(..N)?.try_into().ok()
    }
}

/// Stores each type as another one.
macro_rules! stored_as {
    ($([$($generics:tt)*] $type:ty: |$value:ident| $store:expr, |$raw:ident: $raw_type:ty| $load:expr;)*) => {$(
        impl<$($generics)*> Stored for $type {
            #[inline]
            fn store(&self, out: &mut Vec<u8>) {
                let $value = self;
                <$raw_type>::store(&$store, out);
            }

            #[inline]
            fn load(bytes: &mut &[u8]) -> Option<Self> {
                let $raw = <$raw_type>::load(bytes)?;
                Some($load)
            }
        }
    )*};
}

/// Big-endian, with the sign bit flipped so that negative values sort first.
macro_rules! integers {
    ($($type:ty),*) => {stored_as! {$(
        [] $type:
            |value| FixedBytes((value ^ <$type>::MIN).to_be_bytes()),
            |raw: FixedBytes<{ size_of::<$type>() }>| <$type>::from_be_bytes(raw.0) ^ <$type>::MIN;
    )*}};
}

integers!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);

stored_as! {
    [] bool: |value| u8::from(*value), |raw: u8| raw != 0;
    [] f64: |value| value.to_bits(), |raw: u64| f64::from_bits(raw);
    [] Timestamp: |value| value.0, |raw: i64| Timestamp(raw);
    [] Address: |value| value.0, |raw: FixedBytes<20>| Address(raw);
    [] Bytes: |value| value.to_vec(), |raw: Vec<u8>| raw.into();
    [const BITS: usize, const LIMBS: usize] Signed<BITS, LIMBS>:
        |value| (*value ^ Self::MIN).into_raw(), |raw: Uint<BITS, LIMBS>| Self::from_raw(raw) ^ Self::MIN;
}

impl<const BITS: usize, const LIMBS: usize> Stored for Uint<BITS, LIMBS> {
    #[inline]
    fn store(&self, out: &mut Vec<u8>) {
        self.as_limbs().iter().rev().for_each(|limb| limb.store(out));
    }

    #[inline]
    fn load(bytes: &mut &[u8]) -> Option<Self> {
        let mut limbs = [0; LIMBS];
        for limb in limbs.iter_mut().rev() {
            *limb = u64::load(bytes)?;
        }
        Self::checked_from_limbs_slice(&limbs)
    }
}

/// Text ends at two zeros, and a zero within it is followed by 0xff.
impl Stored for String {
    fn store(&self, out: &mut Vec<u8>) {
        for byte in self.bytes() {
            out.push(byte);
            if byte == 0 {
                out.push(0xff);
            }
        }
        out.extend([0, 0]);
    }

    fn load(bytes: &mut &[u8]) -> Option<Self> {
        let mut text = Vec::new();
        loop {
            let byte = u8::load(bytes)?;
            if byte == 0 && u8::load(bytes)? == 0 {
                return Self::from_utf8(text).ok();
            }
            text.push(byte);
        }
    }
}

impl<T: Stored> Stored for Vec<T> {
    fn store(&self, out: &mut Vec<u8>) {
        (self.len() as u32).store(out);
        self.iter().for_each(|item| item.store(out));
    }

    fn load(bytes: &mut &[u8]) -> Option<Self> {
        (0..u32::load(bytes)?).map(|_| T::load(bytes)).collect()
    }
}

impl<T: Stored> Stored for Option<T> {
    fn store(&self, out: &mut Vec<u8>) {
        self.is_some().store(out);
        self.iter().for_each(|value| value.store(out));
    }

    fn load(bytes: &mut &[u8]) -> Option<Self> {
        if bool::load(bytes)? { T::load(bytes).map(Some) } else { Some(None) }
    }
}

macro_rules! tuples {
    ($(($($type:ident $index:tt),*))*) => {$(
        #[allow(unused_variables)]
        impl<$($type: Stored),*> Stored for ($($type,)*) {
            #[inline]
            fn store(&self, out: &mut Vec<u8>) {
                $(self.$index.store(out);)*
            }

            #[inline]
            fn load(bytes: &mut &[u8]) -> Option<Self> {
                Some(($($type::load(bytes)?,)*))
            }
        }
    )*};
}

tuples!(() (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));
