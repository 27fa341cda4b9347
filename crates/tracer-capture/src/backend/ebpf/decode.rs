//! Turns the records of the rings into events.

use std::{ffi::OsStr, ops::Range, os::unix::ffi::OsStrExt, path::PathBuf};

use bytemuck::Pod;
use tracer_common::{
    event::{self as raw, call, flag, kind},
    sampler::Mean,
    state::Tally,
};
use tracer_format::{
    escape,
    ids::{Nanos, ProcessId, ThreadId},
    recording::{Backing, Fate},
};
use tracer_linux::procfs::{FileKey, Mapping, PAGE};

use super::{perf::Plan, scout::Stranger};
use crate::event::{
    Caller, Counts, Detail, Event, HeapEvent, Hit, Kind, PoolEvent, RegionEvent, Sample, StackCopy,
};

pub fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// Pairs a stack copy with its event.
pub type Tag = (ThreadId, u64);

pub fn tag(record: &[u8]) -> Option<Tag> {
    read(record).map(|head: raw::Stack| (ThreadId(head.thread), head.tag))
}

/// The event, and the tag of its stack copy if it has one. `epoch` is when the window began.
pub fn event(bytes: &[u8], epoch: u64, plan: &Plan) -> Option<(Event, Option<Tag>)> {
    let header: raw::Header = read(bytes)?;
    let (thread, held) = (ThreadId(header.thread), header.flags & flag::HELD != 0);
    let (process, kind) = match header.kind {
        kind::ALLOC => {
            let raw::Alloc { block, size, mean } = read(bytes)?;
            let refills = u32::from(header.flags >> flag::BACKING_SHIFT).checked_sub(1);
            let by = Caller { thread, calls: block.calls };
            (
                block.process,
                Kind::Alloc(Sample {
                    by,
                    address: block.address,
                    size,
                    mean: Mean(mean).bytes(),
                    refills,
                    gated: header.flags & flag::GATED != 0,
                }),
            )
        }
        kind::FREE..=kind::SETTLED | kind::GONE => {
            let block: raw::Block = read(bytes)?;
            (block.process, of_block(&block)?)
        }
        kind::PROFILE => {
            let profile: raw::Profile = read(bytes)?;
            (profile.process, Kind::Hit(Box::new(hit(&profile, plan)?)))
        }
        kind::RESUME => (0, Kind::Resume(thread)),
        kind::THREAD_END => {
            let end: raw::ThreadEnd = read(bytes)?;
            (
                end.process as u32,
                Kind::ThreadEnd { thread, counts: counts(&end.tally), run_time: end.run_time },
            )
        }
        kind::PROCESS_END => {
            let end: raw::ProcessEnd = read(bytes)?;
            let fate = match end.status as i32 {
                status if libc::WIFSIGNALED(status) => Fate::Killed(libc::WTERMSIG(status) as u8),
                status => Fate::Exited(libc::WEXITSTATUS(status) as u8),
            };
            // A process that is dying anyway is marked too, if it meets a shortage on its way out.
            let out_of_memory = header.flags & flag::OUT_OF_MEMORY != 0
                && fate == Fate::Killed(libc::SIGKILL as u8);
            (end.process, Kind::ProcessEnd { fate, out_of_memory })
        }
        kind::MAP => {
            let map: raw::FileMap = read(bytes)?;
            (map.range.process, Kind::Map { pid: map.range.pid, mapping: mapping(&map)?, held })
        }
        kind::REGION => {
            let raw: raw::Region = read(bytes)?;
            (raw.process, Kind::Region(thread, region(&raw, epoch)))
        }
        kind::TAKE | kind::GIVE => {
            let raw::PoolBlock { block, size, pool } = read(bytes)?;
            let (by, taken) = (Caller { thread, calls: block.calls }, header.kind == kind::TAKE);
            (
                block.process,
                Kind::Pool(PoolEvent {
                    pool: pool as u32,
                    taken,
                    by,
                    address: block.address,
                    size,
                }),
            )
        }
        _ => {
            let task: raw::Task = read(bytes)?;
            (task.process, of_task(&task, held)?)
        }
    };
    let tag = match &kind {
        Kind::Hit(hit) => hit.source.wrapping_add(1),
        _ if header.flags & flag::INSIDE != 0 => raw::INSIDE,
        _ => 0,
    };
    let event =
        Event { time: header.time.saturating_sub(epoch), process: ProcessId(process), kind };
    Some((event, (header.flags & flag::HAS_STACK != 0).then_some((thread, tag.into()))))
}

pub fn stranger(record: &[u8]) -> Option<Stranger> {
    read(record).filter(|header: &raw::Header| header.kind == kind::STRANGER)?;
    let raw::Stranger { pid, cgroup, name, .. } = read(record)?;
    Some(Stranger { pid: pid as u32, cgroup, name: name.split(|&byte| byte == 0).next()?.to_vec() })
}

pub fn stack(record: &[u8]) -> Option<StackCopy<'_>> {
    let raw::Stack { len, base, top, ip, sp, fp, tag, return_slot, return_address, .. } =
        read(record)?;
    let bytes = record[size_of::<raw::Stack>()..].get(..len as usize)?;
    Some(StackCopy {
        ip,
        interrupted: tag != 0,
        replaced: (return_slot, return_address),
        sp,
        fp,
        top,
        base,
        bytes,
    })
}

fn hit(profile: &raw::Profile, plan: &Plan) -> Option<Hit> {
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
        _ => Detail::Branches((
            plan.sources.len() as u32 - 1,
            triples().map(|it| [it[0], it[1]]).collect(),
        )),
    };
    let kernel = profile.kernel.get(..kernel_len as usize / 8)?.to_vec();
    let user = header.flags & flag::NEEDS_NO_STACK == 0;
    Some(Hit { thread: ThreadId(header.thread), source, value, kernel, user, detail })
}

fn of_block(block: &raw::Block) -> Option<Kind> {
    let (thread, address) = (ThreadId(block.header.thread), block.address);
    let by = Caller { thread, calls: block.calls };
    Some(Kind::Heap(match block.header.kind {
        kind::FREE => HeapEvent::Free(by, address),
        kind::RELEASE => HeapEvent::Release(by, address),
        kind::COMMIT => HeapEvent::Commit(thread),
        kind::RESTORE => HeapEvent::Restore(thread, address),
        kind::LATE_FREE => HeapEvent::LateFree(address),
        kind::FORGET => HeapEvent::Forget(address),
        kind::WRITE_OFF => return Some(Kind::WriteOff { all: block.process == 0 }),
        kind::SETTLED => return Some(Kind::Settled),
        kind::HEAP_END => return Some(Kind::HeapEnd),
        kind::GONE => return Some(Kind::ProcessEnd { fate: Fate::Unknown, out_of_memory: false }),
        _ => return None,
    }))
}

fn of_task(task: &raw::Task, held: bool) -> Option<Kind> {
    let &raw::Task { header, parent, pid, tid, .. } = task;
    let name = escape::bytes(task.name.split(|&byte| byte == 0).next()?);
    let thread = ThreadId(header.thread);
    Some(match header.kind {
        kind::THREAD_START => Kind::ThreadStart { thread, pid, tid, name },
        kind::THREAD_NAME => Kind::ThreadName(thread, name),
        kind::THREAD_EXIT => Kind::ThreadExit { thread, tid, held },
        kind::FORK => Kind::Fork { parent: ProcessId(parent), pid, name, held },
        kind::EXEC => {
            Kind::Exec { replaced: (parent != 0).then_some(ProcessId(parent)), pid, name, held }
        }
        _ => return None,
    })
}

pub fn counts(tally: &Tally) -> Counts {
    let &Tally { calls, bytes, emulated, stepped, returns, copying, allocators } = tally;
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

/// The whole pages that a system call means by a start and a length.
fn pages(start: u64, len: u64) -> Range<u64> {
    start..start.saturating_add(page_up(len))
}

fn page_up(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX)
}

fn region(raw: &raw::Region, epoch: u64) -> RegionEvent {
    let [first, second, third, flags] = raw.arguments;
    let has = |flag: i32| flags & flag as u64 != 0;
    // It is zero where calls are not timed, and for one that was made before the window.
    let began = if raw.began == 0 { Nanos::MAX } else { raw.began.saturating_sub(epoch) };
    let mapped = |len, backing| RegionEvent::Map(pages(raw.result, len), backing);
    match raw.call {
        call::MMAP if has(libc::MAP_SHARED) => mapped(second, Backing::Shared),
        call::MMAP if has(libc::MAP_ANONYMOUS) => mapped(second, Backing::Anonymous),
        call::MMAP => mapped(second, Backing::File),
        call::MUNMAP => RegionEvent::Unmap(pages(first, second), began),
        call::MREMAP if has(libc::MREMAP_DONTUNMAP) => mapped(third, Backing::Anonymous),
        call::MREMAP => {
            RegionEvent::Move { from: pages(first, second), to: pages(raw.result, third), began }
        }
        call::BRK if first == 0 => RegionEvent::Discard(0..0),
        call::BRK if raw.result >= first => {
            RegionEvent::Map(page_up(first)..page_up(raw.result), Backing::Anonymous)
        }
        call::BRK => RegionEvent::Unmap(page_up(raw.result)..page_up(first), began),
        _ => RegionEvent::Discard(pages(first, second)),
    }
}

fn mapping(map: &raw::FileMap) -> Option<Mapping> {
    let components = map.path.get(..map.path_len as usize)?.rsplit(|&byte| byte == 0);
    let mut path = PathBuf::from("/");
    path.extend(components.filter(|name| !name.is_empty()).map(OsStr::from_bytes));
    let file = FileKey { major: map.device >> 20, minor: map.device & 0xf_ffff, inode: map.inode };
    Some(Mapping { range: pages(map.range.start, map.range.len), offset: map.offset, file, path })
}
