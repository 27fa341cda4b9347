//! Names of generated code, from the `/tmp/perf-PID.map` that JIT compilers write.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, path::Path};

use rustc_hash::FxHashMap;
use tracer_format::{escape, ids::ProcessId};
use tracer_linux::procfs::Root;

/// Limits on the cost of one map and of all maps, in bytes read and kept. Later lines are ignored.
const MAX_COST_PER_MAP: u64 = 256 << 20;
const MAX_TOTAL_COST: u64 = 2 << 30;
const OVERHEAD_PER_LINE: u64 = 96;
const MAX_LINE_LEN: usize = 1 << 16;
const MAX_NAME_LEN: usize = 1 << 10;

#[derive(Default)]
pub struct PerfMaps {
    maps: FxHashMap<ProcessId, PerfMap>,
    cost: u64,
}

impl PerfMaps {
    /// The map of a process, updated with the lines appended since the last call.
    pub fn of(&mut self, process: ProcessId, root: &Root) -> &PerfMap {
        let map = self.maps.entry(process).or_default();
        let path = format!("/tmp/perf-{}.map", root.inner_pid);
        if self.cost < MAX_TOTAL_COST
            && let Ok(file) = root.open_own(Path::new(&path))
        {
            self.cost -= map.cost;
            map.read_new_lines(&file);
            self.cost += map.cost;
        }
        map
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.cost -= self.maps.remove(&process).map_or(0, |map| map.cost);
    }
}

struct Code {
    end: u64,
    name: String,
}

#[derive(Default)]
pub struct PerfMap {
    /// Keyed by start address.
    code: BTreeMap<u64, Code>,
    read: u64,
    cost: u64,
}

impl PerfMap {
    pub fn find(&self, address: u64) -> Option<String> {
        let (_, Code { end, name }) = self.code.range(..=address).next_back()?;
        (address < *end).then(|| name.clone())
    }

    /// Reads whole lines only. A file in procfs or sysfs that reports no length is not read at all.
    fn read_new_lines(&mut self, file: &File) {
        let (mut buffer, size) =
            (vec![0; MAX_LINE_LEN], file.metadata().map_or(0, |metadata| metadata.len()));
        while self.cost < MAX_COST_PER_MAP
            && self.read < size
            && let Ok(len) = file.read_at(&mut buffer, self.read)
            && let Some(end) = buffer[..len].iter().rposition(|&byte| byte == b'\n')
        {
            for line in buffer[..end].split(|&byte| byte == b'\n') {
                self.cost += line.len() as u64 + OVERHEAD_PER_LINE;
                self.add(line);
            }
            self.read += end as u64 + 1;
        }
    }

    /// Adds a line of the form `START SIZE name`, with hexadecimal numbers. It replaces earlier
    /// entries that start inside its range.
    fn add(&mut self, line: &[u8]) -> Option<()> {
        let mut fields = line.splitn(3, |&byte| byte == b' ');
        let mut hex = || {
            u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16)
                .ok()
        };
        let start = hex()?;
        let end = start.checked_add(hex()?)?;
        let mut name = escape::bytes(fields.next()?.trim_ascii());
        name.truncate(name.floor_char_boundary(MAX_NAME_LEN));
        name.shrink_to_fit();
        self.code.extract_if(start..end, |_, _| true).for_each(drop);
        self.code.insert(start, Code { end, name });
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_code_replaces_earlier_and_gaps_have_no_name() {
        let mut map = PerfMap::default();
        for line in ["1010 10 old", "0x1000 0x40 new code\r", "junk", "ffffffffffffffff 2 wraps"] {
            map.add(line.as_bytes());
        }
        assert_eq!([0x1018, 0x1040].map(|at| map.find(at)), [Some("new code".into()), None]);
    }

    #[test]
    fn endless_file_is_read_only_in_part() {
        let lines = [&b"10 1 first\n"[..], &vec![b'\n'; 3 << 20], b"20 1 last\n"].concat();
        let mut map = PerfMap::default();
        map.read_new_lines(&tracer_linux::procfs::in_memory(&lines).unwrap());
        assert_eq!([0x10, 0x20].map(|at| map.find(at)), [Some("first".into()), None]);
    }
}
