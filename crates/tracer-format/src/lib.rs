//! The recording format of tracer, and the model that is built from it.
//!
//! A trace is a stream of records, which [`recording`] defines, writes and reads. [`model`] applies
//! the records to build the processes, threads and stacks that the analysis and the reports read.
//! The other modules hold what every crate shares: ids, amounts, units, escaping and the names of
//! allocator functions.
//!
//! This crate does not depend on an operating system or a CPU architecture.

pub mod allocator_names;
pub mod amount;
pub mod escape;
pub mod ids;
pub mod model;
pub mod names;
pub mod recording;
pub mod spelling;
pub mod units;
