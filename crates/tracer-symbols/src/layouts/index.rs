//! Loads a file's DWARF, and finds its variables and the qualified names of its types in one pass.

use std::{borrow::Cow, fs::File, rc::Rc};

use anyhow::Result;
use gimli::{AttributeValue as Value, DwAt, EndianSlice, LittleEndian, UnitOffset};
use object::ReadCache;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Location;
use crate::sections;

const MAX_NAME_LEN: usize = 1024;

type Reader<'a> = EndianSlice<'a, LittleEndian>;
pub type Entry<'a> = gimli::DebuggingInformationEntry<Reader<'a>>;
pub type Sections<'a> = gimli::DwarfSections<Cow<'a, [u8]>>;

/// Only the sections that describe types are read.
pub fn load(file: &ReadCache<File>) -> Result<Sections<'_>> {
    use gimli::SectionId::*;
    let elf = sections::Elf::parse(file)?;
    Sections::load(|id| {
        let is_needed = matches!(
            id,
            DebugInfo
                | DebugAbbrev
                | DebugStr
                | DebugStrOffsets
                | DebugAddr
                | DebugLine
                | DebugLineStr
        );
        sections::read(&elf, is_needed.then_some(id.name()))
    })
}

/// Where an entry is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    unit: u32,
    offset: usize,
}

struct Unit<'a> {
    /// The unit is in the dwz supplementary file.
    is_shared: bool,
    start: usize,
    parsed: gimli::Unit<Reader<'a>>,
}

pub struct Index<'a> {
    dwarf: gimli::Dwarf<Reader<'a>>,
    /// Sorted by file and position.
    units: Vec<Unit<'a>>,
    /// The qualified name of each struct, class and union.
    pub names: FxHashMap<Place, Rc<str>>,
    pub definitions: FxHashMap<Rc<str>, Place>,
    /// The wanted variables.
    pub variables: FxHashMap<Location, Place>,
}

impl<'a> Index<'a> {
    pub fn new(
        sections: &'a Sections,
        shared: Option<&'a Sections>,
        variables: &[Location],
    ) -> Self {
        let dwarf = sections.borrow_with_sup(shared, |bytes| EndianSlice::new(bytes, LittleEndian));
        let mut units = Vec::new();
        for (is_shared, file) in [(false, Some(&dwarf)), (true, dwarf.sup())] {
            let Some(file) = file else { continue };
            let mut headers = file.units();
            while let Ok(Some(header)) = headers.next() {
                let start = header.offset().0;
                units.extend(file.unit(header).ok().map(|mut parsed| {
                    parsed.line_program = None;
                    Unit { is_shared, start, parsed }
                }));
            }
        }
        let (names, definitions) = Default::default();
        let mut index = Self { dwarf, units, names, definitions, variables: FxHashMap::default() };
        let (wanted, mut known_names) = (variables.iter().copied().collect(), FxHashSet::default());
        for unit in 0..index.units.len() as u32 {
            // What was found before a damaged entry is still right.
            let _ = index.add_unit(unit, &wanted, &mut known_names);
        }
        index
    }

    fn add_unit(
        &mut self,
        unit: u32,
        wanted: &FxHashSet<Location>,
        known_names: &mut FxHashSet<Rc<str>>,
    ) -> gimli::Result<()> {
        let header = &self.units[unit as usize].parsed;
        let mut entries = header.entries_raw(None)?;
        // The qualified name of the innermost scope, and the depth and length of each scope's name.
        let (mut path, mut scopes) = (String::new(), Vec::<(isize, usize)>::new());
        while !entries.is_empty() {
            let (depth, place) =
                (entries.next_depth(), Place { unit, offset: entries.next_offset().0 });
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            while scopes.pop_if(|&mut (outer, _)| outer >= depth).is_some() {}
            let tag = abbreviation.tag();
            if !is_record(tag) && !matches!(tag, gimli::DW_TAG_namespace | gimli::DW_TAG_variable) {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let (mut name, mut is_declaration) = (None, false);
            for &specification in abbreviation.attributes() {
                let attribute = entries.read_attribute(specification)?;
                match (attribute.name(), attribute.value()) {
                    (gimli::DW_AT_name, value) if tag != gimli::DW_TAG_variable => {
                        name = self.text(place, value)
                    }
                    (gimli::DW_AT_declaration, _) => is_declaration = true,
                    (gimli::DW_AT_location, Value::Exprloc(expression)) => {
                        let location =
                            self.location(header, expression).filter(|it| wanted.contains(it));
                        self.variables.extend(location.map(|location| (location, place)));
                    }
                    _ => {}
                }
            }
            let anonymous = (tag == gimli::DW_TAG_namespace).then_some("(anonymous namespace)");
            let Some(name) = name.or(anonymous) else { continue };
            path.truncate(scopes.last().map_or(0, |&(_, len)| len));
            path.extend([if path.is_empty() { "" } else { "::" }, name]);
            path.truncate(path.floor_char_boundary(MAX_NAME_LEN));
            scopes.push((depth, path.len()));
            if is_record(tag) {
                let name = known_names.get(&*path).cloned().unwrap_or_else(|| Rc::from(&*path));
                known_names.insert(name.clone());
                if !is_declaration {
                    self.definitions.entry(name.clone()).or_insert(place);
                }
                self.names.insert(place, name);
            }
        }
        Ok(())
    }

    /// `None` unless the expression names a fixed place, and nothing more.
    fn location(
        &self,
        unit: &gimli::Unit<Reader<'a>>,
        expression: gimli::Expression<Reader<'a>>,
    ) -> Option<Location> {
        use gimli::Operation::{Address, AddressIndex, TLS, UnsignedConstant};
        let mut operations = expression.operations(unit.encoding());
        let (address, is_thread_local) = match (operations.next().ok()??, operations.next().ok()?) {
            (Address { address }, None) => (address, false),
            (AddressIndex { index }, None) => (self.dwarf.address(unit, index).ok()?, false),
            (UnsignedConstant { value }, Some(TLS)) => (value, true),
            _ => return None,
        };
        Some(Location { address, is_thread_local })
    }

    pub fn entry(&self, place: Place) -> Option<Entry<'a>> {
        self.units[place.unit as usize].parsed.entry(UnitOffset(place.offset)).ok()
    }

    pub fn children(&self, place: Place) -> Vec<(Place, Entry<'a>)> {
        let mut found = Vec::new();
        let mut collect = || -> gimli::Result<()> {
            let mut tree = self.units[place.unit as usize]
                .parsed
                .entries_tree(Some(UnitOffset(place.offset)))?;
            let mut children = tree.root()?.children();
            while let Some(child) = children.next()? {
                let entry = child.entry();
                if entry.tag() != gimli::DW_TAG_subprogram {
                    found.push((Place { offset: entry.offset().0, ..place }, entry.clone()));
                }
            }
            Ok(())
        };
        let _ = collect();
        found
    }

    fn text(&self, place: Place, value: Value<Reader<'a>>) -> Option<&'a str> {
        let unit = &self.units[place.unit as usize];
        let file = if unit.is_shared { self.dwarf.sup()? } else { &self.dwarf };
        file.attr_string(&unit.parsed, value).ok()?.to_string().ok()
    }

    pub fn own_name(&self, place: Place, entry: &Entry<'a>) -> Option<&'a str> {
        self.text(place, entry.attr_value(gimli::DW_AT_name)?)
    }

    /// The entry that an attribute of the entry at `place` refers to.
    pub fn follow(&self, place: Place, entry: &Entry<'a>, attribute: DwAt) -> Option<Place> {
        let position = match entry.attr_value(attribute)? {
            Value::UnitRef(offset) => return Some(Place { offset: offset.0, ..place }),
            Value::DebugInfoRef(offset) => (self.units[place.unit as usize].is_shared, offset.0),
            Value::DebugInfoRefSup(offset) => (true, offset.0),
            _ => return None,
        };
        let unit =
            self.units.partition_point(|it| (it.is_shared, it.start) <= position).checked_sub(1)?;
        let found = Some(&self.units[unit]).filter(|unit| unit.is_shared == position.0)?;
        Some(Place { unit: unit as u32, offset: position.1 - found.start })
    }
}

pub fn is_record(tag: gimli::DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type
    )
}
