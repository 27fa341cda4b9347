//! The maps and global variables. A map that is declared with size 1 is resized by the loader.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{Array, HashMap, PerfEventArray, RingBuf},
};
use tracer_common::{
    pool::{MAX_SITES, PoolSite},
    python::Interpreter,
    seccomp::FilterCopy,
    state::{BlockKey, Config, Counter, Thread},
};

/// All events except stack copies. They share a ring so that they have a single order.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1, 0);

/// Stack copies. They have their own ring so that, under load, stacks are lost before events are.
#[map]
pub static STACKS: RingBuf = RingBuf::with_byte_size(1, 0);

/// The serial of each traced process, by its pid in the tracer's namespace. Zero marks a process
/// that is traced from its next `exec` on.
#[map]
pub static PROCESSES: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);

#[map]
pub static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(1, 0);

/// The sampling mean of each process whose mean the loader has changed, by serial.
#[map]
pub static MEANS: HashMap<u32, u64> = HashMap::with_max_entries(1, 0);

/// The [`region_mode`](tracer_common::state::region_mode) of each process that has one, by serial.
#[map]
pub static REGION_MODES: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

/// The Python interpreter of each process that has one, by serial.
#[map]
pub static INTERPRETERS: HashMap<u32, Interpreter> = HashMap::with_max_entries(1, 0);

/// The sampled blocks that are live.
#[map]
pub static BLOCKS: HashMap<BlockKey, u8> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// The time of each free that found the ring full, until the loader replays it.
#[map]
pub static LATE_FREES: HashMap<BlockKey, u64> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// The signal that was sent to stop a thread for the tracer, keyed by thread id.
#[map]
pub static HOLDS: HashMap<u32, u32> = HashMap::with_max_entries(1024, 0);

/// Serials that the loader has assigned to threads that existed before the trace, keyed by thread
/// id. The high 32 bits hold the process's serial and the low 32 bits the thread's.
#[map]
pub static PRESETS: HashMap<u32, u64> = HashMap::with_max_entries(1, 0);

/// The events of each thread's perf event group. `GROUP_SLOTS` maps a thread id to the slot at
/// which its group starts.
#[map]
pub static GROUP_EVENTS: PerfEventArray<u8> = PerfEventArray::new(0);
#[map]
pub static GROUP_SLOTS: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);

#[map]
pub static POOL_SITES: Array<PoolSite> = Array::with_max_entries(MAX_SITES, 0);

#[map]
pub static FILTER_COPY: Array<FilterCopy> = Array::with_max_entries(1, 0);

/// eBPF can measure a string only by copying it. Nobody reads the copy, so all CPUs share it.
#[map]
pub static STRING_COPY: Array<[u8; MAX_STRING]> = Array::with_max_entries(1, 0);
pub const MAX_STRING: usize = 1 << 20;

#[map]
static COUNTERS: Array<u64> = Array::with_max_entries(Counter::COUNT, 0);

#[unsafe(no_mangle)]
// SAFETY: `Config` is plain integers.
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// Reads a field of [`CONFIG`].
macro_rules! config {
    ($($field:ident).+) => {
        $crate::maps::read_config(&$crate::maps::CONFIG.$($field).+)
    };
}
pub(crate) use config;

/// A volatile read, because the loader overwrites [`CONFIG`] and the compiler must not treat its
/// zeros as constants.
#[inline(always)]
pub fn read_config<T: Copy>(field: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(field) }
}

/// A mutable 64-bit global variable.
#[repr(transparent)]
pub struct Global(core::cell::UnsafeCell<u64>);

// SAFETY: every access is one aligned load, store or atomic add.
unsafe impl Sync for Global {}

impl Global {
    const fn new() -> Self {
        Self(core::cell::UnsafeCell::new(0))
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the pointer is to a static, so it is valid and aligned.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: the pointer is to a static, so it is valid and aligned.
        unsafe { self.0.get().write_volatile(value) }
    }
}

/// Nonzero once tracing has stopped.
#[unsafe(no_mangle)]
pub static STOPPED: Global = Global::new();
/// The address of the tracer's pid namespace, and that namespace's nesting level.
#[unsafe(no_mangle)]
pub static NAMESPACE: Global = Global::new();
#[unsafe(no_mangle)]
pub static NAMESPACE_LEVEL: Global = Global::new();
#[unsafe(no_mangle)]
static LAST_SERIAL: Global = Global::new();

#[inline(always)]
pub fn next_serial() -> u32 {
    // SAFETY: the pointer is to a static, so it is valid and aligned.
    unsafe {
        atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(LAST_SERIAL.0.get(), 1) as u32 + 1
    }
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(value) = COUNTERS.get_ptr_mut(counter as u32) {
        // SAFETY: the pointer is to a map value.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(value, 1) };
    }
}

/// A copy of a map's value.
#[inline(always)]
pub fn lookup<K, V: Copy>(map: &HashMap<K, V>, key: &K) -> Option<V> {
    // SAFETY: an element's memory stays valid while the program runs, even if it is deleted.
    unsafe { map.get(key).copied() }
}
