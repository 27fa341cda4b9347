//! Writes a generated recording of 12 hours and 5,000 threads to standard output, for the page's benchmark.

mod recording;

use std::io::{Result, Write, stdout};

use recording::Shape;

fn main() -> Result<()> {
    stdout().write_all(&Shape::twelve_hours().generate(&mut fastrand::Rng::with_seed(1)))
}
