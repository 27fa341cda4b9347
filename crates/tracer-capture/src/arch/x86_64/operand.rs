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
pub const NO_OPERATION: u8 = 0x90;

pub fn constant(value: u64) -> Operand {
    Operand { constant: value, mask: u64::MAX, ..Operand::default() }
}

/// The operand for a register as it is numbered in an entry site or an exit site.
pub fn tracked(register: Register) -> Operand {
    Operand { register: TRACKED[usize::from(register)] + 1, ..constant(0) }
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

/// Parses a USDT argument, such as `8@%rax`, `-4@$16` or `8@-24(%rbp)`. Returns `None` for an
/// argument that uses a symbol or an index register.
pub fn argument(text: &str) -> Option<Operand> {
    let (size, place) = text.split_once('@').unwrap_or(("8", text));
    let bytes: u32 = size.trim_start_matches('-').parse().ok().filter(|it| (1..=8).contains(it))?;
    let number = |text: &str| {
        if text.is_empty() { Some(0) } else { text.parse::<i64>().ok().map(|it| it as u64) }
    };
    let operand = match (
        place.strip_prefix('$'),
        place.strip_suffix(')').and_then(|it| it.split_once('(')),
    ) {
        (Some(value), _) => constant(number(value)?),
        (_, Some((offset, base))) => {
            Operand { register: pt_regs_index(base)?, in_memory: 1, ..constant(number(offset)?) }
        }
        _ => Operand { register: pt_regs_index(place)?, ..constant(0) },
    };
    Some(Operand { mask: u64::MAX >> (64 - 8 * bytes), ..operand })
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
        let parts = |text| {
            argument(text).map(|it| (it.register, it.in_memory, it.constant as i64, it.mask))
        };
        assert_eq!(parts("8@%rdi"), Some((15, 0, 0, u64::MAX)));
        assert_eq!(parts("-4@%r12d"), Some((4, 0, 0, 0xffff_ffff)));
        assert_eq!(
            [parts("1@%al"), parts("1@%sil")],
            [Some((11, 0, 0, 0xff)), Some((14, 0, 0, 0xff))]
        );
        assert_eq!(parts("8@-24(%rbp)"), Some((5, 1, -24, u64::MAX)));
        assert_eq!(parts("4@$256"), Some((0, 0, 256, 0xffff_ffff)));
        for text in ["8@size(%rip)", "8@(%rax,%rbx,8)", "8@%xmm0", "1@%ah", "0@%rax", "8@%"] {
            assert_eq!(parts(text), None, "{text}");
        }
    }
}
