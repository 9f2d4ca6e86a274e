//! A reader's place in a stream, and its opaque text form.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use weir_abi::wire::{Malformed, put_varint, take_varint};
use xxhash_rust::xxh3::xxh3_64;

use crate::chunk::{put_mark, take_array, take_mark};
use crate::{Digest, Error, Finality, Mark, Status, StreamId};

const FORMAT: u8 = 1;

/// All that a reader has been told. The text form leaves out block hashes, for which digests stand.
#[derive(Debug, Clone, PartialEq, Default)]
pub struct Cursor {
    pub stream: StreamId,
    /// The start of the stream's seed, which its replicas share.
    pub family: [u8; 4],
    pub epoch: u64,
    /// The next sequence to read.
    pub position: u64,
    /// The digest of the messages below `position`.
    pub digest: Digest,
    pub progress: Mark,
    pub finality: Finality,
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (xxh3_64(bytes) as u32).to_le_bytes()
}

impl Cursor {
    /// The cursor of a reader that has been told all of `status`.
    pub fn at_head(status: &Status) -> Self {
        let Status { id: stream, epoch, length: position, digest, progress, finality, .. } = status.clone();
        Self { stream, family: crate::resume::family_of(status), epoch, position, digest, progress, finality }
    }

    fn take(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self {
            stream: take_array(bytes)?,
            family: take_array(bytes)?,
            epoch: take_varint(bytes)?,
            position: take_varint(bytes)?,
            digest: Digest(take_array(bytes)?),
            progress: take_mark(bytes)?,
            finality: Finality {
                position: take_varint(bytes)?,
                digest: Digest(take_array(bytes)?),
                mark: take_mark(bytes)?,
            },
        })
    }
}

impl From<&Cursor> for String {
    fn from(cursor: &Cursor) -> Self {
        let mut out = Vec::with_capacity(112);
        out.push(FORMAT);
        out.extend_from_slice(&cursor.stream);
        out.extend_from_slice(&cursor.family);
        put_varint(&mut out, cursor.epoch);
        put_varint(&mut out, cursor.position);
        out.extend_from_slice(&cursor.digest.0);
        put_mark(&mut out, &cursor.progress);
        put_varint(&mut out, cursor.finality.position);
        out.extend_from_slice(&cursor.finality.digest.0);
        put_mark(&mut out, &cursor.finality.mark);
        out.extend_from_slice(&checksum(&out));
        URL_SAFE_NO_PAD.encode(out)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from(self))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bytes = URL_SAFE_NO_PAD.decode(text.trim()).map_err(|_| Error::CursorGarbled)?;
        let (body, sum) = bytes.split_last_chunk().ok_or(Error::CursorGarbled)?;
        match body {
            [FORMAT, fields @ ..] if checksum(body) == *sum => Self::take(&mut &*fields).ok(),
            _ => None,
        }
        .filter(|cursor| cursor.finality.position <= cursor.position)
        .ok_or(Error::CursorGarbled)
    }
}
