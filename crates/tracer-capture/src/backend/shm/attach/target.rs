//! The state of one running process that gets the gate.

use std::{
    os::unix::fs::MetadataExt,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Sender},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tracer_common::shm::{
    hook::{TABLE_BYTES, kind},
    request_page::{MAX_WAIT_NANOS, StubArguments},
    socket::Setup,
    stop,
};
use tracer_format::recording::{Halted, Limit};
use tracer_linux::{
    arch::page_size,
    binary::gate::Layout,
    procfs::{self, AddedMemory, MapsEntry, Memory},
};

use super::{
    cave::Cave,
    install::Installed,
    remote::{Remote, State, Transient},
    sites::{self, Leads, Site},
};
use crate::{
    Settings,
    arch::{self, Detour},
    backend::{
        Outbox,
        shm::{
            code::Code,
            hooks::is_for_mappings,
            process_file::{self, ProcessFile},
            shared::{Change, Common, Update},
            tables::free_addresses_near,
        },
    },
    event::Input,
    process_table::Process,
};

/// A thread passes the stub for good once it has been there, also in vain. So after this long the stub
/// gets a new mark.
const REARM_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ATTEMPTS: u32 = 20;

/// What all targets have in common.
pub struct Shared {
    pub settings: Settings,
    pub layout: Layout,
    pub common: Arc<Common>,
    pub outbox: Outbox,
    pub updates: Sender<Update>,
}

pub struct Target {
    pub code: Code,
    process: Process,
    shared: Arc<Shared>,
    /// It is locked, which keeps a second tracer out.
    memory: Memory,
    sites: Vec<Site>,
    caves: Vec<Cave>,
    request_page: u64,
    gate: Option<Installed>,
    /// Present once the gate has started.
    file: Option<Arc<ProcessFile>>,
    /// When the sites were last led to the stub, if they lead there now.
    armed_at: Option<Instant>,
    attempts: u32,
    /// An allocation can pass the stub by.
    starts_late: bool,
    pub failure: Option<Failure>,
}

/// Why a process that was armed has been given up.
pub struct Failure {
    pub error: anyhow::Error,
    /// Some of its allocations have been recorded.
    pub had_started: bool,
}

impl Target {
    pub fn new(
        process: Process,
        code: Code,
        lines: &[MapsEntry],
        shared: Arc<Shared>,
    ) -> Result<Self> {
        let memory = Memory::open(process.live_thread).context(
            "its memory cannot be written, which needs root (in a container, CAP_SYS_PTRACE and \
             CAP_DAC_OVERRIDE), or a process of yours with kernel.yama.ptrace_scope at 0",
        )?;
        ensure!(memory.try_lock(), "another tracer is attached to it");
        let (caves, layout) = (Cave::all(&code, &shared.layout), &shared.layout);
        let gate = Installed::find(&code, lines, &memory, layout);
        // A forked child finds zero here.
        let started_for =
            gate.as_ref().and_then(|gate| memory.get::<u32>(gate.base + layout.pid).ok());
        ensure!(
            started_for.is_none_or(|pid| pid == 0 || Some(pid) == procfs::inner_pid(process.pid)),
            "it runs in the memory of another process"
        );
        let is_mapped = |&request_page: &u64| {
            Remote { memory: &memory, request_page, tid: 0 }.state() != State::Unmapped
        };
        let mut earlier = caves
            .iter()
            .filter_map(|cave| Some(cave.read_arguments(&memory, layout)?.request_page));
        let request_page = earlier.find(is_mapped).unwrap_or(0);
        Ok(Self {
            code,
            process,
            shared,
            memory,
            sites: Vec::new(),
            caves,
            request_page,
            gate,
            file: None,
            armed_at: None,
            attempts: 0,
            starts_late: false,
            failure: None,
        })
    }

    fn remote(&self) -> Remote<'_> {
        Remote {
            memory: &self.memory,
            request_page: self.request_page,
            tid: self.process.live_thread,
        }
    }

    fn send(&self, change: Change) {
        let stamp = self.shared.common.stamper.now().stamp;
        // The reader is gone only once the trace has ended.
        let _ = self.shared.updates.send(Update { stamp, process: self.process.id, change });
    }

    pub fn file(&self) -> Option<Arc<ProcessFile>> {
        self.file.clone()
    }

    pub fn is_armed(&self) -> bool {
        self.armed_at.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.memory.is_gone()
    }

    pub fn added_memory(&self) -> AddedMemory {
        let Some(file) = &self.file else { return AddedMemory::default() };
        let added = file.added_memory();
        AddedMemory { shared: added.shared + self.shared.layout.code_end, ..added }
    }

    /// Follows a change of the process's code. Returns whether it has a new allocator or pool.
    pub fn update(&mut self, process: Process, code: Code, lines: &[MapsEntry]) -> Result<bool> {
        (self.process, self.code) = (process, code);
        let mut caves = Cave::all(&self.code, &self.shared.layout);
        self.caves.retain(|known| caves.iter().any(|cave| cave.is_same(known)));
        caves.retain(|cave| !self.caves.iter().any(|known| known.is_same(cave)));
        self.caves.append(&mut caves);
        let is_extended = self.adopt_sites(lines)?;
        self.describe_code();
        let needs_thread = match self.file {
            None => is_extended,
            Some(_) => {
                self.sites.iter().any(|site| site.leads != Leads::ToGate) && !self.redirect(None)?
            }
        };
        if needs_thread {
            self.arm()?;
        }
        Ok(is_extended)
    }

    /// Drops the sites of files that are gone, and takes on those of new files. A library that was
    /// unloaded and loaded again has lost its jumps, and counts as new.
    pub fn adopt_sites(&mut self, lines: &[MapsEntry]) -> Result<bool> {
        let Self { sites, code, memory, .. } = self;
        let was_reloaded = |site: &&Site| {
            site.leads != Leads::Nowhere && site.read(memory) == Some(site.hook().site.original)
        };
        let reloaded: Vec<_> =
            sites.iter().filter(was_reloaded).map(|site| site.file.clone()).collect();
        sites.retain(|site| {
            code.files.iter().any(|file| file.is_same(&site.file))
                && !reloaded.iter().any(|file| file.is_same(&site.file))
        });
        let mut is_extended = false;
        // The gate reads Python's memory, so it must know what is unmapped there.
        let needs_mappings = self.shared.settings.mappings || code.interpreter().is_some();
        let is_new = |site: &Site| {
            (needs_mappings || !is_for_mappings(site.hook().info.kind))
                && !sites
                    .iter()
                    .any(|it| it.file.is_same(&site.file) && it.address() == site.address())
        };
        for mut site in code.files.iter().flat_map(Site::all_of).filter(is_new).collect::<Vec<_>>()
        {
            let Some(now) = site.read(&self.memory) else { continue };
            let is_ours = arch::jump_target(site.address(), &now).is_some_and(|target| {
                self.caves.iter().any(|cave| cave.contains(target))
                    || self.gate.as_ref().is_some_and(|gate| gate.tables.contains(target))
            });
            if (now == site.bytes || is_ours) && self.has_own_prefix(&site) {
                (site.bytes, is_extended) = (now, is_extended | site.is_essential());
                self.sites.push(site);
            } else if site.is_essential() && lines.iter().any(MapsEntry::is_gate) {
                bail!("another tracer has redirected its allocator");
            } else if site.is_essential() {
                bail!("a debugger or another tool has changed its allocator's code");
            }
        }
        self.sites.sort_by_key(Site::order);
        Ok(is_extended)
    }

    /// Whether the instructions ahead of a site are the file's, apart from breakpoints.
    fn has_own_prefix(&self, site: &Site) -> bool {
        let (start, len) =
            (site.hook().info.function, site.hook().site.at - site.hook().info.function);
        let now =
            self.memory.read(start.wrapping_add(site.file.bias), len as usize).unwrap_or_default();
        let before = site.file.binary.elf.loaded(start, len).unwrap_or_default();
        arch::is_unchanged(&now, &before)
    }

    fn describe_code(&mut self) {
        let (Some(gate), Some(file)) = (&self.gate, &self.file) else { return };
        let [library, _] = self.shared.layout.pages_at(gate.base);
        let tables = gate.tables.addresses().map(|table| table..table + TABLE_BYTES);
        [library].into_iter().chain(tables).for_each(|range| self.code.add_ruleless(range));
        self.send(Change::Code(Arc::new(self.code.clone())));
        file.describe_code(&self.code);
    }

    /// Leads the allocator's functions, and those that make a mapping, to the stub, as far as there is room.
    fn arm(&mut self) -> Result<()> {
        let state = self.remote().state();
        match state {
            State::Done => self.remote().reopen()?,
            State::Unmapped => self.request_page = self.free_page()?,
            State::Unclaimed | State::Served => {}
        }
        let arguments = StubArguments {
            request_page: self.request_page,
            mark: getrandom::u32()? | 1,
            pid: procfs::inner_pid(self.process.pid).context("it has exited")?,
            is_mapped: (state != State::Unmapped).into(),
        };
        let is_wanted = |site: &&mut Site| match site.hook().info.kind {
            _ if site.leads == Leads::ToGate => false,
            kind::ALLOCATE | kind::POOL_TAKE | kind::FREE => true,
            // A static program makes these calls before it has the thread pointer that the stub needs.
            _ if site.file.binary.elf.is_static || !site.file.hooks.is_libc => false,
            // A filter must not be installed, nor a child forked, while the stub may still be entered.
            kind => {
                matches!(kind, kind::MMAP | kind::BRK | kind::FORK | kind::PRCTL | kind::SYSCALL)
            }
        };
        let mut wanted: Vec<_> = self.sites.iter_mut().filter(is_wanted).collect();
        wanted.sort_by_key(|site| (!site.hook().is_frequent(), !site.is_essential()));
        let mut placed = Vec::new();
        for site in wanted {
            match self.caves.iter_mut().find_map(|cave| cave.place(site)) {
                Some(detour) => placed.push((site, detour)),
                None if site.hook().is_frequent() && site.hook().site.targets().is_none() => {
                    bail!("its code has no spare bytes for the stub that maps the gate")
                }
                // Its calls go unseen until another function has brought a thread to the stub.
                None => self.starts_late |= site.hook().is_frequent(),
            }
        }
        ensure!(!placed.is_empty(), "its code has no spare bytes for the stub that maps the gate");
        let unwritable = "the kernel does not allow writing to its code";
        for cave in self.caves.iter().filter(|cave| cave.is_used()) {
            cave.write_stub(&self.memory, &self.shared.layout, arguments).context(unwritable)?;
        }
        for (site, detour) in placed {
            self.memory.write(detour.address, &detour.bytes).context(unwritable)?;
            site.write(&self.memory, detour.jump, Leads::ToStub(detour.address))?;
        }
        self.armed_at = Some(Instant::now());
        Ok(())
    }

    /// An address that the program is unlikely to map while the stub waits for a thread. The last one
    /// is kept if it is still free, since a thread may be about to map its request page there.
    fn free_page(&self) -> Result<u64> {
        const DISTANCE: u64 = 1 << 36;
        let lines = procfs::lines(self.process.live_thread)?;
        if self.request_page != 0
            && !lines.iter().any(|line| line.range.contains(&self.request_page))
        {
            return Ok(self.request_page);
        }
        let free = free_addresses_near(&lines, arch::MAX_USER_ADDRESS, DISTANCE);
        let free = free.into_iter().chain(free_addresses_near(&lines, 0, page_size()));
        free.into_iter().next().context("it has no room for the gate")
    }

    /// Installs the gate if a thread has come to the request page.
    pub fn serve(&mut self) -> Result<()> {
        let Some(armed_at) = self.armed_at else { return Ok(()) };
        if self.memory.is_gone() || self.shared.common.is_stopped() {
            self.armed_at = None;
            return Ok(());
        }
        match self.remote().state() {
            State::Served => {}
            State::Done => {
                self.note_missed_calls();
                return self.arm();
            }
            _ if armed_at.elapsed() > REARM_INTERVAL => return self.arm(),
            _ => return Ok(()),
        }
        let began = Instant::now();
        let installed = self.install();
        if installed.is_ok() {
            self.armed_at = None;
        }
        self.remote().dismiss();
        let (process, time) = (self.process.id, began.elapsed().as_nanos() as u64);
        self.shared.outbox.note(process, Halted { process, time });
        self.attempts += 1;
        if installed.is_ok() && time > MAX_WAIT_NANOS / 2 {
            self.note_missed_calls();
        }
        installed.or_else(|error| match error.is::<Transient>() && self.attempts < MAX_ATTEMPTS {
            true => {
                log::debug!("process {}: {error:#}", self.process.pid);
                self.note_missed_calls();
                Ok(())
            }
            false => Err(error),
        })
    }

    /// For when threads may have allocated without waiting for the gate, or have given up waiting.
    fn note_missed_calls(&self) {
        self.shared.outbox.caveat(self.process.id, Limit::ProbedLate);
    }

    fn install(&mut self) -> Result<()> {
        let Process { id, pid, .. } = self.process;
        let tid = procfs::live_thread(pid, |_| false).context("it has exited")?;
        let remote = Remote { memory: &self.memory, request_page: self.request_page, tid };
        let Shared { settings, layout, common, outbox, .. } = &*self.shared;
        if self.gate.is_none() {
            let last = self.sites.last().context("its allocator has been unloaded")?;
            self.gate = Some(Installed::map(remote, last.address(), layout)?);
            let (root, mappings) = procfs::root_and_mappings(tid)?;
            outbox.send(Input::Mappings { process: id, root, mappings });
        }
        if let (Some(gate), None) = (&self.gate, &self.file) {
            let (fd, file) = remote.memfd(process_file::NAME)?;
            let setup =
                Setup { seed: settings.seed.wrapping_add(u64::from(id.0) << 48), ..common.setup };
            let file = ProcessFile::adopt(file, &setup, settings)
                .context("its file in memory cannot be used")?;
            let stack_top = procfs::stack_start(tid).unwrap_or(0);
            remote.start_gate(gate.base + layout.attach_entry, fd, setup, stack_top)?;
            let file = self.file.insert(Arc::new(file)).clone();
            self.send(Change::Attached { pid, file });
            // Its mappings have the gate now.
            self.send(Change::Reexamine { pid });
        }
        self.redirect(Some(tid))?;
        Ok(())
    }

    /// Leads every site to the gate, which must have started. Returns false, with no site changed, if that
    /// takes another table and no thread is serving the request page.
    fn redirect(&mut self, served_through: Option<u32>) -> Result<bool> {
        let (Some(gate), Some(file)) = (&mut self.gate, &self.file) else { return Ok(false) };
        let (memory, facts) =
            (&self.memory, file.gate_facts(gate.base, self.shared.layout, &self.code));
        let (mut pending, tables_before) = (Vec::new(), gate.tables.clone());
        for (index, site) in
            self.sites.iter().enumerate().filter(|(_, it)| it.leads != Leads::ToGate)
        {
            let spec = site.file.spec(site.hook(), site.hook().entry(&facts));
            let trampoline = match (gate.tables.place(&spec), served_through) {
                (Some(placed), _) => placed,
                (None, Some(tid)) => {
                    gate.add_table(Remote { memory, request_page: self.request_page, tid }, &spec)?;
                    gate.tables.place(&spec).context("a trampoline cannot be assembled")?
                }
                (None, None) => {
                    gate.tables = tables_before;
                    return Ok(false);
                }
            };
            pending.push((index, trampoline));
        }
        for (_, trampoline) in &pending {
            memory.write(trampoline.address, &trampoline.bytes)?;
            self.code.aliases.extend(trampoline.aliases.iter().cloned());
        }
        self.describe_code();
        for (index, trampoline) in pending {
            let site = &mut self.sites[index];
            let before = site.leads;
            site.write(&self.memory, trampoline.jump, Leads::ToGate)?;
            // The threads that wait in the stub go on through the gate too.
            if let Leads::ToStub(detour) = before
                && let Some(jump) = Detour::forwarding(detour, site.address(), &trampoline.jump)
            {
                self.memory.write(detour + Detour::RESUME, &jump)?;
            }
        }
        Ok(true)
    }

    /// Gives the process up after the gate could not be installed.
    pub fn fail(&mut self, error: anyhow::Error) {
        let had_started = self.sites.iter().any(|site| site.leads == Leads::ToGate);
        self.restore();
        self.failure = Some(Failure { error, had_started });
        self.send(Change::Reexamine { pid: self.process.pid });
    }

    /// Puts the files' instructions back, here and in the children that have inherited our jumps.
    pub fn restore(&mut self) {
        let (was_armed, file) = (self.armed_at.take().is_some(), self.file.take());
        let stopped = file.as_ref().map(|file| file.header.stopped.load(Relaxed));
        if let Some(file) = &file {
            file.dismiss();
            self.send(Change::Detached);
        }
        let sites = std::mem::take(&mut self.sites);
        let restore_in = |memory: &Memory| {
            for site in sites.iter().rev().filter(|site| site.bytes != site.hook().site.original) {
                if site.read(memory) == Some(site.bytes) {
                    drop(memory.write(site.address(), &site.hook().site.original));
                }
            }
        };
        if stopped != Some(stop::TAKEN_OVER) {
            restore_in(&self.memory);
        }
        if was_armed {
            self.remote().dismiss();
        }
        if was_armed && self.starts_late {
            self.note_missed_calls();
        }
        let inode = file.and_then(|file| Some(file.file.file.metadata().ok()?.ino()));
        let since = procfs::start_time(std::process::id()).unwrap_or(0);
        let has_forked = |_: &u64| !self.memory.is_gone() || self.shared.common.is_stopped();
        for pid in inode.filter(has_forked).into_iter().flat_map(|inode| sites::heirs(inode, since))
        {
            Memory::open(pid)
                .iter()
                .filter(|it| pid != self.process.pid && it.try_lock())
                .for_each(restore_in);
        }
        // The pid's next program needs the lock, and the installer thread may keep us for a while.
        self.memory.unlock();
    }
}
