//! Reads the USDT markers that `<sys/sdt.h>` records in a file's `.note.stapsdt` section.

use tracer_common::pool::Operand;
use tracer_linux::binary::Elf;

use crate::arch::operand;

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
        arguments: split_arguments(&texts.next()?),
    })
}

/// An address on aarch64 has a space after its comma.
fn split_arguments(text: &str) -> Vec<String> {
    text.replace(", ", ",").split_whitespace().map(String::from).collect()
}

/// Returns `None` for an argument that a probe cannot read.
pub fn operand_of(argument: &str) -> Option<Operand> {
    let (size, place) = argument.split_once('@').unwrap_or(("8", argument));
    let bytes: u32 = size.trim_start_matches('-').parse().ok().filter(|it| (1..=8).contains(it))?;
    Some(Operand { mask: u64::MAX >> (64 - 8 * bytes), ..operand::place(place)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_split_and_masked_by_their_sizes() {
        assert_eq!(split_arguments("8@[sp, 24] -4@x1"), ["8@[sp,24]", "-4@x1"]);
        let constant = if cfg!(target_arch = "x86_64") { "$7" } else { "7" };
        let mask = |size| operand_of(&format!("{size}{constant}")).map(|it| it.mask);
        assert_eq!(
            ["", "-4@", "1@", "0@", "9@"].map(mask),
            [Some(u64::MAX), Some(0xffff_ffff), Some(0xff), None, None]
        );
    }
}
