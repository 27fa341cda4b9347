/* Stands in for libjemalloc, so that Debian's redis runs on glibc's allocator. */
#include <errno.h>
#include <stddef.h>

int mallctl(void) { return ENOENT; }
void malloc_stats_print(void) {}
size_t nallocx(size_t size) { return size; }
