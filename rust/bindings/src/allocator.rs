//! The system's allocator, with a request for huge pages on large blocks, as NumPy makes.
//!
//! Walking a large graph is mostly page faults and misses of the address cache otherwise.

use std::alloc::{GlobalAlloc, Layout, System};

struct HugePages;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

fn advise(block: *mut u8, size: usize) -> *mut u8 {
    const PAGE: usize = 4096;
    if size >= 3 << 20 && !block.is_null() {
        // Whole pages, so that the block stays one mapping and can grow in place.
        let lead = block.addr() % PAGE;
        // SAFETY: the pages are mapped, as they hold the block, and the advice changes no byte.
        unsafe { libc::madvise(block.wrapping_sub(lead).cast(), lead + size, libc::MADV_HUGEPAGE) };
    }
    block
}

/// glibc keeps freed blocks of up to 32 MiB, so a search's tables would stay beside the checker's.
fn give_back(block: *mut u8, size: usize) {
    /// A multiple of any system's page, so that no page that a neighbour shares is dropped.
    const PAGES: usize = 1 << 20;
    if size >= 12 << 20 {
        let lead = block.addr().next_multiple_of(PAGES) - block.addr();
        let length = (size - lead) / PAGES * PAGES;
        // SAFETY: these pages lie within the block, whose bytes are never read again.
        unsafe { libc::madvise(block.wrapping_add(lead).cast(), length, libc::MADV_DONTNEED) };
    }
}

// SAFETY: each method passes its caller's guarantees on to the system's allocator.
unsafe impl GlobalAlloc for HugePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        advise(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        advise(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        advise(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        give_back(block, layout.size());
        unsafe { System.dealloc(block, layout) }
    }
}
