//! The code that tracer assembles for a target.

pub mod cell;
pub mod detour;
