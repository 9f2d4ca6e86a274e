//! Sources: what writes the streams that everything else derives from.
//!
//! The node calls [`prepare`] once, creates the stream, and then calls [`run`] at every start.
//! A source's specs become feeds, which race into one [fork tree](weir_chain::follow).

mod config;
mod demo;
mod evm_rpc;
mod feeds;
mod history;
mod node;
mod phase;
mod source;

pub use config::{Detail, SourceConfig, SourceOptions, StartBlock};
pub use evm_rpc::{EthCaller, RANGE_JOB, RangeWorker};
pub use feeds::check_specs;
pub use source::{
    Context, check_queue, describe, eth_caller, folder, prepare, rewind, run, stream_for, supports_logs_detail,
};
