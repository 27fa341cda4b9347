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
const MAX_FILE_SIZE: u64 = 16 << 20;
const MAX_LINE_LENGTH: usize = 200;

/// Whether the user who called sudo could read the file without being root. Always true if the
/// tracer is not running as root.
fn user_can_read(path: &Path, file: &Metadata) -> bool {
    let user = files::sudo_id("SUDO_UID").unwrap_or(0);
    let allows =
        |metadata: &Metadata, needed| metadata.uid() == user || metadata.mode() & needed != 0;
    let mut folders = path.ancestors().skip(1).map(Path::metadata);
    !nix::unistd::getuid().is_root()
        || allows(file, 0o004)
            && folders.all(|folder| folder.is_ok_and(|folder| allows(&folder, 0o001)))
}

/// Reads the line only from a source file that the user may read, and that has not changed since
/// the trace started.
pub fn read(model: &Model, place: &Place) -> Option<String> {
    let path =
        Some(Path::new(&place.file)).filter(|path| path.is_absolute())?.canonicalize().ok()?;
    let extension = path.extension()?.to_ascii_lowercase();
    let is_source = EXTENSIONS.split(' ').any(|known| extension == known);
    // The path is canonical, so any link in it was added after the check above.
    let file = is_source.then(|| open_without_links(&path).ok())??;
    let metadata = file.metadata().ok().filter(|metadata| user_can_read(&path, metadata))?;
    let unchanged = metadata.mtime() <= model.start.unix_seconds;
    let mut lines = unchanged.then(|| BufReader::new(file.take(MAX_FILE_SIZE)).split(b'\n'))?;
    let mut line = lines.nth(place.line.checked_sub(1)? as usize)?.ok()?;
    line.iter_mut().filter(|byte| **byte == b'\t').for_each(|tab| *tab = b' ');
    let line: String = escape::bytes(line.trim_ascii()).chars().take(MAX_LINE_LENGTH).collect();
    (!line.is_empty()).then_some(line)
}
