//! Finds a stripped binary's debug file where GDB would: by build id, then by debug link.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
};

use super::Elf;
use crate::procfs::{Root, open_regular};

const DEBUG_FOLDER: &str = "/usr/lib/debug";

pub fn find(elf: &Elf, path: &Path, root: &Root) -> Option<Elf> {
    if elf.has_section(".debug_info") {
        return None;
    }
    let link = debug_link(elf);
    let is_ours = |debug: &Elf| {
        let matches = match &link {
            _ if !elf.build_id.is_empty() => debug.build_id == elf.build_id,
            Some((_, expected)) => checksum(&debug.file) == Some(*expected),
            None => false,
        };
        matches && (debug.has_section(".debug_info") || debug.has_section(".symtab"))
    };
    let mut candidates = Vec::new();
    if let [first, rest @ ..] = &elf.build_id[..] {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        candidates
            .push(PathBuf::from(format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{rest}.debug")));
    }
    if let (Some((name, _)), Some(folder)) = (&link, path.parent()) {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        candidates
            .extend([folder, &folder.join(".debug"), &mirrored].map(|folder| folder.join(name)));
    }
    // The target's own root first. Ours may have the debug packages that a container's lacks.
    let files = candidates.iter().flat_map(|path| [root.open(path), open_regular(path)]);
    files.filter_map(|file| Elf::new(file.ok()?)).find(is_ours)
}

/// The file name and the checksum in `.gnu_debuglink`.
fn debug_link(elf: &Elf) -> Option<(PathBuf, u32)> {
    let (_, bytes) = elf.section(".gnu_debuglink")?;
    let name = Path::new(OsStr::from_bytes(bytes.split(|&byte| byte == 0).next()?)).file_name()?;
    Some((name.into(), u32::from_le_bytes(*bytes.last_chunk()?)))
}

fn checksum(file: &File) -> Option<u32> {
    let (mut hasher, mut buffer, mut offset) = (crc32fast::Hasher::new(), vec![0; 1 << 16], 0);
    loop {
        match file.read_at(&mut buffer, offset).ok()? {
            0 => return Some(hasher.finalize()),
            read => {
                hasher.update(&buffer[..read]);
                offset += read as u64;
            }
        }
    }
}
