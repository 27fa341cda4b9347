//! `tracer completions` and `tracer man`, both made from the options themselves.

use std::{fs, io, path::Path};

use anyhow::{Result, anyhow};
use clap::CommandFactory;
use clap_complete::Shell;

use super::{args::Cli, cause, destination::Destination};

pub fn completions(shell: Shell) -> Result<u8> {
    // The library panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tracer", &mut script);
    Destination::stream(io::stdout())?.write(|out| out.write_all(&script)).map(|()| 0)
}

pub fn pages(folder: &Path) -> Result<u8> {
    let written =
        fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder));
    written.map(|()| 0).map_err(|error| {
        anyhow!("cannot write to {}: {}; choose another folder", folder.display(), cause(&error))
    })
}
