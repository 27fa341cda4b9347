//! Builds the table's rows by summing a snapshot by process, thread or stack.

use rustc_hash::FxHashMap;
use tracer_format::ids::{ProcessId, SECOND, ThreadId};

use super::snapshot::{HISTORY_SECONDS, Snapshot};

/// Growth is averaged over this many seconds.
const GROWTH_SPAN: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    #[default]
    Processes,
    Threads,
    Stacks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Live,
    Growth,
    Rate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum RowKey {
    Process(ProcessId),
    Thread(ThreadId),
    Stack(usize),
}

/// Which rows are shown.
#[derive(Clone, Default)]
pub struct Scope {
    pub level: Level,
    pub process: Option<ProcessId>,
    pub thread: Option<ThreadId>,
    /// Text that must occur in a row's name, or in any frame of its stack.
    pub filter: String,
}

pub struct Row {
    pub key: RowKey,
    pub process: ProcessId,
    pub name: String,
    pub estimated: bool,
    /// The live bytes now, one second ago, and so on.
    pub live_history: [i64; HISTORY_SECONDS + 1],
    /// The change in live bytes per second.
    pub growth: f64,
    /// Bytes allocated per second.
    pub rate: f64,
}

pub fn rows(snapshot: &Snapshot, scope: &Scope, order: Order) -> Vec<Row> {
    let mut rows: FxHashMap<RowKey, Row> = FxHashMap::default();
    let blank = |key, process| Row {
        key,
        process,
        name: String::new(),
        estimated: false,
        live_history: [0; _],
        growth: 0.0,
        rate: 0.0,
    };
    if scope.level == Level::Processes {
        rows.extend(
            snapshot
                .processes
                .keys()
                .map(|&id| (RowKey::Process(id), blank(RowKey::Process(id), id))),
        );
    }
    // Threads and stacks of ended processes are hidden, unless every process has ended.
    let all_ended = snapshot.processes.values().all(|process| process.ended);
    for usage in &snapshot.usages {
        let process = &snapshot.processes[&usage.process];
        let listed = all_ended || !process.ended || scope.level == Level::Processes;
        if !scope.process.map_or(listed, |id| id == usage.process)
            || scope.thread.is_some_and(|id| id != usage.thread)
        {
            continue;
        }
        let key = match scope.level {
            Level::Processes => RowKey::Process(usage.process),
            Level::Threads => RowKey::Thread(usage.thread),
            Level::Stacks => RowKey::Stack(usage.stack),
        };
        let row = rows.entry(key).or_insert_with(|| blank(key, usage.process));
        row.estimated |= process.sampled;
        row.rate += usage.rate;
        row.live_history[0] = row.live_history[0].saturating_add_unsigned(usage.live);
        for change in &usage.changes {
            let earlier = &mut row.live_history[change.seconds_ago + 1];
            *earlier = earlier.saturating_sub(change.bytes);
        }
    }
    let (filter, span) = (
        scope.filter.to_lowercase(),
        (snapshot.now as f64 / SECOND as f64).clamp(1.0, GROWTH_SPAN as f64),
    );
    let matches = |text: &str| filter.is_empty() || text.to_lowercase().contains(&filter);
    let finished = rows.into_values().filter_map(|mut row| {
        for age in 1..=HISTORY_SECONDS {
            row.live_history[age] = row.live_history[age].saturating_add(row.live_history[age - 1]);
        }
        row.growth =
            row.live_history[0].saturating_sub(row.live_history[GROWTH_SPAN]) as f64 / span;
        row.name = match row.key {
            RowKey::Process(id) => snapshot.processes[&id].label.clone(),
            RowKey::Thread(id) => snapshot.threads[&id].clone(),
            RowKey::Stack(at) => snapshot.stacks[at].frames[snapshot.stacks[at].head].to_string(),
        };
        let in_stack = match row.key {
            RowKey::Stack(at) => snapshot.stacks[at]
                .full_frames
                .iter()
                .chain(&snapshot.stacks[at].frames)
                .any(|frame| matches(frame)),
            _ => false,
        };
        (in_stack || matches(&row.name)).then_some(row)
    });
    let sort_value = |row: &Row| match order {
        Order::Live => row.live_history[0] as f64,
        Order::Growth => row.growth,
        Order::Rate => row.rate,
    };
    let ended =
        |row: &Row| scope.level == Level::Processes && snapshot.processes[&row.process].ended;
    let mut rows: Vec<_> = finished.collect();
    rows.sort_by(|a, b| {
        ended(a)
            .cmp(&ended(b))
            .then(sort_value(b).total_cmp(&sort_value(a)))
            .then(a.key.cmp(&b.key))
    });
    rows
}
