//! A token that is kept in a file, which may be replaced while we run.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Result, anyhow, ensure};
use tracer_linux::files;

/// It has no `Debug`, and no error quotes it.
#[derive(Clone)]
pub struct Secret {
    path: PathBuf,
    value: Arc<Mutex<String>>,
}

fn load(path: &Path) -> Result<String> {
    let text = files::read_text(path).map_err(|error| anyhow!(files::cause(&error)))?;
    let token = text.trim();
    ensure!(!token.is_empty(), "it is empty");
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "it has more than one word of ASCII"
    );
    Ok(token.into())
}

impl Secret {
    pub fn read(path: &Path, option: &str) -> Result<Self> {
        let value = load(path).map_err(|error| {
            anyhow!(
                "cannot use {}: {error}; give {option} a file that holds only the token",
                path.display()
            )
        })?;
        Ok(Self { path: path.into(), value: Arc::new(Mutex::new(value)) })
    }

    /// A file that is half written or gone leaves the token as it was.
    pub fn reread(&self) {
        if let Ok(value) = load(&self.path) {
            *self.value.lock().unwrap_or_else(PoisonError::into_inner) = value;
        }
    }

    pub fn get(&self) -> String {
        self.value.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
