//! Finds what is leaked in the heap of a process or a core, and what holds the rest.
//!
//! `live` and `core_file` each give an `image` of a process. A `reading` of it has `walk` divide
//! the heap into `blocks`, and `scan` find the `graph` of pointers from `roots` and between blocks.
//! `mark` finds what is unreached, and `proof` decides what of that is lost. `summary` then names
//! the holders, from `dominators`, `types` and `debug_types`.
//!
//! The process controls all that is read, so every structure in it is treated as hostile input.
//! Nothing of its memory reaches the result: every name comes from a file or from the kernel.

mod arch;
mod blocks;
mod core_file;
mod debug_types;
mod dominators;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod graph;
mod holders;
mod image;
mod inspection;
mod live;
mod mark;
mod meter;
mod modules;
mod proof;
mod ranges;
mod reading;
mod request;
mod roots;
mod scan;
mod summary;
mod types;
mod walk;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use tracer_format::escape;
use tracer_linux::{
    files::cause,
    procfs::{Root, open_regular},
};

pub use self::{inspection::*, request::*};

pub fn inspect_process(request: &Request, control: &Control) -> Result<Inspection> {
    live::inspect(request, control)
}

/// Only walks the heap, which takes a fraction of an inspection's time and stops no thread. `None` if
/// the heap is neither glibc's nor musl's, or if a part of it could not be walked.
pub fn measure_process(pid: u32, control: &Control) -> Option<HeapSize> {
    live::measure(pid, control)
}

/// The binaries that the core names are looked for at the same paths on this machine.
pub fn inspect_core(path: &Path, control: &Control) -> Result<Inspection> {
    let inspect = || {
        let file = open_regular(path).map_err(|error| anyhow!(cause(&error)))?;
        core_file::inspect(file, Some(&Root::of(std::process::id())?), control)
    };
    inspect().with_context(|| format!("cannot read the core {}", escape::text(path)))
}
