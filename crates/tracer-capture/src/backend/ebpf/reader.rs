//! The [`EventSource`] half of the eBPF backend: empties the two rings, and pairs each event with
//! its stack copy.
//!
//! The sink reads a stack copy where it lies in the ring. Copying it out would cost more than
//! unwinding it, which reads only a few words.

use std::{collections::VecDeque, os::fd::AsFd, time::Duration};

use bytes::Bytes;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
};
use rustc_hash::FxHashMap;
use tracer_common::python::Frame;
use tracer_format::ids::Nanos;

use super::{
    decode::{self, Decoded, StackTag},
    kernel::Rings,
    perf::PerfPlan,
    serials::SharedSerials,
};
use crate::{
    Sink,
    backend::{EventSource, Notice, Polled},
    clock::Clock,
    event::{Event, StackCopy},
};

const EVENTS_PER_POLL: usize = 4096;
/// The most events that may wait behind one whose stack copy has not arrived.
const MAX_WAITING: usize = 64 * EVENTS_PER_POLL;

struct Waiting {
    event: Event,
    stack: Option<StackTag>,
    python: Vec<Frame>,
}

pub struct RingReader {
    rings: Rings,
    wakeups: Epoll,
    clock: Clock,
    plan: PerfPlan,
    serials: SharedSerials,
    /// Events that have been read but not delivered.
    waiting: VecDeque<Waiting>,
    /// The Python frames whose events have not been read.
    python: FxHashMap<StackTag, Vec<Frame>>,
    /// Stack records that overtook those of earlier events. There is about one for each CPU.
    early_stacks: Vec<Bytes>,
    /// The event ring has nothing left from before this time.
    read_until: Nanos,
}

impl RingReader {
    pub fn new(
        rings: Rings,
        clock: Clock,
        plan: PerfPlan,
        serials: SharedSerials,
    ) -> nix::Result<Self> {
        // Edge-triggered, or a ring with anything in it would end every wait at once.
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for ring in [&rings.events, &rings.stacks] {
            wakeups.add(ring, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        }
        let (waiting, python, early_stacks) = Default::default();
        Ok(Self {
            rings,
            wakeups,
            clock,
            plan,
            serials,
            waiting,
            python,
            early_stacks,
            read_until: 0,
        })
    }

    /// Returns how many records it has read.
    fn read_events(&mut self, notify: &mut dyn FnMut(Notice)) -> usize {
        let mut serials = self.serials.lock();
        for count in 0..EVENTS_PER_POLL {
            let Some(record) = self.rings.events.next() else { return count };
            if let Some(exec) = decode::untraced_exec(&record) {
                notify(Notice::UntracedExec(exec));
            } else if let Some((tag, frames)) = decode::python_stack(&record) {
                self.python.insert(tag, frames);
            } else if let Some(Decoded { event, stack, python }) =
                decode::event(&record, self.clock.epoch(), &self.plan, &mut serials)
            {
                notify(Notice::Event(&event));
                self.read_until = self.read_until.max(event.time);
                let python = python.and_then(|tag| self.python.remove(&tag)).unwrap_or_default();
                self.waiting.push_back(Waiting { event, stack, python });
            }
        }
        EVENTS_PER_POLL
    }

    /// Reading also stops at a record that is still being written, with finished ones behind it.
    /// `poll` tells that from an empty ring, because it compares the ring's two positions.
    fn event_ring_is_empty(&self) -> bool {
        let ring = PollFd::new(self.rings.events.as_fd(), PollFlags::POLLIN);
        poll(&mut [ring], PollTimeout::ZERO) == Ok(0)
    }

    /// Delivers the event with the next stack copy of its tag, or returns it if there is none yet.
    fn deliver_with_stack(
        &mut self,
        event: Event,
        tag: StackTag,
        python: &[Frame],
        sink: &mut dyn Sink,
    ) -> Option<Event> {
        let has_tag = |record: &[u8]| decode::stack_tag(record) == Some(tag);
        if let Some(index) = self.early_stacks.iter().position(|record| has_tag(record)) {
            let record = self.early_stacks.remove(index);
            sink.event(event, decode::stack(&record).map(|it| StackCopy { python, ..it }));
            return None;
        }
        while let Some(record) = self.rings.stacks.next() {
            if has_tag(&record) {
                sink.event(event, decode::stack(&record).map(|it| StackCopy { python, ..it }));
                return None;
            }
            self.early_stacks.push(Bytes::copy_from_slice(&record));
        }
        Some(event)
    }

    fn is_closed(&self) -> bool {
        self.read_until == Nanos::MAX
    }
}

impl EventSource for RingReader {
    fn wait(&mut self, timeout: Duration) {
        let _ = self.wakeups.wait(
            &mut [EpollEvent::empty(); 2],
            EpollTimeout::try_from(timeout).unwrap_or(EpollTimeout::MAX),
        );
    }

    fn poll(&mut self, now: Nanos, notify: &mut dyn FnMut(Notice)) -> Polled {
        if let Some(log) = &mut self.rings.log {
            log.flush();
        }
        if self.waiting.len() >= MAX_WAITING {
            return Polled::Nothing;
        }
        let count = self.read_events(notify);
        if count == EVENTS_PER_POLL {
            return Polled::More;
        }
        if self.event_ring_is_empty() {
            self.read_until = self.read_until.max(now);
        }
        if count == 0 { Polled::Nothing } else { Polled::Some }
    }

    fn horizon(&self) -> Nanos {
        self.waiting.front().map_or(self.read_until, |first| first.event.time)
    }

    fn deliver(&mut self, until: Nanos, sink: &mut dyn Sink) -> bool {
        let before = self.waiting.len();
        while let Some(first) = self.waiting.pop_front_if(|first| first.event.time <= until) {
            let Some(tag) = first.stack else {
                sink.event(first.event, None);
                continue;
            };
            match self.deliver_with_stack(first.event, tag, &first.python, sink) {
                Some(event) if self.is_closed() => sink.event(event, None),
                Some(event) => {
                    self.waiting.push_front(Waiting { event, ..first });
                    break;
                }
                None => {}
            }
        }
        // Discarded stack records keep their room in the ring until they are read past.
        if self.waiting.is_empty()
            && self.early_stacks.is_empty()
            && let Some(record) = self.rings.stacks.next()
        {
            self.early_stacks.push(Bytes::copy_from_slice(&record));
        }
        self.waiting.len() < before
    }

    fn close(&mut self) {
        while self.read_events(&mut |_| {}) > 0 {}
        self.read_until = Nanos::MAX;
    }
}
