//! Merges Python frames into native stacks.
//!
//! Each native frame of the interpreter's evaluation loop is replaced by the Python frames that it runs.
//! The interpreter's other frames between those are left out.

mod arenas;
mod code;
mod process;

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tracer_common::python::{Frame, Layout};
use tracer_format::{
    ids::{FrameId, ProcessId, StackId},
    recording::{PYTHON_OBJECTS, Symbol},
};
use tracer_linux::{arch::page_size, procfs};

pub use self::process::PythonProcess;
use self::{arenas::Arenas, code::Code};
use super::{Process, Unwinder, Unwound, code_index::Role};

/// The caches of one process are dropped when they have this many entries.
const MAX_CACHED: usize = 1 << 18;
const MAX_ANNOUNCED: usize = 64;

/// What a stack belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Plain,
    /// Small objects, for which it does not matter how the interpreter came to allocate them.
    Objects,
}

struct Named {
    /// `None` for a frame that is not shown.
    id: Option<FrameId>,
    /// It is the outermost frame of one call of the evaluation loop.
    is_entry: bool,
}

fn is_entry(layout: &Layout, frame: Frame) -> bool {
    match layout.minor_version {
        ..=10 => true,
        11 => frame.mark() != 0,
        _ => frame.mark() >= layout.codeless_mark,
    }
}

/// All frames are ordered innermost first. They are matched from there too, since either stack may lack
/// its outer part.
fn merge(native: &[(FrameId, Role)], python: &[Named], kind: Kind, cut: Cut) -> Vec<FrameId> {
    let last_loop = native.iter().rposition(|&(_, role)| role == Role::Evaluator);
    let (mut merged, mut rest, mut has_begun) = (Vec::new(), python, kind == Kind::Objects);
    for (index, &(frame, role)) in native.iter().enumerate() {
        match role {
            _ if rest.is_empty() && cut.python => break,
            _ if rest.is_empty() => merged.push(frame),
            Role::Evaluator => {
                let is_last = Some(index) == last_loop && !cut.native;
                let entry = rest.iter().position(|it| it.is_entry).filter(|_| !is_last);
                let (run, outer) = rest.split_at(entry.map_or(rest.len(), |at| at + 1));
                merged.extend(run.iter().filter_map(|it| it.id));
                (rest, has_begun) = (outer, true);
            }
            Role::Interpreter if has_begun => {}
            Role::Interpreter | Role::Other => merged.push(frame),
        }
    }
    merged.extend(rest.iter().filter_map(|it| it.id).filter(|_| cut.native));
    merged
}

/// Which of the two stacks lack their outer frames.
#[derive(Clone, Copy)]
struct Cut {
    native: bool,
    python: bool,
}

impl Unwinder {
    fn python(&mut self, process: ProcessId) -> Option<&mut PythonProcess> {
        self.processes.get_mut(&process)?.python.as_deref_mut()
    }

    /// Takes a gate's description of a code object. Returns `None` if it is malformed.
    pub fn add_python_code(&mut self, process: ProcessId, words: &[u64]) -> Option<()> {
        let (head, code) = Code::parse(words)?;
        if let Some(python) = self.python(process) {
            python.add_code(head.code, head.fingerprint, Some(code));
        }
        Some(())
    }

    /// The Python frames of a thread that is blocked.
    pub fn python_frames_of(&mut self, process: ProcessId, pid: u32, tid: u32) -> Vec<Frame> {
        let frames = |it: &mut PythonProcess| Some(it.frames_of(pid, procfs::inner_pid(tid)?));
        self.python(process).and_then(frames).unwrap_or_default()
    }

    #[inline]
    pub fn with_python(
        &mut self,
        process: ProcessId,
        native: Unwound,
        frames: &[Frame],
    ) -> Unwound {
        if frames.is_empty() {
            return native;
        }
        self.merged(process, native, frames, Kind::Plain).unwrap_or(native)
    }

    fn merged(
        &mut self,
        process: ProcessId,
        native: Unwound,
        frames: &[Frame],
        kind: Kind,
    ) -> Option<Unwound> {
        let Process { python, pid, .. } = self.processes.get_mut(&process)?;
        let (python, key) =
            (python.as_deref_mut()?, (native.stack, FxBuildHasher.hash_one(frames), kind));
        if let Some(&known) = python.ids.stacks.get(&key) {
            return Some(known);
        }
        if python.ids.stacks.len().max(python.ids.frames.len()) >= MAX_CACHED {
            (python.ids.stacks, python.ids.frames) = Default::default();
        }
        let mut named = Vec::new();
        for &frame in frames.iter().take_while(|frame| frame.code() != 0 || frame.mark() != 0) {
            let id = match python.ids.frames.get(&frame) {
                Some(&known) => known,
                None => {
                    let id = match python.symbol(*pid, frame) {
                        Some(symbol) => Some(self.code.python_frame(symbol)?),
                        None => None,
                    };
                    *python.ids.frames.entry(frame).or_insert(id)
                }
            };
            named.push(Named { id, is_entry: is_entry(&python.interpreter.layout, frame) });
        }
        let is_whole = matches!(native.root, StackId::WHOLE | StackId::GUESSED);
        let cut = Cut { native: !is_whole, python: named.len() < frames.len() };
        let roles = self.tree.frames(native.stack).map(|frame| (frame, self.code.role(frame)));
        self.frames = merge(&Vec::from_iter(roles), &named, kind, cut);
        if kind == Kind::Objects {
            self.frames.insert(0, self.code.python_frame(Symbol::named(PYTHON_OBJECTS.into()))?);
        }
        let is_cut = cut.python || self.frames.len() > self.depth;
        self.frames.truncate(self.depth);
        let merged = self.intern(if is_cut { StackId::TRUNCATED } else { native.root });
        self.python(process)?.ids.stacks.insert(key, merged);
        Some(merged)
    }

    pub fn add_object(
        &mut self,
        process: ProcessId,
        address: u64,
        native: Unwound,
        frames: &[Frame],
    ) {
        let stack = self.merged(process, native, frames, Kind::Objects);
        if let Some((stack, python)) = stack.zip(self.python(process)) {
            python.ids.arenas.add_sample(address, stack);
        }
    }

    pub fn arenas(&mut self, process: ProcessId) -> Option<&mut Arenas> {
        Some(&mut self.python(process)?.ids.arenas)
    }

    /// The stack that a new arena counts for, given the one that needs it.
    pub fn arena_owner(
        &mut self,
        process: ProcessId,
        native: Unwound,
        frames: &[Frame],
    ) -> Option<Unwound> {
        let trigger = self.merged(process, native, frames, Kind::Objects)?;
        let owner = self.arenas(process)?.owner(trigger);
        let nobody = Unwound { stack: StackId::WHOLE, root: StackId::WHOLE };
        owner.or_else(|| self.merged(process, nobody, &[], Kind::Objects))
    }

    /// Makes `stack` that of the process's next mapping of this length.
    pub fn announce_mapping(&mut self, process: ProcessId, len: u64, stack: Unwound) {
        let Some(python) = self.python(process) else { return };
        if python.ids.announced.len() >= MAX_ANNOUNCED {
            python.ids.announced.clear();
        }
        python.ids.announced.insert(len.div_ceil(page_size()), stack);
    }

    pub fn take_announced(&mut self, process: ProcessId, len: u64) -> Option<Unwound> {
        self.python(process)?.ids.announced.remove(&len.div_ceil(page_size()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Natively, `E` is the evaluation loop and `i` the rest of the interpreter. An entry from C is a capital.
    fn merged(native: &str, python: &str, kind: Kind, cut: [bool; 2]) -> String {
        let role = |letter| match letter {
            'E' => Role::Evaluator,
            'i' => Role::Interpreter,
            _ => Role::Other,
        };
        let native = Vec::from_iter(native.chars().map(|it| (FrameId(it.into()), role(it))));
        let named = |it: char| Named { id: Some(FrameId(it.into())), is_entry: it.is_uppercase() };
        let (python, cut) =
            (Vec::from_iter(python.chars().map(named)), Cut { native: cut[0], python: cut[1] });
        merge(&native, &python, kind, cut).iter().map(|id| id.0 as u8 as char).collect()
    }

    #[test]
    fn each_loop_gives_way_to_its_frames_and_extensions_stay_between_them() {
        assert_eq!(merged("1iEi2iEi3", "aBcD", Kind::Plain, [false; 2]), "1iaB2cDi3");
        assert_eq!(merged("i1iEi3", "aB", Kind::Objects, [false; 2]), "1aBi3");
    }

    #[test]
    fn either_stack_may_lack_its_outer_part() {
        assert_eq!(merged("1Ei2", "aBcD", Kind::Plain, [true, false]), "1aB2cD");
        assert_eq!(merged("1Ei2Ei3", "aB", Kind::Plain, [false, true]), "1aB");
        assert_eq!(merged("12", "aB", Kind::Plain, [false; 2]), "12");
    }
}
