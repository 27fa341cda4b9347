//! Decides whether the gate may go on under a seccomp filter that the program is installing.

use tracer_common::{
    seccomp::{Instruction, MAX_INSTRUCTIONS, first_forbidden},
    shm::socket::option,
};

use super::{process, sys};
use crate::arch::nr;

/// Whether the `sock_fprog` at `address` lets all of the gate's system calls through. One that cannot
/// be read will be refused by the kernel.
pub fn allows_gate(address: u64) -> bool {
    if !sys::is_readable(address) || !sys::is_readable(address.wrapping_add(8)) {
        return true;
    }
    // SAFETY: both words can be read.
    let [len, start] = unsafe { (address as *const [u64; 2]).read_unaligned() };
    let len = usize::from(len as u16).min(MAX_INSTRUCTIONS);
    if !(0..len as u64)
        .step_by(256)
        .chain((len as u64).checked_sub(1))
        .all(|index| sys::is_readable(start.wrapping_add(8 * index)))
    {
        return true;
    }
    // SAFETY: every page of the program can be read.
    let instruction =
        |index: usize| unsafe { (start as *const Instruction).add(index).read_unaligned() };
    let calls =
        if process::has_option(option::ATTACHED) { nr::OF_ATTACHED } else { nr::OF_COMMAND };
    first_forbidden(len, instruction, calls).is_none()
}
