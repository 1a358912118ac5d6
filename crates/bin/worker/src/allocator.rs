//! mimalloc, with the C library's allocator for middling blocks once memory is short.
//!
//! mimalloc keeps those in pages of up to 4 MB that belong to one thread, and frees a page only when
//! that thread finds it empty. With many threads, that can be more than the memory limit. The C
//! library is slower, but any thread can make it return what is free.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ffi::c_void,
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use mimalloc::MiMalloc;

/// mimalloc gives a larger block a page of its own.
const MIDDLING_BYTES: RangeInclusive<usize> = 4 << 10..=512 << 10;

static IS_SHORT: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn mi_is_in_heap_region(block: *const c_void) -> bool;
}

pub(crate) fn set_short_of_memory(is_short: bool) {
    IS_SHORT.store(is_short, Relaxed);
}

pub struct Allocator;

#[inline]
fn goes_to_system(bytes: usize) -> bool {
    MIDDLING_BYTES.contains(&bytes) && IS_SHORT.load(Relaxed)
}

#[inline]
fn is_from_system(block: *mut u8, layout: Layout) -> bool {
    MIDDLING_BYTES.contains(&layout.size()) && !mi_is_in_heap_region(block.cast())
}

// SAFETY: each block goes back to the allocator that it came from, which only mimalloc's map of
// its own pages can tell. A block of the C library always has a middling size.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that both allocators ask for.
        unsafe {
            if goes_to_system(layout.size()) {
                System.alloc(layout)
            } else {
                MiMalloc.alloc(layout)
            }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that both allocators ask for.
        unsafe {
            match goes_to_system(layout.size()) {
                true => System.alloc_zeroed(layout),
                false => MiMalloc.alloc_zeroed(layout),
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are those that both allocators ask for.
        unsafe {
            match is_from_system(block, layout) {
                true => System.dealloc(block, layout),
                false => MiMalloc.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's promises are those that both allocators ask for.
        unsafe {
            match (is_from_system(block, layout), goes_to_system(bytes)) {
                (false, false) => MiMalloc.realloc(block, layout, bytes),
                (true, true) => System.realloc(block, layout, bytes),
                _ => {
                    let moved =
                        self.alloc(Layout::from_size_align_unchecked(bytes, layout.align()));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, layout.size().min(bytes));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}
