//! The recording: a self-contained, append-only stream of [`Record`]s.
//!
//! `docs/recording.md` describes the container. Within a format version, a record's fields never
//! change, an enum only gains variants at its end, and new facts get a new kind of record.

mod container;
mod record;

pub use container::{Ending, MAGIC, Reader, Writer};
pub use record::*;
