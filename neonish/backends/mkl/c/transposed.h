/* Move floats between rows of memory and the lanes of vectors. */
#pragma once
#include "vector.h"

/* to[j * to_stride][lane] = from[lane * lane_stride + j], for `count` j and `lanes` lanes; the other
 * lanes are 0. This is how a GEMM's B is packed when its depth is the contiguous axis. */
NOINLINE void load_transposed(const float *from, i64 lane_stride, i64 lanes, i64 count, vf *to, i64 to_stride) {
    for (i64 j = 0; j < count; j += LANES) {
        vf square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = i < lanes ? load(from + i * lane_stride + j) : (vf){0};
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) if (j + i < count) to[(j + i) * to_stride] = square[i];
    }
}

/* The inverse of `load_transposed`. It may read up to LANES vectors past the last. */
NOINLINE void store_transposed(const vf *from, i64 count, float *to, i64 lane_stride, i64 lanes) {
    for (i64 j = 0; j < count; j += LANES) {
        vf square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = from[j + i];
        transpose(square);
        for (i64 i = 0; i < lesser(lanes, LANES); i++) store_first(to + i * lane_stride + j, square[i], count - j);
    }
}
