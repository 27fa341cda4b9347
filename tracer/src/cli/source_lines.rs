//! Quotes the line of source that a frame names.
//!
//! The path comes from the target's debug data or from a recording, so it could name any file.

use std::{
    fs::Metadata,
    io::{BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::Path,
};

use tracer_format::{
    escape,
    model::{Model, Place},
};
use tracer_linux::{files, procfs::open_without_links};

const EXTENSIONS: &str = "c cc cpp cxx c++ h hh hpp hxx inl ipp tcc rs go zig d swift m mm f f90";
const LARGEST_FILE: u64 = 16 << 20;
const LONGEST_LINE: usize = 200;

/// Whether the user behind root, if there is one, could read the file at `path` without being root.
fn is_open(path: &Path, file: &Metadata) -> bool {
    let user = files::sudo_id("SUDO_UID").unwrap_or(0);
    let allows = |it: &Metadata, needed| it.uid() == user || it.mode() & needed != 0;
    let mut folders = path.ancestors().skip(1).map(Path::metadata);
    !nix::unistd::getuid().is_root()
        || allows(file, 0o004) && folders.all(|it| it.is_ok_and(|it| allows(&it, 0o001)))
}

/// Only from a source file that is open to the user, and that has not changed since.
pub fn line(model: &Model, place: &Place) -> Option<String> {
    let path = Some(Path::new(&place.file)).filter(|it| it.is_absolute())?.canonicalize().ok()?;
    let extension = path.extension()?.to_ascii_lowercase();
    let is_source = EXTENSIONS.split(' ').any(|it| extension == it);
    // A link in it now has been put there since.
    let file = is_source.then(|| open_without_links(&path).ok())??;
    let about = file.metadata().ok().filter(|it| is_open(&path, it))?;
    let unchanged = about.mtime() <= model.start.unix_seconds;
    let mut lines = unchanged.then(|| BufReader::new(file.take(LARGEST_FILE)).split(b'\n'))?;
    let mut line = lines.nth(place.line.checked_sub(1)? as usize)?.ok()?;
    line.iter_mut().filter(|byte| **byte == b'\t').for_each(|tab| *tab = b' ');
    let line: String = escape::bytes(line.trim_ascii()).chars().take(LONGEST_LINE).collect();
    (!line.is_empty()).then_some(line)
}
