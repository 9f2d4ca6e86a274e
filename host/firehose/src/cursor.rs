//! Firehose's cursor, byte for byte, since its own tools look inside.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::URL_SAFE};
use crypto_secretbox::aead::Aead;
use crypto_secretbox::{KeyInit, XSalsa20Poly1305};

// Both are public, and only make the cursor look opaque.
const KEY: [u8; 32] = alloy_primitives::hex!("7bfcacee257409099edd2bb6a442638b559a80bfbfc0b9acdea0d8344b10eb00");
const NONCE: [u8; 24] = alloy_primitives::hex!("261554c45ab9b752abad4f19c242605702d55a0d91616a1b");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    New = 1,
    Undo = 2,
    Final = 16,
    /// New, and already final.
    NewFinal = 17,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BlockId {
    pub number: u64,
    pub id: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cursor {
    pub step: Step,
    pub block: BlockId,
    /// The block that caused this step.
    pub head: BlockId,
    /// The last final block.
    pub lib: BlockId,
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.number, self.id)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, block, head, lib } = self;
        let step = *step as u8;
        let text = match () {
            () if head == block => format!("c1:{step}:{block}:{lib}"),
            () if lib == block => format!("c2:{step}:{block}:{head}"),
            () => format!("c3:{step}:{block}:{head}:{lib}"),
        };
        f.write_str(&seal(text.as_bytes()).ok_or(fmt::Error)?)
    }
}

/// The opaque form of a cursor's plain text.
pub fn seal(plain: &[u8]) -> Option<String> {
    Some(URL_SAFE.encode(XSalsa20Poly1305::new(&KEY.into()).encrypt(&NONCE.into(), plain).ok()?))
}

impl Cursor {
    fn open(text: &str) -> Option<Self> {
        let sealed = URL_SAFE.decode(text.trim()).ok()?;
        let plain = XSalsa20Poly1305::new(&KEY.into()).decrypt(&NONCE.into(), &sealed[..]).ok()?;
        let words: Vec<&str> = str::from_utf8(&plain).ok()?.split(':').collect();
        let steps = [Step::New, Step::Undo, Step::Final, Step::NewFinal];
        let step = words.get(1)?.parse::<u8>().ok()?;
        let step = steps.into_iter().find(|known| *known as u8 == step)?;
        let at = |index: usize| Some(BlockId { number: words[index].parse().ok()?, id: words[index + 1].into() });
        let (head, lib) = match (words[0], words.len()) {
            ("c1", 6) => (2, 4),
            ("c2", 6) => (4, 2),
            ("c3", 8) => (4, 6),
            _ => return None,
        };
        Some(Self { step, block: at(2)?, head: at(head)?, lib: at(lib)? })
    }
}

impl FromStr for Cursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::open(text).context("the cursor is garbled\nhelp: pass a cursor exactly as a response carried it")
    }
}
