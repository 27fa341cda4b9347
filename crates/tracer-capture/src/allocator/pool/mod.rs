//! Finds the custom pools that the user has named, and plans their probes.
//!
//! A pool's function may throw, so it is probed at its return instructions and never with a return
//! probe.

mod names;
mod planner;
mod spec;
mod usdt;

use std::sync::Arc;

use tracer_format::spelling;
use tracer_linux::binary::{Binary, Function, demangle};

use self::{
    planner::Planner,
    spec::{Name, Side},
};
pub use self::{
    planner::Probe,
    spec::{Size, Spec, parse},
};

/// How many searched files are kept, in order to suggest names when a pool is not found.
const MAX_SEARCHED: usize = 128;
const MAX_SUGGESTED: usize = 4;

/// The probes for one pool in one file.
pub struct PoolProbes {
    /// The pool's position among the `--pool` options.
    pub number: u32,
    pub probes: Vec<Probe>,
    /// The functions that the probes are in. There are none for USDT markers.
    pub functions: Vec<PoolFunction>,
}

pub struct PoolFunction {
    pub function: Function,
    /// It hands blocks out. Otherwise it takes them back.
    pub takes: bool,
}

impl Spec {
    /// A marker is too short for the gate's jump, so it needs a probe.
    pub fn has_marker(&self) -> bool {
        [&self.take, &self.give].iter().any(|side| matches!(side.name, Name::Marker(..)))
    }
}

fn functions_of(binary: &Binary, side: &Side, takes: bool) -> Vec<PoolFunction> {
    let Name::Function(name) = &side.name else { return Vec::new() };
    names::find(binary, name)
        .into_values()
        .flatten()
        .map(|function| PoolFunction { function, takes })
        .collect()
}

#[derive(Clone)]
enum State {
    Missing,
    /// The pool's functions exist, but cannot be traced as specified. The string says why.
    Unusable(String),
    Found,
}

/// Searches each newly mapped file for the pools. Both sides of a pool must be in the same file.
#[derive(Clone)]
pub struct Search {
    pools: Vec<(Spec, State)>,
    searched: Vec<Arc<Binary>>,
}

impl Search {
    pub fn new(specs: Vec<Spec>) -> Self {
        Self {
            pools: specs.into_iter().map(|it| (it, State::Missing)).collect(),
            searched: Vec::new(),
        }
    }

    pub fn look_in(&mut self, binary: &Arc<Binary>) -> Vec<PoolProbes> {
        let mut found = Vec::new();
        for (number, (spec, state)) in (0..).zip(&mut self.pools) {
            let sides = [(&spec.give, false), (&spec.take, true)];
            match sides.map(|(side, takes)| Planner { binary, side, takes, number }.plan()) {
                [Ok(gives), Ok(takes)] if gives.is_empty() || takes.is_empty() => {}
                [Ok(mut probes), Ok(takes)] => {
                    probes.extend(takes);
                    let functions = sides
                        .into_iter()
                        .flat_map(|(side, takes)| functions_of(binary, side, takes));
                    found.push(PoolProbes { number, probes, functions: functions.collect() });
                    *state = State::Found;
                }
                [Err(reason), _] | [_, Err(reason)] if !matches!(state, State::Found) => {
                    *state = State::Unusable(reason)
                }
                _ => {}
            }
        }
        if self.pools.iter().all(|(_, state)| matches!(state, State::Found)) {
            self.searched.clear();
        } else if self.searched.len() < MAX_SEARCHED {
            self.searched.push(binary.clone());
        }
        found
    }

    /// An error message for the first pool that was not found. Returns `None` until a file has been
    /// searched.
    pub fn error_message(&self) -> Option<String> {
        self.pools.iter().filter(|_| !self.searched.is_empty()).find_map(
            |(spec, state)| match state {
                State::Found => None,
                State::Unusable(reason) => Some(format!("--pool: {reason}")),
                State::Missing => Some(format!("--pool: {}", self.explain_missing(spec))),
            },
        )
    }

    /// Explains why a pool was not found, and suggests similar names.
    fn explain_missing(&self, spec: &Spec) -> String {
        let is_there = |side: &Side| {
            let planner = |binary| Planner { binary, side, takes: false, number: 0 };
            self.searched.iter().any(|it| !planner(it).plan().is_ok_and(|it| it.is_empty()))
        };
        let Some(side) = [&spec.take, &spec.give].into_iter().find(|side| !is_there(side)) else {
            return format!(
                "{} and {} are in different files; name two from the same file",
                spec.take.name, spec.give.name
            );
        };
        let files = || self.searched.iter().filter(|binary| planner::matches_file(side, binary));
        if let Some(file) = side.file.as_ref().filter(|_| files().next().is_none()) {
            let names = self.searched.iter().filter_map(|it| it.path.file_name()?.to_str());
            return format!(
                "no file named {file} is loaded{}",
                suggest(file, names, "check its name")
            );
        }
        let mut known = Vec::new();
        for binary in files() {
            match side.name {
                Name::Marker(..) => {
                    let markers = usdt::markers(&binary.elf).into_iter();
                    known.extend(markers.map(|it| Name::Marker(it.provider, it.name).to_string()));
                }
                Name::Function(_) => binary.symbols(|symbol, function| {
                    known.extend(
                        function.map(|_| names::short(&demangle(&String::from_utf8_lossy(symbol)))),
                    );
                }),
            }
        }
        let fix = "if it is inlined or stripped, keep it as a function, or add USDT markers";
        format!(
            "{} was not found{}",
            side.name,
            suggest(&side.name.to_string(), known.iter().map(String::as_str), fix)
        )
    }
}

fn suggest<'a>(typed: &str, known: impl Iterator<Item = &'a str>, otherwise: &str) -> String {
    match spelling::nearest(typed, known, MAX_SUGGESTED) {
        near if near.is_empty() => format!("; {otherwise}"),
        near => format!("; the closest names are {}", near.join(", ")),
    }
}
