//! Records the Python frames of the current thread.

use tracer_common::{
    arch::is_thread_of,
    event::{PythonStack, flag, kind},
    python::Memory,
    state::Thread,
};

use crate::{
    kernel::{Task, read, read_user},
    maps::{EVENTS, INTERPRETERS, config},
    ring::{QUIET, has_room, header},
};

/// Python lists its newest threads first. Those beyond this many get native stacks.
const MAX_THREADS: usize = 256;

struct User;

impl Memory for User {
    #[inline(always)]
    fn word(&self, address: u64) -> u64 {
        read_user(address)
    }

    /// The kernel's helper needs no alignment.
    #[inline(always)]
    fn field(&self, object: u64, offset: u32) -> u64 {
        read_user(object.wrapping_add(offset.into()))
    }
}

/// Returns the flag for the event whose stack has this `tag`.
#[inline(never)]
pub fn record(thread: &Thread, tag: u32) -> u16 {
    // SAFETY: an element's memory stays valid while the program runs, even if it is deleted.
    let Some(interpreter) = (unsafe { INTERPRETERS.get(thread.process) }) else { return 0 };
    let pointer: u64 = read(Task::current().0, config!(offsets.task_thread_pointer));
    let frame = interpreter.find_frame(&User, MAX_THREADS, |id| is_thread_of(id, pointer));
    if frame == 0 || !has_room() {
        return 0;
    }
    let Some(mut entry) = EVENTS.reserve::<PythonStack>(0) else { return 0 };
    // SAFETY: the record is plain integers, and ring memory is never uninitialised.
    let event = unsafe { entry.assume_init_mut() };
    (event.header, event.tag) = (header(kind::PYTHON_STACK, 0, thread.serial), tag);
    event.count = interpreter.layout.walk(&User, frame, &mut event.frames) as u32;
    entry.submit(QUIET);
    flag::HAS_PYTHON
}
