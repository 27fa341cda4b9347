/* A program whose allocator puts a tag into the top byte of each pointer, which aarch64 ignores. */
#include "common.h"

#include <stdint.h>
#include <sys/mman.h>

enum { ARENA = 1 << 20, BLOCK = 48, TAG_SHIFT = 56 };

static size_t used;
static void *volatile kept[20];

FRAME void *malloc(size_t size) {
    /* No variable may point to the first block. */
    static uintptr_t inverted;
    if (!inverted) inverted = ~(uintptr_t)mmap(NULL, ARENA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t start = used + 16;
    used = start + ((size + 15) & ~(size_t)15);
    if (used > ARENA) return NULL;
    return (void *)((~inverted + start) | (uintptr_t)(1 + used / 16 % 15) << TAG_SHIFT);
}

FRAME void free(void *block) { keep(block); }

FRAME static void lose(void) {
    for (int at = 0; at < 10; at++) memset(keep(malloc(BLOCK)), 0, BLOCK);
}

FRAME static void hold(void) {
    for (size_t at = 0; at < COUNT(kept); at++) kept[at] = memset(keep(malloc(BLOCK)), 0, BLOCK);
}

int main(void) {
    lose();
    hold();
    churn(2, 8);
    return 0;
}
