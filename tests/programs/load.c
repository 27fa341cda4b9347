/* Keeps a server on loopback busy, for the benchmark: load PORT COUNTER REQUESTS BYTES REPLIES
 *
 * The file REQUESTS holds batches of BYTES each. A connection sends the next batch once it has the
 * REPLIES to its last one, each of which has one plus sign. The file COUNTER counts the replies. */
#include "common.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdint.h>
#include <sys/mman.h>

enum { CONNECTIONS = 8 };

static void *map_file(const char *path, size_t *size) {
    int file = open(path, O_RDWR);
    CHECK(file >= 0);
    *size = (size_t)lseek(file, 0, SEEK_END);
    void *start = mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static int connect_to(long port) {
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    int connection = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    CHECK(connection >= 0 && connect(connection, (struct sockaddr *)&address, sizeof address) == 0);
    CHECK(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    return connection;
}

static long read_replies(int connection) {
    static char text[1 << 16];
    ssize_t length = read(connection, text, sizeof text);
    CHECK(length > 0);
    long count = 0;
    for (char *at = text; (at = memchr(at, '+', (size_t)(text + length - at))); at++) count++;
    return count;
}

int main(int argc, char **argv) {
    CHECK(argc == 6);
    size_t size, next = 0, bytes = strtoul(argv[4], NULL, 10);
    volatile int64_t *counter = map_file(argv[2], &size);
    const char *requests = map_file(argv[3], &size);
    long replies = strtol(argv[5], NULL, 10), awaited[CONNECTIONS] = {0};
    struct pollfd connections[CONNECTIONS];
    for (int at = 0; at < CONNECTIONS; at++) {
        connections[at] = (struct pollfd){connect_to(strtol(argv[1], NULL, 10)), POLLIN, 0};
    }
    for (;;) {
        for (int at = 0; at < CONNECTIONS; at++) {
            long count = connections[at].revents ? read_replies(connections[at].fd) : 0;
            *counter += count;
            awaited[at] -= count;
            CHECK(awaited[at] >= 0);
            if (awaited[at] > 0) continue;
            CHECK(write(connections[at].fd, requests + next, bytes) == (ssize_t)bytes);
            next = next + bytes < size ? next + bytes : 0;
            awaited[at] = replies;
        }
        CHECK(poll(connections, CONNECTIONS, -1) > 0);
    }
}
