/* Workloads that lose or gather memory for as long as they run. There are about 100 batches a
 * second. */
#include "pace.h"

/* These are not static, so that the compiler keeps the stores that make blocks reachable. */
struct node *entries;
void *slots[4096];

FRAME static void copy_header(size_t size) {
    ALLOCATE(size);
}

static void lose_beside(long requests, size_t size) {
    while (running()) {
        serve_requests(requests);
        copy_header(size);
    }
}

static void lose_in_light_churn(long size) {
    lose_beside(LIGHT, size);
}

static void lose_in_heavy_churn(long size) {
    lose_beside(HEAVY, size);
}

/* Loses 4 MB at once, every one and a half seconds. */
static void lose_in_bursts(long unused) {
    EACH_BATCH {
        serve_requests(LIGHT);
        for (int at = 0; batch % 150 == 20 && at < 1000; at++) copy_header(4000);
    }
}

FRAME static void load_entry(void **slot) {
    free(*slot);
    *slot = ALLOCATE(4096);
}

/* The bounded cache is far larger than the leak. */
static void lose_beside_cache(long unused) {
    for (size_t at = 0; at < COUNT(slots); at++) load_entry(&slots[at]);
    while (running()) {
        for (int at = 0; at < 40; at++) load_entry(&slots[below(COUNT(slots))]);
        copy_header(500);
    }
}

FRAME static void parse_message(int is_valid) {
    void *fields = ALLOCATE(600);
    if (!is_valid) return;
    free(fields);
}

/* One call in so many takes the path that does not free. */
static void error_path(long one_in) {
    while (running()) {
        for (int at = 0; at < 200; at++) parse_message(below(one_in) != 0);
    }
}

/* Two layers of allocation wrappers, with names that no list of wrappers has. */
FRAME static void *obtain(size_t size) {
    return ALLOCATE(size);
}

FRAME static void *obtain_with_trailer(size_t size) {
    return keep(obtain(size + 16));
}

FRAME static void open_cursor(void) {
    keep(obtain_with_trailer(900));
}

FRAME static void format_row(void) {
    free(obtain_with_trailer(32 + below(500)));
    free(obtain(64));
}

static void behind_wrapper(long unused) {
    while (running()) {
        for (int at = 0; at < 50; at++) format_row();
        open_cursor();
    }
}

FRAME static void visit(int depth) {
    if (depth == 0) copy_header(700);
    else visit(depth - 1);
    keep(NULL);
}

/* One line leaks through 40 different stacks. */
static void many_stacks(long unused) {
    while (running()) {
        serve_requests(LIGHT);
        visit((int)below(40));
    }
}

FRAME static void remember_request(size_t size) {
    push(&entries, ALLOCATE(size));
}

static void held_list(long size) {
    while (running()) {
        serve_requests(HEAVY);
        remember_request(size);
    }
}

static void freed_at_exit(long size) {
    held_list(size);
    free_list(&entries);
}

FRAME static void extend_log(size_t length, size_t more) {
    slots[0] = realloc(slots[0], length + more);
    touch((char *)slots[0] + length, more);
}

static void reallocated(long more) {
    EACH_BATCH {
        serve_requests(LIGHT);
        extend_log(batch * more, more);
    }
}

FRAME static void cache_response(void) {
    push(&entries, ALLOCATE(6000));
}

/* Only one of these threads runs at a time, so the cache needs no lock. */
static void *answer(void *unused) {
    serve_requests(LIGHT);
    cache_response();
    return NULL;
}

static void threads_fill_cache(long unused) {
    while (running()) join(start(answer, NULL));
}

FRAME static void map_segment(void) {
    MAP(32768);
}

static void lost_mappings(long unused) {
    while (running()) {
        serve_requests(LIGHT);
        map_segment();
    }
}

static void *run_job(void *unused) {
    serve_requests(LIGHT);
    return NULL;
}

FRAME static void start_job(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run_job, NULL) == 0);
}

static void unjoined_threads(long unused) {
    EACH_BATCH {
        if (batch % 5 == 0) start_job();
    }
}

/* The parent and two of its three workers are healthy. */
static void forked_worker(long size) {
    for (int worker = 0; worker < 3; worker++) {
        if (fork() != 0) continue;
        if (worker == 1) lose_in_light_churn(size);
        while (running()) serve_requests(LIGHT);
        exit(0);
    }
    while (running()) serve_requests(LIGHT);
    while (wait(NULL) > 0) continue;
}

MAIN(SCENARIO(lose_in_light_churn), SCENARIO(lose_in_heavy_churn), SCENARIO(lose_in_bursts),
     SCENARIO(lose_beside_cache), SCENARIO(error_path), SCENARIO(behind_wrapper),
     SCENARIO(many_stacks), SCENARIO(held_list), SCENARIO(freed_at_exit), SCENARIO(reallocated),
     SCENARIO(threads_fill_cache), SCENARIO(lost_mappings), SCENARIO(unjoined_threads),
     SCENARIO(forked_worker))
