/* Runs a command under a seccomp filter like Docker's default one, for the benchmark. It kills
 * nothing: administrative calls and new namespaces fail with EPERM, and clone3 and unknown calls
 * with ENOSYS. */
#include "common.h"

#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/syscall.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define FAIL_IF(test, value, error) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, 1), FAIL(error)
#define DENY(call) FAIL_IF(BPF_JEQ, SYS_##call, EPERM)

enum {
    LAST_KNOWN_CALL = 456,
    NAMESPACES = CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER |
                 CLONE_NEWPID | CLONE_NEWNET,
};

int main(int argc, char **argv) {
    struct sock_filter steps[] = {
        LOAD(arch), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0), FAIL(EPERM),
        LOAD(nr), FAIL_IF(BPF_JGT, LAST_KNOWN_CALL, ENOSYS), FAIL_IF(BPF_JEQ, SYS_clone3, ENOSYS),
        DENY(acct), DENY(add_key), DENY(bpf), DENY(clock_settime), DENY(delete_module),
        DENY(finit_module), DENY(get_mempolicy), DENY(init_module), DENY(io_uring_setup),
        DENY(ioperm), DENY(iopl), DENY(kcmp), DENY(kexec_load), DENY(keyctl), DENY(mbind),
        DENY(mount), DENY(move_pages), DENY(open_by_handle_at), DENY(perf_event_open),
        DENY(pidfd_getfd), DENY(pivot_root), DENY(process_madvise), DENY(quotactl), DENY(reboot),
        DENY(request_key), DENY(set_mempolicy), DENY(setns), DENY(settimeofday), DENY(swapoff),
        DENY(swapon), DENY(umount2), DENY(unshare), DENY(userfaultfd),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3),
        LOAD(args[0]), FAIL_IF(BPF_JSET, NAMESPACES, EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    CHECK(argc > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter, 0, 0) == 0);
    execvp(argv[1], argv + 1);
    fail("cannot run the command\n");
}
