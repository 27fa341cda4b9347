// A Catch2 suite in which one test loses a block.
#include <catch2/catch.hpp>
#include <cstdlib>

static void *volatile last;

TEST_CASE("blocks are freed") {
    last = malloc(100);
    REQUIRE(last != nullptr);
    free(last);
}

TEST_CASE("bad input is rejected", "[parser]") {
    last = malloc(56);
    last = nullptr;
    REQUIRE(last == nullptr);
}
