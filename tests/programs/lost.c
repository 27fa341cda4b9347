/* Programs that end with known blocks lost, and known blocks held. */
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>

#include "common.h"

struct node {
    struct node *parent, *child;
};

void *volatile settings;
void *volatile history[100000];
static atomic_int started, is_torn_down;

FRAME static void lose(size_t bytes) {
    keep(memset(malloc(bytes), 1, bytes));
}

FRAME static void *load_settings(void *unused) {
    settings = keep(memset(malloc(2 << 20), 1, 2 << 20));
    return NULL;
}

FRAME static struct node *new_child(struct node *parent) {
    struct node *child = keep(calloc(1, 24));
    child->parent = parent;
    return child;
}

/* The two blocks point to each other, so neither is the head. */
FRAME static void lose_family(void) {
    struct node *parent = keep(calloc(1, 40));
    parent->child = new_child(parent);
    keep(parent);
}

/* Has the only pointer to a list, which it keeps moving to new blocks. */
FRAME static void *juggle(void *unused) {
    struct node *head = calloc(1, sizeof *head);
    head->child = new_child(NULL);
    started++;
    for (size_t round = 0;; round++) {
        head = keep(realloc(head, sizeof *head + round % 7 * 400));
        CHECK(head != NULL);
    }
}

/* Ends the process with a failure if it runs for long after the exit handlers. */
FRAME static void *outstay(void *unused) {
    const struct timespec pause = {0, 100000};
    started++;
    for (int late = 0; late < 500; late += is_torn_down) nanosleep(&pause, NULL);
    _exit(77);
}

static void tear_down(void) {
    is_torn_down = 1;
}

static void exit_with_threads(void *(*work)(void *), int threads) {
    for (int index = 0; index < threads; index++) start(work, NULL);
    while (started < threads) usleep(1000);
    CHECK(atexit(tear_down) == 0);
}

FRAME static void build_list(long length) {
    for (long index = 0; index < length; index++) settings = new_child(settings);
}

static void pile_up(int keeps_every) {
    for (int index = 0; index < 600; index++) {
        void *block = keep(memset(malloc(8192), 1, 8192));
        if (keeps_every && index % keeps_every == 0) history[index] = block;
        usleep(2000);
    }
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    if (!strcmp(mode, "one")) {
        lose(48);
    } else if (!strcmp(mode, "kept")) {
        load_settings(NULL);
    } else if (!strcmp(mode, "kept_and_one")) {
        lose(48);
        load_settings(NULL);
    } else if (!strcmp(mode, "handed_over")) {
        CHECK(pthread_join(start(load_settings, NULL), NULL) == 0);
    } else if (!strcmp(mode, "many")) {
        for (int index = 0; index < 1000; index++) lose(100);
        load_settings(NULL);
    } else if (!strcmp(mode, "family")) {
        lose_family();
    } else if (!strcmp(mode, "child_loses")) {
        lose(1000);
        if (fork() == 0) lose(48);
        wait(NULL);
    } else if (!strcmp(mode, "jugglers")) {
        /* A new thread inherits vector registers, in which a stale pointer would hide the leak. */
        exit_with_threads(juggle, 4);
        lose(48);
    } else if (!strcmp(mode, "outstaying_thread")) {
        build_list(1000000);
        exit_with_threads(outstay, 1);
    } else if (!strcmp(mode, "killed")) {
        load_settings(NULL);
        CHECK(raise(SIGKILL) == 0);
    } else {
        CHECK(!strcmp(mode, "piles_up") && count == 3);
        pile_up((int)strtol(arguments[2], NULL, 10));
    }
    return 0;
}
