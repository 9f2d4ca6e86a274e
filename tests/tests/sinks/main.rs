//! The sinks against real servers: each fault by itself, and then one suite for all on the real binary.

mod commands;
mod conformance;
mod driver;
mod feed;
mod http;
mod mongo;
mod nats;
mod parquet;
mod postgres;
mod simulation;
