//! Names of generated code, from the `/tmp/perf-PID.map` that JIT compilers write.

use std::{collections::BTreeMap, os::unix::fs::FileExt, path::Path};

use crate::{inert, procfs::Root};

/// The rest of a larger file is ignored.
const MAX_FILE: u64 = 256 << 20;
const MAX_LINE: usize = 1 << 16;

#[derive(Default)]
pub struct PerfMap {
    /// The end and name of each piece of code, by its start.
    code: BTreeMap<u64, (u64, String)>,
    read: u64,
}

impl PerfMap {
    pub fn name(&mut self, root: &Root, address: u64) -> Option<String> {
        self.catch_up(root);
        self.find(address)
    }

    fn find(&self, address: u64) -> Option<String> {
        let (_, (end, name)) = self.code.range(..=address).next_back()?;
        (address < *end).then(|| name.clone())
    }

    /// Reads the whole lines that were appended since the last call.
    fn catch_up(&mut self, root: &Root) {
        let Ok(file) = root.open(Path::new(&format!("/tmp/perf-{}.map", root.inner_pid))) else {
            return;
        };
        let mut buffer = vec![0; MAX_LINE];
        while self.read < MAX_FILE
            && let Ok(len) = file.read_at(&mut buffer, self.read)
            && let Some(end) = buffer[..len].iter().rposition(|&byte| byte == b'\n')
        {
            for line in buffer[..end].split(|&byte| byte == b'\n') {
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
        let name = inert::bytes(fields.next()?.trim_ascii());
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
}
