/* A microkernel (see microkernel.h) for an A in which many elements are zero, as after a ReLU.
 *
 * It takes one row of A at a time, with a whole panel of sums in registers, and visits only the
 * nonzero elements, by their bits in a mask. So every FMA loads its own vector of B, and only L1 is fast
 * enough for that: B is taken K_BLOCK rows at a time. ADJACENT says that A's row stride is 1; else its
 * depth stride is.
 */
#include "bit_masks.h"
#include "microkernel.h"

#define K_BLOCK 64
#define GROUP 16 /* rows whose masks are found together, ahead of the branches that depend on them */

/* Bit k of a row's mask says that its element k is not zero. */
static void find_nonzeros(const gemm *p, const float *a, i64 rows, i64 depth, mask masks[GROUP]) {
    if (ADJACENT)
        for (i64 first = 0; first < rows; first += LANES) {
            vi low = {0}, high = {0};
            for (i64 k = lesser(depth, 32) - 1; k >= 0; k--) low += low - (load(a + first + k * p->a_depth_stride) != 0);
            for (i64 k = depth - 1; k >= 32; k--) high += high - (load(a + first + k * p->a_depth_stride) != 0);
            interleave((vf)low, (vf)high, (vf *)(masks + first));
        }
    else for (i64 i = 0; i < rows; i++, a += p->a_row_stride) {
        mask bits = 0;
        UNROLL for (int k = 0; k < K_BLOCK; k += LANES) if (k < depth) bits |= nonzero_lanes(load(a + k)) << k;
        masks[i] = depth < K_BLOCK ? bits & ((1ull << depth) - 1) : bits;
    }
}

/* This also brings B into L1. */
INLINE int is_finite(const int vectors, const vf *b, i64 depth) {
    reg zeros[WIDEST_SPARSE_PANEL] = {0};
    for (i64 k = 0; k < depth; k++)
        UNROLL for (int v = 0; v < vectors; v++) zeros[v] += (reg)b[k * vectors + v] * 0;
    UNROLL for (int v = 1; v < vectors; v++) zeros[0] += zeros[v];
    return !nonzero_lanes(zeros[0]);
}

INLINE void multiply_k_block(const int vectors, gemm *restrict p, const float *a, const vf *b, i64 depth, i64 pace) {
    const i64 step = ADJACENT ? p->a_depth_stride : 1, vector_stride = p->c_vector_stride;
    const mask visited_anyway = is_finite(vectors, b, depth) ? 0 : ~0ull >> (K_BLOCK - depth); /* 0 * NaN is NaN */
    for (i64 first = 0; first < p->rows; first += GROUP) {
        const i64 rows = lesser(GROUP, p->rows - first);
        mask own[GROUP], *masks = p->of_a ? next_of(p->of_a, rows * sizeof(mask)) : own;
        if (!p->of_a || !p->of_a->is_filled) find_nonzeros(p, a, rows, depth, masks);
        for (i64 i = 0; i < rows; i++, a += p->a_row_stride) {
            reg sum[WIDEST_SPARSE_PANEL];
            UNROLL for (int v = 0; v < vectors; v++) sum[v] = (reg){0};
            if (p->next_b.at < p->next_b.end) fetch_from(&p->next_b, pace);
            if (p->later) fetch_some(p->later, vectors);
            for (mask bits = masks[i] | visited_anyway; bits; bits &= bits - 1) {
                const i64 k = lowest_bit(bits);
                const reg factor = splat(a[k * step]);
                const vf *row = b + k * vectors;
                OPAQUE(row);
                UNROLL for (int v = 0; v < vectors; v++) sum[v] += factor * (reg)row[v];
            }
            vf *c = p->c + (first + i) * p->c_row_stride;
            if (p->accumulate) UNROLL for (int v = 0; v < vectors; v++, c += vector_stride) {
                OPAQUE(c);
                *c += sum[v];
            }
            else UNROLL for (int v = 0; v < vectors; v++, c += vector_stride) {
                OPAQUE(c);
                *c = sum[v];
            }
        }
    }
}

#define EACH_WIDTH(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11) F(12)
#define DEFINE(vectors)                                                                            \
    static void k_block_##vectors(gemm *p, const float *a, const vf *b, i64 depth, i64 pace) { \
        if (vectors <= WIDEST_SPARSE_PANEL) multiply_k_block(vectors, p, a, b, depth, pace);       \
    }
#define ENTRY(vectors) k_block_##vectors,

EACH_WIDTH(DEFINE)
static void (*const k_blocks[])(gemm *, const float *, const vf *, i64, i64) = {EACH_WIDTH(ENTRY)};

void multiply(const gemm *whole) {
    gemm p = *whole;
    const i64 pace = ceil_div(K_BLOCK * p.vectors * sizeof(vf) / LINE_BYTES, p.rows);
    for (i64 k = 0; k < greater(p.depth, 1); k += K_BLOCK, p.accumulate = 1) /* an empty sum is stored too */
        k_blocks[p.vectors - 1](&p, p.a + k * p.a_depth_stride, p.b + k * p.vectors, lesser(K_BLOCK, p.depth - k), pace);
}
