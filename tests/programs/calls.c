/* Each way to call an allocator. Every case is a function, so its blocks can be found by name. */
#include "common.h"

#include <errno.h>
#include <malloc.h>
#include <stdint.h>

#ifndef PREFIX
#define PREFIX
#endif
#define PASTE(prefix, name) prefix##name
#define PREFIXED(prefix, name) PASTE(prefix, name)
#define API(name) PREFIXED(PREFIX, name)

/* These are weak symbols, since some allocators lack them. */
void *API(malloc)(size_t);
void *API(calloc)(size_t, size_t);
void *API(realloc)(void *, size_t);
void *API(aligned_alloc)(size_t, size_t);
int API(posix_memalign)(void **, size_t, size_t);
void API(free)(void *);
__attribute__((weak)) void *API(mallocx)(size_t, int);
__attribute__((weak)) void *API(rallocx)(void *, size_t, int);
__attribute__((weak)) size_t API(xallocx)(void *, size_t, size_t, int);
__attribute__((weak)) void API(sdallocx)(void *, size_t, int);
__attribute__((weak)) void API(dallocx)(void *, int);

static volatile size_t huge = SIZE_MAX / 2 - 4096;

#define CASE(name, call) \
    FRAME static void *name(void) { return keep(call); }

CASE(by_malloc, API(malloc)(101))
CASE(by_large_malloc, API(malloc)(64 << 20))
CASE(by_calloc, API(calloc)(3, 34))
CASE(by_aligned_alloc, API(aligned_alloc)(64, 128))
CASE(by_realloc_of_null, API(realloc)(keep(NULL), 103))
CASE(by_reallocarray, reallocarray(keep(NULL), 8, 13))
CASE(by_memalign, memalign(256, 105))
CASE(by_valloc, valloc(106))
CASE(by_strdup, strdup("eleven long"))
#ifdef __GLIBC__
CASE(by_pvalloc, pvalloc(107))
#endif

FRAME static void *by_posix_memalign(void) {
    void *block = NULL;
    CHECK(API(posix_memalign)(&block, 512, 108) == 0);
    return block;
}

/* Each block is made twice, and one of the two is freed. */
static void forms(long without_pvalloc) {
    void *(*prefixed[])(void) = {by_malloc,        by_large_malloc,    by_calloc,
                                 by_aligned_alloc, by_realloc_of_null, by_posix_memalign};
    void *(*plain[])(void) = {
        by_reallocarray, by_memalign, by_valloc, by_strdup,
#ifdef __GLIBC__
        by_pvalloc,
#endif
    };
    for (size_t at = 0; at < COUNT(prefixed); at++) {
        CHECK(prefixed[at]());
        API(free)(prefixed[at]());
    }
    for (size_t at = 0; at < COUNT(plain) - without_pvalloc; at++) {
        CHECK(plain[at]());
        free(plain[at]());
    }
}

FRAME static void failures(long unused) {
    void *block = &block;
    CHECK(!keep(API(malloc)(huge)));
    CHECK(!keep(API(calloc)(huge, 4)));
    CHECK(!keep(API(calloc)(huge / 1024 + 9, 2048)));
    CHECK(API(posix_memalign)(&block, 3, 100) == EINVAL);
    CHECK(API(posix_memalign)(&block, 64, huge) == ENOMEM);
    API(free)(keep(NULL));
    keep(NULL);
}

CASE(first_to_shrink, API(malloc)(1000))
CASE(shrunk, API(realloc)(first_to_shrink(), 990))
CASE(first_to_move, API(malloc)(20))
CASE(moved, API(realloc)(first_to_move(), 1 << 20))
CASE(first_to_empty, API(malloc)(30))
CASE(emptied, API(realloc)(first_to_empty(), 0))
CASE(kept_by_failure, API(malloc)(40))
CASE(freed_after_failure, API(malloc)(50))

static void resizing(long unused) {
    CHECK(shrunk() && moved());
    API(free)(emptied());
    CHECK(!keep(API(realloc)(kept_by_failure(), huge)));
    void *block = freed_after_failure();
    CHECK(!keep(API(realloc)(keep(block), huge)));
    API(free)(block);
}

CASE(by_mallocx, API(mallocx)(201, 0))
CASE(by_rallocx, API(rallocx)(by_mallocx(), 5002, 0))

FRAME static void by_xallocx(void) {
    void *block = by_mallocx();
    CHECK(API(xallocx)(block, 1 << 20, 0, 0) < 1 << 20);
    CHECK(API(xallocx)(block, 203, 0, 0) >= 203);
}

static void extended(long unused) {
    API(sdallocx)(by_mallocx(), 201, 0);
    API(dallocx)(by_mallocx(), 0);
    by_rallocx();
    by_xallocx();
}

MAIN(SCENARIO(forms), SCENARIO(failures), SCENARIO(resizing), SCENARIO(extended))
