/* Targets that check that they are not disturbed while the gate is put in, used and taken out. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

static atomic_bool stopping;
static int quiet[2], poller;

static void *allocate(void *unused) {
    while (!stopping) {
        verify_block();
        churn(4, 8);
    }
    return unused;
}

/* Keeps values in every register that a system call uses, and in the carry flag. */
static void *hold_registers(void *unused) {
    while (!stopping) {
#ifdef __aarch64__
        register long x0 __asm__("x0") = 10, x1 __asm__("x1") = 1, x5 __asm__("x5") = 5,
                         x8 __asm__("x8") = 8, x16 __asm__("x16") = 16, x17 __asm__("x17") = 17;
        long rounds = 1 << 20;
        __asm__ volatile("cmp xzr, xzr; 1: sub %6, %6, #1; cbnz %6, 1b; adc %6, %6, xzr"
                         : "+r"(x0), "+r"(x1), "+r"(x5), "+r"(x8), "+r"(x16), "+r"(x17), "+r"(rounds)
                         :
                         : "cc");
        CHECK(rounds == 1 && x0 == 10 && x1 == 1 && x5 == 5 && x8 == 8 && x16 == 16 && x17 == 17);
#else
        register long r8 __asm__("r8") = 8, r9 __asm__("r9") = 9, r10 __asm__("r10") = 10,
                         r11 __asm__("r11") = 11;
        long rax = 1, rdx = 2, rsi = 3, rdi = 4, rounds = 1 << 20;
        __asm__ volatile("stc; 1: dec %%rcx; jnz 1b; adc $0, %%rcx"
                         : "+a"(rax), "+d"(rdx), "+S"(rsi), "+D"(rdi), "+c"(rounds), "+r"(r8),
                           "+r"(r9), "+r"(r10), "+r"(r11)
                         :
                         : "cc");
        CHECK(rounds == 1 && rax == 1 && rdx == 2 && rsi == 3 && rdi == 4);
        CHECK(r8 == 8 && r9 == 9 && r10 == 10 && r11 == 11);
#endif
    }
    return unused;
}

static void *sleep_briefly(void *unused) {
    while (!stopping) CHECK(usleep(3000) == 0);
    return unused;
}

static void *poll_with_mask(void *unused) {
    sigset_t only, now;
    sigemptyset(&only);
    sigaddset(&only, SIGUSR2);
    sigaddset(&only, SIGALRM);
    struct pollfd waited = {quiet[0], POLLIN, 0};
    while (!stopping) {
        CHECK(ppoll(&waited, 1, NULL, &only) == 1);
        CHECK(pthread_sigmask(SIG_BLOCK, NULL, &now) == 0 && !sigismember(&now, SIGUSR2));
    }
    return unused;
}

static void *wait_for_events(void *unused) {
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, quiet[0], &event) == 0);
    CHECK(epoll_wait(poller, &event, 1, -1) == 1);
    return unused;
}

static void *spawn_threads(void *unused) {
    while (!stopping) {
        join(start(keep, NULL));
        CHECK(usleep(500) == 0);
    }
    return unused;
}

static void tick(int unused) {
    for (volatile int round = 0; round < 5000; round++) {}
}

/* Takes signals constantly, so its stack often has a signal frame that returns into the
 * allocator. */
static void *allocate_under_signals(void *unused) {
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    CHECK(pthread_sigmask(SIG_UNBLOCK, &alarm, NULL) == 0);
    return allocate(unused);
}

typedef void *(*work)(void *);

/* The main thread runs the first workload. */
static work *works;
static long work_count;

static void *supervise(void *unused) {
    pthread_t threads[32];
    for (long at = 1; at < work_count; at++) threads[at] = start(works[at], NULL);
    rendezvous();
    stopping = 1;
    CHECK(write(quiet[1], "", 1) == 1);
    for (long at = 1; at < work_count; at++) join(threads[at]);
    return unused;
}

static void do_works(work *all, long count) {
    sigset_t alarm, after;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    CHECK(pthread_sigmask(SIG_SETMASK, &alarm, NULL) == 0 && pipe(quiet) == 0);
    poller = epoll_create1(0);
    works = all;
    work_count = count;
    pthread_t overseer = start(supervise, NULL);
    all[0](NULL);
    join(overseer);
    works = NULL;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &after) == 0);
    CHECK(sigismember(&after, SIGALRM) && !sigismember(&after, SIGTERM));
    say("unharmed\n");
}

static void small(long unused) {
    work all[] = {allocate, hold_registers, sleep_briefly, poll_with_mask, wait_for_events};
    do_works(all, COUNT(all));
}

/* Sixteen threads that allocate continuously, beside some that wait and some that start and
 * exit. */
static void busy_threads(long unused) {
    work all[21] = {sleep_briefly, poll_with_mask, wait_for_events, spawn_threads, hold_registers,
                    allocate_under_signals};
    for (size_t at = 6; at < COUNT(all); at++) all[at] = allocate;
    struct itimerval often = {{0, 1000}, {0, 1000}};
    CHECK(signal(SIGALRM, tick) != SIG_ERR);
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    CHECK(sigprocmask(SIG_BLOCK, &alarm, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
    do_works(all, COUNT(all));
}

static void *(*volatile saved_malloc)(size_t);
static void (*volatile saved_free)(void *);

FRAME static void through_pointers(void) {
    for (int at = 0; at < 30; at++) {
        void *block = keep(saved_malloc(70));
        if (at % 3) saved_free(block);
    }
}

/* On each byte of input, allocates through function pointers that were saved earlier and through a
 * newly loaded library. */
static void indirect_calls(long rounds) {
    saved_malloc = malloc;
    saved_free = free;
    while (rounds--) {
        rendezvous();
        through_pointers();
        void *library = dlopen("libplugin_a.so", RTLD_NOW);
        CHECK(library);
        ((void (*)(void))dlsym(library, "plugin_a"))();
        dlclose(library);
    }
    rendezvous();
}

static volatile sig_atomic_t signalled;

static void note_signal(int unused) {
    signalled = 1;
}

/* Waits for a signal, and never allocates. */
static void awaits_signal(long unused) {
    struct sigaction action = {.sa_handler = note_signal};
    char byte;
    CHECK(sigaction(SIGUSR1, &action, NULL) == 0 && pipe(quiet) == 0);
    say("ready\n");
    CHECK(read(quiet[0], &byte, 1) == -1 && errno == EINTR && signalled);
    say("woken\n");
    rendezvous();
}

/* The threads take turns at calling exec on this program. */
static void *exec_self(void *unused) {
    usleep(3000);
    execl("/proc/self/exe", "gate_target", "execs", "1", NULL);
    return unused;
}

static void execs(long again) {
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    if (!again) say("ready\n");
    if (poll(&input, 1, 0) == 1) {
        say("unharmed\n");
        return;
    }
    for (int at = 0; at < 6; at++) start(sleep_briefly, NULL);
    join(start(exec_self, NULL));
}

static void confined(long unused) {
    const int strict = 1;
    CHECK(prctl(PR_SET_SECCOMP, strict) == 0);
    rendezvous();
    syscall(SYS_exit, 0);
}

static void describe(const char *call, void *block, size_t alignment) {
    int error = errno;
    printf("%s: errno %d, usable %zu, off by %zu\n", call, error,
           block ? malloc_usable_size(block) : 0, (size_t)((uintptr_t)block % alignment));
    errno = 777;
    free(block);
    printf("free: errno %d\n", errno);
}

/* Prints everything that a program can observe of its allocator calls. */
static void observable_behavior(long wait) {
    static volatile size_t sizes[] = {0, 1, 24, 1000, 70000, 3 << 20, SIZE_MAX / 2, SIZE_MAX};
    if (wait) rendezvous();
    printf("dlerror: %d\n", dlerror() != NULL);
#define DESCRIBE(call, alignment) (errno = 777, describe(#call, keep(call), alignment))
    for (size_t at = 0; at < COUNT(sizes); at++) {
        size_t size = sizes[at];
        void *block = NULL;
        DESCRIBE(malloc(size), 8);
        DESCRIBE(calloc(size, 3), 8);
        DESCRIBE(realloc(NULL, size), 8);
        DESCRIBE(memalign(256, size), 256);
        DESCRIBE(aligned_alloc(64, size & ~(size_t)63), 64);
        printf("posix_memalign: %d", posix_memalign(&block, 3, size));
        printf(" %d\n", posix_memalign(&block, 4096, size));
        DESCRIBE(block, 4096);
    }
}

#define OFTEN(name, ...)                         \
    FRAME static void name(long blocks) {        \
        for (long at = 0; at < blocks; at++) {   \
            void *block = NULL;                  \
            __VA_ARGS__;                         \
            if (keep(block) && at % 2) free(block); \
        }                                        \
    }

static void *small_blocks[20000], **next_small = small_blocks;

static void *small_block(void) {
    return *next_small++;
}

OFTEN(by_malloc, block = malloc(128))
OFTEN(by_calloc, block = calloc(4, 32))
OFTEN(by_realloc, block = realloc(NULL, 128))
OFTEN(by_growing, block = realloc(small_block(), 128))
OFTEN(by_memalign, block = memalign(16, 128))
OFTEN(by_posix_memalign, CHECK(posix_memalign(&block, 64, 128) == 0))

/* Each allocation function makes the given number of 128-byte blocks, and half of them stay
 * live. */
static void repeated_calls(long blocks) {
    for (long at = 0; at < blocks; at++) small_blocks[at] = malloc(16);
    by_growing(blocks);
    by_malloc(blocks);
    by_calloc(blocks);
    by_realloc(blocks);
    by_memalign(blocks);
    by_posix_memalign(blocks);
    keep(NULL);
}

FRAME static void in_child(void) {
    for (int at = 0; at < 7; at++) keep(malloc(200));
}

/* The child waits for a second byte of input before it allocates. */
static void forks(long unused) {
    int status;
    rendezvous();
    pid_t child = fork();
    if (child == 0) {
        printf("child %d\n", getpid());
        CHECK(fflush(stdout) == 0);
        rendezvous();
        in_child();
        rendezvous();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

MAIN(SCENARIO(small), SCENARIO(busy_threads), SCENARIO(indirect_calls), SCENARIO(confined),
     SCENARIO(observable_behavior), SCENARIO(repeated_calls), SCENARIO(forks), SCENARIO(awaits_signal),
     SCENARIO(execs))
