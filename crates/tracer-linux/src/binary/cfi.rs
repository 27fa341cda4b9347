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
    RegisterRule, UnwindContext, UnwindSection, X86_64,
};

use super::Elf;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// An entry is run for each step through its function, and its common part for each entry.
const LONGEST_ENTRY: usize = 256 << 10;
const LONGEST_COMMON: usize = 256;
/// The bytes of all binaries' tables. Those that come later are unwound by frame pointers.
const MAX_HELD: usize = 1 << 30;
static HELD: AtomicUsize = AtomicUsize::new(0);

/// How the caller of the code at an address is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// From the stack or frame pointer. `bare` means that nothing lies above the return address.
    Plain { bare: bool },
    /// It has none: this is a thread's first frame.
    Root,
    /// From the context that the kernel saved for a signal handler.
    Signal,
    /// By an expression or through another register, which the unwinder does not follow.
    Exotic,
}

/// A loaded section and its address.
pub type Table = (u64, Arc<[u8]>);

#[derive(Default)]
pub struct Cfi {
    pub eh_frame: Option<Table>,
    pub eh_frame_hdr: Option<Table>,
    /// Present only if `.eh_frame` is absent or covers less, as in code built without unwind tables.
    pub debug_frame: Option<Arc<[u8]>>,
    /// The start and section offset of each entry, sorted, where no `.eh_frame_hdr` has them.
    index: Vec<(u64, usize)>,
    _held: Held,
}

/// A part of [`HELD`].
#[derive(Default)]
struct Held(usize);

impl Drop for Held {
    fn drop(&mut self) {
        HELD.fetch_sub(self.0, Relaxed);
    }
}

impl Cfi {
    pub(super) fn has_room() -> bool {
        HELD.load(Relaxed) < MAX_HELD
    }

    pub(super) fn read(elf: &Elf, debug: Option<&Elf>) -> Self {
        let cfi = Self::read_tables(elf, debug);
        let tables = cfi.eh_frame.iter().chain(&cfi.eh_frame_hdr).map(|it| &it.1);
        let bytes = tables.chain(&cfi.debug_frame).map(|it| it.len()).sum::<usize>();
        let bytes = bytes + size_of_val(&cfi.index[..]);
        HELD.fetch_add(bytes, Relaxed);
        Self { _held: Held(bytes), ..cfi }
    }

    fn read_tables(elf: &Elf, debug: Option<&Elf>) -> Self {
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
        let debug_frame = elf.section(".debug_frame").or_else(|| debug?.section(".debug_frame"));
        let eh_len = cfi.eh_frame.as_ref().map_or(0, |table| table.1.len());
        if let Some((_, bytes)) = debug_frame.filter(|table| table.1.len() > eh_len) {
            let index = index(&debug_section(&bytes), &Self::default().bases());
            let tables = |index| Self { index, debug_frame: Some(bytes.into()), ..Self::default() };
            cfi = index.map(tables).unwrap_or_default();
        } else if let Some((_, bytes)) = &cfi.eh_frame
            && cfi.eh_frame_hdr.is_none()
        {
            let index = index(&EhFrame::new(bytes, LittleEndian), &cfi.bases());
            cfi = index.map(|index| Self { index, ..cfi }).unwrap_or_default();
        }
        cfi
    }

    /// Whether it has a table that fits into it, and that counts from our `.eh_frame`.
    fn has_sound_header(&self) -> bool {
        let (Some(header), Some(hdr)) = (self.header(), &self.eh_frame_hdr) else { return false };
        let rows = header.table().map(|it| it.iter(&self.bases()).size_hint().0);
        rows.is_some_and(|rows| rows <= hdr.1.len())
            && header.eh_frame_ptr().direct().ok() == self.eh_frame.as_ref().map(|it| it.0)
    }

    /// The same as framehop's, which must come to no entry but the one that was looked at here.
    fn bases(&self) -> BaseAddresses {
        let address = |table: &Option<Table>| table.as_ref().map_or(0, |table| table.0);
        BaseAddresses::default()
            .set_text(0)
            .set_got(0)
            .set_eh_frame(address(&self.eh_frame))
            .set_eh_frame_hdr(address(&self.eh_frame_hdr))
    }

    fn header(&self) -> Option<gimli::ParsedEhFrameHdr<Slice<'_>>> {
        EhFrameHdr::new(&self.eh_frame_hdr.as_ref()?.1, LittleEndian).parse(&self.bases(), 8).ok()
    }

    /// The function that covers `address`, and the rule there.
    pub fn at(&self, address: u64) -> Option<(Range<u64>, Rule)> {
        let bases = self.bases();
        let offset = match self.header() {
            Some(header) => {
                let entry = header.table()?.lookup(address, &bases).ok()?.direct().ok()?;
                entry.checked_sub(self.eh_frame.as_ref()?.0)? as usize
            }
            None => self.index[self.index.partition_point(|it| it.0 <= address).checked_sub(1)?].1,
        };
        match &self.debug_frame {
            Some(bytes) => rule(&debug_section(bytes), &bases, offset, address),
            None => rule(
                &EhFrame::new(&self.eh_frame.as_ref()?.1, LittleEndian),
                &bases,
                offset,
                address,
            ),
        }
    }
}

fn debug_section(bytes: &[u8]) -> DebugFrame<Slice<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section
}

fn common<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: S::Offset,
) -> gimli::Result<gimli::CommonInformationEntry<Slice<'a>>> {
    let common = section.cie_from_offset(bases, offset)?;
    if common.entry_len() > LONGEST_COMMON {
        Err(gimli::Error::UnsupportedOffset)
    } else {
        Ok(common)
    }
}

/// `None` if the section is malformed, which makes it of no use to framehop either.
fn index<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
) -> Option<Vec<(u64, usize)>> {
    let (mut entries, mut index) = (section.entries(bases), Vec::new());
    while let Some(entry) = entries.next().ok()? {
        if let CieOrFde::Fde(partial) = entry {
            let fde = partial.parse(common).ok()?;
            index.push((fde.initial_address(), fde.offset()));
        }
    }
    index.sort_unstable();
    // Of several at one address, as for discarded functions, framehop could pick any.
    for same in index.chunk_by_mut(|one, other| one.0 == other.0).filter(|it| it.len() > 1) {
        same.iter_mut().for_each(|entry| entry.1 = usize::MAX);
    }
    Some(index)
}

fn rule<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<(Range<u64>, Rule)> {
    let fde = section.fde_from_offset(bases, offset.into(), common).ok();
    let (fde, mut context) =
        (fde.filter(|it| it.entry_len() <= LONGEST_ENTRY)?, UnwindContext::new());
    let row = fde.unwind_info_for_address(section, bases, &mut context, address).ok()?;
    // framehop would follow an expression's jumps for ever, and guesses where a rule fails.
    let is_sane = |offset: &i64| (-(1 << 31)..1 << 31).contains(offset);
    let is_simple = |register| match row.register(register) {
        Some(RegisterRule::Offset(offset)) => is_sane(&offset),
        None | Some(RegisterRule::Undefined | RegisterRule::SameValue) => register != X86_64::RA,
        _ => false,
    };
    let rule = match (row.register(X86_64::RA), row.cfa()) {
        _ if fde.is_signal_trampoline() => Rule::Signal,
        (None | Some(RegisterRule::Undefined), _) => Rule::Root,
        _ if !is_simple(X86_64::RA) || !is_simple(X86_64::RBP) => Rule::Exotic,
        (_, &CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 }) => {
            Rule::Plain { bare: true }
        }
        (
            _,
            CfaRule::RegisterAndOffset {
                register: X86_64::RSP | X86_64::RBP,
                offset: offset @ 8..,
            },
        ) if is_sane(offset) => Rule::Plain { bare: false },
        (_, CfaRule::Expression(it)) if it.get(section).is_ok_and(|it| is_of_stubs(&it.0)) => {
            Rule::Plain { bare: false }
        }
        _ => Rule::Exotic,
    };
    Some((fde.initial_address()..fde.end_address(), rule))
}

/// The one expression that linkers write for a PLT: `rsp + 8 + (((rip & 15) >= N) << 3)`.
fn is_of_stubs(expression: &[u8]) -> bool {
    matches!(expression, [0x77, 8, 0x80, 0, 0x3f, 0x1a, 0x30..=0x3f, 0x2a, 0x33, 0x24, 0x22])
}
