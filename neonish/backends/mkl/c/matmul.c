/* A matrix product with one small operand, as in a dense layer.
 *
 * BLAS packs both operands, which for a batch of 64 costs a good part of the arithmetic. Here only
 * the small one is packed, as `columns`. The large one is read in place, as `rows`, and the result
 * is stored transposed if that put the two in the other order. Strides are in floats.
 */
#include "product.h"

#define TASK_ROWS 48

typedef struct {
    const float *rows, *columns, *bias; /* the bias runs along y's contiguous axis */
    float *y;
    void *packed, *multiply; /* packed: [panel][depth][vector of the panel] */
    i64 row_count, column_count, depth, panels;
    i64 row_stride, row_depth_stride, column_stride, column_depth_stride, transposed;
} matmul_args;

#define FIRST_VECTOR(panel) share(ceil_div(a->column_count, LANES), panel, a->panels)
#define IS_WORTH_THREADS (a->row_count * a->column_count * a->depth >= 16 * PARALLEL_ELEMENTS)

void pack(const matmul_args *a) {
    const i64 steps = ceil_div(a->depth, DEPTH_STEP);
#pragma omp parallel for schedule(static) if (a->column_count * a->depth >= PARALLEL_ELEMENTS)
    for (i64 task = 0; task < steps * a->panels; task++) {
        const i64 first = FIRST_VECTOR(task % a->panels), vectors = FIRST_VECTOR(task % a->panels + 1) - first;
        const i64 k = task / a->panels * DEPTH_STEP, count = lesser(DEPTH_STEP, a->depth - k);
        for (i64 v = 0; v < vectors; v++) {
            const i64 column = (first + v) * LANES, lanes = a->column_count - column;
            const float *from = a->columns + column * a->column_stride + k * a->column_depth_stride;
            vf *to = (vf *)a->packed + first * a->depth + k * vectors + v;
            const vi real = first_lanes(lanes);
            if (a->column_stride != 1) load_transposed(from, a->column_stride, lanes, count, to, vectors);
            else for (i64 j = 0; j < count; j++) to[j * vectors] = keep(real, load(from + j * a->column_depth_stride));
        }
    }
}

void matmul(const matmul_args *a) {
    const i64 threads = omp_get_max_threads(), most = ceil_div(a->row_count, TASK_ROWS);
    const i64 chunks = a->panels % threads ? lesser(ceil_div(most, threads) * threads, a->row_count) : most;
#pragma omp parallel for schedule(static) if (IS_WORTH_THREADS)
    for (i64 task = 0; task < chunks * a->panels; task++) {
        const i64 first = FIRST_VECTOR(task % a->panels), vectors = FIRST_VECTOR(task % a->panels + 1) - first;
        const i64 row = share(a->row_count, task / a->panels, chunks);
        const i64 rows = share(a->row_count, task / a->panels + 1, chunks) - row;
        vf sums[PANEL_VECTORS][TASK_ROWS + LANES + 1] __attribute__((aligned(64)));
        multiply_in_steps(a->multiply, (product){
            .a = a->rows + row * a->row_stride, .a_row_stride = a->row_stride, .a_depth_stride = a->row_depth_stride,
            .b = (const vf *)a->packed + first * a->depth,
            .c = sums[0], .c_row_stride = 1, .c_vector_stride = TASK_ROWS + LANES + 1,
            .rows = rows, .depth = a->depth, .vectors = vectors}, 1);

        if (a->transposed) {
            for (i64 v = 0, column = first * LANES; v < vectors; v++, column += LANES) {
                for (i64 i = 0; a->bias && i < rows; i++) sums[v][i] += a->bias[row + i];
                store_transposed(sums[v], rows, a->y + column * a->row_count + row, a->row_count, a->column_count - column);
            }
            continue;
        }
        for (i64 i = 0; i < rows; i++)
            for (i64 v = 0, column = first * LANES; v < vectors; v++, column += LANES) {
                const vf bias = a->bias ? load(a->bias + column) : (vf){0};
                store_first(a->y + (row + i) * a->column_count + column, sums[v][i] + bias, a->column_count - column);
            }
    }
}
