//! Which types and holders differ between two inspections of a heap.

use std::{cmp::Reverse, collections::BTreeMap};

use tracer_format::{
    amount::Amount,
    model::{Inspection, Model},
};

use crate::{Unit, diff::Change};

/// The processes of each recording are taken together. Types and roots are matched by name.
pub struct HeapComparison<'a> {
    pub leaked: Change,
    pub reachable: Change,
    /// The largest growth first.
    pub types: Vec<NamedChange<'a>>,
    pub holders: Vec<NamedChange<'a>>,
}

#[derive(Default)]
pub struct NamedChange<'a> {
    /// The name of a type, or the path from a root inwards as it was last seen.
    pub path: Vec<&'a str>,
    pub change: Change,
}

impl<'a> HeapComparison<'a> {
    /// `None` unless both recordings have an inspection.
    pub fn of(models: [&'a Model; 2], unit: Unit) -> Option<Self> {
        let sides: [Vec<&Inspection>; 2] =
            models.map(|model| model.processes().filter_map(|it| it.inspection.as_ref()).collect());
        if sides.iter().any(Vec::is_empty) {
            return None;
        }
        let (mut leaked, mut reachable) = (Change::default(), Change::default());
        let (mut types, mut holders) = (BTreeMap::new(), BTreeMap::new());
        for (side, inspections) in sides.into_iter().enumerate() {
            let add =
                |all: &mut BTreeMap<_, NamedChange<'a>>, path: Vec<&'a str>, amount: Amount| {
                    let entry = all.entry(path[0]).or_default();
                    entry.change.sides[side].amount += amount;
                    entry.path = path;
                };
            for inspection in inspections {
                leaked.sides[side].amount += inspection.summary.leaked;
                reachable.sides[side].amount += inspection.summary.reachable;
                inspection.types.iter().for_each(|it| add(&mut types, vec![&it.name], it.all));
                for root in inspection.roots() {
                    add(&mut holders, inspection.main_path(root), root.retained);
                }
            }
        }
        let [types, holders] = [types, holders].map(|all| {
            let mut changed: Vec<_> = all.into_values().collect();
            changed.retain(|it| it.change.by(Unit::Bytes) != 0 || it.change.by(Unit::Blocks) != 0);
            changed.sort_by_key(|it| Reverse((it.change.by(unit), it.change.by(Unit::Blocks))));
            changed
        });
        Some(Self { leaked, reachable, types, holders })
    }
}
