//! A process is unharmed by any number of attaches, and by the death of the tracer at any moment.

use std::{
    collections::BTreeMap,
    fs,
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::harness::*;

const BLOCKED_THREADS: usize = 5;
/// The header, the doorbell, the rules, the sampled set and the page from which the next ring grows.
const OTHER_SHARED_PARTS: usize = 5;

/// A process with a thread in each kind of blocking call, and others in the allocator.
struct Service {
    target: Running,
    wakeups: BTreeMap<u32, String>,
    files: usize,
}

/// How often each sleeping thread named `blocked` has given up the CPU.
fn wakeups(pid: u32) -> BTreeMap<u32, String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let tids = tasks.map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap());
    tids.filter(|&tid| status(tid, "Name") == "blocked" && status(tid, "State").starts_with('S'))
        .map(|tid| (tid, status(tid, "voluntary_ctxt_switches")))
        .collect()
}

impl Service {
    fn start() -> Self {
        Self::of(Running::ready("attached blocks_and_allocates"))
    }

    fn of(target: Running) -> Self {
        let pid = target.pid();
        eventually("the threads are blocked", || wakeups(pid).len() == BLOCKED_THREADS);
        Self { target, wakeups: wakeups(pid), files: open_files(pid) }
    }

    /// Attaches and detaches, and checks the trace and the process. Returns how long the attach took.
    fn cycle(&mut self) -> Duration {
        let (traced, took) = self.harmless_cycle(TestDir::new());
        assert_eq!(traced.process()["caveats"], serde_json::json!([]));
        let kept = sum_under(&traced.folded("--view live"), "large_blocks");
        assert_eq!(kept, 128 << 20, "{}", traced.report(""));
        took
    }

    /// The same, but it checks only the process.
    fn harmless_cycle(&mut self, dir: TestDir) -> (Traced, Duration) {
        let (pid, began) = (self.target.pid(), Instant::now());
        let attached = dir.attach(&format!("-p {pid}"));
        self.target.step();
        let took = began.elapsed();
        let traced = attached.stop(Signal::SIGINT);
        assert_eq!(traced.process()["engine"], "gate");
        assert_restored(pid);
        assert_eq!((&wakeups(pid), open_files(pid)), (&self.wakeups, self.files));
        (traced, took)
    }
}

#[test]
fn cycles_wake_no_blocked_thread_restore_the_code_and_leak_nothing() {
    let mut service = Service::start();
    let pid = service.target.pid();
    // A ring is as large as its thread was busy, so the rings are counted and the rest is measured.
    let mut cycle = || {
        service.cycle();
        let (all, threads) = (maps(pid), status(pid, "Threads").parse::<usize>().unwrap());
        let (rings, others): (Vec<_>, Vec<_>) =
            all.lines().partition(|it| it.contains("tracer-rings"));
        assert!(rings.len() <= threads + OTHER_SHARED_PARTS, "{all}");
        let size = |line: &str| {
            let mut ends = line.split([' ', '-']).map(|it| u64::from_str_radix(it, 16).unwrap());
            ends.next().unwrap().abs_diff(ends.next().unwrap())
        };
        let kib = |key| status(pid, key).trim_end_matches(" kB").parse::<usize>().unwrap();
        (others.into_iter().map(size).sum::<u64>(), kib("RssAnon") + kib("RssShmem"))
    };
    // The second cycle is the first that finds the gate mapped.
    let (_, (size, resident)) = (cycle(), cycle());
    for round in 2..if is_thorough() { 500 } else { scaled(10).max(3) } {
        let now = cycle();
        assert!(
            now.0 <= size && now.1 <= resident + 256,
            "round {round}: {now:?} after {:?}\n{}",
            (size, resident),
            maps(pid)
        );
    }
    assert_unharmed(service.target);
}

/// Under emulation an attach can take longer than the threads wait for it, so a trace may miss its first blocks.
#[test]
#[ignore = "for the aarch64 guests, where it takes ten minutes"]
fn cycles_without_root_leave_a_busy_process_unharmed() {
    let dir = TestDir::of_nobody();
    let mut service =
        Service::of(Running::ready_from(&mut dir.command("attached blocks_and_allocates")));
    for _ in 0..50 {
        service.harmless_cycle(TestDir::of_nobody());
    }
    assert_unharmed(service.target);
}

#[test]
fn tracer_killed_at_random_moments_harms_neither_the_target_nor_the_next_trace() {
    let mut service = Service::start();
    let mut attach_time = service.cycle();
    for round in 0..if is_thorough() { 100 } else { scaled(15).max(3) } {
        // Multiples of the golden ratio spread evenly, however many there are.
        let share = (round as f64 * 0.618_034).fract();
        if round % 2 == 0 {
            assert_unharmed(std::mem::replace(&mut service, Service::start()).target);
        }
        let pid = service.target.pid();
        if round % 3 == 2 {
            let attached = attach("", pid);
            service.target.step();
            signal(attached.tracer.pid(), Signal::SIGINT);
            sleep(Duration::from_millis(30).mul_f64(share));
        } else {
            let dir = TestDir::new();
            let mut tracer = dir.tracer(&format!("attach -p {pid} {FILES}"));
            let _killed_when_dropped = Running::spawn(tracer.stderr(Stdio::null()));
            sleep(attach_time.mul_f64(0.5 + share));
        }
        service.target.step();
        attach_time = service.cycle();
    }
    assert_unharmed(service.target);
}

/// An strace command that kills the tracer at the `nth` write that one of its threads makes to the
/// target's memory.
fn strace_kill(nth: u32) -> String {
    format!("strace -f -o /dev/null -e trace=pwrite64 -e inject=pwrite64:signal=KILL:when={nth}")
}

/// Returns whether the tracer was killed before it was done.
fn kill_while(detaching: bool, nth: u32, target: &mut Running) -> bool {
    if !detaching {
        let line = format!("attach -p {} --no-record --duration 200ms -o it.json", target.pid());
        return !TestDir::new()
            .wrapped(&strace_kill(nth), &line)
            .output()
            .unwrap()
            .status
            .success();
    }
    let mut attached = attach("", target.pid());
    target.step();
    let line = format!("{} -p {}", strace_kill(nth), attached.tracer.pid());
    let mut strace = Running::logging(&mut command(&line));
    strace.expect("attached");
    signal(attached.tracer.pid(), Signal::SIGINT);
    attached.tracer.child.wait().unwrap().code().is_none()
}

#[test]
fn target_survives_the_tracers_death_at_any_step() {
    let stride = if is_thorough() { 1 } else { 11 };
    for detaching in [false, true] {
        let steps = (1..).step_by(stride).take_while(|&nth| {
            let mut service = Service::start();
            let killed = kill_while(detaching, nth, &mut service.target);
            service.target.step();
            // The next tracer must cope with whatever the killed one left in the target.
            service.cycle();
            assert_unharmed(service.target);
            killed
        });
        assert!(steps.count() > 0, "the tracer never wrote to the target");
    }
}

#[test]
fn repeated_attaches_to_busy_threads_restore_the_code_and_leak_nothing() {
    let target = Running::ready("gate_target busy_threads");
    let (pid, mut first) = (target.pid(), None);
    for _ in 0..if is_thorough() { 100 } else { scaled(3).max(2) } {
        let attached = attach("", pid);
        eventually("blocks are seen", || has_blocks(&attached.report_so_far(), pid));
        let traced = attached.stop(Signal::SIGINT);
        assert_eq!(traced.process()["caveats"], serde_json::json!([]));
        assert_restored(pid);
        // The kernel merges the mappings of neighbouring rings, so their number varies.
        let now = (maps(pid).matches("memfd:tracer-gate").count(), open_files(pid));
        let rings = maps(pid).lines().filter(|it| it.contains("tracer-rings")).count();
        let threads = traced.process()["threads"].as_array().unwrap().len();
        assert!(rings <= threads + OTHER_SHARED_PARTS, "{}", maps(pid));
        assert_eq!(*first.get_or_insert(now), now, "{}", maps(pid));
    }
    assert_unharmed(target);
}

#[test]
fn redis_serves_through_cycles() {
    let redis = Redis::start();
    let mut load = Running::spawn(
        &mut redis.client("redis-benchmark -q -l -c 4 -n 1000000000 -r 1000 -t set"),
    );
    for _ in 0..if is_thorough() { 500 } else { 3 } {
        let attached = attach("", redis.server.pid());
        redis.ask("redis-cli ping");
        let traced = attached.stop(Signal::SIGINT);
        assert_eq!(traced.process()["engine"], "gate");
        assert_restored(redis.server.pid());
    }
    assert!(load.child.try_wait().unwrap().is_none());
    assert!(redis.ask("redis-cli info stats").contains("total_error_replies:0"));
}
