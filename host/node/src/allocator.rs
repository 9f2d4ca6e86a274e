//! The process's allocator.

use std::ffi::{c_int, c_long};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay` in `mimalloc.h`, which the crate does not export.
const PURGE_DELAY: c_int = 15;

// SAFETY: this is the function's signature in `mimalloc.h`. It checks the option's range, and only stores a number.
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn mi_option_set_default(option: c_int, value: c_long);
}

/// By default freed memory is kept for a second, in which a backfill frees as much as it ever holds.
pub fn return_memory_promptly() {
    mi_option_set_default(PURGE_DELAY, 100);
}
