//! Everything in the gate that depends on the CPU. Each architecture's folder defines the same names.

mod directory;
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod native;

pub use self::native::*;

/// A hooked call's return address is saved this far below its caller's stack pointer.
pub const RETURN_ADDRESS_BYTES: u64 = 8;

/// The registers of a frame that a walk needs.
#[derive(Clone, Copy)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    /// Where `ip` is saved.
    pub slot: ReturnSlot,
}

impl Registers {
    /// The caller of a hooked function.
    #[inline(always)]
    pub fn of_call(ip: u64, sp: u64, fp: u64) -> Self {
        Self { ip, sp, fp, slot: ReturnSlot::at(sp - RETURN_ADDRESS_BYTES) }
    }
}

impl Call {
    /// How much of the stack a pool's function is taken to have its arguments in.
    pub const MAX_STACK_ARGUMENT_BYTES: u64 = 256;

    /// Calls the unpatched function, and returns both registers of its result.
    ///
    /// # Safety
    /// The function must take at most six arguments, all of them integers.
    #[inline(always)]
    pub unsafe fn forward(&self) -> [u64; 2] {
        #[repr(C)]
        struct Pair(u64, u64);
        type Function = extern "C" fn(u64, u64, u64, u64, u64, u64) -> Pair;
        // SAFETY: the caller guarantees the function's signature.
        let function = unsafe { core::mem::transmute::<u64, Function>(self.hook.original) };
        let at = |index| self.argument(index);
        let Pair(first, second) = function(at(0), at(1), at(2), at(3), at(4), at(5));
        [first, second]
    }
}

impl ExitCall {
    /// The caller's stack pointer, and the registers in which it can still have a pointer.
    pub fn roots(&self) -> Roots {
        let sp = &raw const *self as u64 + size_of::<Self>() as u64;
        core::array::from_fn(|index| {
            self.callee_saved.get(index.wrapping_sub(1)).map_or(sp, |&it| it)
        })
    }
}

pub type Roots = [u64; 1 + tracer_common::arch::CALLEE_SAVED_REGISTERS];
