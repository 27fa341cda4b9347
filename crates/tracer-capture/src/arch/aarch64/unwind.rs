//! Where the kernel and our trampolines save registers on the stack.

use crate::arch::SavedAt;

/// The code that returns from a signal handler: `mov x8, #139; svc #0`, in the vDSO and in musl.
pub const SIGNAL_RETURN: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];

/// `x0` follows a `siginfo_t`, the start of a `ucontext_t` and the fault's address.
const X0: u64 = 128 + 176 + 8;

pub const SIGNAL_FRAME: SavedAt =
    SavedAt { fp: X0 + 8 * 29, link: Some(X0 + 8 * 30), sp: X0 + 8 * 31, ip: X0 + 8 * 32 };

/// Where a trampoline that has a frame keeps the frame pointer and the link register.
pub const SAVED_BY_TRAMPOLINE: Option<[u64; 2]> = Some([0, 8]);
