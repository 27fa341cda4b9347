//! Finds executable bytes that a process never runs, where a stub can go.

use std::ops::Range;

use object::{NativeEndian, elf::FileHeader64, read::elf::FileHeader};
use tracer_linux::{
    arch::page_size,
    binary::Binary,
    procfs::{self, Mapping, Memory},
};

/// The addresses from the end of a mapping's code to the end of that page, and those in its first page
/// before the code begins. The program reads the data that the file has there through another mapping.
pub fn of(mapping: &Mapping, binary: &Binary) -> Vec<Range<u64>> {
    let address_of =
        |offset: u64| mapping.range.start.checked_add(offset.checked_sub(mapping.offset)?);
    let segment = binary.elf.code_segment(mapping.offset);
    let after = segment.as_ref().and_then(|it| address_of(it.end));
    let before = segment.and_then(|it| address_of(it.start));
    let after = after.and_then(|end| Some(end..end.checked_next_multiple_of(page_size())?));
    let ranges = after.into_iter().chain(before.map(|start| mapping.range.start..start));
    // The vDSO has more than its segments tell.
    let is_usable = |range: &Range<u64>| range.end <= mapping.range.end && mapping.file.inode != 0;
    ranges.filter(|range| is_usable(range) && !binary.is_gate()).collect()
}

/// The padding after the vDSO's file, which ends with its section headers.
pub fn after_vdso(task: u32, memory: &Memory) -> Option<Range<u64>> {
    let start = procfs::auxiliary_value(task, libc::AT_SYSINFO_EHDR)?;
    let header = memory.read(start, size_of::<FileHeader64<NativeEndian>>()).ok()?;
    let header = FileHeader64::<NativeEndian>::parse(&*header).ok()?;
    let sections =
        u64::from(header.e_shnum(NativeEndian)) * u64::from(header.e_shentsize(NativeEndian));
    let end = start.checked_add(header.e_shoff(NativeEndian))?.checked_add(sections)?;
    Some(end..end.checked_next_multiple_of(page_size())?)
}

/// A name as a stub passes it to `memfd_create`.
pub fn padded_name(name: &str) -> [u8; 24] {
    let mut padded = [0; 24];
    padded[..23].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
    padded
}
