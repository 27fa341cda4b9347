//! What depends on aarch64.

use crate::image::Window;

pub const NAME: &str = "aarch64";

pub const RED_ZONE: u64 = 0;
/// `x19` to `x29`
pub const CALLEE_SAVED_REGISTERS: u64 = 11;
/// 31 general registers, and 32 vector registers that are mostly not in use.
pub const ALL_REGISTERS: u64 = 64;

/// All of the thread's static variables lie in between.
pub const MAX_ABOVE_THREAD_BLOCK: u64 = 16 << 20;
pub const THREAD_LOCALS_ARE_ABOVE: bool = true;

/// glibc's `struct pthread` does not begin with its own address here. But the head of its list of robust
/// mutexes points to itself while the list is empty, and it has a pointer to its own thread-specific data.
pub fn glibc_thread_block(window: &mut Window, address: u64) -> Option<u64> {
    const ROBUST_LIST: u64 = 0xe0;
    const SPECIFIC_DATA: u64 = 0x110;
    const SPECIFIC_POINTER: u64 = 0x310;
    let block = address.checked_sub(ROBUST_LIST)?;
    (window.word(block + SPECIFIC_POINTER) == block + SPECIFIC_DATA).then_some(block)
}

/// The words of a core's `NT_PRSTATUS` note.
pub mod prstatus {
    use std::ops::Range;

    pub const TID: usize = 4;
    pub const REGISTERS: Range<usize> = 14..48;
    /// `x8` keeps the number during a call.
    pub const SYSCALL: usize = 14 + 8;
    pub const STACK_POINTER: usize = 14 + 31;
}

/// `epoll_pwait` and `epoll_pwait2`.
pub const EPOLL_WAIT_SYSCALLS: [u64; 2] = [22, 441];
