//! Captures allocations and stacks from running processes.
//!
//! A [`Backend`](backend::Backend) produces events, and they travel one way:
//!
//! ```text
//! backend -> merge -> unwind -> ledger -> Job (for the recorder, in the `tracer` crate)
//! ```
//!
//! The control loop decides what is traced. It owns the [`ProcessTable`](process_table::ProcessTable),
//! and tells the backend to start and stop on each process. [`Capture`] wires all of this together.

pub mod allocator;
mod arch;
pub mod backend;
mod capture;
pub mod clock;
mod control;
mod discovery;
pub mod event;
mod inspect;
pub mod launch;
pub mod ledger;
mod memory_poller;
mod merge;
pub mod pipeline;
pub mod process_table;
mod progress;
mod recently_ended;
mod settings;
mod sink;
mod thread_union;
pub mod unwind;

pub use self::{
    capture::{Capture, Detaching},
    discovery::Search,
    inspect::snapshot_record,
    launch::can_ptrace,
    progress::{FORWARDED_SIGNALS, Progress},
    settings::{EngineChoice, Inspect, PerfRequest, Settings},
    sink::Sink,
};
