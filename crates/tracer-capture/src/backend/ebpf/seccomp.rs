//! Reads the seccomp filters of a process from the kernel, without stopping any of its threads.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, MapData};
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::{
    sample_config::SampleConfig,
    seccomp::{FilterCopy, ThreadSeccomp},
    state::command,
};
use tracer_linux::{
    procfs,
    sys::bpf::{self, ProgramType},
};

use super::{
    decode,
    kernel::{Kernel, Words, refusal},
};
use crate::backend::SeccompFilter;

/// How often the filters are read before a process counts as one that keeps changing them.
const ATTEMPTS: usize = 4;
/// The kernel allows a thread 32,768 instructions, and charges each filter four beside its own.
const MAX_STACKED: usize = 32_768 / 5 + 1;

pub struct SeccompReader {
    copy: Array<MapData, Words<{ size_of::<FilterCopy>() / 8 }>>,
    /// The BTF id of the task iterator. Absent on a kernel that lacks it or the fields to read.
    iterator_id: Option<u32>,
    /// Loaded on first use.
    iterator: Option<OwnedFd>,
}

impl SeccompReader {
    pub fn new(copy: aya::maps::Map, iterator_id: Option<u32>) -> Result<Self> {
        Ok(Self { copy: copy.try_into()?, iterator_id, iterator: None })
    }
}

impl Kernel {
    /// See [`Backend::seccomp_filters`](crate::backend::Backend::seccomp_filters).
    ///
    /// Nothing keeps a filter from being freed while it is read. But a filter never changes, and
    /// lives as long as any thread that has it. So a copy is right if one thread has that filter
    /// both before and after the copying.
    pub fn seccomp_filters(&mut self, pid: u32) -> Result<Vec<SeccompFilter>> {
        for _ in 0..ATTEMPTS {
            let before = self.newest_filters(procfs::threads(pid).collect())?;
            let newest: FxHashSet<_> = before.values().copied().collect();
            let mut stacks: FxHashMap<_, _> =
                newest.into_iter().map(|filter| (filter, self.copy_stack(filter))).collect();
            let after =
                self.newest_filters(procfs::threads(pid).chain(before.keys().copied()).collect())?;
            let lasting = after.iter().filter(|&(tid, filter)| before.get(tid) == Some(filter));
            let lasting: FxHashSet<_> = lasting.map(|(_, &filter)| filter).collect();
            if after.values().all(|filter| lasting.contains(filter)) {
                let mut distinct = IndexSet::new();
                for stack in lasting.iter().filter_map(|filter| stacks.remove(filter)) {
                    distinct
                        .extend(stack.context("the kernel keeps no copy of its seccomp filter")?);
                }
                return Ok(distinct.into_iter().collect());
            }
        }
        bail!("its seccomp filters kept changing while they were read")
    }

    /// The kernel address of each live thread's newest filter, or zero if the thread has none.
    fn newest_filters(&mut self, threads: FxHashSet<u32>) -> Result<FxHashMap<u32, u64>> {
        let mut newest = FxHashMap::default();
        for tid in threads {
            let Some(ThreadSeccomp { mode, filter }) = self.seccomp_state(tid)? else { continue };
            match u32::try_from(mode) {
                Ok(libc::SECCOMP_MODE_FILTER) if filter == 0 => {}
                Ok(libc::SECCOMP_MODE_DISABLED | libc::SECCOMP_MODE_FILTER) => {
                    newest.insert(tid, filter);
                }
                Ok(libc::SECCOMP_MODE_STRICT) => {
                    bail!("its thread {tid} is in strict seccomp mode")
                }
                _ => bail!("the seccomp mode of its thread {tid} is unknown"),
            }
        }
        ensure!(!newest.is_empty(), "it has exited");
        Ok(newest)
    }

    /// `None` if the thread is gone. The iterator can also walk a whole process, but then it ends
    /// early when the thread that it has reached exits.
    fn seccomp_state(&mut self, tid: u32) -> Result<Option<ThreadSeccomp>> {
        let reader = &mut self.seccomp;
        let iterator = match &reader.iterator {
            Some(iterator) => iterator,
            None => {
                let id = reader.iterator_id.context("this kernel does not show seccomp filters")?;
                let loaded =
                    self.programs.load("seccomp_state", ProgramType::Iterator(id), SampleConfig(0));
                reader.iterator.insert(loaded.map_err(|error| refusal("a task iterator", error))?)
            }
        };
        let mut output = Vec::new();
        bpf::iterate_thread(iterator.as_fd(), tid)
            .and_then(|mut file| io::copy(&mut file, &mut output))
            .map_err(|error| refusal("a task iterator", error))?;
        Ok(decode::read(&output))
    }

    /// The filter at a kernel address, and all that were installed before it.
    fn copy_stack(&mut self, mut address: u64) -> Option<Vec<SeccompFilter>> {
        let mut stack = Vec::new();
        while address != 0 {
            let len = self.command([command::COPY_FILTER, address]) as usize;
            if len == 0 || stack.len() == MAX_STACKED {
                return None;
            }
            let words = self.seccomp.copy.get(&0, 0).ok()?;
            let copy: &FilterCopy = bytemuck::from_bytes(bytemuck::cast_slice(&words));
            stack.push(copy.instructions.get(..len)?.to_vec());
            address = copy.previous;
        }
        Some(stack)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read,
        process::{Command, Stdio},
    };

    use tracer_common::seccomp::Instruction;
    use tracer_format::recording::Sampling;

    use super::{super::perf::PerfPlan, *};
    use crate::Settings;

    /// The filter of this length that `seccomp_filters.c` installs.
    fn filter(len: u32) -> SeccompFilter {
        let statement = |code, k| Instruction { code, jt: 0, jf: 0, k };
        let allow = statement(libc::BPF_RET as u16, libc::SECCOMP_RET_ALLOW);
        (0..len - 1).map(|index| statement(0, index)).chain([allow]).collect()
    }

    #[test]
    #[ignore = "needs root, which `cargo xtask` gives it"]
    fn as_root_stacked_and_per_thread_filters_are_read_exactly_and_strict_mode_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("filters");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs/seccomp_filters.c");
        let built = Command::new("gcc").args(["-pthread", source, "-o"]).arg(&program).status();
        assert!(built.unwrap().success());
        let settings = Settings::for_tests(Sampling::All);
        let plan = PerfPlan::new(&settings.events).unwrap();
        let (mut kernel, ..) = Kernel::load(&settings, &plan).unwrap();
        let mut check = |scenario, expected: Result<Vec<SeccompFilter>, &str>| {
            let mut command = Command::new(&program);
            command.arg(scenario).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = command.spawn().unwrap();
            child.stdout.take().unwrap().read_exact(&mut [0; 6]).unwrap();
            for _ in 0..100 {
                match (kernel.seccomp_filters(child.id()), &expected) {
                    (Ok(mut filters), Ok(expected)) => {
                        filters.sort_by_key(Vec::len);
                        assert_eq!(filters, *expected);
                    }
                    (Err(error), Err(part)) if error.to_string().contains(part) => {}
                    (other, _) => panic!("{scenario}: {other:?}"),
                }
            }
            assert!(child.wait().unwrap().success());
            assert_eq!(
                kernel.seccomp_filters(child.id()).unwrap_err().to_string(),
                "it has exited"
            );
        };
        check("none", Ok(Vec::new()));
        check("stacked", Ok([1, 3, 5, 4096].map(filter).into()));
        check("strict", Err("strict seccomp mode"));
    }
}
