//! Describes a probed instruction to the eBPF program. The description is packed into the probe's
//! 64-bit cookie.

/// What the probed function does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Frees `pointer`.
    Free,
    /// Returns a new block, or null.
    Alloc,
    /// Stores a new block through `pointer` and returns zero, as `posix_memalign` does.
    AllocInto,
    /// Replaces the block at `pointer`, which survives a failure.
    Realloc,
    /// Replaces the block at `pointer`, which is freed on failure too.
    ReallocOrFree,
    /// Resizes the block at `pointer` in place and returns its size, as `xallocx` does.
    Resize,
    /// A return instruction instead of a function entry. The result is in `pointer`.
    Return,
    /// Returns a copy of a string, or null. Only the copy tells the block's size.
    CopyString,
}

/// An index into the architecture's list of argument and scratch registers.
pub type Register = u8;
/// How many registers a [`Register`] can name.
pub const REGISTERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub op: Op,
    pub pointer: Register,
    pub size: Register,
    /// The register that holds the element count, if `counted` is set.
    pub count: Register,
    pub counted: bool,
    /// The function calls no other probed function, so an unsampled call needs no return trap.
    pub leaf: bool,
    /// The function may throw instead of returning, so a nested allocator call is recorded in its
    /// place.
    pub defers_to_nested_call: bool,
    /// The kernel has to single-step the instruction.
    pub stepped: bool,
    /// The allocator's bit number in
    /// [`ThreadCounters::allocators`](crate::state::ThreadCounters::allocators).
    pub allocator: u8,
}

impl Site {
    pub const fn new(op: Op) -> Self {
        Self {
            op,
            pointer: 0,
            size: 0,
            count: 0,
            counted: false,
            leaf: false,
            defers_to_nested_call: false,
            stepped: false,
            allocator: 0,
        }
    }

    /// The cookie of this site in the process with the given serial.
    pub const fn cookie(self, process: u32) -> Cookie {
        Cookie(
            self.op as u64
                | (self.pointer as u64 & 7) << 4
                | (self.size as u64 & 7) << 8
                | (self.count as u64 & 7) << 12
                | (self.allocator as u64 & 15) << 16
                | (self.counted as u64) << 20
                | (self.leaf as u64) << 21
                | (self.defers_to_nested_call as u64) << 22
                | (self.stepped as u64) << 23
                | (process as u64) << 32,
        )
    }
}

/// A packed [`Site`] and the serial of the process that the probe is for. The serial is needed
/// because the kernel's pid filter also matches `vfork` children, and still matches after `exec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub u64);

impl Cookie {
    /// The cookie of a probe that needs only the process's serial.
    pub const fn of_process(process: u32) -> Self {
        Self((process as u64) << 32)
    }
    /// The cookie of a probe on a pool, whose site is at `index` in the `POOL_SITES` map.
    pub const fn of_pool(index: u16, stepped: bool, process: u32) -> Self {
        Self(index as u64 | (stepped as u64) << 23 | (process as u64) << 32)
    }
    /// Marks the cookie with the number of times that the process's probes have been put back.
    pub const fn in_turn(self, turn: u8) -> Self {
        Self(self.0 | (turn as u64) << 24)
    }
    pub const fn turn(self) -> u8 {
        (self.0 >> 24) as u8
    }
    pub const fn pool_site(self) -> u32 {
        self.0 as u16 as u32
    }
    pub const fn is(self, op: Op) -> bool {
        self.0 & 15 == op as u64
    }
    pub const fn pointer(self) -> usize {
        (self.0 >> 4 & 7) as usize
    }
    pub const fn size(self) -> usize {
        (self.0 >> 8 & 7) as usize
    }
    pub const fn count(self) -> usize {
        (self.0 >> 12 & 7) as usize
    }
    pub const fn allocator(self) -> u64 {
        self.0 >> 16 & 15
    }
    pub const fn counted(self) -> bool {
        self.0 >> 20 & 1 != 0
    }
    pub const fn leaf(self) -> bool {
        self.0 >> 21 & 1 != 0
    }
    pub const fn defers_to_nested_call(self) -> bool {
        self.0 >> 22 & 1 != 0
    }
    pub const fn stepped(self) -> bool {
        self.0 >> 23 & 1 != 0
    }
    pub const fn process(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Whether the call may free the block at its `pointer` argument.
    #[inline(always)]
    pub const fn replaces(self) -> bool {
        !self.is(Op::Alloc) && !self.is(Op::AllocInto) && !self.is(Op::CopyString)
    }

    /// The address of the block that a call allocated, or zero. `stored` reads the word at
    /// `pointer`.
    #[inline(always)]
    pub fn block(self, result: u64, pointer: u64, size: u64, stored: impl FnOnce() -> u64) -> u64 {
        if self.is(Op::AllocInto) {
            if result as u32 == 0 { stored() } else { 0 }
        } else if self.is(Op::Resize) {
            if result >= size { pointer } else { 0 }
        } else {
            result
        }
    }

    /// Whether a call that [replaces](Self::replaces) a block has freed the old one.
    #[inline(always)]
    pub const fn has_freed(self, block: u64, size: u64) -> bool {
        block != 0 || size == 0 || self.is(Op::ReallocOrFree)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cookie_gives_back_each_field() {
        let site = Site {
            pointer: 7,
            size: 1,
            count: 5,
            counted: true,
            defers_to_nested_call: true,
            allocator: 9,
            ..Site::new(Op::Resize)
        };
        let cookie = site.cookie(u32::MAX);
        assert!(cookie.is(Op::Resize) && !cookie.is(Op::Realloc));
        assert_eq!((cookie.pointer(), cookie.size(), cookie.count()), (7, 1, 5));
        assert!(
            cookie.counted()
                && cookie.defers_to_nested_call()
                && !cookie.leaf()
                && !cookie.stepped()
        );
        assert_eq!((cookie.allocator(), cookie.process()), (9, u32::MAX));
    }
}
