//! Reruns tests on the other engine, where they must give the same results. By default a test runs
//! on the gate.

macro_rules! rerun {
    ($group:ident on $engine:ident: $($module:ident::$test:ident)*) => {
        mod $group {$(
            #[test]
            fn $test() {
                crate::harness::Engine::$engine.run(crate::$module::$test);
            }
        )*}
    };
}

rerun! {
    probes on Probes:
    statistics::sample_counts_meet_their_expectation_at_every_rate_and_pattern
    statistics::interval_holds_the_truth_in_nine_of_ten_runs
    allocators::sampled_realloc_that_fails_keeps_its_block
    allocators::glibc_calls_are_exact
    allocators::static_glibc_calls_are_exact
    allocators::musl_calls_are_exact
    allocators::static_musl_calls_are_exact
    allocators::jemalloc_calls_are_exact
    allocators::jemalloc_calls_are_exact_under_je_prefix
    allocators::jemalloc_calls_are_exact_under_rjem_prefix
    allocators::tcmalloc_calls_are_exact
    allocators::mimalloc_calls_are_exact
    allocators::jemallocs_own_calls_are_exact
    allocators::each_new_and_delete_counts_once_under_its_caller
    allocators::rust_program_is_demangled_and_counted_once
    allocators::allocator_with_only_malloc_and_free_is_traced
    allocators::unfamiliar_allocators_own_new_is_traced
    allocators::allocator_that_arrives_by_dlopen_is_traced_beside_the_first
    entry_points::sized_frees_and_the_new_of_googles_tcmalloc_are_exact
    entry_points::newer_functions_of_mimalloc_are_exact_under_run_and_attach
    commands::run_passes_a_signal_on_and_reports
    commands::job_control_stops_and_continues_a_command
    harm::exceptions_jumps_and_stack_switches_work_as_untraced
    harm::command_runs_on_when_the_tracer_is_killed
    harm::ignored_signal_does_not_interrupt_a_wait
    harm::stream_of_ignored_signals_does_not_put_a_timeout_off
    harm::signal_to_the_process_group_reaches_the_command_once
    harm::command_inherits_what_it_would_have_without_us
    hostile::endless_stacks_are_cut
    hostile::allocator_of_endless_jumps_is_probed_or_passed_over
    pools::pool_has_threads_and_pairs_of_its_own
    pools::unflushed_caches_are_stranded_exactly_whatever_the_sampling
    pools::blocks_of_a_slab_that_is_given_back_are_not_stranded
    pools::member_function_that_throws_is_traced_unharmed_by_either_name
    processes::children_and_new_programs_have_heaps_of_their_own
    processes::daemon_is_followed_after_the_command_has_ended
    processes::shell_wrapper_does_not_hide_its_programs
    processes::attach_follows_a_fork_and_admits_the_gap
    processes::attach_follows_an_exec
    processes::no_stop_is_missed_among_a_thousand_threads
    stacks::deep_stack_without_frame_pointers_is_whole
    stacks::large_frame_is_crossed_and_a_huge_one_is_marked
    stacks::signal_frame_is_crossed_unless_the_handler_has_its_own_stack
    stacks::generated_code_is_named_from_its_perf_map
    threads::one_thread_that_frees_everything_leaves_nothing
    threads::blocks_freed_through_a_queue_are_one_pair
    threads::pair_holds_only_the_other_threads_share
    threads::short_lived_pairs_of_threads_leave_nothing_outlived
    threads::four_consumers_add_up_to_their_producer
    threads::two_hundred_threads_are_each_exact
    threads::blocks_that_a_worker_drops_are_outlived
    threads::blocks_freed_after_the_join_are_handed_off
    threads::block_freed_by_tls_destructor_is_not_outlived
    threads::threads_that_end_with_their_process_have_not_exited
    threads::reused_thread_id_is_another_thread_with_its_last_name
    threads::threads_are_traced_after_the_main_thread_exits
    threads::address_reused_at_once_by_another_thread_is_no_leak
    threads::process_whose_main_thread_is_gone_can_be_attached_to
    threads::trace_outlasts_the_main_thread_and_another_tracers_leaving
    threads::attach_sees_old_and_new_threads
    overload::full_tracked_set_is_thinned_or_counted
    verdicts::steady_leak_among_churn_is_heap_growth_with_its_rate_and_ages
    verdicts::scattered_frees_are_retention_and_trimming_helps
    verdicts::leaked_mappings_are_told_from_the_allocators_piece_by_piece
}

rerun! {
    sampling_gate on SamplingGate:
    allocators::glibc_calls_are_exact
    allocators::static_glibc_calls_are_exact
    allocators::musl_calls_are_exact
    allocators::static_musl_calls_are_exact
    allocators::jemalloc_calls_are_exact
    allocators::jemalloc_calls_are_exact_under_je_prefix
    allocators::jemalloc_calls_are_exact_under_rjem_prefix
    allocators::tcmalloc_calls_are_exact
    allocators::mimalloc_calls_are_exact
    allocators::jemallocs_own_calls_are_exact
    allocators::each_new_and_delete_counts_once_under_its_caller
    allocators::allocator_that_arrives_by_dlopen_is_traced_beside_the_first
    entry_points::sized_frees_and_the_new_of_googles_tcmalloc_are_exact
    entry_points::newer_functions_of_mimalloc_are_exact_under_run_and_attach
    processes::children_and_new_programs_have_heaps_of_their_own
    processes::daemon_is_followed_after_the_command_has_ended
    processes::shell_wrapper_does_not_hide_its_programs
    processes::attach_follows_a_fork_and_admits_the_gap
    processes::attach_follows_an_exec
    harm::exceptions_jumps_and_stack_switches_work_as_untraced
    stacks::deep_stack_without_frame_pointers_is_whole
    stacks::signal_frame_is_crossed_unless_the_handler_has_its_own_stack
    stacks::libraries_that_take_turns_at_one_address_keep_their_names
    stacks::deleted_program_on_a_replaced_libc_is_traced_and_resolved
    threads::blocks_that_a_worker_drops_are_outlived
    threads::block_freed_by_tls_destructor_is_not_outlived
    threads::threads_that_end_with_their_process_have_not_exited
    threads::reused_thread_id_is_another_thread_with_its_last_name
}

rerun! {
    gate on Gate:
    verdicts::cache_that_turns_over_after_attach_is_no_growth
}
