//! Made-up chains in Firehose's forms, and a client of `sf.firehose.v2`.

mod chain;
mod client;

pub use chain::*;
pub use client::*;
