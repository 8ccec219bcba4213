/* Sorting and running sums along the rows of (rows, width). T is the elements' type, and TOTAL the
 * type in which they add up. Outputs are overwritten. */
#include "vector.h"

typedef struct {
    const void *x;
    void *y, *scratch; /* scratch: (parts, 2, width) entries */
    i64 rows, width, parts;
    OPTIONAL(scratch)
} row_args;

typedef struct { T value; i64 position; } entry;

#define RUN 8 /* so many entries are sorted by insertion, before the merges */

INLINE int precedes(T a, T b) { return (a < b) | ((b != b) & (a == a)); } /* NaN comes last */

static void merge(entry *to, const entry *left, const entry *middle, const entry *end) {
    const entry *right = middle;
    while (left < middle && right < end) {
        const int from_right = precedes(right->value, left->value); /* a tie goes to the left */
        *to++ = *(from_right ? right : left);
        right += from_right, left += !from_right;
    }
    while (left < middle) *to++ = *left++;
    while (right < end) *to++ = *right++;
}

/* A bottom-up merge sort, which is stable. */
static void sort_row(const T *x, i64 *order, i64 width, entry *from, entry *to) {
    for (i64 i = 0; i < width; i++) {
        i64 j = i;
        for (; j % RUN && precedes(x[i], from[j - 1].value); j--) from[j] = from[j - 1];
        from[j] = (entry){x[i], i};
    }
    for (i64 run = RUN; run < width; run *= 2) {
        for (i64 at = 0; at < width; at += 2 * run)
            merge(to + at, from + at, from + lesser(at + run, width), from + lesser(at + 2 * run, width));
        entry *merged = to;
        to = from, from = merged;
    }
    for (i64 i = 0; i < width; i++) order[i] = from[i].position;
}

void argsort(const row_args *a) {
    const i64 width = a->width;
#pragma omp parallel for schedule(static) if (a->rows * width >= PARALLEL_ELEMENTS / 16)
    for (i64 part = 0; part < a->parts; part++) {
        entry *own = (entry *)a->scratch + part * 2 * width;
        for (i64 row = share(a->rows, part, a->parts); row < share(a->rows, part + 1, a->parts); row++)
            sort_row((const T *)a->x + row * width, (i64 *)a->y + row * width, width, own, own + width);
    }
}

void cumsum(const row_args *a) {
#pragma omp parallel for schedule(static) if (a->rows * a->width >= PARALLEL_ELEMENTS)
    for (i64 row = 0; row < a->rows; row++) {
        TOTAL total = 0;
        for (i64 i = row * a->width; i < (row + 1) * a->width; i++) ((T *)a->y)[i] = total += ((const T *)a->x)[i];
    }
}
