//! The markers that `<sys/sdt.h>` leaves in a file's `.note.stapsdt`.

use crate::binary::Elf;

const NOTE_TYPE: u32 = 3;

pub struct Marker {
    pub provider: String,
    pub name: String,
    pub address: u64,
    /// The address of the counter that says whether anybody listens, or zero.
    pub semaphore: u64,
    /// Each as `SIZE@OPERAND`, in the assembler's syntax.
    pub arguments: Vec<String>,
}

pub fn markers(elf: &Elf) -> Vec<Marker> {
    let notes = elf.section(".note.stapsdt").map(|it| it.1).unwrap_or_default();
    let base = elf.section(".stapsdt.base").map(|it| it.0);
    let (mut rest, mut markers) = (&notes[..], Vec::new());
    while let Some((kind, body)) = next_note(&mut rest) {
        markers.extend(marker(body, base).filter(|_| kind == NOTE_TYPE));
    }
    markers
}

fn next_note<'a>(rest: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let mut word = || Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?));
    let (owner_len, len, kind) = (word()? as usize, word()? as usize, word()?);
    rest.split_off(..owner_len.next_multiple_of(4))?;
    Some((kind, &rest.split_off(..len.next_multiple_of(4))?[..len]))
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
