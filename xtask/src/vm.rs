//! Runs the live tests in QEMU on older kernels.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    packages,
    shell::{Run, workspace},
    suite::Suite,
};

pub const KERNELS: [&str; 2] = ["6.1", "6.12"];
/// Debian 11's kernel. It is too old for tracer's eBPF programs, so it runs [`TESTS_WITHOUT_EBPF`].
pub const OLD_KERNEL: &str = "5.10";

pub const TESTS_WITHOUT_EBPF: &[&str] = &[
    "allocators::glibc_calls_are_exact",
    "allocators::static_musl_calls_are_exact",
    "engines::sampling_gate::jemalloc_calls_are_exact",
    "gate_attach::process_stopped_by_job_control_stays_stopped",
    "heap_reading::lost_blocks_are_found_in_every_arena_and_cached_chunks_are_not",
    "leak_checks::forked_child_answers_only_for_its_own_blocks",
    "leak_checks::last_block_that_main_loses_is_found_by_default",
    "processes::daemon_is_followed_after_the_command_has_ended",
    "run_exact::demo_is_exact_without_root",
    "threads::blocks_that_a_worker_drops_are_outlived",
    "users::user_attaches_to_their_own_process_and_follows_its_fork",
];

/// The tests whose outcome depends on the kernel, as selectors for [`Suite::select`]. Each trace
/// takes seconds under emulation.
pub const KERNEL_TESTS: &[&str] = &[
    "bystanders",
    "events",
    "guard::probes_come_off_a_busy_process_at_once",
    "harm",
    "overload",
    "processes",
    "searches",
    "threads",
    "with_lockdown",
    "glibc_calls_are_exact",
    "glibc_calls_are_exact_through_perf_links",
    "glibc_calls_are_exact_without_return_probes",
    "each_new_and_delete_counts_once_under_its_caller",
    "allocator_that_arrives_by_dlopen_is_traced_beside_the_first",
    "sampled_realloc_that_fails_keeps_its_block",
    "deep_stack_without_frame_pointers_is_whole",
    "large_frame_is_crossed_and_a_huge_one_is_marked",
    "signal_frame_is_crossed_unless_the_handler_has_its_own_stack",
    "libraries_that_take_turns_at_one_address_keep_their_names",
    "deleted_program_on_a_replaced_libc_is_traced_and_resolved",
    "leaked_mappings_are_told_from_the_allocators_piece_by_piece",
    "tail_calls_out_parameters_and_markers_are_followed",
    "blocks_of_a_slab_that_is_given_back_are_not_stranded",
    "every_end_of_an_attach_gives_a_full_report",
    "job_control_stops_and_continues_a_command",
    "process_stopped_by_job_control_stays_stopped",
    "kernel_without_btf_is_named_and_nothing_is_lost",
    "kernel_without_uprobes_is_named",
    "saved_pointers_and_later_libraries_are_seen_on_each_allocator",
    "threads_keep_their_registers_signal_masks_and_descriptors",
    "attach_uses_a_preloaded_gate_and_maps_no_other",
    "cycles_wake_no_blocked_thread_restore_the_code_and_leak_nothing",
    "seccomp_filter_leads_to_probes_only_if_it_forbids_a_call_of_the_gate",
    "engines::sampling_gate::children_and_new_programs_have_heaps_of_their_own",
    "engines::sampling_gate::static_glibc_calls_are_exact",
];

/// The subset of [`KERNEL_TESTS`] that runs without `--thorough`.
pub const QUICK_TESTS: &[&str] = &[
    "bad_input::kernel_without_btf_is_named_and_nothing_is_lost",
    "bad_input::kernel_without_uprobes_is_named",
    "bystanders::result_of_each_mapping_call_is_known_without_a_system_call_tracepoint",
    "engines::sampling_gate::static_glibc_calls_are_exact",
    "events::waits_and_work_add_up_to_each_threads_life",
    "gate::attach_uses_a_preloaded_gate_and_maps_no_other",
    "overload::frees_that_find_the_ring_full_are_applied_late",
    "searches::target_that_is_oom_killed_leaves_a_recording_that_says_so",
    "threads::attach_sees_old_and_new_threads",
    "threads::blocks_freed_after_the_join_are_handed_off",
    "threads::gap_while_perf_probes_move_is_marked",
    "with_lockdown",
];

/// System files that the tests run or load. The first two need no shared libraries.
const SYSTEM_FILES: [&str; 10] = [
    "/bin/busybox",
    "/lib/ld-musl-x86_64.so.1",
    "/bin/dash",
    "/usr/bin/env",
    "/usr/bin/unshare",
    "/lib/x86_64-linux-gnu/libgcc_s.so.1",
    "/lib/x86_64-linux-gnu/libdl.so.2",
    "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2",
    "/usr/lib/x86_64-linux-gnu/libmimalloc.so.2",
    "/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4",
];
const TIMEOUT_SECONDS: &str = "2400";

/// Runs the tests that have these full names on each of the kernels.
pub fn run(suite: &Suite, kernels: &[&str], tests: &[String]) -> Result<()> {
    packages::install(packages::GUESTS)?;
    let scratch = tempfile::tempdir()?;
    let initramfs = pack(suite, tests, scratch.path())?;
    let kernels = kernels.iter().map(|version| Ok((version, image(version)?)));
    let kernels = kernels.collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let guests =
            kernels.iter().map(|(version, image)| scope.spawn(|| boot(version, image, &initramfs)));
        guests.collect::<Vec<_>>().into_iter().try_for_each(|guest| guest.join().expect("no panic"))
    })
}

pub fn image(version: &str) -> Result<PathBuf> {
    let pattern =
        format!(r"^linux-image-{}\.[0-9][-+.0-9deb]*-cloud-amd64$", version.replace('.', r"\."));
    let release = (version == OLD_KERNEL).then_some("bullseye");
    let boot =
        packages::unpacked_from(release, &format!("linux-{version}"), &[&pattern])?.join("boot");
    let mut files = fs::read_dir(boot)?.filter_map(|entry| Some(entry.ok()?.path()));
    files
        .find(|path| path.to_string_lossy().contains("vmlinuz"))
        .context("the package holds no kernel")
}

fn pack(suite: &Suite, tests: &[String], scratch: &Path) -> Result<PathBuf> {
    let root = scratch.join("root");
    for folder in ["busybox", "dev", "proc", "sys", "tmp", "usr/lib/debug", "suite"] {
        fs::create_dir_all(root.join(folder))?;
    }
    let place = |from: &Path, to: &str| -> Result<()> {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().context("no folder")?)?;
        fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
    };
    place(&workspace().join("xtask/guest-init.sh"), "init")?;
    // The kernel's command line is too short for the list.
    fs::write(root.join("suite/selected"), tests.join("\n"))?;
    place(&suite.tracer, "suite/tracer")?;
    Command::new("objcopy")
        .arg("--strip-all")
        .arg(&suite.tests)
        .arg(root.join("suite/tests"))
        .run()?;
    Command::new("cp").arg("-r").arg(&suite.programs).arg(root.join("suite/programs")).run()?;
    let users = [&suite.tests, &suite.programs.join("operators")];
    let libraries = Command::new("ldd").args(users).args(&SYSTEM_FILES[2..]).read()?;
    let libraries =
        libraries.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    SYSTEM_FILES.into_iter().chain(libraries).try_for_each(|file| place(Path::new(file), file))?;
    // Busybox's shell is static and stripped, so it could not be traced.
    std::os::unix::fs::symlink("dash", root.join("bin/sh"))?;
    let script = "find . | cpio --quiet --create --format=newc > ../initramfs";
    Command::new("sh").args(["-c", script]).current_dir(&root).run()?;
    Ok(scratch.join("initramfs"))
}

fn boot(version: &str, image: &Path, initramfs: &Path) -> Result<()> {
    // With a host thread for each CPU, QEMU can run stale code while the kernel patches its own.
    let mut guest = Command::new("timeout")
        .args([
            "--foreground",
            TIMEOUT_SECONDS,
            "qemu-system-x86_64",
            "-accel",
            "tcg,thread=single",
            "-cpu",
            "max,la57=off",
            "-smp",
            "2",
            "-m",
            "2G",
        ])
        .args([
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-no-reboot",
            "-append",
            "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off",
        ])
        .args(["-kernel".as_ref(), image, "-initrd".as_ref(), initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut passed = false;
    for line in BufReader::new(guest.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == "guest status: 0";
        println!("[{version}] {line}");
    }
    guest.wait()?;
    ensure!(passed, "the tests failed on Linux {version}");
    Ok(())
}
