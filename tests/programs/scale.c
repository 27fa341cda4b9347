/* A given number of live blocks or threads, for the benchmark. */
#include "common.h"

enum { BLOCKS_A_THREAD = 100, STACK = 64 << 10 };

static void live_blocks(long count) {
    for (long at = 0; at < count; at++) keep(malloc(16));
}

static pthread_barrier_t barrier;

static void *hold_blocks(void *unused) {
    live_blocks(BLOCKS_A_THREAD);
    pthread_barrier_wait(&barrier);
    return unused;
}

/* All the threads are alive at the same time. */
static void live_threads(long count) {
    static pthread_t threads[10000];
    pthread_attr_t small;
    CHECK(count <= (long)COUNT(threads) && pthread_barrier_init(&barrier, NULL, count + 1) == 0);
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, STACK) == 0);
    for (long at = 0; at < count; at++) CHECK(pthread_create(&threads[at], &small, hold_blocks, NULL) == 0);
    pthread_barrier_wait(&barrier);
    for (long at = 0; at < count; at++) join(threads[at]);
}

MAIN(SCENARIO(live_blocks), SCENARIO(live_threads))
