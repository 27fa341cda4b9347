//! The thread that polls the backends, and passes their events and the outbox's on in order of time.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        mpsc::{Receiver, Sender, SyncSender},
    },
    time::Duration,
};

use tracer_format::ids::Nanos;
use tracer_linux::sys::process::raise_priority;

use crate::{
    Sink,
    backend::{EventSource, Message, Notice, Polled},
    clock::Clock,
    control::Order,
    event::{Event, Fact, UntracedExec},
};

/// The time between passes while events arrive, and while none do.
const BUSY_WAIT: Duration = Duration::from_millis(1);
const IDLE_WAIT: Duration = Duration::from_millis(20);
/// The time between looks at a sink that is full.
const FULL_WAIT: Duration = Duration::from_micros(300);

/// Who is told at once of events that may need action.
pub struct Listeners {
    pub control: Sender<Order>,
    pub discovery: SyncSender<UntracedExec>,
}

impl Listeners {
    fn notify(&self, notice: Notice) {
        match notice {
            Notice::Event(event) => Order::after(event, |order| drop(self.control.send(order))),
            Notice::CodeChanged { process, time } => {
                drop(self.control.send(Order::Reexamine { process, time }))
            }
            // If the queue is full, the next scan finds the process.
            Notice::UntracedExec(exec) => drop(self.discovery.try_send(exec)),
        }
    }
}

struct Queued {
    sent: Nanos,
    event: Event,
}

pub struct Merge<S> {
    sources: Vec<Box<dyn EventSource>>,
    outbox: Receiver<Message>,
    /// The outbox's events, which wait for the sources to catch up with them.
    queued: VecDeque<Queued>,
    listeners: Listeners,
    sink: S,
}

impl<S: Sink> Merge<S> {
    pub fn new(
        sources: Vec<Box<dyn EventSource>>,
        outbox: Receiver<Message>,
        listeners: Listeners,
        sink: S,
    ) -> Self {
        Self { sources, outbox, queued: VecDeque::new(), listeners, sink }
    }

    /// Runs until `end` is set and the sources are empty.
    pub fn run(mut self, clock: Clock, end: Arc<OnceLock<Nanos>>) {
        raise_priority();
        loop {
            let (end, now) = (end.get(), clock.now());
            // What the sink has no room for stays with the backend, which counts any overflow.
            let polled = (end.is_some() || !self.sink.is_full()).then(|| self.poll(now));
            // After the poll, because a process's mappings are sent before it can cause an event.
            self.read_outbox();
            if let (Some(&end), Some(Polled::Nothing)) = (end, polled) {
                self.sources.iter_mut().for_each(|source| source.close());
                self.deliver();
                self.sink.input(Fact::End(end).into());
                return self.sink.flush(None);
            }
            self.deliver();
            let horizon = self.horizon_without(None);
            self.sink.flush(Some(horizon.min(now)));
            if polled.is_none() {
                std::thread::sleep(FULL_WAIT);
            } else if polled != Some(Polled::More) {
                let is_idle = polled == Some(Polled::Nothing) && horizon >= now;
                let wait = if is_idle && self.queued.is_empty() { IDLE_WAIT } else { BUSY_WAIT };
                // Only the first source can end the wait early.
                self.sources.iter_mut().take(1).for_each(|source| source.wait(wait));
            }
        }
    }

    fn poll(&mut self, now: Nanos) -> Polled {
        let mut notify = |notice: Notice| self.listeners.notify(notice);
        let each = self.sources.iter_mut().map(|source| source.poll(now, &mut notify));
        each.max().unwrap_or(Polled::Nothing)
    }

    fn read_outbox(&mut self) {
        for message in self.outbox.try_iter() {
            match message {
                Message::Input(input) => self.sink.input(input),
                Message::Event { sent, event } => self.queued.push_back(Queued { sent, event }),
            }
        }
    }

    /// Passes on every event that no earlier one can follow.
    fn deliver(&mut self) {
        loop {
            let mut delivered = false;
            let next_queued = self.queued.front().map_or(Nanos::MAX, |first| first.sent);
            for index in 0..self.sources.len() {
                let until = self.horizon_without(Some(index)).min(next_queued);
                delivered |= self.sources[index].deliver(until, &mut self.sink);
            }
            let horizon = self.horizon_without(None);
            while let Some(first) = self.queued.pop_front_if(|first| first.sent < horizon) {
                self.sink.event(first.event, None);
                delivered = true;
            }
            if !delivered {
                return;
            }
        }
    }

    fn horizon_without(&self, skipped: Option<usize>) -> Nanos {
        let others = self.sources.iter().enumerate().filter(|&(index, _)| Some(index) != skipped);
        others.map(|(_, source)| source.horizon()).min().unwrap_or(Nanos::MAX)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tracer_format::ids::ProcessId;

    use super::*;
    use crate::{
        event::{BlockEvents, Input, Kind, StackCopy},
        unwind::{Unwinder, Unwound},
    };

    struct Times {
        events: VecDeque<Nanos>,
        complete_until: Nanos,
    }

    fn event(time: Nanos) -> Event {
        Event { time, process: ProcessId(1), kind: Kind::HeapEnd }
    }

    impl EventSource for Times {
        fn poll(&mut self, _: Nanos, _: &mut dyn FnMut(Notice)) -> Polled {
            Polled::Nothing
        }

        fn horizon(&self) -> Nanos {
            self.events.front().copied().unwrap_or(self.complete_until)
        }

        fn deliver(&mut self, until: Nanos, sink: &mut dyn Sink) -> bool {
            let due = self.events.partition_point(|&time| time <= until);
            self.events.drain(..due).for_each(|time| sink.event(event(time), None));
            due > 0
        }

        fn close(&mut self) {
            self.complete_until = Nanos::MAX;
        }
    }

    impl Sink for Vec<Nanos> {
        fn input(&mut self, _: Input) {}
        fn event(&mut self, event: Event, _: Option<StackCopy>) {
            self.push(event.time);
        }
        fn unwound_event(&mut self, event: Event, _: Unwound) {
            self.push(event.time);
        }
        fn block_events(&mut self, _: ProcessId, blocks: BlockEvents) {
            self.extend(blocks.events.iter().map(|event| event.time));
        }
        fn unwinder(&mut self) -> &mut Unwinder {
            unreachable!("these events have no stacks")
        }
        fn flush(&mut self, _: Option<Nanos>) {}
        fn is_full(&self) -> bool {
            false
        }
    }

    #[test]
    fn events_are_ordered_by_time_and_wait_for_the_slowest_source() {
        let source = |events: &[Nanos], complete_until| -> Box<dyn EventSource> {
            Box::new(Times { events: events.iter().copied().collect(), complete_until })
        };
        let sources = vec![source(&[1, 4, 9], 10), source(&[2, 3, 6], 7)];
        let listeners =
            Listeners { control: mpsc::channel().0, discovery: mpsc::sync_channel(0).0 };
        let mut merge = Merge::new(sources, mpsc::channel().1, listeners, Vec::new());
        merge.queued.extend([5, 8].map(|sent| Queued { sent, event: event(sent) }));
        merge.deliver();
        assert_eq!(merge.sink, [1, 2, 3, 4, 5, 6]);
        merge.sources.iter_mut().for_each(|source| source.close());
        merge.deliver();
        assert_eq!(merge.sink, [1, 2, 3, 4, 5, 6, 8, 9]);
    }
}
