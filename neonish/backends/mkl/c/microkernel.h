/* The microkernel's interface: one small GEMM, C = A B or C += A B, as in the inner loop of a
 * convolution. */
#pragma once
#include "long_sums.h"
#include "prefetch_queue.h"

/* The most vectors across B and C, and the most rows of a block: its sums fill most of the registers. */
#define PANEL_VECTORS (REGISTERS >= 32 ? 4 : 3)
#define MOST_ROWS(vectors) (REGISTERS >= 32 ? ((vectors) == 4 ? 6 : 8) : (vectors) == 1 ? 8 : 12 / (vectors))

#define WIDEST_SPARSE_PANEL (LANES == 16 ? 8 : 12) /* see sparse_microkernel.c */

#define DEPTH_STEP 128

/* Makes the compiler keep an address as it is written. Left alone, it derives a block's addresses
 * from one another, which takes more instructions and more registers. */
#define OPAQUE(value) ({ __asm__ volatile("" : "+r"(value)); })

/* sum += a * b, and product = a * b. A block of AVX2 has every register in use, and GCC would spill or copy some sums. */
#if LANES == 8
#define FMA(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define MULTIPLY(product, a, b) __asm__ volatile("vmulps %2, %1, %0" : "=x"(product) : "x"(a), "x"(b))
#else
#define FMA(sum, a, b) (sum += (a) * (b))
#define MULTIPLY(product, a, b) (product = (a) * (b))
#endif

/* What a microkernel derives from A, kept for later GEMMs that meet the same A in the same order: the masks
 * of sparse_microkernel.c, or the rounded elements of bf16_microkernel.c. */
typedef struct {
    i64 is_filled, used;
    char bytes[] __attribute__((aligned(4 * LANES)));
} memo;

INLINE void *next_of(memo *m, i64 bytes) { return m->bytes + (m->used += bytes) - bytes; }

typedef struct {
    const float *a; /* (rows, depth); one of its strides is 1 */
    const vf *b;    /* [depth][vectors] */
    vf *c;          /* (rows, vectors), with any strides */
    i64 rows, depth, vectors;
    i64 a_row_stride, a_depth_stride, c_row_stride, c_vector_stride;
    i64 accumulate;
    /* So many further GEMMs of the same shape, each these steps from the last. Only microkernel.c has them. */
    i64 repeats, a_step, b_step, c_step;
    byte_range next_b;     /* prefetched during the GEMM */
    prefetch_queue *later; /* prefetched after `next_b`; may be null */
    memo *of_a;            /* may be null */
} gemm;

typedef void microkernel(const gemm *);

/* Run GEMMs in K blocks of about DEPTH_STEP, which keep B in the nearest caches and the rounding errors
 * small. Shallow ones take a single call. With `prefetch`, each block fetches the memory that follows
 * its part of B. */
INLINE void multiply_in_steps(microkernel *multiply, gemm all, i64 prefetch) {
    const i64 is_shallow = all.depth < DEPTH_STEP * 3 / 2;
    for (i64 i = 0; i <= (is_shallow ? 0 : all.repeats); i++, all.a += all.a_step, all.b += all.b_step, all.c += all.c_step) {
        gemm p = all;
        p.repeats *= is_shallow;
        i64 left = all.depth;
        do {
            p.depth = left < DEPTH_STEP * 3 / 2 ? left : DEPTH_STEP;
            if (prefetch) p.next_b = range_of(p.b + p.depth * p.vectors, p.depth * p.vectors);
            multiply(&p);
            p.a += p.depth * p.a_depth_stride, p.b += p.depth * p.vectors, p.accumulate = 1;
        } while (left -= p.depth);
    }
}
