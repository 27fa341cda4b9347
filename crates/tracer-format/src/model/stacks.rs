//! The tree of stacks, and the names of their frames.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use crate::{
    escape,
    ids::{FrameId, ModuleId, StackId},
    names,
    recording::{self, Frame, Language, LateFrame, Module, Symbol},
};

/// Linux's limits, times four for escaped bytes. Every frame repeats its module's name, so the
/// length must be bounded.
const MAX_FILE_NAME: usize = 4 * 255;
const MAX_PATH: usize = 4 * 4096;

/// The stacks that the model makes from names are numbered from here, far from any recorded stack.
const FIRST_NAMED: u32 = 1 << 31;

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// One line of a printed stack: a function, inlined or not, and a source position.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    /// The function's name. An unresolved frame is named like `libfoo.so+0x1a2b`, and a marker is
    /// in brackets.
    pub name: String,
    pub file: String,
    pub line: u32,
    /// The file name of the executable or library.
    pub module: String,
}

impl Place {
    pub fn in_kernel(&self) -> bool {
        self.module == recording::KERNEL
    }

    /// `None` for native code.
    pub fn language(&self) -> Option<Language> {
        Language::of_module(&self.module)
    }

    /// Whether a symbol has given the frame its name.
    pub fn has_symbol(&self) -> bool {
        !self.name.strip_prefix(&self.module).is_some_and(|rest| rest.starts_with("+0x"))
    }

    /// The name for people. A marker may be the name of a type.
    pub fn short_name(&self) -> Cow<'_, str> {
        match self.language() {
            Some(_) => self.name.as_str().into(),
            None if self.module.is_empty() => names::of_type(&self.name),
            None => names::function(&self.name),
        }
    }

    /// The short name, followed by the file and line if they are known.
    pub fn located(&self) -> String {
        match self.line {
            0 => self.short_name().into(),
            line => format!("{} ({}:{line})", self.short_name(), self.file_name()),
        }
    }

    /// The source file's name, without directories.
    pub fn file_name(&self) -> &str {
        base_name(&self.file)
    }

    pub fn marker(name: &str) -> Self {
        Self { name: name.to_owned(), file: String::new(), line: 0, module: String::new() }
    }
}

/// A frame, with its symbols as indices into the places, outermost first.
#[derive(Clone)]
struct StoredFrame {
    module: Option<ModuleId>,
    offset: u64,
    resolved: bool,
    places: Vec<usize>,
}

/// The contents of a frame's record, with the module looked up.
pub(super) struct FrameContents<'a> {
    pub module: Option<&'a Module>,
    pub offset: u64,
    pub symbols: Vec<Symbol>,
}

#[derive(Clone)]
pub struct Stacks {
    depth: usize,
    modules: Vec<Module>,
    /// The modules' paths, by file name.
    paths: FxHashMap<String, BTreeSet<String>>,
    /// By build id.
    pub(super) placements: BTreeMap<Vec<u8>, recording::Placement>,
    frames: Vec<StoredFrame>,
    places: Vec<Place>,
    known_places: FxHashMap<Place, usize>,
    nodes: Vec<(StackId, FrameId)>,
    /// The parent and the place of each stack that is made from names.
    named: Vec<(Option<StackId>, usize)>,
    truncated: Place,
    lost: Place,
    unsampled: Place,
    pub unresolved_frames: u64,
}

impl Stacks {
    pub(super) fn new(depth: usize) -> Self {
        Self {
            depth,
            modules: Vec::new(),
            paths: FxHashMap::default(),
            placements: BTreeMap::new(),
            frames: Vec::new(),
            places: Vec::new(),
            known_places: FxHashMap::default(),
            nodes: Vec::new(),
            named: Vec::new(),
            truncated: Place::marker("[truncated]"),
            lost: Place::marker("[stack lost]"),
            unsampled: Place::marker("[unsampled]"),
            unresolved_frames: 0,
        }
    }

    pub(super) fn contains(&self, stack: StackId) -> bool {
        (stack.0 as usize) < StackId::ROOTS as usize + self.nodes.len()
    }

    pub(super) fn add_module(&mut self, module: Module) {
        let mut path = escape::text(module.path);
        path.truncate(path.floor_char_boundary(MAX_PATH));
        self.paths.entry(base_name(&path).into()).or_default().insert(path.clone());
        self.modules.push(Module { path, ..module });
    }

    pub(super) fn add_frame(&mut self, frame: Frame) -> Result<()> {
        let stored = self.store(frame)?;
        self.frames.push(stored);
        Ok(())
    }

    pub(super) fn replace_frame(&mut self, LateFrame { id, frame }: LateFrame) -> Result<()> {
        let stored = self.store(frame)?;
        let old = self.frames.get_mut(id.0 as usize).context("a name is for an unknown frame")?;
        self.unresolved_frames -= u64::from(!std::mem::replace(old, stored).resolved);
        Ok(())
    }

    fn store(&mut self, frame: Frame) -> Result<StoredFrame> {
        let Frame { module: id, offset, mut symbols } = frame;
        let module =
            id.map(|id| self.modules.get(id.0 as usize).context("a frame names an unknown module"));
        let module = module.transpose()?.map(|it| base_name(&it.path));
        let module = module.map(|it| it[..it.floor_char_boundary(MAX_FILE_NAME)].to_owned());
        let resolved = !symbols.is_empty();
        if !resolved {
            self.unresolved_frames += 1;
            let name =
                module.as_ref().map_or("[unknown]".into(), |name| format!("{name}+{offset:#x}"));
            symbols.push(Symbol::named(name));
        }
        let places = symbols.into_iter().map(|Symbol { name, file, line }| {
            let module = module.clone().unwrap_or_default();
            self.add_place(Place {
                name: escape::text(name),
                file: escape::text(file),
                line,
                module,
            })
        });
        Ok(StoredFrame { module: id, offset, resolved, places: places.collect() })
    }

    fn add_place(&mut self, place: Place) -> usize {
        *self.known_places.entry(place).or_insert_with_key(|place| {
            self.places.push(place.clone());
            self.places.len() - 1
        })
    }

    /// Adds a stack that ends with `name`, which must be escaped. Its parent is made from names too.
    pub(super) fn add_name(&mut self, parent: Option<StackId>, name: &str) -> StackId {
        let place = self.add_place(Place::marker(name));
        self.named.push((parent, place));
        StackId(FIRST_NAMED + self.named.len() as u32 - 1)
    }

    pub(super) fn add_nodes(&mut self, stacks: recording::Stacks) -> Result<()> {
        for (back, frame) in stacks.nodes {
            let id = StackId::ROOTS + self.nodes.len() as u32;
            let parent = id.checked_sub(back).filter(|&parent| parent < id);
            ensure!((frame.0 as usize) < self.frames.len(), "a stack names an unknown frame");
            self.nodes.push((StackId(parent.context("a stack names an unknown parent")?), frame));
        }
        Ok(())
    }

    /// Whether any function's name contains `part`.
    pub(super) fn mentions(&self, part: &str) -> bool {
        self.places.iter().any(|it| it.name.contains(part))
    }

    /// The placements that belong to a known module.
    pub(super) fn used_placements(&self) -> impl Iterator<Item = &recording::Placement> {
        self.modules.iter().filter_map(|it| self.placements.get(&it.build_id))
    }

    /// The whole paths of the modules that have this file name.
    pub fn paths<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.paths.get(name).into_iter().flatten().map(String::as_str)
    }

    /// The approximate size in bytes, including the copies that the unwinder and the interner keep.
    pub(super) fn footprint(&self) -> usize {
        (self.nodes.len() + self.named.len()) * 64
            + self.frames.len() * 256
            + self.places.len() * 512
    }

    /// About how many places each stack has, by its id.
    pub(super) fn lengths(&self) -> Vec<u32> {
        let mut lengths = vec![0; StackId::ROOTS as usize];
        for (parent, frame) in &self.nodes {
            let own = self.frames[frame.0 as usize].places.len();
            lengths.push((lengths[parent.0 as usize] as usize + own).min(self.depth) as u32);
        }
        lengths
    }

    /// The parent and the frame of a stack, or `None` for a root.
    pub(super) fn node(&self, stack: StackId) -> Option<(StackId, FrameId)> {
        self.nodes.get(stack.0.checked_sub(StackId::ROOTS)? as usize).copied()
    }

    pub(super) fn frame(&self, frame: FrameId) -> FrameContents<'_> {
        let StoredFrame { module, offset, resolved, places } = &self.frames[frame.0 as usize];
        let symbols = places.iter().filter(|_| *resolved).map(|&at| {
            let Place { name, file, line, .. } = self.places[at].clone();
            Symbol { name, file, line }
        });
        let module = module.map(|id| &self.modules[id.0 as usize]);
        FrameContents { module, offset: *offset, symbols: symbols.collect() }
    }

    pub(super) fn is_whole(&self, stack: StackId) -> bool {
        self.places(stack)
            .first()
            .is_some_and(|&root| *root != self.lost && *root != self.truncated)
    }

    /// The stack from its root to its leaf. An incomplete stack begins with a marker.
    pub fn places(&self, mut stack: StackId) -> Vec<&Place> {
        let mut places = Vec::new();
        if stack.0 >= FIRST_NAMED {
            let node = |stack: StackId| self.named[(stack.0 - FIRST_NAMED) as usize];
            let nodes = std::iter::successors(Some(node(stack)), |(parent, _)| parent.map(node));
            places.extend(nodes.map(|(_, place)| &self.places[place]));
            places.reverse();
            return places;
        }
        while let Some(index) = stack.0.checked_sub(StackId::ROOTS)
            && places.len() <= self.depth
        {
            let (parent, frame) = self.nodes[index as usize];
            let inner = self.frames[frame.0 as usize].places.iter().rev().take(self.depth + 1);
            places.extend(inner.map(|&at| &self.places[at]));
            stack = parent;
        }
        if stack == StackId::LOST {
            places.push(&self.lost);
        } else if stack == StackId::UNSAMPLED {
            places.push(&self.unsampled);
        } else if stack == StackId::TRUNCATED || places.len() > self.depth || places.is_empty() {
            places.truncate(self.depth);
            places.push(&self.truncated);
        }
        places.reverse();
        places
    }
}
