//! Starts the gate: in a new program before any of its own code runs, or in a running process.

use core::sync::atomic::Ordering::{Relaxed, Release};

use tracer_common::shm::{socket::Setup, stop};

use super::{
    connect,
    environment::{Environment, bytes_of},
    process::{self, INHERITED, OWN},
    socket::{Descriptor, Socket},
    sys, threads,
};

/// The library's constructor. The library is linked with `-z initfirst`, so glibc runs this before
/// every other constructor, and before it has set `environ`. musl sets `environ` and passes nothing.
///
/// # Safety
/// Only the loader may call this.
pub unsafe extern "C" fn preloaded(environ: *mut *mut u8, argument: *mut *mut u8, dynamic: u64) {
    let environment = Environment(if environ.is_null() { argument } else { environ });
    // SAFETY: the loader passes the environment on the stack.
    let Some([library, socket]) = (unsafe { environment.remove_gate() }) else { return };
    // SAFETY: as above. `dynamic` is our own dynamic section.
    let stack_top = unsafe {
        hide_from_loader(environment, dynamic);
        environment.stack_top()
    };
    drop(Descriptor(library));
    INHERITED.has_thread_pointer.store(true, Relaxed);
    sys::without_signals(|| connect::after_exec(Socket(Descriptor(socket)), stack_top));
}

/// For a static program, into which the tracer has mapped the gate.
pub extern "C" fn injected(socket: i64, stack_top: u64) {
    sys::without_signals(|| connect::after_exec(Socket(Descriptor(socket)), stack_top));
}

/// For a running process, in the thread that serves the request page. Other threads may still be inside the
/// gate from an earlier trace.
pub extern "C" fn attached(fd: i64, setup: &Setup, stack_top: u64) -> i64 {
    let started = OWN.lock.hold(|| {
        process::stop(stop::TAKEN_OVER);
        process::adopt_trace(*setup, fd, fd)?;
        threads::adopt_earlier(process::adopt_file(fd, setup.seed)?);
        INHERITED.main_stack_top.store(stack_top, Relaxed);
        INHERITED.has_thread_pointer.store(true, Relaxed);
        INHERITED.is_on.store(true, Release);
        Some(())
    });
    started.map_or(-1, |()| 0)
}

/// The public part of the loader's `link_map`.
#[repr(C)]
struct LinkMap {
    base: u64,
    name: *mut u8,
    dynamic: u64,
    next: *const LinkMap,
}

/// Empties our name in the loader's list of libraries. Its path names a descriptor that the program
/// will reuse, and debuggers and crash handlers open what they find there. They skip an empty name, and
/// so does AddressSanitizer's check that it is the first library.
///
/// # Safety
/// `environment` must be the one on the stack, which the auxiliary vector follows.
unsafe fn hide_from_loader(environment: Environment, own_dynamic: u64) -> Option<()> {
    const AT_PHDR: u64 = 3;
    const AT_PHNUM: u64 = 5;
    const PT_DYNAMIC: u32 = 2;
    const PT_PHDR: u32 = 6;
    const DT_DEBUG: u64 = 21;
    // SAFETY: these are the structures that the kernel and the loader have set up for the program.
    unsafe {
        let value = |list: *const [u64; 2], key| {
            let entries = (0..).map(|index| *list.add(index)).take_while(|&[found, _]| found != 0);
            entries.filter(|&[found, _]| found == key).map(|[_, value]| value).next()
        };
        let auxiliary = environment.0.add(environment.len() + 1).cast_const().cast();
        let (headers, count) = (value(auxiliary, AT_PHDR)?, value(auxiliary, AT_PHNUM)?);
        let address_of = |kind| {
            let mut all = (0..count as usize).map(|index| *(headers as *const [u64; 7]).add(index));
            all.find(|header| header[0] as u32 == kind).map(|header| header[2])
        };
        let dynamic =
            headers.wrapping_sub(address_of(PT_PHDR)?).wrapping_add(address_of(PT_DYNAMIC)?);
        let debug = value(dynamic as *const _, DT_DEBUG).filter(|&address| address != 0)?;
        let mut library = (*(debug as *const *const LinkMap).add(1)).as_ref()?;
        while library.dynamic != own_dynamic {
            library = library.next.as_ref()?;
        }
        (!bytes_of(library.name).is_empty()).then(|| library.name.write(0))?;
        // A debugger has read the list already, and reads it again at its breakpoint on `r_brk`.
        (*(debug as *const Option<extern "C" fn()>).add(2)).map(|list_changed| list_changed())
    }
}
