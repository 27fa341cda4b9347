//! Finds the functions at an address where the DWARF goes on in other files: in a dwz supplementary
//! file, a `.dwo` file or a `.dwp` package. blazesym does not follow those references.
//!
//! Only the symbolizer process runs this.

use std::{fs::File, rc::Rc, sync::Arc};

use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use anyhow::Result;
use gimli::{Dwarf, DwarfPackage, EndianRcSlice, LittleEndian, Reader as _, SectionId, UnitType};
use object::ReadCache;
use tracer_format::recording::Symbol;
use tracer_linux::sys::sandbox::{MAIN_FILE, SECOND_FILE};

use crate::{
    protocol::{Linked, LinkedLookup, MAX_INLINED, symbol},
    sections::{self, Elf},
};

type Reader = EndianRcSlice<LittleEndian>;

pub struct LinkedDwarf {
    context: Context<Reader>,
    package: Option<DwarfPackage<Reader>>,
}

/// Calls `build` with a function that reads the file's sections, apart from large ones that have no function.
fn load<T>(
    path: &str,
    name_of: fn(SectionId) -> Option<&'static str>,
    build: impl FnOnce(&dyn Fn(SectionId) -> Result<Reader>) -> Result<T>,
) -> Result<T> {
    use SectionId::*;
    let file = ReadCache::new(File::open(path)?);
    let elf = Elf::parse(&file)?;
    build(&|id| {
        // A package's index refers to all of its sections.
        let is_needed = |name: &&str| {
            name.ends_with(".dwo") || !matches!(id, DebugLoc | DebugLocLists | DebugMacro)
        };
        let bytes = sections::read(&elf, name_of(id).filter(is_needed))?;
        Ok(Reader::new(Rc::from(bytes), LittleEndian))
    })
}

fn empty() -> Reader {
    Reader::new(Rc::default(), LittleEndian)
}

/// For a file that has `.debug_addr`, which before DWARF 5 only split units use.
fn has_split_units() -> Result<bool> {
    load(
        MAIN_FILE,
        |id| Some(id.name()),
        |section| {
            let mut units = gimli::DebugInfo::from(section(SectionId::DebugInfo)?).units();
            while let Some(unit) = units.next()? {
                if unit.version() < 5 || matches!(unit.type_(), UnitType::Skeleton(_)) {
                    return Ok(true);
                }
            }
            Ok(false)
        },
    )
}

impl LinkedDwarf {
    /// `None` if the file refers to no other.
    pub fn open(second: &Linked) -> Result<Option<Self>> {
        if *second != Linked::Supplement && !has_split_units()? {
            return Ok(None);
        }
        let whole = |path| load(path, |id| Some(id.name()), |section| Dwarf::load(section));
        let mut dwarf = whole(MAIN_FILE)?;
        if *second == Linked::Supplement {
            dwarf.set_sup(whole(SECOND_FILE)?);
        }
        let package = (*second == Linked::Package).then(|| {
            load(SECOND_FILE, SectionId::dwo_name, |section| DwarfPackage::load(section, empty()))
        });
        Ok(Some(Self { context: Context::from_dwarf(dwarf)?, package: package.transpose()? }))
    }

    pub fn look_up(&self, address: u64, second: &Linked) -> Result<LinkedLookup> {
        let mut lookup = self.context.find_frames(address);
        let mut frames = loop {
            let (load, continuation) = match lookup {
                LookupResult::Output(frames) => break frames?,
                LookupResult::Load { load, continuation } => (load, continuation),
            };
            let packaged = self.package.as_ref().map(|it| it.find_cu(load.dwo_id, &load.parent));
            let split = match (packaged.transpose()?.flatten(), path_of(&load)?) {
                (Some(packaged), _) => Some(packaged),
                (None, path) if matches!(second, Linked::Unit(passed) if *passed == path) => {
                    read_unit(&load)?
                }
                (None, path) => return Ok(LinkedLookup::Needs(path)),
            };
            lookup = continuation.resume(split.map(Arc::new));
        };
        let mut symbols: Vec<Symbol> = Vec::new();
        while let Some(frame) = frames.next()?.filter(|_| symbols.len() < MAX_INLINED) {
            let name = frame.function.as_ref().map(|it| it.raw_name()).transpose()?;
            let (file, line) = frame.location.map_or((None, None), |it| (it.file, it.line));
            symbols.push(symbol(
                &name.unwrap_or_default(),
                file.unwrap_or_default().as_bytes(),
                line,
            ));
        }
        symbols.reverse();
        Ok(LinkedLookup::Found(symbols))
    }
}

fn path_of(load: &SplitDwarfLoad<Reader>) -> Result<Vec<u8>> {
    let [folder, name] = [&load.comp_dir, &load.path].map(|it| it.as_ref().map(Reader::to_slice));
    let (folder, name) =
        (folder.transpose()?.unwrap_or_default(), name.transpose()?.unwrap_or_default());
    Ok(if name.starts_with(b"/") { name.into() } else { [&folder[..], &name].join(&b'/') })
}

/// `None` if the `.dwo` file is from another build.
fn read_unit(wanted: &SplitDwarfLoad<Reader>) -> Result<Option<Dwarf<Reader>>> {
    let mut dwarf = load(SECOND_FILE, SectionId::dwo_name, |section| Dwarf::load(section))?;
    dwarf.make_dwo(&wanted.parent);
    let unit = dwarf.units().next()?.map(|header| dwarf.unit(header)).transpose()?;
    Ok(unit.is_some_and(|unit| unit.dwo_id == Some(wanted.dwo_id)).then_some(dwarf))
}
