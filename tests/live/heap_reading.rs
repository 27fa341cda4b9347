//! What a snapshot finds in heaps with known answers, and that it leaves its target alone.

use std::{fs, process::Stdio, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const BUILDS: [&str; 3] = ["heap_shapes", "heap_shapes-fixed", "heap_shapes-musl"];
/// Without these capabilities the tracer cannot read registers through eBPF.
const WITHOUT_EBPF: &str = "setpriv --bounding-set=-sys_admin,-bpf";

/// The first process in the report of `tracer snapshot`.
pub fn snapshot(wrapper: &str, target: &str) -> Value {
    let line = format!("snapshot {target} --no-record --format json");
    let report: Value =
        serde_json::from_str(&output(&mut TestDir::new().wrapped(wrapper, &line))).unwrap();
    report["processes"][0].clone()
}

fn of(target: &Running) -> Value {
    snapshot("", &format!("-p {}", target.pid()))
}

fn of_core(target: &Running) -> Value {
    let folder = TestDir::new();
    output(command(&format!("gcore {}", target.pid())).current_dir(&folder));
    let core = folder.path(&format!("core.{}", target.pid()));
    snapshot("", &format!("--core {}", core.display()))
}

fn rounds() -> u64 {
    if is_thorough() { 100 } else { 3 }
}

fn type_named<'a>(process: &'a Value, name: &str) -> &'a Value {
    let mut types = process["types"].as_array().unwrap().iter();
    types.find(|it| it["name"] == name).unwrap_or_else(|| panic!("no {name}: {}", process["types"]))
}

/// The number of lost blocks, all of which must be the program's planted ones.
fn planted_leaks(process: &Value) -> u64 {
    let leaked = &process["leaked"]["blocks"];
    assert_eq!(
        &type_named(process, "200-byte blocks")["leaked"]["blocks"],
        leaked,
        "{}",
        process["types"]
    );
    leaked.as_u64().unwrap()
}

fn assert_doubts(process: &Value, part: &str) {
    assert!(
        process["inspection"]["doubts"].to_string().contains(part),
        "{}",
        process["inspection"]
    );
}

#[test]
fn lost_blocks_are_found_in_every_arena_and_cached_chunks_are_not() {
    for program in BUILDS {
        let process = of(&Running::ready(&format!("{program} in_every_arena")));
        assert_eq!(type_named(&process, "200-byte blocks")["leaked"]["blocks"], 200, "{program}");
        assert_eq!(process["leaked"]["blocks"], 201, "{program}");
    }
}

#[test]
fn walk_goes_on_after_memory_that_the_program_took_with_sbrk() {
    assert_eq!(planted_leaks(&of(&Running::ready("heap_shapes foreign_break"))), 200);
}

#[test]
fn damaged_heap_gives_a_partial_answer_that_says_so() {
    let process = of(&Running::ready("heap_shapes damaged"));
    assert_eq!(planted_leaks(&process), 100);
    assert_doubts(&process, "damaged");
}

#[test]
fn blocks_held_by_registers_odd_words_mappings_or_the_kernel_are_reachable() {
    for program in BUILDS {
        for is_busy in [0, 1] {
            let target = Running::ready(&format!("{program} hidden {is_busy}"));
            assert_eq!(planted_leaks(&of(&target)), 100, "{program} {is_busy}");
        }
    }
}

#[test]
fn registers_that_cannot_be_read_excuse_a_few_leaks_of_each_type() {
    let target = Running::ready("heap_shapes hidden 0");
    let process = snapshot(WITHOUT_EBPF, &format!("-p {}", target.pid()));
    assert_eq!(planted_leaks(&process), 100 - 2 * 6);
    assert_doubts(&process, "registers of 2 threads");
}

#[test]
fn core_claims_no_leak_that_epoll_could_explain() {
    let process = of_core(&Running::ready("heap_shapes hidden 0"));
    assert_eq!(process["leaked"]["blocks"], 0);
    assert_doubts(&process, "epoll");
}

#[test]
fn pointers_that_threads_pass_around_are_no_leaks() {
    // The smaller process is copied during a pause, and the larger is read while it runs.
    for mebibytes in [1, 64] {
        let target = Running::ready(&format!("heap_shapes passing {mebibytes}"));
        let found = (0..rounds()).map(|_| planted_leaks(&of(&target)));
        assert!((800..=1000).contains(&found.max().unwrap()));
    }
}

#[test]
fn types_and_holders_are_named_alike_in_a_process_and_in_its_core() {
    let target = Running::ready("heap_types idle 8000");
    for process in [of(&target), of_core(&target)] {
        let counts = [
            ("shop::Account", 8000),
            ("char[]", 8000),
            ("shop::Price", 500),
            ("shop::Visit[]", 500),
            ("Link", 1000),
        ];
        for (name, count) in counts {
            assert_eq!(type_named(&process, name)["blocks"], count, "{name}");
        }
        assert_eq!(type_named(&process, "shop::Receipt")["leaked"]["blocks"], 1000);
        assert_eq!(type_named(&process, "shop::Note")["leaked"]["blocks"], 1000);
        let holders = process["holders"].as_array().unwrap();
        let node = "hash node of std::pair<long int const, shop::Account*>";
        assert_eq!(holders[0]["path"], json!(["accounts", node, "shop::Account", "char[]"]));
        for root in ["links", "_owner and other roots"] {
            let held = holders.iter().find(|it| it["path"][0].as_str().unwrap().ends_with(root));
            assert_eq!(held.map(|it| &it["blocks"]), Some(&json!(500)), "{root}");
        }
        assert!(!process.to_string().contains("secret"));
    }
}

#[test]
fn other_allocator_gives_a_census_of_vtables_and_no_leak() {
    let target = Running::ready("env LD_PRELOAD=libtcmalloc_minimal.so.4 heap_types idle 8000");
    let process = of(&target);
    assert_eq!(type_named(&process, "shop::Account")["bytes"], 8000 * 40);
    assert_eq!(process["leaked"]["blocks"], 0);
    assert_doubts(&process, "tcmalloc");
}

/// The counts of context switches of the threads that wait with a timeout.
fn wakings_of_timed_waits(target: &Running) -> Vec<String> {
    let read = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap();
        let all =
            tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        let timed = all.filter(|it| it.contains("Name:\ttimed") && it.contains("State:\tS"));
        Vec::from_iter(timed.map(|it| it.split_once("voluntary").unwrap().1.to_owned()))
    };
    eventually("both threads wait", || read().len() == 2);
    read()
}

#[test]
fn calls_are_neither_cut_short_nor_made_to_wait_longer() {
    for wrapper in ["", WITHOUT_EBPF] {
        let mut target = Running::ready("heap_shapes delicate");
        let before = wakings_of_timed_waits(&target);
        let found = (0..2 * rounds())
            .map(|_| planted_leaks(&snapshot(wrapper, &format!("-p {}", target.pid()))));
        assert!(found.max() > Some(700));
        assert_eq!(wakings_of_timed_waits(&target), before);
        target.finish();
    }
}

#[test]
fn killed_tracer_leaves_the_target_running() {
    let (mut target, folder) = (Running::ready("heap_shapes delicate"), TestDir::new());
    let threads = || {
        fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap().map(|it| it.unwrap().path())
    };
    let is_traced = || {
        threads()
            .any(|it| !fs::read_to_string(it.join("status")).unwrap().contains("TracerPid:\t0"))
    };
    let mut killed_in_pause = 0;
    eventually("the tracer is killed during a pause", || {
        let mut line = folder.tracer(&format!("snapshot -p {} --no-record", target.pid()));
        let mut tracer = line.stdout(Stdio::null()).spawn().unwrap();
        while tracer.try_wait().unwrap().is_none() {
            if is_traced() {
                signal(tracer.id(), Signal::SIGKILL);
                killed_in_pause += u64::from(!tracer.wait().unwrap().success());
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        assert!(!is_traced());
        killed_in_pause >= rounds()
    });
    target.finish();
}

#[test]
fn target_near_its_limit_gets_no_more_memory() {
    let group = Cgroup::limited(120 << 20);
    let mut target = group.ready("heap_shapes forked 100");
    let memory = || {
        let text = fs::read_to_string(format!("/proc/{}/smaps_rollup", target.pid())).unwrap();
        let wanted = ["Pss_Anon", "Pss_Shmem"];
        Vec::from_iter(
            text.lines()
                .filter(|it| wanted.iter().any(|key| it.starts_with(key)))
                .map(String::from),
        )
    };
    let before = memory();
    assert_eq!(planted_leaks(&of(&target)), 100);
    assert_eq!(memory(), before);
    target.finish();
}
