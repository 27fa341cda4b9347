//! `tracer completions` and `tracer man`, both generated from the option definitions.

use std::{io, path::Path};

use anyhow::{Result, anyhow};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use tracer_linux::files::{self, Access};

use super::{args::Cli, cause, destination::Destination};

pub fn completions(shell: Shell) -> Result<u8> {
    // clap_complete panics if a write fails, so it writes to a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tracer", &mut script);
    Destination::stream(io::stdout())?.write(|out| out.write_all(&script)).map(|()| 0)
}

pub fn pages(folder: &Path) -> Result<u8> {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let written = files::make_folder(folder, Access::Public).and_then(|_| write(&command, folder));
    written.map(|()| 0).map_err(|error| {
        anyhow!("cannot write to {}: {}; choose another folder", folder.display(), cause(&error))
    })
}

/// Writes the manual pages of a command and of its subcommands.
fn write(command: &Command, folder: &Path) -> io::Result<()> {
    let page = clap_mangen::Man::new(command.clone());
    let (mut file, _) = files::open_or_create(&folder.join(page.get_filename()), Access::Public)?;
    file.set_len(0).and_then(|()| page.render(&mut file))?;
    command.get_subcommands().try_for_each(|subcommand| write(subcommand, folder))
}
