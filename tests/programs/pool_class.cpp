// A pool as a class, whose function throws when it is empty and ends in a jump to operator new.
#include <new>

#include "common.h"

namespace app {
template <typename Item> struct Pool {
    long left;

    FRAME void *get(size_t size) {
        if (left-- <= 0) throw std::bad_alloc();
        return ::operator new(size);
    }

    FRAME void put(void *block) { ::operator delete(block); }

    FRAME void put(void *block, size_t) { ::operator delete(keep(block)); }
};
template struct Pool<int>;
} // namespace app

static void exhausts(long blocks) {
    app::Pool<int> pool{blocks};
    for (long at = 0; at < 2 * blocks; at++) {
        try {
            void *block = keep(pool.get(64));
            if (at % 2 == 0) pool.put(block);
        } catch (const std::bad_alloc &) {
            free(keep(malloc(8)));
        }
    }
    say("unharmed\n");
}

MAIN(SCENARIO(exhausts))
