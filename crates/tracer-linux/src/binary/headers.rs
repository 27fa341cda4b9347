//! A reader of ELF headers for the object crate, with a limit on the total bytes that it reads.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::FileExt,
};

use object::{ReadCache, ReadRef};

const MAX_BYTES: u64 = 16 << 20;
/// The memory that `ReadCache` uses for each read, however short.
const OVERHEAD_PER_READ: u64 = 64;
/// `ReadCache` reads at most this much in search of the end of a string.
const MAX_NAME_LEN: u64 = 4096;

/// A reader with a position of its own, since threads share the file.
struct Cursor<'a> {
    file: &'a File,
    position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.position).inspect(|&read| self.position += read as u64)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(step) => self.file.metadata()?.len().saturating_add_signed(step),
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
        };
        Ok(self.position)
    }
}

pub struct Headers<'a> {
    cache: ReadCache<Cursor<'a>>,
    left: Cell<u64>,
}

impl<'a> Headers<'a> {
    pub fn of(file: &'a File) -> Self {
        Self { cache: ReadCache::new(Cursor { file, position: 0 }), left: MAX_BYTES.into() }
    }

    fn spend(&self, bytes: u64) -> Result<(), ()> {
        let left = self.left.get().checked_sub(bytes.saturating_add(OVERHEAD_PER_READ)).ok_or(())?;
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
        self.spend(name.map_or(MAX_NAME_LEN, |name| name.len() as u64)).and(name)
    }
}
