//! What the model means: views, the blocks that are kept on purpose, findings and the verdict.

mod culprit;
mod runtime;
#[cfg(test)]
mod tests;
mod trend;
mod trust;
mod verdict;
mod view;

pub use self::{
    runtime::{head, in_runtime},
    trust::{caveat, is_exact, limit},
    verdict::{Assessment, Kind},
    view::{Unit, View},
};
pub use culprit::{Culprit, rank};
