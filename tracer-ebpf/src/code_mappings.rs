//! Reports mappings of executable files, so that each frame is symbolized from the file that was
//! mapped when its stack was captured.

use aya_ebpf::helpers::generated as helper;
use tracer_common::{
    event::{FileMap, PATH_COMPONENT, PATH_STARTS, Range, flag, kind},
    state::{Counter, Thread},
};

use crate::{
    arch::Syscall,
    kernel::{Task, read},
    maps::{EVENTS, HOLDS, config, count},
    ring::{WAKE, header},
};

const SIGURG: u32 = 23;
const SIGWINCH: u32 = 28;
const MAX_PATH_STEPS: usize = 40;

#[inline(never)]
pub fn report_file(thread: &Thread, call: Syscall, start: u64) {
    let task = Task::current();
    let flags = if task.held() && stop_for_tracer(task) { flag::HELD } else { 0 };
    let table: u64 = read(read(task.0, config!(offsets.task_files)), config!(offsets.files_table));
    let files: u64 = read(table, config!(offsets.table_files));
    let file: u64 = read(files, (call.argument(4) as u32).wrapping_mul(8));
    let inode: u64 = read(file, config!(offsets.file_inode));

    let Some(mut entry) = EVENTS.reserve::<FileMap>(0) else {
        return count(Counter::LostLifecycle);
    };
    // SAFETY: the record is plain integers, and ring memory is never uninitialised.
    let event = unsafe { entry.assume_init_mut() };
    let header = header(kind::MAP, flags, thread.serial);
    event.range =
        Range { header, process: thread.process, pid: thread.pid, start, len: call.argument(1) };
    event.offset = call.argument(5);
    event.inode = read(inode, config!(offsets.inode_number));
    event.device = read(read(inode, config!(offsets.inode_super)), config!(offsets.super_device));
    write_path(file, event);
    entry.submit(WAKE);
}

/// Stops the thread with a signal, so that the tracer, its ptracer, can probe any allocator in the
/// new file before the file's code runs.
///
/// Both signals are ignored by default. Unlike a breakpoint or SIGSTOP, they do no harm if the
/// tracer dies.
#[inline(always)]
fn stop_for_tracer(task: Task) -> bool {
    let blocked: u64 = read(task.0, config!(offsets.task_blocked));
    let unblocked = |signal: u32| blocked >> (signal - 1) & 1 == 0;
    let signal = if unblocked(SIGURG) { SIGURG } else { SIGWINCH };
    let tid = task.tid();
    if !unblocked(signal) || HOLDS.insert(tid, signal, 0).is_err() {
        return false;
    }
    // SAFETY: the helper takes no pointers.
    let sent = unsafe { helper::bpf_send_signal_thread(signal) } == 0;
    if !sent {
        let _ = HOLDS.remove(tid);
    }
    sent
}

/// Writes the file's path by walking its dentries up to the root, across mounts. The loader needs
/// the path if the file is unmapped before the loader can open it through `/proc`.
#[inline(always)]
fn write_path(file: u64, event: &mut FileMap) {
    let vfsmount_offset = u64::from(config!(offsets.mount_inner));
    let mut dentry: u64 = read(file, config!(offsets.file_dentry));
    let mut mount = read::<u64>(file, config!(offsets.file_mount)).wrapping_sub(vfsmount_offset);
    event.path_len = 0;
    for _ in 0..MAX_PATH_STEPS {
        if dentry == read(mount, config!(offsets.mount_root)) {
            let parent: u64 = read(mount, config!(offsets.mount_parent));
            if parent == mount {
                return;
            }
            dentry = read(mount, config!(offsets.mount_point));
            mount = parent;
            continue;
        }
        // Reading the length back from the record hides its value from the verifier, which would
        // otherwise verify the loop once for each range that the length could have.
        // SAFETY: the pointer comes from a reference.
        let position = unsafe { core::ptr::read_volatile(&event.path_len) } as usize;
        if position >= PATH_STARTS {
            return;
        }
        let name: u64 = read(dentry, config!(offsets.dentry_name));
        // SAFETY: a whole component fits after any start below `PATH_STARTS`.
        let written = unsafe {
            let target = event.path.as_mut_ptr().add(position).cast();
            helper::bpf_probe_read_kernel_str(target, PATH_COMPONENT as u32, name as *const _)
        };
        let parent: u64 = read(dentry, config!(offsets.dentry_parent));
        if written <= 0 {
            return;
        }
        event.path_len = position as u32 + written as u32;
        if parent == dentry {
            return;
        }
        dentry = parent;
    }
}
