/* Leaks that a page must show apart: two in one function, and a small one under a deep stack. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *volatile sink;

__attribute__((noipa)) static void loses_twice(void) {
    sink = malloc(300000);
    sink = malloc(200000);
}

__attribute__((noipa)) static void rare_leaf(void) { sink = malloc(16); }

__attribute__((noipa)) static void descends(int depth) {
    if (depth > 0) descends(depth - 1);
    else rare_leaf();
    sink = NULL;
}

/* Its whole life lies between two ticks. */
static void *leaks_briefly(void *unused) {
    loses_twice();
    descends(60);
    return NULL;
}

static void *hands_off(void *unused) { return malloc(70000); }

static void *joined(void *(*body)(void *), const char *name) {
    pthread_t thread;
    void *result = NULL;
    pthread_setname_np(pthread_self(), name);
    if (pthread_create(&thread, NULL, body, NULL) != 0) abort();
    pthread_join(thread, &result);
    pthread_setname_np(pthread_self(), "page_cases");
    return result;
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "frees_everything") == 0) {
        free(sink = malloc(100));
        return 0;
    }
    usleep(300000);
    joined(leaks_briefly, "leaker");
    void *block = joined(hands_off, "giver");
    usleep(600000);
    free(block);
    usleep(100000);
}
