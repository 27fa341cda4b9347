//! Detects which uprobe features the kernel has, and measures what a trap costs, by probing
//! functions in the tracer itself.

use std::{path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::Pid,
};
use tracer_common::state::Counter;
use tracer_linux::{
    arch::ProbeTestCode,
    procfs,
    sys::{bpf::ProbePoint, process::fork_confined},
};

use super::{
    kernel::{Kernel, refusal},
    programs::{AttachTarget, Link, Mechanism},
};
use crate::{Settings, event::TrapCosts};

#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub mechanism: Mechanism,
    /// Whether return probes are safe. In Linux 6.11 to 6.12.13 and 6.13.2, they kill a process
    /// that has a seccomp filter. Any process can install a filter at any time, so the answer
    /// applies to all targets.
    pub return_probes: bool,
    pub costs: TrapCosts,
}

impl Features {
    /// The way to attach a program that is not a session.
    pub fn non_session_mechanism(&self) -> Mechanism {
        if self.mechanism == Mechanism::Perf { Mechanism::Perf } else { Mechanism::Multi }
    }
}

struct Detector<'a> {
    kernel: &'a mut Kernel,
    links: &'a mut Vec<Link>,
}

/// Detects the kernel's features. The test probes are left attached in `links`, for the caller to
/// drop.
pub fn detect(kernel: &mut Kernel, settings: &Settings, links: &mut Vec<Link>) -> Result<Features> {
    let mut detector = Detector { kernel, links };
    let [first, second, entered, returned] = ProbeTestCode::EMULATED;
    let mechanism = if settings.perf_links || detector.check_fires(Mechanism::Multi, first).is_err()
    {
        detector
            .check_fires(Mechanism::Perf, second)
            .map_err(|error| refusal("a uprobe", error))?;
        Mechanism::Perf
    } else if detector.check_fires(Mechanism::Session, second).is_ok() {
        Mechanism::Session
    } else {
        Mechanism::Multi
    };
    let mut features = Features { mechanism, return_probes: false, costs: TrapCosts::default() };
    let (mechanism, own_pid) = (features.non_session_mechanism(), std::process::id());
    features.return_probes =
        !settings.no_return_probes && detector.survives_seccomp(mechanism, returned)?;

    detector.attach("hit", mechanism, &[entered, ProbeTestCode::STEPPED], own_pid)?;
    features.costs =
        TrapCosts { emulated: cost(entered), stepped: cost(ProbeTestCode::STEPPED), returned: 0 };
    if features.return_probes {
        detector.attach("empty_return", mechanism, &[returned], own_pid)?;
        features.costs.returned = cost(returned).saturating_sub(features.costs.emulated);
    }
    log::debug!("{features:?}");
    Ok(features)
}

impl Detector<'_> {
    fn attach(
        &mut self,
        program: &'static str,
        mechanism: Mechanism,
        test_code: &[ProbeTestCode],
        task: u32,
    ) -> Result<()> {
        let own_mappings = procfs::mappings(std::process::id())?;
        let site = |test_code: &ProbeTestCode| {
            let mapping =
                own_mappings.iter().find(|mapping| mapping.range.contains(&test_code.address()))?;
            Some(ProbePoint::at(test_code.address() - mapping.range.start + mapping.offset, 0))
        };
        let sites: Vec<_> = test_code.iter().map(site).collect::<Option<_>>().context(
            "cannot find the tracer's own code in /proc; mount the /proc of its pid namespace",
        )?;
        let target = AttachTarget { file: Path::new("/proc/self/exe"), sites: &sites, task };
        self.kernel.programs.attach(program, mechanism, target, self.links)
    }

    /// Checks that a probe fires. The function is called on a second thread, because the first
    /// kernels with multi-uprobe links missed calls on other threads.
    fn check_fires(&mut self, mechanism: Mechanism, test_code: ProbeTestCode) -> Result<()> {
        self.attach("hit", mechanism, &[test_code], std::process::id())
            .inspect_err(|error| log::debug!("{mechanism:?}: {error:#}"))?;
        let before = self.kernel.counter(Counter::Hits);
        drop(std::thread::Builder::new().spawn(move || test_code.call())?.join());
        ensure!(self.kernel.counter(Counter::Hits) > before, "the test probe did not fire");
        Ok(())
    }

    fn survives_seccomp(&mut self, mechanism: Mechanism, test_code: ProbeTestCode) -> Result<bool> {
        let mut child = fork_confined(test_code).context("cannot start a child process")?;
        let pid = Pid::from_raw(child.pid as i32);
        let released = self
            .attach("empty_return", mechanism, &[test_code], child.pid)
            .and_then(|()| Ok(child.release()?));
        drop(child);
        let status = waitpid(pid, None);
        Ok(released.is_ok() && matches!(status, Ok(WaitStatus::Exited(_, 0))))
    }
}

/// The cost of one call in nanoseconds. It is the median of several rounds, since any round may be
/// interrupted.
fn cost(test_code: ProbeTestCode) -> u64 {
    const CALLS: u64 = 50;
    let mut rounds = [(); 5].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| test_code.call());
        start.elapsed().as_nanos() as u64 / CALLS
    });
    rounds.sort_unstable();
    rounds[2]
}
