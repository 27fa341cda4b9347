/* Built twice, so that two libraries have differently named functions at the same offset. */
#include "common.h"

void NAME(void) {
    keep(malloc(SIZE));
}
