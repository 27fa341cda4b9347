// A service that has grown before anybody looks: one map holds its customers, and some receipts
// are lost. It grows by as much again for each line of input.
#include <map>
#include <string>

#include "common.h"

struct Customer {
    std::string notes = std::string(1000, 'n');
    virtual ~Customer() = default;
};

struct Receipt {
    char text[512] = "secret-of-the-heap";
    virtual ~Receipt() = default;
};

std::map<long, Customer *> customers_by_id;

FRAME static void lose_receipt() {
    keep(new Receipt);
}

FRAME static void serve(long customers) {
    for (long index = 0; index < customers; index++) {
        customers_by_id[static_cast<long>(customers_by_id.size())] = nullptr;
        customers_by_id.rbegin()->second = new Customer;
        if (index % 4 == 0) lose_receipt();
    }
}

// Overwrites the dead frames that may still point to the last receipt.
FRAME static void clear_stack() {
    char frames[4096];
    keep(memset(frames, 0, sizeof frames));
}

int main(int count, char **arguments) {
    char byte = 0;
    CHECK(count == 2);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    do {
        serve(strtol(arguments[1], nullptr, 10));
        clear_stack();
        say("ready\n");
    } while (read(STDIN_FILENO, &byte, 1) > 0);
}
