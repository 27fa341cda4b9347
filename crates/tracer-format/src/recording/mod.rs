//! The recording: a self-contained, append-only stream of [`Record`]s.
//!
//! `docs/recording.md` describes the file layout. Within a format version, a record's fields never
//! change, an enum only gains variants at its end, and new facts get a new kind of record. Names of
//! types and fields are not stored.

/// Gives each type the derives that a record needs.
macro_rules! stored {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

mod chunks;
mod events;
mod inspection;
mod layers;
mod losses;
mod record;
mod stacks;
mod summary;
mod ticks;

pub(crate) use chunks::MALFORMED;
#[cfg(any(test, feature = "fuzzing"))]
pub use chunks::from_chunk;
pub use chunks::{Ending, HEADER, MAGIC, Reader, Writer};
pub use events::*;
pub use inspection::*;
pub use layers::*;
pub use losses::*;
pub use record::*;
pub use stacks::*;
pub use summary::*;
pub use ticks::*;
