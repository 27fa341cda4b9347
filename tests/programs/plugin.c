/* Built twice, with one function of another name at the same place. */
#include "common.h"

void NAME(void) {
    keep(malloc(SIZE));
}
