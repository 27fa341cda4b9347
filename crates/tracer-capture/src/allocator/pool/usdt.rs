//! Reads the USDT markers that `<sys/sdt.h>` records in a file's `.note.stapsdt` section.

use tracer_linux::binary::Elf;

const NOTE_TYPE: u32 = 3;

pub struct Marker {
    pub provider: String,
    pub name: String,
    pub address: u64,
    /// The address of the counter that tells the program whether the marker is traced, or zero.
    pub semaphore: u64,
    /// Each argument has the form `SIZE@OPERAND`, in the assembler's syntax.
    pub arguments: Vec<String>,
}

pub fn markers(elf: &Elf) -> Vec<Marker> {
    let base = elf.section(".stapsdt.base").map(|(address, _)| address);
    let notes = elf.notes(".note.stapsdt", NOTE_TYPE);
    notes.iter().filter_map(|body| marker(body, base)).collect()
}

fn marker(mut body: &[u8], base: Option<u64>) -> Option<Marker> {
    let mut word = || Some(u64::from_le_bytes(body.split_off(..8)?.try_into().ok()?));
    let (address, linked_base, semaphore) = (word()?, word()?, word()?);
    // A prelinked file has been moved since the note was written.
    let moved = base.map_or(0, |base| base.wrapping_sub(linked_base));
    let mut texts = body.split(|&byte| byte == 0).map(String::from_utf8_lossy);
    Some(Marker {
        provider: texts.next()?.into(),
        name: texts.next()?.into(),
        address: address.wrapping_add(moved),
        semaphore: if semaphore == 0 { 0 } else { semaphore.wrapping_add(moved) },
        arguments: texts.next()?.split_whitespace().map(String::from).collect(),
    })
}
