//! What the model means: views, trends, where resident memory went, findings and budgets.

mod accounting;
pub mod budget;
pub mod change;
mod culprit;
mod exempt;
mod fate;
mod maker;
mod pace;
mod profile;
mod ranking;
mod runtime;
pub mod suppress;
#[cfg(test)]
mod tests;
mod tree;
mod trend;
mod trust;
mod verdict;
mod view;

pub use self::{
    accounting::{Accounting, group_readings, peak_resident, time_left},
    culprit::{RankedStack, rank},
    exempt::{Exempt, SUPPRESSED_VIEWS, suppressed},
    fate::{ending, exit_summary, subject},
    pace::{GrowthRates, ages},
    profile::EventView,
    ranking::{Assessed, rank_processes},
    runtime::{head, in_runtime},
    tree::{Direction, Node},
    trust::{caveat, is_exact, limit},
    verdict::{Assessment, Finding, Kind},
    view::{Row, Unit, View, layer_of},
};
