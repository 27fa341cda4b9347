/* Helpers for workloads that work in batches until their standard input is closed. */
#pragma once

#include "../programs/common.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

/* Sleeps for 10 ms, and says whether to run another batch. */
static inline int running(void) {
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    return poll(&input, 1, 10) <= 0;
}

/* A loop whose body can read the counter `batch`. */
#define EACH_BATCH for (long batch = 0; running(); batch++)

/* A repeatable pseudo-random number below the limit. */
static inline size_t below(size_t limit) {
    static __thread unsigned long state = 1;
    CHECK(limit > 0);
    state = state * 6364136223846793005UL + 1442695040888963407UL;
    return (state >> 33) % limit;
}

/* Makes a block resident. It does not allocate, so the caller is the allocating function. */
static inline void *touch(void *block, size_t size) {
    CHECK(block && block != MAP_FAILED);
    return keep(memset(block, 1, size));
}

#define ALLOCATE(size) touch(malloc(size), size)
#define MAP(size) \
    touch(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size)

enum { LIGHT = 2, HEAVY = 150 };

/* Each request allocates eight blocks of about 1 KiB, and frees them. */
FRAME static void serve_requests(long requests) {
    for (long request = 0; request < requests; request++) {
        void *parts[8];
        for (size_t at = 0; at < COUNT(parts); at++) parts[at] = keep(malloc(16 + below(2048)));
        for (size_t at = 0; at < COUNT(parts); at++) free(parts[at]);
    }
}

struct node {
    struct node *next;
};

static inline void push(struct node **list, void *block) {
    ((struct node *)block)->next = *list;
    *list = (struct node *)block;
}

static inline void free_list(struct node **list) {
    while (*list) {
        struct node *first = *list;
        *list = first->next;
        free(first);
    }
}
