/* The microkernel of dense GEMMs: C = A B + addend, for some rows of A and one packed panel of B.
 *
 * Unlike the convolutions' blocks in microkernel.c, a tile stores into a C of any width, since a copy
 * in between would cost a GEMM of small depth a fifth of its time. Winograd's shallow GEMMs could not
 * afford those instructions.
 *
 * The includer defines A_STEP, the stride of A's depth. Unless that is 1, A's rows are adjacent.
 */
#pragma once
#include "prefetch_for_write.h"
#include "register_tile.h"

typedef struct {
    const float *row;
    i64 rows, columns, stride;
} strided;

/* Matrices that are needed soon. Each tile prefetches the next `pace` of their cache lines into L2. */
#define MOST_UPCOMING 6
typedef struct {
    i64 count, lines, pace;
    i64 done, column; /* how far the prefetches have come */
    strided matrix[MOST_UPCOMING];
} upcoming;

#define LINE_FLOATS (LINE_BYTES / 4)

INLINE void expect_nothing(upcoming *u) { u->count = u->lines = u->done = u->column = 0; }

INLINE void expect(upcoming *u, strided m) {
    if (m.rows <= 0 || m.columns <= 0) return;
    m.columns += m.stride % LINE_FLOATS ? LINE_FLOATS - 1 : (i64)m.row / 4 % LINE_FLOATS; /* rows begin inside a line */
    u->matrix[u->count++] = m;
    u->lines += m.rows * ceil_div(m.columns, LINE_FLOATS);
}

/* Spread the prefetches over the tiles of a GEMM of `rows` x `vectors`. */
INLINE void spread_over(upcoming *u, i64 rows, i64 vectors) {
    u->pace = ceil_div(u->lines, greater(1, rows * vectors / (MOST_ROWS(PANEL_VECTORS) * PANEL_VECTORS) - u->count + 1));
}

INLINE void prefetch_some(upcoming *u) {
    if (u->done == u->count) return;
    strided m = u->matrix[u->done];
    i64 column = u->column;
    for (i64 left = u->pace; left && m.rows; left--) {
        __builtin_prefetch(m.row + column, 0, 2);
        if ((column += LINE_FLOATS) >= m.columns) column = 0, m.row += m.stride, m.rows--;
    }
    u->matrix[u->done] = m, u->column = column, u->done += !m.rows;
}

typedef struct {
    const float *a;
    const vf *b; /* [depth][vectors] */
    float *c;
    const float *addend; /* c itself, or one row for all: a bias or zeros */
    i64 rows, depth, row_stride, c_stride, addend_stride, last_lanes;
    upcoming *next;
} panel_gemm;

/* The tile that begins at row `first`. `rows` is even: if only `real` = rows - 1 exist, the last one is
 * computed twice. */
INLINE void multiply_tile(const int rows, const int vectors, const panel_gemm *t, i64 first, i64 real) {
    tile_operands o = {.b = t->b, .rows_per_pointer = A_STEP == 1 ? 1 : rows, 1, A_STEP, vectors};
    float *c = t->c + first * t->c_stride;
    UNROLL for (int i = 0; i < rows; i++, c += t->c_stride) {
        o.a[i] = t->a + (first + (i < rows - 1 ? i : real - 1)) * t->row_stride;
        OPAQUE(c);
        prefetch_for_write(c, vectors * sizeof(vf));
        prefetch_for_write(c + vectors * LANES - 1, 1);
    }
    tile_sums sum;
    multiply_in_registers(rows, vectors, o, t->depth, sum);

    const i64 stride = t->c_stride, addend_stride = t->addend_stride, last_lanes = t->last_lanes;
    const float *addend = t->addend + first * addend_stride;
    c = t->c + first * stride;
    UNROLL for (int i = 0; i < rows; i++, c += stride, addend += addend_stride) {
        if (i == rows - 1 && i == real) break;
        OPAQUE(c);
        UNROLL for (int v = 0; v < vectors; v++)
            store_first(c + v * LANES, sum[i][v] + load(addend + v * LANES), v < vectors - 1 ? LANES : last_lanes);
    }
}

#define EACH_SHAPE(F) F(2, 1) F(4, 1) F(6, 1) F(8, 1) F(2, 2) F(4, 2) F(6, 2) F(8, 2) F(2, 3) F(4, 3) F(6, 3) F(8, 3) F(2, 4) F(4, 4) F(6, 4)
#define DEFINE(rows, vectors)                                                                                    \
    static void tile_##rows##_##vectors(const panel_gemm *t, i64 first, i64 real) {                              \
        if (vectors <= PANEL_VECTORS && rows <= MOST_ROWS(vectors)) multiply_tile(rows, vectors, t, first, real); \
    }
#define ENTRY(rows, vectors) [vectors][rows / 2] = tile_##rows##_##vectors,
EACH_SHAPE(DEFINE)
static void (*const tiles[5][5])(const panel_gemm *, i64, i64) = {EACH_SHAPE(ENTRY)};

static const float zeros[PANEL_VECTORS * LANES] __attribute__((aligned(64)));

static void multiply_panel(panel_gemm *t, i64 vectors) {
    static const i64 most_rows[] = {0, MOST_ROWS(1), MOST_ROWS(2), MOST_ROWS(3), MOST_ROWS(4)};
    for (i64 first = 0; first < t->rows; first += most_rows[vectors]) {
        const i64 rows = lesser(t->rows - first, most_rows[vectors]);
        prefetch_some(t->next);
        tiles[vectors][(rows + 1) / 2](t, first, rows);
    }
}
