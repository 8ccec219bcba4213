/* A GEMM whose operands both run along the depth, as dot products. Nothing is packed and no lane is
 * empty, but each sum must be added across its lanes. So it suits a large depth with few rows or columns.
 *
 * A task takes its columns in blocks that stay in L2. A tile's rows of A stay in L1 for a whole block.
 */
#include "matmul.h"
#include "prefetch_for_write.h"

#define TILE_ROWS 4
#define TILE_COLUMNS PANEL_VECTORS
#define GROUP (TILE_COLUMNS * LANES)  /* columns: whole tiles, and whole vectors */
#define RUN (DEPTH_STEP * LANES)      /* terms in one partial sum, which bounds the rounding error */
#define STRETCH (LONGEST_CHAIN * RUN) /* terms in a second level of partial sums */

/* Add the run of the depth that begins at `k` to sums[i][j], which is still spread over its lanes. */
INLINE void multiply_tile(const int rows, const int columns, const float *a, const float *b, i64 depth, i64 k, vf *sums) {
    const i64 end = lesser(depth, k + RUN), is_first = k % STRETCH == 0;
    reg total[TILE_ROWS][TILE_COLUMNS] = {0}, weights[TILE_COLUMNS];
#define STEP(LOAD)                                                                 \
    UNROLL for (int j = 0; j < columns; j++) weights[j] = LOAD(b + j * depth + k); \
    UNROLL for (int i = 0; i < rows; i++) {                                        \
        const reg x = LOAD(a + i * depth + k);                                     \
        UNROLL for (int j = 0; j < columns; j++) FMA(total[i][j], x, weights[j]);  \
    }
#define LOAD_TAIL(p) load_first(p, end - k)
    for (; k + LANES <= end; k += LANES) { STEP(load) }
    if (k < end) { STEP(LOAD_TAIL) }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < columns; j++) sums[i * GROUP + j] = is_first ? total[i][j] : total[i][j] + sums[i * GROUP + j];
}

#define EACH_COLUMNS(F, rows) F(rows, 1) F(rows, 2) F(rows, 3) F(rows, 4)
#define EACH_SHAPE(F) EACH_COLUMNS(F, 1) EACH_COLUMNS(F, 2) EACH_COLUMNS(F, 3) EACH_COLUMNS(F, 4)
#define DEFINE(rows, columns)                                                                         \
    static void tile_##rows##_##columns(const float *a, const float *b, i64 depth, i64 k, vf *sums) { \
        if (columns <= TILE_COLUMNS) multiply_tile(rows, columns, a, b, depth, k, sums);              \
    }
#define ENTRY(rows, columns) [rows][columns] = tile_##rows##_##columns,
EACH_SHAPE(DEFINE)
static void (*const tiles[5][5])(const float *, const float *, i64, i64, vf *) = {EACH_SHAPE(ENTRY)};

/* Lane i of the result is the sum across x[i]. */
INLINE vf sum_each(vf x[LANES]) {
#if LANES == 8
#define PAIRS __builtin_ia32_haddps256
    const vf low = PAIRS(PAIRS(x[0], x[1]), PAIRS(x[2], x[3])), high = PAIRS(PAIRS(x[4], x[5]), PAIRS(x[6], x[7]));
    return SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
#else /* each round halves the lanes that one of the sums has */
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++)
            x[i] = SHUFFLE(x[i], x[i + half], LOW_HALVES) + SHUFFLE(x[i], x[i + half], HIGH_HALVES);
    return x[0];
#endif
}

/* Up to TILE_ROWS x GROUP of the result. */
static void multiply_group(const matmul_args *m, range rows, range columns) {
    const i64 depth = m->depth;
    const float *a = m->a + rows.first * depth, *b = m->b + columns.first * depth;
    float *y = m->y + rows.first * m->columns + columns.first;
    vf sums[TILE_ROWS][GROUP] __attribute__((aligned(64))); /* those past `columns` go unused */
    for (i64 i = 0; i < rows.count; i++)
        for (i64 j = 0; j < columns.count + LANES; j += LANES) prefetch_for_write(y + i * m->columns + lesser(j, columns.count - 1), 1);
    for (i64 first = 0; first < depth; first += STRETCH) {
        for (i64 j = 0; j < columns.count; j += TILE_COLUMNS)
            for (i64 k = first; k < lesser(depth, first + STRETCH); k += RUN)
                tiles[rows.count][lesser(TILE_COLUMNS, columns.count - j)](a, b + j * depth, depth, k, sums[0] + j);
        for (i64 i = 0; i < rows.count; i++)
            for (i64 j = 0; j < columns.count; j += LANES) {
                float *to = y + i * m->columns + j;
                vf sum = sum_each(sums[i] + j);
                if (first) sum += load(to);
                else sum = with_bias(m, sum, columns.first + j);
                store_first(to, sum, columns.count - j);
            }
    }
}

/* Neighbouring tasks share a cache line in each row of y, so every other one walks its rows backwards. */
static void multiply_block(const matmul_args *m, range rows, range columns, int backwards) {
    const i64 steps = ceil_div(rows.count, TILE_ROWS);
    for (i64 i = 0; i < steps; i++) {
        const range some = piece_of(rows, (backwards ? steps - 1 - i : i) * TILE_ROWS, TILE_ROWS);
        for (i64 j = 0; j < columns.count; j += GROUP) multiply_group(m, some, piece_of(columns, j, GROUP));
        run_epilogue(m, some, columns);
    }
}

static void multiply_matrices(const matmul_args *m) {
    const i64 tasks = m->row_tasks * m->column_tasks, block = m->block_vectors * LANES;
#pragma omp parallel for schedule(static) if (tasks > 1)
    for (i64 task = 0; task < tasks; task++) {
        const range rows = part_of((range){0, m->rows}, task / m->column_tasks, m->row_tasks);
        const range columns = part_of((range){0, m->columns}, task % m->column_tasks, m->column_tasks);
        for (i64 j = 0; j < columns.count; j += block) multiply_block(m, rows, piece_of(columns, j, block), task % 2);
    }
}

OPTIONAL(scratch, partial)
void dot_products(const matmul_args *m) { each_of_stack(m, multiply_matrices); }
