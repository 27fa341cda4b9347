//! `tracer doctor`: tries each thing that a trace needs, rather than reading version numbers.

use std::{collections::BTreeSet, io::Write};

use anyhow::{Context, Result};
use tracer_capture::{
    allocator,
    backend::{
        ebpf::{self, Loaded, Mechanism},
        shm,
    },
    process_table::Process,
};
use tracer_format::{escape, ids::ProcessId, recording::Limit, units::counted};
use tracer_linux::{
    binary::{Binary, Library},
    procfs,
    sys::pidfd::Pidfd,
};

use super::{args, target::find_process};

#[derive(Default)]
struct Checklist {
    failed: bool,
}

impl Checklist {
    fn line(&self, mark: &str, topic: &str, text: &str) {
        let _ = writeln!(std::io::stdout(), "{mark:<5} {topic:<14} {}", escape::text(text));
    }

    /// Reports an optional check. Tracing still works if it is not `good`.
    fn note(&self, good: bool, topic: &str, text: &str) {
        self.line(if good { "ok" } else { "note" }, topic, text);
    }

    fn require<T>(&mut self, topic: &str, result: Result<T>, text: &str) -> Option<T> {
        match &result {
            Ok(_) => self.note(true, topic, text),
            Err(error) => {
                self.failed = true;
                self.line("FAIL", topic, &format!("{error:#}"));
            }
        }
        result.ok()
    }
}

pub fn doctor(arguments: args::Doctor) -> Result<u8> {
    let mut checklist = Checklist::default();
    checklist.require("run", check_run(), "shared memory works, so `run` needs no root");
    check_ptrace(&checklist);
    let mut loaded = if ebpf::check_privilege().is_ok() {
        check_ebpf(&mut checklist)
    } else {
        let missing = "no privilege, which --event, --all, probes and other users' processes need; \
                       `sudo tracer doctor` checks those";
        checklist.note(false, "eBPF", missing);
        None
    };
    if let Some(pid) = arguments.pid {
        check_process(&mut checklist, pid, loaded.as_mut());
    }
    loaded.into_iter().for_each(Loaded::discard);
    Ok(checklist.failed.into())
}

fn check_run() -> Result<()> {
    shm::check(&args::Capture::defaults().settings(args::Mode::Launch, false)?.capture)?;
    Pidfd::open(std::process::id())
        .context("processes cannot be followed; use Linux 5.3 or later")?;
    // Writing is forbidden where the kernel was booted with `proc_mem.force_override`.
    static READ_ONLY: u8 = 1;
    procfs::Memory::open(std::process::id())
        .and_then(|memory| memory.set(&raw const READ_ONLY as u64, READ_ONLY))
        .context("a process cannot patch its own code; mount /proc, and boot with proc_mem.force_override=always")?;
    Ok(())
}

fn check_ptrace(checklist: &Checklist) {
    let can_ptrace = tracer_capture::can_ptrace();
    let text = match can_ptrace {
        true => "allowed, so `run` can trace static programs too",
        false => {
            "forbidden, so `run` cannot trace static programs, or with eBPF; add CAP_SYS_PTRACE"
        }
    };
    checklist.note(can_ptrace, "ptrace", text);
}

fn check_ebpf(checklist: &mut Checklist) -> Option<Loaded> {
    checklist.require("privilege", ebpf::check_privilege(), "the capabilities are held")?;
    let engine = args::Capture::defaults()
        .settings(args::Mode::Attach, false)
        .and_then(|settings| ebpf::load(settings.capture));
    let engine = checklist.require("kernel", engine, "BTF, eBPF, tracepoints and uprobes work")?;
    let features = engine.features;
    let links = match features.mechanism {
        Mechanism::Session => "uprobe sessions, so an unsampled malloc takes one trap",
        Mechanism::Multi => {
            "multi-uprobe links; from Linux 6.13 an unsampled malloc takes one trap fewer"
        }
        Mechanism::Perf => "perf events, which are slow to detach; Linux 6.10 has faster links",
    };
    checklist.note(features.mechanism == Mechanism::Session, "attaching", links);
    let returns = match features.return_probes {
        true => "harmless under seccomp",
        false => {
            "they kill a process under seccomp here, so slower probes are used instead; update the kernel"
        }
    };
    checklist.note(features.return_probes, "return probes", returns);
    let costs = features.costs;
    let costs = format!(
        "{} ns, {} ns more for a return, {} ns if single-stepped",
        costs.emulated, costs.returned, costs.stepped
    );
    checklist.note(true, "a trap costs", &costs);
    Some(engine)
}

fn check_process(
    checklist: &mut Checklist,
    pid: u32,
    mut loaded: Option<&mut Loaded>,
) -> Option<()> {
    let return_probes = loaded.as_ref().is_none_or(|loaded| loaded.features.return_probes);
    let binaries = find_process(pid).and_then(|pid| {
        let task = procfs::live_thread(pid, |_| false).unwrap_or(pid);
        let (root, mappings) = procfs::root_and_mappings(task)?;
        let library = Library::default();
        let mut binaries: Vec<_> =
            mappings.iter().filter_map(|mapping| library.open(&root, mapping).ok()?).collect();
        binaries.dedup_by_key(|binary| binary.number);
        Ok((task, binaries))
    });
    let (task, binaries) =
        checklist.require(&format!("process {pid}"), binaries, &procfs::name(pid))?;
    let mut found = false;
    for binary in &binaries {
        let plan = allocator::plan(binary, return_probes);
        plan.limits.iter().for_each(|limit: &Limit| {
            checklist.note(false, "heap", &tracer_analysis::describe_limit(limit, 0))
        });
        if !plan.allocators.is_empty() {
            found = true;
            let names: Vec<_> = plan.allocators.iter().map(|allocator| allocator.name()).collect();
            let stepped: BTreeSet<_> =
                plan.probes().filter(|probe| probe.site.stepped).map(|probe| &probe.name).collect();
            let probes = counted(plan.probes().count() as u64, "probe");
            let stepped = counted(stepped.len() as u64, "function");
            let text = format!(
                "{} in {}: {probes}, {stepped} single-stepped",
                names.join(" and "),
                binary.path.display()
            );
            checklist.note(true, "allocator", &text);
        }
    }
    if !found {
        let missing = anyhow::anyhow!(
            "none was found, so its heap cannot be traced; keep the symbols of its malloc and free"
        );
        checklist.require::<()>("allocator", Err(missing), "");
    }
    let settings = args::Capture::defaults().settings(args::Mode::Attach, false).ok()?.capture;
    let process = Process { id: ProcessId(0), pid, live_thread: task };
    let mut read_filters =
        |pid| loaded.as_mut().context("only root can do that")?.seccomp_filters(pid);
    match shm::attach::check(process, &settings, &mut read_filters) {
        Ok(()) => checklist.note(true, "gate", "it can be put in without stopping the process"),
        Err(error) => checklist.note(
            false,
            "gate",
            &format!("cannot be used, since {error:#}; root gets probes"),
        ),
    }
    let has_symbols = |binary: &Binary| {
        binary.debug.is_some()
            || binary.elf.has_section(".symtab")
            || binary.elf.has_section(".gnu_debugdata")
    };
    let stripped: Vec<_> = binaries
        .iter()
        .filter(|binary| !has_symbols(binary) && !binary.is_gate() && binary.path.is_absolute())
        .filter_map(|binary| binary.path.file_name())
        .collect();
    let names: Vec<_> = stripped.iter().take(4).map(|name| name.to_string_lossy()).collect();
    let more = if stripped.len() > names.len() {
        format!(" and {} more", stripped.len() - names.len())
    } else {
        String::new()
    };
    let text = match stripped.is_empty() {
        true => "every file has symbols".into(),
        false => format!(
            "only exported names in {}{more}; install their debug packages",
            names.join(", ")
        ),
    };
    checklist.note(stripped.is_empty(), "symbols", &text);
    Some(())
}
