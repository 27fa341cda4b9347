//! The [`Backend`] half of the eBPF backend.

use std::{collections::VecDeque, sync::Arc};

use anyhow::{Result, ensure};
use tracer_common::state::{BlockKey, command, region_mode};
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{Limit, SampleLosses},
};
use tracer_linux::{
    binary::{Library, MAX_MAPPED, Python},
    procfs,
};

use super::{
    blocked_threads, decode,
    instrument::Instrumenter,
    kernel::Kernel,
    losses::LossCounters,
    perf::{PerfEvents, PerfPlan},
    programs::Link,
    serials::SharedSerials,
};
use crate::{
    backend::{
        Backend, Change, Instrumented, Lifecycle, MappedCode, Outbox, Pause, SeccompFilter, Timing,
    },
    event::{Fact, Input, ThreadCounts},
    ledger::Request,
};

/// How many blocks one call of [`Backend::work`] stops watching. The controller is locked
/// meanwhile.
const UNWATCHED_PER_CALL: usize = 4096;

pub struct EbpfBackend {
    pub kernel: Kernel,
    pub heap: Instrumenter,
    pub perf_events: PerfEvents,
    pub plan: PerfPlan,
    pub serials: SharedSerials,
    pub losses: LossCounters,
    /// The blocks whose frees the kernel is to stop watching for. They wait while the ring is full.
    pub unwatched: VecDeque<BlockKey>,
    /// Closing a perf probe holds up the attaching of others, so these are closed after that.
    pub detection_links: Vec<Link>,
    pub library: Arc<Library>,
    pub outbox: Outbox,
}

impl EbpfBackend {
    fn open_perf_events(&mut self, process: ProcessId, pid: u32) -> Result<()> {
        if !self.perf_events.cover_running(pid, &mut self.kernel)? {
            self.outbox.caveat(process, Limit::EventsPartial);
        }
        Ok(())
    }
}

impl Backend for EbpfBackend {
    fn start(&mut self, code: &MappedCode, time: Nanos) -> Result<()> {
        let (process, pid) = (code.process.id, code.process.pid);
        let serial = self.kernel.command([command::SERIAL]);
        self.serials.lock().bind(serial, process);
        // The first sample must have its Python frames too.
        if !self.plan.sources.is_empty() {
            self.find_interpreter(code);
        }
        // Off-CPU time needs ids for the threads that are blocked already.
        let mut threads = Vec::new();
        for tid in self.plan.off_cpu.iter().flat_map(|_| procfs::threads(pid)) {
            let thread = self.kernel.preset_thread_serial(serial, tid);
            threads.extend(thread.map(|thread| (tid, self.serials.lock().thread(thread, process))));
        }
        self.open_perf_events(process, pid)?;
        let enrolled = self.kernel.command([command::ENROLL, pid.into(), serial.into()]);
        ensure!(enrolled != 0, "too many processes; raise --max-threads");
        let Some(source) = self.plan.off_cpu.map(|config| config.source()) else { return Ok(()) };
        for (tid, id) in threads {
            if let Some(thread) = blocked_threads::read(id, pid, tid, source) {
                self.outbox.send(Input::BlockedThread { process, time, thread });
            }
        }
        Ok(())
    }

    fn start_at_exec(&mut self, pid: u32) -> Result<()> {
        self.kernel.enroll_at_exec(pid)?;
        // Samples count only from the `exec` on, since the process has no serial number before.
        self.perf_events.cover(pid, &[pid], &mut self.kernel)
    }

    fn stop(&mut self, process: ProcessId) {
        self.heap.remove(process);
        let serial = self.serials.lock().serial_of(process);
        serial.into_iter().for_each(|serial| self.kernel.forget_process(serial));
        self.serials.lock().process_ended(process);
    }

    fn stop_heap(&mut self, process: ProcessId) {
        self.heap.stop(process);
    }

    fn pause_heap(&mut self, process: ProcessId) -> Pause {
        self.heap.stop(process);
        // The growth of the allocator's memory is now all that is seen of the heap.
        let serial = self.serials.lock().serial_of(process);
        drop(serial.map(|serial| self.kernel.set_region_mode(serial, region_mode::WITH_ARENAS)));
        if self.heap.can_take_turns() { Pause::Resumable } else { Pause::Final }
    }

    fn resume_heap(&mut self, process: ProcessId) {
        self.heap.resume(process);
    }

    fn stop_all(&mut self) {
        self.kernel.command([command::STOP]);
    }

    fn current_process(&self, pid: u32) -> Option<ProcessId> {
        self.kernel.process_serial(pid).map(|serial| self.serials.lock().process(serial))
    }

    fn pids(&self) -> Vec<u32> {
        self.kernel.pids()
    }

    fn follows(&self, pid: u32) -> bool {
        self.kernel.is_enrolled(pid)
    }

    fn withdraw(&mut self, pid: u32) {
        self.kernel.withdraw(pid);
    }

    fn instrument(&mut self, code: &MappedCode) -> Result<Instrumented> {
        self.find_interpreter(code);
        self.heap.instrument(&mut self.kernel.programs, code)
    }

    fn find_interpreter(&mut self, code: &MappedCode) {
        let interpreter = code.mappings.iter().take(MAX_MAPPED).find_map(|mapping| {
            Python::loaded(&*self.library.open(code.root, mapping).ok()??, mapping)
        });
        let serial = self.serials.lock().serial_of(code.process.id);
        if let Some((serial, interpreter)) = serial.zip(interpreter) {
            self.kernel.set_interpreter(serial, interpreter);
        }
    }

    fn seccomp_filters(&mut self, pid: u32) -> Result<Vec<SeccompFilter>> {
        self.kernel.seccomp_filters(pid)
    }

    fn notify(&mut self, change: Change) {
        match change {
            Change::Added(process) => {
                let serial = self.serials.lock().serial_of(process.id);
                self.heap.add(process, serial.unwrap_or(0));
                if self.perf_events.lacks(process.pid)
                    && self.open_perf_events(process.id, process.pid).is_err()
                {
                    self.outbox.caveat(process.id, Limit::EventsPartial);
                }
            }
            Change::Executed { process, pid, timing } => {
                if self.perf_events.renew(pid, timing != Timing::Late, &mut self.kernel).is_err() {
                    self.outbox.caveat(process, Limit::EventsPartial);
                }
            }
            Change::ThreadStarted { timing: Timing::Late, .. } if !self.plan.group_late => {}
            Change::ThreadStarted { tid, .. } => {
                if let Err(error) = self.perf_events.add_group(tid, &mut self.kernel) {
                    log::debug!("group of thread {tid}: {error}");
                    self.outbox.send(Fact::Record(SampleLosses { samples: 1 }.into()));
                }
            }
            Change::LiveThreadExiting { process, next, timing } => {
                self.heap.move_probes(&mut self.kernel.programs, process, next, timing)
            }
        }
    }

    fn steer(&mut self, request: Request) {
        let serial_of = |process| self.serials.lock().serial_of(process);
        match request {
            Request::SetMean(process, bytes) => {
                serial_of(process).into_iter().for_each(|it| self.kernel.set_mean(it, bytes));
            }
            Request::Credit(..) | Request::Share(..) => {}
            Request::Forget(process, addresses) => {
                let Some(process) = serial_of(process).map(u64::from) else { return };
                self.unwatched
                    .extend(addresses.into_iter().map(|address| BlockKey { address, process }));
            }
        }
    }

    fn flush(&mut self) -> Lifecycle {
        self.losses.report(&mut self.kernel, &self.serials, &self.outbox)
    }

    fn work(&mut self) -> bool {
        let mut unwatch = |block: &mut BlockKey| {
            self.kernel.command([command::FORGET, block.process, block.address]) != 0
        };
        for _ in 0..UNWATCHED_PER_CALL {
            if self.unwatched.pop_front_if(&mut unwatch).is_none() {
                break;
            }
        }
        !self.unwatched.is_empty()
    }

    fn tidy(&mut self) {
        self.perf_events.close_ended_groups(&mut self.kernel);
        let unused = self.perf_events.release(|pid| !self.kernel.is_enrolled(pid));
        self.heap.closing.close(unused);
    }

    fn thread_counts(&self) -> Vec<ThreadCounts> {
        let announced = self.kernel.threads().filter(|thread| thread.announced != 0);
        let counts = announced.map(|state| {
            let mut serials = self.serials.lock();
            let process = serials.process(state.process);
            let thread = serials.thread(state.serial, process);
            ThreadCounts { process, thread, counts: decode::counts(&state.counters) }
        });
        counts.collect()
    }

    fn depends_on_live_thread(&self) -> bool {
        self.heap.probes_end_with_thread()
    }

    fn take_own_signal(&mut self, tid: u32, signal: i32) -> bool {
        self.kernel.take_stop_signal(tid, signal)
    }

    fn first_targets_attached(&mut self) {
        self.heap.closing.close(self.detection_links.drain(..));
    }

    fn missing_pool(&self) -> Option<String> {
        self.heap.prober.pools.error_message()
    }

    /// Closing hundreds of perf probes takes many seconds.
    fn take_cleanup(&mut self) -> Box<dyn FnOnce() + Send> {
        let mut links = self.heap.take_links();
        links.push(self.perf_events.close());
        links.append(&mut self.detection_links);
        let mut closing = std::mem::take(&mut self.heap.closing);
        Box::new(move || {
            closing.close(links);
            closing.wait();
        })
    }
}
