//! Reads `/tmp/perf-PID.map`. V8 appends to it, and a JVM writes all of it anew each time.

use std::{fs::File, os::unix::fs::FileExt};

use super::code_names::CodeNames;

const MAX_LINE_LEN: usize = 1 << 16;
const MAX_TAIL_LEN: usize = 256;

#[derive(Default)]
pub struct PerfMap {
    read: u64,
    /// The last bytes that were read. If the file has others there, it has been rewritten.
    tail: Vec<u8>,
}

impl PerfMap {
    /// Reads whole lines only. A file in procfs or sysfs that reports no length is not read at all.
    pub fn read_new_lines(&mut self, file: &File, names: &mut CodeNames) {
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        let mut tail = self.tail.clone();
        let is_read = file.read_exact_at(&mut tail, self.read - self.tail.len() as u64).is_ok();
        if !is_read || tail != self.tail {
            *self = Self::default();
        }
        let mut buffer = vec![0; MAX_LINE_LEN];
        while !names.is_full()
            && self.read < size
            && let Ok(len) = file.read_at(&mut buffer, self.read)
            && let Some(end) = buffer[..len].iter().rposition(|&byte| byte == b'\n')
        {
            for line in buffer[..end].split(|&byte| byte == b'\n') {
                names.charge(line.len());
                add_line(line, names);
            }
            self.read += end as u64 + 1;
            self.tail = buffer[end.saturating_sub(MAX_TAIL_LEN)..=end].to_vec();
        }
    }
}

/// A line has the form `START SIZE name`, with hexadecimal numbers.
fn add_line(line: &[u8], names: &mut CodeNames) -> Option<()> {
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut hex = || {
        u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok()
    };
    let (start, len) = (hex()?, hex()?);
    names.add(start, len, fields.next()?.trim_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads one version of the file after the other.
    fn names_after(versions: &[&[u8]]) -> CodeNames {
        let (mut map, mut names) = (PerfMap::default(), CodeNames::default());
        for bytes in versions {
            map.read_new_lines(&tracer_linux::procfs::in_memory(bytes).unwrap(), &mut names);
        }
        names
    }

    #[test]
    fn later_code_replaces_earlier_and_gaps_have_no_name() {
        let names = names_after(&[
            b"1010 10 old\n0x1000 0x40 new code\r\njunk\nffffffffffffffff 2 wraps\n",
        ]);
        assert_eq!([0x1018, 0x1040].map(|at| names.find(at)), [Some("new code"), None]);
    }

    #[test]
    fn rewritten_file_is_read_from_its_start() {
        let names = names_after(&[b"10 1 old\n", b"10 1 longer\n20 1 b\n", b"30 1 c\n"]);
        assert_eq!([0x10, 0x30].map(|at| names.find(at)), [Some("longer"), Some("c")]);
    }

    #[test]
    fn endless_file_is_read_only_in_part() {
        let lines = [&b"10 1 first\n"[..], &vec![b'\n'; 3 << 20], b"20 1 last\n"].concat();
        let names = names_after(&[&lines]);
        assert_eq!([0x10, 0x20].map(|at| names.find(at)), [Some("first"), None]);
    }
}
