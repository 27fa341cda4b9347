/* A bounded queue of blocks between threads. */
#pragma once

#include "common.h"

enum { QUEUE_SLOTS = 256 };

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    void *slots[QUEUE_SLOTS];
    size_t pushed, popped;
} queue = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, {NULL}, 0, 0};

static inline void push(void *block) {
    pthread_mutex_lock(&queue.lock);
    while (queue.pushed - queue.popped == QUEUE_SLOTS) pthread_cond_wait(&queue.changed, &queue.lock);
    queue.slots[queue.pushed++ % QUEUE_SLOTS] = block;
    pthread_cond_broadcast(&queue.changed);
    pthread_mutex_unlock(&queue.lock);
}

static inline void *pop(void) {
    pthread_mutex_lock(&queue.lock);
    while (queue.pushed == queue.popped) pthread_cond_wait(&queue.changed, &queue.lock);
    void *block = queue.slots[queue.popped++ % QUEUE_SLOTS];
    pthread_cond_broadcast(&queue.changed);
    pthread_mutex_unlock(&queue.lock);
    return block;
}
