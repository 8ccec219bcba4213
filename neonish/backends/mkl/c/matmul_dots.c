/* A GEMM with few rows, as dot products with the rows of the weights. The rows are too few to fill a
 * vector or to pay for packing, so the vectors run along the depth instead, and B is read once, in
 * place. */
#include "matmul.h"

#define TILE_ROWS 4
#define TILE_COLUMNS (REGISTERS >= 32 ? 4 : 2)
#define RUN (DEPTH_STEP * LANES) /* terms in one partial sum, which bounds the rounding error */
#define STRETCH (LONGEST_CHAIN * RUN) /* terms in a second level of partial sums */

/* Add the run of the depth that begins at `k` to sums[i][j], which is still spread over its lanes,
 * for `rows` rows and a tile of columns from `column` on. */
INLINE void multiply_tile(const int rows, const matmul_args *m, const float *a, i64 column, i64 k, vf *sums) {
    const i64 depth = m->depth, end = lesser(depth, k + RUN), is_first = k % STRETCH == 0;
    const float *b[TILE_COLUMNS];
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) b[j] = m->b + lesser(column + j, m->columns - 1) * depth;
    reg total[TILE_ROWS][TILE_COLUMNS] = {0};
#define ADD_PRODUCTS(LOAD)                                                                           \
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) {                                                  \
        const reg weights = LOAD(b[j] + k);                                                          \
        UNROLL for (int i = 0; i < rows; i++) total[i][j] += (reg)LOAD(a + i * depth + k) * weights; \
    }
#define LOAD_TAIL(p) keep(tail, load(p))
    const vi tail = first_lanes(depth % LANES);
    for (; k + LANES <= end; k += LANES) ADD_PRODUCTS(load)
    if (k < end) ADD_PRODUCTS(LOAD_TAIL)
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < TILE_COLUMNS; j++) sums[i * LANES + j] = is_first ? total[i][j] : total[i][j] + sums[i * LANES + j];
}

/* Lane i of the result is the sum across x[i]. Each round halves the lanes that one of them has. */
INLINE vf sum_each(vf x[LANES]) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++)
            x[i] = SHUFFLE(x[i], x[i + half], LOW_HALVES) + SHUFFLE(x[i], x[i + half], HIGH_HALVES);
    return x[0];
}

static void multiply_columns(const matmul_args *m, range own) {
    for (i64 column = own.first; column < own.first + own.count; column += LANES)
        for (i64 row = 0; row < m->rows; row += TILE_ROWS) {
            const i64 rows = lesser(TILE_ROWS, m->rows - row), columns = lesser(LANES, m->columns - column);
            const float *a = m->a + row * m->depth;
            vf sums[TILE_ROWS][LANES] __attribute__((aligned(64))); /* those past `columns` go unused */
            vf totals[TILE_ROWS] = {0};
            for (i64 first = 0; first < m->depth; first += STRETCH) {
                for (i64 j = 0; j < columns; j += TILE_COLUMNS)
                    for (i64 k = first; k < lesser(m->depth, first + STRETCH); k += RUN)
                        if (rows == 1) multiply_tile(1, m, a, column + j, k, sums[0] + j);
                        else if (rows == 2) multiply_tile(2, m, a, column + j, k, sums[0] + j);
                        else if (rows == 3) multiply_tile(3, m, a, column + j, k, sums[0] + j);
                        else multiply_tile(4, m, a, column + j, k, sums[0] + j);
                for (i64 i = 0; i < rows; i++) totals[i] += sum_each(sums[i]);
            }
            for (i64 i = 0, at = row * m->columns + column; i < rows; i++, at += m->columns)
                store_first(m->y + at, with_bias(m, totals[i], column), columns);
        }
    run_epilogue(m, (range){0, m->rows}, own);
}

static void multiply_rows(const matmul_args *m) {
#pragma omp parallel for schedule(static) if (m->column_tasks > 1)
    for (i64 task = 0; task < m->column_tasks; task++)
        multiply_columns(m, columns_in(part_of((range){0, ceil_div(m->columns, LANES)}, task, m->column_tasks), m->columns));
}

OPTIONAL(scratch)
void dot_products(const matmul_args *m) { each_of_stack(m, multiply_rows); }
