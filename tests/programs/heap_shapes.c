/* Processes whose lost blocks are known, for snapshots. Every size is 8 more than a multiple of 16,
 * so that glibc's usable size is the size that was asked for. */
#include "common.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#define MIB (1L << 20)
#define LOST_SIZE 200
#define HELD_SIZE 72

static void *volatile kept[4096];
static atomic_int kept_count, started;

static void *hold(void *block) { return kept[kept_count++] = block; }

static void *zeroed(size_t size) { return memset(keep(malloc(size)), 0, size); }

/* Overwrites what earlier calls have left on the stack and in the scratch registers. */
FRAME static void scrub(void) {
    char area[8192];
    keep(memset(keep(area), 0, sizeof area));
#ifdef __aarch64__
    __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17; mov x\\n, #0; .endr;"
                     "movi v0.2d, #0; movi v1.2d, #0"
                     :
                     :
                     : "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12",
                       "x13", "x14", "x15", "x16", "x17", "v0", "v1");
#else
    __asm__ volatile("xor %%eax, %%eax; xor %%ecx, %%ecx; xor %%edx, %%edx; xor %%esi, %%esi;"
                     "xor %%edi, %%edi; xor %%r8d, %%r8d; xor %%r9d, %%r9d; xor %%r10d, %%r10d;"
                     "xor %%r11d, %%r11d; pxor %%xmm0, %%xmm0; pxor %%xmm1, %%xmm1"
                     :
                     :
                     : "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "xmm0", "xmm1");
#endif
}

FRAME static void lose(long count) {
    while (count-- > 0) keep(zeroed(LOST_SIZE));
}

static void ready_and_wait(int threads) {
    while (started < threads) usleep(1000);
    usleep(20000);
    scrub();
    rendezvous();
}

/* Leaves freed blocks in every kind of list, each with a pointer to a lost block. */
FRAME static void free_many(void) {
    void **blocks[600];
    for (size_t at = 0; at < COUNT(blocks); at++) blocks[at] = zeroed(40 + at % 20 * 48);
    for (size_t at = 0; at < COUNT(blocks); at += 60) blocks[at][4] = zeroed(LOST_SIZE);
    hold(zeroed(HELD_SIZE));
    for (size_t at = 0; at < COUNT(blocks); at++) free(blocks[at]);
    keep(memset(keep(blocks), 0, sizeof blocks));
}

FRAME static void lose_ring(long count) {
    void **first = zeroed(LOST_SIZE), **last = first;
    while (--count > 0) last = last[0] = zeroed(LOST_SIZE);
    *(void *volatile *)last = first;
}

/* Fills more than one of an arena's heaps of 64 MiB. */
static void *work_in_arena(void *is_ending) {
    for (int at = 0; at < 700 && !is_ending; at++) hold(malloc(100008));
    lose(20);
    free_many();
    if (is_ending) return NULL;
    scrub();
    for (started++;;) pause();
}

/* Loses 200 blocks of 200 bytes, and one large block. */
static void in_every_arena(long unused) {
    lose(100);
    lose_ring(30);
    start(work_in_arena, NULL);
    while (started < 1) usleep(1000);
    join(start(work_in_arena, &started));
    hold(zeroed(MIB));
    hold(aligned_alloc(256, 4 * MIB));
    hold(aligned_alloc(1 << 16, 4 * MIB));
    hold(aligned_alloc(256, 512));
    keep(zeroed(3 * MIB - 24));
    free_many();
    ready_and_wait(1);
}

/* Takes memory with `sbrk` between two growths of glibc's heap. */
static void foreign_break(long unused) {
    lose(100);
    void **own = sbrk(MIB);
    own[1000] = zeroed(HELD_SIZE);
    for (int at = 0; at < 2000; at++) hold(zeroed(1000));
    lose(100);
    ready_and_wait(0);
}

static void damaged(long unused) {
    lose(100);
    memset(keep(hold(malloc(5000))), 0xee, 5064);
    ready_and_wait(0);
    _exit(0);
}

static __thread void *volatile thread_local_block;
static volatile uintptr_t odd_words[4];
static volatile struct __attribute__((packed)) {
    char before[3];
    void *block;
} packed;

#ifdef __aarch64__
#define ON_CPU(x86_64, aarch64) aarch64
#define MOVE_AND_REPEAT(move, call)                                                                \
    register uintptr_t x9 __asm__("x9") = inverted, x10 __asm__("x10") = (uintptr_t)given;         \
    __asm__ volatile("mvn x9, x9; " move ", x9; mov x9, #0; 1: mov x8, #" LINE(call) ";"           \
                     "tbnz x8, #63, 1b; ldp x0, x1, [x10]; ldp x2, x3, [x10, #16]; mov x4, #0;"    \
                     "svc #0; b 1b"                                                                \
                     :                                                                             \
                     : "r"(x9), "r"(x10)                                                           \
                     : "memory")
#else
#define ON_CPU(x86_64, aarch64) x86_64
#define MOVE_AND_REPEAT(place, call)                                                               \
    __asm__ volatile("not %%rax; movq %%rax, %%" place "; mov $-1, %%r10; 1: mov $" LINE(call)     \
                     ", %%eax; test %%eax, %%eax; js 1b; syscall; jmp 1b"                          \
                     :                                                                             \
                     : "a"(inverted), "D"(given[0]), "S"(given[1]), "d"(given[2]))
#endif

/* Puts the only pointer to a block into a register, and then spins or repeats a system call. */
#define HOLD_IN(place, call, ...)                       \
    long given[4] = {__VA_ARGS__};                      \
    uintptr_t inverted = ~(uintptr_t)zeroed(HELD_SIZE); \
    scrub();                                            \
    started++;                                          \
    MOVE_AND_REPEAT(place, call);                       \
    return NULL

static void *spinning(void *unused) { HOLD_IN(ON_CPU("r13", "mov x23"), -1, 0); }
static void *pausing(void *unused) { HOLD_IN(ON_CPU("xmm9", "fmov d19"), ON_CPU(SYS_pause, SYS_ppoll), 0); }

static void *polling(void *unused) {
    struct epoll_event event;
    HOLD_IN(ON_CPU("r14", "mov x24"), ON_CPU(SYS_epoll_wait, SYS_epoll_pwait), epoll_create1(0),
            (long)&event, 1, -1);
}

static void *writing(void *unused) {
    static char data[MIB];
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    HOLD_IN(ON_CPU("rbx", "mov x19"), SYS_write, ends[0], (long)data, sizeof data);
}

static void *with_thread_locals(void *unused) {
    pthread_key_t key;
    thread_local_block = zeroed(HELD_SIZE);
    CHECK(!pthread_key_create(&key, NULL) && !pthread_setspecific(key, zeroed(HELD_SIZE)));
    scrub();
    for (started++;;) pause();
}

FRAME static void hold_in_mapping(int flags, int protection) {
    void **page = mmap(NULL, MIB, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    page[70000] = zeroed(HELD_SIZE);
    CHECK(mprotect(page, MIB, protection) == 0);
}

FRAME static void hold_oddly(void) {
    odd_words[0] = (uintptr_t)zeroed(HELD_SIZE) + HELD_SIZE - 1;
    odd_words[1] = (uintptr_t)zeroed(HELD_SIZE) | 0xfff9UL << 48 | 3;
    odd_words[2] = (uintptr_t)zeroed(HELD_SIZE) << 16 | 77;
    packed.block = zeroed(HELD_SIZE);
    thread_local_block = zeroed(HELD_SIZE);
    hold_in_mapping(MAP_PRIVATE, PROT_READ | PROT_WRITE);
    hold_in_mapping(MAP_PRIVATE, PROT_NONE);
    hold_in_mapping(MAP_SHARED, PROT_READ | PROT_WRITE);
}

FRAME static void hold_in_kernel(void) {
    int ends[2];
    void *block = zeroed(HELD_SIZE);
    CHECK(pipe(ends) == 0 && write(ends[1], &block, sizeof block) > 0);
    struct epoll_event event = {.data.ptr = zeroed(HELD_SIZE)};
    CHECK(epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, ends[0], &event) == 0);
    static timer_t timer;
    struct sigevent signal = {.sigev_signo = SIGALRM, .sigev_value.sival_ptr = zeroed(HELD_SIZE)};
    CHECK(timer_create(CLOCK_MONOTONIC, &signal, &timer) == 0);
}

/* Loses 100 blocks, and holds others in every way that is easy to miss. */
static void hidden(long is_busy) {
    void *(*const threads[])(void *) = {pausing, polling, writing, with_thread_locals, spinning};
    int count = (int)COUNT(threads) - !is_busy;
    lose(100);
    hold_oddly();
    hold_in_kernel();
    for (int at = 0; at < count; at++) start(threads[at], NULL);
    ready_and_wait(count);
}

static void *_Atomic *slots;
static size_t slot_count;
static int through_kernel[2];

/* Swaps its block with a random slot's, replaces it, or sends it through a pipe. */
static void *pass_on(void *seed) {
    void *block = NULL;
    started++;
    for (uint64_t state = (uintptr_t)seed;;) {
        state = state * 6364136223846793005UL + 1442695040888963407UL;
        block = atomic_exchange(&slots[(state >> 33) % slot_count], block);
        if (block && state >> 54 == 0) {
            CHECK(write(through_kernel[1], &block, sizeof block) > 0);
            CHECK(read(through_kernel[0], &block, sizeof block) > 0);
        } else if (block && state >> 54 == 1 && (uintptr_t)block % 256 == 0) {
            free(block);
            block = zeroed(HELD_SIZE);
        }
    }
    return NULL;
}

/* Loses 1000 blocks. The only pointers to others keep moving through a table of so many MiB. */
static void passing(long mebibytes) {
    lose(1000);
    slot_count = mebibytes * MIB / sizeof *slots;
    slots = zeroed(mebibytes * MIB);
    CHECK(pipe(through_kernel) == 0);
    for (size_t at = 0; at < 20000; at++) {
        void *block = zeroed(at < 3 ? 4008 + 16 * at : HELD_SIZE);
        if (at % 200 == 199) CHECK(write(through_kernel[1], &block, sizeof block) > 0);
        else slots[at] = block;
    }
    for (uintptr_t seed = 1; seed <= 3; seed++) start(pass_on, (void *)seed);
    ready_and_wait(3);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void *write_whole(void *end) {
    static char data[MIB];
    for (started++;;) CHECK(write((int)(intptr_t)end, data, sizeof data) == sizeof data);
    return NULL;
}

static void *receive_whole(void *end) {
    static char data[MIB / 2];
    for (started++;; usleep(500)) {
        CHECK(recv((int)(intptr_t)end, data, sizeof data, MSG_WAITALL) == sizeof data);
    }
    return NULL;
}

/* Fails if the wait ends early. A stop would wake it, and start its timeout again. */
static void *time_out(void *is_socket) {
    int ends[2], poller = epoll_create1(0);
    struct timeval limit = {.tv_sec = 3600};
    struct epoll_event event;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    name_thread("timed");
    started++;
    CHECK(is_socket ? read(ends[0], &event, 1) > 0 : epoll_wait(poller, &event, 1, 3600000) > 0);
    return NULL;
}

static void *sleep_whole(void *unused) {
    for (started++;;) {
        double before = now();
        CHECK(usleep(50000) == 0 && now() - before >= 0.05);
    }
    return NULL;
}

static void on_child(int signal) { fail("got SIGCHLD\n"); }

/* Fails if a call is cut short, or if the process gets a child. */
static void delicate(long unused) {
    int ends[2];
    lose(1000);
    signal(SIGCHLD, on_child);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    start(write_whole, (void *)(intptr_t)ends[0]);
    start(receive_whole, (void *)(intptr_t)ends[1]);
    start(time_out, ends);
    start(time_out, NULL);
    start(sleep_whole, NULL);
    start(spinning, NULL);
    ready_and_wait(6);
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) < 0 && errno == ECHILD);
}

/* Shares so many MiB with a forked child, and has much more that it never touches. */
static void forked(long mebibytes) {
    lose(100);
    for (long at = 0; at < mebibytes * 16; at++) hold(zeroed(MIB / 16));
    hold(malloc(1024 * MIB));
    hold(mmap(NULL, 1024 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    if (fork() == 0) {
        for (prctl(PR_SET_PDEATHSIG, SIGKILL);;) pause();
    }
    ready_and_wait(0);
}

MAIN(SCENARIO(in_every_arena), SCENARIO(foreign_break), SCENARIO(damaged), SCENARIO(hidden),
     SCENARIO(passing), SCENARIO(delicate), SCENARIO(forked))
