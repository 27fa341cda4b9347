//! Every allocation call, on every allocator, counts as one block of the requested size.

use crate::harness::*;

const JEMALLOC: &str = "env LD_PRELOAD=libjemalloc.so.2";
pub const PRELOADS: [(&str, &str); 4] = [
    ("", "glibc"),
    (JEMALLOC, "jemalloc"),
    ("env LD_PRELOAD=libtcmalloc_minimal.so.4", "tcmalloc"),
    ("env LD_PRELOAD=libmimalloc.so.2", "mimalloc"),
];

fn assert_allocator(traced: &Traced, allocator: &str) {
    let used = &traced.process()["allocators"];
    assert!(used.as_array().unwrap().contains(&allocator.into()), "{allocator} is not in {used}");
}

fn assert_calls(options: &str, program: &str, allocator: &str) {
    let trace = |scenario| {
        run(&format!("--sample all {options}"), &format!("{program} {scenario}")).exact()
    };
    // jemalloc has no pvalloc, and cannot free the block that glibc's would give.
    let pvalloc = allocator != "musl" && !program.starts_with(JEMALLOC);
    let traced = trace(if pvalloc || allocator == "musl" { "forms" } else { "forms 1" });
    assert_allocator(&traced, allocator);
    let (allocated, live) = (traced.view("allocated"), traced.view("live"));
    let mut forms = vec![
        ("by_malloc", 101),
        ("by_large_malloc", 64 << 20),
        ("by_calloc", 102),
        ("by_aligned_alloc", 128),
        ("by_realloc_of_null", 103),
        ("by_posix_memalign", 108),
        ("by_reallocarray", 104),
        ("by_memalign", 105),
        ("by_valloc", 106),
    ];
    // musl has no unwind tables, so the stack ends at its strdup.
    forms.push((if allocator == "musl" { "strdup" } else { "by_strdup" }, 12));
    forms.extend(pvalloc.then_some(("by_pvalloc", 107)));
    for (function, size) in forms {
        assert_eq!(
            [allocated.of(function), live.of(function)],
            [(2, 2 * size), (1, size)],
            "{function}: {allocated:#?}"
        );
    }

    assert_eq!(trace("failures").view("allocated").of("failures"), (0, 0));

    let traced = trace("resizing");
    let (allocated, live) = (traced.view("allocated"), traced.view("live"));
    assert_eq!([allocated.of("shrunk"), live.of("shrunk")], [(2, 1990), (1, 990)]);
    assert_eq!([allocated.of("moved"), live.of("moved")], [(2, 20 + (1 << 20)), (1, 1 << 20)]);
    assert_eq!([allocated.of("first_to_empty"), live.of("emptied")], [(1, 30), (0, 0)]);
    assert_eq!([live.of("kept_by_failure"), live.of("freed_after_failure")], [(1, 40), (0, 0)]);
}

macro_rules! calls {
    ($($test:ident: $options:expr, $program:expr, $allocator:expr;)*) => {$(
        #[test]
        pub fn $test() {
            assert_calls($options, &$program, $allocator);
        }
    )*};
}

calls! {
    glibc_calls_are_exact: "", "calls", "glibc";
    glibc_calls_are_exact_through_perf_links: "--testing perf-links", "calls", "glibc";
    glibc_calls_are_exact_without_return_probes: "--testing no-return-probes", "calls", "glibc";
    static_glibc_calls_are_exact: "", "calls-static", "glibc";
    musl_calls_are_exact: "", "calls-musl", "musl";
    musl_calls_are_exact_without_return_probes: "--testing no-return-probes", "calls-musl", "musl";
    static_musl_calls_are_exact: "", "calls-musl-static", "musl";
    jemalloc_calls_are_exact: "", format!("{JEMALLOC} calls"), "jemalloc";
    jemalloc_calls_are_exact_under_je_prefix: "", "calls-je_", "jemalloc";
    jemalloc_calls_are_exact_under_rjem_prefix: "", "calls-_rjem_", "jemalloc";
    static_glibc_calls_are_exact_without_return_probes: "--testing no-return-probes", "calls-static", "glibc";
    jemalloc_calls_are_exact_without_return_probes: "--testing no-return-probes", format!("{JEMALLOC} calls"), "jemalloc";
    tcmalloc_calls_are_exact_without_return_probes: "--testing no-return-probes", format!("{} calls", PRELOADS[2].0), "tcmalloc";
    mimalloc_calls_are_exact_without_return_probes: "--testing no-return-probes", format!("{} calls", PRELOADS[3].0), "mimalloc";
    tcmalloc_calls_are_exact: "", format!("{} calls", PRELOADS[2].0), "tcmalloc";
    mimalloc_calls_are_exact: "", format!("{} calls", PRELOADS[3].0), "mimalloc";
}

#[test]
pub fn jemallocs_own_calls_are_exact() {
    for program in [&format!("{JEMALLOC} calls"), "calls-je_"] {
        let traced = run_exact(&format!("{program} extended"));
        let live = traced.view("live");
        assert_eq!(traced.view("allocated").of("by_mallocx"), (4, 804));
        assert_eq!(
            [live.of("by_mallocx"), live.of("by_rallocx"), live.of("by_xallocx")],
            [(0, 0), (1, 5002), (1, 203)]
        );
    }
}

#[test]
pub fn sampled_realloc_that_fails_keeps_its_block() {
    let live = run("--sample 1", "calls resizing").view("live");
    assert_eq!([live.of("kept_by_failure"), live.of("freed_after_failure")], [(1, 40), (0, 0)]);
}

/// Checks a trace of `operators forms`.
pub fn assert_forms_of_new(traced: &Traced, allocator: &str) {
    let forms = [
        "plain",
        "array",
        "sized",
        "sized_array",
        "nothrow",
        "nothrow_array",
        "align",
        "align_array",
        "align_sized",
        "align_nothrow",
    ];
    assert_allocator(traced, allocator);
    let (allocated, live) = (traced.view("allocated"), traced.view("live"));
    for (form, units) in forms.into_iter().zip(1..).chain([("large", 65_536)]) {
        let (function, size) = (format!("shop::{form}()"), 64 * units);
        assert_eq!(
            [allocated.of(&function), live.of(&function)],
            [(2, 2 * size), (1, size)],
            "{allocator}: {form}"
        );
    }
}

#[test]
pub fn each_new_and_delete_counts_once_under_its_caller() {
    let programs = PRELOADS.map(|(preload, allocator)| (format!("{preload} operators"), allocator));
    for (program, allocator) in programs.into_iter().chain([("operators-static".into(), "glibc")]) {
        assert_forms_of_new(&run_exact(&format!("{program} forms")), allocator);
    }
}

#[test]
pub fn rust_program_is_demangled_and_counted_once() {
    for (program, allocator) in [("rust_app", "glibc"), ("rust_app-jemalloc", "jemalloc")] {
        let traced = run_exact(program);
        assert_allocator(&traced, allocator);
        assert_eq!(traced.view("allocated").of("rust_app::cache::remember"), (100, 33_300));
        assert!(
            traced.report("").contains(" 1. rust_app::cache::remember (rust_app.rs:"),
            "{}",
            traced.report("")
        );
    }
}

#[test]
pub fn allocator_with_only_malloc_and_free_is_traced() {
    let traced = run_exact("tiny_allocator use 100");
    assert_allocator(&traced, "custom");
    assert_eq!(
        [traced.view("allocated").of("use"), traced.view("live").of("use")],
        [(100, 2400), (50, 1200)]
    );
}

#[test]
pub fn unfamiliar_allocators_own_new_is_traced() {
    assert_eq!(run_exact("tiny_allocator construct").view("live").of("construct"), (1, 40));
}

#[test]
pub fn allocator_that_arrives_by_dlopen_is_traced_beside_the_first() {
    let traced = run_exact("stacks late_allocator 9");
    assert_eq!(traced.process()["allocators"], serde_json::json!(["glibc", "mimalloc"]));
    let stacks = traced.folded("");
    let ending = |frames| {
        stacks
            .iter()
            .filter(|(stack, _)| stack.ends_with(frames))
            .map(|(_, value)| value)
            .sum::<u64>()
    };
    assert_eq!([ending(";late_allocator"), ending(";leaf")], [9 * 55, 123]);
}

#[test]
fn heap_that_cannot_be_seen_is_said_to_be_unknown() {
    for (line, advice, output) in
        [("stacks-static-stripped deep 3", "unstripped", ""), ("go_app", "pprof", "1058576\n")]
    {
        let traced = run("", line);
        assert_eq!((traced.verdict(), &traced.json["trust"]["exact"]), ("unknown", &false.into()));
        assert!(traced.process()["verdict"]["summary"].as_str().unwrap().contains(advice));
        assert_eq!(text(&traced.output.stdout), output);
    }
}

#[test]
fn no_probe_on_glibc_is_single_stepped() {
    let target = Running::ready("stacks on_cue");
    let output = TestDir::new().tracer(&format!("doctor --pid {}", target.pid())).output().unwrap();
    assert!(
        output.status.success() && text(&output.stdout).contains(" 0 functions single-stepped"),
        "{output:?}"
    );
}
