/* The GEMM microkernel behind microkernel.h. It is a library of its own, which other kernels call
 * through a pointer, so that its many shapes are compiled once.
 *
 * A block is one register tile, which prefetches a little of what is needed later at each step. ADJACENT
 * says that A's row stride is 1; else its depth stride is.
 */
#include "register_tile.h"

/* Three rows share a pointer, since an address can add one or two strides to it. */
INLINE void block(const int rows, const int vectors, gemm *p, const float *a, const vf *b, vf *c) {
    const i64 down = ADJACENT ? 1 : p->a_row_stride, along = ADJACENT ? p->a_depth_stride : 1;
    const cursor ahead = next_to_fetch(&p->next_b, p->later, p->depth);
    const tile_operands o = {{a, a + 3 * down, a + 6 * down}, b, .rows_per_pointer = ADJACENT ? rows : 3,
                             down, along, vectors, ahead.at, ahead.pace, .prefetches = 1, .is_often_shallow = 1};
    tile_sums sum;
    multiply_in_registers(rows, vectors, o, p->depth, sum);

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
