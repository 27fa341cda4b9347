//! Finds a stripped binary's debug file where GDB would: by build id, then by debug link.
//!
//! The binary controls these paths, so they are resolved inside the target's root. In our own root,
//! only paths below `/usr/lib/debug` are tried.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Component, Path, PathBuf},
};

use super::Elf;
use crate::procfs::{Root, open_regular};

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Computing a checksum reads the whole file, and events queue up meanwhile.
const MAX_CHECKSUMMED_BYTES: u64 = 4 << 30;

pub struct DebugFile {
    pub elf: Elf,
    pub path: PathBuf,
    /// The file came from the target's root, not from the host's debug packages.
    pub is_from_target: bool,
}

/// `path` is the binary's path inside `root`.
pub fn find(elf: &Elf, path: &Path, root: &Root) -> Option<DebugFile> {
    if elf.has_section(".debug_info") {
        return None;
    }
    let link = debug_link(elf);
    let mut candidates = Vec::from_iter(by_build_id(&elf.build_id));
    if let (Some((name, _)), Some(folder)) = (&link, path.parent()) {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        candidates
            .extend([folder, &folder.join(".debug"), &mirrored].map(|folder| folder.join(name)));
    }
    first_match(candidates, Some(root), |debug| {
        (debug.has_section(".debug_info") || debug.has_section(".symtab"))
            && match &link {
                _ if !elf.build_id.is_empty() => debug.build_id == elf.build_id,
                Some((_, expected)) => checksum(debug) == Some(*expected),
                None => false,
            }
    })
}

/// Finds the supplementary file, into which dwz has moved debug data that `elf` shares with others.
pub fn supplement(elf: &Elf, path: &Path, root: Option<&Root>) -> Option<DebugFile> {
    let (name, build_id) = elf.supplement()?;
    let mut candidates = Vec::from_iter(by_build_id(&build_id));
    candidates.extend(path.parent().map(|folder| folder.join(&name)));
    // A relative name starts from the debug file's real location, but `path` may be a build id link
    // to it. So the usual dwz folder is tried too.
    let shared = name.components().skip_while(|part| part.as_os_str() != ".dwz");
    candidates.push(Path::new(DEBUG_FOLDER).join(shared.collect::<PathBuf>()));
    first_match(candidates, root, |file| match build_id.is_empty() {
        true => file.has_section(".debug_sup"),
        false => file.build_id == build_id,
    })
}

fn by_build_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{rest}.debug").into())
}

/// The host's debug packages are tried first. They may have files that a container lacks.
fn first_match(
    paths: Vec<PathBuf>,
    root: Option<&Root>,
    matches: impl Fn(&Elf) -> bool,
) -> Option<DebugFile> {
    paths.into_iter().find_map(|path| {
        let is_packaged = path.starts_with(DEBUG_FOLDER)
            && !path.components().any(|part| part == Component::ParentDir);
        let ours = is_packaged.then(|| (open_regular(&path), false));
        let files = ours.into_iter().chain(root.map(|root| (root.open(&path), true)));
        let mut files = files.filter_map(|(file, is_from_target)| {
            Some((Elf::of_any_machine(file.ok()?)?, is_from_target))
        });
        files.find(|(elf, _)| matches(elf)).map(|(elf, is_from_target)| DebugFile {
            elf,
            path,
            is_from_target,
        })
    })
}

/// The file name and the checksum in `.gnu_debuglink`.
fn debug_link(elf: &Elf) -> Option<(PathBuf, u32)> {
    let (_, bytes) = elf.section(".gnu_debuglink")?;
    let name = Path::new(OsStr::from_bytes(bytes.split(|&byte| byte == 0).next()?)).file_name()?;
    Some((name.into(), u32::from_le_bytes(*bytes.last_chunk()?)))
}

fn checksum(elf: &Elf) -> Option<u32> {
    let len = elf.file.metadata().ok()?.len();
    let len = Some(len).filter(|&len| len <= elf.plausible_bytes().min(MAX_CHECKSUMMED_BYTES))?;
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
    for offset in (0..len).step_by(buffer.len()) {
        let piece = &mut buffer[..(len - offset).min(1 << 16) as usize];
        elf.file.read_exact_at(piece, offset).ok()?;
        hasher.update(piece);
    }
    Some(hasher.finalize())
}
