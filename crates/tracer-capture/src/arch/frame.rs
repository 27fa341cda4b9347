//! Unwinds one stack frame: from a frame's registers to those of its caller.

use tracer_common::arch::FrameLayout;
use tracer_linux::arch::{MIN_PAGE_SIZE, code_address};

use super::native::unwind::{SAVED_BY_TRAMPOLINE, SIGNAL_FRAME};
use crate::event::{CodeAlias, StackCopy};

/// Two addresses that are further apart are taken to be in different functions.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;

/// The registers that unwinding needs.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register of an interrupted frame, or zero.
    pub link: u64,
    /// `ip` is where a signal interrupted the code, not a return address.
    pub interrupted: bool,
    /// It was found by the frame pointer of a function that has no unwind entry.
    pub follows_guess: bool,
}

/// The offsets from the stack pointer at which a frame's registers are saved.
pub struct SavedAt {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    pub link: Option<u64>,
}

fn read_word(stack: &StackCopy, address: u64) -> Option<u64> {
    let bytes = stack.bytes.get(address.checked_sub(stack.base)? as usize..)?;
    Some(u64::from_le_bytes(*bytes.first_chunk()?))
}

impl Frame {
    pub fn innermost(&StackCopy { ip, sp, fp, link, interrupted, .. }: &StackCopy) -> Self {
        Self { ip, sp, fp, link, interrupted, follows_guess: false }
    }

    /// An address inside the instruction that the frame is executing.
    pub fn address(&self) -> u64 {
        self.ip.wrapping_sub(u64::from(!self.interrupted))
    }

    fn above(&self, stack: &StackCopy, offset: u64) -> Option<u64> {
        read_word(stack, self.sp.checked_add(offset)?)
    }

    pub fn caller(&self, layout: FrameLayout, stack: &StackCopy) -> Option<Self> {
        let layout = if self.follows_guess { layout.after_guess()? } else { layout };
        let base = if layout.is_from_frame_pointer { self.fp } else { self.sp };
        let sp = base.checked_add(layout.bytes).filter(|_| base >= self.sp)?;
        // In an epilogue, the table may still name a slot that has been popped.
        let register = |saved_at, value| match sp.checked_sub(saved_at)? {
            slot if saved_at == 0 || slot < self.sp => Some(value),
            slot => read_word(stack, slot),
        };
        let mut ip = code_address(register(layout.return_at, self.link)?);
        // A return probe replaces the address with that of the kernel's trampoline, which is page-aligned.
        if sp == stack.replaced.caller_sp && ip.is_multiple_of(MIN_PAGE_SIZE) {
            ip = stack.replaced.address;
        }
        let fp = register(layout.frame_pointer_at, self.fp)?;
        (sp > self.sp || self.interrupted).then_some(Self { ip, sp, fp, ..Self::default() })
    }

    /// Finds the caller by assuming that the frame keeps a frame pointer. If the function merely leaves
    /// its caller's frame pointer unchanged, one frame is skipped unless a link register shows that.
    pub fn guessed_caller(&self, stack: &StackCopy) -> Option<Self> {
        let caller = self.caller(FrameLayout::GUESSED, stack).filter(|_| self.fp.is_multiple_of(8));
        // A function that has made a call has its own address in the link register. One that has saved
        // the register has the same address in its frame. Any other is a leaf, as most of the vDSO is.
        let link = code_address(self.link);
        let is_leaf = self.interrupted
            && link != 0
            && link.abs_diff(self.ip) > MAX_FUNCTION_BYTES
            && caller.is_none_or(|it| it.ip != link);
        let caller = if is_leaf {
            Self { ip: link, sp: self.sp, fp: self.fp, ..Self::default() }
        } else {
            caller?
        };
        Some(Self { follows_guess: true, ..caller })
    }

    /// For the frame that returns from a signal handler: the frame that the signal interrupted.
    pub fn before_signal(&self, stack: &StackCopy) -> Option<Self> {
        let (read, SavedAt { ip, sp, fp, link }) =
            (|offset| self.above(stack, offset), SIGNAL_FRAME);
        let link = link.map_or(Some(0), read)?;
        Some(Self {
            ip: read(ip)?,
            sp: read(sp)?,
            fp: read(fp)?,
            link,
            interrupted: true,
            follows_guess: false,
        })
    }

    /// For a frame in a trampoline: the frame of the instruction that the trampoline stands in for.
    pub fn behind(&self, alias: &CodeAlias, stack: &StackCopy) -> Self {
        let saved = SAVED_BY_TRAMPOLINE.filter(|_| alias.pushed != 0);
        let [fp, link] = saved
            .map_or([self.fp, self.link], |at| at.map(|at| self.above(stack, at).unwrap_or(0)));
        Self {
            ip: alias.ip,
            sp: self.sp.wrapping_add(alias.pushed),
            fp,
            link,
            interrupted: true,
            ..*self
        }
    }
}
