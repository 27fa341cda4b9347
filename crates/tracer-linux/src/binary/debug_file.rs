//! Finds a stripped binary's debug file where GDB would: by build id, then by debug link.
//!
//! The binary chooses these names. So they are looked up inside the target's root, and in ours only
//! among the debug packages.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Component, Path, PathBuf},
};

use super::Elf;
use crate::procfs::{Root, open_regular};

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// A file is read whole for its checksum, while events wait.
const LARGEST_SUMMED: u64 = 4 << 30;

pub struct Found {
    pub elf: Elf,
    pub path: PathBuf,
    /// It came from the target's root, and not from among our debug packages.
    pub is_theirs: bool,
}

/// `path` is the binary's, from `root`.
pub fn find(elf: &Elf, path: &Path, root: &Root) -> Option<Found> {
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
    first(candidates, Some(root), |debug| {
        (debug.has_section(".debug_info") || debug.has_section(".symtab"))
            && match &link {
                _ if !elf.build_id.is_empty() => debug.build_id == elf.build_id,
                Some((_, expected)) => checksum(debug) == Some(*expected),
                None => false,
            }
    })
}

/// The file into which dwz has moved what the debug data at `path` shares with others.
pub fn supplement(elf: &Elf, path: &Path, root: Option<&Root>) -> Option<Found> {
    let (name, build_id) = elf.supplement()?;
    let mut candidates = Vec::from_iter(by_build_id(&build_id));
    candidates.extend(path.parent().map(|folder| folder.join(&name)));
    // A relative name starts from the debug file's own place, where a link by build id only leads.
    let shared = name.components().skip_while(|it| it.as_os_str() != ".dwz");
    candidates.push(Path::new(DEBUG_FOLDER).join(shared.collect::<PathBuf>()));
    first(candidates, root, |it| match build_id.is_empty() {
        true => it.has_section(".debug_sup"),
        false => it.build_id == build_id,
    })
}

fn by_build_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{rest}.debug").into())
}

/// Our debug packages go first, and may be those that a container lacks.
fn first(paths: Vec<PathBuf>, root: Option<&Root>, fits: impl Fn(&Elf) -> bool) -> Option<Found> {
    paths.into_iter().find_map(|path| {
        let is_packaged = path.starts_with(DEBUG_FOLDER)
            && !path.components().any(|it| it == Component::ParentDir);
        let ours = is_packaged.then(|| (open_regular(&path), false));
        let files = ours.into_iter().chain(root.map(|root| (root.open(&path), true)));
        let mut files =
            files.filter_map(|(file, is_theirs)| Some((Elf::new(file.ok()?)?, is_theirs)));
        files.find(|it| fits(&it.0)).map(|(elf, is_theirs)| Found { elf, path, is_theirs })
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
    let len = Some(len).filter(|&len| len <= elf.plausible_bytes().min(LARGEST_SUMMED))?;
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
    for offset in (0..len).step_by(buffer.len()) {
        let piece = &mut buffer[..(len - offset).min(1 << 16) as usize];
        elf.file.read_exact_at(piece, offset).ok()?;
        hasher.update(piece);
    }
    Some(hasher.finalize())
}
