//! Assembles the trampoline of one allocator function.
//!
//! A trampoline is a fixed-size block in the gate's library. It starts with data (a
//! [`FunctionInfo`] and four addresses), followed by code with three entry points:
//!
//! - `FAST_PATH` is where the program's calls arrive. It runs an [`InlineCheck`] and, if the call
//!   need not be reported, continues in the allocator function.
//! - `SLOW_PATH` passes the call to the gate's Rust code.
//! - `ORIGINAL` behaves like the unpatched function. The gate calls it to do the real work.

use std::mem::offset_of;

use iced_x86::{Encoder, Instruction};
use tracer_common::{
    gate::{
        FunctionInfo, GRANULE_SHIFT, Memory, REGION_SHIFT, SLOT_FACTOR, SLOT_MASK, Slot,
        TRAMPOLINE_BYTES,
    },
    site::Site,
};

use super::patch_site::{JUMP_BYTES, PatchSite};
use crate::event::CodeAlias;

// Offsets in a trampoline. The first four each hold an address: of the gate's slow path, of the
// trampoline itself, of the allocator function, and of the allocator's `malloc`.
const GATE_ADDRESS: usize = size_of::<FunctionInfo>();
const OWN_ADDRESS: usize = GATE_ADDRESS + 8;
const FUNCTION_ADDRESS: usize = OWN_ADDRESS + 8;
const MALLOC_ADDRESS: usize = FUNCTION_ADDRESS + 8;
const ORIGINAL: usize = MALLOC_ADDRESS + 8;
/// Code that forwards `realloc(NULL, size)` to `malloc(size)`.
const REALLOC_NULL: usize = 128;
const SLOW_PATH: usize = 168;
const FAST_PATH: usize = 192;
/// Copying of instructions stops past this offset, to leave room for one more instruction and a
/// jump.
const COPY_LIMIT: usize = TRAMPOLINE_BYTES - 20;

/// The distance between candidate addresses for a table of trampolines. It changes each of the
/// upper bytes of a jump's displacement, so a trampoline that [`Trampoline::assemble`] refuses at
/// one address may work at the next.
pub const PLACEMENT_STRIDE: u64 = 0x0602_0000;

const INT3: u8 = 0xcc;
const JUMP: u8 = 0xe9;
/// Opcodes of branches with an 8-bit displacement.
const JMP: u8 = 0xeb;
const JO: u8 = 0x70;
const JB: u8 = 0x72;
const JNE: u8 = 0x75;
const JS: u8 = 0x78;

/// The test by which a trampoline decides that a call can skip the gate's slow path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InlineCheck {
    /// No test: every call takes the slow path, with all registers unchanged.
    AlwaysSlow,
    /// For `free`: the filter shows no sampled block in the granule of the first argument.
    Filter,
    /// For allocations: the thread's countdown to its next sample is larger than the block.
    Countdown,
    /// For `realloc`: both tests. A call with a null pointer continues at this address, as a
    /// `malloc`.
    Both(u64),
}

/// A function to call in place of one that may throw. See [`FunctionInfo::nothrow`].
#[derive(Clone, Copy, Default)]
pub struct NothrowTarget {
    pub address: u64,
    /// The function takes its first two arguments in the opposite order.
    pub swapped: bool,
}

/// The inputs for assembling a trampoline. All addresses are in the target process.
pub struct TrampolineSpec<'a> {
    pub function: u64,
    pub site: Site,
    pub check: InlineCheck,
    /// `None` if calls arrive through an interposer, so that the function is not patched.
    pub patch_site: Option<&'a PatchSite>,
    pub nothrow: Option<NothrowTarget>,
    /// The entry point of the gate's slow path.
    pub slow_path: u64,
    /// The address of the gate's [`Memory`].
    pub memory: u64,
}

/// A trampoline, assembled for one address.
#[derive(Clone)]
pub struct Trampoline {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// Tells the unwinder which instruction of the allocator each piece of the code stands in for.
    /// The aliases of `ORIGINAL` come first.
    pub aliases: Vec<CodeAlias>,
    /// The jump to write over the function's displaced instructions.
    pub jump: [u8; JUMP_BYTES],
}

/// Whether `bytes` hold a trampoline for the function at this address.
pub fn is_trampoline_of(bytes: &[u8], function: u64) -> bool {
    bytes[FUNCTION_ADDRESS..MALLOC_ADDRESS] == function.to_le_bytes()
}

/// The target of the instruction `bytes` at `address`, if it is a jump of the kind that we write.
pub fn jump_target(address: u64, bytes: &[u8]) -> Option<u64> {
    let distance = i32::from_le_bytes(*bytes.strip_prefix(&[JUMP])?.first_chunk()?);
    Some((address + JUMP_BYTES as u64).wrapping_add_signed(distance.into()))
}

impl Trampoline {
    /// Returns `None` if the code does not fit, or if a jump to or from `address` cannot be
    /// encoded.
    pub fn assemble(spec: &TrampolineSpec, address: u64) -> Option<Self> {
        let mut trampoline = Self { address, bytes: Vec::new(), aliases: Vec::new(), jump: [0; _] };
        let &TrampolineSpec { function, site, patch_site, slow_path, .. } = spec;
        if let Some(patch_site) = patch_site {
            // A no-op precedes the fast path, which gives the jump a second possible encoding.
            trampoline.jump = [FAST_PATH, FAST_PATH - 1]
                .into_iter()
                .find_map(|to| trampoline.jump_to(to, patch_site))?;
        }
        let NothrowTarget { address: nothrow, swapped } = spec.nothrow.unwrap_or_default();
        let (cookie, original) = (site.cookie(0).0, trampoline.original());
        let info = FunctionInfo { cookie, original, nothrow, swapped: swapped.into() };
        trampoline.bytes.extend(bytemuck::bytes_of(&info));
        let malloc = if let InlineCheck::Both(malloc) = spec.check { malloc } else { 0 };
        trampoline.bytes.extend(bytemuck::bytes_of(&[slow_path, address, function, malloc]));

        trampoline.emit_continuation(spec, true)?;
        if malloc != 0 {
            trampoline.pad_to(REALLOC_NULL)?;
            trampoline.emit_stack_restore(spec);
            trampoline.emit_relative(&[0x48, 0x89, 0xf7, 0xff, 0x25], MALLOC_ADDRESS); // mov rdi, rsi; jmp
            trampoline.add_alias(function, 0);
        }
        trampoline.pad_to(SLOW_PATH)?;
        trampoline.emit_stack_restore(spec);
        trampoline.emit_relative(&[0xff, 0x35], OWN_ADDRESS); // push
        trampoline.add_alias(function, 0);
        trampoline.emit_relative(&[0xff, 0x25], GATE_ADDRESS); // jmp
        trampoline.add_alias(function, 8);
        trampoline.pad_to(FAST_PATH - 1)?;
        trampoline.bytes.push(0x90);
        trampoline.emit_check(spec);
        // The check's short branches must reach the slow path.
        i8::try_from(SLOW_PATH as i32 - trampoline.bytes.len() as i32).ok()?;
        trampoline.add_alias(patch_site.map_or(function, |it| it.at), 0);
        match spec.check {
            InlineCheck::AlwaysSlow => {}
            _ if spec.nothrow.is_some() => trampoline.emit_nothrow_call(spec),
            _ => trampoline.emit_continuation(spec, false)?,
        }
        trampoline.pad_to(TRAMPOLINE_BYTES).map(|()| trampoline)
    }

    /// The address that behaves like the unpatched function.
    pub fn original(&self) -> u64 {
        self.address + ORIGINAL as u64
    }

    /// The address at which the program's calls enter.
    pub fn fast_path(&self) -> u64 {
        self.address + FAST_PATH as u64
    }

    /// The address of the copy of the displaced instruction at `ip`. A thread that was stopped at
    /// `ip` can resume there.
    pub fn copy_of(&self, ip: u64) -> Option<u64> {
        self.aliases.iter().find(|it| it.ip == ip).map(|it| it.range.start)
    }

    /// Encodes the jump from the patch site to `offset` in this trampoline.
    ///
    /// When any tool removes a uprobe from a file, the kernel restores the probed instruction in
    /// every process that has an `int3` byte at its address. So the jump must not contain that byte
    /// where a displaced instruction began.
    fn jump_to(&self, offset: usize, patch_site: &PatchSite) -> Option<[u8; JUMP_BYTES]> {
        let distance =
            (self.address + offset as u64).wrapping_sub(patch_site.at + JUMP_BYTES as u64);
        let [a, b, c, d] = i32::try_from(distance as i64).ok()?.to_le_bytes();
        let jump = [JUMP, a, b, c, d];
        patch_site
            .inner_starts()
            .all(|it| jump[(it - patch_site.at) as usize] != INT3)
            .then_some(jump)
    }

    fn next_address(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    fn pad_to(&mut self, offset: usize) -> Option<()> {
        (self.bytes.len() <= offset).then(|| self.bytes.resize(offset, INT3))
    }

    /// Records for the unwinder that, in the code emitted since the previous alias, the stack is as
    /// it would be at `ip`, with `pushed` more bytes on it.
    fn add_alias(&mut self, ip: u64, pushed: u64) {
        let start = self.aliases.last().map_or(self.original(), |it| it.range.end);
        self.aliases.push(CodeAlias { range: start..self.next_address(), ip, pushed });
    }

    fn emit(&mut self, opcode: &[u8], operand: impl bytemuck::Pod) {
        self.bytes.extend(opcode);
        self.bytes.extend(bytemuck::bytes_of(&operand));
    }

    /// Emits an instruction whose last operand is the `rip`-relative address of `offset` in this
    /// trampoline.
    fn emit_relative(&mut self, opcode: &[u8], offset: usize) {
        self.emit(opcode, offset as i32 - (self.bytes.len() + opcode.len() + 4) as i32);
    }

    fn branch_to_slow(&mut self, opcode: u8) {
        // `assemble` refuses a check that is too long for this.
        self.emit(&[opcode], (SLOW_PATH as i32 - (self.bytes.len() + 2) as i32) as i8);
    }

    /// Emits a copy of one of the function's instructions, re-encoded for its new address.
    fn relocate(&mut self, mut instruction: Instruction) -> Option<()> {
        let mut encoder = Encoder::new(64);
        instruction.as_near_branch();
        encoder.encode(&instruction, self.next_address()).ok()?;
        self.bytes.extend(encoder.take_buffer());
        self.add_alias(instruction.ip(), 0);
        Some(())
    }

    /// Emits code that continues in the allocator function: from its first instruction if
    /// `from_start`, and otherwise from the patch site.
    fn emit_continuation(&mut self, spec: &TrampolineSpec, from_start: bool) -> Option<()> {
        let Some(PatchSite { leading, displaced, following, .. }) = spec.patch_site else {
            self.emit_relative(&[0xff, 0x25], FUNCTION_ADDRESS); // jmp
            self.add_alias(spec.function, 0);
            return Some(());
        };
        let leading = leading.filter(|it| from_start || it.pushed == 0).map(|it| it.instruction);
        leading.iter().chain(displaced).try_for_each(|&it| self.relocate(it))?;
        let mut resume_at = displaced.last()?.next_ip();
        for &instruction in following {
            if from_start || self.bytes.len() > COPY_LIMIT || self.relocate(instruction).is_none() {
                break;
            }
            resume_at = instruction.next_ip();
        }
        let distance = resume_at.wrapping_sub(self.next_address() + JUMP_BYTES as u64);
        self.emit(&[JUMP], i32::try_from(distance as i64).ok()?);
        self.add_alias(resume_at, 0);
        Some(())
    }

    /// Emits code that undoes the leading instruction's effect on the stack pointer.
    fn emit_stack_restore(&mut self, spec: &TrampolineSpec) {
        if let Some(&PatchSite { leading: Some(leading), at, .. }) = spec.patch_site {
            self.emit(&[0x48, 0x8d, 0xa4, 0x24], leading.pushed); // lea rsp, [rsp + pushed]
            self.add_alias(at, 0);
        }
    }

    /// Emits the inline check, which may clobber `rax`, `r10`, `r11` and the flags.
    fn emit_check(&mut self, spec: &TrampolineSpec) {
        match spec.check {
            InlineCheck::AlwaysSlow => self.branch_to_slow(JMP),
            InlineCheck::Filter => self.emit_filter(spec),
            InlineCheck::Countdown => self.emit_countdown(spec),
            InlineCheck::Both(_) => {
                self.emit_relative(&[0x48, 0x85, 0xff, 0x0f, 0x84], REALLOC_NULL); // test rdi, rdi; jz
                self.emit_filter(spec);
                self.emit_countdown(spec);
            }
        }
    }

    /// Emits a branch to the slow path if the granule of the first argument may hold a sampled
    /// block.
    fn emit_filter(&mut self, spec: &TrampolineSpec) {
        self.emit(&[0x89, 0xf8, 0xc1, 0xe8], REGION_SHIFT as u8); // mov eax, edi; shr eax
        self.emit(&[0x49, 0xbb], spec.memory + offset_of!(Memory, regions) as u64); // mov r11
        self.emit(&[0x41, 0x89, 0xfa, 0x41, 0xc1, 0xea], GRANULE_SHIFT as u8); // mov r10d, edi; shr r10d
        self.bytes.extend([0x41, 0x8b, 0x04, 0xc3, 0x44, 0x0f, 0xa3, 0xd0]); // mov eax, [r11 + rax * 8]; bt eax, r10d
        self.branch_to_slow(JB);
    }

    /// Emits code that subtracts the block's size from the thread's countdown. It branches to the
    /// slow path if the countdown runs out, or if the thread does not own its primary slot.
    fn emit_countdown(&mut self, spec: &TrampolineSpec) {
        self.emit(&[0x64, 0x69, 0x04, 0x25], [2, SLOT_FACTOR]); // imul eax, fs:[2]
        self.emit(&[0x25], SLOT_MASK); // and eax
        self.emit(&[0x49, 0xbb], spec.memory + offset_of!(Memory, slots) as u64); // mov r11
        self.emit(&[0x64, 0x4c, 0x8b, 0x14, 0x25], 0u32); // mov r10, fs:[0]
        self.emit(&[0x4d, 0x39, 0x54, 0x03], offset_of!(Slot, key) as u8); // cmp [r11 + rax], r10
        self.branch_to_slow(JNE);
        // The carry of the comparison makes an empty block count as one byte.
        let subtract: &[u8] = if spec.site.counted {
            self.bytes.extend([0x49, 0x89, 0xfa, 0x4c, 0x0f, 0xaf, 0xd6]); // mov r10, rdi; imul r10, rsi
            self.branch_to_slow(JO);
            &[0x49, 0x83, 0xfa, 1, 0x4d, 0x19, 0x54, 0x03] // cmp r10, 1; sbb [r11 + rax], r10
        } else if spec.site.size == 0 {
            &[0x48, 0x83, 0xff, 1, 0x49, 0x19, 0x7c, 0x03] // cmp rdi, 1; sbb [r11 + rax], rdi
        } else {
            &[0x48, 0x83, 0xfe, 1, 0x49, 0x19, 0x74, 0x03] // cmp rsi, 1; sbb [r11 + rax], rsi
        };
        self.emit(subtract, offset_of!(Slot, gap) as u8);
        self.branch_to_slow(JB);
        // The slot's previous owner may have left the countdown negative as it lost the slot.
        self.branch_to_slow(JS);
    }

    /// Emits a call of the non-throwing variant, and falls back to the original function if that
    /// returns null. The original cannot be called first: it may call `malloc`, which would count
    /// the block twice.
    fn emit_nothrow_call(&mut self, spec: &TrampolineSpec) {
        self.emit_stack_restore(spec);
        self.bytes.push(0x57); // push rdi
        self.add_alias(spec.function, 0);
        self.emit_relative(&[0xff, 0x15], offset_of!(FunctionInfo, nothrow)); // call
        self.bytes.push(0x5f); // pop rdi
        self.add_alias(spec.function, 8);
        self.emit_relative(&[0x48, 0x85, 0xc0, 0x0f, 0x84], ORIGINAL); // test rax, rax; jz
        self.bytes.push(0xc3); // ret
        self.add_alias(spec.function, 0);
    }
}
