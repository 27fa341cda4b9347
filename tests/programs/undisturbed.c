/* Fails if a blocking call, a limit on memory or its own view of itself differs from what it is
 * without a tracer. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <termios.h>

#define MIB (1L << 20)

static char data[MIB / 2];
static _Atomic long disturbances;

/* Does all that makes a ptracer stop a process: children that end, ignored signals and new code. */
static void *disturb(void *unused) {
    for (; disturbances < 2000; disturbances++) {
        pid_t child = fork();
        if (child == 0) _exit(usleep(1000));
        /* pthread_kill blocks all signals for a moment. A SIGCHLD that came then would go to the
         * main thread, and cut its call short even without a tracer. */
        tgkill(getpid(), getpid(), SIGWINCH);
        /* The child's SIGCHLD is likely to come while this thread is inside the loader. */
        while (waitpid(child, NULL, WNOHANG) == 0) {
            void *library = dlopen("libplugin_a.so", RTLD_NOW);
            CHECK(library && dlclose(library) == 0);
        }
        usleep(5000);
    }
    fail("a wait has not ended\n");
}

static void await_disturbances(void) {
    for (long enough = disturbances + 5; disturbances < enough;) usleep(1000);
}

static void *read_late(void *end) {
    static char buffer[65536];
    await_disturbances();
    for (long left = sizeof data; left > 0;) left -= read(*(int *)end, buffer, sizeof buffer);
    return NULL;
}

static void *write_in_halves(void *end) {
    CHECK(write(*(int *)end, data, 500) == 500);
    await_disturbances();
    CHECK(write(*(int *)end, data, 500) == 500);
    return NULL;
}

static void transfers_whole(long unused) {
    int ends[2];
    start(disturb, NULL);
    for (int is_pipe = 0; is_pipe < 2; is_pipe++) {
        CHECK((is_pipe ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) == 0);
        pthread_t reader = start(read_late, &ends[0]);
        CHECK(write(ends[1], data, sizeof data) == sizeof data);
        join(reader);
    }
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    start(write_in_halves, &ends[1]);
    CHECK(recv(ends[0], data + 500, 1000, MSG_WAITALL) == 1000);
}

/* A timeout that starts anew at each disturbance never ends. */
static void times_out(long unused) {
    int ends[2];
    start(disturb, NULL);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    struct timeval timeout = {0, 300000};
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0);
    CHECK(read(ends[0], data, 1) == -1 && errno == EAGAIN);

    int master = posix_openpt(O_RDWR | O_NOCTTY);
    CHECK(master >= 0 && unlockpt(master) == 0);
    int terminal = open(ptsname(master), O_RDWR | O_NOCTTY);
    struct termios mode = {.c_cflag = CS8 | CREAD | B9600, .c_cc = {[VTIME] = 3}};
    CHECK(tcsetattr(terminal, TCSANOW, &mode) == 0);
    CHECK(read(terminal, data, 1) == 0);
}

static long status_bytes(const char *key) {
    char text[4096] = "";
    int file = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
    return atol(strstr(text, key) + strlen(key)) * 1024;
}

static void limit(int resource, long bytes) {
    CHECK(setrlimit(resource, &(struct rlimit){bytes, bytes}) == 0);
}

static pthread_barrier_t all_busy;

static void *churn_together(void *rounds) {
    churn((long)rounds, 64);
    pthread_barrier_wait(&all_busy);
    return NULL;
}

static void churn_in_threads(long count, long rounds) {
    pthread_t threads[64];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    pthread_barrier_init(&all_busy, NULL, count);
    for (long at = 0; at < count; at++) {
        CHECK(pthread_create(&threads[at], &small, churn_together, (void *)rounds) == 0);
    }
    for (long at = 0; at < count; at++) join(threads[at]);
}

FRAME static void take_room(long bytes) {
    CHECK(keep(malloc(bytes)));
}

/* Stays within the 8 MiB that any user may lock. */
static void locks_memory(long unused) {
    limit(RLIMIT_MEMLOCK, 8 * MIB);
    CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    churn_in_threads(8, 1000);
    take_room(2 * MIB);
    CHECK(status_bytes("VmRSS:") < 8 * MIB);
}

/* Leaves itself 8 MiB of address space beyond what it asks for, and keeps 16 threads busy. */
static void limits_address_space(long unused) {
    CHECK(status_bytes("VmSize:") < 8 * MIB);
    limit(RLIMIT_AS, status_bytes("VmSize:") + 40 * MIB);
    churn_in_threads(16, 300);
    take_room(32 * MIB);
}

/* Has rings grow as far as they will, while its own memory stays level. Prints its peak. */
static void churns(long threads) {
    for (int wave = 0; wave < 4; wave++) {
        churn_in_threads(threads, 500);
        usleep(150000);
    }
    printf("%ld\n", status_bytes("VmHWM:"));
}

/* Prints what a program can learn about how it was started. */
static void describes_itself(long unused) {
    for (char **entry = environ; *entry; entry++) puts(*entry);
    for (int fd = 0; fd < 1024; fd++) {
        if (fcntl(fd, F_GETFD) >= 0) printf("descriptor %d\n", fd);
    }
    printf("tracer %ld, threads %ld\n", status_bytes("TracerPid:"), status_bytes("Threads:") / 1024);
    printf("children %d\n", waitpid(-1, NULL, WNOHANG));
}

MAIN(SCENARIO(transfers_whole), SCENARIO(times_out), SCENARIO(locks_memory),
     SCENARIO(limits_address_space), SCENARIO(churns), SCENARIO(describes_itself))
