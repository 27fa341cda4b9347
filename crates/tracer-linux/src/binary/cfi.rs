//! A binary's call frame information: which code it covers, and what kind of frame is there.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, LittleEndian,
    RegisterRule, UnwindContext, UnwindSection,
};

use tracer_common::arch::{FrameLayout, PUSHED_BY_CALL};

use super::Elf;
use crate::arch::dwarf::{
    FRAME_POINTER, HAS_LINK_REGISTER, RETURN_ADDRESS, STACK_POINTER, VENDOR, plt_frame_bytes,
};

const ADDRESS_SIZE: u8 = 8;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// These limits bound the work: an FDE is evaluated for each address in its function, and a
/// CIE is parsed for each FDE.
const MAX_FDE_LEN: usize = 256 << 10;
const MAX_CIE_LEN: usize = 256;
/// The memory limit for the tables of all binaries. Once it is reached, further binaries are
/// unwound by frame pointers.
const MAX_TABLE_BYTES: usize = 1 << 30;
static TABLE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// How the caller of the code at an address is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// From the stack or frame pointer.
    Plain(FrameLayout),
    /// There is no caller: this is a thread's first frame.
    Root,
    /// From the context that the kernel saved for a signal handler.
    Signal,
    /// By an expression or through another register, which the unwinder does not follow.
    Unsupported,
}

impl Rule {
    /// Whether the function has something of its own on the stack, if that is known.
    pub fn has_frame(self) -> Option<bool> {
        match self {
            Self::Plain(layout) => {
                Some(layout.is_from_frame_pointer || layout.bytes != PUSHED_BY_CALL)
            }
            _ => None,
        }
    }
}

/// The address and contents of a loaded section.
type Table = (u64, Arc<[u8]>);

#[derive(Default)]
pub struct Cfi {
    /// `.eh_frame`, and then `.debug_frame`, which covers code that was built without unwind tables.
    tables: [FrameTable; 2],
    _reservation: Reservation,
}

/// It has either `eh_frame` or `debug_frame`.
#[derive(Default)]
struct FrameTable {
    eh_frame: Option<Table>,
    eh_frame_hdr: Option<Table>,
    debug_frame: Option<Arc<[u8]>>,
    /// The FDEs in address order. Built only if there is no usable `.eh_frame_hdr`.
    index: Vec<IndexEntry>,
}

/// The first address that an FDE covers, and the FDE's offset in its section.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct IndexEntry {
    start: u64,
    offset: usize,
}

/// One binary's share of [`TABLE_BYTES`], given back on drop.
#[derive(Default)]
struct Reservation(usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        TABLE_BYTES.fetch_sub(self.0, Relaxed);
    }
}

impl Cfi {
    pub(super) fn has_room() -> bool {
        TABLE_BYTES.load(Relaxed) < MAX_TABLE_BYTES
    }

    pub(super) fn read(elf: &Elf, debug: Option<&Elf>) -> Self {
        let tables = [Some(FrameTable::of_eh_frame(elf)), FrameTable::of_debug_frame(elf, debug)];
        let tables = tables.map(Option::unwrap_or_default);
        let bytes = tables.iter().map(FrameTable::bytes).sum();
        TABLE_BYTES.fetch_add(bytes, Relaxed);
        Self { tables, _reservation: Reservation(bytes) }
    }

    /// The function that covers `address`, and the rule there.
    pub fn at(&self, address: u64) -> Option<(Range<u64>, Rule)> {
        self.tables.iter().find_map(|table| table.at(address))
    }
}

impl FrameTable {
    fn bytes(&self) -> usize {
        let tables = self.eh_frame.iter().chain(&self.eh_frame_hdr).map(|(_, bytes)| bytes);
        let bytes = tables.chain(&self.debug_frame).map(|bytes| bytes.len()).sum::<usize>();
        bytes + size_of_val(&self.index[..])
    }

    fn of_debug_frame(elf: &Elf, debug: Option<&Elf>) -> Option<Self> {
        let (_, bytes) = elf.section(".debug_frame").or_else(|| debug?.section(".debug_frame"))?;
        let index = index(&debug_section(&bytes), &Self::default().bases())?;
        Some(Self { index, debug_frame: Some(bytes.into()), ..Self::default() })
    }

    fn of_eh_frame(elf: &Elf) -> Self {
        let table = |(address, bytes): (u64, Vec<u8>)| (address, Arc::from(bytes));
        let hdr =
            elf.eh_frame_hdr.and_then(|(address, len)| Some((address, elf.loaded(address, len)?)));
        let mut cfi = Self { eh_frame_hdr: hdr.map(table), ..Self::default() };
        let through_hdr = || {
            let address = cfi.header()?.eh_frame_ptr().direct().ok()?;
            Some((address, elf.loaded(address, u64::MAX)?))
        };
        cfi.eh_frame = elf.section(".eh_frame").or_else(through_hdr).map(table);
        if !cfi.has_sound_header() {
            cfi.eh_frame_hdr = None;
        }
        if let Some((_, bytes)) = &cfi.eh_frame
            && cfi.eh_frame_hdr.is_none()
        {
            let index = index(&eh_section(bytes), &cfi.bases());
            cfi = index.map(|index| Self { index, ..cfi }).unwrap_or_default();
        }
        cfi
    }

    /// Whether `.eh_frame_hdr` has a search table that fits in the section and refers to our
    /// `.eh_frame`.
    fn has_sound_header(&self) -> bool {
        let (Some(header), Some((_, hdr))) = (self.header(), &self.eh_frame_hdr) else {
            return false;
        };
        let rows = header.table().map(|table| table.iter(&self.bases()).size_hint().0);
        rows.is_some_and(|rows| rows <= hdr.len())
            && header.eh_frame_ptr().direct().ok()
                == self.eh_frame.as_ref().map(|&(address, _)| address)
    }

    fn bases(&self) -> BaseAddresses {
        let address = |table: &Option<Table>| table.as_ref().map_or(0, |&(address, _)| address);
        BaseAddresses::default()
            .set_text(0)
            .set_got(0)
            .set_eh_frame(address(&self.eh_frame))
            .set_eh_frame_hdr(address(&self.eh_frame_hdr))
    }

    fn header(&self) -> Option<gimli::ParsedEhFrameHdr<Slice<'_>>> {
        EhFrameHdr::new(&self.eh_frame_hdr.as_ref()?.1, LittleEndian)
            .parse(&self.bases(), ADDRESS_SIZE)
            .ok()
    }

    fn at(&self, address: u64) -> Option<(Range<u64>, Rule)> {
        let bases = self.bases();
        let offset = match self.header() {
            Some(header) => {
                let entry = header.table()?.lookup(address, &bases).ok()?.direct().ok()?;
                entry.checked_sub(self.eh_frame.as_ref()?.0)? as usize
            }
            None => {
                let after = self.index.partition_point(|entry| entry.start <= address);
                self.index[after.checked_sub(1)?].offset
            }
        };
        match &self.debug_frame {
            Some(bytes) => rule(&debug_section(bytes), &bases, offset, address),
            None => rule(&eh_section(&self.eh_frame.as_ref()?.1), &bases, offset, address),
        }
    }
}

fn eh_section(bytes: &[u8]) -> EhFrame<Slice<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_vendor(VENDOR);
    section
}

fn debug_section(bytes: &[u8]) -> DebugFrame<Slice<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(ADDRESS_SIZE);
    section.set_vendor(VENDOR);
    section
}

fn parse_cie<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: S::Offset,
) -> gimli::Result<gimli::CommonInformationEntry<Slice<'a>>> {
    let cie = section.cie_from_offset(bases, offset)?;
    if cie.entry_len() > MAX_CIE_LEN { Err(gimli::Error::UnsupportedOffset) } else { Ok(cie) }
}

/// Returns `None` if the section is malformed.
fn index<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
) -> Option<Vec<IndexEntry>> {
    let (mut entries, mut index) = (section.entries(bases), Vec::new());
    while let Some(entry) = entries.next().ok()? {
        if let CieOrFde::Fde(partial) = entry {
            let fde = partial.parse(parse_cie).ok()?;
            index.push(IndexEntry { start: fde.initial_address(), offset: fde.offset() });
        }
    }
    index.sort_unstable();
    // Several FDEs can start at one address, as those of discarded functions do. There is no telling
    // which one is right, so all are marked unusable.
    for same in
        index.chunk_by_mut(|one, other| one.start == other.start).filter(|same| same.len() > 1)
    {
        same.iter_mut().for_each(|entry| entry.offset = usize::MAX);
    }
    Some(index)
}

fn rule<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<(Range<u64>, Rule)> {
    let fde = section.fde_from_offset(bases, offset.into(), parse_cie).ok();
    let (fde, mut context) =
        (fde.filter(|fde| fde.entry_len() <= MAX_FDE_LEN)?, UnwindContext::new());
    let row = fde.unwind_info_for_address(section, bases, &mut context, address).ok()?;
    let distance = |offset: i64| u64::try_from(offset).ok().filter(|&it| it < 1 << 31);
    let saved_at = |register, may_be_in_register: bool| match row.register(register) {
        Some(RegisterRule::Offset(offset)) => distance(offset.wrapping_neg()).filter(|&it| it != 0),
        None | Some(RegisterRule::Undefined | RegisterRule::SameValue) => {
            may_be_in_register.then_some(0)
        }
        _ => None,
    };
    let layout = || {
        let (base, bytes) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => (register, distance(offset)?),
            CfaRule::Expression(code) => {
                (STACK_POINTER, plt_frame_bytes(&code.get(section).ok()?.0, address)?)
            }
        };
        (matches!(base, STACK_POINTER | FRAME_POINTER)
            && bytes.checked_sub(PUSHED_BY_CALL).is_some())
        .then_some(FrameLayout {
            is_from_frame_pointer: base == FRAME_POINTER,
            bytes,
            return_at: saved_at(RETURN_ADDRESS, HAS_LINK_REGISTER)?,
            frame_pointer_at: saved_at(FRAME_POINTER, true)?,
        })
    };
    let rule = match row.register(RETURN_ADDRESS) {
        _ if fde.is_signal_trampoline() => Rule::Signal,
        Some(RegisterRule::Undefined) => Rule::Root,
        None if !HAS_LINK_REGISTER => Rule::Root,
        _ => layout().map_or(Rule::Unsupported, Rule::Plain),
    };
    Some((fde.initial_address()..fde.end_address(), rule))
}
