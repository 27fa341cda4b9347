//! Whether some blocks were still piling up when the window ended.

use rustc_hash::FxHashSet;

use super::view::Row;
use crate::{ids::Nanos, model::Process};

/// How far the live bytes of these rows rose late in a window of the given length. Other stacks
/// have no say, so a spike at start-up or a working set that is freed at exit hides no leak.
///
/// Either the end lies above the whole first half, or the floor of the last quarter lies above the
/// floor of the one before. Blocks that only come and go do neither.
pub fn rise(process: &Process, window: Nanos, rows: &[Row]) -> u64 {
    let wanted: FxHashSet<_> = rows.iter().map(|row| (row.thread, row.stack)).collect();
    let mut steps = process.history.iter().filter(|step| wanted.contains(&step.owner)).peekable();
    let mut live = 0u64;
    let quarters = [1, 2, 3, 4].map(|quarter| {
        let end = if quarter == 4 {
            Nanos::MAX
        } else {
            process.started.saturating_add(window / 4 * quarter)
        };
        let (mut floor, mut ceiling) = (live, live);
        while let Some(step) = steps.next_if(|step| step.time <= end) {
            live = live.saturating_add_signed(step.bytes);
            // The steps of one tick are in no order.
            if steps.peek().is_none_or(|next| next.time != step.time) {
                (floor, ceiling) = (floor.min(live), ceiling.max(live));
            }
        }
        (floor, ceiling)
    });
    let [(_, first), (_, second), (third, _), (fourth, _)] = quarters;
    live.saturating_sub(first.max(second)).max(fourth.saturating_sub(third))
}
