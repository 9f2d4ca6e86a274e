//! The byte layouts that cross between weir and its plugins.
//!
//! Host and SDK both build on this crate, so each layout is written once.

pub mod evm;
pub mod int;
pub mod wire;
