//! The `bpf` commands that aya lacks.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::bpf_insn;
use tracer_common::state::BlockKey;

use super::check;

const MAP_UPDATE_ELEM: i32 = 2;
const MAP_GET_NEXT_KEY: i32 = 4;
const PROG_LOAD: i32 = 5;
const MAP_LOOKUP_AND_DELETE_ELEM: i32 = 21;
const LINK_CREATE: i32 = 28;

#[derive(Clone, Copy)]
pub enum ProgramType {
    Uprobe(LinkType),
    Tracepoint,
    PerfEvent,
}

/// The attach types of links that carry many uprobes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkType {
    Multi = 48,
    Session = 57,
}

/// # Safety
/// `attributes` must begin the command's member of `union bpf_attr`, and its pointers must be valid.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i64> {
    // SAFETY: by the caller's promise.
    check(unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    })
}

/// Loads a program. The verifier's reason for a refusal is logged.
pub fn load(
    name: &str,
    code: &[bpf_insn],
    license: &CString,
    kind: ProgramType,
) -> io::Result<OwnedFd> {
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        program_type: u32,
        code_len: u32,
        code: u64,
        license: u64,
        log_level: u32,
        log_size: u32,
        log: u64,
        kernel_version: u32,
        flags: u32,
        name: [u8; 16],
        interface: u32,
        attach_type: u32,
    }
    let (program_type, attach_type) = match kind {
        ProgramType::Uprobe(link) => (2, link as u32),
        ProgramType::Tracepoint => (5, 0),
        ProgramType::PerfEvent => (7, 0),
    };
    let mut attributes = Attributes {
        program_type,
        code_len: code.len() as u32,
        code: code.as_ptr() as u64,
        license: license.as_ptr() as u64,
        attach_type,
        ..Attributes::default()
    };
    attributes.name[..15].iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
    // SAFETY: the layout is BPF_PROG_LOAD's, and `code` and `license` outlive the call.
    let error = match unsafe { bpf(PROG_LOAD, &mut attributes) } {
        // SAFETY: the descriptor is new.
        Ok(fd) => return Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
        Err(error) => error,
    };
    let mut log = vec![0u8; 1 << 16];
    (attributes.log_level, attributes.log_size, attributes.log) =
        (1, log.len() as u32, log.as_mut_ptr() as u64);
    // SAFETY: as above, and so does `log`.
    if let Ok(fd) = unsafe { bpf(PROG_LOAD, &mut attributes) } {
        // SAFETY: the descriptor is new.
        return Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) });
    }
    log::debug!("verifier: {}", String::from_utf8_lossy(&log).trim_end_matches('\0'));
    Err(error)
}

/// A place in a file to probe.
#[derive(Clone, Copy)]
pub struct Point {
    pub offset: u64,
    pub cookie: u64,
    /// The file offset of a counter that the kernel raises while the probe is in, or zero.
    pub semaphore: u64,
}

impl Point {
    pub fn at(offset: u64, cookie: u64) -> Self {
        Self { offset, cookie, semaphore: 0 }
    }
}

/// Has `program` run at each hit of a perf event. The link keeps the event open.
pub fn link_event(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    const PERF_EVENT: u64 = 41;
    let descriptors = program.as_raw_fd() as u64 | (event.as_raw_fd() as u64) << 32;
    // SAFETY: the layout is BPF_LINK_CREATE's for perf events, and the descriptor is new.
    unsafe {
        bpf(LINK_CREATE, &mut [descriptors, PERF_EVENT, cookie])
            .map(|fd| OwnedFd::from_raw_fd(fd as i32))
    }
}

/// Attaches `program` at each point of a file, in one process and in that order.
pub fn link_uprobes(
    program: BorrowedFd,
    link: LinkType,
    file: &Path,
    places: &[Point],
    pid: u32,
    on_return: bool,
) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attributes {
        program: u32,
        target: u32,
        attach_type: u32,
        link_flags: u32,
        path: u64,
        offsets: u64,
        reference_counters: u64,
        cookies: u64,
        count: u32,
        flags: u32,
        pid: u32,
        padding: u32,
    }
    // Zero would probe every process on the machine.
    if pid == 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let path = CString::new(file.as_os_str().as_bytes())?;
    let (offsets, cookies, semaphores): (Vec<u64>, Vec<u64>, Vec<u64>) =
        places.iter().map(|it| (it.offset, it.cookie, it.semaphore)).collect();
    let mut attributes = Attributes {
        program: program.as_raw_fd() as u32,
        target: 0,
        attach_type: link as u32,
        link_flags: 0,
        path: path.as_ptr() as u64,
        offsets: offsets.as_ptr() as u64,
        reference_counters: semaphores.as_ptr() as u64,
        cookies: cookies.as_ptr() as u64,
        count: places.len() as u32,
        flags: on_return.into(),
        pid,
        padding: 0,
    };
    // SAFETY: the layout is BPF_LINK_CREATE's for uprobes, and the arrays outlive the call. The
    // descriptor that it returns is new.
    unsafe { bpf(LINK_CREATE, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// Removes an element of `LATE_FREES` and returns its value, in one step.
pub fn take_late_free(map: BorrowedFd, key: &BlockKey) -> io::Result<u64> {
    let mut time = 0u64;
    let mut attributes =
        [map.as_raw_fd() as u64, std::ptr::from_ref(key) as u64, &raw mut time as u64, 0];
    // SAFETY: the layout is that of the element commands, and the key and value have the map's sizes.
    unsafe { bpf(MAP_LOOKUP_AND_DELETE_ELEM, &mut attributes) }.map(|_| time)
}

/// The key of `LATE_FREES` that follows `after`, or its first.
pub fn next_late_free(map: BorrowedFd, after: Option<&BlockKey>) -> Option<BlockKey> {
    let mut next = BlockKey { address: 0, process: 0 };
    let after = after.map_or(0, |key| std::ptr::from_ref(key) as u64);
    let mut attributes = [map.as_raw_fd() as u64, after, &raw mut next as u64];
    // SAFETY: the layout is that of the element commands, and both keys have the map's size.
    unsafe { bpf(MAP_GET_NEXT_KEY, &mut attributes) }.ok().map(|_| next)
}

/// Puts a perf event into an array of them.
pub fn set_event(map: BorrowedFd, index: u32, event: BorrowedFd) -> io::Result<()> {
    let event = event.as_raw_fd();
    let mut attributes =
        [map.as_raw_fd() as u64, &raw const index as u64, &raw const event as u64, 0];
    // SAFETY: the layout is that of the element commands, and the key and value have the map's sizes.
    unsafe { bpf(MAP_UPDATE_ELEM, &mut attributes) }.map(drop)
}
