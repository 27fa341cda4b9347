//! System calls. They are made directly, so `errno` is left alone. A failure is a negative number.

use core::sync::atomic::AtomicU32;

use tracer_common::arch::OWN_MAPPING_FLAGS;

use crate::arch::{nr, syscall};

pub const EINTR: i64 = -4;
pub const EAGAIN: i64 = -11;
const EFAULT: i64 = -14;
const ESRCH: i64 = -3;

pub const READ: u64 = 1;
pub const READ_WRITE: u64 = 3;
pub const EXECUTE: u64 = 4;
pub const MAP_SHARED: u64 = 1;
pub const MAP_PRIVATE_ANONYMOUS: u64 = 0x22;
pub const MAP_FIXED: u64 = 0x10;
pub const MAP_FIXED_NOREPLACE: u64 = 0x10_0000;
pub const MADV_DONTFORK: u64 = 10;
pub const MADV_DOFORK: u64 = 11;
pub const MADV_NOHUGEPAGE: u64 = 15;
pub const MADV_DONTDUMP: u64 = 16;
pub const MADV_WIPEONFORK: u64 = 18;
pub const AT_FDCWD: i64 = -100;

pub fn getpid() -> u32 {
    // SAFETY: the call takes nothing.
    unsafe { syscall(nr::GETPID, []) as u32 }
}

pub fn gettid() -> u32 {
    // SAFETY: the call takes nothing.
    unsafe { syscall(nr::GETTID, []) as u32 }
}

pub fn is_thread_gone(pid: u32, tid: u32) -> bool {
    // SAFETY: signal zero is not sent.
    unsafe { syscall(nr::TGKILL, [pid.into(), tid.into(), 0]) == ESRCH }
}

/// The calling thread's name, padded with NULs.
pub fn thread_name() -> [u64; 2] {
    const PR_GET_NAME: u64 = 16;
    let mut name = [0; 2];
    // SAFETY: the call writes 16 bytes.
    unsafe { syscall(nr::PRCTL, [PR_GET_NAME, &raw mut name as u64]) };
    name
}

pub fn close(fd: i64) {
    // SAFETY: the gate closes only descriptors of its own.
    unsafe { syscall(nr::CLOSE, [fd as u64]) };
}

/// # Safety
/// With `MAP_FIXED`, nothing may depend on what is mapped at `address`.
pub unsafe fn mmap(address: u64, len: u64, protection: u64, flags: u64, fd: i64) -> Option<u64> {
    // SAFETY: the caller answers for a fixed mapping, and any other replaces nothing.
    let result = unsafe {
        syscall(nr::MMAP, [address, len, protection, flags | OWN_MAPPING_FLAGS, fd as u64, 0])
    };
    u64::try_from(result).ok()
}

pub fn map_anonymous(len: u64) -> Option<u64> {
    // SAFETY: the mapping is not fixed.
    unsafe { mmap(0, len, READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1) }
}

/// Maps a part of one of the tracer's files, and leaves it out of core dumps. Unless `replaced` is zero,
/// the part takes the place of the earlier one at that address, in one step.
pub fn map_shared(fd: i64, offset: u64, len: u64, protection: u64, replaced: u64) -> Option<u64> {
    let flags = MAP_SHARED | OWN_MAPPING_FLAGS | if replaced == 0 { 0 } else { MAP_FIXED };
    // SAFETY: what is replaced is a part of the same kind, whose users are prepared for any contents.
    let result =
        unsafe { syscall(nr::MMAP, [replaced, len, protection, flags, fd as u64, offset]) };
    let address = u64::try_from(result).ok()?;
    advise(address, len, MADV_DONTDUMP);
    Some(address)
}

/// # Safety
/// Nothing may use the memory afterwards.
pub unsafe fn munmap(address: u64, len: u64) {
    // SAFETY: the caller guarantees it.
    unsafe { syscall(nr::MUNMAP, [address, len]) };
}

/// Makes a mapping longer, and returns its new address.
///
/// # Safety
/// Nothing may use the old address afterwards.
pub unsafe fn grow_mapping(address: u64, len: u64, new_len: u64) -> Option<u64> {
    const MREMAP_MAYMOVE: u64 = 1;
    // SAFETY: the caller guarantees it.
    u64::try_from(unsafe { syscall(nr::MREMAP, [address, len, new_len, MREMAP_MAYMOVE]) }).ok()
}

pub fn advise(address: u64, len: u64, advice: u64) -> bool {
    // SAFETY: no advice of this module changes the memory of the calling process.
    unsafe { syscall(nr::MADVISE, [address, len, advice]) == 0 }
}

pub fn program_break() -> u64 {
    // SAFETY: with zero the call changes nothing.
    unsafe { syscall(nr::BRK, [0]) as u64 }
}

/// Whether the word at `address` can be read. The kernel reads a new signal mask before it checks
/// what to do with it, so with an invalid action the error tells.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: the call fails either way, and changes nothing.
    address != 0 && unsafe { syscall(nr::RT_SIGPROCMASK, [u64::MAX, address, 0, 8]) } != EFAULT
}

/// The soft limit on the process's address space.
pub fn address_space_limit() -> u64 {
    const RLIMIT_AS: u64 = 9;
    let mut limits = [u64::MAX; 2];
    // SAFETY: the call writes the two limits.
    unsafe { syscall(nr::GETRLIMIT, [RLIMIT_AS, &raw mut limits as u64]) };
    limits[0]
}

/// Whether `mlockall` has locked this page of a shared mapping. The kernel refuses to drop a locked
/// page, and any other is mapped again at its next use.
pub fn is_locked(shared_page: u64) -> bool {
    const MADV_DONTNEED: u64 = 4;
    !advise(shared_page, 1, MADV_DONTNEED)
}

/// The signals that are ignored by default and have no handler, as a mask.
fn ignored_signals() -> u64 {
    const CHILD_CONTINUE_URGENT_AND_WINDOW: [u64; 4] = [17, 18, 23, 28];
    const SIG_IGN: u64 = 1;
    let bit_if_ignored = |signal: u64| {
        let mut action = [u64::MAX; 4];
        // SAFETY: the call writes the kernel's `sigaction`, which begins with the handler.
        unsafe { syscall(nr::RT_SIGACTION, [signal, 0, &raw mut action as u64, 8]) };
        u64::from(action[0] <= SIG_IGN) << (signal - 1)
    };
    CHILD_CONTINUE_URGENT_AND_WINDOW.into_iter().map(bit_if_ignored).sum()
}

/// Runs `work` with signals blocked, so that no handler can enter the gate meanwhile.
///
/// Ignored signals stay as they are. The kernel does not discard a signal that its thread blocks, but
/// hands it to another thread, whose blocking call it would cut short.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    const SIG_BLOCK: u64 = 0;
    const SIG_SETMASK: u64 = 2;
    let (added, mut before) = (!ignored_signals(), 0u64);
    // SAFETY: the call reads one mask and writes the other.
    unsafe {
        syscall(nr::RT_SIGPROCMASK, [SIG_BLOCK, &raw const added as u64, &raw mut before as u64, 8])
    };
    let result = work();
    // SAFETY: the call reads the mask.
    unsafe { syscall(nr::RT_SIGPROCMASK, [SIG_SETMASK, &raw const before as u64, 0, 8]) };
    result
}

pub fn monotonic_nanos() -> u64 {
    const CLOCK_MONOTONIC: u64 = 1;
    let mut time = [0u64; 2];
    // SAFETY: the call writes a `timespec`.
    unsafe { syscall(nr::CLOCK_GETTIME, [CLOCK_MONOTONIC, &raw mut time as u64]) };
    time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1])
}

/// Sleeps while `word` holds `value`, for less than a second.
pub fn futex_wait(word: &AtomicU32, value: u32, nanos: u64) {
    let timeout = [0, nanos];
    // SAFETY: the call reads the word and the timeout.
    unsafe {
        syscall(nr::FUTEX, [word.as_ptr() as u64, 0, value.into(), &raw const timeout as u64])
    };
}

pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the call only uses the address.
    unsafe { syscall(nr::FUTEX, [word.as_ptr() as u64, 1, i32::MAX as u64]) };
}
