//! The file systems that a process sees.

use std::{ffi::OsString, fs, os::unix::ffi::OsStringExt, path::PathBuf};

/// One line of `mountinfo`.
pub struct Mount {
    /// The folder of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub options: String,
}

/// `task` is a thread id or `self`.
pub fn mounts(task: &str) -> Vec<Mount> {
    let text = fs::read(format!("/proc/{task}/mountinfo")).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(parse_mount).collect()
}

pub fn parse_mount(line: &str) -> Option<Mount> {
    let (place, system) = line.split_once(" - ")?;
    let (mut place, mut system) = (place.split(' ').skip(3), system.split(' '));
    Some(Mount {
        root: unescape(place.next()?),
        point: unescape(place.next()?),
        kind: system.next()?.into(),
        options: system.nth(1)?.into(),
    })
}

/// The kernel writes a space, a tab, a newline and a backslash as three octal digits.
fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.extend(u8::from_str_radix(digits, 8).into_iter().chain(rest.bytes()));
    }
    OsString::from_vec(bytes).into()
}
