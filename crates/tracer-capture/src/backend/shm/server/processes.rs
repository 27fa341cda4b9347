//! The processes of the command: announces each to the reader, keeps its code patched, and sees its end.

use std::{
    collections::{VecDeque, hash_map::Entry},
    io,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Sender},
    time::{Duration, Instant},
};

use nix::sys::epoll::Epoll;
use rustc_hash::FxHashMap;
use tracer_format::{
    escape,
    ids::ProcessId,
    recording::{Engine, Fate, Limit},
};
use tracer_linux::{
    cgroup::{Hierarchies, memory::OomCounter},
    procfs,
    sys::pidfd::Pidfd,
};

use super::{
    PROCESS,
    exec::{PendingExec, no_gate},
    patches, watch,
};
use crate::{
    EngineChoice, Inspect,
    backend::{
        Context, LaunchHost,
        shm::{
            code::{Code, Examined, Planner},
            process_file::ProcessFile,
            program::Reach,
            shared::{Change, Common, Running, Update, Wait, WaitReason},
        },
    },
    event::Kind,
    inspect::ExitingThread,
};

/// A process that ends sooner has not grown by much, and does not wait for its memory to be read.
const MIN_LIFE_FOR_LAST_READING: Duration = Duration::from_millis(10);
/// So many forks and programs wait all the same, so that all of a short script is inspected.
const MAX_INSPECTED_HOWEVER_SHORT: u64 = 16;
/// How many outdated states of code are kept for children that were forked in them.
const MAX_OUTDATED: usize = 256;

/// A pid of the command's.
struct Followed {
    pidfd: Pidfd,
    /// Absent for a `vfork` child until its `exec` has succeeded.
    running: Option<Running>,
    code: Option<Arc<Code>>,
    oom_counter: Option<OomCounter>,
}

struct Young {
    since: Instant,
    pid: u32,
}

pub struct Processes {
    pub planner: Planner,
    common: Arc<Common>,
    context: Context,
    updates: Sender<Update>,
    epoll: Arc<Epoll>,
    by_pid: FxHashMap<u32, Followed>,
    /// Each with the process that had it.
    outdated: VecDeque<(ProcessId, Arc<Code>)>,
    young: VecDeque<Young>,
    gates_started: u64,
    cgroups: Hierarchies,
}

impl Processes {
    pub fn new(
        planner: Planner,
        common: Arc<Common>,
        context: Context,
        updates: Sender<Update>,
        epoll: Arc<Epoll>,
    ) -> Self {
        let (by_pid, outdated, young) = Default::default();
        Self {
            planner,
            common,
            context,
            updates,
            epoll,
            by_pid,
            outdated,
            young,
            gates_started: 0,
            cgroups: Hierarchies::mounted(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_pid.is_empty()
    }

    /// Watches for the end of a process that is waiting for us, so that its pid cannot have been reused.
    pub fn follow(&mut self, pid: u32) -> io::Result<()> {
        if let Entry::Vacant(entry) = self.by_pid.entry(pid) {
            let pidfd = Pidfd::open(pid)?;
            watch(&self.epoll, &pidfd, PROCESS | u64::from(pid))?;
            entry.insert(Followed { pidfd, running: None, code: None, oom_counter: None });
        }
        Ok(())
    }

    pub fn new_file(&self) -> io::Result<Arc<ProcessFile>> {
        ProcessFile::new(&self.common.setup, &self.planner.settings).map(Arc::new)
    }

    pub fn next_seed(&mut self) -> u64 {
        self.gates_started += 1;
        self.planner.settings.seed.wrapping_add(self.gates_started << 48)
    }

    /// The gate runs in a new program, and waits for its patches.
    pub fn started(&mut self, pid: u32, exec: PendingExec, host: &mut dyn LaunchHost) {
        let Some(file) = exec.file.clone() else {
            return self.started_without_gate(pid, exec, host);
        };
        let id = self.begin_program(pid, procfs::name(pid), Some(file.clone()));
        self.note_engine(id);
        let patches = self.examine(pid, pid);
        if exec.is_command {
            host.started(id, pid);
            self.note_survivor(pid);
        }
        file.answer(&patches);
        if !exec.is_command {
            host.started(id, pid);
        }
    }

    pub fn started_without_gate(&mut self, pid: u32, exec: PendingExec, host: &mut dyn LaunchHost) {
        let id = self.begin_program(
            pid,
            escape::text(exec.program.file_name().unwrap_or_default()),
            None,
        );
        let reason = "it was tried, and could not get in".into();
        self.context.outbox.note(id, Engine { process: id, gate: true, reason });
        let unexplained = || Reach::limit("its loader has not started the gate");
        self.context.outbox.caveat(id, exec.obstacle.get().cloned().unwrap_or_else(unexplained));
        host.started(id, pid);
    }

    fn begin_program(
        &mut self,
        pid: u32,
        name: String,
        file: Option<Arc<ProcessFile>>,
    ) -> ProcessId {
        let replaced =
            self.by_pid.get(&pid).and_then(|followed| Some(followed.running.as_ref()?.id));
        self.begin(pid, Kind::Exec { replaced, pid, name, held: true }, file)
    }

    /// A child that was forked while its parent's code was `code_id` waits for `offer` to send it a file.
    pub fn forked(
        &mut self,
        pid: u32,
        code_id: u64,
        offer: impl FnOnce(&ProcessFile, u64),
        host: &mut dyn LaunchHost,
    ) {
        let Some((parent, code)) = self.parent_of(pid, code_id) else { return };
        let Ok(file) = self.follow(pid).and_then(|()| self.new_file()) else { return };
        file.describe_code(&code);
        let id = self.begin(
            pid,
            Kind::Fork { parent, pid, name: procfs::name(pid), held: true },
            Some(file.clone()),
        );
        self.set_code(pid, id, code.clone());
        offer(&file, self.next_seed());
        self.note_engine(id);
        code.files.iter().for_each(|loaded| loaded.announce(id, &self.context.outbox));
        host.started(id, pid);
    }

    /// Forked processes share their code's id, so the kernel's word on the parent decides among them.
    fn parent_of(&self, pid: u32, code_id: u64) -> Option<(ProcessId, Arc<Code>)> {
        let with_code =
            |followed: &Followed| Some((followed.running.as_ref()?.id, followed.code.clone()?));
        let parent = procfs::parent(pid).and_then(|parent| with_code(self.by_pid.get(&parent)?));
        let others =
            self.outdated.iter().rev().cloned().chain(self.by_pid.values().filter_map(with_code));
        parent.into_iter().chain(others).find(|(_, code)| code.id == code_id)
    }

    fn begin(&mut self, pid: u32, event: Kind, file: Option<Arc<ProcessFile>>) -> ProcessId {
        let running = Running { id: self.context.ids.process(), file: file.clone() };
        let id = running.id;
        self.common.running().insert(pid, running.clone());
        if let Some(followed) = self.by_pid.get_mut(&pid) {
            let (before, code) = (followed.running.replace(running), followed.code.take());
            self.retire(before.map(|before| before.id).zip(code));
        }
        let is_inspected = match self.planner.settings.inspect {
            Inspect::Auto => self.gates_started <= MAX_INSPECTED_HOWEVER_SHORT,
            policy => policy == Inspect::Always,
        };
        if let Some(file) = file.as_ref().filter(|_| is_inspected) {
            file.header.wait_at_exit.store(1, Relaxed);
        }
        self.young.push_back(Young { since: Instant::now(), pid });
        self.send(id, Change::Begun { event, file });
        id
    }

    fn retire(&mut self, code: Option<(ProcessId, Arc<Code>)>) {
        self.outdated.extend(code);
        self.outdated.drain(..self.outdated.len().saturating_sub(MAX_OUTDATED));
    }

    fn set_code(&mut self, pid: u32, id: ProcessId, code: Arc<Code>) {
        let before =
            self.by_pid.get_mut(&pid).and_then(|followed| followed.code.replace(code.clone()));
        self.retire(before.map(|before| (id, before)));
        self.send(id, Change::Code(code));
    }

    /// Reads the process's mappings through thread `tid`, and returns the patches for its new files.
    fn examine(&mut self, pid: u32, tid: u32) -> Vec<u64> {
        let Some(Followed { running: Some(Running { id, file: Some(file) }), code, .. }) =
            self.by_pid.get(&pid)
        else {
            return Vec::new();
        };
        let (id, file) = (*id, file.clone());
        let planned = self.planner.examine(tid, code.as_deref()).and_then(|mut examined| {
            Ok((patches::plan(&mut examined, &self.planner, &file)?, examined))
        });
        match planned {
            Ok((patches, Examined { code, new, unreadable, .. })) => {
                file.describe_code(&code);
                self.set_code(pid, id, Arc::new(code));
                new.iter().for_each(|loaded| loaded.announce(id, &self.context.outbox));
                unreadable.into_iter().for_each(|limit| self.context.outbox.caveat(id, limit));
                patches
            }
            Err(_) if procfs::live_thread(pid, |_| false).is_none() => Vec::new(),
            Err(error) => {
                let limit = if code.is_none() {
                    no_gate(&error)
                } else {
                    Limit::NotProbed(format!("{error:#}"))
                };
                self.context.outbox.caveat(id, limit);
                Vec::new()
            }
        }
    }

    fn note_engine(&self, process: ProcessId) {
        let is_chosen = self.planner.settings.engine == EngineChoice::Gate;
        let reason = if is_chosen { "--engine gate was given" } else { "it costs the least" };
        self.context.outbox.note(process, Engine { process, gate: true, reason: reason.into() });
    }

    pub fn answer(&mut self, Wait { process, pid, tid, reason }: Wait, host: &mut dyn LaunchHost) {
        let running = self.by_pid.get(&pid).and_then(|followed| followed.running.clone());
        let Some(file) = running.filter(|running| running.id == process).and_then(|it| it.file)
        else {
            return;
        };
        let tid = procfs::thread_by_inner_id(pid, tid).unwrap_or(pid);
        match reason {
            WaitReason::CodeChanged => file.answer(&self.examine(pid, tid)),
            WaitReason::Exiting { stack_pointer, registers, can_park_others } => {
                let thread = ExitingThread { tid, stack_pointer, registers, can_park_others };
                host.exiting(thread, Box::new(move || file.answer(&[])));
            }
        }
    }

    /// Takes note of the processes that have lived long enough to be worth a closer look.
    pub fn note_survivors(&mut self) {
        while let Some(young) =
            self.young.pop_front_if(|it| it.since.elapsed() >= MIN_LIFE_FOR_LAST_READING)
        {
            self.note_survivor(young.pid);
        }
    }

    fn note_survivor(&mut self, pid: u32) {
        let Some(followed) = self.by_pid.get_mut(&pid) else { return };
        followed.oom_counter = OomCounter::of(&self.cgroups, pid);
        if let Some(file) = followed.running.as_ref().and_then(|running| running.file.as_ref()) {
            file.header.wait_at_exit.store(1, Relaxed);
        }
    }

    /// For a process that has ended. Returns its status as `wait` reports it, if that is known.
    pub fn finish(&mut self, pid: u32, is_child: bool) -> Option<i32> {
        let Followed { pidfd, running, code, oom_counter } = self.by_pid.remove(&pid)?;
        let _ = self.epoll.delete(&pidfd);
        let status = if is_child { pidfd.reap() } else { pidfd.exit_status() };
        if let Some(Running { id, .. }) = running {
            let fate = status.map(crate::event::fate_of);
            let may_be_oom = fate.is_none_or(|fate| fate == Fate::Killed(libc::SIGKILL as u8));
            let out_of_memory =
                may_be_oom && oom_counter.is_some_and(|counter| counter.has_risen());
            self.send(id, Change::Ended { fate, out_of_memory });
            self.common.running().remove(&pid);
            self.retire(code.map(|code| (id, code)));
        }
        status
    }

    fn send(&self, process: ProcessId, change: Change) {
        // The reader is gone only once the trace has ended.
        let _ =
            self.updates.send(Update { stamp: self.common.stamper.now().stamp, process, change });
    }
}
