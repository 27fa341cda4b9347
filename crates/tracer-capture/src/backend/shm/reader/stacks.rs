//! Turns the stacks in the records of one ring into ids.

use std::sync::atomic::Ordering::Relaxed;

use tracer_common::{
    python::Frame,
    shm::{
        python::MAX_FRAMES,
        record::{SPARE_FRAMES, StackHead, end, flag, kind},
        rule,
    },
};
use tracer_format::ids::ProcessId;

use super::{
    pass::Pass,
    ring::{Corrupt, Record},
};
use crate::{
    backend::shm::process_file::ProcessFile,
    event::StackCopy,
    unwind::{StackPath, Unwound},
};

pub struct StackReader<'a> {
    pub process: ProcessId,
    /// Present for a process that was attached to.
    pub attached: Option<&'a ProcessFile>,
    pub path: &'a mut StackPath,
    /// The thread's last Python frames.
    pub python: &'a mut Vec<Frame>,
}

fn words_of(record: &Record) -> Vec<u64> {
    record.body.iter().map(|word| word.load(Relaxed)).collect()
}

impl StackReader<'_> {
    /// Reads the stack that ends a record. `function` is a frame to add inside it.
    #[inline]
    pub fn read(
        mut self,
        record: Record,
        function: Option<u64>,
        pass: &mut Pass,
    ) -> Result<Unwound, Corrupt> {
        let native = self.native(record, function, pass)?;
        if self.python.is_empty() {
            return Ok(native);
        }
        Ok(pass.sink.unwinder().with_python(self.process, native, self.python))
    }

    /// For the records that only a Python process has.
    pub fn read_python(mut self, mut record: Record, pass: &mut Pass) -> Result<(), Corrupt> {
        let (process, head) = (self.process, record.head);
        match head.kind() {
            kind::PYTHON_FRAMES => {
                let (frames, _) = record.body.as_chunks::<2>();
                let frames = frames.iter().take(MAX_FRAMES).map(|words| {
                    bytemuck::must_cast::<_, Frame>(words.each_ref().map(|word| word.load(Relaxed)))
                });
                self.python.clear();
                self.python.extend(frames);
            }
            kind::PYTHON_CODE => {
                pass.sink.unwinder().add_python_code(process, &words_of(&record)).ok_or(Corrupt)?
            }
            kind::OBJECT => {
                let ([address], native) = (record.take()?, self.native(record, None, pass)?);
                pass.sink.unwinder().add_object(process, address, native, self.python);
            }
            kind::OBJECT_FREE => {
                let [address] = record.take()?;
                pass.sink.unwinder().arenas(process).into_iter().for_each(|it| it.free(address));
            }
            kind::OBJECTS_FORGOTTEN => {
                let [start, end] = record.take()?;
                pass.sink
                    .unwinder()
                    .arenas(process)
                    .into_iter()
                    .for_each(|it| it.forget(start..end));
            }
            _ => {
                let [len, function] = record.take()?;
                let stack = if head.flags() & flag::IS_ARENA == 0 {
                    Some(self.read(record, Some(function), pass)?)
                } else {
                    let native = self.native(record, None, pass)?;
                    pass.sink.unwinder().arena_owner(process, native, self.python)
                };
                if let Some(stack) = stack {
                    pass.sink.unwinder().announce_mapping(process, len, stack);
                }
            }
        }
        Ok(())
    }

    /// Also drops the Python frames, unless they belong to this stack.
    #[inline]
    fn native(
        &mut self,
        mut record: Record,
        function: Option<u64>,
        pass: &mut Pass,
    ) -> Result<Unwound, Corrupt> {
        let (head, path) = (StackHead(record.take::<1>()?[0]), &mut *self.path);
        if !head.has_python() {
            self.python.clear();
        }
        let (new, unwinder) = (record.take_many(head.new_frames())?, pass.sink.unwinder());
        match head.end() {
            end::KEPT => path.keep(head.kept()).ok_or(Corrupt)?,
            other => path.restart(other == end::TRUNCATED),
        }
        unwinder.renew(self.process, path);
        let count = path.frame_count() + new.len();
        if count > pass.depth + SPARE_FRAMES {
            return Err(Corrupt);
        }
        let addresses = new.iter().rev().map(|address| address.load(Relaxed));
        unwinder.push_frames(self.process, path, addresses.chain(function));
        if head.end() != end::COPIED {
            let stack = unwinder.stack_of(path);
            path.keep(count);
            return Ok(stack);
        }
        let ([ip, sp, fp, top], words) = (record.take()?, words_of(&record));
        let bytes = bytemuck::cast_slice(&words);
        let copy = StackCopy { ip, sp, fp, top, base: sp, bytes, ..StackCopy::default() };
        let own = self.attached.and_then(|file| file.own.as_ref());
        let rules = own.map_or(pass.rules, |own| rule::Table::new(own.rules.words()));
        let stack = unwinder.stack_with_copy(self.process, path, &copy, rules);
        pass.has_copied = true;
        path.restart(false);
        Ok(stack)
    }
}
