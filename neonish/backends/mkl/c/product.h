/* One small matrix product, C = A B or C += A B: the inner part of every convolution. */
#pragma once
#include "vector.h"

/* The most vectors across B and C. With the rows below, their sums fill most of the registers. */
#define PANEL_VECTORS (REGISTERS >= 32 ? 4 : 2)

typedef struct {
    const float *a; /* (rows, depth), with any strides */
    const vf *b;    /* [depth][vectors] */
    vf *c;          /* (rows, vectors), with any strides */
    i64 rows, depth, vectors;
    i64 a_row_stride, a_depth_stride, c_row_stride, c_vector_stride;
    i64 accumulate;
    const char *ahead; /* memory that is needed next: it is fetched into L2 meanwhile */
    i64 ahead_bytes;
} product;

typedef void multiplier(const product *);
