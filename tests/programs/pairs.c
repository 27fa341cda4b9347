/* The benchmark's loop: prints the nanoseconds that one malloc and free of 16 to 128 bytes take. */
#include "common.h"

#include <stdio.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

FRAME static void loop(long pairs) {
    for (long at = 0; at < pairs; at++) free(keep(malloc(16 + at % 8 * 16)));
}

static void timed(long pairs) {
    rendezvous();
    loop(pairs / 10);
    double begun = now();
    loop(pairs);
    printf("pair %.2f\n", (now() - begun) / (double)pairs);
}

MAIN(SCENARIO(timed))
