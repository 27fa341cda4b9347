//! Merges a process's exited threads by name.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    amount::Amount,
    ids::ThreadId,
    model::{Model, Process, Thread},
    recording::{self, Record},
};

/// The exited threads that stay apart, those with the most live first, and the names that do.
const MAX_APART: usize = 16;
const MAX_NAMES: usize = 32;
const OTHER_THREADS: &str = "[other threads]";

pub fn write(
    model: &Model,
    process: &Process,
    running: &FxHashSet<ThreadId>,
    merged: &mut FxHashMap<ThreadId, ThreadId>,
    records: &mut Vec<Record>,
) {
    let (mut exited, apart): (Vec<_>, Vec<_>) =
        model.threads(process).partition(|it| it.exited() && !running.contains(&it.id));
    let mut live: FxHashMap<ThreadId, Amount> = FxHashMap::default();
    for (&(thread, _), cell) in &process.heap.cells {
        *live.entry(thread).or_default() += cell.live();
    }
    exited.sort_by_key(|it| {
        Reverse((it.count == 1, live.get(&it.id).map_or(0, |it| it.bytes), it.id))
    });
    let singles = exited.iter().take(MAX_APART).take_while(|it| it.count == 1).count();
    let mut many = exited.split_off(singles);
    // The names that were merged before keep their places.
    many.sort_by_key(|it| (it.count == 1, it.id));
    let mut by_name: BTreeMap<_, Vec<&Thread>> = BTreeMap::new();
    for thread in many {
        let outlived = model.is_outlived(process, thread.id);
        let fits = by_name.len() < MAX_NAMES || by_name.contains_key(&(&*thread.name, outlived));
        by_name
            .entry((if fits { &thread.name } else { OTHER_THREADS }, outlived))
            .or_default()
            .push(thread);
    }
    let alone = apart.into_iter().chain(exited).map(|it| (it.name.as_str(), vec![it]));
    let mut groups: Vec<_> =
        alone.chain(by_name.into_iter().map(|(key, all)| (key.0, all))).collect();
    groups.sort_by_key(|group| group.1[0].id);
    for (name, threads) in groups {
        merged.extend(threads[1..].iter().map(|it| (it.id, threads[0].id)));
        write_group(process, name, &threads, records);
    }
}

/// The first thread stands for all.
fn write_group(process: &Process, name: &str, threads: &[&Thread], records: &mut Vec<Record>) {
    let (id, all) = (threads[0].id, || threads.iter());
    let count = all().fold(0u64, |sum, it| sum.saturating_add(it.count));
    let tid = if count == 1 { threads[0].tid } else { 0 };
    let time = all().map(|it| it.started).min().unwrap_or(0);
    records
        .push(recording::Thread { id, process: process.id, time, tid, name: name.into() }.into());
    let Amount { blocks: calls, bytes, .. } = all().map(|it| it.counted).sum();
    records.push(recording::Calls { thread: id, calls, bytes, allocators: process.used }.into());
    records.extend(
        all().filter_map(|it| it.exit).max().map(|time| recording::ThreadExit { id, time }.into()),
    );
    records.extend((count > 1).then(|| recording::Merged { thread: id, threads: count }.into()));
}
