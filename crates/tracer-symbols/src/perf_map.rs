//! Names of generated code, from the `/tmp/perf-PID.map` that JIT compilers write.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, path::Path};

use rustc_hash::FxHashMap;
use tracer_format::{escape, ids::ProcessId};
use tracer_linux::procfs::Root;

/// The most that one file and all may cost, in bytes read and in memory. The rest is ignored.
const MAX_BYTES: u64 = 256 << 20;
const MAX_IN_ALL: u64 = 2 << 30;
const BYTES_A_LINE: u64 = 96;
const LONGEST_LINE: usize = 1 << 16;
const LONGEST_NAME: usize = 1 << 10;

#[derive(Default)]
pub struct PerfMaps {
    maps: FxHashMap<ProcessId, PerfMap>,
    cost: u64,
}

impl PerfMaps {
    /// With what has been appended to it since the last call.
    pub fn of(&mut self, process: ProcessId, root: &Root) -> &PerfMap {
        let map = self.maps.entry(process).or_default();
        let path = format!("/tmp/perf-{}.map", root.inner_pid);
        if self.cost < MAX_IN_ALL
            && let Ok(file) = root.open_own(Path::new(&path))
        {
            self.cost -= map.cost;
            map.catch_up(&file);
            self.cost += map.cost;
        }
        map
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.cost -= self.maps.remove(&process).map_or(0, |map| map.cost);
    }
}

#[derive(Default)]
pub struct PerfMap {
    /// The end and name of each piece of code, by its start.
    code: BTreeMap<u64, (u64, String)>,
    read: u64,
    cost: u64,
}

impl PerfMap {
    pub fn find(&self, address: u64) -> Option<String> {
        let (_, (end, name)) = self.code.range(..=address).next_back()?;
        (address < *end).then(|| name.clone())
    }

    /// Reads whole lines only. A file of the kernel's has no length, and is not read at all.
    fn catch_up(&mut self, file: &File) {
        let (mut buffer, size) = (vec![0; LONGEST_LINE], file.metadata().map_or(0, |it| it.len()));
        while self.cost < MAX_BYTES
            && self.read < size
            && let Ok(len) = file.read_at(&mut buffer, self.read)
            && let Some(end) = buffer[..len].iter().rposition(|&byte| byte == b'\n')
        {
            for line in buffer[..end].split(|&byte| byte == b'\n') {
                self.cost += line.len() as u64 + BYTES_A_LINE;
                self.add(line);
            }
            self.read += end as u64 + 1;
        }
    }

    /// `START SIZE name`, in hexadecimal. A later line replaces the code that it covers.
    fn add(&mut self, line: &[u8]) -> Option<()> {
        let mut fields = line.splitn(3, |&byte| byte == b' ');
        let mut hex = || {
            u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16)
                .ok()
        };
        let start = hex()?;
        let end = start.checked_add(hex()?)?;
        let mut name = escape::bytes(fields.next()?.trim_ascii());
        name.truncate(name.floor_char_boundary(LONGEST_NAME));
        name.shrink_to_fit();
        self.code.extract_if(start..end, |_, _| true).for_each(drop);
        self.code.insert(start, (end, name));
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
        map.catch_up(&tracer_linux::procfs::in_memory(&lines).unwrap());
        assert_eq!([0x10, 0x20].map(|at| map.find(at)), [Some("first".into()), None]);
    }
}
