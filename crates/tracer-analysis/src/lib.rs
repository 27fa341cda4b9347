//! Interprets the model of a recording: views of its stacks, the verdict on each process, an
//! accounting of resident memory, budgets, and the difference between two recordings.
//!
//! Everything here is a pure function of a [`tracer_format::model::Model`]. The crate does no I/O
//! and builds on any system. Start at [`Assessment`] for the verdict, and at [`View`] for figures.

mod accounting;
pub mod budget;
mod call_tree;
mod coverage;
mod describe;
pub mod diff;
mod event_view;
mod exclusions;
mod growth_rate;
pub mod heap_diff;
mod languages;
mod mapping_owner;
mod process_ranking;
mod runtime;
mod stack_ranking;
pub mod suppress;
mod suppression_totals;
mod test_name;
mod verdict;
mod view;
mod wrappers;

pub use self::{
    accounting::{Accounting, AccountingPart, cgroup_readings, peak_resident, time_left},
    call_tree::{Direction, Node},
    coverage::is_exact,
    describe::{
        describe_caveat, describe_caveats, describe_ending, describe_limit, describe_process,
        exit_summary, why_not_inspected,
    },
    event_view::EventView,
    exclusions::{Exclusions, SET_ASIDE_MARKER},
    growth_rate::{GrowthRates, ages},
    languages::is_native_runtime,
    mapping_owner::MappingOwner,
    process_ranking::{Assessed, rank_processes},
    runtime::{in_runtime, innermost_program_frame, is_start_up},
    stack_ranking::{RankedStack, rank_stacks},
    suppression_totals::{SUPPRESSED_VIEWS, suppression_totals},
    test_name::{is_catch2_test, test_name},
    verdict::{Assessment, Finding, Kind},
    view::{Row, Unit, View, layer_of},
    wrappers::headline_frame,
};
