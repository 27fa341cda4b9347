//! Merges a process's exited threads by name.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    amount::Amount,
    ids::ThreadId,
    model::{Model, Process, Thread},
    recording::{self, Record},
};

/// How many exited threads stay unmerged. Those with the most live bytes are chosen.
const MAX_UNMERGED: usize = 16;
/// How many names get a merged thread of their own.
const MAX_NAMES: usize = 32;
const OTHER_THREADS: &str = "[other threads]";

pub fn write(
    model: &Model,
    process: &Process,
    running: &FxHashSet<ThreadId>,
    merged: &mut FxHashMap<ThreadId, ThreadId>,
    records: &mut Vec<Record>,
) {
    let (mut exited, unmerged): (Vec<_>, Vec<_>) =
        model.threads(process).partition(|it| it.exited() && !running.contains(&it.id));
    let mut live: FxHashMap<ThreadId, Amount> = FxHashMap::default();
    for (&(thread, _), site) in &process.heap.sites {
        *live.entry(thread).or_default() += site.live();
    }
    exited.sort_by_key(|it| {
        Reverse((it.count == 1, live.get(&it.id).map_or(0, |it| it.bytes), it.id))
    });
    let singles = exited.iter().take(MAX_UNMERGED).take_while(|it| it.count == 1).count();
    let mut to_merge = exited.split_off(singles);
    // Names that an earlier summary merged come first, so that they stay within `MAX_NAMES`.
    to_merge.sort_by_key(|it| (it.count == 1, it.id));
    let mut by_name: BTreeMap<_, Vec<&Thread>> = BTreeMap::new();
    for thread in to_merge {
        let outlived = model.is_outlived(process, thread.id);
        let fits = by_name.len() < MAX_NAMES || by_name.contains_key(&(&*thread.name, outlived));
        by_name
            .entry((if fits { &thread.name } else { OTHER_THREADS }, outlived))
            .or_default()
            .push(thread);
    }
    let alone = unmerged.into_iter().chain(exited).map(|it| (it.name.as_str(), vec![it]));
    let mut groups: Vec<_> =
        alone.chain(by_name.into_iter().map(|((name, _), threads)| (name, threads))).collect();
    groups.sort_by_key(|(_, threads)| threads[0].id);
    for (name, threads) in groups {
        merged.extend(threads[1..].iter().map(|it| (it.id, threads[0].id)));
        write_group(process, name, &threads, records);
    }
}

/// Writes a group of threads under the id of its first thread.
fn write_group(process: &Process, name: &str, threads: &[&Thread], records: &mut Vec<Record>) {
    let (id, all) = (threads[0].id, || threads.iter());
    let count = all().fold(0u64, |sum, it| sum.saturating_add(it.count));
    let tid = if count == 1 { threads[0].tid } else { 0 };
    let time = all().map(|it| it.started).min().unwrap_or(0);
    records
        .push(recording::Thread { id, process: process.id, time, tid, name: name.into() }.into());
    let Amount { blocks: calls, bytes, .. } = all().map(|it| it.counted).sum();
    records.push(
        recording::Calls { thread: id, calls, bytes, allocators: process.used_allocators }.into(),
    );
    records.extend(
        all().filter_map(|it| it.exit).max().map(|time| recording::ThreadExit { id, time }.into()),
    );
    records.extend((count > 1).then(|| recording::Merged { thread: id, threads: count }.into()));
}
