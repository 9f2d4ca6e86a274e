//! The allocator: a bump arena in the module's initial memory, then the system's.
//!
//! An instance lives for one step. Most steps fit in the arena, and so never grow the memory,
//! which costs the host two system calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;

const ARENA_BYTES: usize = 1 << 20;

struct Arena {
    used: Cell<usize>,
    bytes: UnsafeCell<MaybeUninit<[u8; ARENA_BYTES]>>,
}

#[global_allocator]
static ARENA: Arena = Arena { used: Cell::new(0), bytes: UnsafeCell::new(MaybeUninit::zeroed()) };

// SAFETY: the sandbox has no threads.
unsafe impl Sync for Arena {}

impl Arena {
    #[inline]
    fn base(&self) -> *mut u8 {
        self.bytes.get().cast()
    }

    /// Where a block starts in the arena, or `None` if it is the system's.
    #[inline]
    fn offset(&self, block: *mut u8) -> Option<usize> {
        Some(block.addr().wrapping_sub(self.base().addr())).filter(|offset| *offset < ARENA_BYTES)
    }
}

// SAFETY: live blocks lie below `used`, and a new one is aligned and lies between `used` and the arena's end.
// Only the topmost block moves `used`. Blocks are never empty, so `offset` tells ours from the system's.
// Sizes are at most `isize::MAX`, so the sums cannot overflow.
unsafe impl GlobalAlloc for Arena {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let padding = (self.base().addr() + self.used.get()).wrapping_neg() & (layout.align() - 1);
        let start = self.used.get() + padding;
        if start + layout.size() > ARENA_BYTES {
            // SAFETY: the caller's promises pass on unchanged.
            return unsafe { System.alloc(layout) };
        }
        self.used.set(start + layout.size());
        self.base().wrapping_add(start)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match self.offset(block) {
            Some(start) if start + layout.size() == self.used.get() => self.used.set(start),
            Some(_) => {}
            // SAFETY: the block is not ours, so the system allocated it.
            None => unsafe { System.dealloc(block, layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let Some(start) = self.offset(block) else {
            // SAFETY: the block is not ours, so the system allocated it.
            return unsafe { System.realloc(block, layout, size) };
        };
        if start + layout.size() == self.used.get() && start + size <= ARENA_BYTES {
            self.used.set(start + size);
            return block;
        }
        if size <= layout.size() {
            return block;
        }
        // SAFETY: the caller promises that `size` suits the alignment. The new block is distinct and larger.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size());
            }
            moved
        }
    }
}
