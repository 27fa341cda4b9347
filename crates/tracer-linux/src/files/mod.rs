//! Reads the user's input files and creates output files.

mod output;
mod program;
mod text;

use std::{fs::Metadata, io, os::unix::fs::MetadataExt};

pub use self::{
    output::{Access, create, make_folder, open_or_create},
    program::find_program,
    text::{decode, read_text},
};

/// The text of an I/O error, in lower case and without the "(os error N)" suffix.
pub fn cause(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_lowercase(),
        None => error.to_string(),
    }
}

/// Whether both describe the same inode.
pub fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// The value of `SUDO_UID` or `SUDO_GID`, if we are running as root.
pub fn sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok().filter(|_| nix::unistd::geteuid().is_root())
}
