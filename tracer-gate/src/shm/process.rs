//! The gate's state for the whole process.

use core::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicBool, AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use tracer_common::{
    arch::PAGE_SIZE,
    shm::{Doorbell, Header, rule, socket::Setup},
};

use super::sys;

/// What a forked child keeps of its parent's gate.
pub struct Inherited {
    setup: UnsafeCell<Setup>,
    doorbell: AtomicU64,
    rules: AtomicU64,
    /// The gate has started, and has not been stopped.
    pub is_on: AtomicBool,
    /// False in a static program until its libc has set the thread pointer.
    pub has_thread_pointer: AtomicBool,
    pub main_thread_pointer: AtomicU64,
    pub main_stack_top: AtomicU64,
    /// The last [`Header::code_id`] whose patches were applied.
    pub code_id: AtomicU64,
}

// SAFETY: `setup` is written only while the process has a single thread.
unsafe impl Sync for Inherited {}

pub const THREAD_BUCKETS: usize = 768;

/// What the kernel clears in a forked child, however it was forked. The child's first hook therefore
/// finds no thread and no process file, and connects to the tracer anew.
#[repr(C, align(4096))]
pub struct Own {
    /// The heads of the hash chains of [`Thread`](super::thread::Thread)s.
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
    pub threads_seen: AtomicU64,
    pub live_threads: AtomicU32,
    /// A second thread has recorded something, so the order of stamps matters.
    pub is_threaded: AtomicBool,
    /// The oldest and the newest of the threads that have announced their exit.
    pub exited: [AtomicU64; 2],
}

// SAFETY: both consist of integers, for which zero is valid.
pub static INHERITED: Inherited = unsafe { core::mem::zeroed() };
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
    // SAFETY: it is not written while another thread or a reference exists.
    unsafe { &*INHERITED.setup.get() }
}

#[inline(always)]
pub fn has_option(option: u32) -> bool {
    setup().options & option != 0
}

/// Takes what every process of the trace shares. The process must have a single thread.
pub fn adopt_trace(setup: Setup, doorbell_fd: i64, rules_fd: i64) -> Option<()> {
    // SAFETY: no other thread runs, and no reference is held.
    unsafe { *INHERITED.setup.get() = setup };
    let doorbell = sys::map_shared(doorbell_fd, PAGE_SIZE, sys::READ_WRITE)?;
    let rules = sys::map_shared(rules_fd, size_of::<rule::Table>() as u64, sys::READ)?;
    INHERITED.doorbell.store(doorbell, Relaxed);
    INHERITED.rules.store(rules, Relaxed);
    sys::advise(&raw const OWN as u64, size_of::<Own>() as u64, sys::MADV_WIPEONFORK).then_some(())
}

/// Maps the header of a new process file.
pub fn adopt_file(fd: i64, seed: u64) -> Option<&'static Header> {
    let header_bytes = size_of::<Header>() as u64;
    let address = sys::map_shared(fd, header_bytes + PAGE_SIZE, sys::READ_WRITE)?;
    sys::advise(address, header_bytes + PAGE_SIZE, sys::MADV_DONTFORK);
    OWN.seed.store(seed, Relaxed);
    OWN.pid.store(sys::getpid(), Relaxed);
    OWN.spare_page.store(address + header_bytes, Relaxed);
    OWN.file_used.store(header_bytes, Relaxed);
    OWN.header.store(address, Release);
    header()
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
pub fn rules() -> &'static rule::Table {
    // SAFETY: the mapping is never removed.
    unsafe { &*(INHERITED.rules.load(Relaxed) as *const rule::Table) }
}

/// Maps the next `bytes` of the process file, and lets `prepare` fill them in before the tracer
/// hears of them. The caller must hold [`Own::lock`].
pub fn map_ring(bytes: u64, prepare: impl FnOnce(u64)) -> Option<u64> {
    let (header, end) = (header()?, OWN.file_used.load(Relaxed) + bytes);
    if end + PAGE_SIZE > setup().file_bytes {
        return None;
    }
    let spare = OWN.spare_page.load(Relaxed);
    // SAFETY: nothing uses the spare page.
    let address = unsafe { sys::grow_mapping(spare, PAGE_SIZE, bytes + PAGE_SIZE) }?;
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

/// Stops recording for good, here and in later children. This makes no system call.
#[cold]
pub fn stop(reason: u64) {
    if let Some(header) = header() {
        let _ = header.stopped.compare_exchange(0, reason, Release, Relaxed);
    }
    INHERITED.is_on.store(false, Release);
    OWN.threads.iter().for_each(|chain| chain.store(0, Release));
}
