//! The gate's state for the whole process.

use core::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicBool, AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use tracer_common::{
    arch::{MAX_PAGE_SIZE, MIN_PAGE_SIZE},
    shm::{
        Doorbell, Header, offset, rule, sampled,
        socket::{Setup, option},
    },
};

use super::{sys, thread::Thread};

/// What a forked child keeps of its parent's gate.
pub struct Inherited {
    setup: UnsafeCell<Setup>,
    doorbell: AtomicU64,
    rules: AtomicU64,
    rule_words: AtomicU64,
    sampled: AtomicU64,
    /// The gate has started, and has not been stopped.
    pub is_on: AtomicBool,
    /// False in a static program until its libc has set the thread pointer.
    pub has_thread_pointer: AtomicBool,
    pub main_thread_pointer: AtomicU64,
    pub main_stack_top: AtomicU64,
    /// The last [`Header::code_id`] whose patches were applied.
    pub code_id: AtomicU64,
}

// SAFETY: `setup` is written only while the gate is off. A thread that is still inside the gate then
// reads integers from it, and is sound with any value of each.
unsafe impl Sync for Inherited {}

pub const THREAD_BUCKETS: usize = 768;

/// What the kernel clears in a forked child, however it was forked. The child's first hook therefore
/// finds no thread and no process file, and connects to the tracer anew.
#[repr(C, align(4096))]
pub struct Own {
    /// The heads of the hash chains of [`Thread`]s.
    pub threads: [AtomicU64; THREAD_BUCKETS],
    header: AtomicU64,
    pub pid: AtomicU32,
    /// Guards connecting, the chains, and the growth of the process file.
    pub lock: Lock,
    /// Lets one thread at a time wait for an answer from the tracer.
    pub request_lock: Lock,
    /// A mapping of the one page of the process file at `Header::rings_end`. Growing that mapping
    /// gives a new ring without a descriptor.
    spare_page: AtomicU64,
    file_used: AtomicU64,
    /// The bytes of all rings that are mapped.
    pub ring_bytes: AtomicU64,
    pub seed: AtomicU64,
    /// How many process files the gate has had. Each attach brings a new one.
    pub generation: AtomicU64,
    /// When an impatient thread last gave up on the tracer.
    pub given_up_at: AtomicU64,
    pub threads_seen: AtomicU64,
    pub live_threads: AtomicU32,
    /// Every record needs a stamp of its own, as it does once a second thread has recorded something.
    pub stamps_all: AtomicBool,
    /// The oldest and the newest of the threads that have announced their exit.
    pub exited: [AtomicU64; 2],
    _rest_of_page: [AtomicU64; MAX_PAGE_SIZE.saturating_sub(8192) as usize / 8],
}

const _: () = assert!((size_of::<Own>() as u64).is_multiple_of(MAX_PAGE_SIZE));

// SAFETY: both consist of integers, for which zero is valid.
pub static INHERITED: Inherited = unsafe { core::mem::zeroed() };
/// Its section is aligned to the largest page. The type is not, since a loader need not honour that.
#[unsafe(link_section = ".bss.own")]
// SAFETY: as above.
pub static OWN: Own = unsafe { core::mem::zeroed() };

/// Held only with signals blocked, so that a handler never waits for its own thread.
pub struct Lock(AtomicU32);

impl Lock {
    pub fn hold<T>(&self, work: impl FnOnce() -> T) -> T {
        sys::without_signals(|| {
            while self.0.swap(1, Acquire) != 0 {
                sys::futex_wait(&self.0, 1, 100_000);
            }
            let result = work();
            self.0.store(0, Release);
            result
        })
    }
}

pub fn setup() -> &'static Setup {
    // SAFETY: see the implementation of `Sync`.
    unsafe { &*INHERITED.setup.get() }
}

/// It is never zero, so no division by it can panic.
pub fn page_size() -> u64 {
    setup().page_size.clamp(MIN_PAGE_SIZE, MAX_PAGE_SIZE)
}

#[inline(always)]
pub fn has_option(option: u32) -> bool {
    setup().options & option != 0
}

/// Takes what every process of the trace shares. The gate must be off.
pub fn adopt_trace(setup: Setup, doorbell_fd: i64, rules_fd: i64) -> Option<()> {
    // SAFETY: see the implementation of `Sync`.
    unsafe { INHERITED.setup.get().write_volatile(setup) };
    let (doorbell_offset, rules_offset, rule_bytes) = match has_option(option::ATTACHED) {
        true => (offset::DOORBELL, offset::RULES, rule::OWN_TABLE_BYTES),
        false => (0, 0, rule::SHARED_TABLE_BYTES),
    };
    remap(&INHERITED.doorbell, doorbell_fd, doorbell_offset, page_size(), sys::READ_WRITE)?;
    remap(&INHERITED.rules, rules_fd, rules_offset, rule_bytes, sys::READ)?;
    INHERITED.rule_words.store(rule_bytes / 8, Relaxed);
    sys::advise(&raw const OWN as u64, size_of::<Own>() as u64, sys::MADV_WIPEONFORK).then_some(())
}

/// Maps a part of a file at the address in `place`, or anywhere if that is still zero. So a part keeps
/// its address for good, and a thread that is late never finds it unmapped.
fn remap(place: &AtomicU64, fd: i64, offset: u64, len: u64, protection: u64) -> Option<u64> {
    let address = sys::map_shared(fd, offset, len, protection, place.load(Relaxed))?;
    place.store(address, Release);
    Some(address)
}

/// Maps a new process file. The gate must be off, or the caller must hold [`Own::lock`].
pub fn adopt_file(fd: i64, seed: u64) -> Option<&'static Header> {
    // Trampolines read the set, so a forked child keeps its parent's until it has its own.
    if has_option(option::SAMPLE) {
        let bytes = size_of::<sampled::Set>() as u64;
        remap(&INHERITED.sampled, fd, offset::SAMPLED, bytes, sys::READ_WRITE)?;
    }
    let spare = remap(&OWN.spare_page, fd, offset::RINGS, page_size(), sys::READ_WRITE)?;
    sys::advise(spare, page_size(), sys::MADV_DONTFORK);
    OWN.seed.store(seed, Relaxed);
    OWN.pid.store(sys::getpid(), Relaxed);
    OWN.generation.fetch_add(1, Relaxed);
    OWN.file_used.store(offset::RINGS, Relaxed);
    OWN.ring_bytes.store(0, Relaxed);
    OWN.threads_seen.store(0, Relaxed);
    let bytes = size_of::<Header>() as u64;
    sys::advise(remap(&OWN.header, fd, 0, bytes, sys::READ_WRITE)?, bytes, sys::MADV_DONTFORK);
    header().inspect(|header| header.sampled_at.store(INHERITED.sampled.load(Relaxed), Relaxed))
}

/// Must be called only in a process that is sampled and has a [`header`]. A forked child without one
/// would change its parent's set.
#[inline(always)]
pub fn sampled() -> &'static sampled::Set {
    // SAFETY: the mapping is never removed.
    unsafe { &*(INHERITED.sampled.load(Relaxed) as *const sampled::Set) }
}

#[inline(always)]
pub fn header() -> Option<&'static Header> {
    // SAFETY: the address is zero or that of a mapping that is never removed.
    unsafe { (OWN.header.load(Acquire) as *const Header).as_ref() }
}

/// Must be called only once [`adopt_trace`] has succeeded.
pub fn doorbell() -> &'static Doorbell {
    // SAFETY: the mapping is never removed.
    unsafe { &*(INHERITED.doorbell.load(Relaxed) as *const Doorbell) }
}

/// Must be called only once [`adopt_trace`] has succeeded.
#[inline(always)]
pub fn rules() -> rule::Table<'static> {
    let (start, words) = (INHERITED.rules.load(Relaxed), INHERITED.rule_words.load(Relaxed));
    // SAFETY: the mapping has this size, and is never removed.
    rule::Table::new(unsafe { core::slice::from_raw_parts(start as *const _, words as usize) })
}

/// Maps the next `bytes` of the process file, and lets `prepare` fill them in before the tracer
/// hears of them. The caller must hold [`Own::lock`].
pub fn map_ring(bytes: u64, prepare: impl FnOnce(u64)) -> Option<u64> {
    let (header, end) = (header()?, OWN.file_used.load(Relaxed) + bytes);
    if end + page_size() > setup().file_bytes {
        return None;
    }
    let spare = OWN.spare_page.load(Relaxed);
    // SAFETY: nothing uses the spare page.
    let address = unsafe { sys::grow_mapping(spare, page_size(), bytes + page_size()) }?;
    OWN.spare_page.store(address + bytes, Relaxed);
    OWN.file_used.store(end, Relaxed);
    OWN.ring_bytes.fetch_add(bytes, Relaxed);
    prepare(address);
    header.rings_end.store(end, Release);
    Some(address)
}

/// Maps private memory, and tells the tracer, which does not count it as the program's.
pub fn map_private(bytes: u64, expected_resident: u64) -> Option<u64> {
    let address = sys::map_anonymous(bytes)?;
    sys::advise(address, bytes, sys::MADV_NOHUGEPAGE);
    if let Some(header) = header() {
        header.private_mapped.fetch_add(bytes, Relaxed);
        header.private_resident.fetch_add(expected_resident, Relaxed);
    }
    Some(address)
}

#[inline(always)]
pub fn follow(link: &AtomicU64) -> Option<&'static Thread> {
    // SAFETY: a link is zero or points to a thread's state, which is never unmapped.
    unsafe { (link.load(Acquire) as *const Thread).as_ref() }
}

pub fn all_threads() -> impl Iterator<Item = &'static Thread> {
    let chain = |head| core::iter::successors(follow(head), |thread| follow(&thread.next_in_chain));
    OWN.threads.iter().flat_map(chain)
}

/// Stops recording, here and in later children, until a tracer attaches. This makes no system call.
#[cold]
pub fn stop(reason: u64) {
    if let Some(header) = header() {
        let _ = header.stopped.compare_exchange(0, reason, Release, Relaxed);
    }
    INHERITED.is_on.store(false, Release);
    all_threads().for_each(|thread| thread.key.store(0, Release));
}
