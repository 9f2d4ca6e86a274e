//! The weir node and its command line.
//!
//! - `graph` runs the sources, plugins and sinks, and changes them.
//! - `server` offers that over gRPC, HTTP and the admin socket.
//! - `access`, `monitor`, `config` and `backup` are what running it in production takes.
//! - `cluster` has workers run a plugin's history.
//! - `cli` is the `weir` program: a node for `serve` and `run`, and otherwise a client of one.

mod access;
mod allocator;
mod backup;
mod cli;
mod cluster;
mod command;
mod compile;
mod config;
mod graph;
mod monitor;
mod push;
mod server;

pub use cli::{grammar, main};
