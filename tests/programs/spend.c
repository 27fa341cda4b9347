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

/* By the thread's own CPU clock, so that other work on the machine changes nothing. It is read
 * seldom, since each tracer on the machine adds to the time of a system call. */
static inline __attribute__((always_inline)) void compute(long milliseconds) {
    long end = nanoseconds(CLOCK_THREAD_CPUTIME_ID) + milliseconds * MILLISECOND;
    while (nanoseconds(CLOCK_THREAD_CPUTIME_ID) < end) {
        for (int round = 0; round < 100000; round++) keep(NULL);
    }
}

#define SPENDER(name, share) \
    FRAME static void name(long unit) { compute(unit * (share)); }

SPENDER(sixty, 6)
SPENDER(thirty, 3)
SPENDER(ten, 1)

static void *split_in_thread(void *unit) {
    sixty((long)unit);
    thirty((long)unit);
    ten((long)unit);
    return keep(NULL);
}

/* In a thread of a child, which have to be covered without having been named. */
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

static void *live_a_day(void *unused) {
    name_thread("worker");
    sleeps();
    waits();
    ten(1000);
    return keep(unused);
}

/* It prints the microseconds that the two waits took by its own clock. */
static void day(long unused) {
    pthread_mutex_lock(&lock);
    pthread_t worker = start(live_a_day, NULL);
    sleep(3);
    pthread_mutex_unlock(&lock);
    join(worker);
    printf("%ld %ld\n", slept / 1000, locked / 1000);
}

FRAME static void stays_blocked(long unused) {
    rendezvous();
    keep(NULL);
}

/* A read first makes two faults of one page. Before Linux 6.13 it would also break a huge page up. */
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

/* With a number, it changes its effective user first, which makes the kernel drop its perf events. */
static void touches_then_execs(long user) {
    small_pages(8);
    CHECK(seteuid(user) == 0);
    execl("/proc/self/exe", "spend", "small_pages", "2", NULL);
    fail("exec failed\n");
}

static void allocates(long rounds) {
    churn(rounds, 8);
}

MAIN(SCENARIO(split), SCENARIO(day), SCENARIO(stays_blocked), SCENARIO(small_pages), SCENARIO(huge_pages),
     SCENARIO(asks), SCENARIO(short_threads), SCENARIO(touches_then_execs), SCENARIO(allocates))
