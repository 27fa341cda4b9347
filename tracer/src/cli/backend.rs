//! Chooses the backend of a trace.

use anyhow::Result;
use tracer_capture::{
    Settings,
    backend::{Prepared, ebpf, engines::WithGate, polling::Polling, shm},
};

use super::args::Mode;

/// Fails at once if the options need a privilege that we lack.
pub fn check_privilege(mode: Mode, needs_ebpf: bool) -> Result<()> {
    match mode {
        Mode::LaunchWithEbpf => ebpf::check_privilege(),
        Mode::Attach | Mode::Search if needs_ebpf => ebpf::check_privilege(),
        _ => Ok(()),
    }
}

/// Running processes get eBPF where we may load it, and otherwise the gate alone.
pub fn prepare(mode: Mode, needs_ebpf: bool, settings: Settings) -> Result<Box<dyn Prepared>> {
    if mode == Mode::Launch {
        return Ok(Box::new(shm::ForCommand(settings)));
    }
    // A command would inherit it.
    if !mode.is_launch() {
        tracer_linux::sys::process::lower_priority();
    }
    let loaded = ebpf::check_privilege().and_then(|()| ebpf::load(settings.clone()));
    let (inner, without_probes): (Box<dyn Prepared>, _) = match loaded {
        Ok(loaded) => (Box::new(loaded), None),
        Err(error) if needs_ebpf || mode == Mode::LaunchWithEbpf => return Err(error),
        Err(error) => (Box::new(Polling), Some(format!("{error:#}"))),
    };
    Ok(Box::new(WithGate { inner, settings, without_probes }))
}
