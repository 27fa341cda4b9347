/* Allocates far too often for probes. */
#include "common.h"

#include <stdatomic.h>
#include <time.h>

enum { SLOTS = 1000, RECORD = 10000 };

static atomic_bool stopping;
static void *records[SLOTS];

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

FRAME static void *new_record(void) {
    return keep(memset(keep(malloc(RECORD)), 1, RECORD));
}

/* Makes a record every millisecond. Unless it leaks, each replaces an older one. */
static void *serve(void *leaks) {
    for (long made = milliseconds(); !stopping; churn(10, 8)) {
        if (made >= milliseconds()) continue;
        if (!leaks) free(records[made % SLOTS]);
        records[made++ % SLOTS] = new_record();
    }
    return NULL;
}

static void *wait_for_the_end(void *unused) {
    rendezvous();
    stopping = 1;
    return NULL;
}

static void fill(void) {
    for (size_t at = 0; at < SLOTS; at++) records[at] = new_record();
}

static void on_main_thread(long leaks) {
    fill();
    pthread_t waiter = start(wait_for_the_end, NULL);
    serve(leaks ? records : NULL);
    join(waiter);
}

/* glibc gives another thread an arena, which grows by mprotect. */
static void *serve_from_arena(void *leaks) {
    fill();
    start(wait_for_the_end, NULL);
    return serve(leaks);
}

static void on_other_thread(long leaks) {
    join(start(serve_from_arena, leaks ? records : NULL));
}

FRAME static void *before_burst(void) {
    return keep(malloc(100));
}

FRAME static void after_burst(void) {
    for (int at = 0; at < 7; at++) keep(malloc(200));
}

/* Waits for input before each step. The first block is freed while the probes are off. */
static void bursts_once(long unused) {
    rendezvous();
    void *early = before_burst();
    churn(500000, 8);
    free(early);
    rendezvous();
    after_burst();
}

MAIN(SCENARIO(on_main_thread), SCENARIO(on_other_thread), SCENARIO(bursts_once))
