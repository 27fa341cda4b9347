/* Stacks that are hard to unwind or to name. */
#include "common.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

FRAME static void leaf(void) {
    keep(malloc(123));
}

FRAME static void deep(long frames) {
    if (frames > 1) deep(frames - 1);
    else leaf();
    keep(NULL);
}

static inline __attribute__((always_inline)) void inner_inline(void) {
    keep(malloc(123)); /* the line that a test looks for */
}

static inline __attribute__((always_inline)) void outer_inline(void) {
    inner_inline();
}

FRAME static void inlined(long unused) {
    outer_inline();
}

/* Most pages of the frame are never touched. */
FRAME static void wide(long bytes) {
    char frame[bytes + 1];
    keep(frame);
    leaf();
    keep(frame);
}

FRAME static void handler(int unused) {
    leaf();
    keep(NULL);
}

/* With a nonzero argument, the handler runs on an alternate stack. */
FRAME static void signalled(long apart) {
    static char stack[1 << 16];
    stack_t alternate = {.ss_sp = stack, .ss_size = sizeof stack};
    struct sigaction action = {.sa_handler = handler, .sa_flags = apart ? SA_ONSTACK : 0};
    CHECK(sigaltstack(&alternate, NULL) == 0 && sigaction(SIGUSR1, &action, NULL) == 0);
    CHECK(raise(SIGUSR1) == 0);
}

static void left(long path, int steps);
static void right(long path, int steps);

static inline __attribute__((always_inline)) void step(long path, int steps) {
    if (steps == 0) keep(malloc(8));
    else (path & 1 ? right : left)(path >> 1, steps - 1);
}

FRAME static void left(long path, int steps) {
    step(path, steps);
    keep("left");
}

FRAME static void right(long path, int steps) {
    step(path, steps);
    keep("right");
}

static void distinct(long stacks) {
    for (long path = 0; path < stacks; path++) left(path, 17);
}

static void *ten_stacks(void *first) {
    name_thread("worker");
    for (long path = 0; path < 10; path++) left(*(long *)first + path, 17);
    return NULL;
}

/* Allocates from the given number of distinct stacks, on a tenth as many threads. */
static void crowded(long stacks) {
    for (long path = 0; path < stacks; path += 10) join(start(ten_stacks, &path));
}

static void *call_plugin(const char *file, const char *function) {
    void *library = dlopen(file, RTLD_NOW);
    CHECK(library);
    void *address = dlsym(library, function);
    ((void (*)(void))address)();
    CHECK(dlclose(library) == 0);
    return address;
}

static void plugins(long rounds) {
    rendezvous();
    long at_one_address = 0;
    for (long round = 0; round < rounds; round++) {
        void *first = call_plugin("libplugin_a.so", "plugin_a");
        at_one_address += call_plugin("libplugin_b.so", "plugin_b") == first;
    }
    /* A gate whose ring grows can take or free that address, at most three times. */
    CHECK(at_one_address >= rounds - 3);
}

FRAME static void late_allocator(long blocks) {
    void *library = dlopen("libmimalloc.so.2", RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    void *(*allocate)(size_t) = (void *(*)(size_t))dlsym(library, "mi_malloc");
    for (long at = 0; at < blocks; at++) keep(allocate(55));
    leaf();
    keep(NULL);
}

/* Calls leaf through generated code that keeps a frame pointer, and names it in a perf map. */
#ifdef __aarch64__
/* A frame pointer does not tell where its frame ends, so the caller needs one too. */
__attribute__((optimize("no-omit-frame-pointer")))
#endif
FRAME static void generated(long unused) {
#ifdef __aarch64__
    /* Like a compiler's, it has its frame record at the bottom of a larger frame. */
    static const unsigned code[] = {0xa9bd7bfd, 0x910003fd, 0xd63f0000, 0xa8c37bfd, 0xd65f03c0};
#else
    static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
#endif
    char text[64];
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof code);
    __builtin___clear_cache(page, (char *)page + sizeof code);
    CHECK(snprintf(text, sizeof text, "/tmp/perf-%d.map", getpid()) > 0);
    int map = open(text, O_WRONLY | O_TRUNC | (access(text, F_OK) == 0 ? 0 : O_CREAT), 0600);
    int len = snprintf(text, sizeof text, "%lx %zx script:main\n", (unsigned long)page, sizeof code);
    CHECK(write(map, text, len) == len);
    ((void (*)(void (*)(void)))page)(leaf);
    keep(NULL);
}

static void *odd_thread(void *unused) {
    name_thread("a;b\033[2J\n\"\xff 7");
    leaf();
    return unused;
}

static void odd_names(long unused) {
    join(start(odd_thread, NULL));
}

FRAME static void on_cue(long unused) {
    rendezvous();
    leaf();
    keep(NULL);
}

MAIN(SCENARIO(deep), SCENARIO(inlined), SCENARIO(wide), SCENARIO(signalled), SCENARIO(distinct),
     SCENARIO(plugins), SCENARIO(late_allocator), SCENARIO(generated), SCENARIO(odd_names),
     SCENARIO(on_cue), SCENARIO(crowded))
