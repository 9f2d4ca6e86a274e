//! The host's functions: imports on wasm, and elsewhere an in-memory host for tests.

#[cfg(target_family = "wasm")]
mod arena;
#[cfg(not(target_family = "wasm"))]
pub(crate) mod native;

#[cfg(not(target_family = "wasm"))]
pub(crate) use native::{add, call, delete, get, params, scan, set, write};

#[cfg(target_family = "wasm")]
pub(crate) use crate::internal::bindings::weir::plugin::{
    config::params,
    eth_call::call,
    log::write,
    state::{add, delete, get, scan, set},
};
pub(crate) use crate::internal::bindings::weir::plugin::{eth_call::Request, log::Level};
