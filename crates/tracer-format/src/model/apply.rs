//! Checks each record and applies it to the model.

use anyhow::{Context, Result, ensure};

use super::{Inspection, Model, Process, Thread};
use crate::{
    amount::Amount,
    escape,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{self, Layer, Record, Sampling, Tick},
};

/// Reports have a figure for each pool and each event in every thread, so both are limited. No real
/// trace comes near these limits.
const MAX_POOLS: usize = 64;
const MAX_SOURCES: usize = 1024;

impl Model {
    /// Fails if the record refers to something unknown or exceeds a limit.
    pub fn apply(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Start(_) => anyhow::bail!("it starts twice"),
            Record::End(end) => {
                self.advance(end.time);
                self.complete = true;
            }
            Record::Process(record) => {
                let mean = if let Sampling::Every(mean) = self.start.sampling { mean } else { 0.0 };
                self.advance(record.time);
                self.processes.entry(record.id).or_insert_with(|| Process::new(record, mean));
            }
            Record::ProcessEnd(end) => {
                let process = self.process_at(end.id, end.time)?;
                // The wait for an inspection would look like a time in which the heap stayed level.
                let held_at = process.inspection.as_ref().map(|it| it.time.max(process.started));
                let time = held_at.unwrap_or(end.time).min(end.time);
                (process.ended, process.fate) = (Some(time), Some(end.fate));
            }
            Record::Thread(thread) => self.add_thread(thread)?,
            Record::ThreadName(record) => {
                let thread = self.thread_mut(record.id)?;
                thread.name = escape::text(record.name);
                let (process, tid, name) = (thread.process, thread.tid, thread.name.clone());
                let process = self.process_at(process, 0)?;
                if process.pid == tid {
                    process.name = name;
                }
            }
            Record::ThreadExit(exit) => self.thread_mut(exit.id)?.exit = Some(exit.time),
            Record::HeapEnd(end) => {
                self.process_at(end.process, end.time)?.heap_ended = Some(end.time)
            }
            Record::Calls(calls) => {
                let thread = self.thread_mut(calls.thread)?;
                if calls.calls > thread.counted.blocks {
                    thread.counted = Amount::exact(calls.calls, calls.bytes);
                }
                let process = thread.process;
                self.process_at(process, 0)?.used_allocators |= calls.allocators;
            }
            Record::Module(module) => self.stacks.add_module(module),
            Record::Placement(it) => drop(self.stacks.placements.insert(it.build_id.clone(), it)),
            Record::Frame(frame) => self.stacks.add_frame(frame)?,
            Record::LateFrame(frame) => self.stacks.replace_frame(frame)?,
            Record::Stacks(stacks) => self.stacks.add_nodes(stacks)?,
            Record::Tick(tick) => self.tick(Layer::Heap, tick)?,
            Record::LayerTick(it) => self.tick(it.layer, it.tick)?,
            Record::Pool(pool) => {
                ensure!(self.pools.len() < MAX_POOLS, "it has more than {MAX_POOLS} pools");
                self.pools.push(escape::text(pool.name));
            }
            Record::PoolProbed(it) => {
                ensure!((it.pool as usize) < self.pools.len(), "a record names an unknown pool");
                self.process_at(it.process, 0)?.pools.insert(it.pool);
            }
            Record::Census(it) => self.process_at(it.process, it.time)?.censuses.push(it),
            Record::Reading(it) => self.process_at(it.process, it.time)?.readings.push(it),
            Record::Gauge(it) => {
                self.process_at(it.process, it.time)?.gauges.entry(it.kind).or_default().push(it)
            }
            Record::Ages(ages) => {
                ensure!(
                    ages.stacks.iter().all(|it| self.stacks.contains(it.stack)),
                    "an age names an unknown stack"
                );
                let process = ages.process;
                self.process_at(process, 0)?.ages = Some(ages);
            }
            Record::Snapshot(snapshot) => self.snapshot = Some(snapshot),
            Record::Inspection(inspection) => self.add_inspection(inspection)?,
            Record::NotInspected(it) => {
                self.process_at(it.process, 0)?.not_inspected = Some(escape::text(it.reason))
            }
            Record::Source(mut source) => {
                ensure!(self.sources.len() < MAX_SOURCES, "it has more than {MAX_SOURCES} events");
                source.name = escape::text(source.name);
                self.sources.push(source);
            }
            Record::Samples(samples) => {
                self.check_references(
                    samples.process,
                    samples.weights.iter().map(|it| (it.thread, it.stack)),
                )?;
                self.process_at(samples.process, samples.time)?.add_samples(samples);
            }
            Record::Fields(fields) => self.process_at(fields.process, 0)?.add_fields(fields),
            Record::SampleLosses(lost) => {
                self.lost_samples = self.lost_samples.saturating_add(lost.samples)
            }
            Record::Memory(memory) => {
                self.process_at(memory.process, memory.time)?.memory.push(memory)
            }
            Record::Mean(mean) => {
                ensure!(mean.bytes.is_finite(), "a sampling mean is not a finite number");
                let process = self.process_at(mean.process, 0)?;
                process.mean = process.mean.max(mean.bytes);
            }
            Record::Probed(probed) => {
                self.process_at(probed.process, 0)?.probed.insert(probed.allocator);
            }
            Record::Engine(it) => {
                let (process, reason) = (it.process, escape::text(&it.reason));
                self.process_at(process, 0)?.engine = Some(recording::Engine { reason, ..it });
            }
            Record::Runtime(it) => {
                let (process, obstacle) = (it.process, it.obstacle.as_ref().map(escape::text));
                self.process_at(process, 0)?.runtime = Some(recording::Runtime { obstacle, ..it });
            }
            Record::Halted(it) => {
                let process = self.process_at(it.process, 0)?;
                process.longest_stop = process.longest_stop.max(it.time);
            }
            Record::Caveat(caveat) => {
                self.process_at(caveat.process, caveat.time)?.add_caveat(caveat)
            }
            Record::Overhead(overhead) => {
                self.process_at(overhead.process, 0)?.overhead = overhead.cost
            }
            Record::Losses(losses) => {
                if losses.events() > losses.late_frees {
                    self.last_loss = Some(self.now);
                }
                self.losses = self.losses.combine(losses, u64::saturating_add)
            }
            Record::Scope(scope) => self.scope = Some(escape::text(scope.wanted)),
            Record::Missed(missed) => self.missed = self.missed.saturating_add(missed.processes),
            Record::Container(container) => {
                self.process_at(container.process, 0)?.set_container(container)
            }
            Record::OutOfMemory(killed) => self.process_at(killed.process, 0)?.out_of_memory = true,
            Record::Merged(merged) => self.thread_mut(merged.thread)?.count = merged.threads,
            Record::LayerSummary(summary) => {
                let sites = summary.sites.iter().map(|it| (it.thread, it.stack));
                let pairs = summary.pairs.iter().flat_map(|pair| [pair.from, pair.to]);
                let steps = summary.steps.iter().map(|it| it.owner);
                self.check_references(
                    summary.process,
                    sites.chain(pairs.map(|it| (it, StackId::LOST))).chain(steps),
                )?;
                self.process_at(summary.process, 0)?
                    .layer_totals_mut(summary.layer)
                    .add_summary(summary);
            }
            Record::SummaryEnd(summary_end) => {
                self.advance(summary_end.time);
                self.last_loss = summary_end.last_loss;
                self.summary_end = Some(summary_end);
            }
        }
        Ok(())
    }

    pub(super) fn tick(&mut self, layer: Layer, tick: Tick) -> Result<()> {
        let changes = tick.changes.iter().map(|it| (it.thread, it.stack));
        let transfers =
            tick.transfers.iter().flat_map(|it| [(it.thread, it.stack), (it.to, it.stack)]);
        self.check_references(tick.process, changes.chain(transfers))?;
        self.process_at(tick.process, tick.time)?.layer_totals_mut(layer).apply(tick);
        Ok(())
    }

    fn add_inspection(&mut self, record: recording::Inspection) -> Result<()> {
        let owners = record.traced.iter().flat_map(|blocks| {
            blocks.under.iter().chain([&blocks.stack]).map(|&stack| (blocks.thread, stack))
        });
        self.check_references(record.process, owners)?;
        let (id, time, is_snapshot) = (record.process, record.time, self.snapshot.is_some());
        let inspection = Inspection::new(record, &mut self.stacks)?;
        let process = self.process_at(id, time)?;
        if let Some(allocator) = inspection.summary.allocator.filter(|_| is_snapshot) {
            process.probed.insert(allocator);
            process.used_allocators |= allocator.bit();
        }
        process.inspection = Some(inspection);
        self.has_inspections = true;
        Ok(())
    }

    pub fn advance(&mut self, time: Nanos) {
        self.now = self.now.max(time);
    }

    pub(super) fn process_at(&mut self, id: ProcessId, time: Nanos) -> Result<&mut Process> {
        self.advance(time);
        self.processes.get_mut(&id).context("a record names an unknown process")
    }

    fn thread_mut(&mut self, id: ThreadId) -> Result<&mut Thread> {
        self.threads.get_mut(&id).context("a record names an unknown thread")
    }

    fn add_thread(&mut self, record: recording::Thread) -> Result<()> {
        let recording::Thread { id, process, time, tid, name } = record;
        ensure!(!self.threads.contains_key(&id), "a thread starts twice");
        ensure!(id != ThreadId::UNKNOWN, "a thread has a reserved id");
        self.process_at(process, time)?.threads.push(id);
        let name = escape::text(name);
        let thread = Thread {
            id,
            process,
            tid,
            started: time,
            name,
            exit: None,
            counted: Amount::default(),
            count: 1,
        };
        self.threads.insert(id, thread);
        Ok(())
    }

    fn check_references(
        &self,
        process: ProcessId,
        named: impl Iterator<Item = (ThreadId, StackId)>,
    ) -> Result<()> {
        for (thread, stack) in named {
            let thread = self.threads.get(&thread).filter(|thread| thread.process == process);
            ensure!(thread.is_some(), "a tick names an unknown thread");
            ensure!(self.stacks.contains(stack), "a tick names an unknown stack");
        }
        Ok(())
    }
}
