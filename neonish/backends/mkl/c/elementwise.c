/* The loops around generated elementwise code. Every strided copy uses them too.
 *
 * Operands (inputs, then outputs) are walked together over some outer loops, `rows` and `columns`.
 * One task is a tile of rows and columns at one outer position. The generator supplies:
 *
 *   OPERANDS, CONSTANTS   how many there are
 *   COLUMNS               their number, if that is one vector; else 0
 *   BEFORE_TASK           declares the constants
 *   BEFORE_ROW            declares each operand's row, and loads those that are the same along it
 *   STRIP                 how many columns of a long row are done at a time; else 0
 *   PREFETCH_STRIP        prefetches each output's next strip for writing, from column `end` on
 *   ELEMENT               loads the others, computes, and stores column `i`
 *
 * All of an element's loads precede its stores, so an output may overwrite an input.
 */
#include "prefetch_for_write.h"
#include "functions.h"

#define MAX_OUTER 8

typedef struct {
    void *data[OPERANDS];
    i64 row_stride[OPERANDS], column_stride[OPERANDS];
    const i64 *outer_stride; /* [outer loop][operand] */
    i64 outer_loops, outer_length[MAX_OUTER], outer_count;
    i64 rows, columns, task_rows, task_columns;
    double real[CONSTANTS];
    i64 whole[CONSTANTS];
} elementwise_args;

#define ROW(type, operand) ((type *)data[operand] + offset[operand] + row * row_stride[operand])

NOINLINE void run_task(const elementwise_args *a, i64 outer, i64 first_row, i64 rows, i64 first_column, i64 width) {
    void *data[OPERANDS];
    i64 offset[OPERANDS], row_stride[OPERANDS], column_stride[OPERANDS];
    UNROLL for (int j = 0; j < OPERANDS; j++) {
        data[j] = a->data[j], row_stride[j] = a->row_stride[j], column_stride[j] = a->column_stride[j];
        offset[j] = first_column * column_stride[j];
    }
    for (i64 loop = a->outer_loops - 1; loop >= 0; outer /= a->outer_length[loop--]) {
        const i64 position = outer % a->outer_length[loop];
        UNROLL for (int j = 0; j < OPERANDS; j++) offset[j] += position * a->outer_stride[loop * OPERANDS + j];
    }
    const i64 end_row = lesser(first_row + rows, a->rows);
    const i64 columns = COLUMNS ? COLUMNS : lesser(width, a->columns - first_column);
    BEFORE_TASK
    for (i64 row = first_row; row < end_row; row++) {
        BEFORE_ROW
        i64 first = 0;
        do {
            const i64 end = STRIP ? lesser(first + STRIP, columns) : columns;
            if (end < columns) { PREFETCH_STRIP }
#pragma omp simd
            for (i64 i = first; i < end; i++) {
                ELEMENT
            }
            first = end;
        } while (first < columns);
    }
}

/* As an epilogue: one tile, on the caller's thread. */
void elementwise_tile(const elementwise_args *a, i64 first_row, i64 rows, i64 first_column, i64 columns) {
    run_task(a, 0, first_row, rows, first_column, columns);
}

void elementwise(const elementwise_args *a) {
    const i64 across = ceil_div(a->columns, a->task_columns), down = ceil_div(a->rows, a->task_rows);
    const i64 tasks = a->outer_count * down * across;
#define RUN(task) \
    run_task(a, task / across / down, task / across % down * a->task_rows, a->task_rows, \
             task % across * a->task_columns, a->task_columns)
    if (a->outer_count * a->rows * a->columns < PARALLEL_ELEMENTS) {
        for (i64 task = 0; task < tasks; task++) RUN(task);
        return;
    }
#pragma omp parallel for schedule(static)
    for (i64 task = 0; task < tasks; task++) RUN(task);
}
