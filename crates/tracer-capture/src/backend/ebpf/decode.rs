//! Turns the records of the rings into events.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use bytemuck::Pod;
use tracer_common::{
    event::{self as raw, flag, kind},
    python,
    sampler::Mean,
    state::ThreadCounters,
};
use tracer_format::{escape, ids::ThreadId, recording::Fate};
use tracer_linux::procfs::{FileKey, Mapping};

use super::{perf::PerfPlan, serials::Serials};
use crate::backend::region;
use crate::event::{
    Caller, Counts, Detail, Event, HeapEvent, Kind, PerfSample, PoolEvent, RegionEvent,
    ReplacedReturn, Sample, StackCopy, UntracedExec, fate_of,
};

pub fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// Pairs a stack copy with its event.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StackTag {
    thread_serial: u32,
    tag: u64,
}

pub struct Decoded {
    pub event: Event,
    /// Present if the event has a copy in the stack ring.
    pub stack: Option<StackTag>,
    /// Present if Python frames have come before the event.
    pub python: Option<StackTag>,
}

pub fn python_stack(record: &[u8]) -> Option<(StackTag, Vec<python::Frame>)> {
    read(record).filter(|header: &raw::Header| header.kind == kind::PYTHON_STACK)?;
    let raw::PythonStack { header, tag, count, frames } = read(record)?;
    let tag = StackTag { thread_serial: header.thread, tag: tag.into() };
    Some((tag, frames.get(..count as usize)?.to_vec()))
}

pub fn stack_tag(record: &[u8]) -> Option<StackTag> {
    read(record).map(|head: raw::Stack| StackTag { thread_serial: head.thread, tag: head.tag })
}

/// `epoch` is the time on the kernel's clock at which the trace began.
pub fn event(bytes: &[u8], epoch: u64, plan: &PerfPlan, serials: &mut Serials) -> Option<Decoded> {
    let header: raw::Header = read(bytes)?;
    let process = serials.process(process_serial(header.kind, bytes)?);
    let (thread, held) = (serials.thread(header.thread, process), header.flags & flag::HELD != 0);
    let kind = match header.kind {
        kind::ALLOC => {
            let raw::Alloc { block, size, mean } = read(bytes)?;
            Kind::Alloc(Sample {
                by: Caller { thread, calls: block.calls },
                address: block.address,
                size,
                mean: Mean(mean).bytes(),
                refills: u32::from(header.flags >> flag::POOL_SHIFT).checked_sub(1),
                gated: false,
            })
        }
        kind::FREE..=kind::FORGET => Kind::Heap(heap_event(&read(bytes)?, thread)?),
        kind::PROFILE => Kind::PerfSample(Box::new(hit(&read(bytes)?, thread, plan)?)),
        kind::RESUME => Kind::Resume(thread),
        kind::THREAD_END => {
            let end: raw::ThreadEnd = read(bytes)?;
            serials.thread_ended(header.thread);
            Kind::ThreadEnd { thread, counts: counts(&end.counters), run_time: end.run_time }
        }
        kind::THREAD_COST => {
            let raw::ThreadCost { run_delay, counters, .. } = read(bytes)?;
            Kind::ThreadCost { thread, counts: counts(&counters), run_delay }
        }
        kind::PROCESS_END => process_end(&read(bytes)?),
        kind::MAP => {
            let map: raw::FileMap = read(bytes)?;
            Kind::Map { pid: map.range.pid, mapping: mapping(&map)?, held }
        }
        kind::REGION => Kind::Region(thread, region(&read(bytes)?, epoch)),
        kind::TAKE | kind::GIVE => {
            let raw::PoolBlock { block, size, pool } = read(bytes)?;
            let (by, taken) = (Caller { thread, calls: block.calls }, header.kind == kind::TAKE);
            Kind::Pool(PoolEvent { pool: pool as u32, taken, by, address: block.address, size })
        }
        _ => task_event(&read(bytes)?, thread, held, serials)?,
    };
    let tag = match &kind {
        Kind::PerfSample(hit) => hit.source.wrapping_add(1),
        _ if header.flags & flag::MID_FUNCTION != 0 => raw::MID_FUNCTION,
        _ => 0,
    };
    let tag = StackTag { thread_serial: header.thread, tag: tag.into() };
    Some(Decoded {
        event: Event { time: header.time.saturating_sub(epoch), process, kind },
        stack: (header.flags & flag::HAS_STACK != 0).then_some(tag),
        python: (header.flags & flag::HAS_PYTHON != 0).then_some(tag),
    })
}

fn process_serial(kind: u16, bytes: &[u8]) -> Option<u32> {
    match kind {
        kind::RESUME => Some(0),
        kind::ALLOC..=kind::FORGET | kind::TAKE | kind::GIVE => {
            read(bytes).map(|block: raw::Block| block.process)
        }
        // Every other record has the process right behind its header.
        _ => read(bytes.get(size_of::<raw::Header>()..)?),
    }
}

fn process_end(end: &raw::ProcessEnd) -> Kind {
    let fate = fate_of(end.status as i32);
    // The kernel also marks a process that is exiting anyway, if memory runs short meanwhile.
    let out_of_memory =
        end.header.flags & flag::OUT_OF_MEMORY != 0 && fate == Fate::Killed(libc::SIGKILL as u8);
    Kind::ProcessEnd { fate, out_of_memory }
}

pub fn untraced_exec(record: &[u8]) -> Option<UntracedExec> {
    read(record).filter(|header: &raw::Header| header.kind == kind::UNTRACED_EXEC)?;
    let raw::UntracedExec { pid, cgroup, name, .. } = read(record)?;
    let name = name.split(|&byte| byte == 0).next()?.to_vec();
    Some(UntracedExec { pid: pid as u32, cgroup, name })
}

pub fn stack(record: &[u8]) -> Option<StackCopy<'_>> {
    let raw::Stack { len, base, top, ip, sp, fp, link, tag, caller_sp, return_address, .. } =
        read(record)?;
    let bytes = record[size_of::<raw::Stack>()..].get(..len as usize)?;
    Some(StackCopy {
        ip,
        interrupted: tag != 0,
        replaced: ReplacedReturn { caller_sp, address: return_address },
        sp,
        fp,
        link,
        top,
        base,
        bytes,
        python: &[],
    })
}

fn hit(profile: &raw::Profile, thread: ThreadId, plan: &PerfPlan) -> Option<PerfSample> {
    let &raw::Profile { header, source, value, extra_len, kernel_len, .. } = profile;
    let extra = profile.extra.get(..extra_len as usize)?;
    // A branch record is three words.
    let triples = || extra.chunks_exact(24).map(bytemuck::pod_read_unaligned::<[u64; 3]>);
    let tracepoint = plan.tracepoints.iter().find(|it| it.1.source() == source);
    let detail = match (tracepoint, plan.group.as_ref().filter(|group| group.1.source() == source))
    {
        (Some((format, _)), _) => Detail::Fields(format.decode(extra)),
        (_, Some((members, _))) => Detail::Group(
            extra.chunks_exact(8).take(members.len()).map(bytemuck::pod_read_unaligned).collect(),
        ),
        _ if extra.is_empty() => Detail::Nothing,
        _ => Detail::Branches {
            source: plan.sources.len() as u32 - 1,
            branches: triples().map(|[from, to, _]| [from, to]).collect(),
        },
    };
    let kernel = profile.kernel.get(..kernel_len as usize / 8)?.to_vec();
    let user = header.flags & flag::NEEDS_NO_STACK == 0;
    Some(PerfSample { thread, source, value, kernel, user, detail })
}

fn heap_event(block: &raw::Block, thread: ThreadId) -> Option<HeapEvent> {
    let (by, address) = (Caller { thread, calls: block.calls }, block.address);
    Some(match block.header.kind {
        kind::FREE => HeapEvent::Free(by, address),
        kind::RELEASE => HeapEvent::Release(by, address),
        kind::COMMIT => HeapEvent::Commit(thread),
        kind::RESTORE => HeapEvent::Restore(thread, address),
        kind::FORGET => HeapEvent::Forget(address),
        _ => return None,
    })
}

fn task_event(
    task: &raw::Task,
    thread: ThreadId,
    held: bool,
    serials: &mut Serials,
) -> Option<Kind> {
    let &raw::Task { header, parent, pid, tid, .. } = task;
    let name = escape::bytes(task.name.split(|&byte| byte == 0).next()?);
    Some(match header.kind {
        kind::THREAD_START => Kind::ThreadStart { thread, pid, tid, name },
        kind::THREAD_NAME => Kind::ThreadName(thread, name),
        kind::THREAD_EXIT => Kind::ThreadExit { thread, tid, held },
        kind::FORK => Kind::Fork { parent: serials.process(parent), pid, name, held },
        kind::EXEC => {
            Kind::Exec { replaced: (parent != 0).then(|| serials.process(parent)), pid, name, held }
        }
        _ => return None,
    })
}

pub fn counts(counters: &ThreadCounters) -> Counts {
    let &ThreadCounters { calls, bytes, emulated, stepped, returns, copying, allocators } =
        counters;
    Counts {
        calls,
        bytes,
        emulated_traps: emulated,
        stepped_traps: stepped,
        return_traps: returns,
        copying,
        allocators,
    }
}

fn region(raw: &raw::Region, epoch: u64) -> RegionEvent {
    region::event(raw.call, raw.arguments, raw.result, raw.began.saturating_sub(epoch))
}

fn mapping(map: &raw::FileMap) -> Option<Mapping> {
    let components = map.path.get(..map.path_len as usize)?.rsplit(|&byte| byte == 0);
    let mut path = PathBuf::from("/");
    path.extend(components.filter(|name| !name.is_empty()).map(OsStr::from_bytes));
    let file = FileKey { major: map.device >> 20, minor: map.device & 0xf_ffff, inode: map.inode };
    Some(Mapping {
        range: region::pages(map.range.start, map.range.len),
        offset: map.offset,
        file,
        path,
    })
}
