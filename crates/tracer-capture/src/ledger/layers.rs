//! A journal for each layer of one process.

use std::collections::BTreeMap;

use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{Layer, LayerTick, Record},
};

use super::journal::Journal;

#[derive(Default)]
pub struct Journals(BTreeMap<Layer, Journal>);

impl Journals {
    pub fn of(&mut self, layer: Layer) -> &mut Journal {
        self.0.entry(layer).or_default()
    }

    pub fn close(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        for (&layer, journal) in &mut self.0 {
            records
                .extend(journal.close(process, time).map(|tick| LayerTick { layer, tick }.into()));
        }
    }
}
