/* A queue of the memory that a later stage needs. The microkernel prefetches it into L2 during its own
 * arithmetic, so that the stages which only move data seldom wait. Ranges that do not fit in the queue
 * are dropped. */
#pragma once
#include "vector.h"

#define LINE_BYTES 64
#define MOST_RANGES 128

typedef struct { const char *at, *end; } byte_range;

typedef struct {
    i64 next, count;
    byte_range ranges[MOST_RANGES];
} prefetch_queue;

INLINE byte_range range_of(const vf *at, i64 vectors) { return (byte_range){(const char *)at, (const char *)(at + vectors)}; }

INLINE void clear_queue(prefetch_queue *l) { l->next = l->count = 0; }

INLINE void enqueue_prefetch(prefetch_queue *l, const vf *at, i64 vectors) {
    if (l->count < MOST_RANGES) l->ranges[l->count++] = range_of(at, vectors);
}

/* Where an inner loop prefetches, and how many bytes further at each of its steps. */
typedef struct {
    const char *at;
    i64 pace;
} cursor;

#define STEPS_PER_LINE (LANES == 16 ? 1 : 2)

INLINE cursor advance(byte_range *s, i64 steps) {
    const cursor c = {s->at, LINE_BYTES / STEPS_PER_LINE};
    s->at += c.pace * steps;
    return c;
}

/* The cursor for so many steps: in `urgent`, or when that is done in the queue, which may be null. */
INLINE cursor next_to_fetch(byte_range *urgent, prefetch_queue *l, i64 steps) {
    if (urgent->at < urgent->end) return advance(urgent, steps);
    if (!l || l->next == l->count) return (cursor){(const char *)urgent, 0};
    const cursor c = advance(l->ranges + l->next, steps);
    l->next += l->ranges[l->next].at >= l->ranges[l->next].end;
    return c;
}

/* For a kernel that has no time to prefetch in its inner loop: up to `lines` lines at once. */
INLINE void fetch_from(byte_range *s, i64 lines) {
    const char *at = s->at, *end = at + lesser(lines * LINE_BYTES, s->end - at);
    for (; at < end; at += LINE_BYTES) __builtin_prefetch(at, 0, 2);
    s->at = at;
}

INLINE void fetch_some(prefetch_queue *l, i64 lines) {
    if (l->next == l->count) return;
    byte_range *s = l->ranges + l->next;
    fetch_from(s, lines);
    l->next += s->at >= s->end;
}
