/* A blocked GEMM.
 *
 * BLAS packs both operands and has its threads wait for each other, which in a dense layer costs a good
 * part of the arithmetic. Here each task owns a part of the result. It walks that in blocks of columns
 * and in *K blocks* of the depth (BLIS's nc and kc), so that a packed block of B stays in L2. A *panel*
 * is a few vectors of its columns (nr). A is streamed in *chunks* of rows, each prefetched during the
 * one before. A large depth can also be split among tasks (split-K), whose results are added at the end.
 *
 * ADJACENT says that A's row stride is 1. Each chunk is then copied, since its strided cache lines could
 * otherwise all map to a few sets of the cache. The sizes come from ../matmul_schedule.py.
 */
#define A_STEP (ADJACENT ? CHUNK_ROWS : 1)
#include "matmul.h"
#include "tiles.h"
#include "transposed.h"

#define PACKED_ROWS 16 /* of a row-major B are packed at a time, so that it is read along its memory */

/* Pack a K block of B as [panel][depth][vector of the panel]. */
NOINLINE void pack(const matmul_args *m, range depth, range vectors, i64 widest, vf *packed) {
    const i64 panels = ceil_div(vectors.count, widest), stride = m->b_depth_stride;
    const i64 step = m->column_stride == 1 ? PACKED_ROWS : depth.count;
    for (i64 k = 0; k < depth.count; k += step)
        for (i64 v = 0, p = 0, width; p < panels; p++, v += width) {
            const i64 count = lesser(step, depth.count - k);
            width = (vectors.count + p) / panels;
            vf *to = packed + v * depth.count + k * width;
            for (i64 column = (vectors.first + v) * LANES, left = width; left--; to++, column += LANES) {
                const float *from = m->b + column * m->column_stride + (depth.first + k) * stride;
                const vi real = first_lanes(m->columns - column);
                if (m->column_stride != 1) load_transposed(from, m->column_stride, m->columns - column, count, to, width);
                else for (i64 j = 0; j < count; j++) {
                    __builtin_prefetch(from + (j + step) * stride, 0, 2);
                    to[j * width] = keep(real, load(from + j * stride));
                }
            }
        }
}

/* A chunk of an A with adjacent rows, as [depth][row of the chunk]. */
NOINLINE void copy_chunk(const float *a, i64 stride, i64 depth, i64 rows, float *copy) {
    for (i64 k = 0; k < depth; k++, a += stride, copy += CHUNK_ROWS)
        UNROLL for (i64 i = 0; i < CHUNK_ROWS; i += LANES)
            if (i < rows) store(copy + i, load(a + i));
}

INLINE const float *corner_of_a(const matmul_args *m, i64 row, i64 k) { return m->a + row * m->row_stride + k * m->a_depth_stride; }

/* The chunk of A that follows the one at `row` and `k`. After the last, it is empty. */
INLINE strided next_chunk(const matmul_args *m, range rows, i64 row, i64 k) {
    const i64 end = rows.first + rows.count;
    if ((row += CHUNK_ROWS) >= end) row = rows.first, k += m->k_block;
    const i64 height = lesser(CHUNK_ROWS, end - row), depth = lesser(m->k_block, m->depth - k);
    if (depth <= 0) return (strided){0};
    const float *corner = corner_of_a(m, row, k);
    return ADJACENT ? (strided){corner, depth, height, m->a_depth_stride} : (strided){corner, height, depth, m->row_stride};
}

/* Store `sums`, [row][vector], as columns of y. Up to LANES rows past the last are read. */
NOINLINE void finish_transposed(matmul_args m, const vf *sums, range rows, range vectors) {
    for (i64 v = 0, column = vectors.first * LANES; v < vectors.count; v++, column += LANES)
        for (i64 i = 0; i < rows.count; i += LANES) {
            vf square[LANES];
            UNROLL for (int j = 0; j < LANES; j++) square[j] = sums[(i + j) * vectors.count + v];
            transpose(square);
            for (i64 j = 0, at = column * m.rows + rows.first + i; j < lesser(LANES, m.columns - column); j++, at += m.rows)
                store_first(m.y + at, with_bias(&m, square[j], rows.first + i), rows.count - i);
        }
}

#if BF16
#include "bf16_block.h"
#elif SPARSE
#include "sparse_block.h"
#else
/* One chunk of A times one panel of B, which `t` has, added to `sums` or else to y. */
INLINE void add_to_result(const matmul_args *m, panel_gemm *t, range chunk, range panel, range depth, vf *sums) {
    const i64 column = panel.first * LANES;
    if (m->transposed) {
        t->c = (float *)sums, t->c_stride = panel.count * LANES, t->last_lanes = LANES;
    } else {
        t->c = m->y + chunk.first * m->columns + column, t->c_stride = m->columns;
        t->last_lanes = lesser(LANES, m->columns - column - (panel.count - 1) * LANES);
    }
    if (depth.first) t->addend = t->c, t->addend_stride = t->c_stride;
    else t->addend = m->bias && !m->transposed ? m->bias + column : zeros;
    multiply_panel(t, panel.count);
    if (m->transposed && depth.first + depth.count == m->depth) finish_transposed(*m, sums, chunk, panel);
}

/* The scratch holds a K block of B, then with ADJACENT a chunk of A, and then transposed sums. */
static void run_block(const matmul_args *m, range rows, range vectors, vf *packed) {
    const i64 panels = ceil_div(vectors.count, PANEL_VECTORS), end = rows.first + rows.count;
    const range columns = columns_in(vectors, m->columns);
    float *copy = (float *)(packed + m->k_block * m->block_vectors);
    for (i64 k = 0; k < m->depth; k += m->k_block) {
        const range depth = {k, lesser(m->k_block, m->depth - k)};
        pack(m, depth, vectors, PANEL_VECTORS, packed);
        vf *sums = (vf *)(copy + ADJACENT * CHUNK_ROWS * m->k_block);
        for (i64 row = rows.first; row < end; row += CHUNK_ROWS) {
            const range chunk = {row, lesser(CHUNK_ROWS, end - row)};
            upcoming next;
            expect_nothing(&next);
            expect(&next, next_chunk(m, rows, row, k));
            spread_over(&next, chunk.count, vectors.count);
            panel_gemm t = {corner_of_a(m, row, k), packed, .rows = chunk.count, .depth = depth.count,
                            .row_stride = m->row_stride, .next = &next};
            if (ADJACENT) copy_chunk(t.a, m->a_depth_stride, depth.count, chunk.count, copy), t.a = copy;
            range panel = {vectors.first, 0};
            for (i64 p = 0; p < panels; p++, t.b += panel.count * depth.count) {
                panel = (range){panel.first + panel.count, (vectors.count + p) / panels};
                add_to_result(m, &t, chunk, panel, depth, sums);
                if (m->k_block < m->depth) sums += chunk.count * panel.count;
            }
            if (!m->transposed && k + depth.count == m->depth) run_epilogue(m, chunk, columns);
        }
    }
    if (m->transposed) run_epilogue(m, columns, rows);
}
#endif

/* The GEMM over one part of the depth. All parts but the first write to `partial`. */
INLINE matmul_args part_of_depth(matmul_args m, i64 part) {
    const range depth = part_of((range){0, m.depth}, part, m.depth_tasks);
    m.a += depth.first * m.a_depth_stride, m.b += depth.first * m.b_depth_stride, m.depth = depth.count;
    if (m.depth_tasks > 1) m.epilogue = m.bias = 0; /* they are applied to the total */
    if (part) m.y = m.partial + (part - 1) * m.rows * m.columns;
    return m;
}

/* Add the other parts of the depth to y, and finish it. */
static void add_parts(const matmul_args *m) {
    const float *partial = m->partial;
    const i64 size = m->rows * m->columns, width = m->transposed ? m->rows : m->columns;
#pragma omp parallel for schedule(static) if (size >= PARALLEL_ELEMENTS / 4)
    for (i64 row = 0; row < size / width; row++) {
        for (i64 column = 0, at = row * width; column < width; column += LANES, at += LANES) {
            vf sum = load_first(m->y + at, width - column);
            if (m->depth_tasks == 2) sum += load(partial + at);
            else {
                vd total = TO_DOUBLE(sum);
                for (i64 part = 1; part < m->depth_tasks; part++) total += TO_DOUBLE(load(partial + (part - 1) * size + at));
                sum = TO_FLOAT(total);
            }
            store_first(m->y + at, with_bias(m, sum, column), width - column);
        }
        run_epilogue(m, (range){row, 1}, (range){0, width});
    }
}

static void multiply_matrices(const matmul_args *m) {
    const i64 pieces = m->row_tasks * m->column_tasks, tasks = pieces * m->depth_tasks;
#pragma omp parallel for schedule(static) if (tasks > 1 && m->stack_tasks == 1)
    for (i64 task = 0; task < tasks; task++) {
        const matmul_args part = part_of_depth(*m, task / pieces);
        const range rows = part_of((range){0, m->rows}, task % pieces / m->column_tasks, m->row_tasks);
        const range vectors = part_of((range){0, ceil_div(m->columns, LANES)}, task % m->column_tasks, m->column_tasks);
        const i64 down = ceil_div(rows.count, m->block_rows), across = ceil_div(vectors.count, m->block_vectors);
        for (i64 i = 0; i < down * across; i++)
            run_block(&part, part_of(rows, i / across, down), part_of(vectors, i % across, across), m->scratch + omp_get_thread_num() * m->thread_bytes);
    }
    if (m->depth_tasks > 1) add_parts(m);
}

void blocked_gemm(const matmul_args *m) {
#if SPARSE
    if (share_of_zeros(m) < m->least_zeros) return ((void (*)(const void *))m->dense)(m->dense_args);
#endif
    each_of_stack(m, multiply_matrices);
}
