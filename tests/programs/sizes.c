/* Sequences of block sizes for the sampler. The tests compute the same ones. */
#include "common.h"

#include <sys/wait.h>

static size_t mixed_size(long at) {
    return (size_t)1 << ((unsigned long)at * 2654435761U >> 8) % 17;
}

#define PATTERN(name, size)                                           \
    static void name(long blocks) {                                   \
        for (long at = 0; at < blocks; at++) free(keep(malloc(size))); \
    }

PATTERN(small, 1 + at % 3)
PATTERN(large, 100000)
PATTERN(mixed, mixed_size(at))
PATTERN(periodic, at % 64 == 0 ? 65536 : 16)

/* 200 processes, each with a random stream of its own, that keep every 50th block. */
static void repeats(long blocks) {
    for (int repeat = 0; repeat < 200; repeat++) {
        if (fork() == 0) {
            for (long at = 0; at < blocks; at++) {
                void *block = keep(malloc(1 + mixed_size(at) / 16));
                if (at % 50 != 0) free(block);
            }
            _exit(0);
        }
        CHECK(wait(NULL) > 0);
    }
}

FRAME static void hoard(long blocks) {
    for (long at = 0; at < blocks; at++) {
        keep(malloc(100));
        if (at % 16 == 0) usleep(200);
    }
}

MAIN(SCENARIO(small), SCENARIO(large), SCENARIO(mixed), SCENARIO(periodic), SCENARIO(repeats), SCENARIO(hoard))
