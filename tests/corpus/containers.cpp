// Workloads that keep their data in the standard library's containers.
#include "pace.h"

#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

// Healthy workloads.

static void lru_cache(long capacity) {
    std::list<std::pair<size_t, std::string>> recent;
    std::unordered_map<size_t, decltype(recent)::iterator> index;
    while (running()) {
        for (int lookup = 0; lookup < 100; lookup++) {
            const size_t key = below(10 * capacity);
            if (auto found = index.find(key); found != index.end()) {
                recent.splice(recent.begin(), recent, found->second);
                continue;
            }
            recent.emplace_front(key, std::string(200 + below(1000), 'v'));
            index[key] = recent.begin();
            if (recent.size() > static_cast<size_t>(capacity)) {
                index.erase(recent.back().first);
                recent.pop_back();
            }
        }
    }
}

static void ttl_cache(long milliseconds) {
    using Clock = std::chrono::steady_clock;
    std::deque<std::pair<Clock::time_point, std::string>> entries;
    while (running()) {
        const auto now = Clock::now();
        while (!entries.empty() && entries.front().first < now) entries.pop_front();
        const auto expiry = now + std::chrono::milliseconds(milliseconds);
        for (int at = 0; at < 30; at++) entries.emplace_back(expiry, std::string(900, 'v'));
    }
}

// Growing workloads.

FRAME static void register_user(std::map<long, std::string> &users, long id) {
    users[id].assign(300, 'u');
    keep(nullptr);
}

static void held_map(long per_batch) {
    std::map<long, std::string> users;
    EACH_BATCH {
        serve_requests(LIGHT);
        for (long at = 0; at < per_batch; at++) register_user(users, batch * per_batch + at);
    }
}

FRAME static void record_latency(std::vector<long> &latencies, long latency) {
    latencies.push_back(latency);
    keep(nullptr);
}

static void held_vector(long per_batch) {
    std::vector<long> latencies;
    while (running()) {
        serve_requests(LIGHT);
        for (long at = 0; at < per_batch; at++) record_latency(latencies, at);
    }
}

FRAME static void append_history(std::string &history, long length) {
    history.append(length, 'h');
    keep(nullptr);
}

static void held_string(long length) {
    std::string history;
    while (running()) {
        serve_requests(LIGHT);
        append_history(history, length);
    }
}

struct Peer {
    std::shared_ptr<Peer> other;
    char buffer[1000];
};

FRAME static void pair_peers() {
    auto first = std::make_shared<Peer>();
    first->other = std::make_shared<Peer>();
    first->other->other = first;
}

static void pointer_cycles(long unused) {
    while (running()) {
        serve_requests(HEAVY);
        pair_peers();
    }
}

MAIN(SCENARIO(lru_cache), SCENARIO(ttl_cache), SCENARIO(held_map), SCENARIO(held_vector),
     SCENARIO(held_string), SCENARIO(pointer_cycles))
