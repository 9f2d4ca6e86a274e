//! The process's allocator: mimalloc for small blocks, and one heap of the C library for large ones.
//!
//! mimalloc keeps pages for each size and thread. Buffers of every size pass between all of weir's threads, so those
//! pages add up to several times what is in use, or else are given back and faulted in again, over and over.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use mimalloc::MiMalloc;

const LARGE_BYTES: usize = 8 << 10;

struct BySize;

#[global_allocator]
static ALLOCATOR: BySize = BySize;

#[inline]
fn is_large(size: usize) -> bool {
    size > LARGE_BYTES
}

// SAFETY: a block's size decides which of two sound allocators owns it, and callers pass that size with each call.
// The callers' promises pass on unchanged.
unsafe impl GlobalAlloc for BySize {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { if is_large(layout.size()) { System.alloc(layout) } else { MiMalloc.alloc(layout) } }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { if is_large(layout.size()) { System.alloc_zeroed(layout) } else { MiMalloc.alloc_zeroed(layout) } }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { if is_large(layout.size()) { System.dealloc(block, layout) } else { MiMalloc.dealloc(block, layout) } }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        match (is_large(layout.size()), is_large(size)) {
            (true, true) => unsafe { System.realloc(block, layout, size) },
            (false, false) => unsafe { MiMalloc.realloc(block, layout, size) },
            // SAFETY: the caller promises that `size` suits the alignment. The two blocks are distinct, and each
            // holds the bytes that are copied. On failure the old one stays as it is.
            _ => unsafe {
                let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                }
                moved
            },
        }
    }
}

#[cfg(target_env = "gnu")]
mod glibc {
    use std::ffi::c_int;

    // From `malloc.h`.
    pub const TRIM_THRESHOLD: c_int = -1;
    pub const MMAP_THRESHOLD: c_int = -3;
    pub const ARENA_MAX: c_int = -8;

    // SAFETY: these are their signatures in `malloc.h`. Both lock the heap, take no pointer and accept any number.
    unsafe extern "C" {
        pub safe fn mallopt(option: c_int, value: c_int) -> c_int;
        pub safe fn malloc_trim(kept: usize) -> c_int;
    }
}

/// Makes all threads share one heap, which keeps what they free. Call it before any thread starts.
pub fn set_up() {
    #[cfg(target_env = "gnu")]
    for (option, value) in [(glibc::ARENA_MAX, 1), (glibc::MMAP_THRESHOLD, 8 << 20), (glibc::TRIM_THRESHOLD, 64 << 20)]
    {
        glibc::mallopt(option, value);
    }
}

/// Gives the heap's free pages back to the system.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    glibc::malloc_trim(0);
}
