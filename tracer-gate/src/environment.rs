//! Adds the gate's two variables to the environment of an `exec`, and takes them out again in the new
//! program. [`DESCRIPTORS_VARIABLE`] describes them.

use core::ffi::CStr;

use tracer_common::shm::socket::{
    DESCRIPTORS_VARIABLE, PATH_INFIX, PATH_PREFIX, PRELOAD_VARIABLE, SAVED_PREFIX,
};

/// Room for our own text, with its numbers.
const OWN_TEXT_BYTES: usize = 160;
const AT_IGNORE: usize = 1;

/// A null-terminated array of strings, as `envp` is.
#[derive(Clone, Copy)]
pub struct Environment(pub *mut *mut u8);

/// # Safety
/// `text` must point to a string that ends with a NUL and stays as it is.
pub unsafe fn bytes_of<'a>(text: *const u8) -> &'a [u8] {
    // SAFETY: the caller guarantees it.
    unsafe { CStr::from_ptr(text.cast()) }.to_bytes()
}

/// Writes text into a buffer that is known to be large enough.
pub struct Text(pub *mut u8);

impl Text {
    /// # Safety
    /// The buffer must have room.
    unsafe fn push(&mut self, bytes: &[u8]) -> &mut Self {
        // SAFETY: the caller guarantees it.
        unsafe {
            self.0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.0 = self.0.add(bytes.len());
        }
        self
    }

    /// # Safety
    /// The buffer must have room for ten digits.
    unsafe fn number(&mut self, number: u32) -> &mut Self {
        // SAFETY: the caller guarantees it.
        unsafe {
            if number >= 10 {
                self.number(number / 10);
            }
            self.push(&[b'0' + (number % 10) as u8])
        }
    }

    /// Writes the path by which this process's descriptor can be opened, and a NUL.
    ///
    /// # Safety
    /// The buffer must have room for 40 bytes.
    pub unsafe fn library_path(&mut self, pid: u32, library: u32) -> &mut Self {
        // SAFETY: the caller guarantees it.
        unsafe { self.push(PATH_PREFIX).number(pid).push(PATH_INFIX).number(library).push(&[0]) }
    }
}

/// Every method needs the array and its strings to be valid, as `execve` does.
impl Environment {
    pub unsafe fn len(self) -> usize {
        // SAFETY: the array ends with a null pointer.
        (0..)
            .take_while(|&index| !self.0.is_null() && !unsafe { *self.0.add(index) }.is_null())
            .count()
    }

    unsafe fn entry<'a>(self, index: usize) -> &'a [u8] {
        // SAFETY: the callers stay below `len`.
        unsafe { bytes_of(*self.0.add(index)) }
    }

    /// The loader uses the last of several entries with one name.
    unsafe fn position(self, variable: &[u8], among: usize) -> Option<usize> {
        // SAFETY: the callers give at most `len`.
        (0..among).rfind(|&index| unsafe { self.entry(index) }.starts_with(variable))
    }

    /// Whether it is on its way to a gate already, as when another tracer runs under this one.
    pub unsafe fn has_gate(self) -> bool {
        // SAFETY: the caller guarantees the array.
        unsafe { self.position(DESCRIPTORS_VARIABLE, self.len()) }.is_some()
    }

    /// The size of the buffer that [`Self::with_gate`] needs.
    pub unsafe fn bytes_with_gate(self) -> usize {
        // SAFETY: the caller guarantees the array.
        unsafe {
            let preload = self.position(PRELOAD_VARIABLE, self.len());
            8 * (self.len() + 3) + OWN_TEXT_BYTES + preload.map_or(0, |at| 2 * self.entry(at).len())
        }
    }

    /// Builds, in `buffer`, a copy that has the loader preload the gate from the descriptor `library`.
    pub unsafe fn with_gate(self, buffer: *mut u8, pid: u32, library: u32, socket: u32) -> Self {
        // SAFETY: the caller guarantees the array, and a buffer of `bytes_with_gate`.
        unsafe {
            let (len, copy) = (self.len(), buffer.cast::<*mut u8>());
            (0..len).for_each(|index| *copy.add(index) = *self.0.add(index));
            *copy.add(len + 2) = core::ptr::null_mut();
            let mut text = Text(copy.add(len + 3).cast());
            *copy.add(len) = text.0;
            text.push(DESCRIPTORS_VARIABLE).number(library).push(b",").number(socket).push(&[0]);
            *copy.add(len + 1) = text.0;
            match self.position(PRELOAD_VARIABLE, len) {
                None => text.push(PRELOAD_VARIABLE),
                Some(own) => {
                    *copy.add(own) = text.push(&[SAVED_PREFIX]).push(self.entry(own)).push(&[0]).0;
                    text.push(self.entry(own)).push(b":")
                }
            }
            .library_path(pid, library);
            Self(copy)
        }
    }

    /// Restores the environment on a new program's stack. Returns the descriptors of the library and
    /// of the socket, or `None` if it does not end with our entries.
    pub unsafe fn remove_gate(self) -> Option<[i64; 2]> {
        // SAFETY: the caller guarantees the array, and the strings on the stack can be written.
        unsafe {
            let first = self.len().checked_sub(2)?;
            let numbers = self.entry(first).strip_prefix(DESCRIPTORS_VARIABLE)?;
            let mut numbers = numbers.split(|&byte| byte == b',').map(|digits| {
                digits.iter().fold(0i64, |sum, &digit| sum.wrapping_mul(10) + i64::from(digit % 16))
            });
            let descriptors = [numbers.next()?, numbers.next()?];
            let erase = |index| (*self.0.add(index)).write_bytes(0, self.entry(index).len());
            if let Some(own) = self.entry(first + 1).strip_prefix(&[SAVED_PREFIX]) {
                let combined = self.position(PRELOAD_VARIABLE, first)?;
                let added = self.entry(combined).len().checked_sub(own.len())?;
                (*self.0.add(combined)).add(own.len()).write_bytes(0, added);
            }
            erase(first);
            erase(first + 1);
            // Some runtimes look for the auxiliary vector right behind the environment. The two words
            // that have come free become an entry of that vector which is ignored.
            self.0.add(first).cast::<[usize; 3]>().write([0, AT_IGNORE, 0]);
            Some(descriptors)
        }
    }

    /// Where the kernel put the argument count, which is the top of the main thread's frames. The array
    /// must be the one on the stack, which the arguments precede.
    pub unsafe fn stack_top(self) -> u64 {
        let words = self.0.cast::<usize>();
        // SAFETY: the search ends at the count, since no argument's address is as small as its number.
        let count = (0..).find(|&count| unsafe { *words.sub(count + 2) } == count).unwrap_or(0);
        words.wrapping_sub(count + 2) as u64
    }
}
