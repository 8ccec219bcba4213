/* Memory that a later stage needs. A product fetches it into L2 while its own arithmetic runs, so
 * that the stages which only move data seldom wait. It is a hint: what does not fit is left out. */
#pragma once
#include "vector.h"

#define LINE_BYTES 64
#define MOST_STRETCHES 128

typedef struct { const char *at, *end; } stretch;

typedef struct {
    i64 next, count;
    stretch stretches[MOST_STRETCHES];
} lookahead;

INLINE stretch stretch_of(const vf *at, i64 vectors) { return (stretch){(const char *)at, (const char *)(at + vectors)}; }

INLINE void forget(lookahead *l) { l->next = l->count = 0; }

INLINE void will_need(lookahead *l, const vf *at, i64 vectors) {
    if (l->count < MOST_STRETCHES) l->stretches[l->count++] = stretch_of(at, vectors);
}

/* For a kernel that has no time to prefetch in its inner loop: up to `lines` lines at once. */
INLINE void fetch_from(stretch *s, i64 lines) {
    const char *at = s->at, *end = at + lesser(lines * LINE_BYTES, s->end - at);
    for (; at < end; at += LINE_BYTES) __builtin_prefetch(at, 0, 2);
    s->at = at;
}

INLINE void fetch_some(lookahead *l, i64 lines) {
    if (l->next == l->count) return;
    stretch *s = l->stretches + l->next;
    fetch_from(s, lines);
    l->next += s->at >= s->end;
}
