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

const EXTENSIONS: &str =
    "c cc cpp cxx c++ h hh hpp hxx inl ipp tcc rs go zig d swift m mm f f90 py js mjs cjs";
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

/// The line of a frame.
pub fn read(model: &Model, place: &Place) -> Option<String> {
    lines(model, &place.file)?.nth(place.line.checked_sub(1)? as usize).filter(|it| !it.is_empty())
}

/// The trimmed and escaped lines of a source file, if the user may read it and it has not changed
/// since the trace started.
pub fn lines(model: &Model, path: &str) -> Option<impl Iterator<Item = String> + use<>> {
    let path = Some(Path::new(path)).filter(|path| path.is_absolute())?.canonicalize().ok()?;
    let extension = path.extension()?.to_ascii_lowercase();
    let is_source = EXTENSIONS.split(' ').any(|known| extension == known);
    // The path is canonical, so any link in it was added after the check above.
    let file = is_source.then(|| open_without_links(&path).ok())??;
    let metadata = file.metadata().ok().filter(|metadata| user_can_read(&path, metadata))?;
    let unchanged = metadata.mtime() <= model.start.unix_seconds;
    let lines = unchanged.then(|| BufReader::new(file.take(MAX_FILE_SIZE)).split(b'\n'))?;
    Some(lines.map_while(Result::ok).map(|mut line| {
        line.iter_mut().filter(|byte| **byte == b'\t').for_each(|tab| *tab = b' ');
        let line = escape::bytes(line.trim_ascii());
        line.char_indices()
            .nth(MAX_LINE_LENGTH)
            .map_or_else(|| line.to_string(), |(end, _)| format!("{}…", &line[..end]))
    }))
}
