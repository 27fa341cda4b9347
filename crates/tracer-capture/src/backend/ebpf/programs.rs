//! The uprobe programs, loaded on first use, and the three ways to attach them.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{
        Program, UProbe,
        uprobe::{UProbeAttachPoint, UProbeScope},
    },
};
use tracer_common::{
    sample_config::{SAMPLE_CONFIG_PLACEHOLDER, SampleConfig},
    state::{PREEMPT_DISABLE, PREEMPT_ENABLE},
};
use tracer_linux::sys::{
    bpf::{self, LinkType, ProbePoint, ProgramType},
    perf,
};

/// How uprobes are attached, from the oldest way to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    /// One perf event for each probe. These events are slow to close, and each is tied to a single
    /// thread.
    Perf,
    /// One link for all of a file's probes (Linux 6.6).
    Multi,
    /// One link for all of a file's probes, whose entry program decides whether the return is
    /// trapped (Linux 6.13).
    Session,
}

/// Keeps probes attached until it is dropped. Dropping it waits for an RCU grace period.
pub type Link = Box<dyn Send>;

/// The file, offsets and task to attach probes to.
#[derive(Clone, Copy)]
pub struct AttachTarget<'a> {
    pub file: &'a Path,
    pub sites: &'a [ProbePoint],
    /// A live thread under [`Mechanism::Perf`], and the process otherwise.
    pub task: u32,
}

pub struct Programs {
    ebpf: Ebpf,
    linked: aya_obj::Object,
    preempt_functions: Option<[u32; 2]>,
    loaded: HashMap<(&'static str, LinkType), OwnedFd>,
}

impl Programs {
    pub fn new(ebpf: Ebpf, linked: aya_obj::Object, preempt_functions: Option<[u32; 2]>) -> Self {
        Self { ebpf, linked, preempt_functions, loaded: HashMap::new() }
    }

    pub fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("the eBPF object lacks {name}"))
    }

    /// Attaches the program `name`, as a return probe if the name ends in `_return`.
    pub fn attach(
        &mut self,
        name: &'static str,
        mechanism: Mechanism,
        target: AttachTarget,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        let AttachTarget { file, sites, task } = target;
        if sites.is_empty() {
            return Ok(());
        }
        let link = match mechanism {
            Mechanism::Perf => return self.attach_by_perf(name, target, links),
            Mechanism::Multi => LinkType::Multi,
            Mechanism::Session => LinkType::Session,
        };
        if !self.loaded.contains_key(&(name, link)) {
            self.loaded
                .insert((name, link), self.load(name, ProgramType::Uprobe(link), SampleConfig(0))?);
        }
        let program = self.loaded[&(name, link)].as_fd();
        links.push(Box::new(bpf::link_uprobes(
            program,
            link,
            file,
            sites,
            task,
            name.ends_with("_return"),
        )?));
        Ok(())
    }

    fn attach_by_perf(
        &mut self,
        name: &str,
        target: AttachTarget,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        let probe: &mut UProbe = self.program(name)?.try_into()?;
        if probe.fd().is_err() {
            probe.load()?;
        }
        let scope = UProbeScope::OneProcess(
            NonZeroU32::new(target.task).context("no thread to attach through")?,
        );
        for &ProbePoint { offset, cookie, semaphore } in target.sites {
            // aya cannot attach a probe that has a USDT semaphore.
            if semaphore != 0 {
                let event = perf::open_uprobe(target.file, offset, semaphore, target.task)?;
                links.push(Box::new(bpf::link_event(probe.fd()?.as_fd(), event.as_fd(), cookie)?));
                continue;
            }
            let point = UProbeAttachPoint { location: offset.into(), cookie: Some(cookie) };
            let link = probe.attach(point, target.file, scope)?;
            links.push(Box::new(probe.take_link(link)?));
        }
        Ok(())
    }

    /// Loads a copy of a program, after replacing its placeholders for kernel functions and for the
    /// sample configuration.
    pub fn load(&self, name: &str, kind: ProgramType, config: SampleConfig) -> Result<OwnedFd> {
        const CALL: u8 = 0x85;
        const KERNEL_FUNCTION: u8 = 2;
        let program = self
            .linked
            .programs
            .get(name)
            .with_context(|| format!("the eBPF object lacks {name}"))?;
        let mut code = self.linked.functions[&program.function_key()].instructions.clone();
        for (placeholder, id) in [PREEMPT_DISABLE, PREEMPT_ENABLE]
            .into_iter()
            .zip(self.preempt_functions.into_iter().flatten())
        {
            for call in code.iter_mut().filter(|instruction| {
                instruction.code == CALL && instruction.imm == placeholder as i32
            }) {
                call.set_src_reg(KERNEL_FUNCTION);
                call.imm = id as i32;
            }
        }
        code.iter_mut()
            .filter(|instruction| instruction.imm == SAMPLE_CONFIG_PLACEHOLDER as i32)
            .for_each(|instruction| instruction.imm = config.0 as i32);
        Ok(bpf::load(name, &code, &program.license, kind)?)
    }
}
