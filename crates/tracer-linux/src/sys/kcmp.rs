//! Compares the kernel resources of two processes.

/// Whether two processes run in one address space, as a `vfork` child and its parent do. False if the
/// kernel will not say.
pub fn share_memory(first: u32, second: u32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: the call takes numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_VM, 0, 0) == 0 }
}
