//! A process that can read only the files that it is lent, and can reach nothing else.
//!
//! The library that runs in it opens files by path, also paths that it finds inside other files. So
//! those calls are trapped, and answered from the descriptors that were lent.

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

use super::{check, seccomp::Filter, x86_64};

/// Names the first file that was lent. Every path that does not begin so names the second.
pub const FIRST: &str = "/lent";

static LENT: [AtomicI32; 2] = [AtomicI32::new(-1), AtomicI32::new(-1)];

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

/// Confines this process, which must have one thread, and ends it with the thread that started it.
/// Returns its standard input, which must be the lender's socket.
pub fn enter() -> io::Result<UnixStream> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let action = |handler| SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: nothing of ours is open yet, and `answer` makes only plain system calls. Rust's handler
    // of faults would need a call that is refused.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        sigaction(Signal::SIGSEGV, &action(SigHandler::SigDfl))?;
        sigaction(Signal::SIGBUS, &action(SigHandler::SigDfl))?;
        sigaction(Signal::SIGSYS, &action(SigHandler::SigAction(answer)))?;
    }
    // A signal to the whole service is for our parent, which still needs us for its report.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGSYS);
    blocked.thread_set_mask()?;
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    let rules = [(libc::SECCOMP_RET_ALLOW, ALLOWED), (libc::SECCOMP_RET_TRAP, x86_64::BY_PATH)];
    Filter::new(&rules, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32).install()?;
    Ok(socket.into())
}

/// The descriptor that a path stands for.
fn lent(path: &[u8]) -> Option<RawFd> {
    let which = match path.strip_prefix(FIRST.as_bytes()) {
        Some(rest) => rest.is_empty().then_some(0)?,
        None => 1,
    };
    Some(LENT[which].load(Relaxed)).filter(|&fd| fd >= 0)
}

extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes the context of the trapped call. Its pointers are used as the call
    // itself would have used them, and all zeros is a valid `stat` and `statx`.
    unsafe {
        let (call, [folder, path, third, _, fifth], result) = x86_64::trapped(&mut *context.cast());
        let fd = match (path != 0).then(|| CStr::from_ptr(path as _).to_bytes()) {
            None => Err(libc::EFAULT),
            Some(b"") => Ok(folder as RawFd),
            Some(path) => lent(path).ok_or(libc::ENOENT),
        };
        let done = fd.and_then(|fd| {
            let done = match call {
                libc::SYS_openat => libc::syscall(libc::SYS_dup, fd),
                libc::SYS_newfstatat => libc::syscall(libc::SYS_fstat, fd, third),
                _ => statx(fd, &mut *(fifth as *mut _)),
            };
            if done < 0 { Err(Errno::last_raw()) } else { Ok(done) }
        });
        *result = done.unwrap_or_else(|error| -i64::from(error));
    }
    Errno::set_raw(errno);
}

/// The kernel's `struct statx`, as far as a file's kind and size.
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
        let done = libc::syscall(libc::SYS_fstat, fd, &raw mut stat);
        let (mode, inode, size) = (stat.st_mode as u16, stat.st_ino, stat.st_size as u64);
        const TYPE_MODE_INODE_SIZE: u32 = 0x303;
        *into = Statx { mask: TYPE_MODE_INODE_SIZE, mode, inode, size, ..std::mem::zeroed() };
        done
    }
}

/// Lends one file or two to the process at the other end, in place of those before.
pub fn lend(socket: &UnixStream, files: &[RawFd]) -> io::Result<()> {
    let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(files)]);
    Ok(sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)?)
}

/// Waits for the next files. Returns false once the lender has gone.
pub fn borrow(socket: &UnixStream) -> io::Result<bool> {
    let (mut byte, mut room) = ([0], nix::cmsg_space!([RawFd; 2]));
    let mut byte = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut byte, Some(&mut room), MsgFlags::empty())?;
    let mut files = message.cmsgs()?.flat_map(|it| match it {
        ControlMessageOwned::ScmRights(files) => files,
        _ => Vec::new(),
    });
    for slot in &LENT {
        // SAFETY: only its slot holds the descriptor. Others have copies of it.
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
