//! Child processes, and the priority and time of our own threads.

use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, RawFd},
        unix::ffi::OsStrExt,
    },
    time::Duration,
};

use nix::{
    fcntl::OFlag,
    sys::signal::SigSet,
    time::{ClockId, clock_gettime},
    unistd::pipe2,
};
use seccompiler::SeccompAction::{Allow, KillProcess};

use super::{check, seccomp::Filter};
use crate::arch::ProbeTestCode;

/// Gives the calling thread the highest nice priority, so that it keeps up with any number of
/// target threads. New threads inherit the priority. Without the privilege nothing changes, and any
/// lost events are counted as usual.
pub fn raise_priority() {
    // SAFETY: the call takes numbers. On Linux it applies to one thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
}

/// Lets the targets go first on a machine whose CPUs are all busy. It applies to the calling thread, and
/// to the threads and processes that this starts. A much lower priority would keep a target waiting for
/// the lock that reading its memory takes.
pub fn lower_priority() {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        // SAFETY: the call takes numbers.
        sched_nice: (unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) } + 6).min(19),
        sched_priority: 0,
        // From Linux 6.12 this is the time slice, for which a thread that wakes up has to wait.
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call reads the attributes.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// Gives the free memory of our own heap back to the kernel. glibc keeps what one thread has freed
/// for that thread, where another cannot use it.
pub fn trim_own_heap() {
    // SAFETY: the call takes a number.
    unsafe { libc::malloc_trim(0) };
}

/// Gives real-time priority to a thread that others wait for, so that the threads it wakes cannot
/// preempt it.
pub fn use_realtime_priority() {
    raise_priority();
    // SAFETY: the call reads its argument.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 })
    };
}

/// The CPU time that the calling thread has used.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

/// A forked child that is blocked until it is released. If we die first, it exits without running.
pub struct PausedChild {
    pub pid: u32,
    release: File,
    failure: File,
}

impl PausedChild {
    /// # Safety
    /// `work` runs in a fork of a threaded process, so it may make only async-signal-safe calls.
    /// It returns only if it has failed, with the cause in `errno`.
    unsafe fn fork(work: impl FnOnce()) -> io::Result<Self> {
        let (wait, release) = pipe2(OFlag::O_CLOEXEC)?;
        let (failure, report) = pipe2(OFlag::O_CLOEXEC)?;
        // SAFETY: the child makes plain system calls, runs `work`, and never returns.
        unsafe {
            let pid = check(libc::fork())?;
            if pid != 0 {
                return Ok(Self {
                    pid: pid as u32,
                    release: release.into(),
                    failure: failure.into(),
                });
            }
            libc::close(release.as_raw_fd());
            if libc::read(wait.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1) == 1 {
                work();
                libc::write(report.as_raw_fd(), libc::__errno_location().cast(), size_of::<i32>());
            }
            libc::_exit(127)
        }
    }

    pub fn release(&mut self) -> io::Result<()> {
        self.release.write_all(&[1])
    }

    /// Why the child could not start its program. This blocks until the child has called `exec` or
    /// ended.
    pub fn failure(&mut self) -> Option<io::Error> {
        let mut errno = [0; size_of::<i32>()];
        self.failure.read_exact(&mut errno).ok()?;
        Some(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)))
    }
}

/// The user that a command runs as.
#[derive(Clone)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// Each as `KEY=VALUE`.
    pub environment: Vec<CString>,
}

impl User {
    /// Switches the calling thread to this user, which drops all privileges. Returns false on
    /// failure.
    fn assume(&self) -> bool {
        // SAFETY: the first call reads the list, and the others take numbers. libc's own functions
        // would take a lock.
        unsafe {
            libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr()) == 0
                && libc::syscall(libc::SYS_setgid, self.gid) == 0
                && libc::syscall(libc::SYS_setuid, self.uid) == 0
        }
    }
}

/// The state that a command would have inherited if it had been started without tracer and sudo.
#[derive(Clone)]
pub struct InheritedState {
    /// `None` keeps our own user.
    pub user: Option<User>,
    pub blocked_signals: SigSet,
    /// The soft and hard `RLIMIT_NOFILE`.
    pub open_files: (u64, u64),
    /// Standard output carries the recording, so the command's goes to standard error.
    pub divert_stdout: bool,
    /// A replacement for each of standard input, output and error.
    pub streams: [Option<RawFd>; 3],
}

impl InheritedState {
    /// The command's environment, each entry as `KEY=VALUE`.
    pub fn environment(&self) -> Vec<CString> {
        let own = || {
            let entries = std::env::vars_os()
                .map(|(key, value)| [key.as_bytes(), value.as_bytes()].join(&b'='));
            entries.filter_map(|entry| CString::new(entry).ok()).collect()
        };
        self.user.as_ref().map_or_else(own, |user| user.environment.clone())
    }
}

/// What a command gets on top of what it would have inherited.
#[derive(Default)]
pub struct Additions {
    /// Descriptors that stay open across its `exec`.
    pub descriptors: Vec<RawFd>,
    /// Replaces the environment. It may hold [`PID_PLACEHOLDER`].
    pub environment: Option<Vec<CString>>,
}

/// The last occurrence of this in an added environment's entry becomes the command's pid.
pub const PID_PLACEHOLDER: &[u8; 10] = b"\x01\x01\x01\x01\x01\x01\x01\x01\x01\x01";

/// Writes the pid over the placeholder, followed by slashes, which a path ignores. It does not allocate.
fn fill_in_pid(entry: &mut [u8]) {
    if let Some(at) = entry.windows(PID_PLACEHOLDER.len()).rposition(|it| it == PID_PLACEHOLDER) {
        let mut place = &mut entry[at..at + PID_PLACEHOLDER.len()];
        place.fill(b'/');
        let _ = write!(place, "{}", std::process::id());
    }
}

pub fn fork_command(
    arguments: &[CString],
    inheritance: InheritedState,
    additions: Additions,
) -> io::Result<PausedChild> {
    let program = arguments.first().ok_or(io::ErrorKind::InvalidInput)?;
    let argv: Vec<_> =
        arguments.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
    let environment = additions.environment.unwrap_or_else(|| inheritance.environment());
    let mut entries: Vec<_> = environment.into_iter().map(CString::into_bytes_with_nul).collect();
    let mut envp = vec![std::ptr::null::<libc::c_char>(); entries.len() + 1];
    // While SIGCHLD is ignored, the kernel would discard the command's exit status.
    // SAFETY: the default action needs no handler.
    let child_action = unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let (rlim_cur, rlim_max) = inheritance.open_files;
    let limit = libc::rlimit { rlim_cur, rlim_max };
    // SAFETY: these calls take no lock, and what they point to was built before the fork.
    unsafe {
        PausedChild::fork(|| {
            for (stream, file) in (0..).zip(inheritance.streams) {
                libc::dup2(file.unwrap_or(stream), stream);
            }
            if inheritance.divert_stdout {
                libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
            }
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
            libc::signal(libc::SIGPIPE, libc::SIG_DFL); // Rust's start-up ignores it.
            libc::sigprocmask(
                libc::SIG_SETMASK,
                inheritance.blocked_signals.as_ref(),
                std::ptr::null_mut(),
            );
            libc::signal(libc::SIGCHLD, child_action);
            additions.descriptors.iter().for_each(|&fd| _ = libc::fcntl(fd, libc::F_SETFD, 0));
            for (pointer, entry) in envp.iter_mut().zip(&mut entries) {
                fill_in_pid(entry);
                *pointer = entry.as_ptr().cast();
            }
            if inheritance.user.as_ref().is_none_or(User::assume) {
                libc::execvpe(program.as_ptr(), argv.as_ptr(), envp.as_ptr());
            }
        })
    }
}

/// Forks a child that calls `test_code` under a seccomp filter that allows only `exit_group`, and
/// then exits with status 0.
pub fn fork_confined(test_code: ProbeTestCode) -> io::Result<PausedChild> {
    let filter = Filter::new(&[libc::SYS_exit_group], Allow, KillProcess)?;
    // SAFETY: these are plain system calls, and the filter was built before the fork.
    unsafe {
        PausedChild::fork(|| {
            // Where there is no seccomp, no target can be under a filter either.
            let _ = filter.install();
            test_code.call();
            libc::_exit(0)
        })
    }
}

/// Whether running this program gives a process capabilities, as `setcap` arranges.
pub fn grants_capabilities(program: &File) -> bool {
    let name = c"security.capability".as_ptr();
    // SAFETY: with a length of zero the call writes nothing.
    unsafe { libc::fgetxattr(program.as_raw_fd(), name, std::ptr::null_mut(), 0) > 0 }
}
