/* Trees of processes that exist before a tracer attaches. Each ends with its standard input. */
#include "common.h"

#include <poll.h>
#include <stdbool.h>
#include <sys/wait.h>

static bool has_input(int milliseconds) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, milliseconds) != 0;
}

static void reap_all(void) {
    while (wait(NULL) > 0) {}
}

FRAME static void work(void) {
    while (!has_input(10)) keep(malloc(300));
}

static void *fork_worker(void *unused) {
    if (fork() == 0) {
        work();
        _exit(0);
    }
    return NULL;
}

/* One worker is forked by a second thread, and one is a grandchild. */
static void workers(long unused) {
    join(start(fork_worker, NULL));
    if (fork() == 0) {
        fork_worker(NULL);
        say("ready\n");
        reap_all();
        _exit(0);
    }
    reap_all();
}

/* The newest process keeps forking the next, up to a number of generations. */
static void grows(long generations) {
    say("ready\n");
    while (generations-- > 0 && !has_input(15) && fork() == 0) {}
    if (generations < 0) say("grown\n");
    has_input(-1);
    reap_all();
}

MAIN(SCENARIO(workers), SCENARIO(grows))
