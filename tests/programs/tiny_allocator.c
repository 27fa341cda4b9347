/* A program with an allocator of its own that has only malloc and free. */
#include "common.h"

static char arena[1 << 20];
static size_t used;

FRAME void *malloc(size_t size) {
    size_t rounded = (size + 15) & ~(size_t)15;
    if (rounded > sizeof arena - used) return NULL;
    used += rounded;
    return arena + used - rounded;
}

FRAME void free(void *block) {
    keep(block);
}

FRAME static void use(long blocks) {
    for (long at = 0; at < blocks; at++) {
        void *block = keep(malloc(24));
        if (at % 2) free(block);
    }
}

MAIN(SCENARIO(use))
