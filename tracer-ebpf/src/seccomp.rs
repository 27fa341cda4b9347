//! Reads a thread's seccomp filters. `ptrace` gives them only for a stopped thread, and a stop can
//! cut a system call short.

use core::ffi::c_void;

use aya_ebpf::helpers::generated as helper;
use tracer_common::seccomp::{Instruction, MAX_INSTRUCTIONS, ThreadSeccomp};

use crate::{
    kernel::{read, try_read},
    maps::{FILTER_COPY, config},
};

/// The kernel's `struct bpf_iter__task`.
#[repr(C)]
pub struct TaskIteration {
    /// Points to a `struct bpf_iter_meta`, which begins with the file to write to.
    output: *const *mut c_void,
    /// Zero in the last call.
    task: u64,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub fn seccomp_state(context: &TaskIteration) -> u32 {
    if context.task != 0 {
        let mode = try_read::<u32>(context.task, config!(offsets.seccomp.task_mode));
        let filter = try_read(context.task, config!(offsets.seccomp.task_filter));
        let state = match mode.zip(filter) {
            Some((mode, filter)) => ThreadSeccomp { mode: mode.into(), filter },
            None => ThreadSeccomp { mode: u64::MAX, filter: 0 },
        };
        let size = size_of_val(&state) as u32;
        // SAFETY: the file comes from the context, and the size is that of `state`.
        unsafe { helper::bpf_seq_write((*context.output).cast(), (&raw const state).cast(), size) };
    }
    0
}

/// Copies the filter at a kernel address to `FILTER_COPY`, and returns its number of instructions.
#[inline(always)]
pub fn copy_filter(filter: u64) -> Option<u32> {
    // SAFETY: only this function writes the element, and the loader makes one call at a time.
    let copy = unsafe { &mut *FILTER_COPY.get_ptr_mut(0)? };
    copy.previous = try_read(filter, config!(offsets.seccomp.filter_previous))?;
    // A read that fails here gives a null pointer, so the copy below fails too.
    let program: u64 = read(filter, config!(offsets.seccomp.filter_program));
    let original: u64 = read(program, config!(offsets.seccomp.program_original));
    let source: u64 = read(original, config!(offsets.seccomp.original_instructions));
    let len = u64::from(read::<u16>(original, config!(offsets.seccomp.original_len)));
    // The verifier must see the bound checked on the same register that is passed to the helper.
    let size = core::hint::black_box(len * size_of::<Instruction>() as u64);
    if size > (MAX_INSTRUCTIONS * size_of::<Instruction>()) as u64 {
        return None;
    }
    let target = copy.instructions.as_mut_ptr().cast();
    // SAFETY: the helper checks the source, and the size fits the target.
    let failed = unsafe { helper::bpf_probe_read_kernel(target, size as u32, source as *const _) };
    (failed == 0).then_some(len as u32)
}
