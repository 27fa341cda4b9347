//! Filters on the system calls of the calling process.

use super::{check, x86_64::AUDIT_ARCH};

pub struct Filter(Vec<libc::sock_filter>);

impl Filter {
    /// Each of `rules` is an action and the calls that get it. All others get `otherwise`.
    pub fn new(rules: &[(u32, &[libc::c_long])], otherwise: u32) -> Self {
        let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
        let load = |at: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, at as u32);
        let equals = |k, jt, jf| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, jt, jf, k);
        let answer = |action| step(libc::BPF_RET | libc::BPF_K, 0, 0, action);
        let mut steps = vec![
            load(std::mem::offset_of!(libc::seccomp_data, arch)),
            equals(AUDIT_ARCH, 1, 0),
            answer(libc::SECCOMP_RET_KILL_PROCESS),
            load(std::mem::offset_of!(libc::seccomp_data, nr)),
        ];
        for &(action, calls) in rules {
            steps
                .extend(calls.iter().flat_map(|&call| [equals(call as u32, 0, 1), answer(action)]));
        }
        steps.push(answer(otherwise));
        Self(steps)
    }

    /// From now on the process also leaves no core file. It is safe between `fork` and `exec`.
    pub fn install(&self) -> std::io::Result<()> {
        let program =
            libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the last call only reads the program, and the others take numbers.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            let mode = libc::SECCOMP_MODE_FILTER;
            check(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program)).map(drop)
        }
    }
}
