//! Joins the ages of a stack's blocks, which arrive in one part for each recording that they span.

use std::cmp::Reverse;

use tracer_format::{ids::Nanos, recording::AllocationTimes};

/// How many stacks have their ages recorded.
const MAX_STACKS: usize = 256;

/// Leaves one entry for each of the stacks that hold the most.
pub fn join_equal_stacks(all: &mut Vec<AllocationTimes>) {
    all.sort_by_key(|it| (it.stack, it.middle));
    *all = all.chunk_by(|one, other| one.stack == other.stack).map(joined).collect();
    all.sort_by_key(|it| Reverse(it.bytes));
    all.truncate(MAX_STACKS);
}

/// The parts follow one another in time.
fn joined(parts: &[AllocationTimes]) -> AllocationTimes {
    let mut whole = parts[0];
    for part in &parts[1..] {
        (whole.first, whole.last) = (whole.first.min(part.first), whole.last.max(part.last));
        whole.bytes = whole.bytes.saturating_add(part.bytes);
    }
    let mut left = whole.bytes as f64 / 2.0;
    for part in parts {
        if left < part.bytes as f64 {
            return AllocationTimes { middle: time_at(part, left / part.bytes as f64), ..whole };
        }
        left -= part.bytes as f64;
    }
    whole
}

/// When a share of the part's bytes had been allocated, if each half came evenly.
fn time_at(part: &AllocationTimes, share: f64) -> Nanos {
    let (from, to, share) = match share < 0.5 {
        true => (part.first, part.middle, 2.0 * share),
        false => (part.middle, part.last, 2.0 * share - 1.0),
    };
    from + (to.saturating_sub(from) as f64 * share) as Nanos
}

#[cfg(test)]
mod tests {
    use tracer_format::ids::StackId;

    use super::*;

    #[test]
    fn median_is_that_of_all_parts_together() {
        let part = |stack, first, last, bytes| AllocationTimes {
            stack: StackId(stack),
            first,
            middle: (first + last) / 2,
            last,
            bytes,
        };
        let mut all = vec![part(7, 600, 1000, 400), part(8, 5, 9, 1), part(7, 0, 600, 600)];
        join_equal_stacks(&mut all);
        assert_eq!(all, [part(7, 0, 1000, 1000), part(8, 5, 9, 1)]);
    }
}
