// A gtest suite in which one test keeps much on purpose, and two lose a little.
#include <gtest/gtest.h>

#include "common.h"

FRAME static void *dictionary() {
    static void *loaded = keep(calloc(3, 1 << 20));
    return loaded;
}

FRAME static int lose(size_t bytes) {
    return keep(malloc(bytes)) != nullptr;
}

TEST(Dictionary, LoadsOnce) {
    EXPECT_EQ(dictionary(), dictionary());
}

TEST(Lexer, RejectsBadInput) {
    EXPECT_TRUE(lose(48));
}

class Sockets : public testing::Test {};

TEST_F(Sockets, TimeOut) {
    EXPECT_TRUE(lose(700));
}
