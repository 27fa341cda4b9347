//! Sums a survey by process, thread or stack.

use rustc_hash::FxHashMap;
use tracer_format::ids::{ProcessId, SECOND, ThreadId};

use super::survey::{SECONDS, Survey};

/// Growth is taken over this many seconds.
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
pub enum Key {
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
    /// A part of a row's name, or of any frame of its stack.
    pub filter: String,
}

pub struct Row {
    pub key: Key,
    pub process: ProcessId,
    pub name: String,
    pub estimated: bool,
    /// Its live bytes now, a second ago, and so on.
    pub levels: [i64; SECONDS + 1],
    /// In bytes a second.
    pub growth: f64,
    pub rate: f64,
}

pub fn rows(survey: &Survey, scope: &Scope, order: Order) -> Vec<Row> {
    let mut rows: FxHashMap<Key, Row> = FxHashMap::default();
    let blank = |key, process| Row {
        key,
        process,
        name: String::new(),
        estimated: false,
        levels: [0; _],
        growth: 0.0,
        rate: 0.0,
    };
    if scope.level == Level::Processes {
        rows.extend(
            survey.processes.keys().map(|&id| (Key::Process(id), blank(Key::Process(id), id))),
        );
    }
    // The heap of a process that has ended is gone, unless there is nothing else to see.
    let all_ended = survey.processes.values().all(|it| it.ended);
    for cell in &survey.cells {
        let subject = &survey.processes[&cell.process];
        let listed = all_ended || !subject.ended || scope.level == Level::Processes;
        if !scope.process.map_or(listed, |it| it == cell.process)
            || scope.thread.is_some_and(|it| it != cell.thread)
        {
            continue;
        }
        let key = match scope.level {
            Level::Processes => Key::Process(cell.process),
            Level::Threads => Key::Thread(cell.thread),
            Level::Stacks => Key::Stack(cell.stack),
        };
        let row = rows.entry(key).or_insert_with(|| blank(key, cell.process));
        row.estimated |= subject.sampled;
        row.rate += cell.rate;
        row.levels[0] = row.levels[0].saturating_add_unsigned(cell.live);
        cell.changes.iter().for_each(|&(age, bytes)| {
            row.levels[age + 1] = row.levels[age + 1].saturating_sub(bytes)
        });
    }
    let (filter, span) = (
        scope.filter.to_lowercase(),
        (survey.now as f64 / SECOND as f64).clamp(1.0, GROWTH_SPAN as f64),
    );
    let matches = |text: &str| filter.is_empty() || text.to_lowercase().contains(&filter);
    let finished = rows.into_values().filter_map(|mut row| {
        for age in 1..=SECONDS {
            row.levels[age] = row.levels[age].saturating_add(row.levels[age - 1]);
        }
        row.growth = row.levels[0].saturating_sub(row.levels[GROWTH_SPAN]) as f64 / span;
        row.name = match row.key {
            Key::Process(id) => survey.processes[&id].label.clone(),
            Key::Thread(id) => survey.threads[&id].clone(),
            Key::Stack(at) => survey.stacks[at].frames[survey.stacks[at].head].to_string(),
        };
        let in_stack = match row.key {
            Key::Stack(at) => survey.stacks[at].frames.iter().any(|it| matches(it)),
            _ => false,
        };
        (in_stack || matches(&row.name)).then_some(row)
    });
    let figure = |row: &Row| match order {
        Order::Live => row.levels[0] as f64,
        Order::Growth => row.growth,
        Order::Rate => row.rate,
    };
    let ended = |row: &Row| scope.level == Level::Processes && survey.processes[&row.process].ended;
    let mut rows: Vec<_> = finished.collect();
    rows.sort_by(|a, b| {
        ended(a).cmp(&ended(b)).then(figure(b).total_cmp(&figure(a))).then(a.key.cmp(&b.key))
    });
    rows
}
