//! Maps the event names that the `perf` tool uses to event types and numbers.

use tracer_linux::sys::perf::{self, Attributes};

const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
pub const TRACEPOINT: u32 = 2;
const CACHE: u32 = 3;
const RAW: u32 = 4;

/// Indexed by event number. Each entry is a name followed by its aliases.
const HARDWARE_NAMES: [&str; 10] = [
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE_NAMES: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const CACHE_OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

struct NamedEvent {
    /// The name and its aliases, separated by spaces.
    names: String,
    kind: u32,
    config: u64,
}

impl NamedEvent {
    fn attributes(&self) -> Attributes {
        Attributes { kind: self.kind, config: self.config, ..Attributes::default() }
    }
}

/// Every event that has a fixed name.
fn all() -> impl Iterator<Item = NamedEvent> {
    let numbered = |table: &'static [&str], kind| {
        table.iter().zip(0..).map(move |(names, config)| NamedEvent {
            names: names.to_string(),
            kind,
            config,
        })
    };
    let caches = CACHES.into_iter().zip(0..).flat_map(|(cache, id)| {
        let operations = CACHE_OPERATIONS.as_flattened().iter().zip(0..);
        operations.map(move |(operation, index)| NamedEvent {
            names: format!("{cache}-{operation}"),
            kind: CACHE,
            config: id | (index / 2) << 8 | (index % 2) << 16,
        })
    });
    numbered(&SOFTWARE_NAMES, SOFTWARE).chain(numbered(&HARDWARE_NAMES, HARDWARE)).chain(caches)
}

/// Finds an event by its fixed name, or by `r` followed by a raw event's hexadecimal code.
pub fn look_up(name: &str) -> Option<Attributes> {
    let named =
        all().find(|event| event.names.split(' ').any(|alias| alias.eq_ignore_ascii_case(name)));
    named.map(|event| event.attributes()).or_else(|| {
        let config = u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?;
        Some(Attributes { kind: RAW, config, ..Attributes::default() })
    })
}

pub fn is_clock(event: &Attributes) -> bool {
    event.kind == SOFTWARE && event.config < 2
}

/// Whether the event counts context switches or CPU migrations, which always happen in kernel mode.
pub fn is_scheduling(event: &Attributes) -> bool {
    event.kind == SOFTWARE && matches!(event.config, 3 | 4)
}

/// Lists the events that can be opened on this machine, for an error message.
pub fn available() -> String {
    let works = |event: &NamedEvent| {
        let attributes = Attributes { flags: perf::DISABLED, ..event.attributes() };
        perf::open(attributes, 0, None).is_ok()
    };
    let names: Vec<_> = all()
        .filter(works)
        .filter_map(|event| Some(event.names.split(' ').next()?.to_owned()))
        .collect();
    format!(
        "this machine has cpu, off-cpu, faults, {}, and tracepoints as SUBSYSTEM:NAME",
        names.join(", ")
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_map_to_the_same_numbers_as_in_perf() {
        let number = |name| super::look_up(name).map(|event| (event.kind, event.config));
        assert_eq!(
            ["cs", "instructions", "r1a8"].map(number),
            [Some((1, 3)), Some((0, 1)), Some((4, 0x1a8))]
        );
        assert_eq!(["dTLB-store-misses", "rubbish"].map(number), [Some((3, 0x1_0103)), None]);
    }
}
