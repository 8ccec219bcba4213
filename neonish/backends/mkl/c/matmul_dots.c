/* A few rows times rows of weights. They are too few to fill a vector or to pay for packing, so
 * the vectors run along the depth instead, and B is read once, in place. */
#include "matmul.h"

#define DOT_COLUMNS (REGISTERS >= 32 ? 4 : 2)
#define DOT_ROWS 4

INLINE void dots(const int rows, const matmul_args *m, i64 first_row, i64 first_column, float sums[][LANES], i64 lane) {
    const i64 depth = m->depth;
    const float *a = m->a + first_row * depth, *b[DOT_COLUMNS];
    UNROLL for (int j = 0; j < DOT_COLUMNS; j++) b[j] = m->b + lesser(first_column + j, m->columns - 1) * depth;
    vf total[DOT_ROWS][DOT_COLUMNS] = {0};
#define ADD_PRODUCTS(LOAD)                               \
    UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {       \
        const vf weights = LOAD(b[j] + k);               \
        UNROLL for (int i = 0; i < rows; i++) total[i][j] += LOAD(a + i * depth + k) * weights; \
    }
#define LOAD_TAIL(p) load_first(p, depth - k)
    i64 k = 0;
    for (; k + LANES <= depth; k += LANES) ADD_PRODUCTS(load)
    if (k < depth) ADD_PRODUCTS(LOAD_TAIL)
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < DOT_COLUMNS; j++) sums[i][lane + j] = sum_lanes(total[i][j]);
}

void dot_products(const matmul_args *m) {
#pragma omp parallel for schedule(static) if (m->column_tasks > 1)
    for (i64 column = 0; column < m->columns; column += LANES)
        for (i64 row = 0; row < m->rows; row += DOT_ROWS) {
            const i64 rows = lesser(DOT_ROWS, m->rows - row);
            float sums[DOT_ROWS][LANES] = {0};
            for (i64 j = 0; j < lesser(LANES, m->columns - column); j += DOT_COLUMNS)
                if (rows == 1) dots(1, m, row, column + j, sums, j);
                else if (rows == 2) dots(2, m, row, column + j, sums, j);
                else if (rows == 3) dots(3, m, row, column + j, sums, j);
                else dots(4, m, row, column + j, sums, j);
            for (i64 i = 0, at = row * m->columns + column; i < rows; i++, at += m->columns)
                store_first(m->y + at, finished(m, load(sums[i]), at, column), m->columns - column);
        }
}
