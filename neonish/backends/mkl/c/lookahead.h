/* Memory that a later stage needs. A product fetches it into L2 while its own arithmetic runs, so
 * that the stages which only move data seldom wait. It is a hint: what does not fit is left out. */
#pragma once
#include "vector.h"

#define LINE_BYTES 64
#define MOST_SPANS 128

typedef struct { const char *at, *end; } span;

typedef struct {
    i64 next, count;
    span spans[MOST_SPANS];
} lookahead;

INLINE span span_of(const vf *at, i64 vectors) { return (span){(const char *)at, (const char *)(at + vectors)}; }

INLINE void forget(lookahead *l) { l->next = l->count = 0; }

INLINE void will_need(lookahead *l, const vf *at, i64 vectors) {
    if (l->count < MOST_SPANS) l->spans[l->count++] = span_of(at, vectors);
}
