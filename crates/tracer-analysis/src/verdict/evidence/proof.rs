//! What an inspection of the heap has proved about the live blocks.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{StackId, ThreadId},
    model::{Holder, Inspection, Owner},
};

use super::Source;
use crate::{
    test_name::test_name,
    view::{Row, View},
};

#[derive(Default)]
pub struct ProofEvidence<'a> {
    /// Why there may be more lost blocks than were found.
    pub doubt: Option<&'a str>,
    /// The lost blocks of the trace, without the excluded ones, by the test that made them.
    pub lost: BTreeMap<Option<String>, Vec<Row>>,
    /// The lost blocks that the trace does not account for, by type.
    pub lost_untraced: Vec<Row>,
    pub lost_by_owner: FxHashMap<Owner, Amount>,
    /// The roots that hold the reachable blocks of the trace.
    pub held_by_owner: FxHashMap<Owner, Vec<Held<'a>>>,
    /// The whole heap, traced or not.
    pub leaked: Amount,
    pub reachable: Amount,
    /// The allocator's free bytes that are resident.
    pub free: Option<u64>,
    pub largest_root: Option<Held<'a>>,
}

/// Some bytes, and the root that holds them.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub root: &'a str,
    pub bytes: u64,
    pub may_be_stale: bool,
}

/// What is proved about the blocks of one conclusion.
#[derive(Default)]
pub struct Proved<'a> {
    pub lost_bytes: u64,
    pub held_bytes: u64,
    /// The root that holds the most of them.
    pub holder: Option<Held<'a>>,
}

impl<'a> ProofEvidence<'a> {
    pub(super) fn gather(source: &Source<'a, '_>, inspection: &'a Inspection) -> Self {
        let Source { model, process, exclusions, .. } = *source;
        let held = |root: &'a Holder, bytes| Held {
            root: &root.name,
            bytes,
            may_be_stale: root.may_be_stale,
        };
        let mut proof = Self {
            doubt: inspection.summary.doubt_about_leaks(),
            leaked: inspection.summary.leaked,
            reachable: inspection.summary.reachable,
            free: inspection.summary.free.map(|free| free.resident),
            largest_root: inspection.roots().first().map(|root| held(root, root.retained.bytes)),
            ..Self::default()
        };
        for row in exclusions.included(View::Leaked, model, process, None) {
            *proof.lost_by_owner.entry((row.thread, row.stack)).or_default() += row.amount;
            if row.thread == ThreadId::UNKNOWN {
                proof.lost_untraced.push(row);
            } else {
                let test = test_name(&row.places(model), &model.thread(row.thread).name);
                proof.lost.entry(test).or_default().push(row);
            }
        }
        for group in &inspection.groups {
            let root = group.root.map(|it| held(&inspection.holders[it], group.amount.bytes));
            proof.held_by_owner.entry(group.owner).or_default().extend(root);
        }
        proof
    }

    pub fn lost_in(&self, row: &Row) -> Amount {
        self.lost_by_owner.get(&(row.thread, row.stack)).copied().unwrap_or_default()
    }

    pub fn holders_of(&self, row: &Row) -> &[Held<'a>] {
        self.held_by_owner.get(&(row.thread, row.stack)).map_or(&[], Vec::as_slice)
    }

    pub fn lost_stacks(&self) -> impl Iterator<Item = StackId> {
        self.lost_by_owner.keys().map(|&(_, stack)| stack)
    }

    /// For rows of live heap blocks, each of another owner.
    pub fn about(&self, rows: &[Row]) -> Proved<'a> {
        let mut roots: BTreeMap<&str, Held> = BTreeMap::new();
        for held in rows.iter().flat_map(|row| self.holders_of(row)) {
            let sum = roots.entry(held.root).or_insert(Held { bytes: 0, ..*held });
            sum.bytes = sum.bytes.saturating_add(held.bytes);
        }
        Proved {
            lost_bytes: rows.iter().map(|row| self.lost_in(row)).sum::<Amount>().bytes,
            held_bytes: roots.values().fold(0, |sum, held| sum.saturating_add(held.bytes)),
            holder: roots.into_values().max_by_key(|held| held.bytes),
        }
    }
}
