/* Gather (`take`) and its gradient, a scatter-add. INDEX is the type of the indices. An index that is
 * out of range touches no memory. */
#include "vector.h"

/* `table` is [outer][length][inner], and `picked` is [outer][count][inner]. */
typedef struct {
    void *table, *picked;
    void *tallies, *spills; /* see take_grad */
    const INDEX *indices;
    i64 outer, length, inner, count, itemsize, skip;
} take_args;

/* Rows are picked from all over a table, so each is prefetched some iterations ahead. */
#define TURNS_AHEAD 8
#define MOST_FETCHED_BYTES 1024

INLINE void fetch(const void *row, i64 bytes) {
    for (i64 at = 0; at < lesser(bytes, MOST_FETCHED_BYTES); at += 64) __builtin_prefetch((const char *)row + at, 0, 2);
}

OPTIONAL(tallies, spills)
void take(const take_args *a) {
    const i64 bytes = a->inner * a->itemsize;
#pragma omp parallel for collapse(2) schedule(static) if (a->outer * a->count * a->inner >= PARALLEL_ELEMENTS)
    for (i64 outer = 0; outer < a->outer; outer++)
        for (i64 i = 0; i < a->count; i++) {
            const i64 index = a->indices[i];
            const char *rows = (const char *)a->table + outer * a->length * bytes;
            char *to = (char *)a->picked + (outer * a->count + i) * bytes;
            if (a->outer == 1 && i + TURNS_AHEAD < a->count) fetch(rows + a->indices[i + TURNS_AHEAD] * bytes, bytes);
            if (index < 0 || index >= a->length) __builtin_memset(to, 0, bytes);
            else if (bytes == 4 * LANES) __builtin_memcpy(to, rows + index * bytes, 4 * LANES); /* with no call */
            else __builtin_memcpy(to, rows + index * bytes, bytes);
        }
}

#define SPILL_TERMS 64

/* How many terms a row's sum has, and its place among the `spills` if it has one, counted from 1. */
typedef struct { unsigned terms, spill; } tally;

INLINE double *spill_of(const take_args *a, tally t) { return (double *)a->spills + (t.spill - 1) * a->inner; }

NOINLINE void spill(const take_args *a, tally *t, float *sum, unsigned *spills_taken) {
    if (!t->spill) {
        t->spill = __atomic_add_fetch(spills_taken, 1, __ATOMIC_RELAXED);
        __builtin_memset(spill_of(a, *t), 0, a->inner * sizeof(double));
    }
    double *total = spill_of(a, *t);
    for (i64 j = 0; j < a->inner; j++) total[j] += sum[j], sum[j] = 0;
    t->terms = 0;
}

/* Each thread owns a range of the table's rows, so repeated indices add up in one order. Whenever a row
 * has had SPILL_TERMS of them, its float32 sum is flushed into a float64 one, its *spill*. */
void take_grad(const take_args *a) {
    const i64 rows = a->outer * a->length, inner = a->inner;
    tally *tallies = a->count > SPILL_TERMS ? a->tallies : 0;
    unsigned spills_taken = 0;
#pragma omp parallel if ((rows + a->outer * a->count) * inner >= PARALLEL_ELEMENTS)
    {
        const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
        const i64 first = share(rows, thread, threads), end = share(rows, thread + 1, threads);
        __builtin_memset((float *)a->table + first * inner, 0, (end - first) * inner * sizeof(float));
        if (tallies) __builtin_memset(tallies + first, 0, (end - first) * sizeof(tally));
        int has_spilled = 0;
        for (i64 outer = first < end ? first / a->length : a->outer; outer * a->length < end; outer++)
            for (i64 i = 0; i < a->count; i++) {
                const i64 index = a->indices[i], row = outer * a->length + index;
                if (index < 0 || index >= a->length || index == a->skip || row < first || row >= end) continue;
                float *to = (float *)a->table + row * inner;
                const float *from = (const float *)a->picked + (outer * a->count + i) * inner;
#pragma omp simd
                for (i64 j = 0; j < inner; j++) to[j] += from[j];
                if (tallies && ++tallies[row].terms == SPILL_TERMS) spill(a, tallies + row, to, &spills_taken), has_spilled = 1;
            }
        for (i64 row = first; has_spilled && row < end; row++)
            for (i64 j = 0; tallies[row].spill && j < inner; j++) ((float *)a->table)[row * inner + j] += spill_of(a, tallies[row])[j];
    }
}

typedef struct {
    const INDEX *indices;
    i64 *finding;
    i64 count, low, high, ignore;
} find_args;

void find_invalid(const find_args *a) {
    a->finding[0] = -1, a->finding[1] = 0;
    for (i64 i = 0; i < a->count; i++) {
        const i64 index = a->indices[i];
        if ((index < a->low || index >= a->high) && index != a->ignore) {
            a->finding[0] = i, a->finding[1] = index;
            return;
        }
    }
}
