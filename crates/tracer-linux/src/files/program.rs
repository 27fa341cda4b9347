//! Finds the file that a command names.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use nix::unistd::{AccessFlags, access};

/// Looks for the program as `execvp` will.
pub fn find_program(program: &OsStr) -> io::Result<PathBuf> {
    let check = |path: &Path| match path.metadata()?.is_dir() {
        true => Err(io::Error::from_raw_os_error(libc::EISDIR)),
        false => Ok(access(path, AccessFlags::X_OK).map(|()| path.to_owned())?),
    };
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        return check(Path::new(program));
    }
    let folders = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
    for path in std::env::split_paths(&folders).map(|folder| folder.join(program)) {
        match check(&path) {
            Ok(path) => return Ok(path),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && path.exists() => {
                failure = error
            }
            Err(_) => {}
        }
    }
    Err(failure)
}
