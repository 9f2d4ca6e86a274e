//! Large integers as big-endian bytes in their shortest form, where zero is empty.
//!
//! One form per value lets keys and digests compare as bytes.

/// The most bytes that a `bigint` may have.
pub const MAX_BIGINT_BYTES: usize = 64;

/// Drops the leading zeros of an unsigned integer.
#[inline]
pub fn trim_unsigned(bytes: &[u8]) -> &[u8] {
    let zeros = bytes.iter().take_while(|byte| **byte == 0).count();
    &bytes[zeros..]
}

/// Drops the leading bytes of a two's complement integer that only repeat its sign.
#[inline]
pub fn trim_signed(mut bytes: &[u8]) -> &[u8] {
    while let [0] | [0, 0..0x80, ..] | [0xff, 0x80..=0xff, ..] = bytes {
        bytes = &bytes[1..];
    }
    bytes
}

/// Whether a two's complement integer is below zero.
#[inline]
pub fn is_negative(bytes: &[u8]) -> bool {
    bytes.first().is_some_and(|byte| *byte >= 0x80)
}

/// Widens a two's complement integer to `N` bytes, if it fits.
#[inline]
pub fn extend_signed<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let mut wide = [if is_negative(bytes) { 0xff } else { 0 }; N];
    wide[N.checked_sub(bytes.len())?..].copy_from_slice(bytes);
    Some(wide)
}

/// Adds two two's complement integers, and passes the sum to `take`. `None` if any is too long for a `bigint`.
#[inline]
pub fn add_signed<T>(left: &[u8], right: &[u8], take: impl FnOnce(&[u8]) -> T) -> Option<T> {
    if left.len().max(right.len()) > MAX_BIGINT_BYTES {
        return None;
    }
    // A spare word holds the carry.
    const WIDE: usize = MAX_BIGINT_BYTES + 8;
    let start = (WIDE - 1 - left.len().max(right.len())) / 8 * 8;
    let mut sum = extend_signed::<WIDE>(left)?;
    let right = extend_signed::<WIDE>(right)?;
    let mut carry = false;
    let words = sum[start..].as_chunks_mut::<8>().0.iter_mut();
    for (word, addend) in words.zip(right[start..].as_chunks::<8>().0).rev() {
        let total;
        (total, carry) = u64::from_be_bytes(*word).carrying_add(u64::from_be_bytes(*addend), carry);
        *word = total.to_be_bytes();
    }
    let sum = trim_signed(&sum[start..]);
    (sum.len() <= MAX_BIGINT_BYTES).then(|| take(sum))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_agree_with_native_integers() {
        let edges = [0, 1, 127, 128, 255, 256, 1 << 55, 1 << 63, 1 << 64, 1 << 120];
        let values: Vec<i128> = edges.iter().flat_map(|&v: &i128| [v, v - 1, -v]).collect();
        let short = |value: i128| trim_signed(&value.to_be_bytes()).to_vec();
        for &a in &values {
            for &b in &values {
                assert_eq!(add_signed(&short(a), &short(b), <[u8]>::to_vec), Some(short(a + b)), "{a} + {b}");
            }
        }
    }

    #[test]
    fn a_sum_past_the_limit_is_refused() {
        let mut max = [0xff; MAX_BIGINT_BYTES];
        max[0] = 0x7f;
        assert_eq!(add_signed(&max, &[], <[u8]>::to_vec), Some(max.to_vec()));
        assert_eq!(add_signed(&max, &[1], <[u8]>::to_vec), None);
    }
}
