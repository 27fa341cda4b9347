/* Pools over malloc, with a cache for each thread or one list for all. */
#include "queue.h"

#define _SDT_HAS_SEMAPHORES 1 /* NOLINT(bugprone-reserved-identifier) */
#include <sys/mman.h>
#include <sys/sdt.h>

enum { BLOCK = 256, ROUND = 2000 };

struct node {
    struct node *next;
};

static enum { UNFLUSHED, FLUSHED, SHARED } policy;
static __thread struct node *cache;
static struct node *shared;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *blocks[ROUND];

FRAME static void *pool_refill(size_t size) {
    return keep(memset(keep(malloc(size)), 1, size));
}

FRAME void *pool_get(size_t size) {
    struct node **list = policy == SHARED ? &shared : &cache;
    pthread_mutex_lock(&lock);
    struct node *block = *list;
    if (block) *list = block->next;
    pthread_mutex_unlock(&lock);
    return block ? block : pool_refill(size);
}

FRAME void pool_put(void *block) {
    struct node **list = policy == SHARED ? &shared : &cache;
    pthread_mutex_lock(&lock);
    ((struct node *)block)->next = *list;
    *list = block;
    pthread_mutex_unlock(&lock);
}

FRAME static void finish_requests(void) {
    for (size_t at = 0; at < ROUND; at++) pool_put(blocks[at]);
}

static void *release_and_exit(void *unused) {
    name_thread("releaser");
    finish_requests();
    while (policy == FLUSHED && cache) {
        struct node *next = cache->next;
        free(cache);
        cache = next;
    }
    return unused;
}

/* The argument selects the caching policy. */
static void rounds(long how) {
    policy = how;
    for (int round = 0; round < 30; round++) {
        for (size_t at = 0; at < ROUND; at++) blocks[at] = pool_get(BLOCK);
        join(start(release_and_exit, NULL));
        usleep(10000);
    }
}

static long amount;

static void *take(void *unused) {
    name_thread("taker");
    for (long at = 0; at < amount; at++) push(pool_get(BLOCK));
    push(NULL);
    return unused;
}

static void *give(void *unused) {
    name_thread("giver");
    for (void *block; (block = pop());) pool_put(block);
    return unused;
}

static void handover(long count) {
    policy = SHARED;
    amount = count;
    pthread_t giver = start(give, NULL);
    join(start(take, NULL));
    join(giver);
}

/* The releasing thread keeps running, and its cache only grows. */
static void hoarder(long count) {
    amount = count;
    start(give, NULL);
    for (long at = 0; at < count; at++) {
        push(pool_get(BLOCK));
        if (at % 100 == 0) usleep(1000);
    }
}

static pthread_barrier_t side_by_side;

static void *take_and_give(void *unused) {
    void *held[64];
    name_thread("worker");
    for (long round = 0; round < amount; round++) {
        for (size_t at = 0; at < COUNT(held); at++) held[at] = pool_get(BLOCK);
        for (size_t at = 0; at < COUNT(held); at++) pool_put(held[at]);
    }
    pthread_barrier_wait(&side_by_side);
    return unused;
}

static void own_blocks(long count) {
    pthread_t threads[8];
    CHECK(pthread_barrier_init(&side_by_side, NULL, COUNT(threads)) == 0);
    amount = count;
    for (size_t at = 0; at < COUNT(threads); at++) threads[at] = start(take_and_give, NULL);
    for (size_t at = 0; at < COUNT(threads); at++) join(threads[at]);
}

/* Ends in a tail call to malloc, so this path has no return instruction of its own. */
FRAME void *jump_get(size_t size) {
    struct node *block = cache;
    if (!block) return malloc(size);
    cache = block->next;
    return block;
}

FRAME int out_get(int flags, size_t size, void **block) {
    *block = pool_get(size);
    return flags;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
__attribute__((section(".probes"))) volatile unsigned short app_take_semaphore, app_give_semaphore;
/* NOLINTEND(bugprone-reserved-identifier) */

/* A pool with USDT markers, as an inlined pool would need. The markers are skipped unless a tracer
 * enables them. */
FRAME static void *marked_get(size_t size) {
    void *block = pool_get(size);
    if (app_take_semaphore) DTRACE_PROBE2(app, take, block, size);
    return block;
}

FRAME static void marked_put(void *block) {
    if (app_give_semaphore) DTRACE_PROBE1(app, give, block);
    pool_put(block);
}

static void *other_ways(void *unused) {
    for (size_t at = 0; at < 10; at++) blocks[at] = keep(jump_get(100));
    for (size_t at = 10; at < 30; at++) CHECK(out_get(0, 200, &blocks[at]) == 0);
    for (size_t at = 30; at < 60; at++) blocks[at] = marked_get(300);
    for (size_t at = 0; at < 60; at += 2) marked_put(blocks[at]);
    return unused;
}

static void ways(long unused) {
    join(start(other_ways, NULL));
}

static void *release_slabs(void *unused) {
    for (size_t at = 0; at < 300; at++) pool_put(blocks[at]);
    return unused;
}

/* Of three slabs whose blocks an exited thread released, one is freed and one unmapped. */
static void slabs(long unused) {
    size_t size = (size_t)100 * BLOCK;
    char *all[] = {malloc(size), mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), malloc(size)};
    for (size_t at = 0; at < 300; at++) pool_put(all[at / 100] + at % 100 * BLOCK);
    for (size_t at = 0; at < 300; at++) blocks[at] = pool_get(BLOCK);
    join(start(release_slabs, NULL));
    free(all[0]);
    CHECK(munmap(all[1], size) == 0);
}

MAIN(SCENARIO(rounds), SCENARIO(handover), SCENARIO(hoarder), SCENARIO(own_blocks), SCENARIO(ways), SCENARIO(slabs))
