//! Works out how to undo the first instructions of a function, so that a jump can follow them.
//!
//! A trampoline that is reached from there puts the registers and the stack back as they were at the
//! function's entry, and later runs those instructions again.

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfoFactory, MemoryOperand, OpAccess, OpKind,
    Register::{self, R8, R9, R12, R13, R14, R15, RBP, RBX, RCX, RDI, RDX, RSI, RSP},
};

const ARGUMENTS: [Register; 6] = [RDI, RSI, RDX, RCX, R8, R9];
const CALLEE_SAVED: [Register; 6] = [RBX, RBP, R12, R13, R14, R15];

/// A stack slot that holds the value which a register had at the entry.
#[derive(Clone, Copy)]
struct Saved {
    register: Register,
    /// How far below the stack pointer of the entry it lies.
    depth: u64,
}

/// The effect of the instructions so far.
#[derive(Clone)]
pub struct Prefix {
    pub instructions: Vec<Instruction>,
    /// For each register by its number, the register whose value from the entry it holds.
    holds: [Option<Register>; 16],
    saved: Vec<Saved>,
    /// The registers whose values from the entry matter.
    needed: Vec<Register>,
    /// In the order in which they were first overwritten.
    overwritten: Vec<Register>,
    depth: u64,
}

fn reads(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Write | OpAccess::NoMemAccess)
}

fn writes(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

impl Prefix {
    /// Without `keeps_arguments`, an argument that the function overwrites unread is taken to be unused.
    pub fn new(keeps_arguments: bool) -> Self {
        let arguments = ARGUMENTS.into_iter().filter(|_| keeps_arguments);
        Self {
            instructions: Vec::new(),
            holds: std::array::from_fn(|number| Some(Register::RAX + number as u32)),
            saved: Vec::new(),
            needed: CALLEE_SAVED.into_iter().chain(arguments).collect(),
            overwritten: Vec::new(),
            depth: 0,
        }
    }

    /// Adds the next instruction. Returns `None` if it has an effect that cannot be undone or repeated.
    /// With `ignores_null`, a branch that is taken only if the first argument is null may come first.
    pub fn push(&mut self, instruction: Instruction, ignores_null: bool) -> Option<()> {
        match instruction.code() {
            Code::Push_r64 => {
                self.depth += 8;
                let register = self.holds[instruction.op0_register().number()];
                self.saved.extend(register.map(|register| Saved { register, depth: self.depth }));
            }
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if instruction.op0_register() == RSP => {
                self.depth += u64::from(u16::try_from(instruction.immediate(1)).ok()?);
            }
            Code::Je_rel8_64 | Code::Je_rel32_64
                if ignores_null && self.has_just_tested_first() => {}
            _ if instruction.flow_control() == FlowControl::Next => self.apply(&instruction)?,
            _ => return None,
        }
        self.instructions.push(instruction);
        Some(())
    }

    fn has_just_tested_first(&self) -> bool {
        self.instructions.last().is_some_and(|last| {
            last.code() == Code::Test_rm64_r64
                && last.op0_register() == last.op1_register()
                && self.holds[last.op1_register().number()] == Some(RDI)
        })
    }

    fn apply(&mut self, instruction: &Instruction) -> Option<()> {
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        // It may store only into its own frame, below the registers that it has saved.
        let locals = self.depth - self.saved.iter().map(|it| it.depth).max().unwrap_or(0);
        let mut stores = info.used_memory().iter().filter(|used| writes(used.access()));
        stores
            .all(|store| {
                (store.base(), store.index(), store.access())
                    == (RSP, Register::None, OpAccess::Write)
                    && store.displacement().saturating_add(store.memory_size().size() as u64)
                        <= locals
            })
            .then_some(())?;
        let is_move = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64)
            && instruction.op_kinds().all(|kind| kind == OpKind::Register);
        let copied = is_move.then(|| self.holds[instruction.op1_register().number()]).flatten();
        let used =
            || info.used_registers().iter().map(|it| (it.register().full_register(), it.access()));
        for (register, _) in used().filter(|&(it, access)| reads(access) && ARGUMENTS.contains(&it))
        {
            self.needed.extend(self.holds[register.number()].filter(|&held| held == register));
        }
        for (register, _) in used().filter(|&(_, access)| writes(access)) {
            (register.is_gpr64() && register != RSP).then_some(())?;
            self.holds[register.number()] = copied;
            if !self.overwritten.contains(&register) {
                self.overwritten.push(register);
            }
        }
        Some(())
    }

    /// The instructions that restore the state of the entry, apart from scratch registers and flags.
    pub fn undo(&self) -> Option<Vec<Instruction>> {
        let (mut holds, mut code) = (self.holds, Vec::new());
        let on_stack = |offset: u64| MemoryOperand::with_base_displ(RSP, offset as i64);
        // Arguments come first, since a callee-saved register may hold the only copy of one.
        let needed = self.overwritten.iter().rev().copied().filter(|it| self.needed.contains(it));
        let (arguments, others): (Vec<_>, Vec<_>) = needed.partition(|it| ARGUMENTS.contains(it));
        for register in arguments.into_iter().chain(others) {
            let copy = holds.iter().position(|&held| held == Some(register));
            let restore = match (copy, self.saved.iter().find(|it| it.register == register)) {
                (Some(number), _) => {
                    Instruction::with2(Code::Mov_r64_rm64, register, Register::RAX + number as u32)
                }
                (None, saved) => Instruction::with2(
                    Code::Mov_r64_rm64,
                    register,
                    on_stack(self.depth - saved?.depth),
                ),
            };
            code.push(restore.ok()?);
            holds[register.number()] = Some(register);
        }
        if self.depth > 0 {
            code.push(Instruction::with2(Code::Lea_r64_m, RSP, on_stack(self.depth)).ok()?);
        }
        Some(code)
    }
}
