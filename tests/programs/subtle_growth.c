/* Growth that the trend of sampled blocks does not show by itself. Each scenario does a fixed amount
 * of work between two waits on standard input. */
#include "common.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { KIB = 1 << 10, MIB = 1 << 20, STEPS = 150 };

static void *entries[100000];

static void *filled(void *block, size_t size) {
    CHECK(block && block != MAP_FAILED);
    return keep(memset(block, 1, size));
}

static void in_steps(void (*step)(size_t number)) {
    rendezvous();
    for (size_t number = 0; number < STEPS; number++) {
        step(number);
        usleep(10000);
    }
    rendezvous();
}

#define IN_STEPS(name, step) \
    static void name(long unused) { in_steps(step); }

FRAME static void keep_note(size_t at, size_t size) {
    free(entries[at]);
    entries[at] = filled(malloc(size), size);
}

static void note_beside_churn(size_t number) {
    churn(300, 64);
    for (int at = 0; at < 100; at++) free(keep(malloc((size_t)16 * MIB)));
    keep_note(number, 200);
}
IN_STEPS(keeps_little_beside_churn, note_beside_churn)

static void note_fifty(size_t number) {
    for (size_t at = 0; at < 50; at++) keep_note(number * 50 + at, 1000);
}

/* The new blocks fit into holes, so the process does not grow. */
static void keeps_in_holes(long unused) {
    for (size_t at = 0; at < 20000; at++) keep_note(at, 1000);
    for (size_t at = 0; at < 19999; at++) {
        free(entries[at]);
        entries[at] = NULL;
    }
    in_steps(note_fifty);
}

static void replace_one(size_t number) {
    keep_note(number, 1000);
}

static void turns_over_slowly(long unused) {
    for (size_t at = 0; at < STEPS; at++) keep_note(at, 1000);
    in_steps(replace_one);
}

static char *history;

static void write_history(size_t number) {
    filled(history + number * 128 * KIB, (size_t)128 * KIB);
}

static void fills_an_older_block(long unused) {
    history = keep(malloc((size_t)64 * MIB));
    in_steps(write_history);
}

static void *serve_request(void *number) {
    keep_note((size_t)number, 20000);
    return NULL;
}

static void serve_in_a_thread(size_t number) {
    join(start(serve_request, (void *)number));
}
IN_STEPS(threads_fill_a_cache, serve_in_a_thread)

static void copies_its_parents_pages(long unused) {
    history = filled(malloc((size_t)32 * MIB), (size_t)32 * MIB);
    if (fork() == 0) {
        usleep(200000);
        in_steps(write_history);
        _exit(0);
    }
    CHECK(wait(NULL) > 0);
    free(history);
}

static void fork_and_write(size_t number) {
    if (number % 5 != 0) return;
    if (fork() == 0) _exit(usleep(30000));
    CHECK(wait(NULL) > 0);
    filled(history, (size_t)16 * MIB);
}

/* Its pages are shared again and again, and each write to one is a fault, but nothing is copied. */
static void forks_for_each_request(long unused) {
    history = filled(malloc((size_t)16 * MIB), (size_t)16 * MIB);
    in_steps(fork_and_write);
}

static void give_up_lazily(size_t number) {
    void *pages = mmap(NULL, MIB / 2, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(madvise(filled(pages, MIB / 2), MIB / 2, MADV_FREE) == 0);
}
IN_STEPS(frees_lazily, give_up_lazily)

/* It looks in the current folder, whose removal drops the names. */
static void look_up_new_names(size_t number) {
    char name[160];
    for (int at = 0; at < 400; at++) {
        snprintf(name, sizeof name, "%zu-%0120d", number, at);
        CHECK(access(name, F_OK) != 0);
    }
}
IN_STEPS(looks_for_missing_files, look_up_new_names)

static void fill_a_socket(size_t number) {
    static char message[32 * KIB];
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    while (write(ends[0], message, sizeof message) > 0) continue;
}
IN_STEPS(never_reads_its_sockets, fill_a_socket)

FRAME static void append_to_vector(size_t number) {
    static size_t capacity = (size_t)16 * KIB;
    size_t used = number * 16 * KIB;
    if (used == capacity) capacity *= 2;
    if (used == 0 || used == capacity / 2) entries[0] = realloc(entries[0], capacity);
    filled((char *)entries[0] + used, (size_t)16 * KIB);
    usleep(10000);
}

static void frees_its_vector_at_the_end(long unused) {
    in_steps(append_to_vector);
    free(entries[0]);
}

FRAME static void take_buffer(size_t at) { entries[at] = filled(malloc(4000), 4000); }

/* All of its leaks are older than a trace that begins at its first wait. */
static void has_lost_buffers(long unused) {
    for (size_t at = 0; at < 1000; at++) take_buffer(0);
    rendezvous();
    for (size_t at = 0; at < 1000; at++) {
        free(entries[0]);
        take_buffer(0);
    }
    rendezvous();
}

MAIN(SCENARIO(frees_its_vector_at_the_end), SCENARIO(has_lost_buffers), SCENARIO(keeps_little_beside_churn),
     SCENARIO(keeps_in_holes), SCENARIO(turns_over_slowly),
     SCENARIO(fills_an_older_block), SCENARIO(threads_fill_a_cache), SCENARIO(copies_its_parents_pages),
     SCENARIO(forks_for_each_request), SCENARIO(frees_lazily), SCENARIO(looks_for_missing_files),
     SCENARIO(never_reads_its_sockets))
