//! Makes the changes to the process's code that the tracer has planned.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::shm::{
    Header,
    hook::{Patch, TABLE_BYTES, action},
    stop,
};

use super::{
    process::{self, INHERITED},
    socket::Descriptor,
    sys,
};
use crate::arch::{nr, syscall};

/// Applies the patches of the tracer's last answer. No other thread may have run the code to patch.
pub fn apply(header: &Header) {
    match apply_all(header) {
        Ok(()) => INHERITED.code_id.store(header.code_id.load(Relaxed), Relaxed),
        Err(reason) => process::stop(reason),
    }
}

fn apply_all(header: &Header) -> Result<(), u64> {
    let (mut rest, mut memory, mut skips) = (&header.patches[..], None, false);
    while let Some(([first, second], after)) = rest.split_first_chunk() {
        let Patch { action, len, address } =
            bytemuck::cast([first.load(Relaxed), second.load(Relaxed)]);
        let Some((bytes, after)) = after.split_at_checked((len as usize).div_ceil(8)) else {
            break;
        };
        rest = after;
        let bytes = bytes.as_ptr().cast::<u8>();
        let is_there = || {
            // SAFETY: the tracer names code that is mapped, and `bytes` has `len` bytes.
            let is_same =
                |at| unsafe { (address as *const u8).add(at).read_volatile() == *bytes.add(at) };
            let last = address.wrapping_add(len.into()).wrapping_sub(1);
            sys::is_readable(address & !7)
                && sys::is_readable(last & !7)
                && (0..len as usize).all(is_same)
        };
        match action {
            _ if core::mem::take(&mut skips) => {}
            action::MAP => map_trampolines(address).ok_or(stop::NO_MEMORY)?,
            action::EXPECT if !is_there() => return Err(stop::CODE_DIFFERS),
            action::EXPECT => {}
            action::IF_UNCHANGED => skips = !is_there(),
            action::WRITE => {
                let fd = memory.get_or_insert_with(open_own_memory).0 as u64;
                // SAFETY: the call reads `len` bytes, and the tracer has planned what they replace.
                if unsafe { syscall(nr::PWRITE, [fd, bytes as u64, len.into(), address]) }
                    != len.into()
                {
                    return Err(stop::CODE_NOT_WRITABLE);
                }
            }
            _ => break,
        }
    }
    Ok(())
}

fn map_trampolines(address: u64) -> Option<()> {
    let flags = sys::MAP_PRIVATE_ANONYMOUS | sys::MAP_FIXED_NOREPLACE;
    // SAFETY: the flags keep it from replacing anything.
    (unsafe { sys::mmap(address, TABLE_BYTES, sys::READ | sys::EXECUTE, flags, -1) }? == address)
        .then_some(())
}

/// A write through this file needs no page to be writable and executable, which policies may forbid.
fn open_own_memory() -> Descriptor {
    const WRITE_ONLY_CLOEXEC: u64 = 0o2_000_001;
    let path = c"/proc/thread-self/mem".as_ptr() as u64;
    // SAFETY: the call reads the path.
    Descriptor(unsafe { syscall(nr::OPENAT, [sys::AT_FDCWD as u64, path, WRITE_ONLY_CLOEXEC]) })
}
