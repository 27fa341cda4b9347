// Two methods of one class template lose memory. Spelled out, their names differ only after several hundred
// characters.
#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

static void *volatile sink;

template <class Key, class Value> struct Cache {
    __attribute__((noipa)) void remember() { sink = malloc(3000); }
    __attribute__((noipa)) void prefetch() { sink = malloc(2000); }
};

int main() {
    Cache<std::string, std::map<std::string, std::vector<std::shared_ptr<std::string>>>> cache;
    for (int round = 0; round < 500; round++) {
        cache.remember();
        cache.prefetch();
    }
    sink = nullptr;
}
