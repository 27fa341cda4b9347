//! Finds the gate's library in a running process, or has the process map it.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use tracer_common::shm::hook::TABLE_BYTES;
use tracer_linux::{
    binary::gate::{self, LIBRARY, Layout},
    procfs::{self, MapsEntry, Memory},
};

use super::remote::Remote;
use crate::{
    arch::TrampolineSpec,
    backend::shm::{
        code::Code,
        tables::{MAX_EXTRA_TABLES, Tables, free_addresses_near},
    },
};

const CODE: i32 = libc::PROT_READ | libc::PROT_EXEC;

/// The gate's library in a process. It stays mapped after a trace, for the next one.
pub struct Installed {
    pub base: u64,
    pub tables: Tables,
    /// The gate's own table, whose first slot lists the others.
    list: u64,
}

impl Installed {
    /// A copy that this build of tracer has mapped before, or else a preloaded one that is the same.
    pub fn find(
        code: &Code,
        lines: &[MapsEntry],
        memory: &Memory,
        layout: &Layout,
    ) -> Option<Self> {
        let table = layout.trampolines as usize..(layout.trampolines + TABLE_BYTES) as usize;
        let is_intact = |&base: &u64| {
            let is_writable =
                |at| lines.iter().any(|line| line.range.contains(&at) && line.allows(b'w'));
            is_writable(base + layout.end - 1)
                && memory.read(base, layout.code_end as usize).is_ok_and(|now| {
                    now[..table.start] == LIBRARY[..table.start]
                        && now[table.end..] == LIBRARY[table.end..now.len()]
                })
        };
        let mut copies: Vec<_> = code.files.iter().filter(|file| file.binary.is_gate()).collect();
        copies.sort_by_key(|file| !gate::is_own_memfd(&file.mapping.path));
        let base = copies.into_iter().map(|file| file.mapping.range.start).find(is_intact)?;
        let list = base + layout.trampolines;
        let others = memory.get::<[u64; MAX_EXTRA_TABLES]>(list).ok()?;
        let mut tables = Tables::default();
        for address in [list].into_iter().chain(others).filter(|&address| address != 0) {
            tables.add(address, memory.read(address, TABLE_BYTES as usize).ok()?);
        }
        Some(Self { base, tables, list })
    }

    /// Maps a copy as near to `near` as there is room.
    pub fn map(remote: Remote, near: u64, layout: &Layout) -> Result<Self> {
        let (fd, file) = remote.memfd(gate::memfd_name())?;
        file.write_all_at(LIBRARY, 0).context("the gate's file cannot be written")?;
        let free =
            free_addresses_near(&procfs::lines(remote.tid)?, near, layout.pages_at(0)[1].end);
        let base = *free.first().context("it has no room for the gate")?;
        let [code, data] = layout.pages_at(base);
        remote.map(data, libc::PROT_READ | libc::PROT_WRITE, None)?;
        remote.map(code, CODE, Some(fd))?;
        let (mut tables, list) = (Tables::default(), base + layout.trampolines);
        tables.add(list, Vec::new());
        Ok(Self { base, tables, list })
    }

    /// Maps another table, in which `spec` has room.
    pub fn add_table(&mut self, remote: Remote, spec: &TrampolineSpec) -> Result<()> {
        let address = self.tables.find_room(spec, &procfs::lines(remote.tid)?)?;
        remote.map(address..address + TABLE_BYTES, CODE, None)?;
        remote.memory.set(self.list + 8 * (self.tables.addresses().count() as u64 - 1), address)?;
        self.tables.add(address, Vec::new());
        Ok(())
    }
}
