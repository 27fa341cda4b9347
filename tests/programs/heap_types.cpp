// A service that has grown, with its data in the usual containers. For every eight accounts it has
// lost one receipt.
#include "common.h"

#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace shop {
struct Account {
    std::string history = std::string(1000, 'h');
    virtual ~Account() = default;
};
struct Note {
    char text[56] = "secret of the heap";
};
struct Receipt {
    char lines[216] = {1};
    std::unique_ptr<Note> note = std::make_unique<Note>();
    virtual ~Receipt() = default;
};
struct Price {
    long cents[11];
};
struct Visit {
    long pages[13];
};
}  // namespace shop

struct Link {
    Link *next;
    long payload[14];
};

std::unordered_map<long, shop::Account *> accounts;
std::map<int, std::unique_ptr<shop::Price>> prices;
std::list<std::vector<shop::Visit>> visits;
thread_local Link *links;
Link *volatile first_owner, *volatile second_owner;

FRAME static void grow(long count) {
    for (long id = 0; id < count; id++) {
        accounts[id] = new shop::Account;
        if (id % 8 == 0) keep(new shop::Receipt);
    }
    for (int at = 0; at < 500; at++) {
        prices[at] = std::make_unique<shop::Price>();
        visits.emplace_back(3);
        links = new Link{links, {}};
        first_owner = second_owner = new Link{first_owner, {}};
    }
}

static void idle(long count) {
    grow(count);
    rendezvous();
}

// One thread keeps replacing accounts.
static void busy(long count) {
    grow(count);
    auto replace = [](void *) -> void * {
        for (size_t id = 0;; id += 7919) {
            shop::Account *&account = accounts[static_cast<long>(id % accounts.size())];
            delete account;
            account = new shop::Account;
            if (id % 16 == 0) usleep(100);
        }
    };
    start(replace, nullptr);
    rendezvous();
    _exit(0);
}

MAIN(SCENARIO(idle), SCENARIO(busy))
