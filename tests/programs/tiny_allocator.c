/* A program with an allocator of its own that has only malloc, free and new. */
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

/* Its `operator new` does not go through malloc. */
FRAME void *operator_new(size_t size) __asm__("_Znwm");
void *operator_new(size_t size) {
    used += 64;
    return size <= 64 ? arena + used - 64 : NULL;
}

FRAME static void construct(long unused) {
    keep(operator_new(40));
}

FRAME static void use(long blocks) {
    for (long at = 0; at < blocks; at++) {
        void *block = keep(malloc(24));
        if (at % 2) free(block);
    }
}

static void waits(long unused) {
    rendezvous();
}

MAIN(SCENARIO(use), SCENARIO(construct), SCENARIO(waits))
