//! Inspects a live process in place. Nothing is forked, injected or written.
//!
//! The first reading stops nothing. If it finds no suspect, or if no thread ran meanwhile, it is the
//! only one. Otherwise more follow, each with a pause: a small process is copied whole during the
//! pause, and of a large one only the registers and the innermost frames are.

mod memory;
mod pause;
mod threads;

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use tracer_format::escape;
use tracer_linux::procfs::{self, KernelPointers, Root};

use self::{
    memory::Process,
    pause::{Paused, Pauser},
    threads::Habits,
};
use crate::{
    Control, HeapSize, Inspection, Limit, Request,
    arch::{ALL_REGISTERS, CALLEE_SAVED_REGISTERS, PAGE_SIZE},
    image::{Image, Layout, Memory, Thread, words_of},
    modules::Modules,
    proof::{Judged, KERNEL_POINTERS, Suspects},
    reading::{Context, Reading},
    summary::{Gaps, fixed_limits, summarize},
    walk,
};

/// A process with no more data than this is copied during a pause.
const MAX_COPIED_BYTES: u64 = 48 << 20;
const MAX_COPY_TIME: Duration = Duration::from_millis(25);
const FRAME_PAGES: u64 = 4;
/// How many readings may follow the first: of a copy, and of a process that runs on.
const MAX_COPIES: usize = 5;
const SMEARED_READINGS: usize = 2;

struct Inspector<'a> {
    context: Context<'a>,
    process: Process,
    task: u32,
    suspects: Suspects,
    paused: Duration,
    has_io_uring: bool,
}

pub fn inspect(request: &Request, control: &Control) -> Result<Inspection> {
    let pid = request.pid;
    ensure!(pid != std::process::id(), "tracer cannot inspect itself");
    let gone = || anyhow!("process {pid} has ended, or is a kernel thread");
    let task = procfs::live_thread(pid, |_| false).ok_or_else(gone)?;
    let refusal = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            anyhow!(
                "the memory of process {pid} may not be read; run as root, or add CAP_SYS_PTRACE"
            )
        }
        _ => gone(),
    };
    let (process, root) = (Process::open(task).map_err(refusal)?, Root::of(task).map_err(refusal)?);
    let (name, program) = (procfs::name(pid), procfs::program(task).unwrap_or_default());
    let threads = procfs::threads(pid).count() as u32;

    let states = threads::states(request);
    let layout = process.layout().map_err(refusal)?;
    let modules = Modules::open(&layout, &process.memory(&layout), &root, &program);
    let context = Context::new(request, control, modules);
    let mut inspector = Inspector {
        context,
        process,
        task,
        suspects: Suspects::default(),
        paused: Duration::ZERO,
        has_io_uring: false,
    };
    let (judged, mut gaps) = inspector.read(&states, layout, true)?;
    if inspector.has_io_uring {
        gaps.blindness.hidden_pointers += KERNEL_POINTERS;
        gaps.reasons.push(Limit::KernelPointers("io_uring"));
    }
    let mut inspection = summarize(inspector.context, inspector.suspects, judged, gaps)?;
    inspection.process = crate::Process {
        pid,
        name,
        program: escape::text(&program),
        threads,
        ..inspection.process
    };
    inspection.paused = inspector.paused;
    Ok(inspection)
}

pub fn measure(pid: u32, control: &Control) -> Option<HeapSize> {
    let process = Process::open(procfs::live_thread(pid, |_| false)?).ok()?;
    let layout = process.layout().ok()?;
    let memory = process.memory(&layout);
    let image = Image { memory: &memory, layout: &layout, threads: &[], kernel_words: &[] };
    let walk::Heap { blocks, facts, .. } = walk::walk(&image, true, control).ok()?;
    let mut size = HeapSize::default();
    for block in blocks.iter() {
        size.bytes += block.size;
        size.resident += match block.size {
            ..PAGE_SIZE => block.size,
            _ => layout.data.bytes_within(block.range()),
        };
    }
    let is_whole = facts.damaged <= size.bytes / 100 && !process.is_gone.load(Relaxed);
    (facts.allocator.is_some() && is_whole).then_some(size)
}

impl Inspector<'_> {
    /// A process that has only just become idle is read once more, since that gives an exact answer.
    fn read(
        &mut self,
        states: &threads::States,
        layout: Layout,
        may_start_over: bool,
    ) -> Result<(Judged, Gaps)> {
        let request = self.context.request;
        let seen = states.iter().map(|(&task, state)| state.thread(request.pid, task));
        let seen: Vec<Thread> = seen.chain(threads::held_threads(request)).collect();
        let kernel = KernelPointers::of(self.task);
        self.has_io_uring = kernel.has_io_uring;
        let words = [kernel.registered(), pipe_words(&kernel)].concat();
        let memory = self.process.memory(&layout);
        let image =
            Image { memory: &memory, layout: &layout, threads: &seen, kernel_words: &words };
        let is_running = states.values().any(|state| state.wait.is_none());
        let reading = Reading::take(&mut self.context, &image, is_running)?;
        let mut judged = self.suspects.narrow(reading, &memory, !request.is_exact, false);
        self.check_alive()?;
        let mut active = threads::have_run(states);
        let damaged = judged.reading.facts.damaged;
        let mut gaps = Gaps { unreadable: layout.unreadable, ..Default::default() };
        let can_prove = fixed_limits(&self.context, &judged).is_empty() && layout.unreadable == 0;
        let mut pauser = Pauser { request, habits: Habits::default() };

        if active.is_empty() && can_prove && judged.has_lost_blocks() && !states.is_empty() {
            let (paused, ()) = pauser.pause(Some(states), |_| ())?;
            self.paused += paused.duration;
            if paused.was_still {
                let mut reading = judged.into_reading();
                reading.add_registers(&paused.threads);
                self.suspects = Suspects::default();
                judged = self.suspects.narrow(reading, &memory, !request.is_exact, false);
                add_unread_registers(&mut gaps, &paused);
            } else {
                active.extend(states.keys());
            }
        }
        if active.is_empty() {
            gaps.unreadable += self.process.failed_bytes.load(Relaxed);
            return Ok((judged, Gaps { damaged, ..gaps }));
        }
        if !(can_prove && judged.has_lost_blocks()) && damaged == 0 {
            return Ok((judged, gaps));
        }
        drop(judged);
        if let Some(states) = may_start_over.then(|| threads::if_idle(request)).flatten() {
            self.suspects = Suspects::default();
            return self.read(&states, self.process.layout().map_err(|_| self.gone())?, false);
        }
        self.read_again(&mut pauser, &active, layout.data.bytes(), damaged)
    }

    fn read_again(
        &mut self,
        pauser: &mut Pauser,
        active: &[u32],
        data_bytes: u64,
        mut damaged: u64,
    ) -> Result<(Judged, Gaps)> {
        let mut may_copy = data_bytes <= MAX_COPIED_BYTES && !pauser.request.never_stop;
        let (mut readings, mut exact_readings) = (0, 0);
        loop {
            if !pauser.request.never_stop {
                pauser.habits.watch(active);
            }
            let (judged, paused, is_exact) =
                self.read_with_pause(pauser, &mut may_copy, data_bytes)?;
            self.check_alive()?;
            (readings, exact_readings) = (readings + 1, exact_readings + usize::from(is_exact));
            // A thread that was stopped inside the allocator makes the heap look damaged, but only once.
            damaged = damaged.min(judged.reading.facts.damaged);
            let is_proved = is_exact && exact_readings >= 2;
            let limit = if may_copy { MAX_COPIES } else { SMEARED_READINGS };
            if is_proved
                || readings >= limit
                || !judged.has_lost_blocks() && (damaged == 0 || !may_copy)
            {
                let mut gaps =
                    Gaps { damaged: if is_exact { damaged } else { 0 }, ..Default::default() };
                gaps.blindness.is_smeared = !is_proved;
                gaps.reasons.extend((!is_proved).then_some(Limit::Busy));
                add_unread_registers(&mut gaps, &paused);
                return Ok((judged, gaps));
            }
        }
    }

    /// Also returns whether the reading is of one moment. Clears `may_copy` if a copy takes too long.
    fn read_with_pause(
        &mut self,
        pauser: &Pauser,
        may_copy: &mut bool,
        data_bytes: u64,
    ) -> Result<(Judged, Paused, bool)> {
        self.context.control.report("checking again", 0, 0)?;
        let kernel = KernelPointers::of(self.task);
        let mut words = kernel.registered();
        // The buffer is written here, so that its page faults do not lengthen the pause.
        let buffer = may_copy.then(|| vec![1; (data_bytes + data_bytes / 4 + (1 << 20)) as usize]);
        let (process, old_layout) = (&self.process, self.process.layout());
        let old_layout = old_layout.map_err(|_| self.gone())?;
        let (paused, (copy, in_pipes)) = pauser.pause(None, |threads| {
            let deadline = Instant::now() + MAX_COPY_TIME;
            let copy = buffer.and_then(|buffer| {
                let layout = process.layout().ok()?;
                Some((process.copy(&layout, buffer, deadline)?, layout))
            });
            if copy.is_none() {
                threads
                    .iter_mut()
                    .for_each(|thread| copy_frames(thread, &process.memory(&old_layout)));
            }
            (copy, pipe_words(&kernel))
        })?;
        self.paused += paused.duration;
        words.extend(kernel.registered().into_iter().chain(in_pipes));
        *may_copy = copy.is_some();
        let live = self.process.memory(&old_layout);
        let (memory, layout): (&dyn Memory, _) = match &copy {
            Some((copy, layout)) => (copy, layout),
            None => (&live, &old_layout),
        };
        let is_exact = copy.is_some() && paused.was_still;
        let image = Image { memory, layout, threads: &paused.threads, kernel_words: &words };
        let reading = Reading::take(&mut self.context, &image, true)?;
        Ok((
            self.suspects.narrow(reading, memory, !pauser.request.is_exact, !is_exact),
            paused,
            is_exact,
        ))
    }

    fn check_alive(&self) -> Result<()> {
        if self.process.is_gone.load(Relaxed) { Err(self.gone()) } else { Ok(()) }
    }

    fn gone(&self) -> anyhow::Error {
        anyhow!(
            "process {} ended or started another program while it was read",
            self.context.request.pid
        )
    }
}

fn pipe_words(kernel: &KernelPointers) -> Vec<u64> {
    kernel.in_pipes().flat_map(|bytes| words_of(&bytes)).collect()
}

fn copy_frames(thread: &mut Thread, memory: &dyn Memory) {
    let Some(start) = thread.stack_start.filter(|&start| start < crate::arch::ADDRESS_END) else {
        return;
    };
    let mut words = vec![0; (FRAME_PAGES * PAGE_SIZE / 8) as usize];
    memory.read(start / PAGE_SIZE * PAGE_SIZE, bytemuck::cast_slice_mut(&mut words));
    thread.frames = words.split_off((start % PAGE_SIZE / 8) as usize);
}

fn add_unread_registers(gaps: &mut Gaps, paused: &Paused) {
    gaps.blindness.hidden_pointers += CALLEE_SAVED_REGISTERS * u64::from(paused.unread)
        + ALL_REGISTERS * u64::from(paused.running);
    let threads = paused.unread + paused.running;
    gaps.reasons.extend((threads > 0).then_some(Limit::UnreadRegisters(threads)));
}
