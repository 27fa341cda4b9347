//! Turns the result of an inspection into its record, by the thread and stack of each traced block.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId},
    recording::{
        Doubt, FreeMemory, Holder, Inspection, InspectionSummary, MAX_HOLDER_DEPTH, Reach,
        TracedBlocks, TypeTotals, UntracedBlocks,
    },
    units::size,
};
use tracer_heap::{Class, HolderKind, Limit};

use super::lost_ancestors::LostAncestors;
use crate::ledger::LiveBlocks;

/// Blocks to which no pointer was found are worth a doubt from this share of the reachable bytes.
const DOUBTFUL_DIVISOR: u64 = 100;

fn exact(amount: tracer_heap::Amount) -> Amount {
    Amount::exact(amount.blocks, amount.bytes)
}

/// For a process that has no live block.
pub fn empty_record(process: ProcessId) -> Inspection {
    snapshot_record(process, tracer_heap::Inspection::default())
}

/// For an inspection of a process that was not traced.
pub fn snapshot_record(process: ProcessId, found: tracer_heap::Inspection) -> Inspection {
    traced_record(process, found, &LiveBlocks::default(), false)
}

/// `inherited` says that the untraced blocks came from a parent, so that only the parent can leak them.
pub fn traced_record(
    process: ProcessId,
    mut found: tracer_heap::Inspection,
    live: &LiveBlocks,
    inherited: bool,
) -> Inspection {
    let ancestors =
        LostAncestors::find(&mut found.lost_edges, live.blocks.len(), |block| live.owner(block).1);
    let tree = HolderTree::of(&found);
    // What the trace leaves unexplained of each holder's own blocks.
    let mut untraced: Vec<_> = found.holders.iter().map(|holder| exact(holder.own)).collect();
    let mut sums: FxHashMap<_, Amount> = FxHashMap::default();
    for (index, fate) in found.fates.iter().enumerate().filter_map(|(at, &it)| Some((at, it?))) {
        let reach = match fate.class {
            Class::Reachable => Reach::Reachable,
            Class::LostHead => Reach::Lost,
            Class::LostIndirectly => Reach::LostIndirectly,
        };
        let top = tree.tops[fate.holder as usize];
        let root = tree.numbers[top].filter(|_| found.holders[top].kind != HolderKind::Unknown);
        let amount = live.amount(index);
        *sums.entry((live.owner(index), reach, root, ancestors.set_of(index))).or_default() +=
            amount;
        untraced[fate.holder as usize] -= Amount::exact(amount.blocks, amount.bytes);
    }
    let traced =
        BTreeMap::from_iter(sums).into_iter().map(|((owner, reach, root, set), amount)| {
            let ((thread, stack), under) = (owner, ancestors.stacks(set).to_vec());
            TracedBlocks { thread, stack, reach, amount, root, under }
        });
    let traced: Vec<_> = traced.collect();
    let mut untraced = untraced_blocks(&found, &tree, untraced);
    untraced.retain(|blocks| !(inherited && blocks.reach.is_lost()));

    let mut summary = summary(&found);
    // The allocator's sizes are rounded up, so the trace's own are better where they are exact.
    if !live.blocks.is_empty() && !live.is_sampled() || inherited {
        let all = traced.iter().map(|it| (it.reach, it.amount));
        let all = all.chain(untraced.iter().map(|it| (it.reach, it.amount)));
        let total =
            |is_lost| all.clone().filter(|it| it.0.is_lost() == is_lost).map(|it| it.1).sum();
        (summary.leaked, summary.reachable) = (total(true), total(false));
    }
    if inherited && !live.is_complete {
        let text = "only samples tell its own lost blocks from its parent's".into();
        summary.doubts.push(Doubt { text, hides_leaks: true });
    }
    let types = found.types.into_iter().map(|it| TypeTotals {
        name: it.name,
        all: exact(it.all),
        leaked: exact(it.leaked),
    });
    let (types, holders) = (types.collect(), tree.holders);
    Inspection { process, time: 0, summary, types, holders, traced, untraced }
}

fn summary(found: &tracer_heap::Inspection) -> InspectionSummary {
    let hides_leaks = |limit: &Limit| match limit {
        Limit::MissingFile(_) => false,
        Limit::Damaged(_) => true,
        _ => limit.prevents_proof() || found.doubtful.blocks > 0,
    };
    let doubt = |limit: &Limit| Doubt {
        text: as_clause(&limit.to_string()),
        hides_leaks: hides_leaks(limit),
    };
    let doubts = found.limits.iter().map(doubt);
    let mut doubts: Vec<_> = doubts.collect();
    if found.doubtful.bytes > found.reachable.bytes / DOUBTFUL_DIVISOR {
        let bytes = size(found.doubtful.bytes);
        let text = format!("{bytes} counts as reachable though no pointer to it was found");
        doubts.push(Doubt { text, hides_leaks: false });
    }
    InspectionSummary {
        allocator: found.allocator,
        leaked: exact(found.leaked),
        reachable: exact(found.reachable),
        free: found.free.map(|free| FreeMemory { bytes: free.bytes, resident: free.resident }),
        pause: found.paused.as_nanos() as Nanos,
        doubts,
    }
}

fn as_clause(sentences: &str) -> String {
    let clause = |it: &str| it.strip_prefix("The ").map_or(it.into(), |rest| format!("the {rest}"));
    Vec::from_iter(sentences.trim_end_matches('.').split(". ").map(clause)).join("; ")
}

fn untraced_blocks(
    found: &tracer_heap::Inspection,
    tree: &HolderTree,
    by_holder: Vec<Amount>,
) -> Vec<UntracedBlocks> {
    let type_of = |holder: usize| match found.holders[holder].kind {
        HolderKind::Blocks(index) => Some(index),
        _ => None,
    };
    let mut sums: BTreeMap<_, Amount> = BTreeMap::new();
    for (index, amount) in by_holder.into_iter().enumerate().filter(|(_, it)| it.blocks > 0) {
        let holder = &found.holders[index];
        let (reach, head_type) = match holder.parent {
            _ if !holder.is_leaked => (Reach::Reachable, None),
            None => (Reach::Lost, None),
            Some(_) => (Reach::LostIndirectly, type_of(tree.tops[index])),
        };
        if let Some(type_index) = type_of(index) {
            *sums.entry((type_index, head_type, reach)).or_default() += amount;
        }
    }
    let blocks = |((type_index, head_type, reach), amount)| UntracedBlocks {
        type_index,
        head_type,
        reach,
        amount,
    };
    sums.into_iter().map(blocks).collect()
}

/// The holders of reachable blocks, no deeper than a recording allows.
#[derive(Default)]
struct HolderTree {
    holders: Vec<Holder>,
    /// For each of the inspection's holders: its index in `holders`, unless it is lost.
    numbers: Vec<Option<u32>>,
    /// For each of the inspection's holders: the index of its root or lost head among those.
    tops: Vec<usize>,
}

impl HolderTree {
    fn of(found: &tracer_heap::Inspection) -> Self {
        let (mut tree, mut depths) = (Self::default(), Vec::new());
        for (index, holder) in found.holders.iter().enumerate() {
            let above = holder.parent.map(|parent| parent as usize);
            tree.tops.push(above.map_or(index, |above| tree.tops[above]));
            depths.push(above.map_or(1, |above| depths[above] + 1));
            let (parent, own) = (above.and_then(|above| tree.numbers[above]), exact(holder.own));
            let number = match parent {
                _ if holder.is_leaked => None,
                Some(parent) if depths[index] > MAX_HOLDER_DEPTH => {
                    tree.holders[parent as usize].own += own;
                    Some(parent)
                }
                _ => {
                    let may_be_stale = matches!(
                        holder.kind,
                        HolderKind::Thread | HolderKind::Mapping | HolderKind::Unknown
                    );
                    tree.holders.push(Holder {
                        parent,
                        name: holder.name.clone(),
                        own,
                        may_be_stale,
                    });
                    Some(tree.holders.len() as u32 - 1)
                }
            };
            tree.numbers.push(number);
        }
        tree
    }
}
