/* Helpers for programs whose heap is known from their source. Only the last two functions
 * allocate. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* A function that shows in stacks under its own name. */
#define FRAME __attribute__((noinline, noclone))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define STRING(text) #text
#define LINE(number) STRING(number)
#define CHECK(claim) ((claim) ? (void)0 : fail(__FILE__ ":" LINE(__LINE__) ": " #claim "\n"))

__attribute__((noreturn)) static inline void fail(const char *message) {
    _exit(write(STDERR_FILENO, message, strlen(message)) < 0 ? 98 : 99);
}

/* Keeps the compiler from dropping an allocation or making it a tail call. */
static inline void *keep(void *block) {
    __asm__ volatile("" : "+r"(block) : : "memory");
    return block;
}

static inline void say(const char *line) {
    CHECK(write(STDOUT_FILENO, line, strlen(line)) > 0);
}

/* Prints "ready", and waits for a byte or the end of standard input. */
static inline void rendezvous(void) {
    char byte;
    say("ready\n");
    CHECK(read(STDIN_FILENO, &byte, 1) >= 0);
}

static inline void name_thread(const char *name) {
    prctl(PR_SET_NAME, name, 0, 0, 0);
}

static inline pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0);
    return thread;
}

static inline void *join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

static inline void churn(long rounds, size_t blocks) {
    void *held[64];
    for (long round = 0; round < rounds; round++) {
        for (size_t at = 0; at < blocks; at++) held[at] = keep(malloc(16 + at));
        for (size_t at = 0; at < blocks; at++) free(held[at]);
    }
}

/* Fails unless a block is zeroed, and keeps its bytes when it grows. */
static inline void verify_block(void) {
    unsigned char *block = (unsigned char *)keep(calloc(1, 64));
    CHECK(block && block[63] == 0);
    memset(block, 0xa5, 64);
    block = (unsigned char *)keep(realloc(block, 640));
    CHECK(block && block[63] == 0xa5);
    free(block);
}

struct scenario {
    const char *name;
    void (*run)(long number);
};

/* Runs the scenario that the first argument names, and passes it the second argument as a
 * number. */
#define MAIN(...)                                                                \
    int main(int argc, char **argv) {                                            \
        static const struct scenario all[] = {__VA_ARGS__};                      \
        for (size_t at = 0; argc > 1 && at < COUNT(all); at++) {                 \
            if (strcmp(argv[1], all[at].name) == 0) {                            \
                all[at].run(argc > 2 ? strtol(argv[2], NULL, 10) : 0);           \
                return 0;                                                        \
            }                                                                    \
        }                                                                        \
        fail("no such scenario\n");                                              \
    }
#define SCENARIO(name) {#name, name}
