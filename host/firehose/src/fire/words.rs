//! The fields of one line, which single spaces separate.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use buffa::{Enumeration, MessageField};
use weir_chain::evm::model::BigInt;

pub type OptionalBigInt = MessageField<BigInt, buffa::Inline<BigInt>>;

#[derive(Clone)]
pub struct Words<'a> {
    rest: Option<&'a [u8]>,
    /// How many have been taken, the message's name included.
    taken: usize,
}

impl<'a> Words<'a> {
    pub fn new(line: &'a [u8]) -> Self {
        Self { rest: Some(line), taken: 0 }
    }

    pub fn word(&mut self) -> Result<&'a [u8]> {
        let rest = self.rest.with_context(|| format!("field {} is missing", self.taken))?;
        let space = memchr::memchr(b' ', rest);
        self.rest = space.map(|space| &rest[space + 1..]);
        self.taken += 1;
        Ok(&rest[..space.unwrap_or(rest.len())])
    }

    /// All that is left of the line.
    pub fn rest(&mut self) -> &'a [u8] {
        self.rest.take().unwrap_or_default().trim_ascii_end()
    }

    /// Spaces at the end of a line are no field, unless one is asked for.
    pub fn has_more(&self) -> bool {
        self.rest.is_some_and(|rest| !rest.trim_ascii().is_empty())
    }

    pub fn end(&self) -> Result<()> {
        ensure!(!self.has_more(), "it has more than {} fields", self.taken - 1);
        Ok(())
    }

    pub fn text(&mut self) -> Result<&'a str> {
        self.parsed("text", |word| str::from_utf8(word).ok())
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T> {
        self.parsed("a number in range", |word| str::from_utf8(word).ok()?.parse().ok())
    }

    pub fn hex(&mut self) -> Result<Vec<u8>> {
        self.parsed("hex", hex)
    }

    pub fn big_int(&mut self) -> Result<OptionalBigInt> {
        self.hex().map(big_int)
    }

    /// Hex values between commas.
    pub fn hex_list(&mut self) -> Result<Vec<Vec<u8>>> {
        self.parsed("a list of hex", |word| match word {
            b"" | b"." => Some(Vec::new()),
            _ => word.split(|byte| *byte == b',').map(hex).collect(),
        })
    }

    /// The reason for a change of balance or gas.
    pub fn reason<E: Enumeration>(&mut self) -> Result<E> {
        self.parsed("a known reason", |word| {
            // Some nodes print this one misspelt.
            let word = if word == b"reward_transfaction_fee" { b"reward_transaction_fee" } else { word };
            let name = [b"REASON_", &word.to_ascii_uppercase()[..]].concat();
            E::from_proto_name(str::from_utf8(&name).ok()?).filter(|reason| reason.to_i32() != 0)
        })
    }

    pub fn parsed<T>(&mut self, what: &str, parse: impl FnOnce(&'a [u8]) -> Option<T>) -> Result<T> {
        let word = self.word()?;
        parse(word).with_context(|| {
            format!("field {} is not {what}: `{}`", self.taken - 1, word[..word.len().min(80)].escape_ascii())
        })
    }
}

/// `.` is empty, `0x` is optional, and an odd length gains a leading zero.
pub fn hex(word: &[u8]) -> Option<Vec<u8>> {
    match word.strip_prefix(b"0x").unwrap_or(word) {
        b"." => Some(Vec::new()),
        digits if digits.len() % 2 == 1 => const_hex::decode([b"0", digits].concat()).ok(),
        digits => const_hex::decode(digits).ok(),
    }
}

/// No bytes mean no value.
pub fn big_int(bytes: Vec<u8>) -> OptionalBigInt {
    if bytes.is_empty() { MessageField::none() } else { MessageField::some(BigInt { bytes }) }
}
