//! The recording: a self-contained, append-only stream of [`Record`]s.
//!
//! `docs/recording.md` describes the container. Within a format version, a record's fields never
//! change, an enum only gains variants at its end, and new facts get a new kind of record.

/// Gives each type the derives that a record needs.
macro_rules! stored {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

mod container;
mod events;
mod layers;
mod losses;
mod record;
mod stacks;
mod summary;
mod ticks;

#[cfg(any(test, feature = "fuzzing"))]
pub use container::of_chunk;
pub use container::{Ending, HEADER, MAGIC, MALFORMED, Reader, Writer};
pub use events::*;
pub use layers::*;
pub use losses::*;
pub use record::*;
pub use stacks::*;
pub use summary::*;
pub use ticks::*;
