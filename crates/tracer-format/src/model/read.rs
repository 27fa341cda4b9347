//! Builds a model from a recording, within a limit on memory.

use std::io::Read;

use anyhow::{Context, Result, ensure};

use super::{Model, TimeRange};
use crate::{
    recording::{Ending, MALFORMED, MAX_DEPTH, Reader, Record, Sampling, Start},
    units::size,
};

impl Model {
    /// Reads a recording, and also returns where reading stopped. `amend` may change each record
    /// before it is applied. Fails if the model and its reports would need more than about
    /// `memory_limit` bytes.
    pub fn read(
        source: impl Read,
        mut range: TimeRange,
        memory_limit: usize,
        amend: &mut dyn FnMut(&mut Record),
    ) -> Result<(Self, Ending)> {
        let check_memory = |needed: usize| {
            ensure!(
                needed <= memory_limit,
                "it needs more than the {} of memory that can be spared; use --until, or a larger \
                 machine",
                size(memory_limit as u64)
            );
            Ok(())
        };
        let (mut model, mut records, mut next_check) = (None, 0u64, 0);
        let ending = Reader::new(source)?.read(check_memory, |mut record| {
            amend(&mut record);
            let Some(model) = &mut model else {
                return begin(record).map(|it| model = Some(it)).context(MALFORMED);
            };
            range.apply(record, model).context(MALFORMED)?;
            records += 1;
            // Each check visits all processes, so checks are spaced by the number of processes.
            if records > next_check {
                next_check = records + model.processes.len() as u64 + 64;
                check_memory(model.footprint())?;
            }
            Ok(())
        })?;
        let mut model = model.unwrap_or_else(|| Self::new(Start::unknown()));
        range.finish(&mut model);
        check_memory(model.footprint().saturating_add(model.expanded_stack_bytes()))?;
        Ok((model, ending))
    }

    /// The bytes that the stacks take when a report expands each into a list of frames.
    fn expanded_stack_bytes(&self) -> usize {
        let lengths = self.stacks.lengths();
        let stacks = self.processes.values().flat_map(|process| {
            let sites = process
                .all_layers()
                .flat_map(|(_, layer_totals)| layer_totals.sites.keys().map(|&(_, stack)| stack));
            sites.chain(process.profile.keys().map(|&(_, _, stack)| stack))
        });
        stacks.map(|stack| lengths[stack.0 as usize] as usize * size_of::<usize>()).sum()
    }
}

fn begin(first: Record) -> Result<Model> {
    let Record::Start(start) = first else {
        anyhow::bail!("it does not begin with a start record")
    };
    ensure!(start.depth <= MAX_DEPTH, "its stacks are deeper than {MAX_DEPTH} frames");
    let is_sane =
        !matches!(start.sampling, Sampling::Every(mean) if !mean.is_finite() || mean < 0.0);
    ensure!(is_sane, "its sampling mean is not a valid size");
    Ok(Model::new(start))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ids::{ProcessId, ThreadId},
        recording::{Frame, Origin, Process, Symbol, Thread, Writer},
    };

    #[test]
    fn recording_is_refused_as_soon_as_it_outgrows_its_room() {
        let (mut bytes, process, name) = (Vec::new(), ProcessId(1), String::new);
        let mut writer = Writer::new(&mut bytes).unwrap();
        let start =
            Start { tracer_version: name(), unix_seconds: 0, sampling: Sampling::All, depth: 8 };
        let first =
            Process { id: process, time: 0, pid: 1, name: name(), origin: Origin::Executed };
        let threads = (0..10_000)
            .map(|tid| Thread { id: ThreadId(tid), process, time: 0, tid, name: name() }.into());
        for record in [start.into(), first.into()].into_iter().chain(threads) {
            writer.write(&record).unwrap();
        }
        writer.flush().unwrap();
        let read = |memory_limit| {
            let mut records = 0;
            let read =
                Model::read(&bytes[..], TimeRange::default(), memory_limit, &mut |_| records += 1);
            (read.err().map(|it| it.to_string()), records)
        };
        assert_eq!(read(10 << 20), (None, 10_002));
        let (error, records) = read(100 << 10);
        assert!(error.unwrap().contains("100 KiB of memory") && records < 1000, "{records}");
    }

    #[test]
    fn record_that_would_outgrow_the_room_is_not_decoded() {
        let (mut bytes, symbols) = (Vec::new(), vec![Symbol::named(String::new()); 1 << 20]);
        let mut writer = Writer::new(&mut bytes).unwrap();
        writer.write(&Frame { module: None, offset: 0, symbols }.into()).unwrap();
        let read =
            Model::read(&bytes[..], TimeRange::default(), 10 << 20, &mut |_| panic!("decoded"));
        assert!(read.err().unwrap().to_string().contains("10.0 MiB of memory"));
    }
}
