/* Long-running programs that stand in for services, and a workload that keeps starting
 * processes. */
#include "common.h"

#include <sys/wait.h>

FRAME static void leak_session(size_t bytes) {
    keep(memset(keep(malloc(bytes)), 1, bytes));
}

/* Each bit of `path` chooses between two calls, so each path has a stack of its own. */
FRAME static void descend(long path, int bits, void (*leaf)(size_t)) {
    if (bits == 0) {
        leaf(24);
    } else if (path & 1) {
        descend(path >> 1, bits - 1, leaf);
        keep(&path);
    } else {
        descend(path >> 1, bits - 1, leaf);
        keep(&bits);
    }
    keep(NULL);
}

static void leaks_from_many_stacks(long count) {
    rendezvous();
    for (long path = 0; path < count; path++) descend(path, 16, leak_session);
    rendezvous();
}

static void use_briefly(size_t bytes) {
    free(keep(malloc(bytes << 12)));
}

static void leaks_and_then_churns(long count) {
    rendezvous();
    leak_session(1 << 20);
    rendezvous();
    for (long path = 0; path < count; path++) descend(path, 60, use_briefly);
    rendezvous();
}

/* Frees everything that it allocates. */
static void serves(long unused) {
    say("ready\n");
    for (;;) {
        churn(1, 4);
        usleep(500000);
    }
}

/* Leaks the given number of KiB, fifty times a second. */
static void leaks(long kibibytes) {
    say("ready\n");
    for (;;) {
        leak_session((size_t)kibibytes << 10);
        usleep(20000);
    }
}

/* Like `leaks`, but first waits for input. */
static void leaks_on_cue(long kibibytes) {
    rendezvous();
    leaks(kibibytes);
}

static void *work(void *unused) {
    name_thread("worker");
    churn(1, 4);
    leak_session(1000);
    return unused;
}

/* On each byte of input, starts the given number of threads, which each leak 1,000 bytes. */
static void leaks_in_threads(long threads) {
    for (;;) {
        rendezvous();
        for (long at = 0; at < threads; at++) join(start(work, NULL));
    }
}

FRAME static void compute(void) {
    for (int at = 0; at < 1000000; at++) keep(NULL);
}

static void computes(long unused) {
    say("ready\n");
    for (;;) {
        compute();
        churn(1, 1);
    }
}

static void ends_at_once(long unused) {}

/* Lives just long enough to be traced, and starts ten threads. */
static void short_lived(long unused) {
    usleep(60000);
    for (int at = 0; at < 10; at++) join(start(work, NULL));
}

/* Starts the given number of short-lived processes, eight at a time, and as many threads. */
static void spawns(long children) {
    rendezvous();
    for (long at = 0; at < children; at++) {
        if (at >= 8) CHECK(wait(NULL) > 0);
        if (fork() == 0) {
            execl("/proc/self/exe", "service", "short_lived", NULL);
            _exit(97);
        }
        join(start(work, NULL));
    }
    while (wait(NULL) > 0) {}
    rendezvous();
}

MAIN(SCENARIO(serves), SCENARIO(leaks), SCENARIO(leaks_on_cue), SCENARIO(leaks_in_threads), SCENARIO(computes),
     SCENARIO(ends_at_once), SCENARIO(short_lived), SCENARIO(spawns), SCENARIO(leaks_from_many_stacks),
     SCENARIO(leaks_and_then_churns))
