//! A token read from a file. The file may be replaced while the agent runs.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Result, anyhow, ensure};
use tracer_linux::files;

/// To keep the token out of logs, this type has no `Debug` and its errors omit the value.
#[derive(Clone)]
pub struct TokenFile {
    path: PathBuf,
    value: Arc<Mutex<String>>,
}

fn load(path: &Path) -> Result<String> {
    let text = files::read_text(path).map_err(|error| anyhow!(files::cause(&error)))?;
    let token = text.trim();
    ensure!(!token.is_empty(), "it is empty");
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "it contains spaces or characters that are not printable ASCII"
    );
    Ok(token.into())
}

impl TokenFile {
    pub fn read(path: &Path, option: &str) -> Result<Self> {
        let value = load(path).map_err(|error| {
            anyhow!(
                "cannot use {}: {error}; give {option} a file that holds only the token",
                path.display()
            )
        })?;
        Ok(Self { path: path.into(), value: Arc::new(Mutex::new(value)) })
    }

    /// Keeps the current token if the file is missing or invalid, as it can be during a rotation.
    pub fn reread(&self) {
        if let Ok(value) = load(&self.path) {
            *self.value.lock().unwrap_or_else(PoisonError::into_inner) = value;
        }
    }

    pub fn get(&self) -> String {
        self.value.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
