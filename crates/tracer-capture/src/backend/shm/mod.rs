//! The shared-memory backend. The gate in each process records calls into rings, so this needs no
//! privilege, no eBPF and no ptracer.
//!
//! For a command, the *server* thread starts it, answers each gate at its `fork`, `exec` and `dlopen`,
//! and follows processes to their end. For running processes, [`attach`] puts the gate in, and another
//! backend follows their lives. The *reader* turns the rings into events on the merge thread.
//! [`tracer_common::shm`] defines what they share with the gate.

pub mod attach;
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
mod spare_code;
mod stamp;
mod tables;

use std::sync::{Arc, mpsc};

use anyhow::Result;

pub use self::program::is_better_probed;
use self::{
    control::ShmBackend, reader::Reader, server::ServerSeed, shared::Common, stamp::Stamper,
};
use super::{Connected, Context, Prepared};
use crate::{Settings, clock::Clock};

/// The backend for a command that we start.
pub struct ForCommand(pub Settings);

/// Checks that memory can be shared with a gate.
pub fn check(settings: &Settings) -> Result<()> {
    Common::new(settings, Stamper::new(Clock::start()), false).map(drop)
}

impl Prepared for ForCommand {
    fn connect(self: Box<Self>, context: Context) -> Result<Connected> {
        let Self(settings) = *self;
        let common = Arc::new(Common::new(&settings, Stamper::new(context.outbox.clock), false)?);
        let ((updates, update_queue), (waits, wait_queue)) = (mpsc::channel(), mpsc::channel());
        let reader = Reader::new(&settings, common.clone(), &context, update_queue, Some(waits));
        let seed =
            ServerSeed { settings, common: common.clone(), context, updates, waits: wait_queue };
        let backend = ShmBackend { common, server: Some(seed) };
        Ok(Connected { backend: Box::new(backend), events: vec![Box::new(reader)] })
    }
}
