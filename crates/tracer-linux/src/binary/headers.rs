//! Gives the object crate a file's headers, of which it reads no more than an honest file has.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::FileExt,
};

use object::{ReadCache, ReadRef};

const MAX_BYTES: u64 = 16 << 20;
/// What the cache keeps for a read, however short.
const BYTES_A_READ: u64 = 64;
/// As in the cache.
const LONGEST_NAME: u64 = 4096;

/// A reader with a position of its own, since threads share the file.
struct Cursor<'a>(&'a File, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&read| self.1 += read as u64)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.1 = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(step) => self.0.metadata()?.len().saturating_add_signed(step),
            SeekFrom::Current(step) => self.1.saturating_add_signed(step),
        };
        Ok(self.1)
    }
}

pub struct Headers<'a> {
    cache: ReadCache<Cursor<'a>>,
    left: Cell<u64>,
}

impl<'a> Headers<'a> {
    pub fn of(file: &'a File) -> Self {
        Self { cache: ReadCache::new(Cursor(file, 0)), left: MAX_BYTES.into() }
    }

    fn spend(&self, bytes: u64) -> Result<(), ()> {
        let left = self.left.get().checked_sub(bytes.saturating_add(BYTES_A_READ)).ok_or(())?;
        self.left.set(left);
        Ok(())
    }
}

impl<'a> ReadRef<'a> for &'a Headers<'_> {
    fn len(self) -> Result<u64, ()> {
        (&self.cache).len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.spend(size).and_then(|()| (&self.cache).read_bytes_at(offset, size))
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.spend(0)?;
        let name = (&self.cache).read_bytes_at_until(range, delimiter);
        self.spend(name.map_or(LONGEST_NAME, |it| it.len() as u64)).and(name)
    }
}
