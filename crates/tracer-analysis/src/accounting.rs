//! Breaks a process's resident growth down by cause, and projects when its cgroup will be full.

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, SECOND},
    model::{Model, Process},
    recording::{Backing, CgroupMemory, Layer, Origin, Pages, Reading},
};

use crate::{
    mapping_owner::MappingOwner,
    view::{BACKINGS, View},
};

/// An allocator maps up to twice its peak of live bytes, and this much more.
const HEAP_SLACK: u64 = 1 << 20;
/// A census is still current while resident memory is within this many bytes of it, or within 1%.
const CENSUS_TOLERANCE: u64 = 256 << 10;
/// Less growth of a cgroup is too little to extrapolate from.
const MIN_CGROUP_GROWTH: u64 = 1 << 20;

/// Changes in resident bytes over the window. The parts add up to `total`.
#[derive(Clone, Copy, Default)]
pub struct Accounting {
    pub total: i64,
    pub live_heap: i64,
    /// Free blocks, headers and rounding.
    pub allocator: i64,
    /// Replaces `live_heap` and `allocator` if the heap was not traced to the end.
    pub untraced_heap: i64,
    pub anonymous: i64,
    pub thread_stacks: i64,
    pub files: i64,
    pub shared: i64,
    pub unexplained: i64,
    /// The last census of the process's pages, and the time until which it is current.
    pub pages: Pages,
    pub time: Nanos,
}

/// One cause of a change in resident memory.
#[derive(Clone, Copy)]
pub struct AccountingPart {
    /// The names of the part in JSON and in text.
    pub key: &'static str,
    pub label: &'static str,
    pub bytes: i64,
}

/// Caps the value, so that a sum of a few cannot overflow even for a corrupt recording.
fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 56) as i64
}

/// Whether a heap with this peak may have needed `bytes` of mappings whose owner is unknown.
pub fn may_be_heap(peak_heap: u64, bytes: u64) -> bool {
    peak_heap > 0 && bytes <= peak_heap.saturating_mul(2).saturating_add(HEAP_SLACK)
}

impl Accounting {
    pub fn of(model: &Model, process: &Process) -> Option<Self> {
        let (first, last) = (process.censuses.first()?, process.censuses.last()?);
        let from_exec = process.origin == Origin::Executed;
        let (before, since) =
            if from_exec { (Pages::default(), 0) } else { (first.pages, first.time) };
        let grown = |part: fn(&Pages) -> u64| signed(part(&last.pages)) - signed(part(&before));
        // No new census is taken while resident memory stays the same.
        let is_current = process.memory.last().is_some_and(|it| {
            it.resident.abs_diff(last.pages.resident) <= CENSUS_TOLERANCE.max(it.resident / 100)
        });
        let time = if is_current { model.end_of(process).max(last.time) } else { last.time };
        let mut all =
            Self { total: grown(|it| it.resident), pages: last.pages, time, ..Self::default() };
        (all.files, all.shared, all.thread_stacks) =
            (grown(|it| it.file), grown(|it| it.shared), grown(|it| it.stacks));
        let (mut heap, mut unknown, mut unowned) = (grown(|it| it.heap), grown(|it| it.unknown), 0);
        for backing in BACKINGS {
            let mut by_stack: FxHashMap<_, i64> = FxHashMap::default();
            for step in process
                .layer_totals(Layer::Resident(backing))
                .history
                .iter()
                .filter(|it| it.time > since)
            {
                let (_, stack) = step.owner;
                let sum = by_stack.entry(stack).or_default();
                *sum = sum.saturating_add(step.bytes);
            }
            for (stack, bytes) in by_stack {
                let part = match MappingOwner::of(&model.stacks.places(stack), backing) {
                    _ if backing == Backing::File => &mut all.files,
                    MappingOwner::Allocator => &mut heap,
                    MappingOwner::Threads => &mut all.thread_stacks,
                    MappingOwner::Program | MappingOwner::Runtime => &mut all.anonymous,
                    MappingOwner::Unknown => &mut unowned,
                };
                *part = part.saturating_add(bytes).clamp(-(1 << 56), 1 << 56);
            }
        }
        let mut statics = grown(|it| it.statics);
        if may_be_heap(View::Peak.total(model, process, None).bytes, unowned.unsigned_abs()) {
            heap += std::mem::take(&mut unowned);
        }

        if process.probed.is_empty() || process.has_heap_gap() {
            all.untraced_heap = heap;
        } else {
            let live = signed(process.heap.live_at(time)) - signed(process.heap.live_at(since));
            // Live bytes that exceed the allocator's known mappings must be in a mapping from
            // before the window, or in a mapping whose owner is unknown.
            let older = [&mut unknown, &mut statics].into_iter().filter(|_| !from_exec);
            for older in older.chain([&mut unowned]) {
                let taken = (live - heap).clamp(0, (*older).max(0));
                (heap, *older) = (heap + taken, *older - taken);
            }
            // A block is resident only where it has been touched.
            all.live_heap = live.clamp(0, heap.max(0));
            all.allocator = heap - all.live_heap;
        }
        all.anonymous += statics + unowned;
        all.unexplained = all.total - all.parts().iter().map(|part| part.bytes).sum::<i64>();
        Some(all)
    }

    pub fn parts(&self) -> [AccountingPart; 8] {
        [
            ("live_heap", "live heap", self.live_heap),
            ("allocator", "kept by the allocator", self.allocator),
            ("untraced_heap", "heap that was not traced", self.untraced_heap),
            ("anonymous", "other anonymous mappings", self.anonymous),
            ("thread_stacks", "thread stacks", self.thread_stacks),
            ("files", "files", self.files),
            ("shared", "shared memory", self.shared),
            ("unexplained", "unexplained", self.unexplained),
        ]
        .map(|(key, label, bytes)| AccountingPart { key, label, bytes })
    }
}

/// Whether the kernel's high-water mark of resident memory was set within the window.
pub fn peak_is_in_window(process: &Process) -> bool {
    let marks = process.readings.first().zip(process.readings.last());
    marks.is_some_and(|(first, last)| process.origin == Origin::Executed || last.peak > first.peak)
}

/// The most that was seen to be resident in the window.
pub fn peak_resident(process: &Process) -> Option<u64> {
    let mark = process.readings.last().filter(|_| peak_is_in_window(process));
    process.memory.iter().map(|it| it.resident).chain(mark.map(|it| it.peak)).max()
}

/// The readings of the cgroup that the process was last in.
pub fn cgroup_readings(process: &Process) -> Vec<(&Reading, CgroupMemory)> {
    let mut all: Vec<_> = process.readings.iter().filter_map(|it| Some((it, it.group?))).collect();
    let current = all.last().map(|(_, group)| group.id);
    let moved = all.iter().rposition(|(_, group)| Some(group.id) != current);
    all.split_off(moved.map_or(0, |at| at + 1))
}

/// How long until the process's cgroup reaches its limit with no page cache left to reclaim, at the
/// rate of the second half of the window. `None` unless it grew in both of the last two quarters.
pub fn time_left(process: &Process) -> Option<Nanos> {
    let readings = cgroup_readings(process);
    let unreclaimable = readings
        .iter()
        .map(|(reading, group)| (reading.time, group.usage.saturating_sub(group.file)));
    let (start, _) = unreclaimable.clone().next()?;
    let (end, now) = unreclaimable.clone().next_back()?;
    let span = end.checked_sub(start).filter(|&span| span >= SECOND)?;
    let after_quarter = |quarter: u64| {
        unreclaimable.clone().take_while(|&(time, _)| time <= start + span / 4 * quarter).last()
    };
    let ((halfway, before), (_, between)) = (after_quarter(2)?, after_quarter(3)?);
    let grown = now
        .checked_sub(before)
        .filter(|&grown| grown >= MIN_CGROUP_GROWTH && before < between && between < now)?;
    let (_, group) = readings.last()?;
    let room = group.limit?.saturating_sub(now);
    Some((room as f64 / grown as f64 * end.saturating_sub(halfway) as f64) as Nanos)
}
