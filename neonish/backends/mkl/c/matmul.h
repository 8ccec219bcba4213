/* What the matrix products share: y = A B or its transpose, with a bias, a ReLU or its gradient.
 * Strides are in floats, and y is overwritten. */
#pragma once
#include "product.h"

typedef struct {
    const float *a, *b;       /* (rows, depth) and (depth, columns); each has one stride of 1 */
    const float *bias, *gate; /* along y's last axis; like y, which is 0 where it is <= 0 */
    float *y;                 /* (rows, columns), or if `transposed` (columns, rows) */
    void *scratch;
    i64 rows, columns, depth, transposed, rectify;
    i64 row_stride, a_depth_stride, column_stride, b_depth_stride;
    i64 row_tasks, column_tasks, depth_tasks;
    i64 task_vectors;                         /* each task's share of the scratch */
    i64 block_rows, block_vectors, slab;
    i64 stack, stack_tasks, scratch_floats; /* of contiguous matrices; each of these tasks has its scratch */
    OPTIONAL(bias, gate)
} matmul_args;

/* The vector of y that is `at` floats into it and begins in `column`, given its sums. */
INLINE vf finished(const matmul_args *m, vf sum, i64 at, i64 column) {
    if (m->bias) sum += load(m->bias + column);
    if (m->rectify) sum = relu(sum);
    return m->gate ? keep(~(load(m->gate + at) <= 0), sum) : sum;
}

/* Threads share either the stack or each of its products. */
INLINE void each_of_stack(const matmul_args *m, void (*multiply)(const matmul_args *)) {
    if (m->stack == 1) return multiply(m);
#pragma omp parallel for schedule(static) if (m->stack_tasks > 1)
    for (i64 i = 0; i < m->stack; i++) {
        matmul_args one = *m;
        one.a += i * m->rows * m->depth, one.b += i * m->depth * m->columns, one.y += i * m->rows * m->columns;
        one.scratch = (float *)m->scratch + omp_get_thread_num() * m->scratch_floats;
        multiply(&one);
    }
}
