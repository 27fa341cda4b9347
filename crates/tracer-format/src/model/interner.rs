//! Assigns ids to distinct modules, frames and stacks, and emits a record for each new id.

use rustc_hash::FxHashMap;

use super::{Stacks, stacks::FrameContents};
use crate::{
    escape,
    ids::{FrameId, ModuleId, StackId},
    recording::{self, Frame, Module, Record, Symbol},
};

const MAX_NODES: usize = 1 << 16;

#[derive(Default)]
pub struct Interner {
    modules: FxHashMap<Module, ModuleId>,
    frames: FxHashMap<Frame, FrameId>,
    nodes: FxHashMap<(StackId, FrameId), StackId>,
    records: Vec<Record>,
    new_nodes: Vec<(u32, FrameId)>,
}

impl Interner {
    pub fn module(&mut self, module: Module) -> ModuleId {
        let next = ModuleId(self.modules.len() as u32);
        *self.modules.entry(module).or_insert_with_key(|module| {
            self.records.push(module.clone().into());
            next
        })
    }

    pub fn frame(&mut self, mut frame: Frame) -> FrameId {
        // Escape names as the model does, so that a frame copied from the model equals a new frame.
        for symbol in &mut frame.symbols {
            (symbol.name, symbol.file) = (escape::text(&symbol.name), escape::text(&symbol.file));
        }
        let next = FrameId(self.frames.len() as u32);
        *self.frames.entry(frame).or_insert_with_key(|frame| {
            self.records.push(frame.clone().into());
            next
        })
    }

    pub fn node(&mut self, parent: StackId, frame: FrameId) -> StackId {
        let next = StackId::ROOTS + self.nodes.len() as u32;
        *self.nodes.entry((parent, frame)).or_insert_with(|| {
            self.new_nodes.push((next - parent.0, frame));
            StackId(next)
        })
    }

    /// A stack of one synthetic frame with this name.
    pub(super) fn marker(&mut self, name: &str) -> StackId {
        let symbols = vec![Symbol { name: name.into(), file: String::new(), line: 0 }];
        let frame = self.frame(Frame { module: None, offset: 0, symbols });
        self.node(StackId::WHOLE, frame)
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        let nodes =
            self.new_nodes.chunks(MAX_NODES).map(|it| recording::Stacks { nodes: it.to_vec() });
        self.records.extend(nodes.map(Record::from));
        self.new_nodes = Vec::new();
        std::mem::take(&mut self.records)
    }
}

/// Copies stacks from a model into a new interner.
pub(super) struct StackCopier<'a> {
    from: &'a Stacks,
    pub to: Interner,
    frames: FxHashMap<FrameId, FrameId>,
    stacks: FxHashMap<StackId, StackId>,
}

impl<'a> StackCopier<'a> {
    pub fn new(from: &'a Stacks) -> Self {
        let (to, frames, stacks) = Default::default();
        Self { from, to, frames, stacks }
    }

    pub fn copy(&mut self, mut stack: StackId) -> StackId {
        let mut path = Vec::new();
        while let Some((parent, frame)) =
            self.from.node(stack).filter(|_| !self.stacks.contains_key(&stack))
        {
            path.push((stack, frame));
            stack = parent;
        }
        let known = *self.stacks.get(&stack).unwrap_or(&stack);
        path.into_iter().rev().fold(known, |parent, (old, frame)| {
            let frame = *self.frames.entry(frame).or_insert_with(|| {
                let FrameContents { module, offset, symbols } = self.from.frame(frame);
                let module = module.map(|module| self.to.module(module.clone()));
                self.to.frame(Frame { module, offset, symbols })
            });
            *self.stacks.entry(old).or_insert(self.to.node(parent, frame))
        })
    }
}
