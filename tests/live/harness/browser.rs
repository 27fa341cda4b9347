//! Opens reports in Chromium, through the scripts in `tests/page`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Traced, command, output};

pub const PAGE_TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/page");

/// Opens a file or URL, does the task, and returns what the page shows. Fails on any network request or
/// console error.
pub fn browse(source: &Path, task: &str) -> Value {
    let mut node = command(&format!("node {PAGE_TOOLS}/browse.js {} {task}", source.display()));
    serde_json::from_str(&output(&mut node)).unwrap()
}

impl Traced {
    /// Writes a report to a file, whose name gives the format.
    pub fn write(&self, file: &str, options: &str) -> PathBuf {
        self.report(&format!("-o {file} {options}"));
        self.dir.path(file)
    }
}
