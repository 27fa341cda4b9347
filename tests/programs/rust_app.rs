//! A Rust program that leaks 100 blocks of 333 bytes, on the system allocator or on jemalloc.

use std::{collections::BTreeMap, hint::black_box};

/// Calls jemalloc as the `tikv-jemallocator` crate does.
#[cfg(jemalloc)]
mod jemalloc {
    use std::alloc::{GlobalAlloc, Layout};

    unsafe extern "C" {
        fn _rjem_mallocx(size: usize, flags: i32) -> *mut u8;
        fn _rjem_rallocx(block: *mut u8, size: usize, flags: i32) -> *mut u8;
        fn _rjem_sdallocx(block: *mut u8, size: usize, flags: i32);
    }

    struct Jemalloc;

    #[global_allocator]
    static ALLOCATOR: Jemalloc = Jemalloc;

    fn flags(layout: Layout) -> i32 {
        layout.align().trailing_zeros() as i32
    }

    unsafe impl GlobalAlloc for Jemalloc {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            unsafe { _rjem_mallocx(layout.size(), flags(layout)) }
        }
        unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            unsafe { _rjem_rallocx(block, size, flags(layout)) }
        }
        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            unsafe { _rjem_sdallocx(block, layout.size(), flags(layout)) }
        }
    }
}

mod cache {
    #[inline(never)]
    pub fn remember() {
        std::hint::black_box(Vec::<u8>::with_capacity(333).leak());
    }
}

fn main() {
    (0..100).for_each(|_| cache::remember());
    let words: BTreeMap<_, _> = (0..20_000).map(|at| (at, format!("{at:0>40}"))).collect();
    black_box(words);
}
