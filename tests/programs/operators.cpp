// C++: every form of new and delete, thread-local destructors, and ways to leave a call early.
#include "common.h"

#include <csetjmp>
#include <cstdint>
#include <new>
#include <ucontext.h>
#include <vector>

namespace shop {

constexpr std::align_val_t aligned{64};

// Each form makes two blocks of 64 times its number of bytes, and frees one.
#define FORM(name, number, make, ...)            \
    FRAME void name() {                          \
        constexpr size_t size = size_t{64} * (number); \
        keep(make);                              \
        void *block = keep(make);                \
        __VA_ARGS__;                             \
        keep(nullptr);                           \
    }

FORM(plain, 1, operator new(size), operator delete(block))
FORM(array, 2, operator new[](size), operator delete[](block))
FORM(sized, 3, operator new(size), operator delete(block, size))
FORM(sized_array, 4, operator new[](size), operator delete[](block, size))
FORM(nothrow, 5, operator new(size, std::nothrow), operator delete(block, std::nothrow))
FORM(nothrow_array, 6, operator new[](size, std::nothrow), operator delete[](block, std::nothrow))
FORM(align, 7, operator new(size, aligned), operator delete(block, aligned))
FORM(align_array, 8, operator new[](size, aligned), operator delete[](block, aligned))
FORM(align_sized, 9, operator new(size, aligned), operator delete(block, size, aligned))
FORM(align_nothrow, 10, operator new(size, aligned, std::nothrow),
     operator delete(block, aligned, std::nothrow))
FORM(large, 65536, operator new(size), operator delete(block))

FRAME void fill_basket() {
    auto *basket = new std::vector<int>;
    for (int at = 0; at < 1000; at++) basket->push_back(at);
    keep(basket);
}

}  // namespace shop

static void forms(long wait) {
    using namespace shop;
    if (wait) rendezvous();
    for (auto form : {plain, array, sized, sized_array, nothrow, nothrow_array, align, align_array,
                      align_sized, align_nothrow, large}) {
        form();
    }
}

static void often(long rounds) {
    using namespace shop;
    while (rounds--) {
        for (auto form : {plain, sized_array, nothrow, align}) form();
    }
}

static void container(long) {
    shop::fill_basket();
}

struct Scratch {
    void *block = keep(malloc(300));
    ~Scratch() { free(block); }
};

static void *use_thread_locals(void *key) {
    static thread_local Scratch scratch;
    name_thread("worker");
    keep(scratch.block);
    pthread_setspecific(*static_cast<pthread_key_t *>(key), keep(malloc(200)));
    return nullptr;
}

static void destructors(long) {
    pthread_key_t key;
    pthread_key_create(&key, free);
    for (int round = 0; round < 10; round++) join(start(use_thread_locals, &key));
}

static volatile size_t huge = SIZE_MAX / 4;
static std::jmp_buf escape;
static ucontext_t outside, inside;
static void *reserve;

FRAME static void after_escape() {
    keep(operator new(77));
}

FRAME static void make_reserve() {
    reserve = keep(operator new(4000));
}

static void coroutine() {
    for (;;) {
        after_escape();
        swapcontext(&inside, &outside);
    }
}

// after_escape runs 300 times, and the reserve is freed.
static void escapes(long wait) {
    if (wait) rendezvous();
    make_reserve();
    std::set_new_handler([] {
        operator delete(reserve);
        std::set_new_handler(nullptr);
    });
    for (int round = 0; round < 100; round++) {
        try {
            keep(operator new(huge));
            fail("it was granted\n");
        } catch (const std::bad_alloc &) {
            after_escape();
        }
        CHECK(!keep(operator new[](huge, std::nothrow)));
    }
    say("caught\n");
    std::set_new_handler([] { std::longjmp(escape, 1); });
    for (volatile int round = 0; round < 100; round = round + 1) {
        if (setjmp(escape) == 0) keep(operator new(huge));
        after_escape();
    }
    say("jumped\n");
    static char stack[1 << 16];
    getcontext(&inside);
    inside.uc_stack = {stack, 0, sizeof stack};
    makecontext(&inside, coroutine, 0);
    for (int round = 0; round < 100; round++) swapcontext(&outside, &inside);
    say("switched\n");
}

MAIN(SCENARIO(forms), SCENARIO(often), SCENARIO(container), SCENARIO(destructors), SCENARIO(escapes))
