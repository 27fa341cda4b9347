//! What a process's resident memory grew by, part by part, and how long its cgroup can take that.

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, SECOND},
    model::{Model, Process},
    recording::{Backing, Group, Layer, Origin, Pages, Reading},
};

use super::{
    maker::Maker,
    trend::MATERIAL,
    view::{BACKINGS, View},
};

/// Changes in bytes. The parts add up to `total`.
#[derive(Clone, Copy, Default)]
pub struct Accounting {
    pub total: i64,
    pub live_heap: i64,
    /// Free blocks, headers and rounding.
    pub allocator: i64,
    /// The sum of those two, where the heap was not traced to the end.
    pub untraced_heap: i64,
    pub anonymous: i64,
    pub thread_stacks: i64,
    pub files: i64,
    pub shared: i64,
    pub unexplained: i64,
    /// The last census, and up to when it holds.
    pub pages: Pages,
    pub time: Nanos,
}

/// Small enough that no sum of a few overflows, whatever a recording says.
fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 56) as i64
}

/// Whether the heap was ever large enough to have needed these bytes, whose maker is unknown.
pub fn may_be_heap(model: &Model, process: &Process, bytes: u64) -> bool {
    let peak = View::Peak.total(model, process, None).bytes;
    peak > 0 && bytes <= peak.saturating_mul(2).saturating_add(MATERIAL)
}

impl Accounting {
    pub fn of(model: &Model, process: &Process) -> Option<Self> {
        let (first, last) = (process.censuses.first()?, process.censuses.last()?);
        let from_nothing = process.origin == Origin::Executed;
        let (before, since) =
            if from_nothing { (Pages::default(), 0) } else { (first.pages, first.time) };
        let grown = |part: fn(&Pages) -> u64| signed(part(&last.pages)) - signed(part(&before));
        // There is no new census while nothing moves.
        let unmoved = process.memory.last().is_some_and(|it| {
            it.resident.abs_diff(last.pages.resident) <= (256 << 10).max(it.resident / 100)
        });
        let time = if unmoved { model.end_of(process).max(last.time) } else { last.time };
        let mut all =
            Self { total: grown(|it| it.resident), pages: last.pages, time, ..Self::default() };
        (all.files, all.shared, all.thread_stacks) =
            (grown(|it| it.file), grown(|it| it.shared), grown(|it| it.stacks));
        let (mut heap, mut unknown, mut nameless) =
            (grown(|it| it.heap), grown(|it| it.unknown), 0);
        for backing in BACKINGS {
            let mut by_stack: FxHashMap<_, i64> = FxHashMap::default();
            for step in process
                .layer_totals(Layer::Resident(backing))
                .history
                .iter()
                .filter(|it| it.time > since)
            {
                let sum = by_stack.entry(step.owner.1).or_default();
                *sum = sum.saturating_add(step.bytes);
            }
            for (stack, bytes) in by_stack {
                let part = match Maker::of(&model.stacks.places(stack), backing) {
                    _ if backing == Backing::File => &mut all.files,
                    Maker::Allocator => &mut heap,
                    Maker::Threads => &mut all.thread_stacks,
                    Maker::Program | Maker::Runtime => &mut all.anonymous,
                    Maker::Unknown => &mut nameless,
                };
                *part = part.saturating_add(bytes).clamp(-(1 << 56), 1 << 56);
            }
        }
        let mut statics = grown(|it| it.statics);
        if may_be_heap(model, process, nameless.unsigned_abs()) {
            heap += std::mem::take(&mut nameless);
        }

        if process.probed.is_empty() || process.heap_cut.is_some() {
            all.untraced_heap = heap;
        } else {
            let live = signed(process.heap.live_at(time)) - signed(process.heap.live_at(since));
            // Blocks that no known mapping of the allocator's has room for lie in one from before, or
            // in one whose maker is unknown.
            let older = [&mut unknown, &mut statics].into_iter().filter(|_| !from_nothing);
            for older in older.chain([&mut nameless]) {
                let taken = (live - heap).clamp(0, (*older).max(0));
                (heap, *older) = (heap + taken, *older - taken);
            }
            // A block is resident only where it has been touched.
            all.live_heap = live.clamp(0, heap.max(0));
            all.allocator = heap - all.live_heap;
        }
        all.anonymous += statics + nameless;
        all.unexplained = all.total - all.parts().iter().map(|part| part.2).sum::<i64>();
        Some(all)
    }

    /// Each with its JSON key and its words.
    pub fn parts(&self) -> [(&'static str, &'static str, i64); 8] {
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
    }
}

/// Whether the kernel's mark of the most that was resident was set within the window.
pub fn mark_is_ours(process: &Process) -> bool {
    let marks = process.readings.first().zip(process.readings.last());
    marks.is_some_and(|(first, last)| process.origin == Origin::Executed || last.peak > first.peak)
}

/// The most that was seen to be resident in the window.
pub fn peak_resident(process: &Process) -> Option<u64> {
    let mark = process.readings.last().filter(|_| mark_is_ours(process));
    process.memory.iter().map(|it| it.resident).chain(mark.map(|it| it.peak)).max()
}

/// The readings of the cgroup that the process was last in.
pub fn group_readings(process: &Process) -> Vec<(&Reading, Group)> {
    let mut all: Vec<_> = process.readings.iter().filter_map(|it| Some((it, it.group?))).collect();
    let moved = all.iter().rposition(|it| all.last().is_some_and(|last| last.1.id != it.1.id));
    all.split_off(moved.map_or(0, |at| at + 1))
}

/// How long until its cgroup is at its limit with nothing left to take back, at the rate of the
/// later half of the window. `None` unless it grew through both of the last quarters.
pub fn time_left(process: &Process) -> Option<Nanos> {
    let readings = group_readings(process);
    let firm = readings
        .iter()
        .map(|(reading, group)| (reading.time, group.usage.saturating_sub(group.file)));
    let ((start, _), (end, now)) = (firm.clone().next()?, firm.clone().next_back()?);
    let span = end.checked_sub(start).filter(|&span| span >= SECOND)?;
    let [half, later] = [2, 3]
        .map(|quarter| firm.clone().take_while(|it| it.0 <= start + span / 4 * quarter).last());
    let ((then, before), (_, between)) = (half?, later?);
    let grown =
        now.checked_sub(before).filter(|&it| it >= 1 << 20 && before < between && between < now)?;
    let room = readings.last()?.1.limit?.saturating_sub(now);
    Some((room as f64 / grown as f64 * end.saturating_sub(then) as f64) as Nanos)
}
