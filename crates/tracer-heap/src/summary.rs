//! Turns the last reading into the result.

use rustc_hash::FxHashMap;

use crate::{
    Amount, Block, Cancelled, Class, Fate, HolderKind, Inspection, Limit, LostEdge, Type,
    TypeSource, debug_types, dominators,
    graph::Tier,
    holders,
    mark::NO_PARENT,
    proof::{Blindness, Judged, Suspects},
    reading::Context,
};

/// What the source of a reading knows about its gaps.
#[derive(Default)]
pub struct Gaps {
    pub blindness: Blindness,
    /// The reasons for `blindness`. They are reported if they have excused a block.
    pub reasons: Vec<Limit>,
    pub unreadable: u64,
    pub damaged: u64,
}

/// The limits that hold for any reading of the process.
pub fn fixed_limits(context: &Context, judged: &Judged) -> Vec<Limit> {
    let other = context.traits.other_allocator;
    let is_unknown =
        !context.request.is_exact && (other.is_some() || judged.reading.facts.allocator.is_none());
    let unknown = is_unknown.then_some(Limit::UnknownBlocks(other));
    unknown.into_iter().chain(context.traits.runtime.map(Limit::CollectedHeap)).collect()
}

pub fn summarize(
    mut context: Context,
    suspects: Suspects,
    mut judged: Judged,
    gaps: Gaps,
) -> Result<Inspection, Cancelled> {
    let mut limits = fixed_limits(&context, &judged);
    limits.extend((gaps.unreadable > 0).then_some(Limit::Unreadable(gaps.unreadable)));
    let is_total = limits.iter().any(Limit::prevents_proof);
    let has_suspects = judged.has_lost_blocks() && !is_total;
    limits.extend(gaps.reasons.into_iter().filter(|reason| has_suspects || *reason == Limit::Busy));
    limits.extend((gaps.damaged > 0).then_some(Limit::Damaged(gaps.damaged)));
    limits.extend(context.modules.missing.iter().cloned().map(Limit::MissingFile));
    suspects.settle(&mut judged, Blindness { is_total, ..gaps.blindness });
    let mut inspection = Inspection { limits, ..Default::default() };

    let (request, control) = (context.request, context.control);
    let class_sizes = match request.skip_debug_info {
        true => FxHashMap::default(),
        false => debug_types::name_blocks(&mut context, &mut judged.reading)?,
    };
    control.report("finding holders", 0, 0)?;
    inspection.lost_edges = lost_edges(&judged, request.blocks);
    let Judged { mut reading, mut marks, .. } = judged;
    let class_of = |block: u32| match marks.tiers[block as usize] {
        Tier::Lost if marks.parents[block as usize] == NO_PARENT => Class::LostHead,
        Tier::Lost => Class::LostIndirectly,
        _ => Class::Reachable,
    };
    let classes: Vec<_> = (0..reading.graph.blocks()).map(class_of).collect();
    dominators::replace_parents(&mut reading.graph, &mut marks);
    control.report("finding holders", 0, 0)?;

    let mut types = std::mem::take(&mut context.types.all);
    for ((block, &tier), &index) in reading.blocks.iter().zip(&marks.tiers).zip(&reading.types) {
        let (amount, kind) = (Amount::block(block.size), &mut types[index as usize]);
        kind.all += amount;
        match tier {
            Tier::Lost => {
                [&mut kind.leaked, &mut inspection.leaked].into_iter().for_each(|it| *it += amount)
            }
            Tier::Doubtful => [&mut inspection.doubtful, &mut inspection.reachable]
                .into_iter()
                .for_each(|it| *it += amount),
            _ => inspection.reachable += amount,
        }
    }
    inspection.holders =
        holders::fold(&mut marks, &reading.blocks, &reading.types, &types, &reading.graph.roots);

    let counted = (0..).zip(&reading.census).filter(|&(_, &blocks)| blocks > 0);
    let counted: Vec<_> = counted
        .map(|(class, &blocks): (u32, _)| Type {
            name: types[class as usize].name.clone(),
            source: TypeSource::Census,
            all: Amount {
                blocks,
                bytes: blocks.saturating_mul(class_sizes.get(&class).copied().unwrap_or(0)),
            },
            leaked: Amount::default(),
        })
        .collect();
    types.extend(counted);
    sort_types(types, &mut inspection);
    drop((marks.order, marks.tiers, reading.types));
    let fates = request.blocks.iter().map(|given| {
        let block = reading.blocks.find(given.address)? as usize;
        Some(Fate { class: classes[block], holder: marks.parents[block] })
    });
    inspection.fates = fates.collect();
    inspection.allocator = context.traits.other_allocator.or(reading.facts.allocator);
    inspection.free = Some(reading.facts.free).filter(|_| {
        inspection.allocator.is_some() && inspection.allocator == reading.facts.allocator
    });
    inspection.process.memory_bytes = reading.memory_bytes;
    Ok(inspection)
}

/// The pointers between the lost ones of the `given` blocks.
fn lost_edges(Judged { reading, marks, .. }: &Judged, given: &[Block]) -> Vec<LostEdge> {
    // One more than each block's index in `given`. Pages of the vector that stay zero take no memory.
    let mut numbers = vec![0u32; reading.blocks.len()];
    for (number, block) in (1..).zip(given) {
        let found = reading.blocks.find(block.address).map(|index| index as usize);
        if let Some(index) = found.filter(|&index| marks.tiers[index] == Tier::Lost) {
            numbers[index] = number;
        }
    }
    let mut edges = Vec::new();
    for (block, from) in (0..).zip(&numbers).filter_map(|(at, it)| Some((at, it.checked_sub(1)?))) {
        let targets = reading.graph.edges(block).map(|edge| numbers[edge.target as usize]);
        edges.extend(targets.filter_map(|to| Some(LostEdge { from, to: to.checked_sub(1)? })));
    }
    edges
}

/// Stores the types that have blocks, largest first.
fn sort_types(types: Vec<Type>, inspection: &mut Inspection) {
    let mut ranks = vec![0; types.len()];
    let mut used: Vec<_> =
        types.into_iter().enumerate().filter(|(_, it)| it.all.blocks > 0).collect();
    used.sort_by_key(|(_, kind)| std::cmp::Reverse((kind.all.bytes, kind.all.blocks)));
    for (old, kind) in used {
        ranks[old] = inspection.types.len() as u32;
        inspection.types.push(kind);
    }
    for holder in &mut inspection.holders {
        if let HolderKind::Blocks(index) = &mut holder.kind {
            *index = ranks[*index as usize];
        }
    }
}
