/* The product of two matrices.
 *
 * BLAS packs both operands and has its threads wait for each other, which in a dense layer costs a
 * good part of the arithmetic. Here each task owns a part of the result. It goes through that in
 * blocks, and through the depth in slabs, so that a block's sums and its packed slab of B stay in
 * L2. A passes by in chunks of rows. Tasks can also share a great depth, and add up at the end.
 *
 * ADJACENT says that A's row stride is 1. It is then copied too, since the lines of a chunk's
 * depth could all fall into a few sets of the cache. The sizes come from ../matmul_schedule.py.
 */
#include "claim.h"
#include "matmul.h"
#include "transposed.h"

#define CHUNK_ROWS 48
#define A_STEP (ADJACENT ? CHUNK_ROWS : 1)

typedef struct {
    i64 first, count;
} range;

INLINE range part_of(range whole, i64 part, i64 parts) {
    const i64 first = share(whole.count, part, parts);
    return (range){whole.first + first, share(whole.count, part + 1, parts) - first};
}

/* ---- Tiles: some rows times one panel of B, summed in registers. Unlike the blocks of product.c,
 * they store into y itself, with any width. A copy in between costs a shallow product a fifth. */

typedef struct {
    const float *a;
    const vf *b; /* [depth][vectors] */
    float *c;
    const float *addend; /* c itself, or one row for all: a bias or zeros */
    i64 rows, depth, row_stride, c_stride, addend_stride, last_lanes;
} tile;

/* `rows` is even. If the tile has one less, its last row is computed twice. */
INLINE void multiply_tile(const int rows, const int vectors, const tile *t) {
    reg sum[8][PANEL_VECTORS];
    const float *a[8];
    const vf *b = t->b, *end = b + t->depth * vectors;
    float *c = t->c;
    UNROLL for (int i = 0; i < rows; i++, c += t->c_stride) {
        a[i] = t->a + (ADJACENT ? i : (i < rows - 1 ? i : t->rows - 1) * t->row_stride);
        UNROLL for (int v = 0; v < vectors; v++) sum[i][v] = (reg){0};
        OPAQUE(c);
        claim(c, vectors * sizeof(vf));
    }
#define STEP(k)                                                                    \
    UNROLL for (int i = 0; i < rows; i++) {                                        \
        const reg factor = splat(a[i][(k) * A_STEP]);                             \
        UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += factor * (reg)b[v]; \
    }                                                                              \
    b += vectors;
    i64 k = 0;
    if (vectors == PANEL_VECTORS && rows == MOST_ROWS(vectors) && REGISTERS < 32) /* or decoding is the limit */
        for (const i64 fours = t->depth & -4; k < fours; k += 4) { STEP(k) STEP(k + 1) STEP(k + 2) STEP(k + 3) }
    for (; b != end; k++) { STEP(k) }

    const i64 stride = t->c_stride, addend_stride = t->addend_stride, last_lanes = t->last_lanes, real_rows = t->rows;
    const float *addend = t->addend;
    c = t->c;
    UNROLL for (int i = 0; i < rows; i++, c += stride, addend += addend_stride) {
        if (i == rows - 1 && i == real_rows) break;
        OPAQUE(c);
        UNROLL for (int v = 0; v < vectors; v++)
            store_first(c + v * LANES, sum[i][v] + load(addend + v * LANES), v < vectors - 1 ? LANES : last_lanes);
    }
}

#define EACH_SHAPE(F) F(2, 1) F(4, 1) F(6, 1) F(8, 1) F(2, 2) F(4, 2) F(6, 2) F(8, 2) F(2, 3) F(4, 3) F(6, 3) F(8, 3) F(2, 4) F(4, 4) F(6, 4)
#define DEFINE(rows, vectors)                                                                        \
    static void tile_##rows##_##vectors(const tile *t) {                                             \
        if (vectors <= PANEL_VECTORS && rows <= MOST_ROWS(vectors)) multiply_tile(rows, vectors, t); \
    }
#define ENTRY(rows, vectors) [vectors][rows / 2] = tile_##rows##_##vectors,
EACH_SHAPE(DEFINE)
static void (*const tiles[5][5])(const tile *) = {EACH_SHAPE(ENTRY)};

static void multiply_panel(tile t, i64 vectors) {
    for (i64 left = t.rows; left; left -= t.rows) {
        t.rows = lesser(left, MOST_ROWS(vectors));
        tiles[vectors][(t.rows + 1) / 2](&t);
        t.a += t.rows * t.row_stride, t.c += t.rows * t.c_stride, t.addend += t.rows * t.addend_stride;
    }
}

/* ---- Blocks */

/* A slab of B as [panel][depth][vector of the panel]. */
NOINLINE void pack(const matmul_args *m, range depth, range vectors, vf *packed) {
    const i64 panels = ceil_div(vectors.count, PANEL_VECTORS), stride = m->b_depth_stride;
    const i64 step = m->column_stride == 1 ? 32 : depth.count; /* so that B is read along its memory */
    for (i64 k = 0; k < depth.count; k += step)
        for (i64 v = 0, p = 0, width; p < panels; p++, v += width) {
            const i64 count = lesser(step, depth.count - k);
            width = (vectors.count + p) / panels;
            vf *to = packed + v * depth.count + k * width;
            for (i64 column = (vectors.first + v) * LANES, left = width; left--; to++, column += LANES) {
                const float *from = m->b + column * m->column_stride + (depth.first + k) * stride;
                const vi real = first_lanes(m->columns - column);
                if (m->column_stride != 1) load_transposed(from, m->column_stride, m->columns - column, count, to, width);
                else for (i64 j = 0; j < count; j++) to[j * width] = keep(real, load(from + j * stride));
            }
        }
}

/* A slab of an A with adjacent rows, as [chunk][depth][row of the chunk]. */
NOINLINE void copy_a(const matmul_args *m, range depth, range rows, float *copy) {
    const i64 stride = m->a_depth_stride;
    const float *a = m->a + rows.first + depth.first * stride;
    for (i64 k = 0; k < depth.count; k++, a += stride)
        for (i64 first = 0; first < rows.count; first += CHUNK_ROWS)
            UNROLL for (i64 i = 0; i < CHUNK_ROWS; i += LANES)
                if (first + i < rows.count) store(copy + first * depth.count + k * CHUNK_ROWS + i, load(a + first + i));
}

NOINLINE void finish_in_place(matmul_args m, range rows, range vectors) {
    m.bias = 0; /* the tiles have added it */
    for (i64 i = rows.first; i < rows.first + rows.count; i++)
        for (i64 v = 0, column = vectors.first * LANES; v < vectors.count; v++, column += LANES) {
            const i64 at = i * m.columns + column;
            store_first(m.y + at, finished(&m, load(m.y + at), at, column), m.columns - column);
        }
}

/* Finish `sums`, [row][vector], as columns of y. Up to LANES rows past the last are read. */
NOINLINE void finish_transposed(matmul_args m, const vf *sums, range rows, range vectors) {
    for (i64 v = 0, column = vectors.first * LANES; v < vectors.count; v++, column += LANES)
        for (i64 i = 0; i < rows.count; i += LANES) {
            vf square[LANES];
            UNROLL for (int j = 0; j < LANES; j++) square[j] = sums[(i + j) * vectors.count + v];
            transpose(square);
            for (i64 j = 0, at = column * m.rows + rows.first + i; j < lesser(LANES, m.columns - column); j++, at += m.rows)
                store_first(m.y + at, finished(&m, square[j], at, rows.first + i), rows.count - i);
        }
}

static const float zeros[PANEL_VECTORS * LANES] __attribute__((aligned(64)));

/* One chunk of A times one panel of B, which `t` has, added to `sums` or else to y. */
INLINE void add_to_result(const matmul_args *m, tile t, range chunk, range panel, range depth, vf *sums) {
    const i64 column = panel.first * LANES;
    if (m->transposed) {
        t.c = (float *)sums, t.c_stride = panel.count * LANES, t.last_lanes = LANES;
    } else {
        t.c = m->y + chunk.first * m->columns + column, t.c_stride = m->columns;
        t.last_lanes = lesser(LANES, m->columns - column - (panel.count - 1) * LANES);
    }
    if (depth.first) t.addend = t.c, t.addend_stride = t.c_stride;
    else t.addend = m->bias && !m->transposed ? m->bias + column : zeros;
    multiply_panel(t, panel.count);
    if (depth.first + depth.count < m->depth) return;
    if (m->transposed) finish_transposed(*m, sums, chunk, panel);
    else if (m->rectify || m->gate) finish_in_place(*m, chunk, panel);
}

/* The scratch holds a slab of B, then with ADJACENT one of A, and then transposed sums. */
static void run_block(const matmul_args *m, range rows, range vectors, vf *packed) {
    const i64 panels = ceil_div(vectors.count, PANEL_VECTORS), chunks = ceil_div(rows.count, CHUNK_ROWS);
    float *copy = (float *)(packed + m->slab * m->block_vectors);
    for (i64 k = 0; k < m->depth; k += m->slab) {
        const range depth = {k, lesser(m->slab, m->depth - k)};
        pack(m, depth, vectors, packed);
        if (ADJACENT) copy_a(m, depth, rows, copy);
        vf *sums = (vf *)(copy + ADJACENT * chunks * CHUNK_ROWS * m->slab);
        for (i64 row = 0; row < rows.count; row += CHUNK_ROWS) {
            const range chunk = {rows.first + row, lesser(CHUNK_ROWS, rows.count - row)};
            tile t = {.b = packed, .rows = chunk.count, .depth = depth.count, .row_stride = m->row_stride};
            t.a = ADJACENT ? copy + row * depth.count : m->a + chunk.first * m->row_stride + k;
            range panel = {vectors.first, 0};
            for (i64 p = 0; p < panels; p++, t.b += panel.count * depth.count) {
                panel = (range){panel.first + panel.count, (vectors.count + p) / panels};
                add_to_result(m, t, chunk, panel, depth, sums);
                if (m->slab < m->depth) sums += chunk.count * panel.count;
            }
        }
    }
}

/* The product over one part of the depth. All but the first go to the end of the scratch. */
INLINE matmul_args part_of_depth(matmul_args m, i64 part, float *partial) {
    const range depth = part_of((range){0, m.depth}, part, m.depth_tasks);
    m.a += depth.first * m.a_depth_stride, m.b += depth.first * m.b_depth_stride, m.depth = depth.count;
    if (m.depth_tasks > 1) m.bias = m.gate = 0, m.rectify = 0; /* those wait for the total */
    if (part) m.y = partial + (part - 1) * m.rows * m.columns;
    return m;
}

/* Add the other parts of the depth to y, and finish it. */
static void add_parts(const matmul_args *m, float *partial) {
    const i64 size = m->rows * m->columns, width = m->transposed ? m->rows : m->columns;
    const i64 length = m->bias ? width : size, across = ceil_div(length, LANES); /* only a bias cares for rows */
#pragma omp parallel for schedule(static) collapse(2) if (size >= PARALLEL_ELEMENTS / 4)
    for (i64 row = 0; row < size / length; row++)
        for (i64 v = 0; v < across; v++) {
            const i64 column = v * LANES, at = row * length + column;
            vf sum = load(m->y + at);
            if (m->depth_tasks == 2) sum += load(partial + at);
            else {
                vd total = WIDEN(sum);
                for (i64 part = 1; part < m->depth_tasks; part++) total += WIDEN(load(partial + (part - 1) * size + at));
                sum = NARROW(total);
            }
            store_first(m->y + at, finished(m, sum, at, column), length - column);
        }
}

static void multiply_matrices(const matmul_args *m) {
    const i64 pieces = m->row_tasks * m->column_tasks, tasks = pieces * m->depth_tasks;
    float *partial = (float *)((vf *)m->scratch + tasks * m->task_vectors);
#pragma omp parallel for schedule(static) if (tasks > 1)
    for (i64 task = 0; task < tasks; task++) {
        const matmul_args part = part_of_depth(*m, task / pieces, partial);
        const range rows = part_of((range){0, m->rows}, task % pieces / m->column_tasks, m->row_tasks);
        const range vectors = part_of((range){0, ceil_div(m->columns, LANES)}, task % m->column_tasks, m->column_tasks);
        const i64 down = ceil_div(rows.count, m->block_rows), across = ceil_div(vectors.count, m->block_vectors);
        for (i64 i = 0; i < down * across; i++)
            run_block(&part, part_of(rows, i / across, down), part_of(vectors, i % across, across),
                      (vf *)m->scratch + task * m->task_vectors);
    }
    if (m->depth_tasks > 1) add_parts(m, partial);
}

void blocked_product(const matmul_args *m) { each_of_stack(m, multiply_matrices); }
