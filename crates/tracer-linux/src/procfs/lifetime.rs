//! What `/proc` tells of how a process was started, and of the limits that it runs under.

use std::fs;

use procfs_core::{
    FromRead, LoadAverage,
    process::{Limit, LimitValue, Limits, Stat},
};

/// The soft limits on memory, where there are any.
pub struct MemoryLimits {
    pub address_space: Option<u64>,
    pub data: Option<u64>,
    pub locked: Option<u64>,
}

pub fn memory_limits(task: u32) -> Option<MemoryLimits> {
    let limits = Limits::from_file(format!("/proc/{task}/limits")).ok()?;
    let soft = |limit: Limit| match limit.soft_limit {
        LimitValue::Value(bytes) => Some(bytes),
        LimitValue::Unlimited => None,
    };
    Some(MemoryLimits {
        address_space: soft(limits.max_address_space),
        data: soft(limits.max_data_size),
        locked: soft(limits.max_locked_memory),
    })
}

fn stat(task: u32) -> Option<Stat> {
    Stat::from_read(&fs::read(format!("/proc/{task}/stat")).ok()?[..]).ok()
}

/// The stack pointer with which the process's program began.
pub fn stack_start(task: u32) -> Option<u64> {
    stat(task).map(|stat| stat.startstack)
}

/// An entry of the auxiliary vector that the kernel gave the process's program, such as `AT_BASE`.
pub fn auxiliary_value(task: u32, key: u64) -> Option<u64> {
    let bytes = fs::read(format!("/proc/{task}/auxv")).ok()?;
    let mut entries = bytes.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
    entries.find_map(|[found, value]| (found == key).then_some(value))
}

/// The process's pid in its own pid namespace.
pub fn inner_pid(pid: u32) -> Option<u32> {
    super::status(pid, "NSpid").map_or(Some(pid), |all| all.split_whitespace().last()?.parse().ok())
}

/// The id that the newest process or thread of our pid namespace was given.
pub fn last_pid() -> Option<u32> {
    LoadAverage::from_file("/proc/loadavg").ok().map(|load| load.latest_pid)
}
