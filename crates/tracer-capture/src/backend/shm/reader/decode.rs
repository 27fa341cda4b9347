//! Turns the records of one process into events.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;
use tracer_common::{
    pool::MAX_POOLS,
    python,
    sampler::Mean,
    shm::record::{flag, kind},
};
use tracer_format::{
    escape,
    ids::{Nanos, ProcessId, StackId, ThreadId},
};
use tracer_linux::procfs;

use super::{
    pass::Pass,
    ring::{Corrupt, Record},
    stacks::StackReader,
};
use crate::{
    backend::{
        region,
        shm::{
            process_file::ProcessFile,
            shared::{Wait, WaitReason},
            stamp::Moment,
        },
    },
    event::{
        BlockEvent, BlockOp, Caller, Counts, Event, HeapEvent, Input, Kind, PoolEvent, RegionEvent,
        Sample,
    },
    unwind::{StackPath, Unwound},
};

/// How many of the latest mappings can have overtaken a call that unmaps.
const MAX_RECENT_MAPPINGS: usize = 256;

/// How many block events are passed on together.
const MAX_BLOCK_EVENTS: usize = 4096;

pub struct Thread {
    pub id: ThreadId,
    /// In the process's own pid namespace. It is zero for a main thread that has recorded nothing.
    inner_tid: u32,
    tid: u32,
    pub counts: Counts,
    has_exited: bool,
    /// The Python frames of its next stack, which may come in another ring.
    python: Vec<python::Frame>,
}

/// What a ring's next record is relative to.
#[derive(Default)]
pub struct RingState {
    pub thread: Option<Thread>,
    path: StackPath,
    pub is_closed: bool,
}

pub struct Decoder {
    pub id: ProcessId,
    pub pid: u32,
    /// The threads that have no ring at the moment, by their `inner_tid`.
    pub ringless: FxHashMap<u32, Thread>,
    ids_by_inner_tid: FxHashMap<u32, ThreadId>,
    recent_mappings: VecDeque<Moment>,
    /// What the process has passed to `_exit`.
    pub exit_status: Option<u8>,
    /// Present for a process that was attached to.
    attached: Option<Arc<ProcessFile>>,
    /// The end of the poll in which the mappings of such a process were last read.
    mappings_read_at: u64,
}

fn name_of(words: [u64; 2]) -> String {
    escape::bytes(bytemuck::bytes_of(&words).split(|&byte| byte == 0).next().unwrap_or_default())
}

impl Decoder {
    fn new(id: ProcessId, pid: u32, attached: Option<Arc<ProcessFile>>) -> Self {
        let (ringless, ids_by_inner_tid, recent_mappings, exit_status) = Default::default();
        Self {
            id,
            pid,
            ringless,
            ids_by_inner_tid,
            recent_mappings,
            exit_status,
            attached,
            mappings_read_at: 0,
        }
    }

    /// For a new process of a command. Announces its main thread.
    pub fn begun(id: ProcessId, pid: u32, name: String, time: Nanos, pass: &mut Pass) -> Self {
        let mut decoder = Self::new(id, pid, None);
        let main = decoder.start_thread(0, pid, name, time, pass);
        decoder.ringless.insert(0, main);
        decoder
    }

    pub fn attached(id: ProcessId, pid: u32, file: Arc<ProcessFile>) -> Self {
        Self::new(id, pid, Some(file))
    }

    /// A process that was attached to does not wait for us, so its next stacks need the new code now.
    fn read_mappings(&mut self, pass: &mut Pass) {
        let poll = pass.interval.end.stamp;
        if self.attached.is_some()
            && std::mem::replace(&mut self.mappings_read_at, poll) != poll
            && let Some(tid) = procfs::live_thread(self.pid, |_| false)
            && let Ok((root, mappings)) = procfs::root_and_mappings(tid)
        {
            pass.sink.input(Input::Mappings { process: self.id, root, mappings });
        }
    }

    #[inline]
    fn send(&self, time: Nanos, kind: Kind, stack: Unwound, pass: &mut Pass) {
        self.send_blocks(pass);
        pass.sink.unwound_event(Event { time, process: self.id, kind }, stack);
    }

    pub fn send_blocks(&self, pass: &mut Pass) {
        if !pass.blocks.events.is_empty() {
            pass.sink.block_events(self.id, std::mem::take(&mut pass.blocks));
        }
    }

    #[inline]
    fn add_block(&self, event: BlockEvent, pass: &mut Pass) {
        if pass.blocks.events.len() >= MAX_BLOCK_EVENTS {
            self.send_blocks(pass);
            pass.blocks.events.reserve(MAX_BLOCK_EVENTS);
        }
        pass.blocks.push(event);
    }

    #[inline]
    pub fn decode(
        &mut self,
        mut record: Record,
        ring: &mut RingState,
        pass: &mut Pass,
    ) -> Result<(), Corrupt> {
        let (head, time) = (record.head, pass.interval.time_of(record.stamp));
        let Some(thread) = ring.thread.as_mut().filter(|_| head.kind() != kind::THREAD_START)
        else {
            return self.take_ring(record, ring, time, pass);
        };
        let by = Caller { thread: thread.id, calls: head.calls() };
        let block =
            |op, address| BlockEvent { op, time, by, address, size: 0, stack: StackId::LOST };
        match head.kind() {
            kind::ALLOC => {
                let [address, size] = record.take()?;
                let [mean] = if pass.is_sampled { record.take()? } else { [0] };
                let refills = u32::from(head.flags() >> flag::POOL_SHIFT).checked_sub(1);
                if size > i64::MAX as u64
                    || refills.is_some_and(|pool| pool as usize >= pass.pool_count)
                {
                    return Err(Corrupt);
                }
                thread.counts.calls += 1;
                thread.counts.bytes = thread.counts.bytes.saturating_add(size);
                let unwound = self.stacks(&mut ring.path, thread).read(record, None, pass)?;
                if head.flags() & flag::COMMITS != 0 {
                    self.add_block(block(BlockOp::Commit, 0), pass);
                }
                if pass.is_sampled || refills.is_some() {
                    let mean = if mean == 0 {
                        0.0
                    } else {
                        Mean(mean).bytes().min(Mean::MAX_BYTES as f64)
                    };
                    let sample = Sample { by, address, size, mean, refills, gated: true };
                    self.send(time, Kind::Alloc(sample), unwound, pass);
                    return Ok(());
                }
                let stack = unwound.stack;
                self.add_block(BlockEvent { size, stack, ..block(BlockOp::Alloc, address) }, pass);
                if unwound.root != StackId::WHOLE {
                    pass.blocks.imperfect_roots.push(unwound.root);
                }
            }
            kind::FREE => self.add_block(block(BlockOp::Free, record.take::<1>()?[0]), pass),
            kind::RELEASE => self.add_block(block(BlockOp::Release, record.take::<1>()?[0]), pass),
            kind::COMMIT => self.add_block(block(BlockOp::Commit, 0), pass),
            kind::PYTHON_FRAMES..=kind::MAPPING_STACK => {
                self.stacks(&mut ring.path, thread).read_python(record, pass)?
            }
            _ => return self.decode_rare(record, ring, time, pass),
        }
        Ok(())
    }

    #[inline]
    fn stacks<'a>(&'a self, path: &'a mut StackPath, thread: &'a mut Thread) -> StackReader<'a> {
        let (process, attached) = (self.id, self.attached.as_deref());
        StackReader { process, attached, path, python: &mut thread.python }
    }

    /// For the record by which a thread begins to use a ring.
    fn take_ring(
        &mut self,
        mut record: Record,
        ring: &mut RingState,
        time: Nanos,
        pass: &mut Pass,
    ) -> Result<(), Corrupt> {
        let tid = record.take::<1>()?[0] as u32;
        if let Some(mut earlier) = ring.thread.take() {
            self.exit_thread(&mut earlier, time, pass);
            self.end_thread(earlier, time, pass);
        }
        let thread = match record.head.kind() {
            _ if ring.is_closed => return Err(Corrupt),
            kind::THREAD_MOVED => self.ringless.remove(&tid).ok_or(Corrupt)?,
            kind::THREAD_START if record.head.flags() != 0 && self.ringless.contains_key(&0) => {
                Thread { inner_tid: tid, ..self.ringless.remove(&0).ok_or(Corrupt)? }
            }
            kind::THREAD_START => {
                let outer =
                    self.attached.as_ref().and_then(|_| procfs::thread_by_inner_id(self.pid, tid));
                self.start_thread(tid, outer.unwrap_or(tid), name_of(record.take()?), time, pass)
            }
            _ => return Err(Corrupt),
        };
        self.ids_by_inner_tid.insert(tid, thread.id);
        *ring = RingState { thread: Some(thread), ..RingState::default() };
        Ok(())
    }

    fn start_thread(
        &self,
        inner_tid: u32,
        tid: u32,
        name: String,
        time: Nanos,
        pass: &mut Pass,
    ) -> Thread {
        let id = pass.ids.thread();
        self.send(
            time,
            Kind::ThreadStart { thread: id, pid: self.pid, tid, name },
            Unwound::LOST,
            pass,
        );
        let (counts, python) = Default::default();
        Thread { id, inner_tid, tid, counts, has_exited: false, python }
    }

    fn exit_thread(&self, thread: &mut Thread, time: Nanos, pass: &mut Pass) {
        if !std::mem::replace(&mut thread.has_exited, true) {
            let exit = || Kind::ThreadExit { thread: thread.id, tid: thread.tid, held: false };
            pass.notices.push(Event { time, process: self.id, kind: exit() });
            self.send(time, exit(), Unwound::LOST, pass);
        }
    }

    pub fn end_thread(&mut self, thread: Thread, time: Nanos, pass: &mut Pass) {
        if self.ids_by_inner_tid.get(&thread.inner_tid) == Some(&thread.id) {
            self.ids_by_inner_tid.remove(&thread.inner_tid);
        }
        let end =
            Kind::ThreadEnd { thread: thread.id, counts: thread.reported_counts(), run_time: 0 };
        self.send(time, end, Unwound::LOST, pass);
    }

    #[cold]
    fn decode_rare(
        &mut self,
        mut record: Record,
        ring: &mut RingState,
        time: Nanos,
        pass: &mut Pass,
    ) -> Result<(), Corrupt> {
        let (head, thread) = (record.head, ring.thread.as_mut().ok_or(Corrupt)?);
        let wait = |reason| Wait { process: self.id, pid: self.pid, tid: thread.inner_tid, reason };
        match head.kind() {
            kind::RESTORE => {
                let event = HeapEvent::Restore(thread.id, record.take::<1>()?[0]);
                self.send(time, Kind::Heap(event), Unwound::LOST, pass);
            }
            kind::ALLOCATOR_USED => thread.counts.allocators |= 1 << (head.flags() % 64),
            kind::POOL_TAKE | kind::POOL_GIVE
                if usize::from(head.flags()) < pass.pool_count.min(MAX_POOLS) =>
            {
                let ([address, size], by) =
                    (record.take()?, Caller { thread: thread.id, calls: head.calls() });
                let event = PoolEvent {
                    pool: head.flags().into(),
                    taken: head.kind() == kind::POOL_TAKE,
                    by,
                    address,
                    size,
                };
                let stack = self.stacks(&mut ring.path, thread).read(record, None, pass)?;
                self.send(time, Kind::Pool(event), stack, pass);
            }
            kind::REGION => {
                let (arguments, [result, began, function]) = (record.take()?, record.take()?);
                let event =
                    region::event(head.flags().into(), arguments, result, self.time_before(began));
                let is_mapping = matches!(event, RegionEvent::Map(..) | RegionEvent::Move { .. });
                let time = if is_mapping {
                    self.date_mapping(Moment { stamp: record.stamp, time })
                } else {
                    time
                };
                let mut stack =
                    self.stacks(&mut ring.path, thread).read(record, Some(function), pass)?;
                if let RegionEvent::Map(range, _) = &event {
                    let len = range.end - range.start;
                    stack = pass.sink.unwinder().take_announced(self.id, len).unwrap_or(stack);
                }
                self.send(time, Kind::Region(thread.id, event), stack, pass);
            }
            kind::THREAD_NAME => {
                let [tid, first, second] = record.take()?;
                if let Some(&id) = self.ids_by_inner_tid.get(&(tid as u32)) {
                    self.send(
                        time,
                        Kind::ThreadName(id, name_of([first, second])),
                        Unwound::LOST,
                        pass,
                    );
                }
            }
            kind::THREAD_EXIT => self.exit_thread(thread, time, pass),
            kind::CLOSE => {
                self.ringless.extend(ring.thread.take().map(|thread| (thread.inner_tid, thread)));
                ring.is_closed = true;
            }
            kind::CODE_CHANGED => {
                pass.waits.push(wait(WaitReason::CodeChanged));
                self.read_mappings(pass);
            }
            kind::EXITING => {
                let ([status, stack_pointer], registers) = (record.take()?, record.take()?);
                let can_park_others = head.flags() & flag::CAN_PARK != 0;
                let reason = WaitReason::Exiting { stack_pointer, registers, can_park_others };
                pass.waits.extend((head.flags() != 0).then(|| wait(reason)));
                self.exit_status.get_or_insert(status as u8);
            }
            _ => return Err(Corrupt),
        }
        Ok(())
    }

    /// Gives each mapping a later time than the one before, so that times tell them apart.
    fn date_mapping(&mut self, Moment { stamp, time }: Moment) -> Nanos {
        let time = self.recent_mappings.back().map_or(time, |last| time.max(last.time + 1));
        self.recent_mappings.push_back(Moment { stamp, time });
        self.recent_mappings
            .drain(..self.recent_mappings.len().saturating_sub(MAX_RECENT_MAPPINGS));
        time
    }

    /// A time that separates the mappings from before this stamp from those after it.
    fn time_before(&self, stamp: u64) -> Nanos {
        let later = self.recent_mappings.iter().rev().take_while(|mapping| mapping.stamp > stamp);
        later.last().map_or(Nanos::MAX, |first| first.time.saturating_sub(1))
    }
}

impl Thread {
    /// A thread that has called an allocator counts as having allocated, even if no block was sampled.
    pub fn reported_counts(&self) -> Counts {
        Counts { calls: self.counts.calls.max((self.counts.allocators != 0).into()), ..self.counts }
    }
}
