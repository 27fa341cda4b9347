//! Takes from the model all that the screen can show, so that it can be browsed while paused.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_analysis::{Assessment, suppress::Suppression};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND, StackId, ThreadId},
    model::{Model, Owner, Place, Process, stem},
};

/// How many seconds of history are kept.
pub const SECONDS: usize = 30;
/// A rate is taken over this many surveys.
const RATE_SPAN: usize = 5;
/// A verdict takes time, so only the largest processes get one.
const MAX_VERDICTS: usize = 20;

/// The blocks of one thread from one stack.
pub struct Cell {
    pub process: ProcessId,
    pub thread: ThreadId,
    /// An index into the stacks.
    pub stack: usize,
    pub live: u64,
    /// The bytes that it allocates in a second.
    pub rate: f64,
    /// How many seconds ago its live bytes changed, and by how much.
    pub changes: Vec<(usize, i64)>,
}

pub struct Subject {
    pub label: String,
    pub about: String,
    pub sampled: bool,
    pub ended: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Stack {
    /// From the innermost outwards.
    pub frames: Vec<Arc<str>>,
    /// The program's innermost.
    pub head: usize,
}

#[derive(Default)]
pub struct Survey {
    pub now: Nanos,
    pub lost: u64,
    pub resident: u64,
    pub processes: FxHashMap<ProcessId, Subject>,
    pub threads: FxHashMap<ThreadId, String>,
    pub stacks: Vec<Arc<Stack>>,
    pub cells: Vec<Cell>,
}

/// What is remembered from one survey to the next.
#[derive(Default)]
pub struct Surveyor {
    /// What each cell had allocated at the last few.
    earlier: VecDeque<(Nanos, FxHashMap<Owner, u64>)>,
    frames: FxHashSet<Arc<str>>,
    stacks: Vec<Arc<Stack>>,
    by_id: FxHashMap<StackId, usize>,
    /// Stacks that read the same are one.
    by_frames: FxHashMap<Arc<Stack>, usize>,
}

impl Surveyor {
    pub fn survey(&mut self, model: &Model, suppressions: &[Suppression], grouped: bool) -> Survey {
        let mut survey =
            Survey { now: model.now, lost: model.losses.events(), ..Survey::default() };
        let (then, before) = match self.earlier.len() < RATE_SPAN {
            true => Default::default(),
            false => self.earlier.pop_front().unwrap_or_default(),
        };
        let (mut allocated, seconds) =
            (FxHashMap::default(), model.now.saturating_sub(then).max(1) as f64 / SECOND as f64);
        let mut processes: Vec<_> = model.processes().collect();
        processes.sort_by_key(|it| (it.ended.is_some(), std::cmp::Reverse(it.heap.live_bytes)));
        for (rank, process) in processes.into_iter().enumerate() {
            let resident = process.memory.last().map_or(0, |it| it.resident);
            if process.ended.is_none() {
                survey.resident = survey.resident.saturating_add(resident);
            }
            let verdict =
                (rank < MAX_VERDICTS).then(|| Assessment::of(model, process, suppressions));
            survey.processes.insert(process.id, subject(model, process, verdict));
            let mut groups: FxHashMap<&str, Vec<ThreadId>> = FxHashMap::default();
            for thread in model.threads(process).filter(|_| grouped) {
                groups.entry(stem(&thread.name)).or_default().push(thread.id);
            }
            let mut changes: FxHashMap<Owner, Vec<_>> = FxHashMap::default();
            let recent = process
                .heap
                .history
                .iter()
                .rev()
                .map(|it| ((model.now.saturating_sub(it.time) / SECOND) as usize, it));
            for (age, step) in recent.take_while(|it| it.0 < SECONDS) {
                changes.entry(step.owner).or_default().push((age, step.bytes));
            }
            for (&owner, cell) in &process.heap.cells {
                allocated.insert(owner, cell.allocated.bytes);
                let new =
                    cell.allocated.bytes.saturating_sub(before.get(&owner).copied().unwrap_or(0));
                let (live, changes) =
                    (cell.live().bytes, changes.remove(&owner).unwrap_or_default());
                if live == 0 && new == 0 && changes.is_empty() {
                    continue;
                }
                let thread =
                    groups.get(stem(&model.thread(owner.0).name)).map_or(owner.0, |it| it[0]);
                survey.threads.entry(thread).or_insert_with(|| {
                    let it = model.thread(thread);
                    match groups.get(stem(&it.name)).map(Vec::len) {
                        Some(count @ 2..) => format!("{}* ({count} threads)", stem(&it.name)),
                        _ => it.label() + if it.exited() { ", exited" } else { "" },
                    }
                });
                let (stack, rate) = (self.stack(model, owner.1), new as f64 / seconds);
                survey.cells.push(Cell { process: process.id, thread, stack, live, rate, changes });
            }
        }
        self.earlier.push_back((model.now, allocated));
        Survey { stacks: self.stacks.clone(), ..survey }
    }

    fn stack(&mut self, model: &Model, id: StackId) -> usize {
        if let Some(&known) = self.by_id.get(&id) {
            return known;
        }
        let places = model.stacks.places(id);
        let frames = places.iter().rev().map(|place| self.frame(place)).collect();
        let stack = Arc::new(Stack {
            frames,
            head: places.len().saturating_sub(tracer_analysis::head(&places) + 1),
        });
        let number = *self.by_frames.entry(stack).or_insert_with_key(|stack| {
            self.stacks.push(stack.clone());
            self.stacks.len() - 1
        });
        *self.by_id.entry(id).or_insert(number)
    }

    fn frame(&mut self, place: &Place) -> Arc<str> {
        let text = place.located();
        self.frames.get(&text[..]).cloned().unwrap_or_else(|| {
            let text: Arc<str> = text.into();
            self.frames.insert(text.clone());
            text
        })
    }
}

fn subject(model: &Model, process: &Process, assessment: Option<Assessment>) -> Subject {
    let verdict = assessment.as_ref().map(Assessment::verdict);
    let mut about: Vec<_> =
        verdict.map(|it| format!("{}: {}", it.kind.name(), it.summary)).into_iter().collect();
    about.extend(process.ended.map(|_| format!("It {}.", tracer_analysis::ending(model, process))));
    about
        .extend(process.caveats.iter().map(|it| format!("Note: {}.", tracer_analysis::caveat(it))));
    let container = process.container_label().map(|it| format!(" in {it}")).unwrap_or_default();
    let (sampled, ended) = (process.is_sampled(), process.ended.is_some());
    let label = format!("{}{container}{}", process.label(), if ended { ", ended" } else { "" });
    Subject { label, about: about.join(" "), sampled, ended }
}
