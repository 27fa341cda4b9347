//! Quotes the line of source that a frame names.
//!
//! The path comes from the target's debug data or from a recording, so it could name any file.

use std::{
    io::{BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::Path,
};

use crate::{
    inert,
    model::{Model, Place},
    procfs::open_regular,
};

const EXTENSIONS: &str = "c cc cpp cxx c++ h hh hpp hxx inl ipp tcc rs go zig d swift m mm f f90";
const LARGEST_FILE: u64 = 16 << 20;
const LONGEST_LINE: usize = 200;

/// Only from a source file that anybody may read or that is ours, and that has not changed since.
pub fn line(model: &Model, place: &Place) -> Option<String> {
    let path = Some(Path::new(&place.file)).filter(|it| it.is_absolute())?;
    let extension = path.canonicalize().ok()?.extension()?.to_ascii_lowercase();
    let file =
        EXTENSIONS.split(' ').any(|it| extension == it).then(|| open_regular(path).ok())??;
    let (facts, user) = (file.metadata().ok()?, nix::unistd::getuid());
    let open_to_us = facts.mode() & 0o004 != 0 || !user.is_root();
    let lines = BufReader::new(file.take(LARGEST_FILE)).split(b'\n');
    let mut lines = (open_to_us && facts.mtime() <= model.start.unix_seconds).then_some(lines)?;
    let mut line = lines.nth(place.line.checked_sub(1)? as usize)?.ok()?;
    line.iter_mut().filter(|byte| **byte == b'\t').for_each(|tab| *tab = b' ');
    let line: String = inert::bytes(line.trim_ascii()).chars().take(LONGEST_LINE).collect();
    (!line.is_empty()).then_some(line)
}
