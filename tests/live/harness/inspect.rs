//! Looks at a running process through `/proc`.

use std::{fs, os::unix::fs::FileExt};

use object::{Object, ObjectSection, SectionKind};

pub fn maps(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}

pub fn status(tid: u32, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{tid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap().trim().into()
}

pub fn open_files(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// The files whose code in the process is not what they hold, apart from the gate's own library.
/// Only sections count: the stub that maps the gate stays in the unused bytes after them.
pub fn changed_files(pid: u32) -> Vec<String> {
    changed_bytes(pid).into_iter().map(|(path, _)| path).collect()
}

/// The same, each with the number of bytes that differ.
pub fn changed_bytes(pid: u32) -> Vec<(String, usize)> {
    let memory = fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let changed = |line: &str| {
        let path = &line[line.find('/')?..];
        if !line.contains("r-xp") || path.ends_with("(deleted)") || path.ends_with("_gate.so") {
            return None;
        }
        let fields: Vec<_> = line.split([' ', '-']).filter(|field| !field.is_empty()).collect();
        let [start, end, offset] = [0, 1, 4].map(|at| u64::from_str_radix(fields[at], 16).unwrap());
        let bytes = fs::read(path).unwrap();
        // A mapping can reach past the end of its file, where it cannot be read.
        let mut now = vec![0; (end - start).min(bytes.len() as u64 - offset) as usize];
        memory.read_exact_at(&mut now, start).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let differences =
            file.sections().filter(|it| it.kind() == SectionKind::Text).map(|section| {
                let (at, before) =
                    (section.file_range().unwrap().0 - offset, section.data().unwrap());
                let pieces = now[at as usize..][..before.len()].chunks(256).zip(before.chunks(256));
                let changed = pieces.filter(|(now, before)| now != before);
                changed
                    .flat_map(|(now, before)| now.iter().zip(before))
                    .filter(|(now, before)| now != before)
                    .count()
            });
        Some((path.to_owned(), differences.sum())).filter(|&(_, count)| count > 0)
    };
    maps(pid).lines().filter_map(changed).collect()
}

#[track_caller]
pub fn assert_restored(pid: u32) {
    assert_eq!(changed_files(pid), [""; 0], "the code of process {pid} is still changed");
}
