//! The hook on `exec`, which carries the gate into the next program whatever its environment is.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::{
    arch::MIN_PAGE_SIZE,
    shm::{
        hook::kind,
        socket::{ExecPlan, method, request},
    },
};

use super::{Arguments, Next};
use crate::{
    arch::{Call, nr, syscall},
    environment::{Environment, Text, bytes_of},
    process,
    socket::{Descriptor, Received, Socket},
    sys,
    thread::Thread,
    threads,
};

const EXECUTABLE: u64 = 1;
const READABLE: u64 = 4;

pub fn exec(call: &mut Call, kind: u32, arguments: Arguments) -> Option<Next> {
    let (folder, path, environment_index) = match kind {
        kind::EXECVE => (sys::AT_FDCWD, arguments.get(call, 0), 2),
        kind::EXECVEAT => (arguments.get(call, 0) as i32 as i64, arguments.get(call, 1), 3),
        _ => (arguments.get(call, 0) as i32 as i64, c"".as_ptr() as u64, 2),
    };
    let environment = Environment(arguments.get(call, environment_index) as *mut _);
    // Most attempts of a search along PATH find no file, and need not be told to the tracer.
    let is_missing =
        matches!(access(folder, path, EXECUTABLE), NO_FILE | BAD_ADDRESS) && kind == kind::EXECVE;
    // SAFETY: `exec` needs a valid environment too.
    if is_missing || !sys::is_readable(path & !7) || unsafe { environment.has_gate() } {
        return Some(Next::Continue);
    }
    let thread = threads::current()?;
    // SAFETY: `exec` needs the path to be a string too.
    let Some((socket, plan)) =
        sys::without_signals(|| ask(folder, unsafe { bytes_of(path as *const u8) }))
    else {
        process::header()?.untraced_children.fetch_add(1, Relaxed);
        return Some(Next::Continue);
    };
    let Received { message: ExecPlan { method, .. }, descriptors: [library, ..] } = plan;
    let with_gate =
        (method == method::PRELOAD).then(|| preloading(thread, environment, &library, &socket));
    let with_gate = with_gate.flatten();
    if with_gate.is_some() || method == method::INJECT {
        socket.0.keep_across_exec();
    }
    if let Some(with_gate) = with_gate {
        library.keep_across_exec();
        call.set_argument(arguments.first + environment_index, with_gate.0 as u64);
        // SAFETY: the function gets its arguments, with another valid environment.
        unsafe { call.forward() };
        call.set_argument(arguments.first + environment_index, environment.0 as u64);
        // Only libc knows the error. It may be our own entries that made the environment too large, so
        // the call is made again without them. Any other failure simply recurs.
        library.close_at_exec();
        socket.0.close_at_exec();
    }
    // SAFETY: the function gets the arguments that it was called with.
    unsafe { call.forward_and_keep_result() };
    socket.send(request::EXEC_FAILED, 0, &[]);
    Some(Next::Return)
}

const NO_FILE: i64 = -2;
const BAD_ADDRESS: i64 = -14;

fn access(folder: i64, path: u64, mode: u64) -> i64 {
    // SAFETY: the kernel checks the path's address.
    unsafe { syscall(nr::FACCESSAT, [folder as u64, path, mode]) }
}

fn ask(folder: i64, path: &[u8]) -> Option<(Socket, Received<ExecPlan>)> {
    let socket = Socket::connect()?;
    socket.send(request::EXEC, folder, path)?;
    let plan = socket.receive::<ExecPlan>()?;
    (plan.message.secret == process::setup().tracer_secret).then_some((socket, plan))
}

/// The environment that preloads the gate, unless the loader would fail to open it and complain.
fn preloading(
    thread: &Thread,
    environment: Environment,
    library: &Descriptor,
    socket: &Socket,
) -> Option<Environment> {
    let (pid, library) = (own_pid_in_proc()?, u32::try_from(library.0).ok()?);
    let mut path = [0u8; 48];
    // SAFETY: the buffer is large enough.
    unsafe { Text(path.as_mut_ptr()).library_path(pid, library) };
    // A process that has changed its user cannot see its own descriptors until the `exec`.
    const NO_PERMISSION: i64 = -13;
    matches!(access(sys::AT_FDCWD, path.as_ptr() as u64, READABLE), 0 | NO_PERMISSION)
        .then_some(())?;
    // SAFETY: `exec` needs a valid environment too.
    let needed = (unsafe { environment.bytes_with_gate() } as u64).next_multiple_of(MIN_PAGE_SIZE);
    let [mut buffer, len] = thread.environment_buffer.get();
    if len < needed {
        // SAFETY: only this function uses the buffer. Unmapping nothing fails harmlessly.
        unsafe { sys::munmap(buffer, len) };
        thread.environment_buffer.set([0; 2]);
        buffer = sys::map_anonymous(needed)?;
        thread.environment_buffer.set([buffer, needed]);
    }
    // SAFETY: the buffer has the size that was asked for.
    Some(unsafe { environment.with_gate(buffer as *mut u8, pid, library, socket.0.0 as u32) })
}

/// Our pid as the mounted `/proc` knows it, which may be that of another pid namespace.
fn own_pid_in_proc() -> Option<u32> {
    let mut digits = [0u8; 10];
    let (path, buffer) = (c"/proc/self".as_ptr() as u64, digits.as_mut_ptr() as u64);
    // SAFETY: the call writes at most the buffer's length.
    let len = unsafe { syscall(nr::READLINKAT, [sys::AT_FDCWD as u64, path, buffer, 10]) };
    let digits = digits.get(..usize::try_from(len).ok()?)?;
    Some(
        digits
            .iter()
            .fold(0u32, |sum, &digit| sum.wrapping_mul(10).wrapping_add((digit % 16).into())),
    )
}
