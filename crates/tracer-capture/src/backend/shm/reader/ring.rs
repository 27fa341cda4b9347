//! Reads the records of one ring, whose contents the target may have filled with anything.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, SeqCst},
};

use tracer_common::shm::{
    MAX_RING_BYTES, MIN_RING_BYTES, Ring,
    record::{Head, kind},
};
use tracer_linux::{
    arch::page_size,
    sys::shared_memory::{Shared, SharedFile, futex_wake},
};

/// The process's file does not hold what a gate writes.
#[derive(Debug)]
pub struct Corrupt;

pub struct RingReader {
    ring: Shared<Ring>,
    /// Its place in the file.
    pub offset: u64,
    pub bytes: u64,
    /// In words. `head` is the writer's position when it was last looked at.
    tail: usize,
    head: usize,
}

/// A record in a ring. The target can change its words at any time, so each is read only once.
pub struct Record<'a> {
    pub head: Head,
    pub stamp: u64,
    pub body: &'a [AtomicU64],
}

impl<'a> Record<'a> {
    /// Takes the next `N` words of the body.
    #[inline]
    pub fn take<const N: usize>(&mut self) -> Result<[u64; N], Corrupt> {
        let (words, rest) = self.body.split_first_chunk::<N>().ok_or(Corrupt)?;
        self.body = rest;
        Ok(std::array::from_fn(|index| words[index].load(Relaxed)))
    }

    #[inline]
    pub fn take_many(&mut self, count: usize) -> Result<&'a [AtomicU64], Corrupt> {
        self.body.split_off(..count).ok_or(Corrupt)
    }
}

impl RingReader {
    /// Maps the ring that begins at `offset`, and must end by `end`.
    pub fn open(file: &SharedFile, offset: u64, end: u64) -> Result<Self, Corrupt> {
        let mut size = [0; 8];
        std::os::unix::fs::FileExt::read_exact_at(&file.file, &mut size, offset)
            .map_err(|_| Corrupt)?;
        let bytes = u64::from_ne_bytes(size);
        let is_valid =
            (MIN_RING_BYTES..=MAX_RING_BYTES).contains(&bytes) && bytes.is_multiple_of(page_size());
        if !is_valid || bytes > end - offset {
            return Err(Corrupt);
        }
        Ok(Self {
            ring: file.map(offset, bytes).map_err(|_| Corrupt)?,
            offset,
            bytes,
            tail: 0,
            head: 0,
        })
    }

    /// Looks at how far the writer has come. Records behind that are left for the next time.
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        self.head = self.ring.head.load(Acquire) as usize;
        if self.head > self.ring.words().len() { Err(Corrupt) } else { Ok(()) }
    }

    /// The next record, which stays the next until it is consumed.
    #[inline]
    pub fn peek(&mut self) -> Result<Option<Record<'_>>, Corrupt> {
        let words = self.ring.words();
        loop {
            if self.tail == self.head {
                return Ok(None);
            }
            let end = if self.tail < self.head { self.head } else { words.len() };
            let rest = words.get(self.tail..end).ok_or(Corrupt)?;
            let head = Head(rest.first().ok_or(Corrupt)?.load(Relaxed));
            if head.kind() == kind::WRAP && self.tail > self.head {
                self.tail = 0;
                continue;
            }
            let Some([_, stamp, body @ ..]) = rest.get(..head.words()) else { return Err(Corrupt) };
            return Ok(Some(Record { head, stamp: stamp.load(Relaxed), body }));
        }
    }

    #[inline]
    pub fn consume(&mut self, head: Head) {
        self.tail += head.words();
    }

    /// Gives the consumed records' room back to the writer.
    pub fn release(&self) {
        let tail = &self.ring.tail;
        if tail.position.swap(self.tail as u32, SeqCst) != self.tail as u32
            && tail.has_waiter.load(SeqCst) != 0
            && tail.has_waiter.swap(0, SeqCst) != 0
        {
            futex_wake(&tail.position);
        }
    }
}
