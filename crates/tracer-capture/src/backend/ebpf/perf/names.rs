//! Perf's names for events.

use tracer_linux::sys::perf::{self, Attributes};

const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
pub const TRACEPOINT: u32 = 2;
const CACHE: u32 = 3;
const RAW: u32 = 4;

/// In the order of their numbers, each with its aliases.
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

/// Every event with a fixed name: its names, type and number.
fn all() -> impl Iterator<Item = (String, u32, u64)> {
    let numbered = |names: &'static [&str], kind| {
        names.iter().zip(0..).map(move |(it, at)| (it.to_string(), kind, at))
    };
    let caches = CACHES.into_iter().zip(0..).flat_map(|(cache, id)| {
        let names = CACHE_OPERATIONS.as_flattened().iter().zip(0..);
        names.map(move |(name, at)| {
            (format!("{cache}-{name}"), CACHE, id | (at / 2) << 8 | (at % 2) << 16)
        })
    });
    numbered(&SOFTWARE_NAMES, SOFTWARE).chain(numbered(&HARDWARE_NAMES, HARDWARE)).chain(caches)
}

/// A fixed name, or `r` and a raw event's hexadecimal code.
pub fn look_up(name: &str) -> Option<Attributes> {
    let named = all().find(|event| event.0.split(' ').any(|it| it.eq_ignore_ascii_case(name)));
    let raw = || Some((RAW, u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?));
    let (kind, config) = named.map(|event| (event.1, event.2)).or_else(raw)?;
    Some(Attributes { kind, config, ..Attributes::default() })
}

pub fn is_clock(event: &Attributes) -> bool {
    event.kind == SOFTWARE && event.config < 2
}

/// Switches and migrations, which all happen in the kernel whoever causes them.
pub fn is_scheduling(event: &Attributes) -> bool {
    event.kind == SOFTWARE && matches!(event.config, 3 | 4)
}

/// The events that can be opened here, for an error message.
pub fn available() -> String {
    let works = |event: &(String, u32, u64)| {
        let attributes = Attributes {
            kind: event.1,
            config: event.2,
            flags: perf::DISABLED,
            ..Attributes::default()
        };
        perf::open(attributes, 0, None).is_ok()
    };
    let names: Vec<_> = all()
        .filter(works)
        .filter_map(|event| Some(event.0.split(' ').next()?.to_owned()))
        .collect();
    format!(
        "this machine has cpu, off-cpu, faults, {}, and tracepoints as SUBSYSTEM:NAME",
        names.join(", ")
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_give_perfs_numbers() {
        let number = |name| super::look_up(name).map(|event| (event.kind, event.config));
        assert_eq!(
            ["cs", "instructions", "r1a8"].map(number),
            [Some((1, 3)), Some((0, 1)), Some((4, 0x1a8))]
        );
        assert_eq!(["dTLB-store-misses", "rubbish"].map(number), [Some((3, 0x1_0103)), None]);
    }
}
