/* Changes its address space in every way that decides where a mapping lands, by raw system calls.
 * Each function keeps a known number of pages, and unmaps the rest by address. */
#include "common.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { PAGE = 4096, ROUNDS = 100, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS, RW = PROT_READ | PROT_WRITE };

#define INLINE static inline __attribute__((always_inline))

INLINE char *map(char *at, long pages, int protection, int flags, int fd) {
    return (char *)syscall(SYS_mmap, at, pages * PAGE, protection, flags, fd, 0L);
}

INLINE char *remap(char *from, long pages, long new_pages, int flags, char *to) {
    return (char *)syscall(SYS_mremap, from, pages * PAGE, new_pages * PAGE, flags, to);
}

INLINE void unmap(char *at, long pages) {
    CHECK(syscall(SYS_munmap, at, pages * PAGE) == 0);
}

/* Keeps the first page only. If the tracer had the address wrong, it would count another size. */
INLINE void keep_first(char *at, long pages) {
    CHECK(at != MAP_FAILED);
    unmap(at + PAGE, pages - 1);
}

FRAME static char *scaffold(long pages) {
    return keep(map(NULL, pages, PROT_NONE, PRIVATE, -1));
}

FRAME static char *hole(long pages) {
    char *at = scaffold(pages);
    unmap(at, pages);
    return at;
}

FRAME static void anywhere(void) {
    keep_first(map(NULL, 3, RW, PRIVATE, -1), 3);
}

/* Newer kernels align this to a huge page. */
FRAME static void aligned(void) {
    keep_first(map(NULL, 1024, RW, PRIVATE, -1), 1024);
}

FRAME static void shared(void) {
    keep_first(map(NULL, 3, RW, MAP_SHARED | MAP_ANONYMOUS, -1), 3);
}

FRAME static void at_free_hint(void) {
    keep_first(map(hole(9) + PAGE + 5, 3, RW, PRIVATE, -1), 3);
}

FRAME static void at_taken_hint(void) {
    char *taken = scaffold(3);
    keep_first(map(taken, 3, RW, PRIVATE, -1), 3);
    unmap(taken, 3);
}

FRAME static void fixed(void) {
    keep_first(map(scaffold(3), 3, RW, PRIVATE | MAP_FIXED, -1), 3);
}

FRAME static void grown_in_place(void) {
    char *at = scaffold(4);
    unmap(at + PAGE, 3);
    keep_first(remap(at, 1, 4, 0, NULL), 4);
}

FRAME static void shrunk(void) {
    keep_first(remap(scaffold(4), 4, 2, 0, NULL), 2);
}

FRAME static void moved(void) {
    char *at = scaffold(2);
    keep_first(remap(at, 1, 1024, MREMAP_MAYMOVE, NULL), 1024);
    unmap(at + PAGE, 1);
}

FRAME static void moved_to(void) {
    keep_first(remap(scaffold(2), 2, 2, MREMAP_MAYMOVE | MREMAP_FIXED, scaffold(2)), 2);
}

/* Keeps the one page that it maps itself, which no failed call may take away or add to. */
FRAME static void refused(int read_only) {
    char *own = map(NULL, 1, PROT_NONE, PRIVATE, -1), *free_room = hole(2);
    CHECK(map(own, 1, PROT_NONE, PRIVATE | MAP_FIXED_NOREPLACE, -1) == MAP_FAILED);
    CHECK(map(own, 1, RW, MAP_SHARED | MAP_FIXED, read_only) == MAP_FAILED);
    CHECK(map(NULL, 2, RW, MAP_SHARED, read_only) == MAP_FAILED);
    CHECK(map(NULL, 1L << 45, RW, PRIVATE, -1) == MAP_FAILED);
    CHECK(remap(free_room, 1, 1, MREMAP_MAYMOVE | MREMAP_FIXED, free_room + PAGE) == MAP_FAILED);
    CHECK(syscall(SYS_munmap, own + 1, 1L) != 0);
}

FRAME static void advised(char *at) {
    memset(at, 1, 2L * PAGE);
    CHECK(syscall(SYS_madvise, at, 2L * PAGE, MADV_DONTNEED) == 0);
    CHECK(syscall(SYS_madvise, at, 2L * PAGE, MADV_WILLNEED) == 0);
}

static void everything(long unused) {
    int read_only = open("/proc/self/exe", O_RDONLY);
    char *touched = map(NULL, 2, RW, PRIVATE, -1);
    for (int round = 0; round < ROUNDS; round++) {
        anywhere(), aligned(), shared(), at_free_hint(), at_taken_hint(), fixed();
        grown_in_place(), shrunk(), moved(), moved_to(), refused(read_only), advised(touched);
    }
}

MAIN(SCENARIO(everything))
