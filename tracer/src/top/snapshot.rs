//! Copies everything that the screen can show out of the model, so that it can be browsed while
//! paused.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_analysis::{Assessment, suppress::Suppression};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND, StackId, ThreadId},
    model::{Model, Owner, Place, Process, thread_group_name},
};

/// How many seconds of history are kept.
pub const HISTORY_SECONDS: usize = 30;
/// The allocation rate is averaged over this many snapshots.
const RATE_SPAN: usize = 5;
/// Computing a verdict is slow, so only the largest processes get one.
const MAX_VERDICTS: usize = 20;

/// The blocks that one thread allocated from one stack.
pub struct Usage {
    pub process: ProcessId,
    pub thread: ThreadId,
    /// An index into [`Snapshot::stacks`].
    pub stack: usize,
    pub live: u64,
    /// Bytes allocated per second.
    pub rate: f64,
    pub changes: Vec<Change>,
}

/// A recent change in live bytes.
pub struct Change {
    pub seconds_ago: usize,
    pub bytes: i64,
}

pub struct ProcessSummary {
    pub label: String,
    /// The verdict and caveats, shown below the table.
    pub details: String,
    /// Its heap is traced, so its figures are known.
    pub is_traced: bool,
    pub sampled: bool,
    pub ended: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Stack {
    /// From the innermost outwards.
    pub frames: Vec<Arc<str>>,
    /// The same with their full names.
    pub full_frames: Vec<Arc<str>>,
    /// The index of the innermost frame that belongs to the program.
    pub head: usize,
}

#[derive(Default)]
pub struct Snapshot {
    pub now: Nanos,
    pub lost: u64,
    pub resident: u64,
    pub processes: FxHashMap<ProcessId, ProcessSummary>,
    pub threads: FxHashMap<ThreadId, String>,
    pub stacks: Vec<Arc<Stack>>,
    pub usages: Vec<Usage>,
}

/// The total bytes that each thread and stack had allocated at one time.
#[derive(Default)]
struct Totals {
    time: Nanos,
    allocated: FxHashMap<Owner, u64>,
}

/// Takes snapshots, and keeps the state that they share.
#[derive(Default)]
pub struct Snapshotter {
    /// The totals at the last [`RATE_SPAN`] snapshots.
    earlier: VecDeque<Totals>,
    frames: FxHashSet<Arc<str>>,
    stacks: Vec<Arc<Stack>>,
    by_id: FxHashMap<StackId, usize>,
    /// Stacks with the same text share an index.
    by_frames: FxHashMap<Arc<Stack>, usize>,
}

impl Snapshotter {
    pub fn take(&mut self, model: &Model, suppressions: &[Suppression], grouped: bool) -> Snapshot {
        let mut snapshot =
            Snapshot { now: model.now, lost: model.losses.events(), ..Snapshot::default() };
        let Totals { time: then, allocated: before } = match self.earlier.len() < RATE_SPAN {
            true => Totals::default(),
            false => self.earlier.pop_front().unwrap_or_default(),
        };
        let (mut allocated, seconds) =
            (FxHashMap::default(), model.now.saturating_sub(then).max(1) as f64 / SECOND as f64);
        let mut processes: Vec<_> = model.processes().collect();
        processes.sort_by_key(|process| {
            (process.ended.is_some(), std::cmp::Reverse(process.heap.live_bytes))
        });
        for (rank, process) in processes.into_iter().enumerate() {
            let resident = process.memory.last().map_or(0, |memory| memory.resident);
            if process.ended.is_none() {
                snapshot.resident = snapshot.resident.saturating_add(resident);
            }
            let verdict =
                (rank < MAX_VERDICTS).then(|| Assessment::of(model, process, suppressions));
            snapshot.processes.insert(process.id, summarize(model, process, verdict));
            let mut groups: FxHashMap<&str, Vec<ThreadId>> = FxHashMap::default();
            for thread in model.threads(process).filter(|_| grouped) {
                groups.entry(thread_group_name(&thread.name)).or_default().push(thread.id);
            }
            let mut changes: FxHashMap<Owner, Vec<_>> = FxHashMap::default();
            for step in process.heap.history.iter().rev() {
                let seconds_ago = (model.now.saturating_sub(step.time) / SECOND) as usize;
                if seconds_ago >= HISTORY_SECONDS {
                    break;
                }
                changes
                    .entry(step.owner)
                    .or_default()
                    .push(Change { seconds_ago, bytes: step.bytes });
            }
            for (&owner, totals) in &process.heap.sites {
                allocated.insert(owner, totals.allocated.bytes);
                let new =
                    totals.allocated.bytes.saturating_sub(before.get(&owner).copied().unwrap_or(0));
                let (live, changes) =
                    (totals.live().bytes, changes.remove(&owner).unwrap_or_default());
                if live == 0 && new == 0 && changes.is_empty() {
                    continue;
                }
                let (thread, stack) = owner;
                let thread = groups
                    .get(thread_group_name(&model.thread(thread).name))
                    .map_or(thread, |group| group[0]);
                snapshot.threads.entry(thread).or_insert_with(|| {
                    let thread = model.thread(thread);
                    match groups.get(thread_group_name(&thread.name)).map(Vec::len) {
                        Some(count @ 2..) => {
                            format!("{}* ({count} threads)", thread_group_name(&thread.name))
                        }
                        _ => thread.label() + if thread.exited() { ", exited" } else { "" },
                    }
                });
                let (stack, rate) = (self.stack(model, stack), new as f64 / seconds);
                snapshot.usages.push(Usage {
                    process: process.id,
                    thread,
                    stack,
                    live,
                    rate,
                    changes,
                });
            }
        }
        self.earlier.push_back(Totals { time: model.now, allocated });
        Snapshot { stacks: self.stacks.clone(), ..snapshot }
    }

    fn stack(&mut self, model: &Model, id: StackId) -> usize {
        if let Some(&known) = self.by_id.get(&id) {
            return known;
        }
        let places = model.stacks.places(id);
        let frames = places.iter().rev().map(|place| self.frame(place.located())).collect();
        let full = |place: &&Place| place.located().replacen(&*place.short_name(), &place.name, 1);
        let full_frames = places.iter().rev().map(|place| self.frame(full(place))).collect();
        let stack = Arc::new(Stack {
            frames,
            full_frames,
            head: places
                .len()
                .saturating_sub(tracer_analysis::innermost_program_frame(&places) + 1),
        });
        let number = *self.by_frames.entry(stack).or_insert_with_key(|stack| {
            self.stacks.push(stack.clone());
            self.stacks.len() - 1
        });
        *self.by_id.entry(id).or_insert(number)
    }

    fn frame(&mut self, text: String) -> Arc<str> {
        self.frames.get(&text[..]).cloned().unwrap_or_else(|| {
            let text: Arc<str> = text.into();
            self.frames.insert(text.clone());
            text
        })
    }
}

fn summarize(model: &Model, process: &Process, assessment: Option<Assessment>) -> ProcessSummary {
    let verdict = assessment.as_ref().map(Assessment::verdict);
    let mut sentences: Vec<_> = verdict
        .map(|verdict| format!("{}: {}", verdict.kind.name(), verdict.summary))
        .into_iter()
        .collect();
    sentences.extend(
        process.ended.map(|_| format!("It {}.", tracer_analysis::describe_ending(model, process))),
    );
    sentences.extend(
        process
            .caveats
            .iter()
            .map(|caveat| format!("Note: {}.", tracer_analysis::describe_caveat(caveat))),
    );
    let container = process.container_label().map(|name| format!(" in {name}")).unwrap_or_default();
    let (sampled, ended) = (process.is_sampled(), process.ended.is_some());
    let label = format!("{}{container}{}", process.label(), if ended { ", ended" } else { "" });
    let is_traced = tracer_analysis::View::Live.why_unknown(model, process, None).is_none();
    ProcessSummary { label, details: sentences.join(" "), is_traced, sampled, ended }
}
