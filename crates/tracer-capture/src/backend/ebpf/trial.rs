//! Finds out what the kernel can do, and what it costs, by probing functions of our own.

use std::{path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::Pid,
};
use tracer_common::state::Counter;
use tracer_linux::{
    procfs,
    sys::{Decoy, bpf::Point, process::fork_confined},
};

use super::{
    kernel::{Kernel, refusal},
    programs::{Link, Mechanism, Places},
};
use crate::{Settings, event::TrapCosts};

#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub mechanism: Mechanism,
    /// Return probes do not kill a process under a seccomp filter, as they do in Linux 6.11 to
    /// 6.12.13 and 6.13.2. A target can install a filter at any time, so this holds for all.
    pub return_probes: bool,
    pub costs: TrapCosts,
}

impl Features {
    /// The way to attach a program that is not a session.
    pub fn plain(&self) -> Mechanism {
        if self.mechanism == Mechanism::Perf { Mechanism::Perf } else { Mechanism::Multi }
    }
}

struct Trial<'a> {
    kernel: &'a mut Kernel,
    links: &'a mut Vec<Link>,
}

/// The probes that were used are left in `links`.
pub fn run(kernel: &mut Kernel, settings: &Settings, links: &mut Vec<Link>) -> Result<Features> {
    let mut trial = Trial { kernel, links };
    let [first, second, entered, returned] = Decoy::EMULATED;
    let mechanism = if settings.perf_links || trial.works(Mechanism::Multi, first).is_err() {
        trial.works(Mechanism::Perf, second).map_err(|error| refusal("a uprobe", error))?;
        Mechanism::Perf
    } else if trial.works(Mechanism::Session, second).is_ok() {
        Mechanism::Session
    } else {
        Mechanism::Multi
    };
    let mut features = Features { mechanism, return_probes: false, costs: TrapCosts::default() };
    let (by, us) = (features.plain(), std::process::id());
    features.return_probes = !settings.no_return_probes && trial.survives_seccomp(by, returned)?;

    trial.attach("hit", by, &[entered, Decoy::STEPPED], us)?;
    features.costs =
        TrapCosts { emulated: cost(entered), stepped: cost(Decoy::STEPPED), returned: 0 };
    if features.return_probes {
        trial.attach("empty_return", by, &[returned], us)?;
        features.costs.returned = cost(returned).saturating_sub(features.costs.emulated);
    }
    log::debug!("{features:?}");
    Ok(features)
}

impl Trial<'_> {
    fn attach(
        &mut self,
        program: &'static str,
        by: Mechanism,
        decoys: &[Decoy],
        task: u32,
    ) -> Result<()> {
        let ours = procfs::mappings(std::process::id())?;
        let site = |decoy: &Decoy| {
            let mapping = ours.iter().find(|mapping| mapping.range.contains(&decoy.address()))?;
            Some(Point::at(decoy.address() - mapping.range.start + mapping.offset, 0))
        };
        let sites: Vec<_> =
            decoys.iter().map(site).collect::<Option<_>>().context("/proc is not ours")?;
        let places = Places { file: Path::new("/proc/self/exe"), sites: &sites, task };
        self.kernel.programs.attach(program, by, places, self.links)
    }

    /// The call is made on a second thread, which the first multi-uprobe links overlooked.
    fn works(&mut self, by: Mechanism, decoy: Decoy) -> Result<()> {
        self.attach("hit", by, &[decoy], std::process::id())
            .inspect_err(|error| log::debug!("{by:?}: {error:#}"))?;
        let before = self.kernel.counter(Counter::Hits);
        drop(std::thread::Builder::new().spawn(move || decoy.call())?.join());
        ensure!(self.kernel.counter(Counter::Hits) > before, "it does not fire");
        Ok(())
    }

    fn survives_seccomp(&mut self, by: Mechanism, decoy: Decoy) -> Result<bool> {
        let mut child = fork_confined(decoy).context("cannot start a child process")?;
        let pid = Pid::from_raw(child.pid as i32);
        let released = self
            .attach("empty_return", by, &[decoy], child.pid)
            .and_then(|()| Ok(child.release()?));
        drop(child);
        let status = waitpid(pid, None);
        Ok(released.is_ok() && matches!(status, Ok(WaitStatus::Exited(_, 0))))
    }
}

/// The median of a few rounds, since any one may be interrupted.
fn cost(decoy: Decoy) -> u64 {
    const CALLS: u64 = 50;
    let mut rounds = [(); 5].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| decoy.call());
        start.elapsed().as_nanos() as u64 / CALLS
    });
    rounds.sort_unstable();
    rounds[2]
}
