/* One small matrix product, C = A B or C += A B: the inner part of every convolution. */
#pragma once
#include "lookahead.h"

/* The most vectors across B and C. With the rows below, their sums fill most of the registers. */
#define PANEL_VECTORS (REGISTERS >= 32 ? 4 : 2)

#define DEPTH_STEP 128

/* Makes the compiler keep an address as it is written. Left alone, it derives a block's addresses
 * from one another, which takes more instructions and more registers. */
#define OPAQUE(value) ({ __asm__ volatile("" : "+r"(value)); })

typedef struct {
    const float *a; /* (rows, depth); one of its strides is 1 */
    const vf *b;    /* [depth][vectors] */
    vf *c;          /* (rows, vectors), with any strides */
    i64 rows, depth, vectors;
    i64 a_row_stride, a_depth_stride, c_row_stride, c_vector_stride;
    i64 accumulate;
    stretch next_b;   /* fetched meanwhile, */
    lookahead *later; /* and then this, if it is not null */
} product;

typedef void multiplier(const product *);

/* Run a product in steps of its depth, which keep B in the nearest caches and the rounding errors
 * small. With `prefetch`, each step fetches the memory that follows its part of B. */
INLINE void multiply_in_steps(multiplier *multiply, product p, i64 prefetch) {
    i64 left = p.depth;
    do {
        p.depth = left < DEPTH_STEP * 3 / 2 ? left : DEPTH_STEP;
        if (prefetch) p.next_b = stretch_of(p.b + p.depth * p.vectors, p.depth * p.vectors);
        multiply(&p);
        p.a += p.depth * p.a_depth_stride, p.b += p.depth * p.vectors, p.accumulate = 1;
    } while (left -= p.depth);
}

/* to[j * to_stride][lane] = from[lane * lane_stride + j], for `count` j and `lanes` lanes; the other
 * lanes are 0. This is how B is packed when its depth is the contiguous axis. */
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
