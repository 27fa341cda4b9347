//! Unwinds one stack frame: from a frame's registers to those of its caller.

use std::sync::Arc;

use framehop::{
    ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder,
    x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64},
};
use tracer_linux::{arch::PAGE_SIZE, binary::FrameTable};

use crate::event::StackCopy;

/// A framehop cache holds 509 rules. A large program has more call sites in use than that, so
/// addresses are spread over several caches.
const CACHES: usize = 16;

/// The code that returns from a signal handler: `mov rax, 15; syscall`, in glibc and in musl.
pub const SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];

/// The registers that unwinding needs: the instruction, stack and frame pointers.
#[derive(Clone, Copy)]
pub struct Frame {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    /// `ip` is where a signal interrupted the code, not a return address.
    pub interrupted: bool,
}

impl Frame {
    /// An address inside the instruction that the frame is executing.
    pub fn address(&self) -> u64 {
        self.ip.wrapping_sub(u64::from(!self.interrupted))
    }
}

/// Reads a word of the stack, and undoes a return probe's replacement of the return address.
fn read_word(stack: &StackCopy, address: u64) -> Option<u64> {
    let bytes = stack.bytes.get(address.checked_sub(stack.base)? as usize..)?;
    let word = u64::from_le_bytes(*bytes.first_chunk()?);
    // A return probe replaces the address with that of the kernel's trampoline, which is
    // page-aligned.
    let replaced = stack.replaced;
    Some(if address == replaced.slot && word.is_multiple_of(PAGE_SIZE) {
        replaced.address
    } else {
        word
    })
}

/// Unwinds by one table of a binary's call frame information. It works with the file's own addresses, so all
/// processes share one instance.
pub struct CfiUnwinder {
    unwinder: UnwinderX86_64<Arc<[u8]>>,
    caches: [Option<CacheX86_64>; CACHES],
}

impl CfiUnwinder {
    pub fn new(cfi: &FrameTable) -> Self {
        let range = |table: &Option<(u64, Arc<[u8]>)>| {
            table.as_ref().map(|(start, bytes)| *start..start.saturating_add(bytes.len() as u64))
        };
        let bytes =
            |table: &Option<(u64, Arc<[u8]>)>| table.as_ref().map(|(_, bytes)| bytes.clone());
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma: range(&cfi.eh_frame),
            eh_frame: bytes(&cfi.eh_frame),
            eh_frame_hdr_svma: range(&cfi.eh_frame_hdr),
            eh_frame_hdr: bytes(&cfi.eh_frame_hdr),
            debug_frame: cfi.debug_frame.clone(),
            ..Default::default()
        };
        let mut unwinder = UnwinderX86_64::new();
        unwinder.add_module(Module::new(String::new(), 0..u64::MAX, 0, sections));
        Self { unwinder, caches: Default::default() }
    }

    /// `address` is [`Frame::address`], translated to the file's address space.
    pub fn caller(&mut self, frame: &Frame, address: u64, stack: &StackCopy) -> Option<Frame> {
        // A target can claim any stack pointer, and framehop's arithmetic on it is not checked.
        (4096..1 << 57).contains(&frame.sp).then_some(())?;
        let cache = self.caches[address as usize % CACHES].get_or_insert_with(CacheX86_64::new);
        let address = match frame.interrupted {
            true => FrameAddress::from_instruction_pointer(address),
            false => FrameAddress::from_return_address(address.wrapping_add(1))?,
        };
        let mut registers = UnwindRegsX86_64::new(frame.ip, frame.sp, frame.fp);
        let mut read = |address| read_word(stack, address).ok_or(());
        let ip = self.unwinder.unwind_frame(address, &mut registers, cache, &mut read).ok()??;
        Some(Frame { ip, sp: registers.sp(), fp: registers.bp(), interrupted: false })
    }
}

/// The frame that a signal interrupted, read from the `ucontext_t` at the stack pointer.
pub fn interrupted_frame(frame: &Frame, stack: &StackCopy) -> Option<Frame> {
    /// The offset of the general registers in `ucontext_t`.
    const REGISTERS: u64 = 40;
    let register =
        |index: i32| read_word(stack, frame.sp.checked_add(REGISTERS + 8 * index as u64)?);
    let (ip, sp, fp) =
        (register(libc::REG_RIP)?, register(libc::REG_RSP)?, register(libc::REG_RBP)?);
    Some(Frame { ip, sp, fp, interrupted: true })
}

/// Finds the caller by assuming that the frame keeps a frame pointer. If the function merely leaves
/// its caller's frame pointer unchanged, one frame is skipped, and that cannot be detected here.
pub fn caller_by_frame_pointer(frame: &Frame, stack: &StackCopy) -> Option<Frame> {
    let sp =
        frame.fp.checked_add(16).filter(|_| frame.fp >= frame.sp && frame.fp.is_multiple_of(8))?;
    Some(Frame {
        ip: read_word(stack, frame.fp + 8)?,
        sp,
        fp: read_word(stack, frame.fp)?,
        interrupted: false,
    })
}
