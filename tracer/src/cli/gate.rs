//! `tracer gate install`.

use std::{
    fs::Permissions,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::Path,
};

use anyhow::{Result, anyhow, ensure};
use tracer_format::escape;
use tracer_linux::{
    binary::gate::{FILE_NAME, LIBRARY},
    files::{self, Access, cause},
    procfs::path_of,
};

pub fn install(folder: &Path) -> Result<u8> {
    let path = std::path::absolute(folder.join(FILE_NAME))?;
    ensure!(
        !path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)),
        "LD_PRELOAD cannot name {}; choose a folder without a space or a colon in its path",
        path.display()
    );
    write(folder).map_err(|error| {
        anyhow!(
            "cannot write {}: {}; use sudo, or choose another folder",
            path.display(),
            cause(&error)
        )
    })?;
    let _ = writeln!(io::stdout(), "{}", escape::text(&path));
    Ok(0)
}

/// An existing library is replaced by a rename, because processes may be running its code.
fn write(folder: &Path) -> io::Result<()> {
    let folder = files::make_folder(folder, Access::Public)?;
    let mut file = tempfile::NamedTempFile::new_in(path_of(&folder))?;
    file.write_all(LIBRARY)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.persist(path_of(&folder).join(FILE_NAME)).map(drop).map_err(|failure| failure.error)
}
