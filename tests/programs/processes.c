/* Forks, execs and signals, and checks that a process is not disturbed by tracing. */
#include "common.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/wait.h>

FRAME static void in_parent(long blocks) {
    while (blocks--) keep(malloc(100));
}

FRAME static void in_child(long blocks) {
    while (blocks--) keep(malloc(200));
}

static void reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void become_child(void) {
    execl("/proc/self/exe", "processes", "in_child", "7", NULL);
    _exit(97);
}

/* With a nonzero argument, parent and child each wait for a tracer to attach. */
static void forks(long wait) {
    if (wait) rendezvous();
    void *inherited = keep(malloc(100));
    in_parent(3);
    pid_t child = fork();
    if (child == 0) {
        if (wait) rendezvous();
        free(inherited);
        in_child(7);
        _exit(0);
    }
    reap(child);
}

static void vforks(long unused) {
    in_parent(3);
    pid_t child = vfork();
    if (child == 0) become_child();
    reap(child);
    in_parent(1);
}

static void *exec_here(void *unused) {
    become_child();
    return unused;
}

static void execs_from_thread(long unused) {
    in_parent(4);
    join(start(exec_here, NULL));
}

static void execs_with_signals_blocked(long unused) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    in_parent(4);
    become_child();
}

static void daemonizes(long unused) {
    in_parent(4);
    if (fork() != 0) return;
    setsid();
    if (fork() != 0) _exit(0);
    usleep(100000);
    in_child(7);
}

static atomic_bool stopping;

static void *verify_blocks(void *unused) {
    while (!stopping) {
        verify_block();
        free(keep(malloc(32)));
    }
    return unused;
}

/* Allocates continuously and checks every block, until standard input ends. */
static void busy(long count) {
    pthread_t threads[16];
    for (long at = 0; at < count; at++) threads[at] = start(verify_blocks, NULL);
    rendezvous();
    stopping = 1;
    for (long at = 0; at < count; at++) join(threads[at]);
    say("unharmed\n");
}

/* Waits for input before each step: allocate blocks, free them all amid heavy churn, and exit. */
static void outruns(long blocks) {
    static void *held[100000];
    rendezvous();
    for (long at = 0; at < blocks; at++) {
        held[at] = keep(malloc(64));
        if (at % 8 == 0) usleep(1000);
    }
    rendezvous();
    churn(200, 64);
    for (long at = 0; at < blocks; at++) free(held[at]);
    rendezvous();
}

/* A seccomp filter kills the process at any system call that malloc and exit do not need. */
FRAME static void confined(long blocks) {
#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (call), 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(SYS_brk), ALLOW(SYS_getrandom),
        ALLOW(SYS_exit_group), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog program = {COUNT(filter), filter};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
    in_child(blocks);
    keep(NULL);
}

/* A child's end sends SIGCHLD, which is ignored and so must not end the wait. */
static void waits_undisturbed(long unused) {
    struct epoll_event event;
    pid_t child = fork();
    if (child == 0) {
        usleep(50000);
        _exit(0);
    }
    CHECK(epoll_wait(epoll_create1(0), &event, 1, 400) == 0);
    reap(child);
}

/* Ignored signals that keep coming must not keep the wait from timing out. */
static void waits_under_signals(long unused) {
    struct epoll_event event;
    pid_t parent = getpid(), child = fork();
    for (int sent = 0; child == 0; sent++) {
        if (sent == 3000) _exit(0);
        kill(parent, SIGWINCH);
        usleep(10000);
    }
    CHECK(epoll_wait(epoll_create1(0), &event, 1, 300) == 0);
    CHECK(waitpid(child, NULL, WNOHANG) == 0);
    kill(child, SIGKILL);
}

static void note_signal(int unused) {
    say("signal\n");
}

static void counts_signals(long unused) {
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    CHECK(sigaction(SIGTERM, &action, NULL) == 0);
    rendezvous();
    say("done\n");
}

static void leaks_steadily(long unused) {
    say("ready\n");
    for (;;) {
        memset(keep(malloc(4096)), 1, 4096);
        usleep(1000);
    }
}

MAIN(SCENARIO(in_child), SCENARIO(forks), SCENARIO(vforks), SCENARIO(execs_from_thread),
     SCENARIO(execs_with_signals_blocked), SCENARIO(daemonizes), SCENARIO(busy), SCENARIO(outruns),
     SCENARIO(confined), SCENARIO(waits_undisturbed), SCENARIO(waits_under_signals),
     SCENARIO(counts_signals), SCENARIO(leaks_steadily))
