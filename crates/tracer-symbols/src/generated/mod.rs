//! Names of generated code, from the perf maps and jitdump files that JIT compilers write.

mod code_names;
mod jitdump;
mod perf_map;
mod spelling;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{FrameId, ProcessId},
    recording::{Language, Symbol},
};
use tracer_linux::procfs::Root;

use self::{code_names::CodeNames, jitdump::Jitdump, perf_map::PerfMap};

/// The limit on the bytes that are read and kept for all processes.
const MAX_TOTAL_COST: u64 = 2 << 30;
/// A search for a jitdump file reads all of a process's mappings.
const SEARCH_INTERVAL: Duration = Duration::from_secs(10);

pub type Name = (Option<Language>, Symbol);

struct Process {
    root: Arc<Root>,
    names: CodeNames,
    perf_map: PerfMap,
    jitdump: Option<Jitdump>,
    searched_at: Option<Instant>,
    /// The frames whose addresses had no name yet.
    unnamed: Vec<(FrameId, u64)>,
}

impl Process {
    fn read_new_names(&mut self) {
        let path = format!("/tmp/perf-{}.map", self.root.inner_pid);
        if let Ok(file) = self.root.open_own(Path::new(&path)) {
            self.perf_map.read_new_lines(&file, &mut self.names);
        }
        if self.jitdump.is_none()
            && self.searched_at.is_none_or(|at| at.elapsed() > SEARCH_INTERVAL)
        {
            self.jitdump = self.root.open_jitdump().map(Jitdump::new);
            self.searched_at = Some(Instant::now());
        }
        self.jitdump.iter_mut().for_each(|it| _ = it.read_new_records(&mut self.names));
    }
}

#[derive(Default)]
pub struct GeneratedCode(FxHashMap<ProcessId, Process>);

impl GeneratedCode {
    /// The name of each frame, as far as the process has written it by now.
    pub fn name(
        &mut self,
        process: ProcessId,
        root: &Arc<Root>,
        frames: impl Iterator<Item = (FrameId, u64)>,
    ) -> Vec<Option<Name>> {
        let has_room = self.0.values().map(|it| it.names.cost).sum::<u64>() < MAX_TOTAL_COST;
        let process = self.0.entry(process).or_insert_with(|| {
            let (names, perf_map, jitdump, searched_at, unnamed) = Default::default();
            Process { root: root.clone(), names, perf_map, jitdump, searched_at, unnamed }
        });
        process.root = root.clone();
        if has_room {
            process.read_new_names();
        }
        let names = frames.map(|(frame, address)| {
            let name = process.names.find(address).map(spelling::parse);
            process.unnamed.extend(name.is_none().then_some((frame, address)));
            name
        });
        names.collect()
    }

    /// Forgets one process or all, and returns the names that have come after their frames. A JVM
    /// writes its map only on request or at its exit, and a jitdump file is buffered.
    pub fn finish(&mut self, only: Option<ProcessId>) -> Vec<(FrameId, Name)> {
        let mut late = Vec::new();
        for (_, mut process) in self.0.extract_if(|&id, _| only.is_none_or(|only| only == id)) {
            if !process.unnamed.is_empty() {
                process.read_new_names();
            }
            let name =
                |(frame, address)| Some((frame, spelling::parse(process.names.find(address)?)));
            late.extend(process.unnamed.into_iter().filter_map(name));
        }
        late
    }
}
