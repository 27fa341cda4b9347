//! Names blocks by the declared types of the pointers that lead to them, starting from variables
//! and from objects with a vtable.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use tracer_symbols::{Layout, LayoutReader, Pointer, Wanted};

use crate::{
    Cancelled, TypeSource,
    graph::{Edge, Field},
    reading::{Context, Reading},
    types::Types,
};

/// A block may be this much larger than was asked for.
const MAX_SLACK: u64 = 32;
/// A larger block than its type is often a derived type. From this size on it is taken for an array.
const MIN_GUESSED_ARRAY: u64 = 4096;

/// A layout, as one value or as an array of values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    layout: u32,
    is_array: bool,
}

/// What is asked of one module, and the node or type that each answer is for.
#[derive(Default)]
struct Questions {
    wanted: Wanted,
    roots: Vec<u32>,
    classes: Vec<u32>,
}

struct Namer<'a> {
    types: &'a mut Types,
    layouts: Vec<Layout>,
    /// The type of each shape.
    names: FxHashMap<Shape, u32>,
    /// The shape for each class that has a vtable.
    classes: FxHashMap<u32, Shape>,
}

/// Returns the size of each class whose debug data was found.
pub fn name_blocks(
    context: &mut Context,
    reading: &mut Reading,
) -> Result<FxHashMap<u32, u64>, Cancelled> {
    let mut questions = BTreeMap::<usize, Questions>::new();
    for (node, variable) in
        reading.graph.root_nodes().filter_map(|(node, it)| Some((node, it.variable?)))
    {
        let questions = questions.entry(variable.module).or_default();
        questions.wanted.variables.push(variable.location);
        questions.roots.push(node);
    }
    for (&class, &module) in &context.types.class_modules {
        let questions = questions.entry(module).or_default();
        questions.wanted.classes.push(context.types.all[class as usize].name.clone());
        questions.classes.push(class);
    }
    let (names, classes) = Default::default();
    let mut namer = Namer { types: &mut context.types, layouts: Vec::new(), names, classes };
    let (mut reader, mut roots) = (LayoutReader::default(), Vec::new());
    for (module, questions) in questions {
        let module = &context.modules.all[module];
        context.control.report("reading debug data", 0, 0)?;
        let layouts =
            (!module.is_system_library()).then(|| reader.read(&module.binary, questions.wanted));
        let Some(mut layouts) = layouts.flatten() else { continue };
        let base = namer.layouts.len() as u32;
        layouts.all.iter_mut().flat_map(|it| &mut it.pointers).for_each(|it| it.target += base);
        namer.layouts.extend(layouts.all);
        let shaped = |(key, layout): (u32, Option<u32>)| {
            Some((key, Shape { layout: base + layout?, is_array: false }))
        };
        roots.extend(questions.roots.into_iter().zip(layouts.variables).filter_map(shaped));
        namer.classes.extend(questions.classes.into_iter().zip(layouts.classes).filter_map(shaped));
    }
    drop(reader);

    for block in 0..reading.graph.blocks() {
        if let Some(&shape) = namer.classes.get(&reading.types[block as usize]) {
            namer.spread(reading, block, shape);
        }
    }
    roots.into_iter().for_each(|(node, shape)| namer.spread(reading, node, shape));
    Ok(namer
        .classes
        .iter()
        .map(|(&class, it)| (class, namer.layouts[it.layout as usize].size))
        .collect())
}

impl Namer<'_> {
    /// Names all that `node` leads to through blocks that have no name yet.
    fn spread(&mut self, reading: &mut Reading, node: u32, shape: Shape) {
        let (mut queue, mut next) = (VecDeque::new(), Some((node, shape)));
        while let Some((node, shape)) = next {
            for Edge { target, field } in reading.graph.edges(node) {
                let kind = &mut reading.types[target as usize];
                if self.types.all[*kind as usize].source != TypeSource::Size {
                    continue;
                }
                let size = reading.blocks.get(target).size;
                if let Some(shape) =
                    self.pointer_at(shape, field).and_then(|it| self.shape_of(it, size))
                {
                    *kind = self.type_of(shape);
                    if !self.layouts[shape.layout as usize].pointers.is_empty() {
                        queue.push_back((target, shape));
                    }
                }
            }
            next = queue.pop_front();
        }
    }

    fn pointer_at(&self, shape: Shape, field: Field) -> Option<&Pointer> {
        let layout = &self.layouts[shape.layout as usize];
        match (field.offset(), &layout.pointers[..]) {
            (Some(offset), _) if shape.is_array => {
                layout.pointer_at(offset.checked_rem(layout.size)?)
            }
            (Some(offset), _) => layout.pointer_at(offset),
            // The offset does not matter if the pointers are all alike.
            (None, [only]) if field == Field::FAR && (shape.is_array || only.count > 1) => {
                Some(only)
            }
            (None, _) => None,
        }
    }

    /// `None` if the block is too small for the type, as when the pointer is stale.
    fn shape_of(&self, pointer: &Pointer, size: u64) -> Option<Shape> {
        let layout = &self.layouts[pointer.target as usize];
        let has_open_end = layout.pointers.iter().any(|it| it.count == u64::MAX);
        let is_multiple = size / 8 >= layout.size
            && size
                .checked_rem(layout.size)
                .is_some_and(|rest| rest < MAX_SLACK || size >= 32 * MIN_GUESSED_ARRAY);
        let is_array = pointer.is_array
            || layout.is_scalar
            || size >= MIN_GUESSED_ARRAY && is_multiple && !has_open_end;
        (size >= layout.size).then_some(Shape { layout: pointer.target, is_array })
    }

    fn type_of(&mut self, shape: Shape) -> u32 {
        *self.names.entry(shape).or_insert_with(|| {
            let name = &self.layouts[shape.layout as usize].name;
            self.types.named(
                format!("{name}{}", if shape.is_array { "[]" } else { "" }),
                TypeSource::DebugInfo,
            )
        })
    }
}
