//! Gives ids to the stacks that the shared-memory gate has walked itself, and tells it the rules that
//! it lacked.

use tracer_common::shm::{record::GUESSED, rule};
use tracer_format::ids::{FrameId, ProcessId, StackId};
use tracer_linux::binary::Rule;

use super::{
    Unwinder, Unwound,
    call_cache::{Call, Callee},
};
use crate::event::StackCopy;

#[derive(Clone, Copy)]
struct Step {
    address: u64,
    /// `None` for a frame of the gate.
    frame: Option<FrameId>,
    /// These three describe the stack from the outermost frame to this one.
    depth: usize,
    is_guessed: bool,
    stack: StackId,
}

impl Step {
    /// What lies outside a whole stack's first frame.
    const OUTSIDE: Self =
        Self { address: 0, frame: None, depth: 0, is_guessed: false, stack: StackId::WHOLE };
}

/// The last stack of one ring, whose outer frames the next one can keep.
pub struct StackPath {
    /// The outermost first.
    steps: Vec<Step>,
    is_truncated: bool,
    /// The first `valid` steps have their `stack`, under this root.
    root: StackId,
    valid: usize,
    /// The unwinder's count of resets when the ids of the steps were made.
    resets: u64,
}

impl Default for StackPath {
    fn default() -> Self {
        Self { steps: Vec::new(), is_truncated: false, root: StackId::LOST, valid: 0, resets: 0 }
    }
}

impl StackPath {
    /// Keeps the outermost `count` frames. Returns `None` if there are not as many.
    #[inline]
    pub fn keep(&mut self, count: usize) -> Option<()> {
        (count <= self.steps.len()).then(|| self.steps.truncate(count))?;
        self.valid = self.valid.min(count);
        Some(())
    }

    /// Begins a stack that shares nothing with the last.
    pub fn restart(&mut self, is_truncated: bool) {
        self.keep(0);
        self.is_truncated = is_truncated;
        self.root = StackId::WHOLE;
    }

    /// Its id and depth in the usual case, in which its frames are whole and have their ids.
    #[inline]
    fn whole_stack(&self) -> Option<(StackId, usize)> {
        let last = self.steps.last().unwrap_or(&Step::OUTSIDE);
        let is_whole = self.root == StackId::WHOLE && !self.is_truncated && !last.is_guessed;
        (is_whole && self.valid == self.steps.len()).then_some((last.stack, last.depth))
    }

    pub fn frame_count(&self) -> usize {
        self.steps.len()
    }
}

impl Unwinder {
    /// Gives the frames of `path` new ids, if theirs are from before a reset.
    #[inline]
    pub fn renew(&mut self, process: ProcessId, path: &mut StackPath) {
        if std::mem::replace(&mut path.resets, self.resets) != self.resets {
            let steps = std::mem::take(&mut path.steps);
            path.restart(path.is_truncated);
            self.push_frames(process, path, steps.into_iter().map(|step| step.address));
        }
    }

    /// Adds frames inside those of `path`, the outermost first. The addresses are as in a record of the
    /// gate.
    #[inline]
    pub fn push_frames(
        &mut self,
        process: ProcessId,
        path: &mut StackPath,
        addresses: impl Iterator<Item = u64>,
    ) {
        // This stays in registers. Reading each step back would stall on its own store.
        let mut whole = path.whole_stack();
        for address in addresses {
            let usual = whole.filter(|&(_, depth)| address & GUESSED == 0 && depth < self.depth);
            let cached = usual.and_then(|(outer, depth)| {
                Some((self.calls.get(Call { process, outer, address })?, depth))
            });
            if let Some((Callee { frame, stack }, depth)) = cached {
                let depth = depth + usize::from(frame.is_some());
                path.steps.push(Step { address, frame, depth, is_guessed: false, stack });
                path.valid += 1;
                whole = Some((stack, depth));
            } else {
                self.push_new_frame(process, address, path, usual.is_some());
                whole = path.whole_stack();
            }
        }
    }

    #[inline(never)]
    fn push_new_frame(
        &mut self,
        process: ProcessId,
        address: u64,
        path: &mut StackPath,
        is_usual: bool,
    ) {
        let outer = path.steps.last().copied().unwrap_or(Step::OUTSIDE);
        let call = Call { process, outer: outer.stack, address };
        let point = self.point_at(call.process, call.address & !GUESSED);
        let frame = point.and_then(|point| point.frame);
        path.is_truncated |= point.is_none();
        let mut step = Step {
            address: call.address,
            frame,
            depth: outer.depth + usize::from(frame.is_some()),
            is_guessed: call.address & GUESSED != 0 || outer.is_guessed,
            stack: StackId::LOST,
        };
        if is_usual
            && point.is_some()
            && let Some(stack) =
                frame.map_or(Some(outer.stack), |frame| self.tree.child(outer.stack, frame))
        {
            self.calls.insert(call, Callee { frame, stack });
            step.stack = stack;
            path.valid += 1;
        }
        path.steps.push(step);
    }

    /// The id of the stack that `path` holds now.
    #[inline]
    pub fn stack_of(&mut self, path: &mut StackPath) -> Unwound {
        let Some(innermost) = path.steps.last() else { return Unwound::LOST };
        if innermost.depth > self.depth {
            self.set_frames(path);
            return self.intern(StackId::TRUNCATED);
        }
        let root = match innermost.is_guessed {
            _ if path.is_truncated => StackId::TRUNCATED,
            true => StackId::GUESSED,
            false => StackId::WHOLE,
        };
        if std::mem::replace(&mut path.root, root) != root {
            path.valid = 0;
        }
        let mut stack = path.valid.checked_sub(1).map_or(root, |last| path.steps[last].stack);
        for step in &mut path.steps[path.valid..] {
            let Some(inner) = step.frame.map_or(Some(stack), |frame| self.tree.child(stack, frame))
            else {
                return Unwound::LOST;
            };
            (stack, step.stack) = (inner, inner);
        }
        path.valid = path.steps.len();
        Unwound { stack, root }
    }

    fn set_frames(&mut self, path: &StackPath) {
        self.frames.clear();
        self.frames.extend(path.steps.iter().rev().filter_map(|step| step.frame).take(self.depth));
    }

    /// The id of the stack whose inner frames are those of `path`, and whose outer frames are in `copy`.
    /// The rules of the outer frames go into `table`.
    pub fn stack_with_copy(
        &mut self,
        process: ProcessId,
        path: &StackPath,
        copy: &StackCopy,
        table: rule::Table,
    ) -> Unwound {
        self.set_frames(path);
        let is_guessed = path.steps.last().is_some_and(|step| step.is_guessed);
        let root = self.walk(process, copy);
        let unwound =
            self.intern(if is_guessed && root == StackId::WHOLE { StackId::GUESSED } else { root });
        // The frames beyond the depth limit are needed too, since the gate walks a few more.
        let depth = std::mem::replace(&mut self.depth, usize::from(u16::MAX));
        if root == StackId::TRUNCATED {
            self.frames.clear();
            self.walk(process, copy);
        }
        self.depth = depth;
        for index in 0..self.visited.len() {
            self.publish_rule(process, self.visited[index].address, table);
        }
        unwound
    }

    fn publish_rule(&mut self, process: ProcessId, address: u64, table: rule::Table) -> Option<()> {
        let point = self.point_at(process, address)?;
        let found = self.processes.get(&process)?.code_map.find(address)?;
        let rule = match point.rule {
            Some(Rule::Plain(layout)) => rule::Rule::plain(layout)?,
            Some(Rule::Root) => rule::Rule::ROOT,
            None if point.is_generated => rule::Rule::GUESS_GENERATED,
            None | Some(Rule::Unsupported) if point.frame.is_some() => rule::Rule::GUESS,
            // Only the tracer can unwind a signal's frame or a trampoline.
            _ => return None,
        };
        table.insert(rule::key(self.code.modules[found.module].binary.number, found.offset)?, rule);
        Some(())
    }
}
