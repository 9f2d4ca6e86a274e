//! The Firehose family: formats, filters and the archive in process; sources and the server on the real binary.

mod archive;
mod filters;
mod formats;
mod golden;
mod live;
mod server;
mod sources;
mod upstream;
