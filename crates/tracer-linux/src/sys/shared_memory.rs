//! Files in memory that a target maps too, and futexes in them.

use std::{
    fs::File,
    io,
    marker::PhantomData,
    ops::Deref,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64},
    time::Duration,
};

use nix::{
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};
use tracer_common::shm::{Doorbell, Header, Ring, sites::Sites};

/// # Safety
/// The type must consist of atomic integers, so that any bytes are valid and may change at any time.
pub unsafe trait Shareable: Sync {}
// SAFETY: each of these consists of atomic integers and padding.
unsafe impl Shareable for Header {}
// SAFETY: as above.
unsafe impl Shareable for Ring {}
// SAFETY: as above.
unsafe impl Shareable for Doorbell {}
// SAFETY: as above.
unsafe impl Shareable for Sites {}
// SAFETY: as above.
unsafe impl Shareable for () {}

/// A file whose size is sealed, so that a target cannot make our reads of it fault.
pub struct SharedFile {
    pub file: File,
    len: u64,
}

impl SharedFile {
    /// `contents` fills the start of the file. The rest takes no memory until it is used.
    pub fn new(name: &str, len: u64, contents: &[u8]) -> io::Result<Self> {
        let file =
            File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        Self::adopt(file, len, contents)
    }

    /// The same, for an empty memfd that a target has made.
    pub fn adopt(file: File, len: u64, contents: &[u8]) -> io::Result<Self> {
        file.set_len(len)?;
        file.write_all_at(contents, 0)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
        match file.metadata()?.len() == len {
            true => Ok(Self { file, len }),
            false => Err(io::Error::other("its size has been changed")),
        }
    }

    /// From now on only the existing mappings can change the file.
    pub fn forbid_writing(&self) -> io::Result<()> {
        Ok(fcntl(&self.file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_FUTURE_WRITE)).map(drop)?)
    }

    /// Maps `len` bytes that begin with a `T`.
    pub fn map<T: Shareable>(&self, offset: u64, len: u64) -> io::Result<Shared<T>> {
        if len < size_of::<T>() as u64 || offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let (len, access) = (len as usize, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a mapping without a fixed address replaces nothing.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                self.file.as_raw_fd(),
                offset as i64,
            )
        };
        let start = NonNull::new(start).filter(|_| start != libc::MAP_FAILED);
        Ok(Shared { start: start.ok_or_else(io::Error::last_os_error)?, len, content: PhantomData })
    }

    /// Gives the memory of a part back.
    pub fn discard(&self, offset: u64, len: u64) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.file, mode, offset as i64, len as i64);
    }

    /// The bytes of memory that the file takes.
    pub fn resident(&self) -> u64 {
        self.file.metadata().map_or(0, |it| std::os::unix::fs::MetadataExt::blocks(&it) * 512)
    }
}

/// A mapping of a [`SharedFile`].
pub struct Shared<T> {
    start: NonNull<libc::c_void>,
    len: usize,
    content: PhantomData<T>,
}

// SAFETY: the memory is reached only through atomics.
unsafe impl<T: Shareable> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Shared<T> {}

impl<T: Shareable> Shared<T> {
    /// The words behind the `T`.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: they lie within the mapping, and the size of a `T` is a multiple of eight.
        unsafe {
            let first = self.start.cast::<T>().add(1).cast::<AtomicU64>();
            std::slice::from_raw_parts(first.as_ptr(), (self.len - size_of::<T>()) / 8)
        }
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned to a page and large enough, and any bytes are a valid `T`.
        unsafe { self.start.cast().as_ref() }
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives it.
        unsafe { libc::munmap(self.start.as_ptr(), self.len) };
    }
}

/// Sleeps while `word` holds `value`, at most for `timeout`.
pub fn futex_wait(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout = nix::sys::time::TimeSpec::from(timeout);
    // SAFETY: the call reads the word and the timeout.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, timeout.as_ref())
    };
}

pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the call only uses the address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
