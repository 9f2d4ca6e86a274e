//! The file beside each bundle, with all that a reader of logs needs.
//!
//! ```text
//! table, stamped | views, as zstd frames
//! ```
//!
//! It says nothing of the blocks before it, so a worker can write it. The bundle's link does.

use anyhow::{Context, Result};
use bytes::Bytes;
use weir_stream::Mark;

use super::files::File;
use super::frames::Layout;
use super::stamped::{self, Magic};

const MAGIC: Magic = b"weirsid2";
/// One request fetches the table, unless the chain has very long ids.
const FIRST_READ_BYTES: u64 = 16 << 10;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Table {
    #[prost(message, repeated, tag = "1")]
    pub marks: Vec<Mark>,
    /// Of this file, after the table.
    #[prost(message, required, tag = "2")]
    pub views: Layout,
    /// Of the bundle, whose first item is its header. Another writer's bundle may differ.
    #[prost(message, required, tag = "3")]
    pub records: Layout,
}

pub struct Side {
    pub table: Table,
    pub views_offset: u64,
}

pub fn encode(table: &Table, views: &[u8]) -> Bytes {
    [&stamped::encode(MAGIC, table), views].concat().into()
}

/// Takes the start of a file, as far as the end of its table at least.
pub fn parse(head: &Bytes) -> Option<Side> {
    let table: Table = stamped::decode(MAGIC, head)?;
    let is_whole = table.views.holds(table.marks.len()) && table.records.holds(table.marks.len() + 1);
    is_whole.then_some(Side { table, views_offset: stamped::end(MAGIC, head)? as u64 })
}

pub async fn read(file: &File) -> Result<Side> {
    let mut head = file.range(0..FIRST_READ_BYTES).await?;
    if let Some(end) = stamped::end(MAGIC, &head).filter(|end| *end > head.len()) {
        head = file.range(0..end as u64).await?;
    }
    parse(&head).with_context(|| file.damaged())
}
