//! Perf events on the traced threads.

mod names;
mod plan;
mod tracepoint;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::Result;
use tracer_common::sample_config::GROUP_SIZE;
use tracer_linux::{
    procfs,
    sys::{
        bpf::ProgramType,
        perf::{self, Attributes},
    },
};

pub use self::plan::PerfPlan;
use super::{
    kernel::{Kernel, refusal},
    programs::Link,
};
use crate::Settings;

pub struct PerfEvents {
    /// The events that children inherit, each with the copy of the program that was loaded for it.
    inherited: Vec<(Attributes, OwnedFd)>,
    group: Option<(Vec<Attributes>, OwnedFd)>,
    /// By the pid that they were opened on. Those of tracepoints are under zero.
    open: BTreeMap<u32, Vec<OwnedFd>>,
    /// Only threads inherit events, and not processes, so that a process's can be closed at its
    /// end.
    per_process: bool,
    /// Each thread's slot in the kernel's table of groups, and its events.
    groups: BTreeMap<u32, (u32, Vec<OwnedFd>)>,
    free_slots: Vec<u32>,
}

fn disabled(event: Attributes, flags: u64) -> Attributes {
    Attributes { flags: event.flags | flags | perf::DISABLED, ..event }
}

impl PerfEvents {
    /// A tracepoint's program runs for every task and picks out the traced ones, so it starts here.
    pub fn load(plan: &PerfPlan, kernel: &Kernel, settings: &Settings) -> Result<Self> {
        let slots = if plan.group.is_some() { settings.max_threads } else { 0 };
        let load = |name, kind, config| {
            kernel
                .programs
                .load(name, kind, config)
                .map_err(|error| refusal("a sampling program", error))
        };
        let sampler = |config| load("perf_sample", ProgramType::PerfEvent, config);
        let mut open = Vec::new();
        for (format, config) in &plan.tracepoints {
            let program = load("tracepoint_sample", ProgramType::Tracepoint, *config)?;
            let event =
                Attributes { kind: names::TRACEPOINT, config: format.id, ..Attributes::default() };
            let started = perf::open(disabled(event, 0), 0, None)
                .and_then(|it| perf::start(&it, program.as_fd()).map(|()| it));
            open.push(started.map_err(|error| refusal("a tracepoint", error))?);
        }
        Ok(Self {
            inherited: plan
                .inherited
                .iter()
                .map(|&(event, config)| Ok((event, sampler(config)?)))
                .collect::<Result<_>>()?,
            group: plan
                .group
                .clone()
                .map(|(events, config)| sampler(config).map(|it| (events, it)))
                .transpose()?,
            open: [(0, open)].into(),
            per_process: settings.searching,
            groups: BTreeMap::new(),
            free_slots: (0..slots).rev().collect(),
        })
    }

    /// Samples these threads of a process, and the tasks that they start. A thread that has exited
    /// meanwhile is not an error.
    pub fn cover(&mut self, pid: u32, tasks: &[u32], kernel: &mut Kernel) -> Result<()> {
        let flags = perf::INHERIT | if self.per_process { perf::INHERIT_THREAD } else { 0 };
        for &task in tasks {
            let open = self.open.entry(pid).or_default();
            let inherited = self.inherited.iter().try_for_each(|(event, program)| {
                let event = perf::open(disabled(*event, flags), task, None)?;
                perf::start(&event, program.as_fd()).map(|()| open.push(event))
            });
            match inherited.and_then(|()| self.add_group(task, kernel)) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                    return Err(refusal("a perf event", error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Samples a running process. Returns whether it is sure to have covered every thread.
    ///
    /// A thread that starts meanwhile may or may not inherit the events, so then this starts over.
    pub fn cover_running(&mut self, pid: u32, kernel: &mut Kernel) -> Result<bool> {
        const TRIES: u32 = 20;
        for _ in 0..TRIES {
            self.open.remove(&pid);
            let tasks: Vec<_> = procfs::threads(pid).collect();
            self.cover(pid, &tasks, kernel)?;
            let listed: BTreeSet<_> = tasks.into_iter().collect();
            if self.inherited.is_empty() || procfs::threads(pid).all(|it| listed.contains(&it)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a traced process has neither events of its own nor its parent's.
    pub fn lacks(&self, pid: u32) -> bool {
        self.per_process && !self.open.contains_key(&pid)
    }

    /// Takes the events of the processes that have `ended`, for the caller to close.
    pub fn release(&mut self, ended: impl Fn(u32) -> bool) -> Option<Link> {
        let unused = self.open.extract_if(1.., |&pid, _| self.per_process && ended(pid));
        let unused: Vec<_> = unused.flat_map(|(_, events)| events).collect();
        (!unused.is_empty()).then(|| Box::new(unused) as Link)
    }

    /// After an `exec`. A process that is `held` gets a new group, which counts from zero.
    pub fn renew(&mut self, pid: u32, held: bool, kernel: &mut Kernel) -> Result<()> {
        // The kernel takes all events off a program that it will not let dump core.
        let differ = |ids| {
            procfs::status(pid, ids)
                .is_some_and(|it| it.split('\t').next() != it.split('\t').nth(1))
        };
        let dumps =
            || std::fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|it| it.starts_with(b"1"));
        let stripped = (differ("Uid") || differ("Gid")) && !dumps();
        if held || stripped {
            self.free_slots.extend(self.groups.remove(&pid).map(|group| group.0));
        }
        if stripped { self.cover(pid, &[pid], kernel) } else { Ok(self.add_group(pid, kernel)?) }
    }

    /// Gives a thread the group, unless it has it.
    pub fn add_group(&mut self, task: u32, kernel: &mut Kernel) -> io::Result<()> {
        let Some((members, program)) =
            self.group.as_ref().filter(|_| !self.groups.contains_key(&task))
        else {
            return Ok(());
        };
        let slot = *self.free_slots.last().ok_or(io::Error::from_raw_os_error(libc::E2BIG))?;
        let mut events = vec![perf::open(disabled(members[0], 0), task, None)?];
        for &member in &members[1..] {
            events.push(perf::open(member, task, Some(events[0].as_fd()))?);
        }
        kernel.set_group(task, slot, (slot * GROUP_SIZE as u32..).zip(&events))?;
        perf::start(&events[0], program.as_fd())?;
        self.free_slots.pop();
        self.groups.insert(task, (slot, events));
        Ok(())
    }

    /// Closes the groups of the threads that have ended.
    pub fn close_ended_groups(&mut self, kernel: &mut Kernel) {
        for (task, (slot, _)) in
            self.groups.extract_if(.., |&task, _| procfs::usage(task).is_none())
        {
            kernel.drop_group(task);
            self.free_slots.push(slot);
        }
    }

    /// Takes every open event, for the caller to close.
    pub fn close(&mut self) -> Link {
        self.group = None;
        Box::new((std::mem::take(&mut self.open), std::mem::take(&mut self.groups)))
    }
}
