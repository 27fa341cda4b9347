//! Copies the used part of a thread's stack straight into the stack ring.

use aya_ebpf::helpers::generated as helper;
use tracer_common::{
    event::{MAX_COPY, Stack, flag},
    state::Thread,
};

use crate::{
    maps::{STACKS, config},
    ring::{emit_block, filled, wake_if_filling},
};

/// What is copied from a stack of unknown extent, such as a coroutine's or a signal stack.
const BLIND_COPY: u64 = 16 << 10;
/// A stack pointer further than this from the thread's top is on another stack.
const MAX_STACK: u64 = 8 << 20;
/// A copy that fails is retried in aligned pieces of this size, none of which spans two pages.
const PIECE: u64 = 1024;

/// Where the frames of a stack begin.
pub struct Start {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    pub tag: u32,
}

/// A filled record that the reader cannot see yet.
pub struct Reserved(*mut Stack);

impl Reserved {
    #[inline(always)]
    pub fn submit_if(self, wanted: bool) {
        let wake = wake_if_filling(filled(&STACKS), config!(stack_ring));
        // SAFETY: the pointer is a reservation, and this is its last use.
        unsafe {
            if wanted {
                helper::bpf_ringbuf_submit(self.0.cast(), wake);
            } else {
                helper::bpf_ringbuf_discard(self.0.cast(), wake);
            }
        }
    }
}

/// Puts an event in its ring with a copy of the stack, if there is room for that. `event` is given
/// the flag that says so. Returns whether the event was written.
#[inline(always)]
pub fn emit_with<T>(thread: &Thread, start: &Start, event: impl Fn(u16) -> T) -> bool {
    match copy(thread, start) {
        // The stack is submitted only with its event, so each thread's pair up in order.
        Some(stack) => {
            let written = emit_block(&event(flag::HAS_STACK));
            stack.submit_if(written);
            written
        }
        None => emit_block(&event(0)),
    }
}

#[inline(always)]
pub fn copy(thread: &Thread, start: &Start) -> Option<Reserved> {
    let top = thread.stack_top;
    let used = top.wrapping_sub(start.sp);
    let (base, len) = if used <= 2 * PIECE {
        (start.sp, used)
    } else {
        let base = start.sp & !(PIECE - 1);
        (base, if used > MAX_STACK { BLIND_COPY } else { (top - base).min(MAX_COPY) })
    };
    // The verifier wants each reservation's size as a constant.
    macro_rules! smallest {
        ($($size:literal)*) => {
            $(if len <= $size { reserve::<$size>(base, len) } else)* { reserve::<MAX_COPY>(base, len) }
        };
    }
    let record = smallest!(256 512 1024 2048 4096 8192 16384 32768 65536)?;
    let Start { ip, sp, fp, tag } = *start;
    let (return_slot, return_address) = (thread.call.sp, thread.call.return_address);
    let (thread, len, tag) = (thread.serial, len as u32, tag.into());
    // SAFETY: the reservation begins with room for this.
    unsafe {
        record.write(Stack { thread, len, base, top, ip, sp, fp, tag, return_slot, return_address })
    };
    Some(Reserved(record))
}

#[inline(always)]
fn reserve<const SIZE: u64>(base: u64, len: u64) -> Option<*mut Stack> {
    let ring = core::ptr::from_ref(&STACKS).cast_mut().cast();
    // SAFETY: `RingBuf` is a transparent wrapper of the map's definition.
    let record = unsafe { helper::bpf_ringbuf_reserve(ring, size_of::<Stack>() as u64 + SIZE, 0) };
    if record.is_null() {
        return None;
    }
    let read = |offset: u64, len: u64| {
        // SAFETY: callers keep `offset + len` within `SIZE`, and the helper checks the source.
        unsafe {
            let target = record.byte_add(size_of::<Stack>() + offset as usize);
            helper::bpf_probe_read_user(target, len as u32, (base + offset) as *const _) == 0
        }
    };
    // The bound is shown to the verifier again, on the very register that is passed.
    let len = core::hint::black_box(len).min(SIZE);
    if !read(0, len) && SIZE > 2 * PIECE {
        // One page that was never touched fails the whole copy. Its pieces read as zeros.
        for piece in 0..SIZE / PIECE {
            read(core::hint::black_box(piece * PIECE) & (SIZE - PIECE), PIECE);
        }
    }
    Some(record.cast())
}
