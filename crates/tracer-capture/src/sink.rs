//! The interface by which events leave a backend.

use tracer_format::ids::{Nanos, ProcessId};

use crate::{
    event::{BlockEvents, Event, Input, StackCopy},
    unwind::{Unwinder, Unwound},
};

/// Takes the events in their order. It must keep up, because the kernel cannot wait.
pub trait Sink: Send + 'static {
    fn input(&mut self, input: Input);
    /// An allocation comes with its stack, unless the copy was given up.
    fn event(&mut self, event: Event, stack: Option<StackCopy>);
    /// For a backend that finds an event's stack itself, with the [`Self::unwinder`].
    fn unwound_event(&mut self, event: Event, stack: Unwound);
    fn block_events(&mut self, process: ProcessId, events: BlockEvents);
    fn unwinder(&mut self) -> &mut Unwinder;
    /// Ends a batch of events. If `until` is given, no later batch has an event from before then.
    fn flush(&mut self, until: Option<Nanos>);
    /// Whether the backends should hold its events back.
    fn is_full(&self) -> bool;
}
