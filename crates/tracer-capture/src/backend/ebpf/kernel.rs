//! Loads the eBPF object, and reads and writes its maps.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, RawTracePointRunOptions, TestRun,
    maps::{self, Map, MapData, RingBuf},
    programs::RawTracePoint,
};
use aya_log::EbpfLogger;
use tracer_common::{
    pool::PoolSite,
    python::Interpreter,
    sample_config::GROUP_SIZE,
    sampler::Mean,
    state::{BlockKey, Config, Counter, Thread, command},
};
use tracer_format::recording::Sampling;
use tracer_linux::{arch::page_size, procfs, sys};

use super::{btf::KernelTypes, perf::PerfPlan, programs::Programs, seccomp::SeccompReader};
use crate::{
    Settings,
    arch::{EBPF_OBJECT, HAS_TLB_TRACEPOINT},
};

/// A program on a raw tracepoint has the tracepoint's name. Neither `sys_enter` nor `sys_exit` may be
/// added, since either slows every system call on the machine.
const TRACEPOINTS: [&str; 7] = [
    "sched_process_fork",
    "sched_process_exec",
    "sched_process_exit",
    "task_rename",
    "mmap_lock_released",
    "vm_unmapped_area",
    "mmap_lock_acquire_returned",
];

const MAX_INTERPRETERS: u32 = 4096;

const NO_PRIVILEGE: &str = "tracing with eBPF needs root or CAP_SYS_ADMIN; run it with sudo";

/// aya's maps need values that implement its own `Pod`, as arrays of words do.
pub type Words<const N: usize> = [u64; N];
type ThreadWords = Words<{ size_of::<Thread>() / 8 }>;
pub type PoolSites = maps::Array<MapData, Words<{ size_of::<PoolSite>() / 8 }>>;

pub struct Rings {
    pub events: RingBuf<MapData>,
    pub stacks: RingBuf<MapData>,
    /// The eBPF programs' own messages, under `-v`.
    pub log: Option<EbpfLogger<&'static dyn log::Log>>,
}

pub struct Kernel {
    pub programs: Programs,
    pub seccomp: SeccompReader,
    tracepoints: Vec<&'static str>,
    region_modes: maps::HashMap<MapData, u32, u8>,
    interpreters: maps::HashMap<MapData, u32, Words<{ Interpreter::WORDS }>>,
    processes: maps::HashMap<MapData, u32, u32>,
    threads: maps::HashMap<MapData, u64, ThreadWords>,
    means: maps::HashMap<MapData, u32, u64>,
    late_frees: MapData,
    presets: maps::HashMap<MapData, u32, u64>,
    group_slots: maps::HashMap<MapData, u32, u32>,
    group_events: OwnedFd,
    holds: maps::HashMap<MapData, u32, u32>,
    counters: maps::Array<MapData, u64>,
}

pub fn check_privilege() -> Result<()> {
    const SYS_ADMIN: u64 = 1 << 21;
    // These are enough on a kernel with multi-uprobe links.
    const PERFMON_AND_BPF: u64 = 1 << 38 | 1 << 39;
    let held = procfs::status_bits(std::process::id(), "CapEff");
    ensure!(held & SYS_ADMIN != 0 || held & PERFMON_AND_BPF == PERFMON_AND_BPF, NO_PRIVILEGE);
    Ok(())
}

/// In that mode the verifier denies the helper, or the older one that aya then puts in its place. Its
/// words differ between kernels.
fn is_locked_down(verifier_log: &str) -> bool {
    ["unknown func", "cannot use helper"]
        .iter()
        .any(|words| verifier_log.contains(&format!("{words} bpf_probe_read")))
}

/// Explains in one line why the kernel refused `what`. The verifier's log is shown only under `-v`.
pub fn refusal(what: &str, error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    log::debug!("{error:?}");
    if is_locked_down(&format!("{error:#}")) {
        return anyhow!(
            "the kernel's lockdown is in confidentiality mode, which forbids eBPF to read kernel memory; \
             boot with lockdown=integrity, or use the gate without --event and --all"
        );
    }
    let cause = error.root_cause();
    match cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
        Some(libc::EPERM) => anyhow!(
            "the kernel forbids {what}: {NO_PRIVILEGE}, outside any user namespace or lockdown"
        ),
        Some(libc::ENOMEM | libc::E2BIG) => anyhow!(
            "there is no memory for {what}; lower --buffer-size, --max-tracked or --max-threads"
        ),
        _ => anyhow!(
            "the kernel refused {what} ({cause}); use Linux 6.1 or later with CONFIG_BPF_EVENTS and CONFIG_UPROBE_EVENTS, or add -v to see more"
        ),
    }
}

impl Kernel {
    pub fn load(settings: &Settings, plan: &PerfPlan) -> Result<(Self, Rings, PoolSites)> {
        check_privilege()?;
        let types = KernelTypes::read()?;
        ensure!(
            types.has_map_allocator(),
            "eBPF needs Linux 6.1 or later; on this kernel, use the gate without --event and --all"
        );
        let preempt = types.preempt_functions().filter(|_| !settings.perf_links);
        let stack_ring = settings.buffer.next_power_of_two();
        let event_ring = stack_ring / 2;
        let config = Config {
            seed: settings.seed,
            mean: settings.first_mean().0,
            event_ring: event_ring.into(),
            stack_ring: stack_ring.into(),
            page_size: page_size(),
            every_block: (settings.sampling == Sampling::All).into(),
            hold: settings.launching.into(),
            preempt_calls: preempt.is_some().into(),
            off_cpu: plan.off_cpu.map_or(0, |config| config.0),
            report_execs: settings.searching.into(),
            mappings: settings.mappings.into(),
            pools: (!settings.pools.is_empty()).into(),
            guarded: settings.max_overhead.is_some().into(),
            lock_has_cgroup: (types.tracepoint_arguments("mmap_lock_released")? > 2).into(),
            offsets: types.offsets()?,
        };
        let iterator = types.task_iterator().filter(|_| config.offsets.seccomp.task_mode != 0);
        // The change that gave this tracepoint a second argument also moved it ahead of the wake-up.
        let wakes_joiner_first = types.tracepoint_arguments("sched_process_exit")? < 2;
        let optional = [
            wakes_joiner_first.then_some("sched_waking"),
            (settings.mappings && HAS_TLB_TRACEPOINT).then_some("tlb_flush"),
            plan.off_cpu.map(|_| "sched_switch"),
            plan.faults.then_some("mm_page_alloc"),
        ];
        drop(types);
        let verbose = log::log_enabled!(log::Level::Debug);
        let log_level = if verbose { aya_log::Level::Debug as u8 } else { 0 };
        let watched = if matches!(settings.sampling, Sampling::All | Sampling::Off) {
            1
        } else {
            settings.max_tracked
        };
        let slots = if plan.group.is_some() { settings.max_threads } else { 1 };
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", bytemuck::bytes_of(&config), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .map_max_entries("EVENTS", event_ring)
            .map_max_entries("STACKS", stack_ring)
            .map_max_entries("PROCESSES", settings.max_threads)
            .map_max_entries("THREADS", settings.max_threads)
            .map_max_entries("REGION_MODES", settings.max_threads)
            .map_max_entries("INTERPRETERS", settings.max_threads.min(MAX_INTERPRETERS))
            .map_max_entries("MEANS", settings.max_threads)
            .map_max_entries("PRESETS", plan.off_cpu.map_or(1, |_| settings.max_threads))
            .map_max_entries("GROUP_SLOTS", slots)
            .map_max_entries("BLOCKS", watched)
            .map_max_entries("LATE_FREES", settings.max_tracked.div_ceil(4))
            .load(EBPF_OBJECT)
            .map_err(|error| refusal("the eBPF maps", error))?;

        // aya would cut this kind of map down to one entry for each CPU.
        let group_events = sys::bpf::create_event_array(slots * GROUP_SIZE as u32)
            .map_err(|error| refusal("the eBPF maps", error))?;
        let linked = relocate(&ebpf, group_events.as_raw_fd())?;
        let log = verbose.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;
        let mut take =
            |name| ebpf.take_map(name).with_context(|| format!("the eBPF object lacks {name}"));
        let rings =
            Rings { events: take("EVENTS")?.try_into()?, stacks: take("STACKS")?.try_into()?, log };
        let Map::HashMap(late_frees) = take("LATE_FREES")? else {
            anyhow::bail!("LATE_FREES is no hash map")
        };
        let pool_sites = take("POOL_SITES")?.try_into()?;
        let mut kernel = Self {
            seccomp: SeccompReader::new(take("FILTER_COPY")?, iterator)?,
            tracepoints: TRACEPOINTS.into_iter().chain(optional.into_iter().flatten()).collect(),
            region_modes: take("REGION_MODES")?.try_into()?,
            interpreters: take("INTERPRETERS")?.try_into()?,
            presets: take("PRESETS")?.try_into()?,
            group_slots: take("GROUP_SLOTS")?.try_into()?,
            group_events,
            processes: take("PROCESSES")?.try_into()?,
            threads: take("THREADS")?.try_into()?,
            means: take("MEANS")?.try_into()?,
            holds: take("HOLDS")?.try_into()?,
            counters: take("COUNTERS")?.try_into()?,
            late_frees,
            programs: Programs::new(ebpf, linked, preempt),
        };
        kernel
            .tracepoint("run_command")?
            .load()
            .map_err(|error| refusal("the eBPF programs", error))?;
        kernel.command([command::INIT]);
        Ok((kernel, rings, pool_sites))
    }

    fn tracepoint(&mut self, name: &str) -> Result<&mut RawTracePoint> {
        Ok(self.programs.program(name)?.try_into()?)
    }

    /// Starts to follow the threads, forks and mappings of enrolled processes.
    pub fn attach_tracepoints(&mut self) -> Result<()> {
        for name in std::mem::take(&mut self.tracepoints) {
            let program = self.tracepoint(name)?;
            let attached = program.load().and_then(|()| program.attach(name));
            attached.map_err(|error| refusal(&format!("the program on {name}"), error))?;
        }
        Ok(())
    }

    /// Runs one of [`command`]. Zero is a failure.
    pub fn command<const N: usize>(&mut self, arguments: [u64; N]) -> u32 {
        let mut options = RawTracePointRunOptions::default();
        options.args[..N].copy_from_slice(&arguments);
        let result =
            self.tracepoint("run_command").and_then(|program| Ok(program.test_run(options)?));
        result
            .inspect_err(|error| log::debug!("command {arguments:?}: {error:#}"))
            .map_or(0, |it| it.return_value)
    }

    /// Has a process traced from its next `exec` on.
    pub fn enroll_at_exec(&mut self, pid: u32) -> Result<()> {
        Ok(self.processes.insert(pid, 0, 0)?)
    }

    /// Gives a thread its serial number before the eBPF programs have seen it.
    pub fn preset_thread_serial(&mut self, process_serial: u32, tid: u32) -> Option<u32> {
        let thread = self.command([command::SERIAL]);
        self.presets
            .insert(tid, u64::from(process_serial) << 32 | u64::from(thread), 0)
            .ok()
            .map(|()| thread)
    }

    /// `members` are the events of a thread's group, each with its index in the kernel's table.
    pub fn set_group<'a>(
        &mut self,
        tid: u32,
        slot: u32,
        members: impl Iterator<Item = (u32, &'a OwnedFd)>,
    ) -> io::Result<()> {
        for (index, event) in members {
            sys::bpf::set_event(self.group_events.as_fd(), index, event.as_fd())?;
        }
        self.group_slots.insert(tid, slot, 0).map_err(io::Error::other)
    }

    pub fn drop_group(&mut self, tid: u32) {
        let _ = self.group_slots.remove(&tid);
    }

    pub fn process_serial(&self, pid: u32) -> Option<u32> {
        self.processes.get(&pid, 0).ok().filter(|&serial| serial != 0)
    }

    /// Also true of a process that is traced only from its next `exec` on.
    pub fn is_enrolled(&self, pid: u32) -> bool {
        self.processes.get(&pid, 0).is_ok()
    }

    pub fn withdraw(&mut self, pid: u32) {
        let _ = self.processes.remove(&pid);
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.keys().map_while(Result::ok).collect()
    }

    pub fn threads(&self) -> impl Iterator<Item = Thread> {
        self.threads
            .iter()
            .filter_map(Result::ok)
            .map(|(_, words)| bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words)))
    }

    pub fn set_mean(&mut self, process_serial: u32, bytes: f64) {
        // A process without an entry is sampled as it was at first, which is still unbiased.
        let _ = match Mean::from_bytes(bytes) {
            Mean::EVERY_BLOCK => self.means.remove(&process_serial),
            Mean(raw) => self.means.insert(process_serial, raw, 0),
        };
    }

    /// `mode` is one of [`region_mode`](tracer_common::state::region_mode).
    pub fn set_region_mode(&mut self, process_serial: u32, mode: u8) -> Result<()> {
        Ok(self.region_modes.insert(process_serial, mode, 0)?)
    }

    /// A process that finds the map full has native stacks.
    pub fn set_interpreter(&mut self, process_serial: u32, interpreter: Interpreter) {
        let words: Words<{ Interpreter::WORDS }> = bytemuck::must_cast(interpreter);
        let _ = self.interpreters.insert(process_serial, words, 0);
    }

    pub fn forget_process(&mut self, process_serial: u32) {
        let _ = self.interpreters.remove(&process_serial);
        let _ = self.region_modes.remove(&process_serial);
    }

    /// Empties `LATE_FREES`, and returns each block with the time of its free.
    pub fn take_late_frees(&mut self) -> Vec<(BlockKey, u64)> {
        let fd = self.late_frees.fd().as_fd();
        let keys = std::iter::successors(sys::bpf::next_late_free(fd, None), |key| {
            sys::bpf::next_late_free(fd, Some(key))
        });
        let keys: Vec<_> = keys.collect();
        keys.into_iter()
            .filter_map(|key| Some((key, sys::bpf::take_late_free(fd, &key).ok()?)))
            .collect()
    }

    /// Whether an eBPF program sent `signal` to stop `task` for its ptracer. Each is taken only
    /// once.
    pub fn take_stop_signal(&mut self, task: u32, signal: i32) -> bool {
        self.holds.get(&task, 0).is_ok_and(|sent| sent == signal as u32)
            && self.holds.remove(&task).is_ok()
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters.get(&(counter as u32), 0).unwrap_or(0)
    }
}

/// A second copy of the object's code, bound to the same maps, for the links that aya cannot make.
fn relocate(ebpf: &Ebpf, group_events: RawFd) -> Result<aya_obj::Object> {
    let fd = |map: &Map| match map {
        Map::Array(data) | Map::HashMap(data) | Map::RingBuf(data) => {
            Some(data.fd().as_fd().as_raw_fd())
        }
        _ => None,
    };
    let fds: HashMap<&str, RawFd> = ebpf
        .maps()
        .filter_map(|(name, map)| Some((name, fd(map)?)))
        .chain([("GROUP_EVENTS", group_events)])
        .collect();
    let mut object = aya_obj::Object::parse(EBPF_OBJECT)?;
    let definitions = std::mem::take(&mut object.maps);
    let bound = definitions
        .iter()
        .filter_map(|(name, map)| Some((name.as_str(), *fds.get(name.as_str())?, map)));
    let code = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_maps(bound, &code)?;
    object.relocate_calls(&code)?;
    Ok(object)
}
