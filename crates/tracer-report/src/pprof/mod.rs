//! Profiles for pprof, Parca and Pyroscope: gzipped protocol buffers, with every frame named.

mod fold;
mod message;

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    io::{self, Write},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use prost::Message;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tracer_format::{
    amount::Amount,
    ids::SECOND,
    model::{Model, Place, Process, Thread},
};

pub use self::fold::Limits;
use self::message::{Function, Label, Line, Location, Mapping, Sample, ValueType};
use super::{
    Options,
    weights::{WeightedStack, Weights},
};

/// The sample types of a Go heap profile, in Go's order. Tools recognize a heap profile by them.
const HEAP: [(&str, &str); 4] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
];
/// Each module's synthetic addresses lie in a range of this many bits.
const ADDRESS_BITS: u32 = 44;
/// A scraper in Kubernetes adds a label `container` of its own, for the agent's container.
pub const CONTAINER_LABEL: &str = "traced_container";

/// Writes one view, using Go's name for its sample type where Go has one.
pub(crate) fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let weights = Weights::new(model, options);
    let (view, unit) = (weights.view(), weights.unit());
    let stem = match view {
        "live" => "inuse",
        "allocated" => "alloc",
        name => name,
    };
    let (name, unit) = match unit {
        _ if !weights.shows_blocks() => (view.to_owned(), unit),
        "blocks" => (format!("{stem}_objects"), "count"),
        _ => (format!("{stem}_space"), unit),
    };
    let mut profile = Profile::new(&[(&name, unit)], (&name, unit));
    for process in model.processes() {
        for WeightedStack { thread, places, value } in weights.stacks(process) {
            profile.add(process, model.thread(thread), &places, &[value]);
        }
    }
    profile.note_warnings(model);
    let start = (model.start.unix_seconds.max(0) as u64).saturating_mul(SECOND);
    let [start, length] =
        [start.saturating_add(model.since), model.now.saturating_sub(model.since)]
            .map(Duration::from_nanos);
    profile.write(Span { start, length }, out)
}

/// The time that a profile covers.
#[derive(Clone, Copy)]
pub struct Span {
    /// Since the Unix epoch.
    pub start: Duration,
    /// Zero for the state at one moment. Parca takes any other profile for a difference.
    pub length: Duration,
}

/// Builds a pprof profile.
#[derive(Default)]
pub struct Profile {
    message: message::Profile,
    strings: FxHashMap<String, i64>,
    mappings: FxHashMap<i64, u64>,
    functions: FxHashMap<(i64, i64), u64>,
    locations: FxHashMap<Place, u64>,
    samples: BTreeMap<(Vec<u64>, Vec<Label>), Vec<i64>>,
}

impl Profile {
    /// Each sample type, and the period, is a pair of a name and a unit.
    fn new(values: &[(&str, &str)], period: (&str, &str)) -> Self {
        let mut profile = Self::default();
        profile.string("");
        let mut typed = |&(kind, unit): &(&str, &str)| ValueType {
            kind: profile.string(kind),
            unit: profile.string(unit),
        };
        let (sample_types, period_type) =
            (values.iter().map(&mut typed).collect(), Some(typed(&period)));
        // The values are scaled already, whatever the sampling was.
        profile.message =
            message::Profile { sample_types, period_type, period: 1, ..profile.message };
        profile
    }

    pub fn of_heap() -> Self {
        Self::new(&HEAP, ("space", "bytes"))
    }

    pub fn of_cpu() -> Self {
        Self::new(&[("cpu", "nanoseconds")], ("cpu", "nanoseconds"))
    }

    /// Sets the sample type that tools show by default.
    pub fn prefer(&mut self, value: &str) {
        self.message.default_sample_type = self.string(value);
    }

    pub fn note_warnings(&mut self, model: &Model) {
        for warning in super::warnings(model).iter().take(20) {
            let comment = self.string(warning);
            self.message.comments.push(comment);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    /// Adds the live blocks of the processes whose heap is currently traced. With `allocated`, also
    /// adds everything that they have allocated.
    pub fn add_heaps(&mut self, model: &Model, allocated: bool) {
        for process in model.processes().filter(|process| process.is_current()) {
            for (&(thread, stack), site) in &process.heap.sites {
                let (all, live) =
                    (if allocated { site.allocated } else { Amount::default() }, site.live());
                if !(all.is_empty() && live.is_empty()) {
                    let values = [all.blocks, all.bytes, live.blocks, live.bytes];
                    self.add(process, model.thread(thread), &model.stacks.places(stack), &values);
                }
            }
        }
    }

    /// `places` run from the root to the leaf. Values that are left out at the end are zero.
    pub fn add(&mut self, process: &Process, thread: &Thread, places: &[&Place], values: &[u64]) {
        // The pid is a numeric label, because Pyroscope creates a series for each set of text
        // labels.
        let mut labels =
            vec![Label { key: self.string("pid"), text: 0, number: process.pid.into() }];
        let container = process.container_label();
        for (key, text) in [
            ("process", Some(&process.name)),
            ("thread", Some(&thread.name)),
            (CONTAINER_LABEL, container.as_ref()),
        ] {
            if let Some(text) = text.filter(|text| !text.is_empty()) {
                labels.push(Label { key: self.string(key), text: self.string(text), number: 0 });
            }
        }
        let locations = places.iter().rev().map(|place| self.location(place)).collect();
        self.add_sample(locations, labels, values.iter().copied());
    }

    fn add_sample(
        &mut self,
        locations: Vec<u64>,
        labels: Vec<Label>,
        values: impl Iterator<Item = u64>,
    ) {
        let zeros = || vec![0; self.message.sample_types.len()];
        let sums = self.samples.entry((locations, labels)).or_insert_with(zeros);
        sums.iter_mut()
            .zip(values)
            .for_each(|(sum, value)| *sum = sum.saturating_add_unsigned(value));
    }

    fn string(&mut self, text: &str) -> i64 {
        self.strings.get(text).copied().unwrap_or_else(|| {
            self.message.strings.push(text.into());
            *self.strings.entry(text.into()).or_insert(self.message.strings.len() as i64 - 1)
        })
    }

    /// Grafana Alloy computes the difference between scrapes from stack addresses alone. A
    /// recording has no addresses, so each location gets a synthetic address that depends only on
    /// its names.
    fn location(&mut self, place: &Place) -> u64 {
        if let Some(&id) = self.locations.get(place) {
            return id;
        }
        let [name, file, module] =
            [&place.name, &place.file, &place.module].map(|it| self.string(it));
        let start = (FxBuildHasher.hash_one(&place.module) % 0xffff + 1) << ADDRESS_BITS;
        let message::Profile { mappings, functions, locations, .. } = &mut self.message;
        let mapping = *self.mappings.entry(module).or_insert_with(|| {
            let (id, limit) = (mappings.len() as u64 + 1, start + (1 << ADDRESS_BITS));
            let [has_functions, has_files, has_lines, has_inlined] = [true; 4];
            mappings.push(Mapping {
                id,
                start,
                limit,
                file: module,
                has_functions,
                has_files,
                has_lines,
                has_inlined,
            });
            id
        });
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            functions.push(Function { id: functions.len() as u64 + 1, name, file });
            functions.len() as u64
        });
        let address = start + FxBuildHasher.hash_one(place) % (1 << ADDRESS_BITS);
        let (id, lines) =
            (locations.len() as u64 + 1, vec![Line { function, line: place.line.into() }]);
        locations.push(Location { id, mapping, address, lines });
        *self.locations.entry(place.clone()).or_insert(id)
    }

    fn samples(&self) -> impl Iterator<Item = Sample> {
        self.samples.iter().map(|((locations, labels), values)| Sample {
            locations: locations.clone(),
            values: values.clone(),
            labels: labels.clone(),
        })
    }

    pub fn write(mut self, span: Span, out: &mut dyn Write) -> io::Result<()> {
        [self.message.time_nanos, self.message.duration_nanos] =
            [span.start, span.length].map(|it| it.as_nanos().try_into().unwrap_or(i64::MAX));
        self.message.samples = self.samples().collect();
        let mut out = GzEncoder::new(out, Compression::fast());
        out.write_all(&self.message.encode_to_vec())?;
        out.try_finish()
    }
}
