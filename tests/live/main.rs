//! Traces the programs in `tests/programs` with the release binary. `cargo xtask test` builds the
//! programs and the binary, and runs these tests as root. A test traces only processes that it
//! started.

mod agent;
mod allocators;
mod bad_input;
mod budgets;
mod commands;
mod containers;
mod diffs;
mod engines;
mod events;
mod filters;
mod formats;
mod gate;
mod gate_attach;
mod graphics;
mod harm;
mod harness;
mod hostile;
mod overload;
mod pools;
mod processes;
mod push;
mod real_programs;
mod recordings;
mod searches;
mod settings;
mod stacks;
mod statistics;
mod symbols_later;
mod threads;
mod top;
mod users;
mod verdicts;
