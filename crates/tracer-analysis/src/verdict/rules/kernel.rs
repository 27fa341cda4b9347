//! Rules for memory that only the kernel's figures show.

use tracer_format::ids::SECOND;

use crate::verdict::{
    conclusion::{Conclusion, Diagnosis, KernelUse, Kind},
    evidence::{CgroupEvidence, CgroupGrowth, PageEvidence},
};

/// Less growth may be ordinary temporary files, connections and writes of a new child.
const MIN_GROWTH: u64 = 8 << 20;
/// Unless this share of the growth came in the second half, it has stopped.
const LATE_DIVISOR: u64 = 5;
/// What accounts for this share of the growth is taken to have caused it.
const CAUSE_DIVISOR: u64 = 2;
/// The size of the kernel's `struct dentry`. A long name takes about as much again.
const DENTRY_BYTES: u64 = 192;
/// Pages also stop being shared at one stroke, when the other process ends.
const MIN_COPYING_STEPS: usize = 4;
/// The pages that were not given up may be this share of the growth.
const NOT_LAZY_DIVISOR: u64 = 4;

pub fn copy_on_write(pages: &PageEvidence) -> Option<Conclusion> {
    let copied = pages.copied.iter().fold(0u64, |sum, &it| sum.saturating_add(it));
    let steps = pages.copied.iter().filter(|&&bytes| bytes > 0).count();
    let gradual = copied - pages.copied.iter().max()?;
    (steps >= MIN_COPYING_STEPS && gradual >= MIN_GROWTH)
        .then(|| Conclusion::new(Diagnosis::CopyOnWrite { inherited: pages.inherited }, copied))
}

/// Replaces the conclusions about resident pages, if nearly all of those are the kernel's to take.
pub fn lazy_free(pages: &PageEvidence, found: &mut Vec<Conclusion>) {
    let &PageEvidence { lazy_free, lazy_free_growth, anonymous_growth, .. } = pages;
    let others = anonymous_growth.saturating_sub(lazy_free_growth);
    if lazy_free_growth >= MIN_GROWTH && others <= anonymous_growth / NOT_LAZY_DIVISOR {
        found.retain(|it| {
            !matches!(it.diagnosis.kind(), Kind::MappedGrowth | Kind::AllocatorRetention)
                && !matches!(it.diagnosis, Diagnosis::UnexplainedGrowth { .. })
        });
        found.push(Conclusion::new(Diagnosis::LazilyFreed, lazy_free));
    }
}

/// The rate, if the figure is still growing.
fn per_second(cgroup: &CgroupEvidence, growth: CgroupGrowth) -> Option<u64> {
    (growth.all >= MIN_GROWTH && growth.late >= growth.all / LATE_DIVISOR)
        .then(|| (growth.late as f64 * SECOND as f64 / cgroup.late_span.max(1) as f64) as u64)
}

/// A cgroup is shared, so the process must have written the data or stand for the whole cgroup.
pub fn shared_memory(cgroup: &CgroupEvidence) -> Option<Conclusion> {
    let (per_second, growth) = (per_second(cgroup, cgroup.shared)?, cgroup.shared.all);
    (cgroup.written >= growth / CAUSE_DIVISOR || cgroup.represents_cgroup)
        .then(|| Conclusion::new(Diagnosis::SharedMemoryGrowing { per_second }, growth))
}

pub fn kernel_memory(cgroup: &CgroupEvidence) -> Option<Conclusion> {
    let (per_second, growth) = (per_second(cgroup, cgroup.kernel)?, cgroup.kernel.all);
    let is_cause = |bytes: u64| bytes >= growth / CAUSE_DIVISOR;
    let used_for = if is_cause(cgroup.socket_growth) {
        KernelUse::Sockets
    } else if is_cause(cgroup.new_negative_dentries.saturating_mul(2 * DENTRY_BYTES)) {
        KernelUse::NegativeDentries
    } else if cgroup.page_cache.all > growth {
        // The kernel keeps its records of cached files for as long as it keeps their pages.
        return None;
    } else if is_cause(cgroup.written) {
        KernelUse::Sockets
    } else {
        KernelUse::Other
    };
    let diagnosis = Diagnosis::KernelMemoryGrowing { used_for, per_second };
    cgroup.represents_cgroup.then(|| Conclusion::new(diagnosis, growth))
}
