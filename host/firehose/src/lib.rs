//! The Firehose family in one process.
//!
//! | Firehose's part | Here |
//! |---|---|
//! | reader | [`fire`], run by [`feeds`] |
//! | relayer | [`feeds`], racing into one fork tree |
//! | merger, indexer, index provider | [`archive`] and [`forked`] |
//! | server | [`server`] |

pub mod archive;
mod block;
pub mod cursor;
pub mod dbin;
pub mod feeds;
pub mod fire;
pub mod forked;
pub mod pb;
pub mod server;

pub use block::Block;
