//! The [`Backend`] half of the shared-memory backend.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use anyhow::{Result, bail};
use tracer_common::{sampler::Mean, shm::stop};
use tracer_format::ids::{Nanos, ProcessId};
use tracer_linux::procfs::AddedMemory;

use super::{server::ServerSeed, shared::Common};
use crate::{
    backend::{Backend, Launcher},
    ledger::Request,
};

/// No process has this much private memory of the gate's, so a larger claim is not believed.
const MAX_PRIVATE_BYTES: u64 = 1 << 34;

pub struct ShmBackend {
    pub common: Arc<Common>,
    pub server: Option<ServerSeed>,
}

impl Backend for ShmBackend {
    fn start(&mut self, _: ProcessId, _: u32, _: Nanos) -> Result<()> {
        bail!("the shared-memory backend traces only a command that it starts")
    }

    fn take_launcher(&mut self) -> Option<Box<dyn Launcher>> {
        Some(Box::new(self.server.take()?))
    }

    /// The server and the reader each let go of a process when they see its end.
    fn stop(&mut self, _: ProcessId) {}

    fn stop_heap(&mut self, process: ProcessId) {
        self.common
            .file_of(process)
            .inspect(|it| it.header.stopped.store(stop::BY_TRACER, Relaxed));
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

    /// The gate has no credit to renew, and its set of sampled blocks cannot fill up.
    fn steer(&mut self, request: Request) {
        if let Request::SetMean(process, bytes) = request
            && let Some(file) = self.common.file_of(process)
        {
            file.header.mean.store(Mean::from_bytes(bytes).0, Relaxed);
        }
    }

    fn added_memory(&self, process: ProcessId) -> AddedMemory {
        let Common { library, doorbell_file, rules_file, .. } = &*self.common;
        let Some(own) = self.common.file_of(process) else { return AddedMemory::default() };
        let [anonymous, data] =
            [&own.header.private_resident, &own.header.private_mapped].map(|claim| {
                Some(claim.load(Relaxed)).filter(|&bytes| bytes < MAX_PRIVATE_BYTES).unwrap_or(0)
            });
        let shared =
            [library, doorbell_file, rules_file, &own.file].iter().map(|it| it.resident()).sum();
        AddedMemory { shared, anonymous, data }
    }

    fn missing_pool(&self) -> Option<String> {
        self.common.pools().error_message()
    }
}
