//! Copies the used part of a thread's stack straight into the stack ring.

use aya_ebpf::helpers::generated as helper;
use tracer_common::{
    arch::PUSHED_BY_CALL,
    event::{MAX_COPY, MID_FUNCTION, Stack, flag},
    state::Thread,
};

use crate::{
    arch::{Entered, Registers, Syscall},
    maps::{STACKS, config},
    ring::{emit_block, used_bytes, wake_if_filling},
};

/// How many bytes are copied from a stack of unknown size, such as a coroutine's stack or a signal
/// stack.
const FALLBACK_COPY: u64 = 16 << 10;
/// A stack pointer further than this from the top of the thread's stack is taken to be on another
/// stack.
const MAX_STACK: u64 = 8 << 20;
/// A failed copy is retried in aligned chunks of this size, so that no chunk spans two pages.
const CHUNK: u64 = 1024;

/// The registers from which unwinding starts, and the [`Stack::tag`] of the copy.
pub struct StackStart {
    ip: u64,
    sp: u64,
    fp: u64,
    link: u64,
    pub tag: u32,
}

impl StackStart {
    #[inline(always)]
    pub fn caller_of(Entered { sp, fp, return_address: ip, .. }: Entered) -> Self {
        Self { ip, sp: sp + PUSHED_BY_CALL, fp, link: 0, tag: 0 }
    }

    #[inline(always)]
    pub fn at_probe(it: Registers) -> Self {
        Self { ip: it.ip(), sp: it.sp(), fp: it.fp(), link: it.link(), tag: MID_FUNCTION }
    }

    #[inline(always)]
    pub fn in_kernel(it: Syscall, tag: u32) -> Self {
        Self { ip: it.ip(), sp: it.sp(), fp: it.fp(), link: it.link(), tag }
    }
}

/// A stack record that has been written but not yet submitted to the reader.
pub struct Reserved(*mut Stack);

impl Reserved {
    #[inline(always)]
    pub fn submit_if(self, wanted: bool) {
        let wake = wake_if_filling(used_bytes(&STACKS), config!(stack_ring));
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

/// Emits an event, together with a copy of the stack if the stack ring has room. `event` builds the
/// event from the flags that say whether it has a stack. Returns whether the event was written.
#[inline(always)]
pub fn emit_with<T>(thread: &Thread, start: &StackStart, event: impl Fn(u16) -> T) -> bool {
    match copy(thread, start) {
        // A stack is submitted only if its event was written, so that the reader can pair each
        // thread's stacks and events in order.
        Some(stack) => {
            let written = emit_block(&event(flag::HAS_STACK));
            stack.submit_if(written);
            written
        }
        None => emit_block(&event(0)),
    }
}

#[inline(always)]
pub fn copy(thread: &Thread, start: &StackStart) -> Option<Reserved> {
    let top = thread.stack_top;
    let used = top.wrapping_sub(start.sp);
    let (base, len) = if used <= 2 * CHUNK {
        (start.sp, used)
    } else {
        let base = start.sp & !(CHUNK - 1);
        (base, if used > MAX_STACK { FALLBACK_COPY } else { (top - base).min(MAX_COPY) })
    };
    // The verifier requires the size of a reservation to be a constant.
    macro_rules! smallest {
        ($($size:literal)*) => {
            $(if len <= $size { reserve::<$size>(base, len) } else)* { reserve::<MAX_COPY>(base, len) }
        };
    }
    let record = smallest!(256 512 1024 2048 4096 8192 16384 32768 65536)?;
    let StackStart { ip, sp, fp, link, tag } = *start;
    let (caller_sp, return_address) = (thread.call.sp + PUSHED_BY_CALL, thread.call.return_address);
    let (thread, len, tag) = (thread.serial, len as u32, tag.into());
    // SAFETY: the reservation begins with room for a `Stack`.
    unsafe {
        record.write(Stack {
            thread,
            len,
            base,
            top,
            ip,
            sp,
            fp,
            link,
            tag,
            caller_sp,
            return_address,
        })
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
    // The verifier must see the bound checked on the same register that is passed to the helper.
    let len = core::hint::black_box(len).min(SIZE);
    if !read(0, len) && SIZE > 2 * CHUNK {
        // A single page that was never touched makes the whole copy fail. When copied in chunks,
        // such a page reads as zeros.
        for chunk in 0..SIZE / CHUNK {
            read(core::hint::black_box(chunk * CHUNK) & (SIZE - CHUNK), CHUNK);
        }
    }
    Some(record.cast())
}
