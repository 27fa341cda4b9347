/* Programs whose time, waits, page faults and system calls are known from their source. */
#include "common.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

enum { MILLISECOND = 1000000, MEBIBYTE = 1 << 20 };

static long nanoseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* Computes for a time on the thread's own CPU clock, so that other load on the machine has no
 * effect. The clock is read rarely, since each tracer on the machine slows system calls down. */
static inline __attribute__((always_inline)) void compute(long milliseconds) {
    long end = nanoseconds(CLOCK_THREAD_CPUTIME_ID) + milliseconds * MILLISECOND;
    while (nanoseconds(CLOCK_THREAD_CPUTIME_ID) < end) {
        for (int round = 0; round < 100000; round++) keep(NULL);
    }
}

#define COMPUTE_SHARE(name, share) \
    FRAME static void name(long unit) { compute(unit * (share)); }

COMPUTE_SHARE(sixty, 6)
COMPUTE_SHARE(thirty, 3)
COMPUTE_SHARE(ten, 1)

static void *split_in_thread(void *unit) {
    sixty((long)unit);
    thirty((long)unit);
    ten((long)unit);
    return keep(NULL);
}

/* Runs in a thread of a child process, which the tracer must follow by itself. */
static void split(long unit) {
    if (fork() == 0) {
        join(start(split_in_thread, (void *)unit));
        _exit(0);
    }
    CHECK(wait(NULL) > 0);
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long slept, locked;

FRAME static void sleeps(void) {
    long begun = nanoseconds(CLOCK_MONOTONIC);
    sleep(2);
    slept = nanoseconds(CLOCK_MONOTONIC) - begun;
}

FRAME static void waits(void) {
    long begun = nanoseconds(CLOCK_MONOTONIC);
    pthread_mutex_lock(&lock);
    locked = nanoseconds(CLOCK_MONOTONIC) - begun;
}

static void *run_worker(void *unused) {
    name_thread("worker");
    sleeps();
    waits();
    ten(1000);
    return keep(unused);
}

/* Prints the microseconds that the two waits took, by the program's own clock. */
static void waits_and_computes(long unused) {
    pthread_mutex_lock(&lock);
    pthread_t worker = start(run_worker, NULL);
    sleep(3);
    pthread_mutex_unlock(&lock);
    join(worker);
    printf("%ld %ld\n", slept / 1000, locked / 1000);
}

FRAME static void stays_blocked(long unused) {
    rendezvous();
    keep(NULL);
}

/* Reading before writing causes two faults for one page. Before Linux 6.13 it would also split a
 * huge page. */
FRAME static void touch(volatile char *region, long bytes, int read_first) {
    for (long at = 0; at < bytes; at += 4096) region[at] = (char)(read_first ? region[at] : 0);
}

static void touch_with(long mebibytes, int advice) {
    long bytes = mebibytes * MEBIBYTE, huge = 2L * MEBIBYTE;
    char *region = mmap(NULL, bytes + huge, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    region += -(unsigned long)region % huge;
    CHECK(madvise(region, bytes, advice) == 0);
    touch(region, bytes, advice == MADV_NOHUGEPAGE);
}

static void small_pages(long mebibytes) {
    touch_with(mebibytes, MADV_NOHUGEPAGE);
}

static void huge_pages(long mebibytes) {
    touch_with(mebibytes, MADV_HUGEPAGE);
}

FRAME static void asks(long calls) {
    for (long at = 0; at < calls; at++) syscall(SYS_getpgid, at % 4 == 0 ? 0 : getpid());
    keep(NULL);
}

static void *work_briefly(void *unused) {
    ten(3);
    return keep(unused);
}

static void short_threads(long count) {
    while (count--) join(start(work_briefly, NULL));
}

/* With a nonzero argument, first changes the effective user, which makes the kernel drop the
 * process's perf events. */
static void touches_then_execs(long user) {
    small_pages(8);
    CHECK(seteuid(user) == 0);
    execl("/proc/self/exe", "event_load", "small_pages", "2", NULL);
    fail("exec failed\n");
}

static void allocates(long rounds) {
    churn(rounds, 8);
}

MAIN(SCENARIO(split), SCENARIO(waits_and_computes), SCENARIO(stays_blocked), SCENARIO(small_pages), SCENARIO(huge_pages),
     SCENARIO(asks), SCENARIO(short_threads), SCENARIO(touches_then_execs), SCENARIO(allocates))
