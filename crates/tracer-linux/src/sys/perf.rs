//! Perf events, and a private mount of tracefs.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    __BindgenBitfieldUnit, PERF_EVENT_IOC_ENABLE, PERF_EVENT_IOC_SET_BPF, PERF_FLAG_FD_CLOEXEC,
    perf_event_attr,
};

use super::{check, new_descriptor};

/// The fields of `perf_event_attr` that tracer sets, without the kernel's unions and bit fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    pub kind: u32,
    pub config: u64,
    /// Samples per second if [`FREQUENCY`] is set, or else events per sample. Zero means that the
    /// event is counted but not sampled.
    pub rate: u64,
    pub sample_type: u64,
    /// A combination of [`DISABLED`] and the constants that follow it.
    pub flags: u64,
    pub branch_sample_type: u64,
}

impl From<Attributes> for perf_event_attr {
    fn from(attributes: Attributes) -> Self {
        // SAFETY: the struct holds only integers, so all zeros is valid.
        let mut raw: Self = unsafe { std::mem::zeroed() };
        raw.size = size_of::<Self>() as u32;
        raw.type_ = attributes.kind;
        raw.config = attributes.config;
        raw.__bindgen_anon_1.sample_period = attributes.rate;
        raw.sample_type = attributes.sample_type;
        raw._bitfield_1 = __BindgenBitfieldUnit::new(attributes.flags.to_le_bytes());
        raw.branch_sample_type = attributes.branch_sample_type;
        raw
    }
}

pub const DISABLED: u64 = 1;
pub const INHERIT: u64 = 1 << 1;
pub const EXCLUDE_USER: u64 = 1 << 4;
pub const EXCLUDE_KERNEL: u64 = 1 << 5;
pub const FREQUENCY: u64 = 1 << 10;
/// Restricts [`INHERIT`] to new threads, leaving out child processes.
pub const INHERIT_THREAD: u64 = 1 << 35;

/// Opens an event on one thread, on whichever CPU it runs.
pub fn open(attributes: Attributes, task: u32, leader: Option<BorrowedFd>) -> io::Result<OwnedFd> {
    perf_event_open(attributes.into(), task, leader)
}

/// Opens a uprobe on one thread's process. `semaphore` is as in
/// [`ProbePoint`](super::bpf::ProbePoint).
pub fn open_uprobe(file: &Path, offset: u64, semaphore: u64, task: u32) -> io::Result<OwnedFd> {
    let kind = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    let kind = kind.trim().parse().map_err(io::Error::other)?;
    let path = CString::new(file.as_os_str().as_bytes())?;
    let mut raw = perf_event_attr::from(Attributes {
        kind,
        config: semaphore << 32,
        ..Attributes::default()
    });
    raw.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
    raw.__bindgen_anon_4.probe_offset = offset;
    perf_event_open(raw, task, None)
}

fn perf_event_open(
    mut attributes: perf_event_attr,
    task: u32,
    leader: Option<BorrowedFd>,
) -> io::Result<OwnedFd> {
    const ANY_CPU: i32 = -1;
    let leader = leader.map_or(-1, |leader| leader.as_raw_fd());
    let flags = u64::from(PERF_FLAG_FD_CLOEXEC);
    // SAFETY: the attributes have the size that they state, and the descriptor is new.
    unsafe {
        new_descriptor(libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut attributes,
            task,
            ANY_CPU,
            leader,
            flags,
        ))
    }
}

/// Attaches `program` to an event, so that it runs at each sample, and enables the event.
pub fn start(event: impl AsFd, program: BorrowedFd) -> io::Result<()> {
    let event = event.as_fd().as_raw_fd();
    // SAFETY: both requests take a number.
    unsafe {
        check(libc::ioctl(event, PERF_EVENT_IOC_SET_BPF as _, program.as_raw_fd()))?;
        check(libc::ioctl(event, PERF_EVENT_IOC_ENABLE as _, 0)).map(drop)
    }
}

/// A detached mount of tracefs, which leaves the machine's mount table unchanged.
pub fn tracefs() -> io::Result<OwnedFd> {
    const CREATE: u32 = 6;
    const CLOEXEC: u32 = 1;
    // SAFETY: the calls take a C string and numbers, and the two descriptors are new.
    unsafe {
        let context =
            new_descriptor(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOEXEC))?;
        check(libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), CREATE, 0usize, 0usize, 0))?;
        new_descriptor(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOEXEC, 0))
    }
}
