//! What the model means: views, the blocks that are kept on purpose, findings and the verdict.

mod culprit;
mod profile;
mod runtime;
#[cfg(test)]
mod tests;
mod tree;
mod trend;
mod trust;
mod verdict;
mod view;

pub use self::{
    profile::Lens,
    runtime::{head, in_runtime},
    tree::{Direction, Node},
    trust::{caveat, is_exact, limit},
    verdict::{Assessment, Kind},
    view::{Unit, View},
};
pub use culprit::{Culprit, rank};
