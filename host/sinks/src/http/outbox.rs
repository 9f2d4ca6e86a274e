//! A receiver cannot hold a cursor, so the store does, with the request that is under way.
//!
//! A request is stored before it is sent, with the place after it. Whatever happens next, a restart
//! sends those very bytes again, and then hears of any reorg that has voided them.

use std::collections::BTreeMap;

use anyhow::Context as _;
use bytes::Bytes;
use prost::Message as _;
use weir_stream::{Area, Cursor, Digest, Error};

use crate::Context;
use crate::fault::Outcome;

/// The key names the format.
const KEY: &[u8] = b"outbox-1";

#[derive(Clone, PartialEq, prost::Message)]
pub struct Parcel {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub headers: BTreeMap<String, String>,
    #[prost(bytes = "bytes", tag = "3")]
    pub body: Bytes,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Outbox {
    /// How often the sink was reset. What is sent again on purpose has new ids.
    #[prost(uint64, tag = "1")]
    pub resets: u64,
    #[prost(string, optional, tag = "2")]
    pub cursor: Option<String>,
    /// The digest of the message after the cursor, if some of its records have been sent.
    #[prost(bytes = "vec", tag = "3")]
    pub started: Vec<u8>,
    #[prost(uint64, tag = "4")]
    pub records_sent: u64,
    /// It may or may not have arrived.
    #[prost(message, optional, tag = "5")]
    pub parcel: Option<Parcel>,
}

impl Outbox {
    pub fn load(cx: &Context) -> Outcome<Self> {
        let stored = cx.stream.store().get(Area::Blob, &cx.space.key(KEY))?;
        Ok(Self::decode(stored.unwrap_or_default()).map_err(Error::from)?)
    }

    pub fn save(&self, cx: &Context) -> Outcome {
        cx.keep(Area::Blob, KEY, self.encode_to_vec())
    }

    pub fn position(&self) -> Outcome<Option<Cursor>> {
        let cursor = self.cursor.as_deref().map(str::parse).transpose();
        Ok(cursor.ok().context("the sink's stored cursor is damaged\nhelp: `weir sink reset` starts it again")?)
    }

    /// An id that depends only on this sink and on `content`.
    pub fn id(&self, cx: &Context, content: [&[u8]; 2]) -> String {
        let sink = [cx.space.0.to_be_bytes(), self.resets.to_be_bytes()];
        format!("msg_{}", const_hex::encode(Digest::of([sink.as_flattened()].into_iter().chain(content)).0))
    }
}
