//! Start-up under `LD_PRELOAD`: finding the allocator that the program would have used.

use core::{
    ffi::{c_char, c_void},
    sync::atomic::{AtomicBool, Ordering},
};

use tracer_common::gate::{FRONTS, fronts};

use crate::{MEMORY, x86_64 as arch};

const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> u64;
    safe fn dlerror() -> *const c_char;
}

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    // Memory that is touched here and there must not come in huge pages.
    arch::forbid_huge_pages(&MEMORY);
    bind();
}

/// Also called by the first allocation, which can come before our constructor, but not after a
/// second thread: making one allocates. A call from inside `dlsym` fails, which it allows for.
pub extern "C" fn bind() {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Ordering::Relaxed) {
        return;
    }
    let control = &MEMORY.control;
    control.next.iter().for_each(|next| next.store(fail as *const () as u64, Ordering::Relaxed));
    control.fronts.store(fronts::DORMANT, Ordering::Release);
    for (name, next) in FRONTS.iter().zip(&control.next) {
        // SAFETY: the name ends with a NUL.
        match unsafe { dlsym(RTLD_NEXT, name.as_ptr()) } {
            // The program must not find an error of ours there.
            0 => _ = dlerror(),
            function => next.store(function, Ordering::Release),
        }
    }
    control.bound.store(1, Ordering::Release);
}

extern "C" fn fail() -> u64 {
    0
}
