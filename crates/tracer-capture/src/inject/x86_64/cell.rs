//! Assembles the cell of one allocator function. For x86-64.
//!
//! A cell has three ways in. `FAST` is where calls arrive: it makes its check, and goes on with the
//! function. `SLOW` hands a call to the gate. `ORIGINAL` is the function as it was, for the gate to call.

use std::mem::offset_of;

use iced_x86::{Encoder, Instruction};
use tracer_common::{
    gate::{CELL_BYTES, Entry, GRANULE_SHIFT, Memory, REGION_SHIFT, SLOT_FACTOR, SLOT_MASK, Slot},
    site::Site,
};

use super::detour::{Detour, JUMP_BYTES};
use crate::event::CodeAlias;

const DOOR: usize = size_of::<Entry>();
const ITSELF: usize = DOOR + 8;
const FUNCTION: usize = ITSELF + 8;
const MALLOC: usize = FUNCTION + 8;
const ORIGINAL: usize = MALLOC + 8;
/// For `realloc` of null.
const ANEW: usize = 128;
const SLOW: usize = 168;
const FAST: usize = 192;
/// Beyond this, there may be room for no more than one instruction and a jump.
const FULL: usize = CELL_BYTES - 20;

const TRAP: u8 = 0xcc;
const JUMP: u8 = 0xe9;
/// The short branches.
const JMP: u8 = 0xeb;
const JO: u8 = 0x70;
const JB: u8 = 0x72;
const JNE: u8 = 0x75;
const JS: u8 = 0x78;

/// How a cell tells that it may let a call through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    /// It never may. This leaves every register as it was.
    Never,
    /// No sampled block lies in the granule of the first argument.
    Filter,
    /// The thread's gap is larger than the block.
    Countdown,
    /// Both, for `realloc`. Without a block it goes on at this address, as `malloc`.
    Both(u64),
}

pub struct Recipe<'a> {
    pub function: u64,
    pub site: Site,
    pub check: Check,
    /// `None` where calls come through a front, and the function stays as it is.
    pub detour: Option<&'a Detour>,
    /// As in [`Entry`].
    pub twin: Option<(u64, bool)>,
    pub door: u64,
    pub memory: u64,
}

pub struct Trampoline {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// Those of `ORIGINAL` come first.
    pub aliases: Vec<CodeAlias>,
    /// What goes over the displaced instructions.
    pub jump: [u8; JUMP_BYTES],
}

/// Whether these bytes are a cell of the function.
pub fn serves(bytes: &[u8], function: u64) -> bool {
    bytes[FUNCTION..MALLOC] == function.to_le_bytes()
}

/// Where the bytes at `address` lead, if they are a jump.
pub fn destination(address: u64, bytes: &[u8]) -> Option<u64> {
    let distance = i32::from_le_bytes(*bytes.strip_prefix(&[JUMP])?.first_chunk()?);
    Some((address + JUMP_BYTES as u64).wrapping_add_signed(distance.into()))
}

impl Trampoline {
    /// `None` if it would not work at this address.
    pub fn assemble(recipe: &Recipe, address: u64) -> Option<Self> {
        let mut cell = Self { address, bytes: Vec::new(), aliases: Vec::new(), jump: [0; _] };
        let &Recipe { function, site, detour, door, .. } = recipe;
        if let Some(detour) = detour {
            cell.jump = [FAST, FAST - 1].into_iter().find_map(|to| cell.jump_to(to, detour))?;
        }
        let (twin, swapped) = recipe.twin.unwrap_or_default();
        let (cookie, original) = (site.cookie(0).0, cell.original());
        let entry = Entry { cookie, original, twin, swapped: swapped.into() };
        cell.bytes.extend(bytemuck::bytes_of(&entry));
        let malloc = if let Check::Both(malloc) = recipe.check { malloc } else { 0 };
        cell.bytes.extend(bytemuck::bytes_of(&[door, address, function, malloc]));

        cell.go_on(recipe, true)?;
        if malloc != 0 {
            cell.pad_to(ANEW)?;
            cell.undo(recipe);
            cell.refer(&[0x48, 0x89, 0xf7, 0xff, 0x25], MALLOC); // mov rdi, rsi; jmp
            cell.stands_for(function, 0);
        }
        cell.pad_to(SLOW)?;
        cell.undo(recipe);
        cell.refer(&[0xff, 0x35], ITSELF); // push
        cell.stands_for(function, 0);
        cell.refer(&[0xff, 0x25], DOOR); // jmp
        cell.stands_for(function, 8);
        cell.pad_to(FAST - 1)?;
        cell.bytes.push(0x90);
        cell.check(recipe);
        i8::try_from(SLOW as i32 - cell.bytes.len() as i32).ok()?;
        cell.stands_for(detour.map_or(function, |it| it.at), 0);
        match recipe.check {
            Check::Never => {}
            _ if recipe.twin.is_some() => cell.call_twin(recipe),
            _ => cell.go_on(recipe, false)?,
        }
        cell.pad_to(CELL_BYTES).map(|()| cell)
    }

    pub fn original(&self) -> u64 {
        self.address + ORIGINAL as u64
    }

    pub fn entrance(&self) -> u64 {
        self.address + FAST as u64
    }

    /// Where a thread can go on that was stopped at one of the displaced instructions.
    pub fn copy_of(&self, ip: u64) -> Option<u64> {
        self.aliases.iter().find(|it| it.ip == ip).map(|it| it.range.start)
    }

    /// When anybody takes a uprobe off a file, the kernel restores that instruction in every process
    /// where it begins with the byte of a trap. So the jump must not have that byte in such a place.
    fn jump_to(&self, offset: usize, detour: &Detour) -> Option<[u8; JUMP_BYTES]> {
        let distance = (self.address + offset as u64).wrapping_sub(detour.at + JUMP_BYTES as u64);
        let [a, b, c, d] = i32::try_from(distance as i64).ok()?.to_le_bytes();
        let jump = [JUMP, a, b, c, d];
        detour.inner_starts().all(|it| jump[(it - detour.at) as usize] != TRAP).then_some(jump)
    }

    fn here(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    fn pad_to(&mut self, offset: usize) -> Option<()> {
        (self.bytes.len() <= offset).then(|| self.bytes.resize(offset, TRAP))
    }

    /// In the code since the last call, the stack is as at `ip`, with so many bytes more.
    fn stands_for(&mut self, ip: u64, pushed: u64) {
        let start = self.aliases.last().map_or(self.original(), |it| it.range.end);
        self.aliases.push(CodeAlias { range: start..self.here(), ip, pushed });
    }

    fn put(&mut self, opcode: &[u8], operand: impl bytemuck::Pod) {
        self.bytes.extend(opcode);
        self.bytes.extend(bytemuck::bytes_of(&operand));
    }

    /// An instruction that ends with the distance to a place in the cell.
    fn refer(&mut self, opcode: &[u8], offset: usize) {
        self.put(opcode, offset as i32 - (self.bytes.len() + opcode.len() + 4) as i32);
    }

    fn branch_to_slow(&mut self, opcode: u8) {
        // `assemble` refuses a check that is too long for this.
        self.put(&[opcode], (SLOW as i32 - (self.bytes.len() + 2) as i32) as i8);
    }

    fn relocate(&mut self, mut instruction: Instruction) -> Option<()> {
        let mut encoder = Encoder::new(64);
        instruction.as_near_branch();
        encoder.encode(&instruction, self.here()).ok()?;
        self.bytes.extend(encoder.take_buffer());
        self.stands_for(instruction.ip(), 0);
        Some(())
    }

    /// Runs the function, from its `start` or from where its jump is.
    fn go_on(&mut self, recipe: &Recipe, start: bool) -> Option<()> {
        let Some(Detour { lead, displaced, sequel, .. }) = recipe.detour else {
            self.refer(&[0xff, 0x25], FUNCTION); // jmp
            self.stands_for(recipe.function, 0);
            return Some(());
        };
        let lead = lead.filter(|it| start || it.pushed == 0).map(|it| it.instruction);
        lead.iter().chain(displaced).try_for_each(|&it| self.relocate(it))?;
        let mut back = displaced.last()?.next_ip();
        for &instruction in sequel {
            if start || self.bytes.len() > FULL || self.relocate(instruction).is_none() {
                break;
            }
            back = instruction.next_ip();
        }
        let distance = back.wrapping_sub(self.here() + JUMP_BYTES as u64);
        self.put(&[JUMP], i32::try_from(distance as i64).ok()?);
        self.stands_for(back, 0);
        Some(())
    }

    /// Puts the stack back as it was at the function's entry.
    fn undo(&mut self, recipe: &Recipe) {
        if let Some(&Detour { lead: Some(lead), at, .. }) = recipe.detour {
            self.put(&[0x48, 0x8d, 0xa4, 0x24], lead.pushed); // lea rsp, [rsp + pushed]
            self.stands_for(at, 0);
        }
    }

    /// It may change `rax`, `r10`, `r11` and the flags.
    fn check(&mut self, recipe: &Recipe) {
        match recipe.check {
            Check::Never => self.branch_to_slow(JMP),
            Check::Filter => self.filter(recipe),
            Check::Countdown => self.count_down(recipe),
            Check::Both(_) => {
                self.refer(&[0x48, 0x85, 0xff, 0x0f, 0x84], ANEW); // test rdi, rdi; jz
                self.filter(recipe);
                self.count_down(recipe);
            }
        }
    }

    fn filter(&mut self, recipe: &Recipe) {
        self.put(&[0x89, 0xf8, 0xc1, 0xe8], REGION_SHIFT as u8); // mov eax, edi; shr eax
        self.put(&[0x49, 0xbb], recipe.memory + offset_of!(Memory, regions) as u64); // mov r11
        self.put(&[0x41, 0x89, 0xfa, 0x41, 0xc1, 0xea], GRANULE_SHIFT as u8); // mov r10d, edi; shr r10d
        self.bytes.extend([0x41, 0x8b, 0x04, 0xc3, 0x44, 0x0f, 0xa3, 0xd0]); // mov eax, [r11 + rax * 8]; bt eax, r10d
        self.branch_to_slow(JB);
    }

    fn count_down(&mut self, recipe: &Recipe) {
        self.put(&[0x64, 0x69, 0x04, 0x25], [2, SLOT_FACTOR]); // imul eax, fs:[2]
        self.put(&[0x25], SLOT_MASK); // and eax
        self.put(&[0x49, 0xbb], recipe.memory + offset_of!(Memory, slots) as u64); // mov r11
        self.put(&[0x64, 0x4c, 0x8b, 0x14, 0x25], 0u32); // mov r10, fs:[0]
        self.put(&[0x4d, 0x39, 0x54, 0x03], offset_of!(Slot, key) as u8); // cmp [r11 + rax], r10
        self.branch_to_slow(JNE);
        // The carry of the comparison makes an empty block count as one byte.
        let subtract: &[u8] = if recipe.site.counted {
            self.bytes.extend([0x49, 0x89, 0xfa, 0x4c, 0x0f, 0xaf, 0xd6]); // mov r10, rdi; imul r10, rsi
            self.branch_to_slow(JO);
            &[0x49, 0x83, 0xfa, 1, 0x4d, 0x19, 0x54, 0x03] // cmp r10, 1; sbb [r11 + rax], r10
        } else if recipe.site.size == 0 {
            &[0x48, 0x83, 0xff, 1, 0x49, 0x19, 0x7c, 0x03] // cmp rdi, 1; sbb [r11 + rax], rdi
        } else {
            &[0x48, 0x83, 0xfe, 1, 0x49, 0x19, 0x74, 0x03] // cmp rsi, 1; sbb [r11 + rax], rsi
        };
        self.put(subtract, offset_of!(Slot, gap) as u8);
        self.branch_to_slow(JB);
        // A thread that has just lost this slot may have left it below zero.
        self.branch_to_slow(JS);
    }

    /// The function itself may call `malloc`, which would count the block again.
    fn call_twin(&mut self, recipe: &Recipe) {
        self.undo(recipe);
        self.bytes.push(0x57); // push rdi
        self.stands_for(recipe.function, 0);
        self.refer(&[0xff, 0x15], offset_of!(Entry, twin)); // call
        self.bytes.push(0x5f); // pop rdi
        self.stands_for(recipe.function, 8);
        self.refer(&[0x48, 0x85, 0xc0, 0x0f, 0x84], ORIGINAL); // test rax, rax; jz
        self.bytes.push(0xc3); // ret
        self.stands_for(recipe.function, 0);
    }
}
