//! What the model means: views, the blocks that are kept on purpose, findings and the verdict.

mod culprit;
mod fate;
mod profile;
mod ranking;
mod runtime;
#[cfg(test)]
mod tests;
mod tree;
mod trend;
mod trust;
mod verdict;
mod view;

pub use self::{
    fate::{ending, obituary, subject},
    profile::Lens,
    ranking::rank_processes,
    runtime::{head, in_runtime},
    tree::{Direction, Node},
    trust::{caveat, is_exact, limit},
    verdict::{Assessment, Kind},
    view::{Unit, View},
};
pub use culprit::{Culprit, rank};
