//! The program's own mappings, and the stacks of its threads.

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::StackId,
    recording::{Backing, Layer},
};

use super::{History, Source, WorkingLife};
use crate::{
    languages::{LanguageRuntime, RuntimeMemory},
    mapping_owner::MappingOwner,
    stack_ranking::rank_stacks,
    view::{BACKINGS, Row, Unit, live_in, stacks, total},
};

pub struct MappingEvidence<'a> {
    pub anonymous: BackingEvidence<'a>,
    pub file: BackingEvidence<'a>,
    pub shared: BackingEvidence<'a>,
    /// The anonymous mappings that were made for the stacks of threads.
    pub thread_stacks: Vec<Row>,
    /// The resident pages in the anonymous mappings of the allocator.
    pub allocator: Vec<Row>,
    /// Without the main thread, whose stack is not among `thread_stacks`.
    pub running_threads: u64,
    /// The program's own anonymous mappings before the process tidied up.
    pub working_life: Option<WorkingLife<'a>>,
    /// The stacks that map memory for a language's runtime.
    pub purposes: FxHashMap<StackId, RuntimeMemory>,
    /// The resident anonymous pages, by the stack that mapped them.
    resident_by_stack: FxHashMap<StackId, u64>,
    /// The growth in resident file and shared pages, which are not known by stack.
    resident_backed: u64,
}

/// The mappings with one kind of backing.
pub struct BackingEvidence<'a> {
    pub backing: Backing,
    /// The program's own mappings, with one group for each distinct stack.
    pub program: Vec<Vec<Row>>,
    /// The same for mappings whose owner is unknown.
    pub unknown_owner: Vec<Vec<Row>>,
    pub history: History<'a>,
    /// The resident anonymous pages in the program's own mappings.
    pub resident: Vec<Row>,
    pub resident_history: History<'a>,
    /// The resident pages of all owners before the process tidied up.
    pub resident_life: Option<WorkingLife<'a>>,
}

impl<'a> MappingEvidence<'a> {
    pub(super) fn gather(source: &Source<'a, '_>) -> Self {
        let Source { model, process, accounting, .. } = source;
        let mut resident_by_stack: FxHashMap<StackId, u64> = FxHashMap::default();
        for row in BACKINGS.into_iter().flat_map(|it| live_in(process, Layer::Resident(it))) {
            let sum = resident_by_stack.entry(row.stack).or_default();
            *sum = sum.saturating_add(row.amount.bytes);
        }
        let running = model.threads(process).filter(|it| !it.exited() && it.tid != process.pid);
        let mut working_life = WorkingLife::gather(source, Layer::Mapped(Backing::Anonymous));
        if let Some(life) = &mut working_life {
            life.rows
                .retain(|row| owner_of(source, row, Backing::Anonymous) == MappingOwner::Program);
        }
        let runtime = LanguageRuntime::of(process);
        let mapped = process.layer_totals(Layer::Mapped(Backing::Anonymous)).sites.keys();
        let purposes = mapped.filter_map(|&(_, stack)| {
            Some((stack, runtime?.purpose_of(&model.stacks.places(stack))?))
        });
        Self {
            anonymous: BackingEvidence::gather(source, Backing::Anonymous),
            file: BackingEvidence::gather(source, Backing::File),
            shared: BackingEvidence::gather(source, Backing::Shared),
            thread_stacks: owned_by(
                source,
                MappingOwner::Threads,
                Layer::Mapped,
                Backing::Anonymous,
            ),
            allocator: owned_by(
                source,
                MappingOwner::Allocator,
                Layer::Resident,
                Backing::Anonymous,
            ),
            running_threads: running.count() as u64,
            purposes: purposes.collect(),
            working_life,
            resident_by_stack,
            resident_backed: accounting.map_or(0, |it| (it.files + it.shared).max(0) as u64),
        }
    }

    /// The resident bytes in the mappings of `rows`, as far as they are known.
    pub fn resident_in(&self, rows: &[Row]) -> u64 {
        let anonymous = stacks(rows)
            .iter()
            .filter_map(|stack| self.resident_by_stack.get(stack))
            .fold(0u64, |sum, &bytes| sum.saturating_add(bytes));
        let mut backed = rows.to_vec();
        backed.retain(|row| row.layer != Layer::Mapped(Backing::Anonymous));
        anonymous.saturating_add(total(&backed).bytes.min(self.resident_backed))
    }
}

impl<'a> BackingEvidence<'a> {
    fn gather(source: &Source<'a, '_>, backing: Backing) -> Self {
        let groups = |owner| {
            let rows = owned_by(source, owner, Layer::Mapped, backing).into_iter();
            let ranked = rank_stacks(source.model, rows, Unit::Bytes, false);
            ranked.into_iter().map(|stack| stack.rows).collect()
        };
        Self {
            backing,
            program: groups(MappingOwner::Program),
            unknown_owner: groups(MappingOwner::Unknown),
            history: source.history(Layer::Mapped(backing)),
            resident: owned_by(source, MappingOwner::Program, Layer::Resident, backing),
            resident_history: source.history(Layer::Resident(backing)),
            resident_life: WorkingLife::gather(source, Layer::Resident(backing)),
        }
    }
}

fn owned_by(
    source: &Source,
    owner: MappingOwner,
    layer: fn(Backing) -> Layer,
    backing: Backing,
) -> Vec<Row> {
    let mut rows = source.live(layer(backing));
    rows.retain(|row| owner_of(source, row, backing) == owner);
    rows
}

fn owner_of(source: &Source, row: &Row, backing: Backing) -> MappingOwner {
    MappingOwner::of(&source.model.stacks.places(row.stack), backing)
}
