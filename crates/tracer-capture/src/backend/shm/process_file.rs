//! The tracer's side of the file that it shares with one process.

use std::{
    io,
    sync::atomic::{
        Ordering::{Relaxed, Release},
        fence,
    },
};

use tracer_common::{
    sampler::Mean,
    shm::{Header, PATCH_WORDS},
};
use tracer_linux::sys::shared_memory::{Shared, SharedFile, futex_wake};

use super::code::Code;

/// The process can write to all of it, so nothing that is read from it can be trusted.
pub struct ProcessFile {
    pub file: SharedFile,
    pub header: Shared<Header>,
}

impl ProcessFile {
    pub fn new(len: u64, mean: Mean) -> io::Result<Self> {
        let file = SharedFile::new("tracer-rings", len, &[])?;
        let header: Shared<Header> = file.map(0, size_of::<Header>() as u64)?;
        header.mean.store(mean.0, Relaxed);
        Ok(Self { file, header })
    }

    /// Tells the gate where code is mapped. Its threads may be reading the list meanwhile.
    pub fn describe_code(&self, code: &Code) {
        let header = &*self.header;
        let version = header.code_version.load(Relaxed) | 1;
        header.code_version.store(version, Relaxed);
        fence(Release);
        for (shared, module) in header.modules.iter().zip(&code.modules) {
            shared.start.store(module.range.start, Relaxed);
            shared.end.store(module.range.end, Relaxed);
            shared.key_offset.store(module.key_offset, Relaxed);
        }
        header.module_count.store(code.modules.len() as u64, Relaxed);
        header.code_id.store(code.id, Relaxed);
        header.code_version.store(version.wrapping_add(1), Release);
    }

    /// Lets the thread that waits for us go on, and has it apply `patches` first.
    pub fn answer(&self, patches: &[u64]) {
        let ended = patches.iter().chain(&[0]).take(PATCH_WORDS);
        self.header
            .patches
            .iter()
            .zip(ended)
            .for_each(|(shared, &word)| shared.store(word, Relaxed));
        self.header.answered.fetch_add(1, Release);
        futex_wake(&self.header.answered);
    }
}
