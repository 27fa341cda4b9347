/* Workloads that lose nothing, and whose memory has reached its limit after two seconds. */
#include "pace.h"

#include <stdio.h>

/* These are not static, so that the compiler keeps the stores that make blocks reachable. */
struct node *entries;
void *slots[4096];

static void steady(long requests) {
    while (running()) serve_requests(requests);
}

/* Loads 20 MiB, which it never frees. */
static void warm_up(long unused) {
    EACH_BATCH {
        for (int at = 0; batch < 80 && at < 64; at++) push(&entries, ALLOCATE(4096));
        serve_requests(LIGHT);
    }
}

/* Builds each of its tables on first use. */
static void lazy_tables(long unused) {
    while (running()) {
        for (int lookup = 0; lookup < 8; lookup++) {
            void **table = &slots[below(100)];
            if (!*table) *table = ALLOCATE(32768);
        }
        serve_requests(LIGHT);
    }
}

FRAME static void replace(void **slot, size_t size) {
    free(*slot);
    *slot = ALLOCATE(size);
}

/* Replaces so many random entries in each batch. */
static void random_eviction(long replacements) {
    for (size_t at = 0; at < COUNT(slots); at++) replace(&slots[at], 64 + below(4096));
    while (running()) {
        for (long at = 0; at < replacements; at++) {
            replace(&slots[below(COUNT(slots))], 64 + below(4096));
        }
    }
}

/* Collects records, and flushes them after so many batches. */
static void sawtooth(long period) {
    EACH_BATCH {
        if (batch % period == 0) free_list(&entries);
        for (int at = 0; at < 50; at++) push(&entries, ALLOCATE(1000));
    }
}

/* The number of open connections rises and falls. */
static void waves(long period) {
    long open = 0;
    EACH_BATCH {
        long wanted = 20 * (period / 2 - labs(batch % period - period / 2));
        while (open < wanted) slots[open++] = ALLOCATE(8192);
        while (open > wanted) free(slots[--open]);
        serve_requests(open / 20);
    }
}

static void *answer(void *unused) {
    serve_requests(LIGHT);
    return ALLOCATE(2048);
}

static void thread_per_request(long unused) {
    while (running()) free(join(start(answer, NULL)));
}

/* The blocks outlive their threads, but the cache is bounded. */
static void threads_fill_ring(long unused) {
    EACH_BATCH {
        for (long at = 4 * batch; at < 4 * batch + 4; at++) {
            free(slots[at % 256]);
            slots[at % 256] = join(start(answer, NULL));
        }
    }
}

static void *consume(void *channel) {
    void *message;
    for (long count = 0; read(*(int *)channel, &message, sizeof message) > 0; count++) {
        free(message);
        if (count % 500 == 0) usleep(100000);
    }
    return NULL;
}

/* The consumer stalls now and then, and catches up. */
static void queue(long unused) {
    int channel[2];
    CHECK(pipe(channel) == 0);
    pthread_t consumer = start(consume, channel);
    while (running()) {
        for (int at = 0; at < 20; at++) {
            void *message = ALLOCATE(3000);
            CHECK(write(channel[1], &message, sizeof message) > 0);
        }
    }
    close(channel[1]);
    join(consumer);
}

static void fork_per_request(long unused) {
    EACH_BATCH {
        serve_requests(LIGHT);
        if (batch % 20 != 0) continue;
        if (fork() == 0) {
            serve_requests(HEAVY);
            _exit(0);
        }
        CHECK(wait(NULL) > 0);
    }
}

/* A buffer grows to fit the largest message. */
static void reused_buffer(long unused) {
    size_t capacity = 0;
    while (running()) {
        size_t size = (1 + below(16)) << 16;
        if (size > capacity) slots[0] = realloc(slots[0], capacity = size);
        touch(slots[0], size);
    }
}

static void mapped_ring(long unused) {
    EACH_BATCH {
        void **slot = &slots[batch % 64];
        if (*slot) munmap(*slot, 65536);
        *slot = MAP(65536);
        serve_requests(LIGHT);
    }
}

/* Builds a new configuration twice a second, and then frees the old one. */
static void reload(long unused) {
    EACH_BATCH {
        serve_requests(LIGHT);
        if (batch % 50 != 0) continue;
        struct node *old = entries;
        entries = NULL;
        for (int at = 0; at < 5000; at++) push(&entries, ALLOCATE(400));
        free_list(&old);
    }
}

/* Keeps released objects on a free list. */
static void object_pool(long unused) {
    EACH_BATCH {
        size_t count = batch == 50 ? 1000 : below(1000);
        for (size_t at = 0; at < count; at++) {
            slots[at] = entries;
            if (entries) entries = entries->next;
            else slots[at] = ALLOCATE(2000);
        }
        for (size_t at = 0; at < count; at++) push(&entries, slots[at]);
        serve_requests(LIGHT);
    }
}

static void reopened_files(long unused) {
    while (running()) {
        FILE *file = fopen("/proc/self/status", "r");
        char *line = NULL;
        size_t capacity = 0;
        CHECK(file);
        while (getline(&line, &capacity, file) > 0) free(keep(strdup(line)));
        free(line);
        fclose(file);
    }
}

MAIN(SCENARIO(steady), SCENARIO(warm_up), SCENARIO(lazy_tables), SCENARIO(random_eviction),
     SCENARIO(sawtooth), SCENARIO(waves), SCENARIO(thread_per_request), SCENARIO(threads_fill_ring),
     SCENARIO(queue), SCENARIO(fork_per_request), SCENARIO(reused_buffer), SCENARIO(mapped_ring),
     SCENARIO(reload), SCENARIO(object_pool), SCENARIO(reopened_files))
