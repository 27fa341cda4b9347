//! Encodes where a pool probe finds its arguments, as the [`Operand`]s that the eBPF programs read.

use tracer_common::{pool::Operand, site::Register};

/// The first fields of `struct pt_regs`. Each register is named without its width prefix or suffix.
const PT_REGS: [&str; 20] = [
    "15", "14", "13", "12", "bp", "bx", "11", "10", "9", "8", "ax", "cx", "dx", "si", "di", "", "",
    "", "", "sp",
];
/// The index in [`PT_REGS`] of each register in [`super::probe_site::TRACKED`].
const TRACKED: [u32; 8] = [14, 13, 12, 11, 9, 8, 10, 7];

/// The instruction that `<sys/sdt.h>` places at a USDT marker.
pub const NO_OPERATION: &[u8] = &[0x90];

/// The operand for a register as it is numbered in an entry site or an exit site.
pub fn tracked(register: Register) -> Operand {
    Operand { register: TRACKED[usize::from(register)] + 1, ..Operand::constant(0) }
}

/// The one-based index in [`PT_REGS`] of a register in AT&T syntax, such as `%r12d`.
fn pt_regs_index(name: &str) -> Option<u32> {
    let name = name.strip_prefix('%')?;
    let stem = match name.trim_start_matches(['r', 'e']) {
        numbered if numbered.starts_with(|it: char| it.is_ascii_digit()) => {
            numbered.trim_end_matches(['d', 'w', 'b']).into()
        }
        low if low.len() == 2 && low.ends_with('l') => low.replace('l', "x"),
        other => other.trim_end_matches('l').to_owned(),
    };
    PT_REGS.iter().position(|&it| it == stem && !it.is_empty()).map(|at| at as u32 + 1)
}

/// Parses the place of a USDT argument, such as `%rax`, `$16` or `-24(%rbp)`. Returns `None` for one
/// that uses a symbol or an index register.
pub fn place(place: &str) -> Option<Operand> {
    let number = |text: &str| {
        if text.is_empty() { Some(0) } else { text.parse::<i64>().ok().map(|it| it as u64) }
    };
    Some(
        match (place.strip_prefix('$'), place.strip_suffix(')').and_then(|it| it.split_once('('))) {
            (Some(value), _) => Operand::constant(number(value)?),
            (_, Some((offset, base))) => Operand {
                register: pt_regs_index(base)?,
                in_memory: 1,
                ..Operand::constant(number(offset)?)
            },
            _ => Operand { register: pt_regs_index(place)?, ..Operand::constant(0) },
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracked_registers_are_those_of_site_selection() {
        for (number, register) in (0..).zip(super::super::probe_site::TRACKED) {
            let name = format!("%{register:?}").to_lowercase();
            assert_eq!(Some(tracked(number).register), pt_regs_index(&name), "{name}");
        }
    }

    #[test]
    fn registers_constants_and_memory_are_read() {
        let parts = |text| place(text).map(|it| (it.register, it.in_memory, it.constant as i64));
        assert_eq!(
            ["%rdi", "%r12d", "%al", "%sil"].map(parts),
            [15, 4, 11, 14].map(|it| Some((it, 0, 0)))
        );
        assert_eq!([parts("-24(%rbp)"), parts("$256")], [Some((5, 1, -24)), Some((0, 0, 256))]);
        for text in ["size(%rip)", "(%rax,%rbx,8)", "%xmm0", "%ah", "%"] {
            assert_eq!(parts(text), None, "{text}");
        }
    }
}
