//! Start-up under `LD_PRELOAD`: finds the allocator that the program would have used without the
//! gate.

use core::{
    ffi::{c_char, c_void},
    sync::atomic::{AtomicBool, Ordering},
};

use tracer_common::gate::{INTERPOSERS, interposer_state};

use crate::{MEMORY, arch};

const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> u64;
    safe fn dlerror() -> *const c_char;
}

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    // The gate touches its memory sparsely, so huge pages would waste most of theirs.
    arch::forbid_huge_pages(&MEMORY);
    bind();
}

/// Looks up the function to which each interposer forwards.
///
/// The first allocation also calls this, because it can come before our constructor. There is no
/// second thread yet, since creating a thread allocates. An allocation from inside `dlsym` returns
/// null, which `dlsym` tolerates.
pub extern "C" fn bind() {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Ordering::Relaxed) {
        return;
    }
    let control = &MEMORY.control;
    control.next.iter().for_each(|next| next.store(fail as *const () as u64, Ordering::Relaxed));
    control.interposers.store(interposer_state::DORMANT, Ordering::Release);
    for (name, next) in INTERPOSERS.iter().zip(&control.next) {
        // SAFETY: the name ends with a NUL.
        match unsafe { dlsym(RTLD_NEXT, name.as_ptr()) } {
            // Clear the error, so that the program's own `dlerror` does not return it.
            0 => _ = dlerror(),
            function => next.store(function, Ordering::Release),
        }
    }
    control.bound.store(1, Ordering::Release);
}

extern "C" fn fail() -> u64 {
    0
}
