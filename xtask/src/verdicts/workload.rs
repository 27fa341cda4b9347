//! What a workload is, and which part of the corpus it belongs to.

use nix::sys::signal::Signal;

use super::{
    load::{IDLE, Load},
    real, synthetic,
};

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// The command. `{sources}`, `{programs}` and `{port}` are replaced in it, and `""` is an empty argument.
    pub line: &'static str,
    /// A last argument, which may have spaces.
    pub script: Option<&'static str>,
    pub load: Load,
    /// What ends a server.
    pub signal: Signal,
    /// `FUNCTION BYTES RATE`, for the preloaded library of `tests/corpus/fault.c`.
    pub fault: Option<&'static str>,
    /// The functions, native or interpreted, that a report may blame, separated by spaces.
    blame: &'static str,
    pub is_quick: bool,
}

pub const fn workload(name: &'static str, line: &'static str) -> Workload {
    Workload {
        name,
        line,
        script: None,
        load: IDLE,
        signal: Signal::SIGTERM,
        fault: None,
        blame: "",
        is_quick: false,
    }
}

impl Workload {
    pub const fn script(self, script: &'static str) -> Self {
        Self { script: Some(script), ..self }
    }

    pub const fn load(self, load: Load) -> Self {
        Self { load, ..self }
    }

    pub const fn signal(self, signal: Signal) -> Self {
        Self { signal, ..self }
    }

    pub const fn fault(self, fault: &'static str) -> Self {
        Self { fault: Some(fault), ..self }
    }

    pub const fn blame(self, blame: &'static str) -> Self {
        Self { blame, ..self }
    }

    pub const fn quick(self) -> Self {
        Self { is_quick: true, ..self }
    }

    pub fn accepted_functions(&self) -> impl Iterator<Item = &'static str> {
        self.blame.split_whitespace().chain(self.fault.and_then(|it| it.split(' ').next()))
    }

    pub fn is_healthy(&self) -> bool {
        self.accepted_functions().next().is_none()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Tuning,
    HeldOut,
}

impl Part {
    pub const ALL: [Self; 2] = [Self::Tuning, Self::HeldOut];

    pub fn name(self) -> &'static str {
        ["tuning", "held out"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub workload: &'static Workload,
    pub part: Part,
}

/// Every third workload of each list is held out, so new ones go at the end of their list.
pub fn corpus() -> impl Iterator<Item = Entry> {
    let lists = [synthetic::HEALTHY, synthetic::GROWING, real::HEALTHY, real::GROWING];
    lists.into_iter().flat_map(|list| list.iter().enumerate()).map(|(index, workload)| Entry {
        workload,
        part: if index % 3 == 2 { Part::HeldOut } else { Part::Tuning },
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn only_growing_workloads_name_a_function() {
        assert!(synthetic::HEALTHY.iter().chain(real::HEALTHY).all(Workload::is_healthy));
        assert!(!synthetic::GROWING.iter().chain(real::GROWING).any(Workload::is_healthy));
    }

    #[test]
    fn names_are_unique() {
        let names: HashSet<_> = corpus().map(|it| it.workload.name).collect();
        assert_eq!(names.len(), corpus().count());
    }

    #[test]
    fn no_quick_workload_is_held_out() {
        assert!(corpus().all(|it| !it.workload.is_quick || it.part == Part::Tuning));
    }
}
