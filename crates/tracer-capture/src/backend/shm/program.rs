//! Decides how the gate can get into the program that a process is about to run.

use std::{
    ffi::OsStr,
    fs::{File, Metadata},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustc_hash::FxHashMap;
use tracer_format::recording::Limit;
use tracer_linux::{
    binary::{Binary, Elf},
    procfs,
    sys::process::grants_capabilities,
};

use super::hooks;
use crate::allocator;

/// The kernel follows this many interpreters of scripts.
const MAX_INTERPRETERS: usize = 5;
const MAX_CACHED: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    Preload,
    /// The program is static, so the tracer has to map the gate.
    Inject,
    /// The program gets no gate, for this reason.
    None(Limit),
}

impl Reach {
    fn none(reason: &str) -> Self {
        Self::None(Self::limit(reason))
    }

    /// The loader also ignores `LD_PRELOAD` if the thread that calls `exec` has different real and
    /// effective ids.
    pub fn when_run_by(self, tid: u32) -> Self {
        let differ = |key| {
            let ids = procfs::status(tid, key).unwrap_or_default();
            ids.split('\t').next() != ids.split('\t').nth(1)
        };
        match self {
            Self::Preload if differ("Uid") || differ("Gid") => {
                Self::none("its real and effective user or group differ")
            }
            other => other,
        }
    }

    /// The caveat of a program that has no gate.
    pub fn limit(reason: &str) -> Limit {
        Limit::NotProbed(format!(
            "{reason}, so neither it nor the programs that it starts are traced; as root, --engine probe traces them"
        ))
    }
}

/// The user and the group that a process runs as.
#[derive(Clone, Copy)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct FileVersion {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

/// Remembers what kind of program each file is.
#[derive(Default)]
pub struct Programs(FxHashMap<FileVersion, Reach>);

impl Programs {
    /// `locate` turns the path of a script's interpreter into one that we can open.
    pub fn reach(
        &mut self,
        path: &Path,
        identity: Identity,
        locate: impl Fn(&Path) -> PathBuf,
    ) -> Reach {
        let opened =
            open_executed(path, locate).and_then(|file| Some((file.metadata().ok()?, file)));
        let Some((metadata, file)) = opened else { return Reach::none("its file cannot be read") };
        if changes_identity(&metadata, identity) || identity.uid != 0 && grants_capabilities(&file)
        {
            return Reach::none("it gains privileges when it starts, as by set-user-id");
        }
        if self.0.len() >= MAX_CACHED {
            self.0.clear();
        }
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        let version = FileVersion { device: metadata.dev(), inode: metadata.ino(), changed };
        self.0.entry(version).or_insert_with(|| classify(file, path)).clone()
    }
}

/// Opens the file that the kernel will map, which for a script is its interpreter. libc has the shell
/// run a file that is neither a script nor an ELF file.
fn open_executed(path: &Path, locate: impl Fn(&Path) -> PathBuf) -> Option<File> {
    let mut file = procfs::open_regular(path).ok()?;
    for _ in 0..MAX_INTERPRETERS {
        let mut start = [0; 256];
        file.read_at(&mut start, 0).ok()?;
        let interpreter = match start.strip_prefix(b"#!") {
            Some(line) => {
                line.split(|byte| b" \t\n\0".contains(byte)).find(|word| !word.is_empty())?
            }
            None if start.starts_with(b"\x7fELF") => break,
            None => b"/bin/sh",
        };
        file = procfs::open_regular(&locate(Path::new(OsStr::from_bytes(interpreter)))).ok()?;
    }
    Some(file)
}

/// The loader ignores `LD_PRELOAD` then, and a ptracer would keep the program from its privileges.
fn changes_identity(file: &Metadata, Identity { uid, gid }: Identity) -> bool {
    file.mode() & libc::S_ISUID != 0 && file.uid() != uid
        || file.mode() & libc::S_ISGID != 0 && file.gid() != gid
}

fn classify(file: File, path: &Path) -> Reach {
    let Some(elf) = Elf::new(file) else {
        return Reach::none("it is not a 64-bit program for this machine");
    };
    if !elf.is_static {
        return Reach::Preload;
    }
    let binary = Binary::standalone(path.into(), elf, None);
    if hooks::has_libc(&binary) {
        return Reach::Inject;
    }
    let limit = allocator::plan(&binary, true).limits.into_iter().next();
    limit.map_or_else(
        || Reach::none("it is static and has no C library that tracer recognizes"),
        Reach::None,
    )
}

/// Whether probes would see more of a command than the gate can. Go starts other programs without
/// libc, so the gate cannot follow it into them.
pub fn is_better_probed(program: &Path, uid: u32, gid: u32) -> bool {
    let is_go = || {
        open_executed(program, Path::to_owned)
            .and_then(Elf::new)
            .is_some_and(|it| allocator::is_go(&it))
    };
    matches!(
        Programs::default().reach(program, Identity { uid, gid }, Path::to_owned),
        Reach::None(_)
    ) || is_go()
}
