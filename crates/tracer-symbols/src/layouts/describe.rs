//! Flattens types into their pointers.
//!
//! The containers of libstdc++ and Rust's `Vec` point to their contents with a type that says
//! nothing of them. The container's template argument supplies the real one.

use std::fs::File;

use anyhow::Result;
use gimli::{DW_AT_type, DwAt};
use object::ReadCache;
use rustc_hash::FxHashMap;
use tracer_linux::sys::sandbox;

use super::{
    Layout, Layouts, Pointer, Wanted,
    index::{self, Entry, Index, Place, is_record},
};

const WORD: u64 = 8;
const MAX_LAYOUTS: usize = 20_000;
const MAX_POINTERS: usize = 256;
const MAX_DEPTH: u32 = 24;
/// The limit on the members that one type's description visits.
const MAX_MEMBERS: u32 = 4096;

/// A container that links nodes. Each node has its links, and then a value.
struct Linked {
    class: &'static str,
    /// Which template argument is the value's type.
    argument: usize,
    node_base: &'static str,
    node_name: &'static str,
    links: std::ops::Range<u64>,
}

static LINKED: [Linked; 3] = [
    Linked {
        class: "_Hashtable<",
        argument: 1,
        node_base: "_Hash_node_base",
        node_name: "hash node",
        links: 0..8,
    },
    Linked {
        class: "_Rb_tree<",
        argument: 1,
        node_base: "_Rb_tree_node_base",
        node_name: "tree node",
        links: 8..32,
    },
    Linked {
        class: "_List_base<",
        argument: 0,
        node_base: "_List_node_base",
        node_name: "list node",
        links: 0..16,
    },
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Shape {
    Plain(Type),
    /// A node of the container with this index in [`LINKED`], and its value.
    Node(usize, Type),
    Bucket(usize, Type),
}

/// A type without its typedefs and qualifiers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Type {
    place: Place,
    /// The typedef that names an anonymous struct.
    alias: Option<Place>,
}

/// What the records around a member say about its pointers.
#[derive(Clone, Copy, Default)]
struct Outer {
    offset: u64,
    depth: u32,
    linked: Option<(usize, Type)>,
    /// The type of a `Vec`'s elements.
    element: Option<Type>,
    is_array: bool,
}

struct Describer<'a> {
    index: Index<'a>,
    shapes: Vec<Shape>,
    numbers: FxHashMap<Shape, u32>,
    members_left: u32,
}

pub fn describe(wanted: &Wanted) -> Result<Layouts> {
    let (file, shared) = (
        ReadCache::new(File::open(sandbox::MAIN_FILE)?),
        File::open(sandbox::SECOND_FILE).map(ReadCache::new),
    );
    let (sections, shared) =
        (index::load(&file)?, shared.as_ref().ok().map(index::load).transpose()?);
    let index = Index::new(&sections, shared.as_ref(), &wanted.variables);
    let mut it =
        Describer { index, shapes: Vec::new(), numbers: FxHashMap::default(), members_left: 0 };
    let mut layouts = Layouts::default();
    for location in &wanted.variables {
        let found = it.index.variables.get(location).and_then(|&place| it.type_of_variable(place));
        layouts.variables.push(found.and_then(|found| it.number(Shape::Plain(found))));
    }
    for name in &wanted.classes {
        let found =
            it.index.definitions.get(name.as_str()).map(|&place| Type { place, alias: None });
        layouts.classes.push(found.and_then(|found| it.number(Shape::Plain(found))));
    }
    while let Some(&shape) = it.shapes.get(layouts.all.len()) {
        layouts.all.push(it.layout(shape));
    }
    Ok(layouts)
}

fn number_in(entry: &Entry, attribute: DwAt) -> Option<u64> {
    entry.attr_value(attribute)?.udata_value()
}

fn is_pointer(entry: &Entry) -> bool {
    use gimli::{DW_TAG_pointer_type, DW_TAG_reference_type, DW_TAG_rvalue_reference_type};
    [DW_TAG_pointer_type, DW_TAG_reference_type, DW_TAG_rvalue_reference_type]
        .contains(&entry.tag())
}

impl<'a> Describer<'a> {
    fn number(&mut self, shape: Shape) -> Option<u32> {
        if !self.numbers.contains_key(&shape) && self.shapes.len() < MAX_LAYOUTS {
            self.numbers.insert(shape, self.shapes.len() as u32);
            self.shapes.push(shape);
        }
        self.numbers.get(&shape).copied()
    }

    /// A definition may leave its type to the declaration that it completes.
    fn type_of_variable(&self, place: Place) -> Option<Type> {
        let entry = self.index.entry(place)?;
        let mut others = [gimli::DW_AT_specification, gimli::DW_AT_abstract_origin].into_iter();
        let declared = others.find_map(|attribute| self.index.follow(place, &entry, attribute));
        self.type_of(place).or_else(|| self.type_of(declared?))
    }

    /// The type that an entry has or refers to. `None` is `void`.
    fn type_of(&self, mut place: Place) -> Option<Type> {
        let (mut entry, mut alias) = (self.index.entry(place)?, None);
        for _ in 0..MAX_DEPTH {
            place = self.index.follow(place, &entry, DW_AT_type)?;
            entry = self.index.entry(place)?;
            match entry.tag() {
                gimli::DW_TAG_typedef => alias = Some(place),
                gimli::DW_TAG_const_type
                | gimli::DW_TAG_volatile_type
                | gimli::DW_TAG_restrict_type
                | gimli::DW_TAG_atomic_type => {}
                tag => {
                    let Some(name) = self.index.names.get(&place) else {
                        return Some(Type { place, alias: alias.filter(|_| is_record(tag)) });
                    };
                    // Every unit has its own copy of a type, and two types in C may share a name.
                    let size = number_in(&entry, gimli::DW_AT_byte_size);
                    let is_same = |&first: &Place| {
                        size.is_none()
                            || size == Some(self.size(Type { place: first, alias: None }, 0))
                    };
                    let place =
                        self.index.definitions.get(name).copied().filter(is_same).unwrap_or(place);
                    return Some(Type { place, alias: None });
                }
            }
        }
        None
    }

    fn name(&self, of: Option<Type>, depth: u32) -> String {
        let place = of.filter(|_| depth < MAX_DEPTH).map(|it| it.alias.unwrap_or(it.place));
        let Some((place, entry)) = place.and_then(|it| Some((it, self.index.entry(it)?))) else {
            return "void".into();
        };
        match self
            .index
            .names
            .get(&place)
            .map(|name| &**name)
            .or_else(|| self.index.own_name(place, &entry))
        {
            Some(name) => name.into(),
            None if is_pointer(&entry) => self.name(self.type_of(place), depth + 1) + "*",
            None if entry.tag() == gimli::DW_TAG_array_type => {
                self.name(self.type_of(place), depth + 1) + "[]"
            }
            None => "(anonymous)".into(),
        }
    }

    /// The number of elements of an array, over all dimensions.
    fn count(&self, array: Place) -> u64 {
        let lengths = self.index.children(array).into_iter().map(|(_, range)| {
            let bound =
                number_in(&range, gimli::DW_AT_upper_bound).map(|bound| bound.wrapping_add(1));
            number_in(&range, gimli::DW_AT_count).or(bound).unwrap_or(0)
        });
        lengths.fold(1, u64::saturating_mul)
    }

    fn size(&self, of: Type, depth: u32) -> u64 {
        let Some(entry) = self.index.entry(of.place).filter(|_| depth < MAX_DEPTH) else {
            return 0;
        };
        match entry.tag() {
            _ if is_pointer(&entry) => WORD,
            gimli::DW_TAG_array_type => {
                let element = self.type_of(of.place).map_or(0, |it| self.size(it, depth + 1));
                element.saturating_mul(self.count(of.place))
            }
            _ => number_in(&entry, gimli::DW_AT_byte_size).unwrap_or(0),
        }
    }

    fn layout(&mut self, shape: Shape) -> Layout {
        let (Shape::Plain(inner) | Shape::Node(_, inner) | Shape::Bucket(_, inner)) = shape;
        let (name, size, mut pointers) =
            (self.name(Some(inner), 0), self.size(inner, 0), Vec::new());
        self.members_left = MAX_MEMBERS;
        let mut link_to = |kind, offset, count| {
            let target = self.number(Shape::Node(kind, inner));
            pointers.extend(target.map(|target| Pointer {
                offset,
                stride: WORD,
                count,
                target,
                is_array: false,
            }));
        };
        match shape {
            Shape::Plain(_) => {
                self.add_pointers(inner, Outer::default(), &mut pointers);
                let is_scalar =
                    self.index.entry(inner.place).is_some_and(|it| !is_record(it.tag()));
                Layout { name, size, is_scalar, pointers }
            }
            Shape::Node(kind, _) => {
                let Linked { node_name, links, .. } = &LINKED[kind];
                link_to(kind, links.start, (links.end - links.start) / WORD);
                self.add_pointers(
                    inner,
                    Outer { offset: links.end, ..Outer::default() },
                    &mut pointers,
                );
                Layout {
                    name: format!("{node_name} of {name}"),
                    size: size.saturating_add(links.end),
                    is_scalar: false,
                    pointers,
                }
            }
            Shape::Bucket(kind, _) => {
                link_to(kind, 0, 1);
                Layout { name: "hash bucket".into(), size: WORD, is_scalar: true, pointers }
            }
        }
    }

    fn add_pointers(&mut self, of: Type, outer: Outer, pointers: &mut Vec<Pointer>) -> Option<()> {
        self.members_left = self.members_left.checked_sub(1)?;
        let entry = self
            .index
            .entry(of.place)
            .filter(|_| outer.depth < MAX_DEPTH && pointers.len() < MAX_POINTERS)?;
        let outer = Outer { depth: outer.depth + 1, ..outer };
        match entry.tag() {
            _ if is_pointer(&entry) => {
                let target = self.pointee(of, outer)?;
                let (target, is_array) =
                    (self.number(target)?, outer.is_array || outer.element.is_some());
                pointers.push(Pointer {
                    offset: outer.offset,
                    stride: WORD,
                    count: 1,
                    target,
                    is_array,
                });
            }
            gimli::DW_TAG_array_type => {
                let (element, first) = (self.type_of(of.place)?, pointers.len());
                self.add_pointers(element, outer, pointers);
                // An array without a length takes up the rest of its block.
                let count =
                    Some(self.count(of.place)).filter(|&count| count > 0).unwrap_or(u64::MAX);
                let stride = self.size(element, 0);
                for pointer in pointers[first..].iter_mut().filter(|pointer| pointer.count == 1) {
                    (pointer.stride, pointer.count) = (stride, count);
                }
            }
            tag if is_record(tag) => self.add_members(of.place, &entry, outer, pointers),
            _ => {}
        }
        Some(())
    }

    fn pointee(&self, pointer: Type, outer: Outer) -> Option<Shape> {
        let target = outer.element.or_else(|| self.type_of(pointer.place))?;
        let entry = self.index.entry(target.place)?;
        let is_node_base =
            |it: Type, kind: usize| self.name(Some(it), 0).ends_with(LINKED[kind].node_base);
        match outer.linked {
            Some((kind, value)) if is_node_base(target, kind) => Some(Shape::Node(kind, value)),
            Some((kind, value))
                if is_pointer(&entry) && is_node_base(self.type_of(target.place)?, kind) =>
            {
                Some(Shape::Bucket(kind, value))
            }
            _ if entry.tag() == gimli::DW_TAG_subroutine_type => None,
            // Rust points to `()` where C points to `void`.
            _ if number_in(&entry, gimli::DW_AT_byte_size) == Some(0) => None,
            _ => Some(Shape::Plain(target)),
        }
    }

    fn add_members(
        &mut self,
        record: Place,
        entry: &Entry<'a>,
        mut outer: Outer,
        pointers: &mut Vec<Pointer>,
    ) {
        let (children, name) =
            (self.index.children(record), self.index.own_name(record, entry).unwrap_or_default());
        let argument = |position| {
            let mut arguments =
                children.iter().filter(|(_, it)| it.tag() == gimli::DW_TAG_template_type_parameter);
            self.type_of(arguments.nth(position)?.0)
        };
        if let Some(kind) = LINKED.iter().position(|linked| name.starts_with(linked.class)) {
            outer.linked = argument(LINKED[kind].argument).map(|value| (kind, value));
        } else if name.starts_with("RawVec<") {
            outer.element = argument(0);
        }
        // Which alternative of a union or of an enum is in use is unknown, so their pointers count
        // only if a single alternative has any.
        let is_choice =
            matches!(entry.tag(), gimli::DW_TAG_union_type | gimli::DW_TAG_variant_part);
        let (first, mut with_pointers) = (pointers.len(), 0);
        for (place, child) in children {
            let before = pointers.len();
            match child.tag() {
                gimli::DW_TAG_variant_part | gimli::DW_TAG_variant if outer.depth < MAX_DEPTH => {
                    self.add_members(
                        place,
                        &child,
                        Outer { depth: outer.depth + 1, ..outer },
                        pointers,
                    );
                }
                gimli::DW_TAG_member | gimli::DW_TAG_inheritance => {
                    let offset = number_in(&child, gimli::DW_AT_data_member_location)
                        .or(is_choice.then_some(0));
                    let Some((offset, member)) = offset.zip(self.type_of(place)) else { continue };
                    let is_array =
                        matches!(self.index.own_name(place, &child), Some("_M_start" | "data_ptr"));
                    self.add_pointers(
                        member,
                        Outer { offset: outer.offset.saturating_add(offset), is_array, ..outer },
                        pointers,
                    );
                }
                _ => {}
            }
            with_pointers += u32::from(pointers.len() > before);
        }
        if is_choice && with_pointers > 1 {
            pointers.truncate(first);
        }
    }
}
