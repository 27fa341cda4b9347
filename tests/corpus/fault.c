/* A preloaded library that gives a program a leak where the program waits for input.
 *
 * FAULT="PROGRAM FUNCTION BYTES RATE" makes the program of that name call one of the functions
 * below RATE times a second. The tools that start the program are not affected. */
#include "../programs/common.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <time.h>

static void (*fault)(void);
static size_t bytes;
static double rate;
static void *volatile kept;

FRAME static void lose_record(void) {
    keep(memset(malloc(bytes), 1, bytes));
}

FRAME static void keep_record(void) {
    void **record = memset(malloc(bytes), 1, bytes);
    *record = kept;
    kept = record;
}

FRAME static void extend_journal(void) {
    static size_t length;
    kept = realloc(kept, length + bytes);
    memset((char *)kept + length, 1, bytes);
    length += bytes;
}

FRAME static void map_buffer(void) {
    void *buffer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    keep(memset(buffer, 1, bytes));
}

__attribute__((constructor)) static void configure(void) {
    const char *setting = getenv("FAULT");
    char program[64], function[64];
    CHECK(setting && sscanf(setting, "%63s %63s %zu %lf", program, function, &bytes, &rate) == 4);
    if (strcmp(program, program_invocation_short_name) != 0) return;
    if (strcmp(function, "lose_record") == 0) fault = lose_record;
    if (strcmp(function, "keep_record") == 0) fault = keep_record;
    if (strcmp(function, "extend_journal") == 0) fault = extend_journal;
    if (strcmp(function, "map_buffer") == 0) fault = map_buffer;
    CHECK(fault);
}

/* Makes the calls that are due. After a pause it catches up on a tenth of a second at most, so an
 * idle process hardly leaks. */
static void run_fault(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static double due;
    if (!fault || pthread_mutex_trylock(&lock) != 0) return;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = (double)time.tv_sec + (double)time.tv_nsec / 1e9;
    if (due < now - 0.1) due = now - 0.1;
    while (due < now) {
        fault();
        due += 1 / rate;
    }
    pthread_mutex_unlock(&lock);
}

#define FORWARD(name, ...)                     \
    static __typeof__(name) *next;             \
    if (!next) next = dlsym(RTLD_NEXT, #name); \
    run_fault();                               \
    return next(__VA_ARGS__)

ssize_t read(int file, void *buffer, size_t size) {
    FORWARD(read, file, buffer, size);
}

char *fgets(char *line, int size, FILE *file) {
    FORWARD(fgets, line, size, file);
}

ssize_t getdelim(char **line, size_t *size, int delimiter, FILE *file) {
    FORWARD(getdelim, line, size, delimiter, file);
}

int epoll_wait(int set, struct epoll_event *events, int count, int timeout) {
    FORWARD(epoll_wait, set, events, count, timeout);
}
