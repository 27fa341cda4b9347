//! Reads of the kernel's and the target's memory. A read that fails gives zero.

use aya_ebpf::helpers::generated as helper;
use tracer_common::event::Name;

use crate::maps::{NAMESPACE, NAMESPACE_LEVEL, config};

/// Integers and arrays of them, which any bytes are a valid value of.
pub trait Plain: Copy + Default {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for [u64; 2] {}

#[inline(always)]
pub fn read<T: Plain>(base: u64, offset: u32) -> T {
    let mut value = T::default();
    let source = base.wrapping_add(offset.into()) as *const _;
    // SAFETY: the helper checks the source and writes only `value`.
    unsafe {
        helper::bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, source)
    };
    value
}

#[inline(always)]
pub fn read_user(address: u64) -> u64 {
    let mut value = 0u64;
    // SAFETY: the helper checks the source and writes only `value`.
    unsafe { helper::bpf_probe_read_user((&raw mut value).cast(), 8, address as *const _) };
    value
}

#[inline(always)]
pub fn read_name(base: u64, offset: u32) -> Name {
    // SAFETY: both are 16 plain bytes.
    unsafe { core::mem::transmute(read::<[u64; 2]>(base, offset)) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_ktime_get_ns() }
}

/// The address of a `task_struct`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Task(pub u64);

/// `struct upid` is a number and a namespace pointer.
const UPID_SIZE: u64 = 16;
const UPID_NAMESPACE: u32 = 8;

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes nothing.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    #[inline(always)]
    fn ids(self) -> (u64, u64) {
        let pid: u64 = read(self.0, config!(offsets.task_pid));
        let level: u32 = read(pid, config!(offsets.pid_level));
        (pid + u64::from(config!(offsets.pid_numbers)), level.into())
    }

    /// Makes this task's pid namespace the one that ids are given in.
    #[inline(always)]
    pub fn adopt_namespace(self) {
        let (numbers, level) = self.ids();
        NAMESPACE_LEVEL.set(level);
        NAMESPACE.set(read(numbers + level * UPID_SIZE, UPID_NAMESPACE));
    }

    /// The thread id in the tracer's namespace, or zero for a task outside it.
    #[inline(never)]
    pub fn tid(self) -> u32 {
        let (numbers, level) = self.ids();
        let ours = numbers + NAMESPACE_LEVEL.get() * UPID_SIZE;
        if level < NAMESPACE_LEVEL.get() || read::<u64>(ours, UPID_NAMESPACE) != NAMESPACE.get() {
            return 0;
        }
        read(ours, 0)
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(read(self.0, config!(offsets.task_leader)))
    }

    #[inline(always)]
    pub fn name(self) -> Name {
        read_name(self.0, config!(offsets.task_comm))
    }

    #[inline(always)]
    pub fn memory(self) -> u64 {
        read(self.0, config!(offsets.task_mm))
    }

    /// In nanoseconds, up to the last scheduler tick.
    #[inline(always)]
    pub fn run_time(self) -> u64 {
        read(self.0, config!(offsets.task_run_time))
    }

    /// Whether it stops for the tracer at `fork`, `exec` and signals.
    #[inline(always)]
    pub fn held(self) -> bool {
        config!(hold) != 0 && read::<u32>(self.0, config!(offsets.task_ptrace)) != 0
    }

    /// How many threads of its process have not begun to die.
    #[inline(always)]
    pub fn live_threads(self) -> u32 {
        read(read(self.0, config!(offsets.task_signal)), config!(offsets.signal_live))
    }

    /// The kernel notes its victim's memory here for the OOM reaper, and never clears it.
    #[inline(always)]
    pub fn is_oom_victim(self) -> bool {
        let signal = read(self.0, config!(offsets.task_signal));
        read::<u64>(signal, config!(offsets.signal_oom_mm)) != 0
    }

    #[inline(always)]
    pub fn process_status(self) -> u32 {
        read(read(self.0, config!(offsets.task_signal)), config!(offsets.signal_exit_code))
    }
}
