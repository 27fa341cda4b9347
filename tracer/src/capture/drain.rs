//! The thread that does nothing but empty the rings, since eBPF cannot wait.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::Sender,
    },
};

use anyhow::Result;
use bytes::BytesMut;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rustc_hash::FxHashMap;
use tracer_common::event as raw;

use super::{Clock, Order, decode, kernel::Rings};
use crate::{
    event::{Backlog, Batch, Event, Input, Kind, StackCopy},
    ids::ThreadId,
    sys::process::raise_priority,
};

/// Milliseconds between passes while events come, and while none do.
const BUSY: u8 = 2;
const IDLE: u8 = 20;
/// A pass takes at most this many records from a ring, so that the other ring gets its turn.
const PASS: usize = 8192;
/// Stack bytes are copied into buffers of this size, which malloc can reuse without system calls.
const BUFFER: usize = 64 << 10;

pub struct Drain {
    rings: Rings,
    wakeups: Epoll,
    clock: Clock,
    backlog: Backlog,
    /// With more waiting than this, stack copies are given up. At twice this, events stay in the ring.
    limit: usize,
    /// Events that are not passed on yet, and whether each needs a stack copy first.
    events: VecDeque<(Event, bool)>,
    /// Each thread's copies, in the order of its events. `None` was given up.
    stacks: FxHashMap<ThreadId, VecDeque<Option<StackCopy>>>,
    /// The bytes of the copies in `stacks`.
    held: usize,
    buffer: BytesMut,
    inputs: Sender<Input>,
    orders: Sender<Order>,
}

impl Drain {
    pub fn new(
        rings: Rings,
        clock: Clock,
        limit: usize,
        inputs: Sender<Input>,
        orders: Sender<Order>,
    ) -> Result<Self> {
        // Edge-triggered, or a ring with anything in it would end every wait at once.
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for ring in [&rings.events, &rings.stacks] {
            wakeups.add(ring, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        }
        let (events, stacks, backlog, buffer) = Default::default();
        Ok(Self {
            rings,
            wakeups,
            clock,
            backlog,
            limit,
            events,
            stacks,
            held: 0,
            buffer,
            inputs,
            orders,
        })
    }

    /// Runs until `stop` is set and the rings are empty.
    pub fn run(mut self, stop: Arc<AtomicBool>) {
        raise_priority();
        loop {
            let (stopping, now) = (stop.load(SeqCst), self.clock.now());
            let waiting = self.backlog.bytes() + self.held + self.events.len() * size_of::<Event>();
            let full = waiting > 2 * self.limit && !stopping;
            let events = if full { 0 } else { self.take_events() };
            let taken = events.max(self.take_stacks(waiting));
            let last = stopping && taken == 0;
            let batch = self.pair(last, (!full && events < PASS).then_some(now));
            if let Some(log) = &mut self.rings.log {
                log.flush();
            }
            if self.inputs.send(Input::Events(batch)).is_err() || last {
                return;
            }
            if taken < PASS {
                let _ = self.wakeups.wait(
                    &mut [EpollEvent::empty(); 2],
                    if taken > 0 || full { BUSY } else { IDLE },
                );
            }
        }
    }

    fn take_events(&mut self) -> usize {
        for taken in 0..PASS {
            let Some(record) = self.rings.events.next() else { return taken };
            let Some((event, needs_stack)) = decode::event(&record, self.clock.epoch) else {
                continue;
            };
            // These may need probes placed, which cannot wait for the pipeline.
            match event.kind {
                Kind::Fork { pid, held: false, .. }
                | Kind::Exec { pid, held: false, .. }
                | Kind::Map { pid, held: false, .. } => {
                    drop(self.orders.send(Order::Refresh(pid)));
                }
                Kind::ThreadExit { pid, tid, .. } if pid == tid => {
                    drop(self.orders.send(Order::Review))
                }
                Kind::ProcessEnd(_) => drop(self.orders.send(Order::Review)),
                _ => {}
            }
            self.events.push_back((event, needs_stack));
        }
        PASS
    }

    fn take_stacks(&mut self, mut waiting: usize) -> usize {
        for taken in 0..PASS {
            let Some(record) = self.rings.stacks.next() else { return taken };
            let Some(raw::Stack { thread, len, base, top, ip, sp, fp }) = decode::read(&record)
            else {
                continue;
            };
            let bytes = record[size_of::<raw::Stack>()..]
                .get(..len as usize)
                .filter(|_| waiting < self.limit);
            let copy = bytes.map(|bytes| {
                if self.buffer.capacity() < bytes.len() {
                    self.buffer = BytesMut::with_capacity(BUFFER.max(bytes.len()));
                }
                self.buffer.extend_from_slice(bytes);
                (waiting, self.held) = (waiting + bytes.len(), self.held + bytes.len());
                StackCopy { ip, sp, fp, top, base, bytes: self.buffer.split().freeze() }
            });
            self.stacks.entry(ThreadId(thread)).or_default().push_back(copy);
        }
        PASS
    }

    /// The events up to the first whose stack copy has yet to come. On the `last` pass none will.
    fn pair(&mut self, last: bool, until: Option<u64>) -> Batch {
        let (mut events, mut bytes) = (Vec::with_capacity(self.events.len()), 0);
        while let Some((event, needs_stack)) = self.events.front_mut() {
            match &mut event.kind {
                Kind::Alloc(sample, stack) if *needs_stack => {
                    match self.stacks.get_mut(&sample.by.thread).and_then(VecDeque::pop_front) {
                        Some(copy) => *stack = copy,
                        None if last => {}
                        None => break,
                    }
                    bytes += stack.as_ref().map_or(0, |copy| copy.bytes.len());
                }
                Kind::ThreadEnd(thread, _) => drop(self.stacks.remove(thread)),
                _ => {}
            }
            events.extend(self.events.pop_front().map(|it| it.0));
        }
        self.held -= bytes;
        let _share = self.backlog.add(bytes + events.capacity() * size_of::<Event>());
        Batch { events, until: until.filter(|_| self.events.is_empty()), _share }
    }
}
