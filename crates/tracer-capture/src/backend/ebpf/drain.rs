//! The thread that empties the rings, since eBPF cannot wait.
//!
//! A stack copy is lent to the sink where it lies in the ring. Copying it out would cost more than
//! unwinding it, which reads only a few words.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        mpsc::{Receiver, Sender, SyncSender},
    },
};

use anyhow::Result;
use bytes::Bytes;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tracer_format::ids::Nanos;
use tracer_linux::sys::process::raise_priority;

use super::{
    Clock, Order,
    decode::{self, Tag},
    kernel::Rings,
    perf::Plan,
    scout::Stranger,
};
use crate::event::{Event, Fact, Input, Kind, Sink};

/// Milliseconds between passes while events come, and while none do.
const BUSY: u8 = 1;
const IDLE: u8 = 20;
/// The most events in one pass.
const PASS: usize = 4096;

pub struct Drain<S> {
    rings: Rings,
    wakeups: Epoll,
    clock: Clock,
    plan: Plan,
    /// Events that are not passed on yet, and the stack copy that each needs first.
    events: VecDeque<(Event, Option<Tag>)>,
    /// Stack records that overtook those of earlier events. There is about one for each CPU.
    early: Vec<Bytes>,
    inputs: Receiver<Input>,
    orders: Sender<Order>,
    strangers: SyncSender<Stranger>,
    sink: S,
}

impl<S: Sink> Drain<S> {
    pub fn new(
        rings: Rings,
        clock: Clock,
        plan: Plan,
        inputs: Receiver<Input>,
        orders: Sender<Order>,
        strangers: SyncSender<Stranger>,
        sink: S,
    ) -> Result<Self> {
        // Edge-triggered, or a ring with anything in it would end every wait at once.
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for ring in [&rings.events, &rings.stacks] {
            wakeups.add(ring, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        }
        Ok(Self {
            rings,
            wakeups,
            clock,
            plan,
            events: VecDeque::new(),
            early: Vec::new(),
            inputs,
            orders,
            strangers,
            sink,
        })
    }

    /// Runs until `end` is set and the rings are empty.
    pub fn run(mut self, end: Arc<OnceLock<Nanos>>) {
        raise_priority();
        loop {
            let (end, now) = (end.get(), self.clock.now());
            // What the sink has no room for stays in the ring, where overflow is counted.
            let room = !self.sink.is_full() && self.events.len() < 64 * PASS;
            let taken = (room || end.is_some()).then(|| self.take_events());
            // After the events: a process's mappings are sent before it can cause any.
            self.inputs.try_iter().for_each(|input| self.sink.input(input));
            let last = end.filter(|_| taken == Some(0));
            self.pass_on(last.is_some());
            let caught_up = taken.is_some_and(|taken| taken < PASS) && self.events.is_empty();
            // Discarded records keep their room until they are read past.
            if caught_up
                && self.early.is_empty()
                && let Some(record) = self.rings.stacks.next()
            {
                self.early.push(Bytes::copy_from_slice(&record));
            }
            if let Some(log) = &mut self.rings.log {
                log.flush();
            }
            if let Some(&end) = last {
                self.sink.input(Fact::End(end).into());
                return self.sink.flush(None);
            }
            self.sink.flush(caught_up.then_some(now));
            if taken != Some(PASS) {
                let idle = caught_up && taken == Some(0) && end.is_none();
                let _ = self
                    .wakeups
                    .wait(&mut [EpollEvent::empty(); 2], if idle { IDLE } else { BUSY });
            }
        }
    }

    fn take_events(&mut self) -> usize {
        for taken in 0..PASS {
            let Some(record) = self.rings.events.next() else { return taken };
            if let Some(stranger) = decode::stranger(&record) {
                // A scout that has fallen behind finds it by its own search.
                drop(self.strangers.try_send(stranger));
                continue;
            }
            let Some((event, tag)) = decode::event(&record, self.clock.epoch, &self.plan) else {
                continue;
            };
            // These may need probes placed, which cannot wait.
            let order = match event.kind {
                Kind::Fork { pid, held, .. } | Kind::Map { pid, held, .. } => {
                    (!held).then_some(Order::Refresh(pid, event.time))
                }
                Kind::ThreadExit { tid, held, .. } => (!held).then_some(Order::MoveFrom(tid)),
                Kind::ThreadStart { tid, .. } => {
                    self.plan.group_late.then_some(Order::AddGroup(tid))
                }
                Kind::Exec { pid, held, .. } => (!held).then_some(Order::Executed(pid)),
                Kind::ProcessEnd { .. } => Some(Order::Ended(event.process)),
                _ => None,
            };
            order.into_iter().for_each(|order| drop(self.orders.send(order)));
            self.events.push_back((event, tag));
        }
        PASS
    }

    /// Passes on the events up to the first whose stack copy has yet to come. On the `last` pass
    /// none will.
    fn pass_on(&mut self, last: bool) {
        while let Some((event, tag)) = self.events.pop_front() {
            let waiting = match tag {
                Some(tag) => self.with_stack(tag, event),
                None => Some(event),
            };
            match waiting {
                Some(event) if tag.is_some() && !last => {
                    return self.events.push_front((event, tag));
                }
                Some(event) => self.sink.event(event, None),
                None => {}
            }
        }
    }

    /// Passes the event on with the next stack copy of its tag, or gives it back if there is none yet.
    fn with_stack(&mut self, tag: Tag, event: Event) -> Option<Event> {
        if let Some(at) = self.early.iter().position(|early| decode::tag(early) == Some(tag)) {
            self.sink.event(event, decode::stack(&self.early.remove(at)));
            return None;
        }
        while let Some(record) = self.rings.stacks.next() {
            if decode::tag(&record) == Some(tag) {
                self.sink.event(event, decode::stack(&record));
                return None;
            }
            self.early.push(Bytes::copy_from_slice(&record));
        }
        Some(event)
    }
}
