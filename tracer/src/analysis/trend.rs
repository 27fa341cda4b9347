//! Which blocks were still piling up when the window ended.

use rustc_hash::FxHashMap;

use super::view::Row;
use crate::{
    amount::Amount,
    ids::{Nanos, StackId},
    model::Process,
    recording::Step,
};

/// Less growth than this is the ordinary coming and going of blocks.
const LEAST_GROWTH: u64 = 4 << 10;

/// The rows that were growing late in a window of the given length, and by how much.
///
/// Each stack is judged alone, so that neither a large steady heap nor a spike hides a leak. If none
/// grows enough, all are judged together.
pub fn growing(process: &Process, window: Nanos, rows: &[Row]) -> Option<(Vec<Row>, u64)> {
    let mut stacks: FxHashMap<StackId, (Amount, Vec<&Step>)> = FxHashMap::default();
    for row in rows {
        stacks.entry(row.stack).or_default().0 += row.amount;
    }
    let owners: rustc_hash::FxHashSet<_> = rows.iter().map(|row| (row.thread, row.stack)).collect();
    let all: Vec<_> = process.history.iter().filter(|step| owners.contains(&step.owner)).collect();
    for &step in &all {
        stacks.entry(step.owner.1).or_default().1.push(step);
    }
    let rises = stacks
        .iter()
        .filter_map(|(&stack, (held, steps))| Some((stack, rise(process, window, *held, steps)?)));
    let rises: FxHashMap<_, _> = rises.collect();
    if rises.is_empty() {
        let held = rows.iter().map(|row| row.amount).sum();
        return Some((rows.to_vec(), rise(process, window, held, &all)?));
    }
    let rows = rows.iter().filter(|row| rises.contains_key(&row.stack)).copied().collect();
    Some((rows, rises.values().fold(0, |sum, &rise| sum.saturating_add(rise))))
}

/// Either the end lies above the whole first half, or the floor of the last quarter lies above the
/// floor of the one before. Blocks that only come and go do neither. The rise must be a tenth of what
/// is held, unless it is unbroken through both of the last quarters.
fn rise(process: &Process, window: Nanos, held: Amount, steps: &[&Step]) -> Option<u64> {
    let mut ticks = steps.chunk_by(|one, other| one.time == other.time).peekable();
    let mut live = 0u64;
    let quarters = [1, 2, 3, 4].map(|quarter| {
        let end = if quarter == 4 {
            Nanos::MAX
        } else {
            process.started.saturating_add(window / 4 * quarter)
        };
        let (start, mut floor, mut ceiling, mut fell) = (live, live, live, false);
        while let Some(tick) = ticks.next_if(|tick| tick[0].time <= end) {
            let change = tick.iter().fold(0i64, |sum, step| sum.saturating_add(step.bytes));
            live = live.saturating_add_signed(change);
            (floor, ceiling, fell) = (floor.min(live), ceiling.max(live), fell || change < 0);
        }
        (floor, ceiling, live > start && !fell)
    });
    let [(_, first, _), (_, second, _), (third, _, rose), (fourth, _, rose_again)] = quarters;
    let risen = live.saturating_sub(first.max(second)).max(fourth.saturating_sub(third));
    let noise = held.bytes - held.interval(process.mean).0;
    (risen > LEAST_GROWTH.max(noise) && (risen > held.bytes / 10 || (rose && rose_again)))
        .then_some(risen)
}

/// The most that was live at the end of any tick from `since` on, and just before.
pub fn most_live_since(process: &Process, since: Nanos) -> u64 {
    let (mut live, mut most) = (0u64, 0);
    for tick in process.history.chunk_by(|one, other| one.time == other.time) {
        live = tick.iter().fold(live, |live, step| live.saturating_add_signed(step.bytes));
        most = if tick[0].time < since { live } else { most.max(live) };
    }
    most
}
