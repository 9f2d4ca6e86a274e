//! Made-up chains in Firehose's forms, and a client of `sf.firehose.v2`.

mod chain;
mod client;
mod pipe;

pub use chain::*;
pub use client::*;
pub use pipe::Pipe;
