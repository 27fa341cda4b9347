/* A library that allocates while it is loaded, has thread-local storage that is allocated on first
 * use, and finds another library by its own RUNPATH. */
#include "common.h"

#include <dlfcn.h>

static __thread char per_thread[7777];

FRAME __attribute__((constructor)) static void on_load(void) {
    keep(malloc(31));
}

void library_allocates(void) {
    keep(malloc(32));
}

void library_frees(void *block) {
    free(block);
    keep(NULL);
}

void touches_storage(void) {
    keep(per_thread);
}

void opens_neighbour(void) {
    CHECK(keep(dlopen("libneighbour.so", RTLD_NOW)));
}
