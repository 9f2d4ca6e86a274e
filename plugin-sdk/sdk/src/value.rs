//! Column types that neither Rust nor alloy has.

use alloy_primitives::{Signed, Uint};
use weir_abi::int::extend_signed;

/// A signed integer of 512 bits, which holds any sum of 256-bit amounts. It is a `bigint` column.
pub type BigInt = Signed<512, 8>;

/// Microseconds since the Unix epoch. A column takes the years 1 to 9999.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// From seconds since the Unix epoch.
    #[inline]
    pub const fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1_000_000))
    }

    /// Whole seconds since the Unix epoch.
    pub const fn seconds(self) -> i64 {
        self.0.div_euclid(1_000_000)
    }
}

/// Reads big-endian two's complement of any length, if the value fits.
#[inline]
pub(crate) fn signed_from_bytes<const BITS: usize, const LIMBS: usize>(bytes: &[u8]) -> Option<Signed<BITS, LIMBS>> {
    let wide = BigInt::from_raw(Uint::from_be_bytes(extend_signed::<64>(bytes)?));
    let (sign, magnitude) = wide.into_sign_and_abs();
    Signed::checked_from_sign_and_abs(sign, Uint::checked_from_limbs_slice(magnitude.as_limbs())?)
}

/// Sign-extends an integer of up to 512 bits.
#[inline]
pub(crate) fn widen<const BITS: usize, const LIMBS: usize>(value: Signed<BITS, LIMBS>) -> BigInt {
    let (sign, magnitude) = value.into_sign_and_abs();
    BigInt::overflowing_from_sign_and_abs(sign, Uint::from_limbs_slice(magnitude.as_limbs())).0
}

/// Calls `take` with the shortest big-endian two's complement of `value`.
#[inline]
pub(crate) fn with_shortest<T>(value: BigInt, take: impl FnOnce(&[u8]) -> T) -> T {
    let bytes = value.to_be_bytes::<64>();
    // Skipping whole words first spares most of the byte-wise trim.
    let fill = if value.is_negative() { u64::MAX } else { 0 };
    let spare = value.as_limbs().iter().rev().take_while(|limb| **limb == fill).count();
    take(weir_abi::int::trim_signed(&bytes[(spare * 8).saturating_sub(1)..]))
}
