//! The tracer's side of the file that it shares with one process.

use std::{
    fs::File,
    io,
    sync::atomic::{
        AtomicBool,
        Ordering::{Relaxed, Release},
        fence,
    },
};

use tracer_common::{
    python::Interpreter,
    sampler::Mean,
    shm::{
        Doorbell, Header, MAX_FILE_BYTES, PATCH_WORDS, offset, rule,
        sites::Sites,
        socket::{Setup, option},
        stop,
    },
};
use tracer_format::recording::Sampling;
use tracer_linux::{
    arch::page_size,
    binary::gate::Layout,
    procfs::AddedMemory,
    sys::shared_memory::{Shared, SharedFile, futex_wake},
};

use super::{code::Code, hooks::GateFacts};
use crate::{
    Settings,
    arch::Check,
    ledger::{INITIAL_CREDIT, Request, Share},
};

pub const NAME: &str = "tracer-rings";
/// No process has this much private memory of the gate's, so a larger claim is not believed.
const MAX_PRIVATE_BYTES: u64 = 1 << 34;

/// The process can write to all of it, so nothing that is read from it can be trusted.
pub struct ProcessFile {
    pub file: SharedFile,
    pub header: Shared<Header>,
    /// Present for a process that was attached to.
    pub own: Option<OwnParts>,
    /// Present under `--sample auto`.
    sites: Option<Shared<Sites>>,
    setup: Setup,
    is_dismissed: AtomicBool,
}

/// The parts that the processes of a command would have in common.
pub struct OwnParts {
    pub doorbell: Shared<Doorbell>,
    pub rules: Shared<()>,
}

/// The process may keep the file mapped, so its memory is given back.
impl Drop for ProcessFile {
    fn drop(&mut self) {
        if let Some(own) = &self.own {
            self.dismiss();
            own.doorbell.is_closed.store(1, Relaxed);
            self.file.discard(page_size(), offset::DOORBELL - page_size());
            self.file.discard(offset::RULES, MAX_FILE_BYTES);
        }
    }
}

impl ProcessFile {
    pub fn new(setup: &Setup, settings: &Settings) -> io::Result<Self> {
        Self::of(SharedFile::new(NAME, setup.file_bytes, &[])?, setup, settings)
    }

    /// For an empty memfd that the process has made.
    pub fn adopt(file: File, setup: &Setup, settings: &Settings) -> io::Result<Self> {
        let mut adopted =
            Self::of(SharedFile::adopt(file, setup.file_bytes, &[])?, setup, settings)?;
        adopted.own = Some(OwnParts {
            doorbell: adopted.file.map(offset::DOORBELL, page_size())?,
            rules: adopted.file.map(offset::RULES, rule::OWN_TABLE_BYTES)?,
        });
        Ok(adopted)
    }

    fn of(file: SharedFile, setup: &Setup, settings: &Settings) -> io::Result<Self> {
        let header: Shared<Header> = file.map(0, size_of::<Header>() as u64)?;
        header.mean.store(settings.first_mean().0, Relaxed);
        let is_steered = settings.sampling == Sampling::Auto;
        header.credit.store(if is_steered { INITIAL_CREDIT } else { i64::MAX }, Relaxed);
        let sites = is_steered.then(|| file.map(offset::SAMPLED, size_of::<Sites>() as u64));
        let sites = sites.transpose()?;
        Ok(Self {
            file,
            header,
            own: None,
            sites,
            setup: *setup,
            is_dismissed: AtomicBool::new(false),
        })
    }

    /// For a gate that has started, and whose library is at `base`.
    pub fn gate_facts(&self, base: u64, layout: Layout, code: &Code) -> GateFacts {
        let has = |option| self.setup.options & option != 0;
        let may_pass = has(option::SAMPLE) && !has(option::EVERY_FREE);
        let check = Check {
            set: self.header.sampled_at.load(Relaxed),
            filter: may_pass,
            countdown: (may_pass && code.announces_threads())
                .then_some(self.setup.countdown_tag as u32),
        };
        GateFacts { base, layout, is_exact: !has(option::SAMPLE | option::EVERY_FREE), check }
    }

    /// The gate's set of sampled blocks cannot fill up, so it need not forget any.
    pub fn steer(&self, request: &Request) {
        match *request {
            Request::SetMean(_, bytes) => {
                self.header.mean.store(Mean::from_bytes(bytes).0, Relaxed)
            }
            Request::Credit(_, update) => self
                .header
                .credit
                .store(update.applied_to(self.header.credit.load(Relaxed)), Relaxed),
            Request::Share(_, Share { samples, seed }) => {
                self.sites.iter().for_each(|sites| sites.share_out(samples, seed))
            }
            Request::Forget(..) => {}
        }
    }

    /// Has the gate stop when it next waits for us.
    pub fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
        let _ = self.header.stopped.compare_exchange(0, stop::BY_TRACER, Release, Relaxed);
    }

    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Relaxed)
    }

    /// The memory of this file and of the gate's private state.
    pub fn added_memory(&self) -> AddedMemory {
        let [anonymous, data] =
            [&self.header.private_resident, &self.header.private_mapped].map(|claim| {
                Some(claim.load(Relaxed)).filter(|&it| it < MAX_PRIVATE_BYTES).unwrap_or(0)
            });
        AddedMemory { shared: self.file.resident(), anonymous, data }
    }

    /// Tells the gate where code is mapped. Its threads may be reading the list meanwhile.
    pub fn describe_code(&self, code: &Code) {
        let header = &*self.header;
        let version = header.code_version.load(Relaxed) | 1;
        header.code_version.store(version, Relaxed);
        fence(Release);
        for (shared, module) in header.modules.iter().zip(&code.modules) {
            shared.start.store(module.range.start, Relaxed);
            shared.end.store(module.range.end, Relaxed);
            shared.key_offset.store(module.key_offset, Relaxed);
        }
        header.module_count.store(code.modules.len() as u64, Relaxed);
        let interpreter = code.interpreter();
        let words =
            interpreter.iter().flat_map(bytemuck::must_cast_ref::<_, [u64; Interpreter::WORDS]>);
        header.python.interpreter.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
        header.python.checksum.store(interpreter.map_or(0, Interpreter::checksum), Release);
        header.code_id.store(code.id, Relaxed);
        header.code_version.store(version.wrapping_add(1), Release);
    }

    /// Lets the thread that waits for us go on, and has it apply `patches` first.
    pub fn answer(&self, patches: &[u64]) {
        let ended = patches.iter().chain(&[0]).take(PATCH_WORDS);
        self.header
            .patches
            .iter()
            .zip(ended)
            .for_each(|(shared, &word)| shared.store(word, Relaxed));
        self.header.answered.fetch_add(1, Release);
        futex_wake(&self.header.answered);
    }
}
