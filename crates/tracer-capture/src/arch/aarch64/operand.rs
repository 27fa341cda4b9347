//! Encodes where a pool probe finds its arguments, as the [`Operand`]s that the eBPF programs read.

use tracer_common::{pool::Operand, site::Register};

use super::instruction::{NOP, SP};

/// The instruction that `<sys/sdt.h>` places at a USDT marker.
pub const NO_OPERATION: &[u8] = &NOP.to_le_bytes();

/// The operand for a register as it is numbered in an entry site or an exit site.
pub fn tracked(register: Register) -> Operand {
    Operand { register: u32::from(register) + 1, ..Operand::constant(0) }
}

/// The one-based index of a register in `struct pt_regs`, which has the stack pointer after `x30`.
fn pt_regs_index(name: &str) -> Option<u32> {
    let numbered = || name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&number| number < SP);
    Some(if name == "sp" { SP } else { numbered()? } + 1)
}

/// Parses the place of a USDT argument, such as `x0`, `16` or `[sp, 24]`. Returns `None` for one that
/// uses a symbol or an index register.
pub fn place(text: &str) -> Option<Operand> {
    let number =
        |text: &str| text.trim().trim_start_matches('#').parse::<i64>().ok().map(|it| it as u64);
    if let Some(address) = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        let (base, offset) = address.split_once(',').unwrap_or((address, "0"));
        let register = pt_regs_index(base)?;
        return Some(Operand { register, in_memory: 1, ..Operand::constant(number(offset)?) });
    }
    let in_register = || Some(Operand { register: pt_regs_index(text)?, ..Operand::constant(0) });
    number(text).map(Operand::constant).or_else(in_register)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registers_constants_and_memory_are_read() {
        let parts = |text| place(text).map(|it| (it.register, it.in_memory, it.constant as i64));
        assert_eq!(
            [parts("x0"), parts("w19"), parts("sp")],
            [1, 20, 32].map(|it| Some((it, 0, 0)))
        );
        assert_eq!([parts("[x1]"), parts("[sp, -24]")], [Some((2, 1, 0)), Some((32, 1, -24))]);
        assert_eq!(parts("256"), Some((0, 0, 256)));
        for text in ["[x0, #:lo12:size]", "[x0, x1, lsl 3]", "d0", "x31", ""] {
            assert_eq!(parts(text), None, "{text}");
        }
    }
}
