//! The recording format of tracer, and the model that is built from it.

pub mod allocator_names;
pub mod amount;
pub mod escape;
pub mod ids;
pub mod model;
pub mod recording;
pub mod spelling;
pub mod units;
