//! The fields of `sf.ethereum.type.v2` that rows and filters need, borrowed from the encoded block.

use anyhow::{Result, bail};
use weir_abi::wire::{Field, Fields, Malformed};

use super::Detail;

pub const BLOCK_HEADER: u32 = 5;
pub const BLOCK_TRANSACTIONS: u32 = 10;
pub const BLOCK_BALANCE_CHANGES: u32 = 11;
pub const BLOCK_CODE_CHANGES: u32 = 20;
pub const BLOCK_SYSTEM_CALLS: u32 = 21;
pub const TRANSACTION_CALLS: u32 = 32;
pub const TRANSACTION_AUTHORIZATIONS: u32 = 36;
pub const CALL_STORAGE_CHANGES: u32 = 21;
pub const CALL_BALANCE_CHANGES: u32 = 22;
pub const CALL_NONCE_CHANGES: u32 = 24;
pub const CALL_CODE_CHANGES: u32 = 26;
const RECEIPT_LOGS: u32 = 4;

/// A Rust type that one protobuf field fills.
trait Slot<'a> {
    fn fill(&mut self, field: Field<'a>) -> Result<(), Malformed>;
}

impl Slot<'_> for u64 {
    #[inline]
    fn fill(&mut self, field: Field<'_>) -> Result<(), Malformed> {
        let Field::Varint(value) = field else { return Err(Malformed) };
        *self = value;
        Ok(())
    }
}

impl<'a> Slot<'a> for &'a [u8] {
    #[inline]
    fn fill(&mut self, field: Field<'a>) -> Result<(), Malformed> {
        let Field::Bytes(value) = field else { return Err(Malformed) };
        *self = value;
        Ok(())
    }
}

impl<'a> Slot<'a> for Option<&'a [u8]> {
    #[inline]
    fn fill(&mut self, field: Field<'a>) -> Result<(), Malformed> {
        self.insert(&[]).fill(field)
    }
}

#[derive(Default)]
pub struct Topics<'a> {
    all: [&'a [u8]; 4],
    count: usize,
}

impl<'a> Topics<'a> {
    pub fn as_slice(&self) -> &[&'a [u8]] {
        &self.all[..self.count]
    }
}

impl<'a> Slot<'a> for Topics<'a> {
    #[inline]
    fn fill(&mut self, field: Field<'a>) -> Result<(), Malformed> {
        // Old readers wrote one empty topic for a log that has none.
        if field != Field::Bytes(&[]) {
            self.all.get_mut(self.count).ok_or(Malformed)?.fill(field)?;
            self.count += 1;
        }
        Ok(())
    }
}

/// Declares messages by the fields that are read. A nested message stays as its bytes.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = $number:literal),* $(,)? })*) => {$(
        #[derive(Default)]
        pub struct $name<'a> {
            /// The whole message, in which to look for repeated fields.
            #[allow(dead_code)]
            pub raw: &'a [u8],
            $(pub $field: $type),*
        }

        impl<'a> $name<'a> {
            #[inline]
            pub fn parse(raw: &'a [u8]) -> Result<Self, Malformed> {
                let mut message = Self { raw, ..Self::default() };
                for field in Fields(raw) {
                    match field? {
                        $(($number, value) => message.$field.fill(value)?,)*
                        _ => {}
                    }
                }
                Ok(message)
            }
        }
    )*};
}

messages! {
    Block { hash: &'a [u8] = 2, number: u64 = 3, header: Option<&'a [u8]> = 5, detail_level: u64 = 12 }
    Header {
        parent_hash: &'a [u8] = 1, coinbase: &'a [u8] = 3, gas_limit: u64 = 10, gas_used: u64 = 11,
        timestamp: &'a [u8] = 12, base_fee: Option<&'a [u8]> = 18,
    }
    Timestamp { seconds: u64 = 1 }
    BigInt { bytes: &'a [u8] = 1 }
    Transaction {
        to: &'a [u8] = 1, nonce: u64 = 2, gas_price: Option<&'a [u8]> = 3, gas_limit: u64 = 4, value: &'a [u8] = 5,
        input: &'a [u8] = 6, gas_used: u64 = 10, max_fee: Option<&'a [u8]> = 11, kind: u64 = 12,
        max_priority_fee: Option<&'a [u8]> = 13, index: u64 = 20, hash: &'a [u8] = 21, from: &'a [u8] = 22,
        status: u64 = 30, receipt: &'a [u8] = 31,
    }
    Authorization { discarded: u64 = 1, authority: &'a [u8] = 7 }
    Log { address: &'a [u8] = 1, topics: Topics<'a> = 2, data: &'a [u8] = 3, block_index: u64 = 6 }
    Call {
        index: u64 = 1, parent_index: u64 = 2, depth: u64 = 3, kind: u64 = 4, caller: &'a [u8] = 5,
        address: &'a [u8] = 6, value: &'a [u8] = 7, gas_limit: u64 = 8, gas_used: u64 = 9, failed: u64 = 10,
        output: &'a [u8] = 13, input: &'a [u8] = 14, reverted: u64 = 30,
    }
    StorageChange { address: &'a [u8] = 1, key: &'a [u8] = 2, old: &'a [u8] = 3, new: &'a [u8] = 4, ordinal: u64 = 5 }
    BalanceChange { address: &'a [u8] = 1, old: &'a [u8] = 2, new: &'a [u8] = 3, reason: u64 = 4, ordinal: u64 = 5 }
    NonceChange { address: &'a [u8] = 1, old: u64 = 2, new: u64 = 3, ordinal: u64 = 4 }
    CodeChange { address: &'a [u8] = 1, old: &'a [u8] = 2, new: &'a [u8] = 4, code: &'a [u8] = 5, ordinal: u64 = 6 }
}

/// The entries of a repeated message field.
#[inline]
pub fn repeated(message: &[u8], number: u32) -> impl Iterator<Item = Result<&[u8], Malformed>> {
    Fields(message).filter_map(move |field| match field {
        Ok((found, _)) if found != number => None,
        Ok((_, Field::Bytes(bytes))) => Some(Ok(bytes)),
        _ => Some(Err(Malformed)),
    })
}

pub fn transactions(block: &[u8]) -> impl Iterator<Item = Result<Transaction<'_>, Malformed>> {
    repeated(block, BLOCK_TRANSACTIONS).map(|raw| Transaction::parse(raw?))
}

impl<'a> Transaction<'a> {
    pub fn logs(&self) -> impl Iterator<Item = Result<Log<'a>, Malformed>> + use<'a> {
        repeated(self.receipt, RECEIPT_LOGS).map(|raw| Log::parse(raw?))
    }

    pub fn calls(&self) -> impl Iterator<Item = Result<Call<'a>, Malformed>> + use<'a> {
        repeated(self.raw, TRANSACTION_CALLS).map(|raw| Call::parse(raw?))
    }
}

/// Pads a value on the left to its full width.
#[inline]
pub fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    if let Ok(exact) = bytes.try_into() {
        return Ok(exact);
    }
    let Some(padding) = N.checked_sub(bytes.len()) else {
        bail!("a field has {} bytes where {N} belong", bytes.len());
    };
    let mut out = [0; N];
    out[padding..].copy_from_slice(bytes);
    Ok(out)
}

/// An encoded `BigInt` as 256 bits.
pub fn word(big_int: &[u8]) -> Result<[u8; 32]> {
    fixed(BigInt::parse(big_int)?.bytes)
}

/// What a whole block holds: `Traces`, or `Full` if it was made from RPC data.
pub fn detail_of(payload: &[u8]) -> Result<Detail> {
    Ok(if Block::parse(payload)?.detail_level == 0 { Detail::Traces } else { Detail::Full })
}
