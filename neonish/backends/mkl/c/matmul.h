/* What the dense GEMMs share: y = A B + bias, or its transpose. Strides are in floats, and y is
 * overwritten. An epilogue (see ../epilogue.py) then takes each finished part of y, still in cache. */
#pragma once
#include "microkernel.h"

typedef struct {
    i64 first, count;
} range;

INLINE range part_of(range whole, i64 part, i64 parts) {
    const i64 first = share(whole.count, part, parts);
    return (range){whole.first + first, share(whole.count, part + 1, parts) - first};
}

/* Up to `most` items, from `offset` on. */
INLINE range piece_of(range whole, i64 offset, i64 most) { return (range){whole.first + offset, lesser(most, whole.count - offset)}; }

typedef struct {
    const float *a, *b; /* (rows, depth) and (depth, columns); each has one stride of 1 */
    const float *bias;  /* along y's last axis */
    float *y;           /* (rows, columns), or if `transposed` (columns, rows) */
    void *scratch;      /* `thread_bytes` for each thread */
    float *partial;     /* the results of the further parts of the depth, for each of `stack_tasks` */
    const void *epilogue, *epilogue_args;
    const void *sparse_multiply, *dense, *dense_args; /* see sparse_block.h */
    double least_zeros;
    i64 rows, columns, depth, transposed;
    i64 row_stride, a_depth_stride, column_stride, b_depth_stride;
    i64 row_tasks, column_tasks, depth_tasks;
    i64 block_rows, block_vectors, k_block;
    i64 stack, stack_tasks; /* of contiguous matrices */
    i64 thread_bytes;
    OPTIONAL(bias, epilogue, epilogue_args, sparse_multiply, dense, dense_args)
} matmul_args;

/* The columns that some vectors hold, of `columns` in all. */
INLINE range columns_in(range vectors, i64 columns) {
    return (range){vectors.first * LANES, lesser(vectors.count * LANES, columns - vectors.first * LANES)};
}

/* `rows` and `columns` are those of y as it is stored. */
INLINE void run_epilogue(const matmul_args *m, range rows, range columns) {
    if (m->epilogue)
        ((void (*)(const void *, i64, i64, i64, i64))m->epilogue)(m->epilogue_args, rows.first, rows.count, columns.first, columns.count);
}

INLINE vf with_bias(const matmul_args *m, vf sum, i64 column) {
    if (m->bias) sum += load(m->bias + column);
    return sum;
}

/* A stack is a batched GEMM. The threads divide either the stack or each GEMM in it. */
INLINE void each_of_stack(const matmul_args *m, void (*multiply)(const matmul_args *)) {
    if (m->stack == 1) return multiply(m);
#pragma omp parallel for schedule(static) if (m->stack_tasks > 1)
    for (i64 i = 0; i < m->stack; i++) {
        matmul_args one = *m;
        one.a += i * m->rows * m->depth, one.b += i * m->depth * m->columns, one.y += i * m->rows * m->columns;
        one.scratch += omp_get_thread_num() * m->thread_bytes;
        one.partial += omp_get_thread_num() * greater(m->depth_tasks - 1, 0) * m->rows * m->columns;
        multiply(&one);
    }
}
