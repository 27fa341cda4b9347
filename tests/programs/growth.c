/* The ways in which a process grows, and some that only look like growth. Each scenario takes about
 * a second. */
#include "queue.h"

#include <fcntl.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

enum { KIB = 1 << 10, MIB = 1 << 20, STEPS = 100 };

static void *filled(void *block, size_t size) {
    CHECK(block && block != MAP_FAILED);
    return keep(memset(block, 1, size));
}

static char *map(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

FRAME static void remember_request(void) {
    for (int at = 0; at < 100; at++) filled(malloc(2000), 2000);
}

static void leak_in_churn(long unused) {
    for (int step = 0; step < STEPS; step++) {
        churn(40, 64);
        remember_request();
        usleep(5000);
    }
}

static void *entries[200000];

FRAME static void add_entry(size_t at, size_t size) {
    free(entries[at]);
    entries[at] = filled(malloc(size), size);
}

static void cache_fills(long unused) {
    for (size_t at = 0; at < (size_t)STEPS * 1000; at++) {
        add_entry(at % 20000, 1000);
        if (at % 1000 == 0) usleep(5000);
    }
}

static void cache_turns_over(long unused) {
    for (size_t at = 0; at < 100000; at++) add_entry(at, 500);
    rendezvous();
    for (size_t at = 0; at < 100000; at++) {
        add_entry(at, 500);
        if (at % 1000 == 0) usleep(10000);
    }
    rendezvous();
}

/* With a nonzero argument, asks the allocator to return its free pages to the kernel. */
static void scattered_frees(long trim) {
    for (size_t at = 0; at < 100000; at++) add_entry(at, 1000);
    for (size_t at = 0; at < 100000; at++) {
        if (at % 100 != 99) free(entries[at]);
    }
#ifdef __GLIBC__
    if (trim) malloc_trim(0);
#endif

    usleep(700000);
}

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t everyone;

/* The thread's last block keeps its arena from shrinking. */
static void *fill_and_empty(void *unused) {
    free(keep(malloc(1)));
    pthread_barrier_wait(&everyone);
    pthread_mutex_lock(&turn);
    for (size_t at = 0; at < 1500; at++) entries[at] = filled(malloc(4000), 4000);
    for (size_t at = 0; at < 1499; at++) free(entries[at]);
    pthread_mutex_unlock(&turn);
    pthread_barrier_wait(&everyone);
    for (;;) pause();
    return unused;
}

static void arenas(long unused) {
    pthread_barrier_init(&everyone, NULL, 9);
    for (int at = 0; at < 8; at++) start(fill_and_empty, NULL);
    for (int at = 0; at < 2; at++) pthread_barrier_wait(&everyone);
    usleep(700000);
}

/* Unmaps the middle of each MiB, which leaves 512 KiB in two pieces. */
FRAME static void map_buffer(void) {
    char *buffer = filled(map(MIB), MIB);
    CHECK(munmap(buffer + (size_t)256 * KIB, (size_t)512 * KIB) == 0);
}

FRAME static char *grow_table(char *table, size_t from, size_t to) {
    return filled(mremap(table, from, to, MREMAP_MAYMOVE), to);
}

FRAME static void use_scratch(void) {
    char *scratch = filled(map(MIB), MIB);
    CHECK(madvise(scratch, MIB / 2, MADV_DONTNEED) == 0 && munmap(scratch, MIB) == 0);
    keep(NULL);
}

static void leaks_mappings(long unused) {
    size_t part = (size_t)64 * KIB;
    char *table = map(part);
    for (size_t step = 1; step <= STEPS; step++) {
        map_buffer();
        table = grow_table(table, step * part, (step + 1) * part);
        use_scratch();
        free(filled(malloc((size_t)40 * MIB), 1));
        usleep(5000);
    }
}

/* Maps a few arenas, as a language runtime does at startup. */
static void maps_arenas(long unused) {
    for (int step = 0; step < 3; step++) {
        churn(1, 8);
        filled(map(MIB), MIB);
        usleep(100000);
    }
}

static void *handle(void *unused) {
    return unused;
}

FRAME static void start_handler(void) {
    keep((void *)start(handle, NULL));
}

static void never_joins(long unused) {
    for (int step = 0; step < STEPS; step++) {
        start_handler();
        usleep(7000);
    }
}

/* A runtime with its own heap, whose finalizer thread unmaps each buffer, at once or after a
 * delay. */
static const size_t BUFFER = (size_t)50 * MIB;
static atomic_int unreleased;
static long lag;

FRAME static void render(char *buffer) {
    for (size_t at = 0; at < BUFFER; at += (size_t)4 * KIB) buffer[at] = 1;
    keep(buffer);
}

static void *work(void *rounds) {
    for (long round = 0; round < (long)rounds; round++) {
        while (unreleased >= lag) usleep(100);
        unreleased++;
        char *buffer = map(BUFFER);
        madvise(buffer, BUFFER, MADV_HUGEPAGE);
        render(buffer);
        push(buffer);
    }
    return NULL;
}

static void *finalize(void *unused) {
    name_thread("finalizer");
    for (void *buffer; (buffer = pop()); unreleased--) {
        if (lag > 4 && unreleased < lag) usleep(100000);
        CHECK(munmap(buffer, BUFFER) == 0);
    }
    return unused;
}

/* Four workers share 100 rounds. The argument is the number of buffers that may wait for the
 * finalizer. */
static void own_heap(long max_lag) {
    pthread_t workers[4];
    lag = max_lag;
    pthread_t finalizer = start(finalize, NULL);
    for (size_t at = 0; at < COUNT(workers); at++) workers[at] = start(work, (void *)25);
    for (size_t at = 0; at < COUNT(workers); at++) join(workers[at]);
    lag = 0;
    push(NULL);
    join(finalizer);
}

static void spike(size_t size) {
    CHECK(munmap(filled(map(size), size), size) == 0);
}

/* The second spike is smaller, so it does not move the kernel's high-water mark. */
static void spikes_twice(long unused) {
    spike((size_t)64 * MIB);
    rendezvous();
    spike((size_t)8 * MIB);
    rendezvous();
}

static void grows_and_execs(long unused) {
    filled(malloc((size_t)8 * MIB), (size_t)8 * MIB);
    CHECK(execl("/usr/bin/env", "env", "--version", NULL) == 0);
}

static void never_closes(long files) {
    for (long at = 0; at < files; at++) {
        FILE *file = keep(fopen("/dev/zero", "r"));
        CHECK(file && fgetc(file) == 0);
    }
}

/* A recording has the level of the heap only at its ticks, which may be an eighth of the run apart.
 * So the last hundredth takes longer than that. */
static void grows_and_tidies_up(long unused) {
    for (size_t at = 0; at < 30000; at++) {
        add_entry(at, 1000);
        if (at % (at < 29700 ? 100 : 5) == 0) usleep(8000);
    }
    for (size_t at = 0; at < 30000; at++) free(entries[at]);
}

/* Writes to standard input, which the test makes a file on a tmpfs. */
static void fills_tmpfs(long unused) {
    static char page[256 * KIB];
    for (int step = 0; step < 2 * STEPS; step++) {
        churn(1, 1);
        CHECK(write(STDIN_FILENO, page, sizeof page) > 0);
        usleep(7000);
    }
}

static void leak_into_holes(long unused) {
    for (size_t at = 0; at < 60000; at++) add_entry(at, 2000);
    for (size_t at = 0; at < 60000; at++) {
        if (at % 1000 == 999) continue;
        free(entries[at]);
        entries[at] = NULL;
    }
    leak_in_churn(0);
}

FRAME static void parse_map(unsigned path, int depth);

FRAME static void parse_list(unsigned path, int depth) {
    if (depth == 0) filled(malloc(1000), 1000);
    if (depth > 0) (path & 1 ? parse_map : parse_list)(path >> 1, depth - 1);
    keep(NULL);
}

FRAME static void parse_map(unsigned path, int depth) {
    (path & 1 && depth > 1 ? parse_map : parse_list)(path >> 1, depth - 1);
    keep(NULL);
}

static void leak_by_many_stacks(long unused) {
    for (unsigned request = 0; request < 30 * STEPS; request++) {
        parse_list(request, 16);
        if (request % 30 == 0) usleep(5000);
    }
}

FRAME static void reserve_log(void) {
    entries[0] = malloc(256L * MIB);
}

static void fills_one_block(long unused) {
    reserve_log();
    for (long step = 0; step < 2L * STEPS; step++) {
        filled((char *)entries[0] + step * 256 * KIB, 256L * KIB);
        usleep(7000);
    }
}

FRAME static void *checked_malloc(size_t size) {
    return filled(malloc(size), size);
}

FRAME static void lose_reply(void) {
    keep(checked_malloc(30000));
}

static void leak_through_wrapper(long unused) {
    free(checked_malloc(40));
    lose_reply();
    lose_reply();
}

static void holds_one_block(long unused) {
    for (long round = 0; round < 3000000; round++) free(keep(malloc(4096)));
}

MAIN(SCENARIO(leak_into_holes), SCENARIO(leak_by_many_stacks), SCENARIO(fills_one_block),
     SCENARIO(leak_through_wrapper), SCENARIO(holds_one_block),
     SCENARIO(leak_in_churn), SCENARIO(cache_fills), SCENARIO(cache_turns_over), SCENARIO(scattered_frees),
     SCENARIO(arenas), SCENARIO(leaks_mappings), SCENARIO(never_joins), SCENARIO(own_heap), SCENARIO(fills_tmpfs),
     SCENARIO(spikes_twice), SCENARIO(grows_and_execs), SCENARIO(never_closes), SCENARIO(maps_arenas),
     SCENARIO(grows_and_tidies_up))
