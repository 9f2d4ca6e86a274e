//! The file beside each bundle, with all that a reader of logs needs.
//!
//! ```text
//! magic and version | table's length | table's checksum | table | views, as zstd frames
//! ```

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message as _;
use weir_stream::Mark;
use xxhash_rust::xxh3::xxh3_64;

use super::files::File;
use super::frames::Layout;

const MAGIC: &[u8; 8] = b"weirsid1";
const PREFIX_BYTES: usize = 20;
/// One request fetches the table, unless the chain has very long ids.
const FIRST_READ_BYTES: u64 = 16 << 10;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Row {
    #[prost(message, required, tag = "1")]
    pub mark: Mark,
    #[prost(bytes = "bytes", tag = "2")]
    pub digest: Bytes,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Table {
    #[prost(uint64, tag = "1")]
    pub first_sequence: u64,
    #[prost(message, repeated, tag = "2")]
    pub rows: Vec<Row>,
    /// Of this file, after the table.
    #[prost(message, required, tag = "3")]
    pub views: Layout,
    /// Of the bundle, whose first item is its header. Another writer's bundle may differ.
    #[prost(message, required, tag = "4")]
    pub records: Layout,
}

pub struct Side {
    pub table: Table,
    pub views_offset: u64,
}

pub fn encode(table: &Table, views: &[u8]) -> Bytes {
    let table = table.encode_to_vec();
    [MAGIC, &(table.len() as u32).to_le_bytes()[..], &xxh3_64(&table).to_le_bytes(), &table, views].concat().into()
}

pub async fn read(file: &File) -> Result<Side> {
    let mut head = file.range(0..FIRST_READ_BYTES).await?;
    let length = head.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk().copied());
    let end = PREFIX_BYTES + u32::from_le_bytes(length.with_context(|| file.damaged())?) as usize;
    if end > head.len() {
        head = file.range(0..end as u64).await?;
    }
    let is_sound = |table: &&[u8]| head[12..PREFIX_BYTES] == xxh3_64(table).to_le_bytes();
    let table = head.get(PREFIX_BYTES..end).filter(is_sound).with_context(|| file.damaged())?;
    let table = Table::decode(head.slice_ref(table))?;
    ensure!(table.views.holds(table.rows.len()) && table.records.holds(table.rows.len() + 1), file.damaged());
    Ok(Side { table, views_offset: end as u64 })
}
