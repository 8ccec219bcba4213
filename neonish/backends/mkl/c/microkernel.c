/* The GEMM microkernel behind microkernel.h. It is a library of its own, which other kernels call
 * through a pointer, so that its many shapes are compiled once.
 *
 * A block keeps `rows` x `vectors` sums in registers. At each step of the depth it loads one row of
 * B, broadcasts one column of A, and prefetches a little of what is needed later. ADJACENT says
 * that A's row stride is 1; else its depth stride is.
 */
#include "microkernel.h"

/* Where a block prefetches, and how many bytes further at each step. The next part of B is prefetched
 * first. */
typedef struct {
    const char *at;
    i64 pace;
} cursor;

INLINE cursor advance(byte_range *s, i64 pace, i64 depth) {
    s->at += pace * depth;
    return (cursor){s->at - pace * depth, pace};
}

INLINE cursor next_to_fetch(gemm *p) {
    if (p->next_b.at < p->next_b.end) return advance(&p->next_b, LINE_BYTES / 2, p->depth);
    prefetch_queue *l = p->later;
    if (!l || l->next == l->count) return (cursor){(const char *)p->b, 0};
    const cursor c = advance(l->ranges + l->next, LINE_BYTES / 2, p->depth);
    l->next += l->ranges[l->next].at >= l->ranges[l->next].end;
    return c;
}

#define STEP(element)                                                          \
    UNROLL for (int v = 0; v < vectors; v++) row[v] = *b++;                    \
    UNROLL for (int i = 0; i < rows; i++) {                                    \
        const reg factor = splat(element);                                     \
        UNROLL for (int v = 0; v < vectors; v++) FMA(sum[i][v], factor, row[v]); \
    }

#define FETCH(steps)                                                                               \
    UNROLL for (int k = 0; k < steps; k += 2) __builtin_prefetch(ahead.at + k * ahead.pace, 0, 2); \
    ahead.at += steps * ahead.pace

/* With few FMAs in a step, the loop's own instructions count. */
#define IS_UNROLLED (rows == MOST_ROWS(vectors) && rows * vectors <= 12)

/* Computes the next `rows` rows of the GEMM, and advances `p` past them. */
INLINE void block(const int rows, const int vectors, gemm *p) {
    reg sum[8][PANEL_VECTORS] = {0}, row[PANEL_VECTORS];
    cursor ahead = next_to_fetch(p);
    const vf *b = p->b;

    if (ADJACENT) {
        const float *column = p->a;
        const vf *end = b + p->depth * vectors;
        for (i64 fours = p->depth / 4; IS_UNROLLED && fours; fours--) {
            UNROLL for (int k = 0; k < 4; k++, column += p->a_depth_stride) { STEP(column[i]) }
            FETCH(4);
        }
        for (; b != end; column += p->a_depth_stride) {
            STEP(column[i]) FETCH(1);
        }
        p->a += rows;
    } else {
        const float *a[8];
        i64 left = p->depth;
        UNROLL for (int i = 0; i < rows; i++) a[i] = p->a, p->a += p->a_row_stride;
        for (; IS_UNROLLED && left >= 4; left -= 4) {
            UNROLL for (int k = 0; k < 4; k++) { STEP(a[i][k]) }
            FETCH(4);
            UNROLL for (int i = 0; i < rows; i++) a[i] += 4, OPAQUE(a[i]);
        }
        UNROLL for (int i = 0; i < rows; i++) a[i] += left, OPAQUE(a[i]);
        for (i64 k = -left; k; k++) {
            OPAQUE(k);
            STEP(a[i][k]) FETCH(1);
        }
    }

    const i64 row_stride = p->c_row_stride, vector_stride = p->c_vector_stride;
    vf *c = p->c;
    if (p->accumulate)
        UNROLL for (int i = 0; i < rows; i++, c += row_stride) {
            OPAQUE(c);
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += c[v * vector_stride];
        }
    c = p->c;
    UNROLL for (int i = 0; i < rows; i++, c += row_stride) {
        OPAQUE(c);
        UNROLL for (int v = 0; v < vectors; v++) c[v * vector_stride] = sum[i][v];
    }
    p->c = c;
}

typedef void blocks_function(gemm *, i64 count);

#define EACH_ROWS(F, v) F(1, v) F(2, v) F(3, v) F(4, v) F(5, v) F(6, v) F(7, v) F(8, v)
#define EACH_SHAPE(F) EACH_ROWS(F, 1) EACH_ROWS(F, 2) EACH_ROWS(F, 3) EACH_ROWS(F, 4)

#define DEFINE(rows, vectors)                                            \
    static void blocks_##rows##_##vectors(gemm *restrict p, i64 count) { \
        if (vectors <= PANEL_VECTORS && rows <= MOST_ROWS(vectors))      \
            do block(rows, vectors, p);                                  \
            while (rows == MOST_ROWS(vectors) && --count);               \
    }
#define ENTRY(rows, vectors) [vectors][rows] = blocks_##rows##_##vectors,

EACH_SHAPE(DEFINE)
static blocks_function *const blocks[5][9] = {EACH_SHAPE(ENTRY)};

/* Where the rows do not divide, the last two blocks share them, so that neither is tiny. */
void multiply(const gemm *whole) {
    gemm p = *whole;
    blocks_function *const *of_rows = blocks[p.vectors];
    const i64 most = MOST_ROWS(p.vectors), fitting = most == 6 ? p.rows / 6 : most == 4 ? p.rows / 4 : p.rows / 8;
    const i64 full = fitting - (fitting && fitting * most != p.rows), left = p.rows - full * most;
    const i64 last = left > most ? left / 2 : 0;
    if (full) of_rows[most](&p, full);
    if (left) of_rows[left - last](&p, 1);
    if (last) of_rows[last](&p, 1);
}
