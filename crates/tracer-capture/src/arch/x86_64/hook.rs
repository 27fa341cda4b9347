//! Assembles the trampoline that leads from a hooked function to the shared-memory gate.
//!
//! It starts with data (an [`Info`], the gate's entry point and its own address). Then comes code that
//! behaves like the unpatched function, and last the code to which the function jumps.

use iced_x86::Encoder;
use tracer_common::shm::hook::{Info, TRAMPOLINE_BYTES};

use super::patch_site::{JUMP_BYTES, PatchSite};
use crate::event::CodeAlias;

const GATE_ADDRESS: usize = size_of::<Info>();
const OWN_ADDRESS: usize = GATE_ADDRESS + 8;
const ORIGINAL: usize = OWN_ADDRESS + 8;
const ENTRY: usize = TRAMPOLINE_BYTES - 24;
const INT3: u8 = 0xcc;
const JUMP: u8 = 0xe9;

/// A function to hook, as it is in its file.
pub struct HookSpec<'a> {
    /// Its `original` is ignored, and its `function` is an address in the file.
    pub info: Info,
    /// Planned for the addresses in the file.
    pub site: &'a PatchSite,
    /// Added to an address in the file, this gives the address in the process.
    pub bias: u64,
    pub gate_entry: u64,
}

pub struct HookCode {
    pub trampoline: Vec<u8>,
    /// To be written at the patch site.
    pub jump: [u8; JUMP_BYTES],
    pub aliases: Vec<CodeAlias>,
}

fn jump(from: u64, to: u64) -> Option<[u8; JUMP_BYTES]> {
    let distance = to.wrapping_sub(from.wrapping_add(JUMP_BYTES as u64)) as i64;
    let [a, b, c, d] = i32::try_from(distance).ok()?.to_le_bytes();
    Some([JUMP, a, b, c, d])
}

impl HookCode {
    /// Returns `None` if the code does not fit, or if a jump to or from `address` cannot be encoded.
    pub fn assemble(spec: &HookSpec, address: u64) -> Option<Self> {
        let &HookSpec { info, site, bias, gate_entry } = spec;
        // The code is assembled as if the trampoline were at this address in the file.
        let start = address.wrapping_sub(bias);
        let at = |offset: usize| start.wrapping_add(offset as u64);
        // When any tool removes a uprobe from a file, the kernel restores the probed instruction in
        // every process that has an `int3` byte there. So the jump must not contain that byte where an
        // instruction began. A no-op before the entry gives it a second encoding.
        let is_safe = |jump: &[u8; JUMP_BYTES]| {
            site.inner_starts().all(|it| jump[(it - site.at) as usize] != INT3)
        };
        let to_entry =
            [ENTRY, ENTRY - 1].into_iter().filter_map(|to| jump(site.at, at(to))).find(is_safe)?;

        let function = info.function.wrapping_add(bias);
        let info = Info { original: address + ORIGINAL as u64, function, ..info };
        let mut code =
            [bytemuck::bytes_of(&info), bytemuck::bytes_of(&[gate_entry, address])].concat();
        let mut aliases: Vec<CodeAlias> = Vec::new();
        let mut alias = |end: usize, ip: u64, pushed| {
            let begin = aliases.last().map_or(info.original, |last| last.range.end);
            aliases.push(CodeAlias { range: begin..address + end as u64, ip, pushed });
        };
        for mut instruction in
            site.leading.iter().map(|it| it.instruction).chain(site.displaced.iter().copied())
        {
            let mut encoder = Encoder::new(64);
            instruction.as_near_branch();
            encoder.encode(&instruction, at(code.len())).ok()?;
            code.extend(encoder.take_buffer());
            alias(code.len(), instruction.ip().wrapping_add(bias), 0);
        }
        let resume_at = site.displaced.last()?.next_ip();
        code.extend(jump(at(code.len()), resume_at)?);
        alias(code.len(), resume_at.wrapping_add(bias), 0);

        (code.len() < ENTRY).then(|| code.resize(ENTRY - 1, INT3))?;
        code.push(0x90);
        if let Some(leading) = site.leading.filter(|leading| leading.pushed != 0) {
            code.extend([0x48, 0x8d, 0xa4, 0x24]); // lea rsp, [rsp + pushed]
            code.extend(leading.pushed.to_le_bytes());
            alias(code.len(), site.at.wrapping_add(bias), 0);
        }
        // push [own address]; jmp [gate's address]
        for (operation, operand, pushed) in [(0x35, OWN_ADDRESS, 0), (0x25, GATE_ADDRESS, 8)] {
            code.extend([0xff, operation]);
            code.extend((operand as i32 - (code.len() + 4) as i32).to_le_bytes());
            alias(code.len(), function, pushed);
        }
        code.resize(TRAMPOLINE_BYTES, INT3);
        Some(Self { trampoline: code, jump: to_entry, aliases })
    }
}
