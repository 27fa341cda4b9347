//! Whatever a target does to its files, stacks and mappings, the trace finishes within a memory
//! limit and counts every block. At worst, frames stay unresolved.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use nix::sys::{
    inotify::{AddWatchFlags, InitFlags, Inotify},
    signal::Signal,
};
use object::{Object, ObjectSection};

use crate::harness::*;

const MEMORY_LIMIT: &str = "prlimit --data=1500000000";

/// Traces a shell script whose last program allocates one block in `leaf`.
fn trace_with_limits(dir: TestDir, limits: &str, script: &str) -> Traced {
    let line = format!("run {FILES} --sample all -- unshare --mount sh -c");
    let output =
        dir.wrapped(&format!("{MEMORY_LIMIT} {limits}"), &line).arg(script).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    dir.collect(output)
}

#[derive(Debug, PartialEq)]
struct Frame {
    name: String,
    line: Option<u64>,
}

/// The innermost frame of the last process's largest stack.
fn innermost(traced: &Traced) -> Frame {
    let frame = traced.process()["stacks"][0]["frames"].as_array().unwrap().last().unwrap();
    Frame {
        name: frame["name"].as_str().unwrap().into(),
        line: frame["line"].as_u64().filter(|&line| line > 0),
    }
}

/// A copy of a test program, named `app`, whose ELF sections can be modified.
struct CraftedElf {
    dir: TestDir,
    original: Vec<u8>,
}

impl CraftedElf {
    fn of(program: &str) -> Self {
        let dir = TestDir::new();
        assert!(command(&format!("cp {program}")).arg(dir.path("app")).status().unwrap().success());
        Self { original: fs::read(dir.path("app")).unwrap(), dir }
    }

    /// Appends `bytes` to the file, and points the section at them with the given size.
    fn replace(self, section: &str, bytes: &[u8], size: u64) -> Self {
        let elf = object::File::parse(&self.original[..]).unwrap();
        let index = elf.section_by_name(section).unwrap().index().0 as u64;
        let table = u64::from_le_bytes(*self.original[0x28..].first_chunk().unwrap());
        let end = self.dir.path("app").metadata().unwrap().len().next_multiple_of(8);
        self.write(end, bytes, end + size);
        self.write(table + index * 64 + 24, [end, size].map(u64::to_le_bytes).as_flattened(), 0);
        self
    }

    fn write(&self, at: u64, bytes: &[u8], least_len: u64) {
        let file = File::options().write(true).open(self.dir.path("app")).unwrap();
        file.write_all_at(bytes, at).unwrap();
        file.set_len(file.metadata().unwrap().len().max(least_len)).unwrap();
    }

    fn with(self, section: &str, bytes: &[u8]) -> Self {
        self.replace(section, bytes, bytes.len() as u64)
    }

    fn run(self) -> Traced {
        let traced = trace_with_limits(self.dir, "", "exec ./app deep 1");
        assert_eq!(amount(&traced.process()["live"]), (1, 123));
        traced
    }
}

#[test]
fn broken_debug_data_leaves_the_names_of_the_symbol_table() {
    let junk: Vec<u8> =
        (0..4096u32).map(|it| (it.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    for section in [".debug_info", ".debug_abbrev", ".debug_line"] {
        assert_eq!(
            innermost(&CraftedElf::of("stacks").with(section, &junk).run()),
            Frame { name: "leaf".into(), line: None }
        );
    }
    let traced = CraftedElf::of("stacks").with(".debug_info", &junk).with(".symtab", &junk).run();
    assert!(innermost(&traced).name.starts_with("app+0x"));
}

#[test]
fn debug_data_that_unpacks_without_end_costs_only_its_reader() {
    // The compression header: the algorithm, the uncompressed size and the alignment.
    let header = [2, 8 << 30, 1].map(u64::to_le_bytes);
    let bomb = [header.as_flattened(), &zstd_zeros(8 << 30)].concat();
    let traced = CraftedElf::of("stacks-zstd").with(".debug_info", &bomb).run();
    assert_eq!(innermost(&traced), Frame { name: "leaf".into(), line: None });
    assert!(traced.view("live").ending(";deep;leaf").contains(";_start;__libc_start_main"));
}

#[test]
fn tables_of_a_terabyte_are_not_read() {
    let huge = |crafted: CraftedElf, section| crafted.replace(section, &[], 1 << 40);
    let sections = [".eh_frame", ".note.gnu.build-id", ".gnu_debuglink"];
    let traced = sections.into_iter().fold(CraftedElf::of("stacks-debuglink"), huge).run();
    assert!(innermost(&traced).name.starts_with("app+0x"));
    let traced = [".strtab", ".debug_str"].into_iter().fold(CraftedElf::of("stacks"), huge).run();
    assert!(innermost(&traced).name.starts_with("app+0x"));

    // With no count in the file's header, the first section's size is the number of sections.
    let crafted = CraftedElf::of("stacks");
    let table = u64::from_le_bytes(*crafted.original[0x28..].first_chunk().unwrap());
    crafted.write(0x3c, &[0, 0], 0);
    crafted.write(table + 32, &(1u64 << 31).to_le_bytes(), 1 << 40);
    crafted.run().view("live").ending(";deep;leaf");
}

#[test]
fn debug_file_that_is_a_fifo_or_endless_is_passed_over() {
    for (program, name, make) in [
        ("stacks-debuglink", "stacks.debug", "mkfifo $0"),
        ("stacks-debuglink", "stacks.debug", "ln -s /dev/zero $0"),
        ("stacks-checksum", "stacks-no-build-id.debug", "cp $1/$0 . && truncate -s 1T $0"),
    ] {
        let crafted = CraftedElf::of(program);
        output(command("sh -c").args([make, name]).arg(programs()).current_dir(&crafted.dir));
        assert!(innermost(&crafted.run()).name.starts_with("app+0x"), "{make}");
    }
}

#[test]
fn no_link_in_a_binary_opens_a_path_of_ours() {
    for (program, section) in
        [("stacks-debuglink", ".gnu_debuglink"), ("stacks-dwz", ".gnu_debugaltlink")]
    {
        let (crafted, elsewhere) = (CraftedElf::of(program), TestDir::new());
        let bait = elsewhere.path("bait");
        fs::copy(programs().join("stacks.debug"), &bait).unwrap();
        let watch = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        watch.add_watch(&bait, AddWatchFlags::IN_OPEN).unwrap();
        let mut link = bait.into_os_string().into_encoded_bytes();
        link.resize(link.len().next_multiple_of(4) + 24, 0);
        let script =
            format!("mount -t tmpfs none {} && exec ./app deep 1", elsewhere.as_ref().display());
        let traced = trace_with_limits(crafted.with(section, &link).dir, "", &script);
        assert_eq!(amount(&traced.process()["live"]), (1, 123));
        assert!(watch.read_events().is_err(), "{section}");
    }
}

#[test]
fn debug_file_outside_the_targets_root_is_not_used() {
    let folder = programs().display().to_string();
    for plant in ["true", "ln -s ../../../../../..$PWD/out/stacks.debug in"] {
        // The tracer can see a debug file beside the program and one in `out`. The target can see
        // neither.
        let dir = TestDir::new();
        for place in ["in", "out"] {
            fs::create_dir(dir.path(place)).unwrap();
            fs::copy(programs().join("stacks.debug"), dir.path(place).join("stacks.debug"))
                .unwrap();
        }
        let script = format!(
            "mount -t tmpfs none in && mount -t tmpfs none out && cp {folder}/stacks-debuglink in/app && \
             {plant} && exec in/app deep 1"
        );
        assert!(
            innermost(&trace_with_limits(dir, "", &script)).name.starts_with("app+0x"),
            "{plant}"
        );
    }
}

#[test]
fn perf_map_that_is_not_the_targets_own_file_is_passed_over() {
    for plant in [
        "mkfifo $map && exec 3<> $map",
        "touch real && ln -s $PWD/real $map",
        "touch $map && chown 54321 $map",
    ] {
        let program = programs().join("stacks");
        let script = format!("map=/tmp/perf-$$.map; {plant}; exec {} generated", program.display());
        let traced = trace_with_limits(TestDir::new(), "", &script);
        let pid = number(&traced.processes()[0]["pid"]);
        fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
        traced.view("live").ending(";generated;[unknown];leaf");
    }
}

#[test]
pub fn endless_stacks_are_cut() {
    let traced = trace_with_limits(TestDir::new(), "", &script("hostile endless_stacks"));
    let live = traced.view("live");
    live.ending(");[truncated];looping_rule");
    live.ending(&format!(");[truncated]{}", ";circular_stack".repeat(256)));
    live.ending(";main;endless_stacks;leaf");
}

fn script(line: &str) -> String {
    format!("exec {}/{line}", programs().display())
}

#[test]
pub fn allocator_of_endless_jumps_is_probed_or_passed_over() {
    let traced = trace_with_limits(TestDir::new(), "", &script("hostile jumpy_allocator"));
    assert_eq!(traced.view("live").of("jumpy_allocator;leaf"), (1, 123));
}

#[test]
fn storm_of_mappings_leaves_the_heap_right() {
    let mut target = Running::ready(&format!("hostile mapping_storm {}", scaled(30_000)));
    let attached = attach("--sample all --buffer-size 256M", target.pid());
    target.finish();
    assert_eq!(attached.wait().view("live").of("mapping_storm;leaf"), (1, 123));
}

#[test]
fn binaries_beyond_the_limit_are_named_as_missed() {
    let is_limit_reached = |scenario| {
        let line = script(&format!("hostile {scenario} 700"));
        let traced = trace_with_limits(TestDir::new(), "--nofile=600", &line);
        assert_eq!(traced.view("live").of(&format!("{scenario};leaf")), (1, 123));
        traced.process().to_string().contains("300 binaries are open already")
    };
    let scenarios = ["many_binaries", "touched_binary"];
    // With the gate, a binary is closed again soon after it is unmapped.
    assert_eq!(scenarios.map(is_limit_reached), [true, false]);
    Engine::Probes.run(|| assert_eq!(scenarios.map(is_limit_reached), [true, true]));
}

/// Attaches to a program that waits before it allocates. Returns the target, the tracer and the pid
/// of the symbolizer process.
fn attach_with_symbolizer() -> (Running, Attached, u32) {
    let mut target = Running::ready("processes outruns 1");
    let attached = attach("--sample all", target.pid());
    target.resume();
    let tasks = PathBuf::from(format!("/proc/{}/task", attached.tracer.pid()));
    eventually("a frame has its name", || attached.report_so_far().to_string().contains("outruns"));
    let children = fs::read_dir(tasks).unwrap().map(|it| it.unwrap().path().join("children"));
    let children: String = children.filter_map(|it| fs::read_to_string(it).ok()).collect();
    (target, attached, children.trim().parse().unwrap())
}

#[test]
fn symbolizer_that_dies_is_replaced() {
    let (mut target, attached, symbolizer) = attach_with_symbolizer();
    let status = fs::read_to_string(format!("/proc/{symbolizer}/status")).unwrap();
    assert!(status.contains("tracer-symbols") && status.contains("Seccomp:\t2"), "{status}");
    signal(symbolizer, Signal::SIGKILL);
    target.finish();
    assert_eq!(attached.wait().view("allocated").of("outruns;churn").blocks, 200 * 64);
}

#[test]
fn symbolizer_that_hangs_is_abandoned() {
    let (mut target, attached, symbolizer) = attach_with_symbolizer();
    signal(symbolizer, Signal::SIGSTOP);
    target.finish();
    let traced = attached.wait();
    assert!(text(&traced.output.stderr).contains("takes too long"), "{:?}", traced.output);
    assert_eq!(traced.view("allocated").of("outruns").blocks, 200 * 64 + 1);
}
