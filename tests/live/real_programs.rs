//! Traces Debian's programs, and compares the results with valgrind, perf and the programs' own
//! statistics.

use std::{collections::BTreeMap, fs::File, process::Command};

use nix::sys::signal::Signal;

use crate::harness::*;

fn assert_agrees_with_valgrind(line: &str, adjust: fn(&mut Command) -> &mut Command) -> Traced {
    let traced = TestDir::new().run_with("--sample all", line, adjust);
    assert_eq!(traced.json["trust"]["lost_events"], 0);
    let valgrind = "valgrind --undef-value-errors=no --leak-check=no --run-libc-freeres=no --run-cxx-freeres=no";
    let output =
        adjust(command(&format!("{valgrind} {line}")).current_dir(&traced.dir)).output().unwrap();
    assert_eq!(text(&output.stdout), text(&traced.output.stdout));
    let summary = text(&output.stderr).replace(',', "");
    let words: Vec<_> =
        summary.split("total heap usage:").nth(1).unwrap().split_whitespace().collect();
    let Amount { blocks, bytes } = amount(&traced.process()["allocated"]);
    for (ours, theirs) in [(blocks, words[0]), (bytes, words[4])] {
        let theirs: u64 = theirs.parse().unwrap();
        assert!(ours.abs_diff(theirs) * 1000 <= theirs, "{line}: {ours} against {theirs}");
    }
    traced
}

#[test]
fn sqlite_agrees_with_valgrind_and_its_stacks_are_whole() {
    let traced = assert_agrees_with_valgrind("sqlite3 :memory:", |it| {
        it.stdin(File::open(programs().join("workload.sql")).unwrap())
    });
    let stacks = traced.folded("--view allocated --unit blocks");
    let whole: u64 = stacks
        .iter()
        .filter(|(stack, _)| stack.contains(";__libc_start_main"))
        .map(|(_, blocks)| blocks)
        .sum();
    assert!(
        whole * 100 >= stacks.values().sum::<u64>() * 99,
        "{whole} are whole: {}",
        traced.json["trust"]
    );
    assert_eq!(traced.verdict(), "no-growth");
}

/// tracer and perf sample the same run, so they differ only by chance. Functions with nearly equal
/// shares can swap places around rank ten, so the test compares the shares of each tool's top ten
/// and not the lists.
#[test]
fn sqlites_ten_hottest_functions_agree_with_perf() {
    let dir = TestDir::new();
    let script =
        std::fs::read_to_string(programs().join("workload.sql")).unwrap() + "DROP TABLE item;\n";
    std::fs::write(dir.path("long.sql"), script.repeat(8)).unwrap();
    let input = File::open(dir.path("long.sql")).unwrap();
    let perf = "perf record --quiet --no-buildid-cache -e cpu-clock:u -F 1999 --call-graph dwarf,512 -o perf.data --";
    let options = "--sample off --event cpu --user-only --frequency 1777";
    let traced = dir.run_with(options, &format!("{perf} sqlite3 :memory:"), |it| it.stdin(input));

    let mut ours: BTreeMap<String, f64> = BTreeMap::new();
    let stacks = traced.folded("");
    let stacks: Vec<_> =
        stacks.iter().filter(|(stack, _)| stack.starts_with("sqlite3 (")).collect();
    let total: u64 = stacks.iter().map(|&(_, value)| value).sum();
    for (stack, &value) in stacks {
        *ours.entry(stack.rsplit(';').next().unwrap().into()).or_default() +=
            value as f64 * 100.0 / total as f64;
    }
    let mut report = command("perf report --stdio --no-children --no-inline -g none --sort symbol");
    let report = text(&report.current_dir(&traced.dir).output().unwrap().stdout);
    let row = |line: &str| {
        let (percent, name) = line.trim().split_once("%  [.] ")?;
        Some((name.split(' ').next()?.to_owned(), percent.parse().ok()?))
    };
    let theirs: BTreeMap<String, f64> = report.lines().filter_map(row).collect();
    for (one, other) in [(&ours, &theirs), (&theirs, &ours)] {
        // The two tools know libc's functions by different aliases.
        let mut hottest: Vec<_> = one
            .iter()
            .filter(|(name, _)| name.starts_with("sqlite3") && !name.contains('+'))
            .collect();
        hottest.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        for &(name, share) in &hottest[..10] {
            let seen = other.get(name).copied().unwrap_or(0.0);
            assert!((share - seen).abs() < 0.3 + share.sqrt(), "{name}: {share}% against {seen}%");
        }
    }
}

#[test]
fn python_agrees_with_valgrind() {
    assert_agrees_with_valgrind("/usr/bin/python3 -S -c", |it| {
        let script = "print(len({str(n): [n] * 9 for n in range(50000)}))";
        it.arg(script).env("PYTHONMALLOC", "malloc").env("PYTHONHASHSEED", "1")
    });
}

#[test]
fn cpp_and_rust_programs_agree_with_valgrind() {
    assert_agrees_with_valgrind("operators container", |it| it);
    assert_agrees_with_valgrind("rust_app", |it| it);
}

#[test]
fn redis_keeps_serving_while_it_is_traced_and_after() {
    let redis = Redis::start();
    let mut load =
        Running::spawn(&mut redis.client("redis-benchmark -q -l -r 1000000 -t set --csv"));
    let attached = attach("--duration 2s", redis.server.pid());
    assert_eq!(redis.ask("redis-cli ping"), "PONG\n");
    let traced = attached.wait();
    assert!(load.child.try_wait().unwrap().is_none());
    assert_eq!(redis.ask("redis-cli ping"), "PONG\n");
    assert_eq!(traced.process()["allocators"], serde_json::json!(["jemalloc"]));
    assert!(traced.view("live").of("setCommand").bytes > 0);
}

#[test]
fn redis_live_bytes_agree_with_its_used_memory() {
    let redis = Redis::start();
    let before = redis.used_memory();
    let attached = attach("--sample all", redis.server.pid());
    redis.ask("redis-benchmark -q -c 4 -P 16 -n 40000 -r 100000000 -d 1000 -t set");
    let grown = redis.used_memory() - before;
    let live = amount(&attached.stop(Signal::SIGINT).process()["live"]).bytes;
    // Redis counts what jemalloc grants, which is the request rounded up to a size class.
    assert!(
        grown > 40_000_000 && (grown * 95 / 100..=grown * 101 / 100).contains(&live),
        "{live} against {grown}"
    );
}
