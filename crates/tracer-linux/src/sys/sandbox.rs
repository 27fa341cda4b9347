//! A sandbox in which a process can read only the files whose descriptors its parent passes to it.
//!
//! blazesym, which runs in the sandbox, opens files by path, including paths that it finds inside
//! other files. Those system calls are therefore trapped, and emulated with the passed descriptors.

use std::{
    ffi::{CStr, c_int, c_void},
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
    },
};
use seccompiler::SeccompAction::{self, Allow, Trap};

use super::{check, seccomp::Filter};
use crate::arch::{PATH_SYSCALLS, TrappedSyscall};

/// The path that opens the first passed file. Any path without this prefix opens the second.
pub const MAIN_FILE: &str = "/passed-file";
pub const SECOND_FILE: &str = "/second-file";

/// The passed descriptors, or -1. They are global because a signal handler reads them.
static FILES: [AtomicI32; 2] = [AtomicI32::new(-1), AtomicI32::new(-1)];

const ALLOWED: &[libc::c_long] = &[
    libc::SYS_brk,
    libc::SYS_close,
    libc::SYS_dup,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_lseek,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_read,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_rt_sigreturn,
    libc::SYS_sendto,
];

/// Confines this process, which must be single-threaded, and has it killed when the thread that
/// started it exits. Returns standard input, which must be a socket to the parent.
pub fn enter() -> io::Result<UnixStream> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let action = |handler| SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: no descriptor is owned yet, and `emulate_path_syscall` makes only plain system calls.
    // Rust's fault handlers are removed because they need a system call that the filter refuses.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        sigaction(Signal::SIGSEGV, &action(SigHandler::SigDfl))?;
        sigaction(Signal::SIGBUS, &action(SigHandler::SigDfl))?;
        sigaction(Signal::SIGSYS, &action(SigHandler::SigAction(emulate_path_syscall)))?;
    }
    // A signal sent to the whole service is meant for the parent, which still needs this process to
    // write its report.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGSYS);
    blocked.thread_set_mask()?;
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    // A filter has only two outcomes, so two are stacked, and the kernel applies the stricter result.
    // The allowlist comes last because it forbids installing another filter.
    let refuse = SeccompAction::Errno(libc::ENOENT as u32);
    let trap_paths = Filter::new(PATH_SYSCALLS, Trap, Allow)?;
    let allowlist = Filter::new(&[ALLOWED, PATH_SYSCALLS].concat(), Allow, refuse)?;
    trap_paths.install().and_then(|()| allowlist.install()).map_err(io::Error::other)?;
    Ok(socket.into())
}

/// The descriptor that a path stands for.
fn descriptor_for(path: &[u8]) -> Option<RawFd> {
    let which = match path.strip_prefix(MAIN_FILE.as_bytes()) {
        Some(rest) => rest.is_empty().then_some(0)?,
        None => 1,
    };
    Some(FILES[which].load(Relaxed)).filter(|&fd| fd >= 0)
}

/// The `SIGSYS` handler.
extern "C" fn emulate_path_syscall(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes the context of the trapped call. Its pointers are used as the call
    // itself would have used them, and all zeros is a valid `stat` and `statx`.
    unsafe {
        let TrappedSyscall { number, arguments: [directory, path, third, _, fifth], result } =
            TrappedSyscall::from_context(&mut *context.cast());
        let fd = match (path != 0).then(|| CStr::from_ptr(path as _).to_bytes()) {
            None => Err(libc::EFAULT),
            Some(b"") => Ok(directory as RawFd),
            Some(path) => descriptor_for(path).ok_or(libc::ENOENT),
        };
        let outcome = fd.and_then(|fd| {
            let outcome = match number {
                libc::SYS_openat => libc::syscall(libc::SYS_dup, fd),
                libc::SYS_newfstatat => libc::syscall(libc::SYS_fstat, fd, third),
                _ => statx(fd, &mut *(fifth as *mut _)),
            };
            if outcome < 0 { Err(Errno::last_raw()) } else { Ok(outcome) }
        });
        *result = outcome.unwrap_or_else(|error| -i64::from(error));
    }
    Errno::set_raw(errno);
}

/// The kernel's `struct statx`, with only a file's type and size named. By default the libc crate
/// does not define it for musl.
#[repr(C)]
struct Statx {
    mask: u32,
    _unused: [u32; 6],
    mode: u16,
    inode: u64,
    size: u64,
    _rest: [u64; 26],
}

fn statx(fd: RawFd, into: &mut Statx) -> i64 {
    // SAFETY: all zeros is a valid value of both types, and the call writes only `stat`.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        let outcome = libc::syscall(libc::SYS_fstat, fd, &raw mut stat);
        let (mode, inode, size) = (stat.st_mode as u16, stat.st_ino, stat.st_size as u64);
        const TYPE_MODE_INODE_SIZE: u32 = 0x303;
        *into = Statx { mask: TYPE_MODE_INODE_SIZE, mode, inode, size, ..std::mem::zeroed() };
        outcome
    }
}

/// Passes one or two files to the sandboxed process. They replace the files passed earlier.
pub fn send_files(socket: &UnixStream, files: &[RawFd]) -> io::Result<()> {
    let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(files)]);
    Ok(sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)?)
}

/// Waits for the next files from the parent. Returns false once the parent has closed the socket.
pub fn receive_files(socket: &UnixStream) -> io::Result<bool> {
    let (mut byte, mut control) = ([0], nix::cmsg_space!([RawFd; 2]));
    let mut byte = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut byte, Some(&mut control), MsgFlags::empty())?;
    let mut files = message.cmsgs()?.flat_map(|control| match control {
        ControlMessageOwned::ScmRights(files) => files,
        _ => Vec::new(),
    });
    for slot in &FILES {
        // SAFETY: the slot owns the descriptor. Emulated `open` calls return duplicates.
        unsafe { libc::close(slot.swap(files.next().unwrap_or(-1), Relaxed)) };
    }
    Ok(message.bytes > 0)
}

/// Sets how much private memory a child may have.
pub fn limit_memory(child: u32, bytes: u64) -> io::Result<()> {
    let (pid, mut limit) = (child as libc::pid_t, libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    // SAFETY: the calls read or write only `limit`.
    unsafe {
        check(libc::prlimit(pid, libc::RLIMIT_DATA, std::ptr::null(), &mut limit))?;
        limit.rlim_cur = bytes.min(limit.rlim_max);
        check(libc::prlimit(pid, libc::RLIMIT_DATA, &limit, std::ptr::null_mut())).map(drop)
    }
}
