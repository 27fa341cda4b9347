//! What is said when there is no finding: that nothing could be seen, or that nothing grows.

use tracer_format::{
    amount::{Amount, about},
    ids::SECOND,
    recording::{Fate, Layer, Origin},
    units::{duration, size},
};

use super::{Finding, Judge, Kind};
use crate::{
    trend::MIN_WINDOW,
    trust,
    view::{View, live_in, total},
};

/// A smaller heap is not worth a second look.
const LARGE: u64 = 8 << 20;

impl<'a> Judge<'a, '_> {
    pub(super) fn cut(&self) -> Option<Finding<'a>> {
        self.model.cuts_short(self.process).then(|| {
            let (time, live) = (duration(self.model.now), size(self.process.heap.live_bytes));
            let summary = format!("The recording is cut after {time}, so the {live} live at that point may have been freed later.");
            Finding::new(Kind::Unknown, 0, summary, "To judge the time before the cut, give --until a moment within it.")
        })
    }

    pub(super) fn blindness(&self) -> Option<Finding<'a>> {
        let reason = trust::blindness(self.model, self.process)?;
        Some(Finding::new(Kind::Unknown, 0, reason, ""))
    }

    pub(super) fn all_clear(&self) -> Finding<'a> {
        let Self { model, process, .. } = self;
        if let Some((doubt, fix)) = trust::doubt(model, process) {
            return Finding::new(
                Kind::Unknown,
                0,
                format!("No growth was seen, but {doubt}."),
                fix,
            );
        }
        let rows = self.live(Layer::Heap);
        let (amount, grown) = (total(&rows), self.memory_growth(|it| it.anonymous));
        let held = self.spell(amount, Layer::Heap);
        let suppressed =
            live_in(process, Layer::Heap).any(|row| self.exempt.suppression(&row).is_some());
        let mut summary = if amount.is_empty() && suppressed {
            "Every block that the program still holds is suppressed".into()
        } else if amount.is_empty() && process.is_sampled() {
            format!(
                "Every sampled block of the program was freed, so under {} is live",
                size(amount.interval(process.mean).1)
            )
        } else if amount.is_empty() {
            "Every block that the program allocated was freed".into()
        } else if process.fate == Some(Fate::Replaced) {
            format!("It called exec, which released the {held} that it held")
        } else if process.origin != Origin::Executed && grown < amount.bytes / 4 {
            format!(
                "It grew by only {}, so the {held} that are live took the place of older blocks",
                size(grown)
            )
        } else if self.has_exited() {
            format!("Nothing was still growing when it exited, with {held} live")
        } else {
            format!("The heap levelled off, with {held} live at the end")
        };
        let of_exited = |view| {
            self.exempt.rest(view, model, process, None).map(|row| row.amount).sum::<Amount>()
        };
        for (view, words) in [
            (View::Outlived, "from threads that have exited"),
            (View::Stranded, "left in pools by threads that have exited"),
        ] {
            if let bytes @ 1.. = of_exited(view).bytes {
                summary += &format!("; the {} {words} did not pile up", size(bytes));
            }
        }
        Finding::new(Kind::NoGrowth, 0, summary + ".", self.look_before_exit().unwrap_or_default())
    }

    /// A program that frees everything on its way out may have been growing until then.
    fn look_before_exit(&self) -> Option<String> {
        let process = self.process;
        let (time, most) = process.heap.highest()?;
        let resident = process.memory.iter().map(|it| it.anonymous).max()?;
        // A sampled heap may seem far larger than it was.
        let was_large = (LARGE..=resident.saturating_mul(2)).contains(&most);
        let is_late = time >= self.halfway().max(process.started.saturating_add(MIN_WINDOW));
        (self.has_exited() && was_large && is_late && process.heap.live_bytes < most / 2).then(|| {
            format!(
                "It held {}{} before it tidied up. To judge the time until then, report with --until {}ms.",
                about(process.is_sampled()), size(most), time.div_ceil(SECOND / 1000)
            )
        })
    }
}
