//! The [`Backend`] half of the shared-memory backend.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use anyhow::{Result, bail};
use tracer_format::ids::{Nanos, ProcessId};
use tracer_linux::{procfs::AddedMemory, sys::shared_memory::futex_wake};

use super::{server::ServerSeed, shared::Common};
use crate::{
    backend::{Backend, Launcher, MappedCode},
    ledger::Request,
};

pub struct ShmBackend {
    pub common: Arc<Common>,
    pub server: Option<ServerSeed>,
}

impl Backend for ShmBackend {
    fn start(&mut self, _: &MappedCode, _: Nanos) -> Result<()> {
        bail!("the shared-memory backend traces only a command that it starts")
    }

    fn take_launcher(&mut self) -> Option<Box<dyn Launcher>> {
        Some(Box::new(self.server.take()?))
    }

    /// The server and the reader each let go of a process when they see its end.
    fn stop(&mut self, _: ProcessId) {}

    fn stop_heap(&mut self, process: ProcessId) {
        self.common.file_of(process).inspect(|file| file.dismiss());
    }

    /// A gate notices this when its ring is next full, and then lets every call pass.
    fn stop_all(&mut self) {
        self.common.stop();
    }

    fn current_process(&self, pid: u32) -> Option<ProcessId> {
        self.common.running().get(&pid).map(|running| running.id)
    }

    fn pids(&self) -> Vec<u32> {
        self.common.running().keys().copied().collect()
    }

    fn steer(&mut self, request: Request) {
        self.common.file_of(request.process()).inspect(|file| file.steer(&request));
    }

    fn wake(&self) {
        self.common.doorbell.sleeping.store(0, SeqCst);
        futex_wake(&self.common.doorbell.sleeping);
    }

    fn added_memory(&self, process: ProcessId) -> AddedMemory {
        let Common { library, doorbell_file, rules_file, .. } = &*self.common;
        let Some(own) = self.common.file_of(process) else { return AddedMemory::default() };
        let common: u64 = [library, doorbell_file, rules_file].iter().map(|it| it.resident()).sum();
        let added = own.added_memory();
        AddedMemory { shared: added.shared + common, ..added }
    }

    fn missing_pool(&self) -> Option<String> {
        self.common.pools().error_message()
    }
}
