//! Reads kernel memory and the traced process's memory. A failed read returns zero.

use aya_ebpf::helpers::generated as helper;
use tracer_common::event::Name;

use crate::maps::{NAMESPACE, NAMESPACE_LEVEL, config};

/// Types for which every bit pattern is a valid value.
pub trait Plain: Copy + Default {}
impl Plain for u16 {}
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

/// Like [`read`], for a caller that must tell a failure from a zero.
#[inline(always)]
pub fn try_read<T: Plain>(base: u64, offset: u32) -> Option<T> {
    let mut value = T::default();
    let source = base.wrapping_add(offset.into()) as *const _;
    // SAFETY: the helper checks the source and writes only `value`.
    let failed = unsafe {
        helper::bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, source)
    };
    (failed == 0).then_some(value)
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
    // SAFETY: both types are 16 bytes long and valid for every bit pattern.
    unsafe { core::mem::transmute(read::<[u64; 2]>(base, offset)) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helper::bpf_ktime_get_ns() }
}

/// The address of a `task_struct`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Task(pub u64);

/// `struct upid` holds a pid number and a pointer to its namespace.
const UPID_SIZE: u64 = 16;
const UPID_NAMESPACE: u32 = 8;

/// A task's ids, one for each pid namespace from the root down to the task's own.
struct PidNumbers {
    /// The address of the array of `struct upid`.
    numbers: u64,
    /// The index of the last element.
    level: u64,
}

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    #[inline(always)]
    fn ids(self) -> PidNumbers {
        let pid: u64 = read(self.0, config!(offsets.task_pid));
        let level: u32 = read(pid, config!(offsets.pid_level));
        PidNumbers { numbers: pid + u64::from(config!(offsets.pid_numbers)), level: level.into() }
    }

    /// Selects this task's pid namespace as the namespace in which all pids and tids are reported.
    #[inline(always)]
    pub fn adopt_namespace(self) {
        let PidNumbers { numbers, level } = self.ids();
        NAMESPACE_LEVEL.set(level);
        NAMESPACE.set(read(numbers + level * UPID_SIZE, UPID_NAMESPACE));
    }

    /// The thread id in the tracer's namespace, or zero for a task outside it.
    #[inline(never)]
    pub fn tid(self) -> u32 {
        let PidNumbers { numbers, level } = self.ids();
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

    /// The task's CPU time in nanoseconds, as of the last scheduler tick.
    #[inline(always)]
    pub fn run_time(self) -> u64 {
        read(self.0, config!(offsets.task_run_time))
    }

    /// For how many nanoseconds the task has waited for a CPU, or zero if the kernel does not count.
    #[inline(always)]
    pub fn run_delay(self) -> u64 {
        match config!(offsets.task_run_delay) {
            0 => 0,
            offset => read(self.0, offset),
        }
    }

    /// Whether the task is ptraced by the tracer, and so stops at `fork`, `exec` and signals.
    #[inline(always)]
    pub fn held(self) -> bool {
        config!(hold) != 0 && read::<u32>(self.0, config!(offsets.task_ptrace)) != 0
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        const PF_EXITING: u32 = 4;
        read::<u32>(self.0, config!(offsets.task_flags)) & PF_EXITING != 0
    }

    /// The number of threads in the task's process that have not begun to exit.
    #[inline(always)]
    pub fn live_threads(self) -> u32 {
        read(read(self.0, config!(offsets.task_signal)), config!(offsets.signal_live))
    }

    /// The kernel sets `oom_mm` on an OOM victim for the OOM reaper, and never clears the field.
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
