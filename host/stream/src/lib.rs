//! Streams: durable, named logs whose messages have gapless sequences.
//!
//! - A [`Writer`] appends, cuts and finalizes. Nothing is visible before it is synced.
//! - Every reader, in the process or outside, pulls through a [`Subscription`].
//! - A reorg cuts the tail and starts a new epoch; a [`Cursor`] resumes across any of them.
//!
//! This crate knows no chain. A chain plugs in through [`Chain`].

mod activity;
mod backup;
mod bulk;
mod check;
mod chunk;
mod cursor;
pub mod disk;
mod error;
mod event;
mod extension;
pub mod json;
mod message;
mod projection;
mod recovery;
mod resume;
mod row;
mod schema;
pub mod secret;
mod status;
mod store;
mod stream;
mod subscription;
mod txn;
mod upkeep;
mod wait;
mod writer;

/// The `weir.v1` messages and services.
#[allow(clippy::large_enum_variant)]
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/weir.v1.rs"));

    /// For gRPC reflection.
    pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/weir.v1.bin"));
}

pub use activity::{Activity, Phase, Report};
pub use check::{MAX_RECORDS, check_records};
pub use cursor::Cursor;
pub use error::{Error, Result};
pub use event::{Batch, Event, EventKind};
pub use extension::{Archive, Chain, Filter};
pub use message::{Digest, MAX_MESSAGE_BYTES, Message, StreamId, now_micros};
pub use pb::{BlockRef, Column, ColumnType, Coverage, Mark, Order, Root, Schema, Table, TableKind};
pub use projection::Projection;
pub use row::{BigInt, RowError, Value};
pub use schema::{RECORDS_TYPE, check_name, check_sizes, check_tables};
pub use status::{Cut, Finality, Status};
pub use store::{Area, Space, Store};
pub use stream::{Parts, Stream};
pub use subscription::{Options, Start, Subscription};
pub use txn::Txn;
pub use wait::{blocking, retry_after};
pub use weir_abi::wire::{Op, Record, records};
pub use writer::Writer;
