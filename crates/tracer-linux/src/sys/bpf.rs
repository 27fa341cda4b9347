//! The `bpf` commands that aya lacks.

use std::{
    ffi::CString,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_map_type, bpf_prog_type,
};
use tracer_common::state::BlockKey;

use super::{check, new_descriptor};

#[derive(Clone, Copy)]
pub enum ProgramType {
    Uprobe(LinkType),
    Tracepoint,
    PerfEvent,
    /// With the BTF id of the kernel function that names what is iterated over.
    Iterator(u32),
}

/// The attach types of links that carry many uprobes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkType {
    Multi = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as isize,
    /// `BPF_TRACE_UPROBE_SESSION`, which is newer than aya-obj's bindings.
    Session = 57,
}

pub(super) fn zeroed_attributes() -> bpf_attr {
    // SAFETY: every member of the union holds only integers, so all zeros is valid.
    unsafe { std::mem::zeroed() }
}

/// Returns the raw result, which is -1 on failure.
///
/// # Safety
/// Every pointer in the command's member of `attributes` must be valid for what the command does.
pub(super) unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> i64 {
    let attributes = std::ptr::from_mut(attributes);
    // SAFETY: the size is that of the union, and the caller vouches for its pointers.
    unsafe { libc::syscall(libc::SYS_bpf, command as i32, attributes, size_of::<bpf_attr>()) }
}

/// Loads a program. If the verifier rejects it, the verifier's log is written at debug level.
pub fn load(
    name: &str,
    code: &[bpf_insn],
    license: &CString,
    kind: ProgramType,
) -> io::Result<OwnedFd> {
    let (program_type, attach_type) = match kind {
        ProgramType::Uprobe(link) => (bpf_prog_type::BPF_PROG_TYPE_KPROBE, link as u32),
        ProgramType::Tracepoint => (bpf_prog_type::BPF_PROG_TYPE_TRACEPOINT, 0),
        ProgramType::PerfEvent => (bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT, 0),
        ProgramType::Iterator(_) => {
            (bpf_prog_type::BPF_PROG_TYPE_TRACING, bpf_attach_type::BPF_TRACE_ITER as u32)
        }
    };
    let try_load = |log: Option<&mut [u8]>| {
        let mut attributes = zeroed_attributes();
        // SAFETY: all zeros is valid for this member of the union.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        load.prog_type = program_type as u32;
        load.expected_attach_type = attach_type;
        if let ProgramType::Iterator(id) = kind {
            load.attach_btf_id = id;
        }
        load.insn_cnt = code.len() as u32;
        load.insns = code.as_ptr() as u64;
        load.license = license.as_ptr() as u64;
        // The last byte stays NUL.
        load.prog_name[..15].iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
        if let Some(log) = log {
            load.log_level = 1;
            load.log_size = log.len() as u32;
            load.log_buf = log.as_mut_ptr() as u64;
        }
        // SAFETY: `code`, `license` and `log` outlive the call, and the descriptor is new.
        unsafe { new_descriptor(bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes)) }
    };
    try_load(None).or_else(|error| {
        let mut log = vec![0u8; 1 << 16];
        try_load(Some(&mut log)).map_err(|_| {
            log::debug!("verifier: {}", String::from_utf8_lossy(&log).trim_end_matches('\0'));
            error
        })
    })
}

/// A place in a file to probe.
#[derive(Clone, Copy)]
pub struct ProbePoint {
    pub offset: u64,
    pub cookie: u64,
    /// The file offset of a USDT semaphore, which the kernel increments while the probe is
    /// attached. Zero if there is none.
    pub semaphore: u64,
}

impl ProbePoint {
    pub fn at(offset: u64, cookie: u64) -> Self {
        Self { offset, cookie, semaphore: 0 }
    }
}

/// Attaches `program` to a perf event. The link keeps the event open.
pub fn link_event(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    let mut attributes = zeroed_attributes();
    // SAFETY: all zeros is valid for this member of the union.
    let create = unsafe { &mut attributes.link_create };
    create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    create.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
    create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
    create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    // SAFETY: the attributes hold no pointer, and the descriptor is new.
    unsafe { new_descriptor(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes)) }
}

/// Attaches `program` at each point of a file, in one process and in that order.
pub fn link_uprobes(
    program: BorrowedFd,
    link: LinkType,
    file: &Path,
    points: &[ProbePoint],
    pid: u32,
    on_return: bool,
) -> io::Result<OwnedFd> {
    // A pid of zero would probe every process on the machine.
    if pid == 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let path = CString::new(file.as_os_str().as_bytes())?;
    let (offsets, cookies, semaphores): (Vec<u64>, Vec<u64>, Vec<u64>) =
        points.iter().map(|point| (point.offset, point.cookie, point.semaphore)).collect();
    let mut attributes = zeroed_attributes();
    // SAFETY: all zeros is valid for this member of the union.
    let create = unsafe { &mut attributes.link_create };
    create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    create.attach_type = link as u32;
    // SAFETY: all zeros is valid for this member of the inner union too.
    let uprobes = unsafe { &mut create.__bindgen_anon_3.uprobe_multi };
    uprobes.path = path.as_ptr() as u64;
    uprobes.offsets = offsets.as_ptr() as u64;
    uprobes.ref_ctr_offsets = semaphores.as_ptr() as u64;
    uprobes.cookies = cookies.as_ptr() as u64;
    uprobes.cnt = points.len() as u32;
    uprobes.flags = on_return.into();
    uprobes.pid = pid;
    // SAFETY: the path and the arrays outlive the call, and the descriptor is new.
    unsafe { new_descriptor(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes)) }
}

/// Opens a task iterator on one thread. Reading the file runs `program`, and gives what that writes.
pub fn iterate_thread(program: BorrowedFd, tid: u32) -> io::Result<File> {
    // A tid of zero would iterate over every thread on the machine.
    if tid == 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // This is `union bpf_iter_link_info`, whose member for tasks begins with the tid.
    let info = [tid, 0, 0, 0];
    let mut attributes = zeroed_attributes();
    // SAFETY: all zeros is valid for this member of the union.
    let create = unsafe { &mut attributes.link_create };
    create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
    create.__bindgen_anon_3.__bindgen_anon_1.iter_info = info.as_ptr() as u64;
    create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len = size_of_val(&info) as u32;
    // SAFETY: `info` outlives the call, and the descriptor is new.
    let link = unsafe { new_descriptor(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes)) }?;
    let mut attributes = zeroed_attributes();
    attributes.iter_create.link_fd = link.as_raw_fd() as u32;
    // SAFETY: the attributes hold no pointer, and the descriptor is new.
    unsafe { new_descriptor(bpf(bpf_cmd::BPF_ITER_CREATE, &mut attributes)) }.map(File::from)
}

/// Runs a command on one element of a map. For `BPF_MAP_GET_NEXT_KEY`, `value` receives the key.
///
/// # Safety
/// `K` and `V` must have the sizes that the command reads or writes for this map.
unsafe fn map_command<K, V>(
    command: bpf_cmd,
    map: BorrowedFd,
    key: Option<&K>,
    value: &mut V,
) -> io::Result<()> {
    let mut attributes = zeroed_attributes();
    // SAFETY: all zeros is valid for this member of the union.
    let element = unsafe { &mut attributes.__bindgen_anon_2 };
    element.map_fd = map.as_raw_fd() as u32;
    element.key = key.map_or(0, |key| std::ptr::from_ref(key) as u64);
    element.__bindgen_anon_1.value = std::ptr::from_mut(value) as u64;
    // SAFETY: the key and the value outlive the call, and the caller vouches for their sizes.
    check(unsafe { bpf(command, &mut attributes) }).map(drop)
}

/// Atomically removes an element of `LATE_FREES` and returns its value.
pub fn take_late_free(map: BorrowedFd, key: &BlockKey) -> io::Result<u64> {
    let mut time = 0u64;
    // SAFETY: these are the map's key and value types.
    unsafe { map_command(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_ELEM, map, Some(key), &mut time) }?;
    Ok(time)
}

/// The key of `LATE_FREES` that follows `after`, or the first key.
pub fn next_late_free(map: BorrowedFd, after: Option<&BlockKey>) -> Option<BlockKey> {
    let mut next = BlockKey { address: 0, process: 0 };
    // SAFETY: both keys have the map's key type.
    unsafe { map_command(bpf_cmd::BPF_MAP_GET_NEXT_KEY, map, after, &mut next) }.ok()?;
    Some(next)
}

pub fn create_event_array(len: u32) -> io::Result<OwnedFd> {
    let mut attributes = zeroed_attributes();
    // SAFETY: all zeros is valid for this member of the union.
    let create = unsafe { &mut attributes.__bindgen_anon_1 };
    create.map_type = bpf_map_type::BPF_MAP_TYPE_PERF_EVENT_ARRAY as u32;
    (create.key_size, create.value_size, create.max_entries) = (4, 4, len);
    // SAFETY: the attributes hold no pointer, and the descriptor is new.
    unsafe { new_descriptor(bpf(bpf_cmd::BPF_MAP_CREATE, &mut attributes)) }
}

/// Stores a perf event in a perf event array.
pub fn set_event(map: BorrowedFd, index: u32, event: BorrowedFd) -> io::Result<()> {
    // SAFETY: a perf event array has 32-bit keys and values.
    unsafe { map_command(bpf_cmd::BPF_MAP_UPDATE_ELEM, map, Some(&index), &mut event.as_raw_fd()) }
}
