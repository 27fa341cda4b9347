//! The shared-memory backend, for a command that we start. The gate in each of its processes records
//! calls into rings, so this needs no privilege, no eBPF and no ptracer.
//!
//! The *server* thread starts the command, answers each gate at its `fork`, `exec` and `dlopen`, and
//! follows processes to their end. The *reader* turns the rings into events on the merge thread.
//! [`tracer_common::shm`] defines what they share with the gate.

mod code;
mod control;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod hooks;
mod process_file;
mod program;
mod reader;
mod server;
mod shared;
mod stamp;

use std::sync::{Arc, mpsc};

use anyhow::{Context as _, Result};

pub use self::program::is_better_probed;
use self::{control::ShmBackend, reader::Reader, server::ServerSeed, shared::Common};
use super::{Connected, Context, Prepared};
use crate::Settings;

pub struct Ready {
    settings: Settings,
    common: Arc<Common>,
}

pub fn prepare(settings: Settings) -> Result<Ready> {
    let common =
        Common::new(&settings).context("cannot make the memory that is shared with the command")?;
    Ok(Ready { common: Arc::new(common), settings })
}

impl Prepared for Ready {
    fn connect(self: Box<Self>, context: Context) -> Result<Connected> {
        let Self { settings, common } = *self;
        let ((updates, update_queue), (waits, wait_queue)) = (mpsc::channel(), mpsc::channel());
        let reader = Reader::new(&settings, common.clone(), &context, update_queue, waits);
        let seed =
            ServerSeed { settings, common: common.clone(), context, updates, waits: wait_queue };
        let backend = ShmBackend { common, server: Some(seed) };
        Ok(Connected { backend: Box::new(backend), events: Box::new(reader) })
    }
}
