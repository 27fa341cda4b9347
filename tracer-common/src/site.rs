//! What a probe is told about the place where it sits. It travels in the probe's 64-bit cookie.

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
    /// Not a function's entry but an instruction that leaves one, with the result in `pointer`.
    Return,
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
    /// Holds a factor of the size, if `counted`.
    pub count: Register,
    pub counted: bool,
    /// The function calls no other probed one, so an unsampled call needs no return trap.
    pub leaf: bool,
    /// The function may throw, so an allocator call inside it takes its place.
    pub yields: bool,
    /// The kernel has to single-step the instruction.
    pub stepped: bool,
    /// The allocator's bit number in [`Tally::allocators`](crate::state::Tally::allocators).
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
            yields: false,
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
                | (self.yields as u64) << 22
                | (self.stepped as u64) << 23
                | (process as u64) << 32,
        )
    }
}

/// A packed [`Site`] and the serial of the one process that it is meant for. The kernel's own
/// filter also lets through `vfork` children, and probes of a program that has called `exec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub u64);

impl Cookie {
    /// For a probe that needs to be told nothing else.
    pub const fn of_process(process: u32) -> Self {
        Self((process as u64) << 32)
    }
    /// For a probe on a pool, whose site is at `index` in a table.
    pub const fn of_pool(index: u16, stepped: bool, process: u32) -> Self {
        Self(index as u64 | (stepped as u64) << 23 | (process as u64) << 32)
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
    pub const fn yields(self) -> bool {
        self.0 >> 22 & 1 != 0
    }
    pub const fn stepped(self) -> bool {
        self.0 >> 23 & 1 != 0
    }
    pub const fn process(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Whether the call gives up the block at its `pointer`.
    #[inline(always)]
    pub const fn replaces(self) -> bool {
        !self.is(Op::Alloc) && !self.is(Op::AllocInto)
    }

    /// The block that a call has made, or zero. `stored` reads the word at `pointer`.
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
            yields: true,
            allocator: 9,
            ..Site::new(Op::Resize)
        };
        let cookie = site.cookie(u32::MAX);
        assert!(cookie.is(Op::Resize) && !cookie.is(Op::Realloc));
        assert_eq!((cookie.pointer(), cookie.size(), cookie.count()), (7, 1, 5));
        assert!(cookie.counted() && cookie.yields() && !cookie.leaf() && !cookie.stepped());
        assert_eq!((cookie.allocator(), cookie.process()), (9, u32::MAX));
    }
}
