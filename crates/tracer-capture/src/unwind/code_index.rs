//! Gives each code address a frame id, and finds out how to unwind from it.

use std::{cell::OnceCell, ops::Range, sync::Arc};

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{FrameId, ProcessId},
    recording::{Language, Symbol},
};
use tracer_linux::binary::{Binary, CodeLocation, Rule};

use super::code_map::{CodeMap, FileOffset};
use crate::{
    arch::{self, Frame},
    event::StackCopy,
};

/// The limit on distinct code addresses. A stack is lost from the first frame that would exceed it.
const MAX_CODE_POINTS: u32 = 1 << 21;

/// What a native frame is to Python.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Other,
    Interpreter,
    /// The interpreter's loop that runs Python code.
    Evaluator,
}

/// The cached facts about one code address.
#[derive(Clone, Copy)]
pub struct CodePoint {
    /// `None` for an address in the gate, whose frames are left out of stacks.
    pub frame: Option<FrameId>,
    /// `None` where there is no unwind entry.
    pub rule: Option<Rule>,
    /// False for generated code, and for a file offset that is in no segment.
    pub is_in_file: bool,
    /// It is generated code, or such code that a runtime has in its own file, as V8 has its builtins.
    pub is_generated: bool,
}

impl CodePoint {
    /// Unwinds a frame that is at this address.
    pub fn caller(&self, frame: &Frame, stack: &StackCopy) -> Option<Frame> {
        match self.rule {
            Some(Rule::Plain(layout)) => frame.caller(layout, stack),
            Some(Rule::Signal) => frame.before_signal(stack),
            _ => frame.guessed_caller(stack),
        }
    }
}

pub struct Module {
    pub binary: Arc<Binary>,
    /// Keyed by file offset.
    points: FxHashMap<u64, CodePoint>,
    /// The addresses of Python's evaluation loop.
    evaluator: OnceCell<Vec<Range<u64>>>,
}

impl Module {
    fn role(&self, address: u64) -> Role {
        let Some(Ok(python)) = self.binary.python() else { return Role::Other };
        let parts =
            self.evaluator.get_or_init(|| arch::function_parts(&self.binary, python.evaluator));
        if parts.iter().any(|part| part.contains(&address)) {
            Role::Evaluator
        } else {
            Role::Interpreter
        }
    }
}

/// All code addresses seen so far, in all processes.
#[derive(Default)]
pub struct CodeIndex {
    pub modules: Vec<Module>,
    by_binary: FxHashMap<usize, usize>,
    pub generated: FxHashMap<(ProcessId, u64), CodePoint>,
    kernel: FxHashMap<u64, FrameId>,
    python: FxHashMap<Symbol, FrameId>,
    /// By frame id.
    roles: Vec<Role>,
    /// How many code addresses are cached, including those in the gate.
    points: u32,
    /// The frames that have been given an id but not yet handed to the caller.
    pub new_frames: Vec<CodeLocation>,
}

impl CodeIndex {
    pub fn module(&mut self, binary: Arc<Binary>) -> usize {
        *self.by_binary.entry(binary.number).or_insert_with(|| {
            let (points, evaluator) = Default::default();
            self.modules.push(Module { binary, points, evaluator });
            self.modules.len() - 1
        })
    }

    /// Looks up or classifies an address. Returns `None` for a new address once [`MAX_CODE_POINTS`]
    /// is reached.
    pub fn point(
        &mut self,
        process: ProcessId,
        code_map: &CodeMap,
        address: u64,
    ) -> Option<CodePoint> {
        let found = code_map.find(address);
        let known = match found {
            Some(FileOffset { module, offset }) => self.modules[module].points.get(&offset),
            None => self.generated.get(&(process, address)),
        };
        if known.is_some() || self.points >= MAX_CODE_POINTS {
            return known.copied();
        }
        self.points += 1;
        let Some(FileOffset { module, offset }) = found else {
            let frame =
                Some(self.add_frame(CodeLocation::Generated(process, address), Role::Other));
            let point = CodePoint { frame, rule: None, is_in_file: false, is_generated: true };
            self.generated.insert((process, address), point);
            return Some(point);
        };
        let binary = self.modules[module].binary.clone();
        let address = binary.elf.address_of(offset);
        let after = address
            .and_then(|it| binary.elf.loaded(it.checked_add(1)?, arch::SIGNAL_RETURN.len() as u64));
        // A signal handler returns to the first byte of this code, which follows no call. The
        // frame's address is one less than a return address, so the code starts at the next byte.
        let signal = after.as_deref() == Some(arch::SIGNAL_RETURN);
        let rule = address.and_then(|address| Some(binary.cfi().at(address)?.1));
        let rule = if signal { Some(Rule::Signal) } else { rule };
        let frame = CodeLocation::InFile(binary.clone(), offset.wrapping_add(signal.into()));
        let role = address.map_or(Role::Other, |address| self.modules[module].role(address));
        let frame = (!binary.is_gate()).then(|| self.add_frame(frame, role));
        let point = CodePoint {
            frame,
            rule,
            is_in_file: address.is_some(),
            is_generated: address.is_none()
                || rule.is_none() && binary.language() == Some(Language::JavaScript),
        };
        self.modules[module].points.insert(offset, point);
        Some(point)
    }

    fn add_frame(&mut self, frame: CodeLocation, role: Role) -> FrameId {
        self.new_frames.push(frame);
        self.roles.push(role);
        FrameId(self.roles.len() as u32 - 1)
    }

    pub fn role(&self, frame: FrameId) -> Role {
        self.roles[frame.0 as usize]
    }

    /// Returns `None` for a new line once [`MAX_CODE_POINTS`] is reached.
    pub fn python_frame(&mut self, symbol: Symbol) -> Option<FrameId> {
        if let known @ Some(_) = self.python.get(&symbol).copied() {
            return known;
        }
        // A name takes more memory than an address.
        let weight = 1 + (symbol.name.len() + symbol.file.len()) as u32 / 64;
        self.points = Some(self.points + weight).filter(|&points| points < MAX_CODE_POINTS)?;
        let frame = self.add_frame(CodeLocation::Python(symbol.clone()), Role::Other);
        Some(*self.python.entry(symbol).or_insert(frame))
    }

    pub fn kernel_frame(&mut self, address: u64) -> FrameId {
        self.kernel.get(&address).copied().unwrap_or_else(|| {
            let frame = self.add_frame(CodeLocation::Kernel(address), Role::Other);
            *self.kernel.entry(address).or_insert(frame)
        })
    }
}
