/* A small server with a leak, for `cargo xtask demo`.
 *
 * A reader thread hands requests to short-lived workers. Each worker opens a session for every
 * request, and forgets to close it when the request turns out to be malformed. */
#include "queue.h"

#include <stdio.h>

struct request {
    long number;
    char body[200];
};

FRAME static char *open_session(const struct request *request) {
    char *session = malloc(4096);
    CHECK(session);
    return keep(memset(session, request->body[0], 4096));
}

FRAME static void handle_request(struct request *request) {
    char *session = open_session(request);
    if (request->number % 10 != 0) free(session);
    free(request);
}

static void *worker(void *unused) {
    name_thread("worker");
    for (int served = 0; served < 1000; served++) handle_request(pop());
    return unused;
}

FRAME static struct request *read_request(long number) {
    struct request *request = calloc(1, sizeof *request);
    CHECK(request);
    request->number = number;
    return request;
}

static void *reader(void *unused) {
    name_thread("reader");
    for (long number = 0; number < 3000; number++) push(read_request(number));
    return unused;
}

int main(void) {
    pthread_t reading = start(reader, NULL);
    for (int shift = 0; shift < 3; shift++) join(start(worker, NULL));
    join(reading);
    puts("served 3000 requests");
    return 0;
}
