//! The fuzz targets. Each takes arbitrary bytes, and must not panic, hang or use much memory.
//!
//! `corpus/` has the seed inputs, and the inputs that have found a bug.

mod text;

use std::{
    io,
    sync::{Arc, LazyLock},
};

use tracer_analysis::{
    View,
    budget::{Budget, Measure, Outcome},
};
use tracer_capture::{
    allocator::{self, pool},
    backend::{ebpf, shm},
    event::StackCopy,
    unwind::Unwinder,
};
use tracer_format::{
    ids::{ProcessId, SECOND},
    model::{Filter, Model, TimeRange},
    recording::{self, MAGIC},
};
use tracer_linux::{
    binary::{Binary, Elf},
    procfs::in_memory,
};
use tracer_report::{Format, Options, diff::Diff};

pub use self::text::{sizes, suppressions};
use crate::session;

const MEMORY_LIMIT: usize = 64 << 20;

/// The input is two bytes that choose the report options, followed by either a whole recording or
/// the records of one chunk. Bare records are accepted because a fuzzer cannot guess a checksum.
pub fn recording(input: &[u8]) {
    let Some((&choice, bytes)) = input.split_first_chunk() else { return };
    let file =
        if bytes.starts_with(&MAGIC) { bytes.to_vec() } else { recording::from_chunk(bytes) };
    let cut = match choice[1] >> 6 {
        1 => TimeRange::new(SECOND / 20, None),
        2 => TimeRange::new(0, Some(SECOND / 20)),
        _ => TimeRange::default(),
    };
    if let Ok((model, _)) = Model::read(&file[..], cut, MEMORY_LIMIT, &mut |_| {}) {
        write_report(&model, choice);
    }
}

fn write_report(model: &Model, [first, second]: [u8; 2]) {
    let bit = |at: u8| second >> at & 1 == 1;
    let views = View::ALL.map(View::name);
    let view = views.into_iter().chain(["cpu", "wall", "faults"]).nth(usize::from(first >> 3));
    let any = |at, text: &str| Vec::from_iter(bit(at).then(|| text.to_owned()));
    let (threads, functions) = (any(0, "w*"), any(1, "a"));
    let measures = [Measure::Blocks(View::Live), Measure::ResidentGrowth];
    let (_, format) = Format::NAMED[usize::from(first & 7) % Format::NAMED.len()];
    let options = Options {
        per_thread: bit(2),
        layer: model.pools.first().filter(|_| bit(3)).cloned(),
        budgets: measures.map(|measure| Budget { measure, limit: 1 << 40 }).into(),
        filter: Filter { threads, functions, group_threads: bit(4), ..Filter::default() },
        ..Options::new(format, view)
    };
    if options.mismatch(model).is_some() {
        return;
    }
    // A flame graph may refuse figures that are too large.
    let _ = if bit(5) && Diff::FORMATS.contains(&options.format) {
        Diff::new([model, model], &options, Some(0), None).write(&mut io::sink())
    } else {
        tracer_report::write(model, &options, &mut io::sink())
    };
    if model.is_truncated() {
        let (outcome, _) = options.outcome(model);
        assert!(outcome != Outcome::Met, "a partial recording must not meet a budget");
    }
}

/// The input is a byte that chooses the sampling, followed by length-prefixed ring buffer records.
pub fn events(input: &[u8]) {
    let Some((&choice, mut rest)) = input.split_first() else { return };
    let records = std::iter::from_fn(move || {
        let len = *rest.split_off_first()?;
        rest.split_off(..usize::from(len))
    });
    // Events that contradict each other end the trace with an error.
    if let Ok(model) = session::replay(choice, |_, sink| ebpf::fuzzing::feed(records, sink)) {
        write_report(&model, [choice & 0xf8, 0]);
    }
}

/// The input is a byte that chooses the sampling, followed by the steps of [`shm::fuzzing`].
pub fn rings(input: &[u8]) {
    static BINARY: LazyLock<Arc<Binary>> = LazyLock::new(|| {
        let file = in_memory(include_bytes!("corpus/sites/allocator.so")).ok();
        let elf = file.and_then(Elf::new).expect("an ELF file");
        Arc::new(Binary::standalone("allocator.so".into(), elf, None))
    });
    let Some((&choice, steps)) = input.split_first() else { return };
    let mut written = None;
    let model = session::replay(choice, |settings, sink| {
        written = shm::fuzzing::feed(steps, &BINARY, settings, sink);
    });
    let model = model.expect("nothing that a process writes may end the trace");
    if let Some(written) = written.filter(|_| choice & 3 == 0) {
        let sites = model.processes().flat_map(|process| process.heap.sites.values());
        let counted: u64 = sites.map(|site| site.allocated.blocks).sum();
        assert_eq!(counted, written, "an exact trace of undamaged rings has every allocation");
    }
    write_report(&model, [choice & 0xf8, 0]);
}

/// The input is either a function's machine code or an ELF file. For an ELF file, this plans the
/// allocator probes and unwinds from addresses throughout the file.
pub fn sites(input: &[u8]) {
    let Some(elf) = in_memory(input).ok().and_then(Elf::new) else {
        return allocator::check_entry_site(input);
    };
    let binary = Arc::new(Binary::standalone("fuzzed".into(), elf, None));
    for return_probes in [true, false] {
        let plan = allocator::plan(&binary, return_probes);
        assert!(plan.probes().all(|probe| binary.elf.address_of(probe.offset).is_some()));
    }
    let pools =
        ["get:put", "usdt:app:take:usdt:app:give"].map(|text| pool::parse(text).expect("a pool"));
    pool::Search::new(pools.into()).look_in(&binary);

    let (mut unwinder, process, base) = (Unwinder::new(16), ProcessId(1), 1 << 20);
    unwinder.map(process, 0..input.len() as u64, 0, binary);
    for ip in (0..input.len() as u64).step_by(61) {
        let (interrupted, sp, fp) = (ip % 2 == 0, base, base + 64);
        let stack = StackCopy {
            ip,
            interrupted,
            sp,
            fp,
            link: ip,
            base,
            bytes: input,
            ..Default::default()
        };
        unwinder.unwind(process, Some(&stack), &[]);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn undamaged_rings_lose_no_allocation(steps in vec(0..0xe0u8, 0..400)) {
            super::rings(&[&[0], &steps[..]].concat());
        }

        #[test]
        fn damaged_rings_never_end_the_trace(input in vec(any::<u8>(), 0..400)) {
            super::rings(&input);
        }
    }

    #[test]
    fn no_corpus_input_panics() {
        let targets = [
            ("recording", super::recording as fn(&[u8])),
            ("events", super::events),
            ("rings", super::rings),
            ("cores", tracer_heap::fuzzing::core),
            ("heap", tracer_heap::fuzzing::walkers),
            ("sites", super::sites),
            ("sizes", super::sizes),
            ("suppressions", super::suppressions),
        ];
        for (name, target) in targets {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fuzz/corpus").join(name);
            let paths: Vec<_> =
                fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
            assert!(!paths.is_empty(), "{name}");
            for path in paths {
                println!("{}", path.display());
                target(&fs::read(path).unwrap());
            }
        }
    }
}
