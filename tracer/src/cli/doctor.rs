//! `tracer doctor`: tries each thing that a trace needs, rather than reading version numbers.

use std::{collections::BTreeSet, io::Write};

use anyhow::Result;
use tracer_capture::{
    allocator,
    capture::{self, Engine, Features, Mechanism},
    inject,
};
use tracer_format::{escape, recording::Limit, units::counted};
use tracer_linux::{
    binary::{Binary, Library},
    procfs,
};

use super::{args, target::find_process};

#[derive(Default)]
struct Checkup {
    failed: bool,
}

impl Checkup {
    fn line(&self, mark: &str, topic: &str, text: &str) {
        let _ = writeln!(std::io::stdout(), "{mark:<5} {topic:<14} {}", escape::text(text));
    }

    /// A `good` thing, or one that tracing can do without.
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
    let mut checkup = Checkup::default();
    let features = machine(&mut checkup);
    if let Some(pid) = arguments.pid {
        process(&mut checkup, pid, features.is_none_or(|features| features.return_probes));
    }
    Ok(checkup.failed.into())
}

fn machine(checkup: &mut Checkup) -> Option<Features> {
    checkup.require("privilege", capture::check_privilege(), "the capabilities are held")?;
    let engine = args::Capture::defaults()
        .settings(args::Mode::Attach, false)
        .and_then(|it| Engine::load(it.capture));
    let engine = checkup.require("kernel", engine, "BTF, eBPF, tracepoints and uprobes work")?;
    let features = engine.features;
    engine.discard();
    let links = match features.mechanism {
        Mechanism::Session => "uprobe sessions, so an unsampled malloc takes one trap",
        Mechanism::Multi => {
            "multi-uprobe links; from Linux 6.13 an unsampled malloc takes one trap fewer"
        }
        Mechanism::Perf => "perf events, which are slow to detach; Linux 6.10 has faster links",
    };
    checkup.note(features.mechanism == Mechanism::Session, "attaching", links);
    let returns = match features.return_probes {
        true => "harmless under seccomp",
        false => {
            "they kill a process under seccomp here, so slower probes stand in; update the kernel"
        }
    };
    checkup.note(features.return_probes, "return probes", returns);
    let costs = features.costs;
    let costs = format!(
        "{} ns, {} ns more for a return, {} ns if single-stepped",
        costs.emulated, costs.returned, costs.stepped
    );
    checkup.note(true, "a trap costs", &costs);
    let held = capture::can_hold();
    checkup.note(
        held,
        "ptrace",
        if held {
            "allowed, so `run` works"
        } else {
            "forbidden, so only `attach` works; add CAP_SYS_PTRACE"
        },
    );
    Some(features)
}

fn process(checkup: &mut Checkup, pid: u32, return_probes: bool) -> Option<()> {
    let binaries = find_process(pid).and_then(|pid| {
        let task = procfs::live_thread(pid, |_| false).unwrap_or(pid);
        let (root, mappings) = procfs::look_at(task)?;
        let library = Library::default();
        let mut binaries: Vec<_> =
            mappings.iter().filter_map(|it| library.open(&root, it).ok()?).collect();
        binaries.dedup_by_key(|binary| binary.number);
        Ok((task, binaries))
    });
    let (task, binaries) =
        checkup.require(&format!("process {pid}"), binaries, &procfs::name(pid))?;
    let mut found = false;
    for binary in &binaries {
        let plan = allocator::plan(binary, return_probes);
        plan.limits.iter().for_each(|limit: &Limit| {
            checkup.note(false, "heap", &tracer_analysis::limit(limit, 0))
        });
        if !plan.allocators.is_empty() {
            found = true;
            let names: Vec<_> = plan.allocators.iter().map(|it| it.name()).collect();
            let stepped: BTreeSet<_> =
                plan.probes().filter(|it| it.site.stepped).map(|it| &it.name).collect();
            let probes = counted(plan.probes().count() as u64, "probe");
            let stepped = counted(stepped.len() as u64, "function");
            let text = format!(
                "{} in {}: {probes}, {stepped} single-stepped",
                names.join(" and "),
                binary.path.display()
            );
            checkup.note(true, "allocator", &text);
        }
    }
    if !found {
        let missing = anyhow::anyhow!(
            "none was found, so its heap cannot be traced; keep the symbols of its malloc and free"
        );
        checkup.require::<()>("allocator", Err(missing), "");
    }
    let has_gate = binaries.iter().any(|it| it.is_gate());
    match inject::check_obstacles(pid, task) {
        _ if has_gate => checkup.note(true, "gate", "it has one"),
        Ok(()) => checkup.note(true, "gate", "it has none, and may be stopped for `attach --engine gate` to put one in"),
        Err(error) => checkup.note(false, "gate", &format!("none can be put in, since {error:#}; start it with the one from `tracer gate install`")),
    }
    let named = |it: &Binary| {
        it.debug.is_some() || it.elf.has_section(".symtab") || it.elf.has_section(".gnu_debugdata")
    };
    let stripped: Vec<_> = binaries
        .iter()
        .filter(|it| !named(it) && !it.is_gate() && it.path.is_absolute())
        .filter_map(|it| it.path.file_name())
        .collect();
    let names: Vec<_> = stripped.iter().take(4).map(|name| name.to_string_lossy()).collect();
    let more = if stripped.len() > names.len() {
        format!(" and {} more", stripped.len() - names.len())
    } else {
        String::new()
    };
    let text = match stripped.is_empty() {
        true => "every file has them".into(),
        false => format!(
            "only exported names in {}{more}; install their debug packages",
            names.join(", ")
        ),
    };
    checkup.note(stripped.is_empty(), "symbols", &text);
    Some(())
}
