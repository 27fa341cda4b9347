//! Parses `/proc/TASK/maps`. procfs-core's parser is not used because it rejects the whole file if
//! one path is not UTF-8, and trims white space from the end of a path.

use std::{
    fs, io,
    ops::Range,
    path::{Path, PathBuf},
};

use super::strip_deleted_suffix;

/// The library that the kernel maps into every process.
const VDSO: &str = "[vdso]";
/// The prefix of the names of the memfds that hold the gate.
pub const GATE_PREFIX: &str = "tracer-";

/// Part of a file that is mapped as code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    pub file: FileKey,
    /// The path as the target sees it.
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileKey {
    pub major: u32,
    pub minor: u32,
    pub inode: u64,
}

/// One line of `/proc/TASK/maps`.
pub struct MapsEntry {
    pub range: Range<u64>,
    permissions: [u8; 4],
    pub offset: u64,
    pub file: FileKey,
    pub path: PathBuf,
}

impl MapsEntry {
    /// `permission` is `r`, `w`, `x`, or `p` for private.
    pub fn allows(&self, permission: u8) -> bool {
        self.permissions.contains(&permission)
    }

    /// Whether this is a copy of the gate, mapped by any release of tracer.
    pub fn is_gate(&self) -> bool {
        let name = self.path.to_str().and_then(|path| path.strip_prefix("/memfd:"));
        name.is_some_and(|name| name.starts_with(GATE_PREFIX))
    }

    pub fn code(&self) -> Option<Mapping> {
        let is_code = (self.file.inode != 0 || self.path == Path::new(VDSO)) && self.allows(b'x');
        let &Self { ref range, offset, file, ref path, .. } = self;
        is_code.then(|| Mapping { range: range.clone(), offset, file, path: path.clone() })
    }
}

/// `task` is any live thread of the process: a main thread that has exited shows no memory.
pub fn lines(task: u32) -> io::Result<Vec<MapsEntry>> {
    let text = fs::read(format!("/proc/{task}/maps"))?;
    Ok(text.split(|&byte| byte == b'\n').filter_map(parse_line).collect())
}

/// The executable mappings of files, and the vDSO.
pub fn mappings(task: u32) -> io::Result<Vec<Mapping>> {
    Ok(lines(task)?.iter().filter_map(MapsEntry::code).collect())
}

fn parse_line(line: &[u8]) -> Option<MapsEntry> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let (range, permissions, offset, device, inode) =
        (field()?, field()?, field()?, field()?, field()?);
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
    Some(MapsEntry {
        range: hex(start)?..hex(end)?,
        permissions: permissions.as_bytes().try_into().ok()?,
        offset: hex(offset)?,
        file: FileKey {
            major: hex(major)? as u32,
            minor: hex(minor)? as u32,
            inode: inode.parse().ok()?,
        },
        path: strip_deleted_suffix(fields.next().unwrap_or_default().trim_ascii_start()),
    })
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsString, os::unix::ffi::OsStringExt};

    use super::*;

    fn parse_mapping(line: &[u8]) -> Option<Mapping> {
        parse_line(line)?.code()
    }

    #[test]
    fn mapping_keeps_spaces_and_drops_the_deleted_mark() {
        let line = b"7f00-8f00 r-xp 00026000 fe:01 1234      /opt/my app/lib\xff.so (deleted)";
        let expected = Mapping {
            range: 0x7f00..0x8f00,
            offset: 0x26000,
            file: FileKey { major: 0xfe, minor: 1, inode: 1234 },
            path: OsString::from_vec(b"/opt/my app/lib\xff.so".to_vec()).into(),
        };
        assert_eq!(parse_mapping(line), Some(expected));
        assert_eq!(parse_mapping(b"7f00-8f00 rw-p 00000000 fe:01 1234 /data"), None);
        assert_eq!(parse_mapping(b"7f00-8f00 r-xp 00000000 00:00 0    [uprobes]"), None);
    }
}
