//! The instructions that are replaced by jumps.

use std::ops::Range;

use tracer_common::shm::hook::kind;
use tracer_linux::procfs::{self, MapsEntry, Memory};

use crate::{
    arch::{self, JUMP_BYTES},
    backend::shm::{
        code::{Code, LoadedFile},
        hooks::Hook,
    },
};

pub type Jump = [u8; JUMP_BYTES];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leads {
    /// It is the file's instruction, or a jump that a killed tracer has left.
    Nowhere,
    /// To the detour at this address, and so to the request stub.
    ToStub(u64),
    ToGate,
}

pub struct Site {
    pub file: LoadedFile,
    index: usize,
    /// What it holds, as far as we know.
    pub bytes: Jump,
    pub leads: Leads,
}

impl Site {
    pub fn all_of(file: &LoadedFile) -> impl Iterator<Item = Self> {
        file.hooks.hooks.iter().enumerate().map(|(index, hook)| Self {
            file: file.clone(),
            index,
            bytes: hook.site.original,
            leads: Leads::Nowhere,
        })
    }

    pub fn hook(&self) -> &Hook {
        &self.file.hooks.hooks[self.index]
    }

    pub fn address(&self) -> u64 {
        self.hook().site.at.wrapping_add(self.file.bias)
    }

    pub fn read(&self, memory: &Memory) -> Option<Jump> {
        memory.get(self.address()).ok()
    }

    /// Whether it belongs to an allocator or a pool, which is traced wholly or not at all.
    pub fn is_essential(&self) -> bool {
        self.hook().info.kind <= kind::POOL_GIVE
    }

    /// Functions that give blocks back are redirected first and restored last, so that no block is seen
    /// to be allocated whose free could be missed.
    pub fn order(&self) -> u8 {
        let cookie = tracer_common::site::Cookie(self.hook().info.cookie.into());
        match self.hook().info.kind {
            kind::ALLOCATE if cookie.replaces() => 2,
            kind::ALLOCATE | kind::POOL_TAKE | kind::MMAP => 3,
            kind::THREAD_EXIT => 1,
            _ => 0,
        }
    }

    /// Replaces the instruction, unless something else has done so since we last looked. The kernel
    /// copies the bytes in one step, and those that change lie in one of a CPU's fetch blocks.
    pub fn write(&mut self, memory: &Memory, bytes: Jump, leads: Leads) -> std::io::Result<()> {
        if memory.get::<Jump>(self.address())? != self.bytes {
            return Err(std::io::Error::other("another tool has changed its code"));
        }
        if bytes != self.bytes {
            memory.write(self.address(), &bytes)?;
        }
        (self.bytes, self.leads) = (bytes, leads);
        Ok(())
    }
}

/// Whether a jump of any tracer's is in one of the process's allocators.
pub fn is_any_patched(tid: u32, code: &Code, lines: &[MapsEntry]) -> bool {
    let Ok(memory) = Memory::open_to_read(tid) else { return lines.iter().any(MapsEntry::is_gate) };
    let is_patched = |site: Site| {
        let hook = site.hook();
        // The gate of a command has its jump further forward.
        let first: Range<u64> = hook.info.function..hook.site.at + JUMP_BYTES as u64;
        let len = (first.end - first.start) as usize;
        let now = memory.read(first.start.wrapping_add(site.file.bias), len).unwrap_or_default();
        let before = site.file.binary.elf.loaded(first.start, len as u64).unwrap_or_default();
        arch::has_new_jump(&now, &before)
    };
    code.files.iter().flat_map(Site::all_of).filter(Site::is_essential).any(is_patched)
}

/// The processes that were forked from one with a gate since `start_time`, and still run its code.
/// They are known by the file that they have inherited.
pub fn heirs(inode: u64, start_time: u64) -> impl Iterator<Item = u32> {
    let is_heir = move |&pid: &u32| {
        let has_file =
            |lines: Vec<MapsEntry>| lines.iter().any(|it| it.is_gate() && it.file.inode == inode);
        procfs::start_time(pid).is_some_and(|time| time >= start_time)
            && procfs::lines(pid).is_ok_and(has_file)
    };
    procfs::processes().filter(is_heir)
}
