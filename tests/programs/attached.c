/* Running processes that an attach could disturb, or whose frees it could miss. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>

#define LONG_SECONDS 36000

static atomic_bool stopping;
static char data[1 << 20];
static int pipe_ends[2], halves[2], silent[2];

/* Prints "ready" and waits. Returns false at the end of standard input. */
static int cue(void) {
    char byte;
    say("ready\n");
    ssize_t got = read(STDIN_FILENO, &byte, 1);
    CHECK(got >= 0);
    return got == 1;
}

/* Leaves one block of two. They are so large that every sampling rate takes them. */
FRAME static void large_blocks(void) {
    static void *kept;
    free(kept);
    free(keep(malloc(96 << 20)));
    kept = keep(malloc(128 << 20));
}

FRAME static void leaks(void) {
    for (int at = 0; at < 7; at++) keep(malloc(200));
}

static void *write_much(void *unused) {
    name_thread("blocked");
    CHECK(write(pipe_ends[1], data, sizeof data) == sizeof data && stopping);
    return unused;
}

static void *receive_all(void *unused) {
    char buffer[1000];
    name_thread("blocked");
    CHECK(recv(halves[0], buffer, sizeof buffer, MSG_WAITALL) == sizeof buffer && stopping);
    return unused;
}

static void *receive_with_timeout(void *unused) {
    struct timeval timeout = {LONG_SECONDS, 0};
    char byte;
    CHECK(setsockopt(silent[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0);
    name_thread("blocked");
    CHECK(recv(silent[0], &byte, 1, MSG_PEEK) == 1 && stopping);
    return unused;
}

static void *wait_for_events(void *unused) {
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create1(0);
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, silent[0], &event) == 0);
    name_thread("blocked");
    CHECK(epoll_wait(poller, &event, 1, LONG_SECONDS * 1000) == 1 && stopping);
    return unused;
}

static void *sleep_long(void *unused) {
    name_thread("blocked");
    CHECK(nanosleep(&(struct timespec){LONG_SECONDS, 0}, NULL) == -1 && errno == EINTR && stopping);
    return unused;
}

static void *allocate(void *unused) {
    while (!stopping) {
        for (int round = 0; round < 100; round++) verify_block();
        churn(20, 64);
        CHECK(usleep(200) == 0);
    }
    return unused;
}

static void ignore(int unused) {}

/* Five threads stay in one system call each, and two allocate. The main thread allocates on cue. */
static void blocks_and_allocates(long unused) {
    static char drained[65536];
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    CHECK(pipe(pipe_ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, silent) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, halves) == 0 && write(halves[1], data, 500) == 500);
    pthread_t threads[] = {start(sleep_long, NULL),      start(write_much, NULL),
                           start(receive_all, NULL),     start(receive_with_timeout, NULL),
                           start(wait_for_events, NULL), start(allocate, NULL),
                           start(allocate, NULL)};
    while (cue()) large_blocks();
    stopping = 1;
    CHECK(pthread_kill(threads[0], SIGUSR1) == 0);
    CHECK(write(halves[1], data, 500) == 500 && write(silent[1], data, 1) == 1);
    for (long left = sizeof data; left > 0;) left -= read(pipe_ends[0], drained, sizeof drained);
    for (size_t at = 0; at < COUNT(threads); at++) join(threads[at]);
    say("unharmed\n");
}

static void leaks_on_cue(long unused) {
    while (cue()) leaks();
    verify_block();
    say("unharmed\n");
}

static void dies_at_memfd_create(long unused) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}) == 0);
    leaks_on_cue(0);
}

extern char __executable_start[], etext[];

/* On the first cue, replaces its code with an anonymous copy, as servers do to get huge pages. With
 * a nonzero argument it has allocated by then, so that the copy leads to the gate, not to the stub. */
static void moves_its_text(long allocates_first) {
    size_t size = (etext - __executable_start + 4095) & ~4095L;
    cue();
    if (allocates_first) verify_block();
    void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(copy != MAP_FAILED);
    memcpy(copy, __executable_start, size);
    CHECK(mprotect(copy, size, PROT_READ | PROT_EXEC) == 0);
    CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, __executable_start) != MAP_FAILED);
    leaks_on_cue(0);
}

void __libc_free(void *block);

#define FREES_MOST(name)                                                 \
    FRAME static void name(void *(*take)(size_t), void (*give)(void *)) { \
        void *held[50];                                                  \
        for (size_t at = 0; at < COUNT(held); at++) held[at] = take(100); \
        for (size_t at = 1; at < COUNT(held); at++) give(held[at]);      \
        keep(#name); /* or the compiler would merge the functions */     \
    }

FREES_MOST(by_inner_name)
FREES_MOST(by_deep_binding)
FREES_MOST(in_a_namespace)

/* Each way makes fifty blocks, and frees all but one without looking `free` up in this program. */
static void frees_unusually(long unused) {
    void *deep = dlopen("libhazard.so", RTLD_NOW | RTLD_DEEPBIND);
    void *apart = dlmopen(LM_ID_NEWLM, "libhazard.so", RTLD_NOW);
    CHECK(deep && apart);
    while (cue()) {
        by_inner_name(malloc, __libc_free);
        by_deep_binding(malloc, (void (*)(void *))dlsym(deep, "library_frees"));
        in_a_namespace((void *(*)(size_t))dlsym(apart, "malloc"),
                       (void (*)(void *))dlsym(apart, "library_frees"));
    }
}

MAIN(SCENARIO(blocks_and_allocates), SCENARIO(leaks_on_cue), SCENARIO(dies_at_memfd_create),
     SCENARIO(moves_its_text), SCENARIO(frees_unusually))
