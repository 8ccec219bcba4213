/* The innermost loop of every float32 GEMM: dense layers, convolutions, attention and recurrences.
 *
 * A tile keeps `rows` x `vectors` sums in registers. At each step of the depth it loads one row of B and
 * broadcasts one column of A. Its callers differ only in how they store the sums and what they prefetch.
 */
#pragma once
#include "microkernel.h"

typedef reg tile_sums[8][PANEL_VECTORS];

/* Strides are in floats for A, and in vectors for B. Each pointer into A serves `rows_per_pointer` rows, which must be a constant. */
typedef struct {
    const float *a[8];
    const vf *b;
    i64 rows_per_pointer, row_stride, depth_stride, b_stride;
    const char *ahead; /* prefetched into L2 at `pace` bytes a step, if `prefetches` */
    i64 pace, prefetches;
    i64 is_often_shallow; /* then begin with a multiplication: on AMD's CPUs that issues beside the last tile's stores */
} tile_operands;

/* sum = A B. With few FMAs in a step the loop's own instructions count, so it is unrolled. */
INLINE void multiply_in_registers(const int rows, const int vectors, const tile_operands o, i64 depth, tile_sums sum) {
    const int each = o.rows_per_pointer, pointers = (rows + each - 1) / each;
    const float *a[8];
    const vf *b = o.b;
    const char *ahead = o.ahead;
    reg row[PANEL_VECTORS];
    UNROLL for (int i = 0; i < pointers; i++) a[i] = o.a[i];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) sum[i][v] = (reg){0};
#define STEPS(count, FIRST)                                                                                \
    UNROLL for (int k = 0; k < count; k++, b += o.b_stride - vectors) {                                    \
        UNROLL for (int v = 0; v < vectors; v++) row[v] = *b++;                                            \
        UNROLL for (int i = 0; i < rows; i++) {                                                            \
            const reg factor = splat(a[i / each][i % each * o.row_stride + k * o.depth_stride]);           \
            UNROLL for (int v = 0; v < vectors; v++)                                                       \
                if (k) FMA(sum[i][v], factor, row[v]);                                                     \
                else FIRST(sum[i][v], factor, row[v]);                                                     \
        }                                                                                                  \
    }                                                                                                      \
    UNROLL for (int k = 0; k < count * o.prefetches; k += STEPS_PER_LINE)                                  \
        __builtin_prefetch(ahead + k * o.pace, 0, 2);                                                      \
    ahead += count * o.pace;                                                                               \
    UNROLL for (int i = 0; i < pointers; i++) a[i] += count * o.depth_stride, OPAQUE(a[i]);

    if (rows * vectors >= 8 && rows * vectors <= 12) {
        if (o.is_often_shallow && depth >= 4) { STEPS(4, MULTIPLY) depth -= 4; }
        for (; depth >= 4; depth -= 4) { STEPS(4, FMA) }
    }
    for (; depth; depth--) { STEPS(1, FMA) }
}
