/* The functions that newer allocators have added. With `OWN_ALLOCATOR` the program is an allocator
 * with the symbols of Google's tcmalloc. Otherwise it loads mimalloc. */
#include "common.h"

#include <dlfcn.h>

/* Makes two blocks, and frees one. */
#define CASE(name, make, release)                       \
    FRAME static void name(void) {                      \
        void *block = NULL;                             \
        for (int round = 0; round < 2; round++) {       \
            block = keep(make);                         \
            CHECK(block);                               \
        }                                               \
        (release);                                      \
        keep(NULL);                                     \
    }

#ifdef OWN_ALLOCATOR
static _Alignas(64) char arena[1 << 20];
static size_t used;

static inline __attribute__((always_inline)) void *take(size_t size) {
    size_t rounded = (size + 63) & ~(size_t)63;
    if (rounded > sizeof arena - used) return NULL;
    used += rounded;
    return arena + used - rounded;
}

struct sized {
    void *block;
    size_t size;
};

/* No function calls another, as in the real allocator. Memory is never reused, so it is zero. */
#define API __attribute__((noipa))
static volatile size_t frees;
API void *malloc(size_t size) { return take(size); }
API void *calloc(size_t count, size_t size) { return take(count * size); }
API void free(void *block) { frees += 1; }
API void free_sized(void *block, size_t size) { frees += 2; }
API void free_aligned_sized(void *block, size_t alignment, size_t size) { frees += 3; }
API void sdallocx(void *block, size_t size, int flags) { frees += 4; }
API struct sized new_with_size(size_t size) __asm__("__size_returning_new");
struct sized new_with_size(size_t size) { return (struct sized){take(size), size + 7}; }
API void *new_hot_or_cold(size_t size, char hint) __asm__("_Znwm12__hot_cold_t");
void *new_hot_or_cold(size_t size, char hint) { return take(size); }

static inline __attribute__((always_inline)) void *checked(struct sized result, size_t size) {
    CHECK(result.size == size + 7);
    return result.block;
}

CASE(by_free_sized, malloc(101), free_sized(block, 101))
CASE(by_free_aligned_sized, malloc(102), free_aligned_sized(block, 64, 102))
CASE(by_sdallocx, malloc(103), sdallocx(block, 103, 0))
CASE(by_size_returning_new, checked(new_with_size(104), 104), free(block))
CASE(by_hot_cold_new, new_hot_or_cold(105, 1), free(block))

static void sized(long unused) {
    by_free_sized();
    by_free_aligned_sized();
    by_sdallocx();
    by_size_returning_new();
    by_hot_cold_new();
}

MAIN(SCENARIO(sized))
#else
static void *library;
static size_t usable;

static void *(*mi(const char *name))() {
    void *(*function)() = (void *(*)())dlsym(library, name);
    CHECK(function);
    return function;
}

CASE(by_strdup, mi("mi_strdup")("eleven long"), mi("mi_free")(block))
CASE(by_strndup, mi("mi_strndup")("eleven long", 6UL), mi("mi_free_small")(block))
CASE(by_umalloc, mi("mi_umalloc")(101UL, &usable), mi("mi_ufree")(block, &usable))
CASE(by_ucalloc, mi("mi_ucalloc")(3UL, 34UL, &usable), mi("mi_ufree")(block, &usable))
CASE(by_urealloc, mi("mi_urealloc")(NULL, 103UL, &usable, &usable), mi("mi_cfree")(block))
CASE(by_umalloc_aligned, mi("mi_umalloc_aligned")(104UL, 64UL, &usable), mi("mi_free")(block))
CASE(by_uzalloc_aligned, mi("mi_uzalloc_aligned")(105UL, 64UL, &usable), mi("mi_free")(block))
CASE(by_umalloc_small, mi("mi_umalloc_small")(106UL, &usable), mi("mi_free")(block))

static void mimalloc(long waits) {
    library = dlopen("libmimalloc-conda.so", RTLD_NOW);
    CHECK(library);
    if (waits) rendezvous();
    mi("mi_free")(mi("mi_malloc")(1UL));
    by_strdup();
    by_strndup();
    by_umalloc();
    by_ucalloc();
    by_urealloc();
    by_umalloc_aligned();
    by_uzalloc_aligned();
    by_umalloc_small();
}

MAIN(SCENARIO(mimalloc))
#endif
