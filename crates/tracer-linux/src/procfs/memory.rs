//! The contents of a process's memory.

use std::{fs::File, io, os::unix::fs::FileExt};

use bytemuck::Pod;

/// An open `/proc/TASK/mem`. It is bound to one address space, so every access fails after an
/// `exec`.
pub struct Memory(File);

impl Memory {
    /// Opens for reading and writing. A write to code succeeds too, and makes a private copy of the
    /// page.
    pub fn open(task: u32) -> io::Result<Self> {
        File::options().read(true).write(true).open(format!("/proc/{task}/mem")).map(Self)
    }

    pub fn open_to_read(task: u32) -> io::Result<Self> {
        File::open(format!("/proc/{task}/mem")).map(Self)
    }

    pub fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    /// Returns how many bytes could be read.
    pub fn read_into(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.0.read_at(buffer, address).unwrap_or(0)
    }

    /// Whether the process has exited or called `exec` since this was opened. A read then returns
    /// nothing, where otherwise it gives a byte or an error.
    pub fn is_gone(&self) -> bool {
        self.0.read_at(&mut [0], 0).is_ok_and(|count| count == 0)
    }

    /// Takes a lock that lasts while this is open. Returns false if somebody else has it.
    pub fn try_lock(&self) -> bool {
        !matches!(self.0.try_lock(), Err(std::fs::TryLockError::WouldBlock))
    }

    pub fn unlock(&self) {
        drop(self.0.unlock());
    }

    pub fn get<T: Pod>(&self, address: u64) -> io::Result<T> {
        Ok(bytemuck::pod_read_unaligned(&self.read(address, size_of::<T>())?))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }

    pub fn set(&self, address: u64, value: impl Pod) -> io::Result<()> {
        self.write(address, bytemuck::bytes_of(&value))
    }
}
