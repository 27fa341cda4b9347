//! The live tests that run in each guest, as selectors for [`Suite::select`](crate::suite::Suite::select).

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

/// The tests whose outcome depends on the kernel. Each trace takes seconds under emulation.
pub const KERNEL_TESTS: &[&str] = &[
    "bystanders",
    "events",
    "guard::probes_come_off_a_busy_process_at_once",
    "harm",
    "overload",
    "processes",
    "searches",
    "threads",
    "agent_that_is_two_hours_old_is_still_accepted",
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
    "agent_that_is_two_hours_old_is_still_accepted",
    "with_lockdown",
];

/// The tests whose outcome depends on the CPU.
pub const AARCH64_TESTS: &[&str] = &[
    "emulated_cpu::cycles_land_in_the_functions_that_spend_them",
    "tagged_pointers_are_matched_and_followed_on_both_engines",
    "snapshot_finds_the_planted_leaks_in_a_process",
    "snapshot_finds_the_planted_leaks_in_a_core",
    "demo_is_exact_and_equal_on_both_engines",
    "recording_of_either_architecture_is_reported",
    "cycles_without_root_leave_a_busy_process_unharmed",
    "glibc_calls_are_exact",
    "glibc_calls_are_exact_without_return_probes",
    "static_musl_calls_are_exact",
    "each_new_and_delete_counts_once_under_its_caller",
    "deep_stack_without_frame_pointers_is_whole",
    "signal_frame_is_crossed_unless_the_handler_has_its_own_stack",
    "generated_code_is_named_from_its_perf_map",
    "exceptions_jumps_and_stack_switches_work_as_untraced",
    "ignored_signal_does_not_interrupt_a_wait",
    "result_of_each_mapping_call_is_known_without_a_system_call_tracepoint",
    "engines::probes::pool_has_threads_and_pairs_of_its_own",
    "events::cpu_time_is_split_as_it_was_spent",
    "events::thread_that_is_blocked_through_the_whole_window_is_counted",
    "gate_attach::bad_alloc_passes_through_each_allocators_new",
    "gate_attach::code_that_a_killed_tracer_left_is_restored_by_the_next_on_either_engine",
    "gate_attach::forked_child_is_traced_and_restored_too",
    "gate_attach::saved_pointers_and_later_libraries_are_seen_on_each_allocator",
    "hazards::every_way_to_exec_without_an_environment_is_followed",
    "hazards::fibers_keep_their_own_stacks",
    "leak_checks::last_block_that_main_loses_is_found_by_default",
    "leak_checks::leaks_are_found_with_every_allocator",
    "run_undisturbed::blocking_transfers_are_not_cut_short",
];

/// The subset of [`AARCH64_TESTS`] that runs without `--thorough`.
pub const QUICK_AARCH64_TESTS: &[&str] = &[
    "emulated_cpu::cycles_land_in_the_functions_that_spend_them",
    "tagged_pointers_are_matched_and_followed_on_both_engines",
    "snapshot_finds_the_planted_leaks_in_a_core",
    "demo_is_exact_and_equal_on_both_engines",
    "recording_of_either_architecture_is_reported",
    "stacks::deep_stack_without_frame_pointers_is_whole",
];

/// QEMU counts instructions only in a mode in which it also derives the time from them.
pub const TESTS_THAT_COUNT_INSTRUCTIONS: &[&str] =
    &["instructions_are_sampled_alone_and_counted_in_a_group"];
