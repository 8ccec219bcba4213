/* One block of matmul.c's GEMM, for an A that a ReLU or dropout has filled with zeros. That file includes
 * this one instead of its own `run_block`. y is not transposed, has no bias, and its rows are whole vectors.
 *
 * Each call samples A. If under `least_zeros` of it is zero, the `dense` GEMM runs instead, by its own
 * schedule. The scratch holds a K block of B, and then with ADJACENT a chunk of A.
 */
#pragma once

#define SAMPLES 64 /* vectors, along the diagonal of A */

static double share_of_zeros(const matmul_args *m) {
    const i64 height = m->rows - ADJACENT * (LANES - 1), depth = m->depth - !ADJACENT * (LANES - 1);
    vf zeros = {0};
    for (i64 i = 0; i < SAMPLES; i++)
        zeros += keep(load(corner_of_a(m, share(height, i, SAMPLES), share(depth, i, SAMPLES))) == 0, splat(1));
    return sum_lanes(zeros) / (SAMPLES * LANES);
}

static void run_block(const matmul_args *m, range rows, range vectors, vf *packed) {
    const i64 panels = ceil_div(vectors.count, WIDEST_SPARSE_PANEL), chunks = ceil_div(rows.count, CHUNK_ROWS);
    float *copy = (float *)(packed + m->k_block * m->block_vectors);
    gemm p = {.a_row_stride = m->row_stride, .a_depth_stride = A_STEP, .c_row_stride = m->columns / LANES, .c_vector_stride = 1};
    for (i64 k = 0; k < m->depth; k += m->k_block, p.accumulate = 1) {
        p.depth = lesser(m->k_block, m->depth - k);
        pack(m, (range){k, p.depth}, vectors, WIDEST_SPARSE_PANEL, packed);
        for (i64 i = 0; i < chunks; i++) {
            const range chunk = part_of(rows, i, chunks);
            p.a = corner_of_a(m, chunk.first, k), p.rows = chunk.count;
            if (ADJACENT) copy_chunk(p.a, m->a_depth_stride, p.depth, p.rows, copy), p.a = copy;
            p.b = packed, p.c = (vf *)(m->y + chunk.first * m->columns) + vectors.first;
            for (i64 j = 0; j < panels; j++, p.b += p.vectors * p.depth, p.c += p.vectors) {
                p.vectors = (vectors.count + j) / panels;
                ((microkernel *)m->sparse_multiply)(&p);
            }
            if (k + p.depth == m->depth) run_epilogue(m, chunk, columns_in(vectors, m->columns));
        }
    }
}
