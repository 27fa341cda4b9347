/* Installs seccomp filters that allow everything, and that a reader can tell apart by length. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

#include "common.h"

static pthread_barrier_t installed;

/* Each instruction but the last loads its own index. */
static void install(unsigned short len) {
    struct sock_filter code[BPF_MAXINSNS];
    for (unsigned at = 0; at < len; at++) code[at] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_IMM, at);
    code[len - 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){len, code}) == 0);
}

static void *install_and_wait(void *len) {
    install((unsigned short)(size_t)len);
    pthread_barrier_wait(&installed);
    pause();
    return NULL;
}

static void *nothing(void *unused) {
    return NULL;
}

static void *start_threads_for_ever(void *unused) {
    for (;;) join(start(nothing, NULL));
    return NULL;
}

static void *enter_strict_mode(void *unused) {
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0);
    rendezvous();
    syscall(SYS_exit, 0);
    return NULL;
}

static void none(long unused) {
    rendezvous();
}

static void stacked(long unused) {
    static const size_t own_lengths[] = {5, 5, BPF_MAXINSNS};
    install(1);
    install(3);
    pthread_barrier_init(&installed, NULL, COUNT(own_lengths) + 1);
    for (size_t at = 0; at < COUNT(own_lengths); at++) start(install_and_wait, (void *)own_lengths[at]);
    pthread_barrier_wait(&installed);
    start(start_threads_for_ever, NULL);
    rendezvous();
}

static void strict(long unused) {
    join(start(enter_strict_mode, NULL));
}

MAIN(SCENARIO(none), SCENARIO(stacked), SCENARIO(strict))
