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
    if (!l || l->next == l->count) return (cursor){(const char *)p, 0};
    const cursor c = advance(l->ranges + l->next, LINE_BYTES / 2, p->depth);
    l->next += l->ranges[l->next].at >= l->ranges[l->next].end;
    return c;
}

/* Three rows share a pointer, since an address can add one or two strides to it. */
#define ELEMENT(i, k) (ADJACENT ? a[0][(k) * stride + (i)] : a[(i) / 3][(i) % 3 * stride + (k)])

/* Sums that `begin` are plain products. On AMD's CPUs an FMA cannot issue together with a store, and a
 * multiplication can, so that step hides the last block's stores. */
#define STEP(k, begin)                                          \
    UNROLL for (int v = 0; v < vectors; v++) row[v] = *b++;     \
    UNROLL for (int i = 0; i < rows; i++) {                     \
        const reg factor = splat(ELEMENT(i, k));                \
        UNROLL for (int v = 0; v < vectors; v++)                \
            if (begin) MULTIPLY(sum[i][v], factor, row[v]);     \
            else FMA(sum[i][v], factor, row[v]);                \
    }

#define STEPS(count, begin)                                                                        \
    UNROLL for (int k = 0; k < count; k++) { STEP(k, begin && !k) }                                \
    UNROLL for (int k = 0; k < count; k += 2) __builtin_prefetch(ahead.at + k * ahead.pace, 0, 2); \
    ahead.at += count * ahead.pace;                                                                \
    UNROLL for (int i = 0; i < pointers; i++) a[i] += count * (ADJACENT ? stride : 1), OPAQUE(a[i]);

/* With few FMAs in a step, the loop's own instructions count. */
#define IS_UNROLLED (rows * vectors >= 8 && rows * vectors <= 12)

INLINE void block(const int rows, const int vectors, gemm *p, const float *first, const vf *b, vf *c) {
    const int pointers = ADJACENT ? 1 : (rows + 2) / 3;
    const i64 stride = ADJACENT ? p->a_depth_stride : p->a_row_stride;
    const float *a[3] = {first, first + 3 * stride, first + 6 * stride};
    reg sum[8][PANEL_VECTORS] = {0}, row[PANEL_VECTORS];
    cursor ahead = next_to_fetch(p);
    i64 left = p->depth;
    if (IS_UNROLLED && left >= 4) {
        STEPS(4, 1)
        for (left -= 4; left >= 4; left -= 4) { STEPS(4, 0) }
    }
    for (; left; left--) { STEPS(1, 0) }

    const i64 row_stride = p->c_row_stride, vector_stride = p->c_vector_stride;
    const vf *before = c;
    if (p->accumulate)
        UNROLL for (int i = 0; i < rows; i++, before += row_stride) {
            OPAQUE(before);
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += before[v * vector_stride];
        }
    UNROLL for (int i = 0; i < rows; i++, c += row_stride) {
        OPAQUE(c);
        UNROLL for (int v = 0; v < vectors; v++) c[v * vector_stride] = sum[i][v];
    }
}

typedef void blocks_function(gemm *, const float *a, const vf *b, vf *c, i64 count);

#define EACH_ROWS(F, v) F(1, v) F(2, v) F(3, v) F(4, v) F(5, v) F(6, v) F(7, v) F(8, v)
#define EACH_SHAPE(F) EACH_ROWS(F, 1) EACH_ROWS(F, 2) EACH_ROWS(F, 3) EACH_ROWS(F, 4)

#define DEFINE(rows, vectors)                                                                                \
    static void blocks_##rows##_##vectors(gemm *restrict p, const float *a, const vf *b, vf *c, i64 count) { \
        if (vectors > PANEL_VECTORS || rows > MOST_ROWS(vectors)) return;                                    \
        for (; count; count--, a += rows * p->a_row_stride, c += rows * p->c_row_stride)                     \
            block(rows, vectors, p, a, b, c);                                                                \
    }
#define ENTRY(rows, vectors) [vectors][rows] = blocks_##rows##_##vectors,

EACH_SHAPE(DEFINE)
static blocks_function *const blocks[5][9] = {EACH_SHAPE(ENTRY)};

/* The blocks share the rows evenly, so that none is tiny: the last few are one row shorter. */
void multiply(const gemm *whole) {
    gemm p = *whole;
    const i64 count = ceil_div(p.rows, MOST_ROWS(p.vectors)), rows = ceil_div(p.rows, count);
    const i64 shorter = count * rows - p.rows, first_shorter = (count - shorter) * rows;
    for (i64 i = 0; i <= p.repeats; i++, p.a += p.a_step, p.b += p.b_step, p.c += p.c_step) {
        const i64 moved = i * p.b_step * sizeof(vf);
        p.next_b = (byte_range){whole->next_b.at + moved, whole->next_b.end + moved};
        blocks[p.vectors][rows](&p, p.a, p.b, p.c, count - shorter);
        if (shorter) blocks[p.vectors][rows - 1](&p, p.a + first_shorter * p.a_row_stride, p.b, p.c + first_shorter * p.c_row_stride, shorter);
    }
}
