//! Findings, ranked by the bytes that they explain. The verdict is the first.

use std::cmp::Reverse;

use super::{
    culprit::{Culprit, rank},
    runtime::{SetAside, head},
    trend, trust,
    view::{Row, Unit, View},
};
use crate::{
    amount::Amount,
    ids::{Nanos, SECOND},
    model::{Model, Place, Process},
    recording::{Fate, Limit, Memory, Origin, Sampling},
    units::{count, counted, duration, size},
};

/// A shorter window shows no trend.
const TREND_WINDOW: Nanos = SECOND;
/// Less resident growth than this is explained by stacks, page rounding and the allocator's slack.
const LEAST_UNEXPLAINED: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    NoGrowth,
    Outlived,
    HeapGrowth,
    Unknown,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoGrowth => "no-growth",
            Self::Outlived => "outlived",
            Self::HeapGrowth => "heap-growth",
            Self::Unknown => "unknown",
        }
    }
}

pub struct Finding<'a> {
    pub kind: Kind,
    pub bytes: u64,
    /// One sentence.
    pub summary: String,
    /// The stack that holds the most, from root to leaf.
    pub stack: Vec<&'a Place>,
}

impl Finding<'_> {
    fn plain(kind: Kind, bytes: u64, summary: String) -> Self {
        Self { kind, bytes, summary, stack: Vec::new() }
    }
}

pub struct Assessment<'a> {
    /// Never empty.
    pub findings: Vec<Finding<'a>>,
    pub set_aside: SetAside,
}

impl<'a> Assessment<'a> {
    pub fn of(model: &'a Model, process: &'a Process) -> Self {
        let set_aside = SetAside::find(model, process);
        let findings = Judge { model, process, set_aside: &set_aside }.findings();
        Self { findings, set_aside }
    }

    pub fn verdict(&self) -> &Finding<'a> {
        &self.findings[0]
    }
}

struct Judge<'a, 'b> {
    model: &'a Model,
    process: &'a Process,
    set_aside: &'b SetAside,
}

impl<'a> Judge<'a, '_> {
    fn findings(&self) -> Vec<Finding<'a>> {
        if let Some(reason) = self.blindness() {
            return vec![Finding::plain(Kind::Unknown, 0, reason)];
        }
        let live = self.set_aside.rest(View::Live, self.model, self.process);
        let (outlived, held): (Vec<_>, Vec<_>) =
            live.partition(|row| self.model.is_outlived(self.process, row.thread));
        let findings = [self.outlived(&outlived), self.growth(&held), self.unexplained()];
        let mut findings: Vec<_> = findings.into_iter().flatten().collect();
        findings.sort_by_key(|finding| Reverse(finding.bytes));
        if findings.is_empty() {
            findings.push(self.all_clear(total(&held)));
        }
        findings
    }

    /// Why nothing can be said, if that is so.
    fn blindness(&self) -> Option<String> {
        let Self { model, process, .. } = self;
        let hidden = process.caveats.iter().find(|it| match it.limit {
            Limit::GoHeap | Limit::NoSymbols | Limit::NotProbed(_) => true,
            Limit::ProbedLate | Limit::ProbesMoved | Limit::TooCostly(_) | Limit::EventsPartial => {
                false
            }
        });
        let silent =
            process.cells.is_empty() && model.threads(process).all(|it| it.counted.is_empty());
        Some(if model.start.sampling == Sampling::Off {
            "The heap was not traced, because of --sample off.".into()
        } else if model.is_cut() && process.fate.is_none() {
            format!(
                "The recording is cut after {}, so the {} live at that point may have been freed later.",
                duration(model.now),
                size(process.live_bytes)
            )
        } else if let Some(caveat) = hidden.filter(|it| silent || it.limit == Limit::GoHeap) {
            format!("Its heap cannot be seen: {}.", trust::caveat(caveat))
        } else if process.probed.is_empty() {
            "No allocator was found in it, so its heap was not seen; docs/allocators.md lists those that can be.".into()
        } else if silent {
            "No allocation was seen: it was idle, or it takes its memory from somewhere other than malloc.".into()
        } else {
            return None;
        })
    }

    fn outlived(&self, rows: &[Row]) -> Option<Finding<'a>> {
        let ((stack, source), amount) = (self.top(rows)?, total(rows));
        let mut threads: Vec<_> = rows.iter().map(|row| row.thread).collect();
        threads.dedup();
        let whose = match self.model.count_threads(threads.iter().copied()) {
            1 => format!("thread {}", self.model.thread(threads[0]).label()),
            many => format!("{} exited threads", count(many)),
        };
        let summary = format!("{} outlived {whose}, {source}.", self.spell(amount));
        Some(Finding { kind: Kind::Outlived, bytes: amount.bytes, summary, stack })
    }

    fn growth(&self, rows: &[Row]) -> Option<Finding<'a>> {
        if self.process.fate == Some(Fate::Replaced) {
            return None;
        }
        let window = self.window();
        let (rows, risen) = match window >= TREND_WINDOW {
            true => trend::growing(self.process, window, rows)?,
            false => (rows.to_vec(), 0),
        };
        let ((stack, source), amount) = (self.top(&rows)?, total(&rows));
        let held = self.spell(amount);
        let (kind, summary) = if window >= TREND_WINDOW {
            let grown =
                self.memory_growth(|memory| memory.anonymous).max(self.memory_growth(|it| it.data));
            // The frees of blocks from before the window go unseen, so a cache that only turns
            // over looks like growth.
            if self.process.origin == Origin::Attached && grown < risen / 4 {
                let grown = size(grown);
                let summary = format!(
                    "{held} stayed live, {source}, but the process grew by {grown}, so they may \
                     only have replaced older blocks; trace it for longer."
                );
                (Kind::Unknown, summary)
            } else {
                (
                    Kind::HeapGrowth,
                    format!("The heap grew by {held} in {}, {source}.", duration(window)),
                )
            }
        } else if matches!(self.process.fate, Some(Fate::Exited(_)))
            && self.process.heap_cut.is_none()
        {
            (Kind::HeapGrowth, format!("It exited without freeing {held}, {source}."))
        } else {
            let window = duration(window);
            (
                Kind::Unknown,
                format!("{held} stayed live, {source}, but {window} is too short to show a trend."),
            )
        };
        Some(Finding { kind, bytes: amount.bytes, summary, stack })
    }

    /// Growth that the traced heap is far too small for.
    fn unexplained(&self) -> Option<Finding<'a>> {
        let Self { model, process, .. } = *self;
        let grown = self.memory_growth(|memory| memory.anonymous);
        let dwarfs = |heap: u64| grown > LEAST_UNEXPLAINED.max(heap.saturating_mul(4));
        let peak = View::Peak.total(model, process).interval(process.mean).1;
        let lately =
            trend::most_live_since(process, process.memory.last()?.time.saturating_sub(SECOND / 4));
        let (heap, clause) = if dwarfs(peak) {
            let advice = match process.name.starts_with("python") {
                true => "Python has pools of its own, which PYTHONMALLOC=malloc turns off",
                false => "look for mmap, thread stacks or an allocator without symbols",
            };
            (peak, format!("the traced heap never passed {}: {advice}", size(peak)))
        } else if dwarfs(lately) && process.heap_cut.is_none() {
            (
                lately,
                format!(
                    "only {} stayed live: the allocator may be keeping what was freed",
                    size(lately)
                ),
            )
        } else {
            return None;
        };
        let summary = format!("Resident memory grew by {} while {clause}.", size(grown));
        Some(Finding::plain(Kind::Unknown, grown.saturating_sub(heap), summary))
    }

    fn all_clear(&self, held: Amount) -> Finding<'a> {
        let Self { model, process, .. } = self;
        let doubt = if model.last_loss.is_some_and(|loss| loss >= process.started) {
            Some("events were lost")
        } else if process.heap_cut.is_some() {
            Some("the probes were taken off early")
        } else {
            process
                .caveats
                .iter()
                .any(|it| matches!(it.limit, Limit::NotProbed(_)))
                .then_some("not all of its allocator was probed")
        };
        if let Some(doubt) = doubt {
            return Finding::plain(Kind::Unknown, 0, format!("No growth was seen, but {doubt}."));
        }
        let summary = if !held.is_empty() && process.fate == Some(Fate::Replaced) {
            format!("It called exec, which released the {} that it held.", self.spell(held))
        } else if !held.is_empty() {
            format!("The heap levelled off, with {} live at the end.", self.spell(held))
        } else if process.is_sampled() {
            let bound = size(held.interval(process.mean).1);
            format!("Every sampled block of the program was freed, so under {bound} is live.")
        } else {
            "Every block that the program allocated was freed.".into()
        };
        Finding::plain(Kind::NoGrowth, 0, summary)
    }

    fn window(&self) -> Nanos {
        self.model.heap_window(self.process)
    }

    /// The change in one of the kernel's figures while the heap was traced.
    fn memory_growth(&self, figure: fn(&Memory) -> u64) -> u64 {
        let end = self.process.started.saturating_add(self.window());
        let mut samples = self.process.memory.iter().take_while(|it| it.time <= end).map(figure);
        let first = samples.next().unwrap_or(0);
        samples.last().unwrap_or(0).saturating_sub(first)
    }

    /// The largest stack, and words for the share of the function that heads it.
    fn top(&self, rows: &[Row]) -> Option<(Vec<&'a Place>, String)> {
        let ranked = rank(self.model, rows.iter().copied(), Unit::Bytes, false);
        let function = |culprit: &Culprit<'a>| &culprit.places[head(&culprit.places)].name;
        let (top, whole) = (ranked.first()?, total(rows).bytes);
        let name = function(top);
        let share: Amount =
            ranked.iter().filter(|it| function(it) == name).map(|it| it.amount).sum();
        let source = match u128::from(share.bytes) * 100 / u128::from(whole.max(1)) {
            _ if share.bytes == whole => format!("all from {name}"),
            percent => format!("{percent}% from {name}"),
        };
        Some((top.places.clone(), source))
    }

    fn spell(&self, amount: Amount) -> String {
        let about = if self.process.is_sampled() { "~" } else { "" };
        format!("{about}{} in {about}{}", size(amount.bytes), counted(amount.blocks, "block"))
    }
}

fn total(rows: &[Row]) -> Amount {
    rows.iter().map(|row| row.amount).sum()
}
