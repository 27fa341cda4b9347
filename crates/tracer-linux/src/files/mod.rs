//! The files that people hand us, and those that we make for them.

mod output;
mod text;

use std::{fs::Metadata, io, os::unix::fs::MetadataExt};

pub use self::text::decode;
pub use self::{
    output::{Access, create, make_folder, open_or_create},
    text::read_text,
};

/// An error of the operating system in words alone.
pub fn cause(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_lowercase(),
        None => error.to_string(),
    }
}

pub fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// `SUDO_UID` or `SUDO_GID`, if sudo has made us root.
pub fn sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok().filter(|_| nix::unistd::geteuid().is_root())
}
