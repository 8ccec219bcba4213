/* One block of matmul.c's GEMM, in bfloat16. That file includes this one instead of its own `run_block`.
 *
 * The scratch holds a rounded K block of B, followed by the transposed sums. Each chunk of A is rounded
 * into a buffer on the stack.
 */
#pragma once
#include "bf16.h"

static void run_block(const matmul_args *m, range rows, range vectors, vf *packed) {
    const i64 end = rows.first + rows.count;
    const range columns = columns_in(vectors, m->columns);
    pairs chunk_of_a[whole_tiles(CHUNK_ROWS) * ceil_div(pairs_in(m->k_block), LANES)] __attribute__((aligned(64)));
    prefetch_queue later;
    for (i64 k = 0; k < m->depth; k += m->k_block) {
        const i64 depth = lesser(m->k_block, m->depth - k);
        const float *b = m->b + columns.first * m->column_stride + k * m->b_depth_stride;
        round_b((operand){b, columns.count, depth, m->column_stride, m->b_depth_stride}, (pairs *)packed, 1);
        vf *sums = packed + m->k_block * m->block_vectors;
        for (i64 row = rows.first; row < end; row += CHUNK_ROWS) {
            const range chunk = {row, lesser(CHUNK_ROWS, end - row)};
            round_a((operand){corner_of_a(m, row, k), chunk.count, depth, m->row_stride, m->a_depth_stride}, chunk_of_a);
            clear_queue(&later);
            for (strided next = next_chunk(m, rows, row, k); next.rows > 0; next.rows--, next.row += next.stride)
                enqueue_prefetch(&later, (const vf *)next.row, ceil_div(next.columns + LANES - 1, LANES));

            for (i64 v = 0; v < vectors.count; v += BF16_VECTORS) {
                const range panel = {vectors.first + v, lesser(BF16_VECTORS, vectors.count - v)};
                const i64 column = panel.first * LANES;
                bf16_gemm p = {chunk_of_a, (pairs *)packed + v * whole_tiles(pairs_in(depth)), .rows = chunk.count, .depth = depth,
                                     .vectors = panel.count, .last_lanes = LANES, .vector_stride = LANES, .later = &later};
                if (m->transposed) {
                    p.c = (float *)sums, p.c_row_stride = panel.count * LANES;
                } else {
                    p.c = m->y + row * m->columns + column, p.c_row_stride = m->columns;
                    p.last_lanes = m->columns - column - (panel.count - 1) * LANES;
                }
                if (k) p.addend = p.c, p.addend_row_stride = p.c_row_stride;
                else if (m->bias && !m->transposed) p.addend = m->bias + column;
                multiply_rounded(&p);
                if (m->transposed && k + depth == m->depth) finish_transposed(*m, sums, chunk, panel);
                if (m->k_block < m->depth) sums += chunk.count * panel.count;
            }
            if (!m->transposed && k + depth == m->depth) run_epilogue(m, chunk, columns);
        }
    }
    if (m->transposed) run_epilogue(m, columns, rows);
}
