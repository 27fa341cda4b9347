//! Findings, ranked by the bytes that they explain. The verdict is the first.

mod blocks;
mod clear;
mod resident;
mod space;
mod stranded;

use std::cmp::Reverse;

use tracer_format::{
    amount::{Amount, about},
    ids::Nanos,
    model::{Model, Place, Process},
    recording::{Fate, Layer, Memory},
    units::{counted, size},
};

use self::resident::Eldest;
use super::{
    accounting::Accounting,
    culprit::{RankedStack, rank},
    exempt::Exempt,
    pace::GrowthRates,
    runtime::head,
    suppress::Suppression,
    trend::MATERIAL,
    view::{Row, Unit, View, live_in, total},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    NoGrowth,
    Outlived,
    Stranded,
    HeapGrowth,
    AllocatorRetention,
    MappedGrowth,
    ThreadStacks,
    OutsideProcess,
    Unknown,
}

impl Kind {
    /// The view that shows its stacks, if `live` does not.
    pub fn view(self) -> Option<View> {
        match self {
            Self::Stranded => Some(View::Stranded),
            Self::MappedGrowth | Self::ThreadStacks => Some(View::Mapped),
            Self::AllocatorRetention => Some(View::Peak),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NoGrowth => "no-growth",
            Self::Outlived => "outlived",
            Self::Stranded => "stranded",
            Self::HeapGrowth => "heap-growth",
            Self::AllocatorRetention => "allocator-retention",
            Self::MappedGrowth => "mapped-growth",
            Self::ThreadStacks => "thread-stacks",
            Self::OutsideProcess => "outside-process",
            Self::Unknown => "unknown",
        }
    }

    pub fn is_alarm(self) -> bool {
        !matches!(self, Self::NoGrowth | Self::Unknown)
    }
}

pub struct Finding<'a> {
    pub kind: Kind,
    pub bytes: u64,
    /// One sentence each. `next` is empty where there is nothing to do.
    pub summary: String,
    pub next: String,
    /// The stack that holds the most, from root to leaf.
    pub stack: Vec<&'a Place>,
    pub per_second: Option<i64>,
    /// For a finding of mappings, whose `bytes` are those that are resident.
    address_space: Option<u64>,
}

impl Finding<'_> {
    fn new(kind: Kind, bytes: u64, summary: String, next: impl Into<String>) -> Self {
        Self {
            kind,
            bytes,
            summary,
            next: next.into(),
            stack: Vec::new(),
            per_second: None,
            address_space: None,
        }
    }
}

pub struct Assessment<'a> {
    /// Never empty.
    pub findings: Vec<Finding<'a>>,
    pub exempt: Exempt,
    pub accounting: Option<Accounting>,
}

impl<'a> Assessment<'a> {
    pub fn of(model: &'a Model, process: &'a Process, suppressions: &[Suppression]) -> Self {
        Self::among(model, process, suppressions, &Eldest::default())
    }

    /// Of each listed process.
    pub fn all(
        model: &'a Model,
        suppressions: &[Suppression],
    ) -> impl Iterator<Item = (&'a Process, Self)> {
        let eldest = Eldest::default();
        model.processes().map(move |it| (it, Self::among(model, it, suppressions, &eldest)))
    }

    fn among(
        model: &'a Model,
        process: &'a Process,
        suppressions: &[Suppression],
        eldest: &Eldest,
    ) -> Self {
        let process = process.whole();
        let (exempt, accounting) =
            (Exempt::find(model, process, suppressions), Accounting::of(model, process));
        let findings = Judge { model, process, exempt: &exempt, accounting, eldest }.findings();
        Self { findings, exempt, accounting }
    }

    pub fn verdict(&self) -> &Finding<'a> {
        &self.findings[0]
    }
}

struct Judge<'a, 'b> {
    model: &'a Model,
    process: &'a Process,
    exempt: &'b Exempt,
    accounting: Option<Accounting>,
    eldest: &'b Eldest,
}

/// The stack that holds the most of some rows, and words for it.
struct Source<'a> {
    stack: Vec<&'a Place>,
    /// The share of the function that heads it, as in "80% from f".
    share: String,
    /// That function and its line.
    site: String,
    amount: Amount,
    per_second: Option<i64>,
}

impl<'a> Source<'a> {
    fn finding(self, kind: Kind, summary: String, next: impl Into<String>) -> Finding<'a> {
        Finding {
            stack: self.stack,
            per_second: self.per_second,
            ..Finding::new(kind, self.amount.bytes, summary, next)
        }
    }

    /// Words that follow an amount, if it grows.
    fn pace(&self) -> String {
        self.per_second
            .filter(|&it| it > 0)
            .map(|it| format!(", at {} a second", size(it as u64)))
            .unwrap_or_default()
    }
}

impl<'a> Judge<'a, '_> {
    fn findings(&self) -> Vec<Finding<'a>> {
        if let Some(cut) = self.cut() {
            return vec![cut];
        }
        let blind = self.blindness();
        let mut findings = Vec::new();
        if blind.is_none() {
            findings.extend(self.heap());
            self.process.pools.iter().for_each(|&pool| findings.extend(self.pool(pool)));
        }
        if self.process.fate != Some(Fate::Replaced) {
            let retention = self.retention().filter(|_| blind.is_none());
            findings.extend(
                [retention, self.thread_stacks(), self.mapped(blind.is_none()), self.outside()]
                    .into_iter()
                    .flatten(),
            );
            findings.extend(self.unexplained(&findings).filter(|_| blind.is_none()));
        }
        weigh_address_space(&mut findings);
        findings.sort_by_key(|finding| Reverse(finding.bytes));
        if findings.is_empty() {
            findings.push(blind.unwrap_or_else(|| self.all_clear()));
        }
        findings
    }

    /// What is live in a layer and may be blamed.
    fn live(&self, layer: Layer) -> Vec<Row> {
        live_in(self.process, layer).filter(|row| !self.exempt.covers(row)).collect()
    }

    fn has_exited(&self) -> bool {
        matches!(self.process.fate, Some(Fate::Exited(_))) && self.process.heap_cut.is_none()
    }

    /// The middle of the time for which the heap was traced.
    fn halfway(&self) -> Nanos {
        self.process.started + self.model.heap_window(self.process) / 2
    }

    /// The change in one of the kernel's figures while the heap was traced.
    fn memory_growth(&self, figure: fn(&Memory) -> u64) -> u64 {
        let end = self.process.started.saturating_add(self.model.heap_window(self.process));
        let mut samples = self.process.memory.iter().take_while(|it| it.time <= end).map(figure);
        let first = samples.next().unwrap_or(0);
        samples.last().unwrap_or(0).saturating_sub(first)
    }

    fn source(&self, rows: &[Row]) -> Option<Source<'a>> {
        let ranked = rank(self.model, rows.iter().copied(), Unit::Bytes, false);
        let function = |culprit: &RankedStack<'a>| culprit.places[head(&culprit.places)];
        let (top, amount) = (ranked.first()?, total(rows));
        let place @ Place { name, .. } = function(top);
        let part: Amount =
            ranked.iter().filter(|it| function(it).name == *name).map(|it| it.amount).sum();
        let share = match u128::from(part.bytes) * 100 / u128::from(amount.bytes.max(1)) {
            _ if part.bytes == amount.bytes => format!("all from {name}"),
            percent => format!("{percent}% from {name}"),
        };
        let per_second = GrowthRates::of(self.model, self.process).per_second(rows);
        Some(Source {
            stack: self.model.stacks.places(top.rows[0].stack),
            share,
            site: place.located(),
            amount,
            per_second,
        })
    }

    fn spell(&self, amount: Amount, layer: Layer) -> String {
        let about = about(layer == Layer::Heap && self.process.is_sampled());
        format!("{about}{} in {about}{}", size(amount.bytes), counted(amount.blocks, "block"))
    }
}

/// Address space runs out too. It counts in full unless another finding holds more memory.
fn weigh_address_space(findings: &mut [Finding]) {
    let most = findings
        .iter()
        .filter(|it| it.address_space.is_none())
        .map(|it| it.bytes)
        .max()
        .unwrap_or(0);
    for finding in findings {
        if let Some(mapped) = finding.address_space.filter(|_| most < MATERIAL.max(finding.bytes)) {
            finding.bytes = mapped;
        }
    }
}
