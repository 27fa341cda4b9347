//! Perf events, and a private mount of tracefs.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use super::check;

/// The start of `struct perf_event_attr`, as far as its third published size.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    pub kind: u32,
    pub size: u32,
    pub config: u64,
    /// Samples a second if [`FREQUENCY`] is set, else events a sample. Zero only counts.
    pub rate: u64,
    pub sample_type: u64,
    pub read_format: u64,
    pub flags: u64,
    pub wakeup: u64,
    /// For a uprobe, the address of its file's path, and its offset.
    pub more_config: [u64; 2],
    pub branch_sample_type: u64,
}

pub const DISABLED: u64 = 1;
pub const INHERIT: u64 = 1 << 1;
pub const EXCLUDE_USER: u64 = 1 << 4;
pub const EXCLUDE_KERNEL: u64 = 1 << 5;
pub const FREQUENCY: u64 = 1 << 10;
/// With [`INHERIT`], only threads do.
pub const INHERIT_THREAD: u64 = 1 << 35;

/// # Safety
/// `result` must be that of a call that returns a new descriptor.
unsafe fn descriptor(result: i64) -> io::Result<OwnedFd> {
    // SAFETY: by the caller's promise.
    check(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Opens an event on one thread, on whichever CPU it runs.
pub fn open(
    mut attributes: Attributes,
    task: u32,
    leader: Option<BorrowedFd>,
) -> io::Result<OwnedFd> {
    const CLOEXEC: u64 = 8;
    attributes.size = size_of::<Attributes>() as u32;
    let leader = leader.map_or(-1, |leader| leader.as_raw_fd());
    // SAFETY: the attributes have the size that they state, and the descriptor is new.
    unsafe {
        descriptor(libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut attributes,
            task,
            -1,
            leader,
            CLOEXEC,
        ))
    }
}

/// Opens a uprobe on one thread's process. `semaphore` is as in [`Point`](super::bpf::Point).
pub fn open_uprobe(file: &Path, offset: u64, semaphore: u64, task: u32) -> io::Result<OwnedFd> {
    let kind = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    let (kind, path) = (
        kind.trim().parse().map_err(io::Error::other)?,
        CString::new(file.as_os_str().as_bytes())?,
    );
    let more_config = [path.as_ptr() as u64, offset];
    open(
        Attributes { kind, config: semaphore << 32, more_config, ..Attributes::default() },
        task,
        None,
    )
}

/// Has `program` run at each sample, and starts the event.
pub fn start(event: impl AsFd, program: BorrowedFd) -> io::Result<()> {
    const SET_BPF: u32 = 0x4004_2408;
    const ENABLE: u32 = 0x2400;
    let event = event.as_fd().as_raw_fd();
    // SAFETY: both requests take a number.
    unsafe {
        check(libc::ioctl(event, SET_BPF as _, program.as_raw_fd()))?;
        check(libc::ioctl(event, ENABLE as _, 0)).map(drop)
    }
}

/// tracefs, mounted nowhere, so that the machine is left as it was.
pub fn tracefs() -> io::Result<OwnedFd> {
    const CREATE: u32 = 6;
    const CLOEXEC: u32 = 1;
    // SAFETY: the calls take a C string and numbers, and the two descriptors are new.
    unsafe {
        let context = descriptor(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOEXEC))?;
        check(libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), CREATE, 0usize, 0usize, 0))?;
        descriptor(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOEXEC, 0))
    }
}
