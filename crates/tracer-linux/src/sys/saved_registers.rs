//! Reads the registers of threads without stopping or waking them, through an eBPF task iterator.
//! It needs root and Linux 5.15.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsRawFd, OwnedFd},
    sync::LazyLock,
};

use aya_obj::{
    btf::{Btf, BtfKind},
    generated::{bpf_attach_type::BPF_TRACE_ITER, bpf_cmd, bpf_prog_type},
};

use super::{
    bpf::{bpf, zeroed_attributes},
    new_descriptor,
};
use crate::{arch::saved, procfs::Wait};

/// The general registers that the kernel saved when a thread last entered it.
pub struct Saved([u64; saved::WORDS]);

impl Saved {
    pub fn stack_pointer(&self) -> u64 {
        self.0[saved::STACK_POINTER]
    }

    /// The frame pointer, and the link register or zero.
    pub fn frame_pointer_and_link(&self) -> [u64; 2] {
        [self.0[saved::FRAME_POINTER], saved::LINK.map_or(0, |at| self.0[at])]
    }

    /// The system call by which the thread last entered the kernel. The thread may have returned.
    pub fn last_call(&self) -> Wait {
        let (syscall, arguments) =
            (i64::from(self.0[saved::SYSCALL] as i32), saved::ARGUMENTS.map(|at| self.0[at]));
        Wait { syscall, arguments, stack_pointer: self.stack_pointer() }
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }
}

/// An iterator over the threads of one process. Before Linux 6.1 it visits every thread.
pub struct SavedRegisters(OwnedFd);

static PROGRAM: LazyLock<Option<OwnedFd>> = LazyLock::new(load);

impl SavedRegisters {
    pub fn are_available() -> bool {
        PROGRAM.is_some()
    }

    pub fn of(pid: u32) -> Option<Self> {
        Self::link([0, pid, 0, 0])
    }

    /// The registers of one thread, which may be running. This needs Linux 6.1.
    pub fn of_thread(task: u32) -> Option<Saved> {
        let [saved] = Self::link([task, 0, 0, 0])?.read().ok()?.try_into().ok()?;
        Some(saved)
    }

    /// `tasks` is `bpf_iter_link_info`: a thread, a process, a pidfd and padding.
    fn link(tasks: [u32; 4]) -> Option<Self> {
        let mut attributes = zeroed_attributes();
        // SAFETY: all zeros is valid for this member of the union.
        let create = unsafe { &mut attributes.link_create };
        create.__bindgen_anon_1.prog_fd = PROGRAM.as_ref()?.as_raw_fd() as u32;
        create.attach_type = BPF_TRACE_ITER as u32;
        create.__bindgen_anon_3.__bindgen_anon_1.iter_info = tasks.as_ptr() as u64;
        create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len = size_of_val(&tasks) as u32;
        // SAFETY: `tasks` outlives the call, and the descriptor is new.
        unsafe { new_descriptor(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes)) }.ok().map(Self)
    }

    pub fn read(&self) -> io::Result<Vec<Saved>> {
        let mut attributes = zeroed_attributes();
        attributes.iter_create.link_fd = self.0.as_raw_fd() as u32;
        // SAFETY: the attributes hold no pointer, and the descriptor is new.
        let output = unsafe { new_descriptor(bpf(bpf_cmd::BPF_ITER_CREATE, &mut attributes)) }?;
        let mut bytes = Vec::new();
        File::from(output).read_to_end(&mut bytes)?;
        let threads = bytes.chunks_exact(size_of::<Saved>());
        let word = |saved: &[u8], at: usize| bytemuck::pod_read_unaligned(&saved[8 * at..][..8]);
        Ok(threads.map(|saved| Saved(std::array::from_fn(|at| word(saved, at)))).collect())
    }
}

/// The program writes each task's `pt_regs` to the iterator's output.
fn instructions() -> [u64; 16] {
    const LOAD: u64 = 0x79;
    const JUMP_IF_EQUAL: u64 = 0x15;
    const CALL: u64 = 0x85;
    const COPY: u64 = 0xbf;
    const SET: u64 = 0xb7;
    const ADD: u64 = 0x07;
    const EXIT: u64 = 0x95;
    const PROBE_READ_KERNEL: i32 = 113;
    const SEQ_WRITE: i32 = 127;
    const TASK_PT_REGS: i32 = 175;
    const LEN: i32 = size_of::<Saved>() as i32;
    let encode = |(code, to, from, offset, value): (u64, u64, u64, u64, i32)| {
        code | to << 8 | from << 12 | offset << 16 | u64::from(value as u32) << 32
    };
    [
        // The context holds the iterator's state and the task, which is null after the last.
        (LOAD, 6, 1, 0, 0),
        (LOAD, 1, 1, 8, 0),
        (JUMP_IF_EQUAL, 1, 0, 11, 0),
        (CALL, 0, 0, 0, TASK_PT_REGS),
        (COPY, 3, 0, 0, 0),
        (COPY, 1, 10, 0, 0),
        (ADD, 1, 0, 0, -LEN),
        (SET, 2, 0, 0, LEN),
        (CALL, 0, 0, 0, PROBE_READ_KERNEL),
        // The state begins with the output file.
        (LOAD, 1, 6, 0, 0),
        (COPY, 2, 10, 0, 0),
        (ADD, 2, 0, 0, -LEN),
        (SET, 3, 0, 0, LEN),
        (CALL, 0, 0, 0, SEQ_WRITE),
        (SET, 0, 0, 0, 0),
        (EXIT, 0, 0, 0, 0),
    ]
    .map(encode)
}

fn load() -> Option<OwnedFd> {
    const CAP_BPF_OR_SYS_ADMIN: u64 = 1 << 39 | 1 << 21;
    if crate::procfs::status_bits(std::process::id(), "CapEff") & CAP_BPF_OR_SYS_ADMIN == 0 {
        return None;
    }
    let kernel = Btf::from_sys_fs().ok()?;
    let (code, mut attributes) = (instructions(), zeroed_attributes());
    // SAFETY: all zeros is valid for this member of the union.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    load.prog_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
    load.expected_attach_type = BPF_TRACE_ITER as u32;
    load.attach_btf_id = kernel.id_by_type_name_kind("bpf_iter_task", BtfKind::Func).ok()?;
    load.insn_cnt = code.len() as u32;
    load.insns = code.as_ptr() as u64;
    load.license = c"Dual MIT/GPL".as_ptr() as u64;
    // SAFETY: `code` outlives the call, and the descriptor is new.
    unsafe { new_descriptor(bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes)) }.ok()
}
