//! The sentence that says what was found. Nothing here decides anything.

mod advice;
mod languages;

use tracer_format::{
    amount::{Amount, about},
    ids::Nanos,
    names,
    recording::Allocator,
    units::{count, counted, duration, size},
};

use self::advice::next_step;
use super::{
    conclusion::{
        Conclusion, Diagnosis, KernelUse, Kind, NoGrowth, NoGrowthReason, Retention, Sensitivity,
    },
    evidence::{Attribution, Proved},
};
use crate::{
    describe::{describe_blind_spot, describe_data_gap},
    languages::LanguageRuntime,
};

const MAX_THREAD_NAMES: usize = 3;

/// The facts about the trace that sentences mention.
#[derive(Default)]
pub struct Context<'a> {
    /// What an inspection has proved about the conclusion's blocks.
    pub proved: Proved<'a>,
    pub is_snapshot: bool,
    /// An inspection was due, but was left out.
    pub was_not_inspected: bool,
    /// The process's heap was sampled.
    pub sampled: bool,
    /// The largest sampling mean that was in force.
    pub mean: f64,
    pub heap_window: Nanos,
    /// The report ends at `--until`, before the end of the recording.
    pub recording_continues: bool,
    pub runtime: Option<LanguageRuntime>,
    pub pid: u32,
    /// Why the stacks lack the frames of the runtime's language.
    pub missing_frames: Option<String>,
}

pub struct Sentences {
    pub summary: String,
    pub next: String,
}

pub fn sentences(conclusion: &Conclusion, from: &Attribution, context: &Context) -> Sentences {
    let diagnosis = &conclusion.diagnosis;
    let mut next = languages::next_step(diagnosis, from, context)
        .unwrap_or_else(|| next_step(diagnosis, from, context));
    if conclusion.pool_saw_no_release {
        next += " No block at all was seen to go back, so check FREE and its ptr= in --pool first.";
    }
    let mut summary = summary(conclusion, from, context);
    if conclusion.diagnosis.kind() != Kind::Leak {
        summary += &proof(&context.proved, from.amount.bytes, context.sampled);
    }
    if let Some(origin) = from.likely_origin {
        summary +=
            &format!(" In the trace, blocks of that size came from {}.", origin.short_name());
    }
    if let Diagnosis::NoGrowth(no_growth) = &conclusion.diagnosis {
        summary += &match no_growth.sensitivity {
            Sensitivity::AnyBlock => " A leak of one block would have been seen.".into(),
            Sensitivity::Bytes(bytes) => {
                format!(" A leak of more than {} would have been seen.", size(bytes))
            }
            Sensitivity::PerSecond(bytes) => {
                format!(" A steady leak of {} a second would have been seen.", size(bytes))
            }
        };
    }
    Sentences { summary, next }
}

/// A sentence on how much of the blocks is lost and what holds the rest, or nothing if that is unknown.
fn proof(
    &Proved { lost_bytes, held_bytes, holder }: &Proved,
    all_bytes: u64,
    sampled: bool,
) -> String {
    let bytes = |bytes| format!("{}{}", about(sampled), size(bytes));
    match (lost_bytes, holder) {
        (0, None) => String::new(),
        (_, None) if lost_bytes >= all_bytes => " All of it is unreachable.".into(),
        (_, None) => format!(" Of that, {} is unreachable.", bytes(lost_bytes)),
        (0, Some(held)) if held.bytes == held_bytes && held_bytes >= all_bytes => {
            format!(" It is held by {}.", names::of_type(held.root))
        }
        (0, Some(held)) => {
            format!(" Of that, {} is held by {}.", bytes(held.bytes), names::of_type(held.root))
        }
        (_, Some(held)) => format!(
            " Of that, {} is unreachable, and {} is held by {}.",
            bytes(lost_bytes),
            bytes(held.bytes),
            names::of_type(held.root)
        ),
    }
}

fn summary(conclusion: &Conclusion, from: &Attribution, context: &Context) -> String {
    let (held, share, rate) =
        (blocks(from.amount, from.sampled.then_some(context.mean)), share(from), rate(from));
    let (bytes, window) = (size(from.amount.bytes), duration(context.heap_window));
    // A recording has the bytes of each moment, but the number of blocks only for its end.
    let estimate = format!("{}{bytes}", about(from.sampled));
    let pool = from.pool.unwrap_or_default();
    let of_pool = from.pool.map(|name| format!(" of the pool {name}")).unwrap_or_default();
    let stack_sizes = |resident: u64| {
        format!("{bytes} of address space, of which {} is resident, {share}", size(resident))
    };
    match &conclusion.diagnosis {
        Diagnosis::RecordingCut { time, live } => format!(
            "The recording is cut after {}, so the {} live at that point may have been freed later.",
            duration(*time),
            size(*live)
        ),
        Diagnosis::HeapNotSeen(blind_spot) => format!("{}.", describe_blind_spot(blind_spot)),
        Diagnosis::Incomplete(gap) => {
            format!("No growth was seen, but {}.", describe_data_gap(*gap))
        }
        Diagnosis::NoGrowth(no_growth) => no_growth_summary(no_growth, context),
        Diagnosis::BlocksGrowing => {
            let what = from.pool.map_or("The heap".into(), |_| format!("What is out{of_pool}"));
            format!("{what} grew by {held} in {window}{rate}, {share}.")
        }
        Diagnosis::BlocksFilling { rise } => format!(
            "It keeps writing to new pages of {estimate} in large blocks, {share}. That was {} more in the second half of {window}.",
            size(*rise)
        ),
        Diagnosis::OlderBlocksFilling { holder } => format!(
            "It keeps writing to new pages of blocks that are older than the trace: {} more in {window}{}.",
            size(conclusion.bytes),
            holder
                .as_ref()
                .map(|it| format!(". Most of the heap is held by {}", names::of_type(it)))
                .unwrap_or_default()
        ),
        Diagnosis::GrewUntilExit { life, per_second } => format!(
            "The heap grew by {estimate} in {}, at {} a second, {share}. That was freed only as the process ended.",
            duration(*life),
            size(*per_second)
        ),
        Diagnosis::AllocatorGrowing => format!(
            "It was too busy for probes, but its allocator keeps taking memory{rate}: {bytes}, {share}."
        ),
        Diagnosis::Outlived { .. } => {
            let threads = match from.thread_count {
                1 => format!("thread {}", from.top_thread),
                many if from.sampled => format!("at least {} exited threads", count(many)),
                many => format!("{} exited threads", count(many)),
            };
            format!("{held}{of_pool} outlived {threads}, {share}.")
        }
        Diagnosis::UnfreedAtExit => format!("It exited without freeing {held}{of_pool}, {share}."),
        Diagnosis::TooFewSamples => format!(
            "It exited without freeing {held}{of_pool}, {share}, but too few were sampled to tell a leak from its constants."
        ),
        Diagnosis::ExitedUninspected => {
            format!("It exited with {held} live, {share}, and its heap was not inspected.")
        }
        Diagnosis::LateStep => format!(
            "{held}{of_pool} came late and stayed live, {share}, in too few steps to show a trend."
        ),
        Diagnosis::WindowTooShort => format!(
            "{held}{of_pool} stayed live, {share}, but {window} is too short to show a trend."
        ),
        Diagnosis::PossibleTurnover { process_growth } => format!(
            "{held} stayed live, {share}, but the process grew by {}, so they may only have replaced older blocks.",
            size(*process_growth)
        ),
        Diagnosis::Leaked => match &from.test {
            Some(test) => format!("The test {test} lost {held}, {share}."),
            None => format!("Nothing points to {held} any more, {share}."),
        },
        Diagnosis::LeakedUntraced => format!(
            "Nothing points to {} any more{}, {} of it in {}.",
            blocks(from.amount, None),
            if context.is_snapshot { "" } else { ", apart from the traced blocks" },
            percentage(from.function_bytes, from.amount.bytes),
            from.function
        ),
        Diagnosis::Retained { in_use, holder, held } => format!(
            "Of the {} in use, {} is reachable, and {} ({}) is held by {}.",
            size(*in_use),
            percentage(conclusion.bytes, *in_use),
            size(*held),
            percentage(*held, *in_use),
            names::of_type(holder)
        ),
        Diagnosis::AllLeaksSuppressed => "Every lost block is suppressed.".into(),
        Diagnosis::NotInspected { reason } => format!("Its blocks are not known: {reason}."),
        Diagnosis::PoolSizesAreAddresses { pool } => format!(
            "The sizes that {pool} was given look like addresses, so its figures mean nothing."
        ),
        Diagnosis::Stranded => format!(
            "{held} are stranded in the pool {pool}: {} threads ({}) released them, {share}, and exited.",
            count(from.thread_count),
            Vec::from_iter(from.thread_names.iter().copied().take(MAX_THREAD_NAMES)).join(", ")
        ),
        Diagnosis::PoolCacheGrowing => format!(
            "The pool {pool} keeps growing{rate}: {bytes} that were released into it are unused, most of them by {}, {share}.",
            from.top_thread
        ),
        Diagnosis::MappingsGrowing { resident, purpose: purpose @ Some(_) } => format!(
            "{} grew to {}{rate}{}.",
            languages::subject(*purpose, context),
            resident.map_or(bytes, |it| format!("{} of resident memory", size(it))),
            languages::origin(*purpose, from, context)
        ),
        Diagnosis::MappingsGrowing { resident, .. } => format!(
            "Its own mappings keep growing{rate}: {bytes} in {} are mapped, {share}{}.",
            counted(from.amount.blocks, "piece"),
            resident
                .map(|it| format!(", and {} of that is resident", size(it)))
                .unwrap_or_default()
        ),
        Diagnosis::MappedUntilExit { life, per_second, purpose } => format!(
            "{} grew to {bytes} in {}, at {} a second{}. That was freed only as the process ended.",
            languages::subject(*purpose, context),
            duration(*life),
            size(*per_second),
            languages::origin(*purpose, from, context)
        ),
        Diagnosis::MayBeGarbage => format!(
            "Its garbage-collected heap grew to {}, but {window} is too short to tell a leak from garbage that is not collected yet.",
            size(conclusion.bytes)
        ),
        Diagnosis::UnjoinedThreads { threads, resident } => format!(
            "The stacks of {} threads that exited and were never joined take {}.",
            count(*threads),
            stack_sizes(*resident)
        ),
        Diagnosis::ThreadsAccumulating { resident } => format!(
            "Threads keep being started and do not end: {} stacks take {}.",
            count(from.amount.blocks),
            stack_sizes(*resident)
        ),
        Diagnosis::AllocatorRetention(retention) => {
            retention_summary(retention, conclusion.bytes, context)
        }
        Diagnosis::SharedMemoryGrowing { per_second } => format!(
            "Its cgroup's tmpfs files and shared memory grew by {}, at {} a second, outside its resident memory.",
            size(conclusion.bytes),
            size(*per_second)
        ),
        Diagnosis::KernelMemoryGrowing { used_for, per_second } => format!(
            "Its cgroup grew by {} of {}, at {} a second, outside its resident memory.",
            size(conclusion.bytes),
            match used_for {
                KernelUse::NegativeDentries =>
                    "the kernel's cache of missing file names (negative dentries)",
                KernelUse::Sockets => "socket buffers or pipe buffers",
                KernelUse::Other => "the kernel's own memory",
            },
            size(*per_second)
        ),
        Diagnosis::CopyOnWrite { inherited } => format!(
            "It has copied {} of the {} that it shared after a fork, by writing to those pages. Its resident size does not show that.",
            size(conclusion.bytes),
            size(*inherited)
        ),
        Diagnosis::LazilyFreed => format!(
            "Resident memory grows, but {} of it is pages that were given up with MADV_FREE, which the kernel takes back when it needs them.",
            size(conclusion.bytes)
        ),
        Diagnosis::UnexplainedGrowth { resident_growth } => format!(
            "Resident memory grew by {}, and no block or growing mapping explains {} of that.",
            size(*resident_growth),
            size(conclusion.bytes)
        ),
        Diagnosis::GrowthBeyondHeap { resident_growth, heap } => format!(
            "Resident memory grew by {} while only {} of heap stayed live.",
            size(*resident_growth),
            size(*heap)
        ),
    }
}

fn no_growth_summary(no_growth: &NoGrowth, context: &Context) -> String {
    let held = blocks(no_growth.live, context.sampled.then_some(context.mean));
    let mut summary = match no_growth.reason {
        NoGrowthReason::AllSuppressed => {
            "Every block that the program still holds is suppressed".into()
        }
        NoGrowthReason::AllSamplesFreed { upper_bound } => format!(
            "Every sampled block of the program was freed, so under {} is live",
            size(upper_bound)
        ),
        NoGrowthReason::AllFreed => "Every block that the program allocated was freed".into(),
        NoGrowthReason::ReleasedByExec => {
            format!("It called exec, which released the {held} that it held")
        }
        NoGrowthReason::Turnover { process_growth } => format!(
            "It grew by only {}, so the {held} that are live took the place of older blocks",
            size(process_growth)
        ),
        NoGrowthReason::LevelAtExit => {
            format!("Nothing was still growing when it exited, with {held} live")
        }
        NoGrowthReason::ReachableAtExit => format!("It exited with {held} live, and lost none"),
        NoGrowthReason::ResidentLevel { has_own_heap: false } => {
            "It worked without allocating, and its resident memory stayed level".into()
        }
        NoGrowthReason::ResidentLevel { has_own_heap: true } => {
            "Go's heap cannot be seen, but its resident memory stayed level".into()
        }
        NoGrowthReason::LevelledOff => {
            format!("The heap levelled off, with {held} live at the end")
        }
    };
    for (bytes, origin) in [
        (no_growth.outlived, "from threads that have exited"),
        (no_growth.stranded, "left in pools by threads that have exited"),
    ] {
        if bytes > 0 {
            summary += &format!("; the {} {origin} did not pile up", size(bytes));
        }
    }
    summary + "."
}

fn retention_summary(retention: &Retention, retained: u64, context: &Context) -> String {
    let known = retention.allocator.filter(|&allocator| allocator != Allocator::Custom);
    let mut summary = format!(
        "{} keeps {} resident beside the {}{} that are live",
        known.map_or("The allocator", Allocator::name),
        size(retained),
        about(context.sampled),
        size(retention.live)
    );
    if let Some(heaps) = retention.arena_heaps {
        summary += &format!(", in {} heaps of its threads' arenas", count(heaps));
    }
    if let Some(bytes) = retention.huge_pages {
        summary += &format!(", and {} of its memory is in huge pages", size(bytes));
    }
    summary + "."
}

/// The size and the number of some blocks. An estimate, which has a sampling `mean`, comes with its
/// interval unless that is within a tenth of it.
fn blocks(amount: Amount, mean: Option<f64>) -> String {
    let (about, margin) = (about(mean.is_some()), amount.bytes / 10);
    let interval = mean.map(|mean| amount.interval(mean));
    let wide =
        interval.filter(|&(low, high)| amount.bytes - low > margin || high - amount.bytes > margin);
    let interval =
        wide.map(|(low, high)| format!(" ({} to {})", size(low), size(high))).unwrap_or_default();
    format!("{about}{}{interval} in {about}{}", size(amount.bytes), counted(amount.blocks, "block"))
}

/// As in "80% from parse".
fn share(from: &Attribution) -> String {
    format!("{} from {}", percentage(from.function_bytes, from.amount.bytes), from.function)
}

/// As in "80%", or "all".
fn percentage(part: u64, whole: u64) -> String {
    if part == whole {
        return "all".into();
    }
    format!("{}%", u128::from(part) * 100 / u128::from(whole.max(1)))
}

/// A clause with the growth rate, or nothing if the amount does not grow.
fn rate(from: &Attribution) -> String {
    match from.per_second {
        Some(bytes @ 1..) => format!(", at {} a second", size(bytes as u64)),
        _ => String::new(),
    }
}
