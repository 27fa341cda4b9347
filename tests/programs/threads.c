/* Scenarios that differ in which thread allocates, which frees, and which exits first. */
#include "queue.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/syscall.h>

static long amount;
static pthread_barrier_t barrier;
static void *held[100];

static void one_thread(long rounds) {
    churn(rounds, 64);
}

/* With an argument, the producer frees two of every three blocks itself. */
static void *produce(void *selfish) {
    name_thread("producer");
    for (long at = 0; at < amount; at++) {
        void *block = keep(malloc(48));
        if (selfish && at % 3 != 0) free(block);
        else push(block);
    }
    return NULL;
}

static void *consume(void *unused) {
    name_thread("consumer");
    for (void *block; (block = pop());) free(block);
    return unused;
}

static void pipeline(long blocks, int consumers, void *selfish) {
    pthread_t threads[4];
    amount = blocks;
    for (int at = 0; at < consumers; at++) threads[at] = start(consume, NULL);
    join(start(produce, selfish));
    for (int at = 0; at < consumers; at++) push(NULL);
    for (int at = 0; at < consumers; at++) join(threads[at]);
}

static void handover(long blocks) {
    pipeline(blocks, 1, NULL);
}

static void partial_handover(long blocks) {
    pipeline(blocks, 1, &amount);
}

static void short_lived_pairs(long blocks) {
    for (int round = 0; round < 20; round++) pipeline(blocks, 1, NULL);
}

static void fan_out(long blocks) {
    pipeline(blocks, 4, NULL);
}

static void *churn_together(void *blocks) {
    name_thread("worker");
    pthread_barrier_wait(&barrier);
    churn(amount, (size_t)blocks);
    return NULL;
}

static void run_workers(unsigned count, long rounds, size_t blocks) {
    pthread_t threads[200];
    amount = rounds;
    pthread_barrier_init(&barrier, NULL, count);
    for (unsigned at = 0; at < count; at++) threads[at] = start(churn_together, (void *)blocks);
    for (unsigned at = 0; at < count; at++) join(threads[at]);
}

static void eight_threads(long rounds) {
    run_workers(8, rounds, 32);
}

static void many_threads(long rounds) {
    run_workers(200, rounds, 10);
}

FRAME static void make_blocks(void) {
    for (size_t at = 0; at < COUNT(held); at++) held[at] = keep(malloc(1000));
}

static void *make_and_leave(void *name) {
    name_thread(name);
    make_blocks();
    return keep(NULL);
}

static void dropped(long unused) {
    join(start(make_and_leave, "worker"));
    memset(held, 0, sizeof held);
}

static void returned(long rounds) {
    for (long round = 0; round < rounds; round++) {
        join(start(make_and_leave, "worker"));
        for (size_t at = 0; at < COUNT(held); at++) free(held[at]);
    }
}

static void *make_and_stay(void *unused) {
    make_and_leave("worker");
    pthread_barrier_wait(&barrier);
    for (;;) pause();
    return unused;
}

/* The argument selects how the process ends: 0 exits, 1 is killed, and 2 calls exec. */
static void end_while_held(long how) {
    pthread_barrier_init(&barrier, NULL, 4);
    for (int at = 0; at < 3; at++) start(make_and_stay, NULL);
    pthread_barrier_wait(&barrier);
    if (how == 1) kill(getpid(), SIGKILL);
    if (how == 2) execl("/proc/self/exe", "threads", "one_thread", "1", NULL);
}

static void *rename_twice(void *name) {
    make_and_leave("first name");
    name_thread(name);
    return (void *)syscall(SYS_gettid);
}

/* Sets the kernel's next thread id, so this must run in its own pid namespace. */
static void reused_id(long unused) {
    CHECK(getpid() < 100);
    long first = (long)join(start(rename_twice, "elder"));
    while (syscall(SYS_tgkill, getpid(), first, 0) == 0) sched_yield();
    usleep(20000);
    char text[24];
    int len = snprintf(text, sizeof text, "%ld", first - 1);
    CHECK(write(open("/proc/sys/kernel/ns_last_pid", O_WRONLY), text, len) == len);
    CHECK((long)join(start(rename_twice, "younger")) == first);
}

static void *outlast(void *predecessor) {
    join((pthread_t)predecessor);
    if (amount) rendezvous();
    make_and_leave("successor");
    return NULL;
}

static void *outlast_and_pass_on(void *predecessor) {
    join((pthread_t)predecessor);
    start(outlast, (void *)pthread_self());
    return NULL;
}

/* The main thread exits, and then its successor. With a nonzero argument, the last thread waits for
 * a tracer. */
static void main_exits(long wait) {
    amount = wait;
    start(outlast_and_pass_on, (void *)pthread_self());
    pthread_exit(NULL);
}

static void main_exits_later(long unused) {
    rendezvous();
    amount = 1;
    start(outlast, (void *)pthread_self());
    pthread_exit(NULL);
}

static void *make_on_cue(void *name) {
    pthread_barrier_wait(&barrier);
    return keep(make_and_leave(name));
}

static void before_and_after(long unused) {
    void *old = keep(malloc(64));
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t early = start(make_on_cue, "early");
    rendezvous();
    free(old);
    pthread_barrier_wait(&barrier);
    join(early);
    join(start(make_and_leave, "late"));
}

static atomic_long taken_over;

/* Too large for a thread's cache, so that with one arena a freed address goes to the other thread. */
static void *reuse(void *side) {
    static atomic_long last;
    name_thread("worker");
    pthread_barrier_wait(&barrier);
    for (long at = 0; at < amount; at++) {
        void *block = keep(malloc(2000));
        long mine = (long)block | (long)side;
        taken_over += atomic_exchange(&last, mine) == (mine ^ 1);
        free(at % 4 == 0 ? keep(realloc(block, 3000)) : block);
    }
    return NULL;
}

static void address_reuse(long blocks) {
    amount = blocks;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t other = start(reuse, NULL);
    join(start(reuse, (void *)1));
    join(other);
    CHECK(taken_over > 0);
}

MAIN(SCENARIO(one_thread), SCENARIO(handover), SCENARIO(partial_handover), SCENARIO(short_lived_pairs),
     SCENARIO(fan_out), SCENARIO(eight_threads), SCENARIO(many_threads), SCENARIO(dropped),
     SCENARIO(returned), SCENARIO(end_while_held), SCENARIO(reused_id), SCENARIO(main_exits),
     SCENARIO(main_exits_later), SCENARIO(before_and_after), SCENARIO(address_reuse))
