/* The benchmark's loops, of malloc and free of 16 to 128 bytes. */
#include "common.h"

#include <stdio.h>
#include <time.h>

enum { MAX_THREADS = 64, BATCH = 20000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

FRAME static void loop(long pairs) {
    for (long at = 0; at < pairs; at++) free(keep(malloc(16 + at % 8 * 16)));
}

/* Prints the nanoseconds that a pair takes. */
static void timed(long pairs) {
    rendezvous();
    loop(pairs / 10);
    double begun = now();
    loop(pairs);
    printf("pair %.2f\n", (now() - begun) / (double)pairs);
}

/* Prints the nanoseconds that getppid takes, in the fastest of ten rounds. */
static void system_calls(long calls) {
    double least = 0;
    for (int round = 0; round < 10; round++) {
        double begun = now();
        for (long at = 0; at < calls; at++) getppid();
        double each = (now() - begun) / (double)calls;
        if (round == 0 || each < least) least = each;
    }
    printf("%.1f\n", least);
}

static long threads, share;
static pthread_barrier_t turn;
static void *batches[MAX_THREADS][BATCH];

static void *alone(void *unused) {
    loop(share);
    return unused;
}

/* Allocates a batch of blocks, and frees the batch of the neighbouring thread. */
static void *crossing(void *batch) {
    void **own = batch, **next = own + BATCH == batches[0] + threads * BATCH ? batches[0] : own + BATCH;
    for (long done = 0; done < share; done += BATCH) {
        for (long at = 0; at < BATCH; at++) own[at] = malloc(16 + at % 8 * 16);
        pthread_barrier_wait(&turn);
        for (long at = 0; at < BATCH; at++) free(next[at]);
        pthread_barrier_wait(&turn);
    }
    return NULL;
}

static void share_out(void *(*work)(void *), long count, long pairs) {
    pthread_t started[MAX_THREADS];
    threads = count;
    share = pairs / count;
    CHECK(pthread_barrier_init(&turn, NULL, (unsigned)count) == 0);
    for (long at = 0; at < count; at++) started[at] = start(work, batches[at]);
    for (long at = 0; at < count; at++) join(started[at]);
}

#define SHARED(name, work, count) \
    static void name(long pairs) { share_out(work, count, pairs); }

SHARED(two, alone, 2)
SHARED(eight, alone, 8)
SHARED(sixty_four, alone, 64)
SHARED(two_crossing, crossing, 2)
SHARED(eight_crossing, crossing, 8)

MAIN(SCENARIO(timed), SCENARIO(loop), SCENARIO(two), SCENARIO(eight), SCENARIO(sixty_four),
     SCENARIO(two_crossing), SCENARIO(eight_crossing), SCENARIO(system_calls))
