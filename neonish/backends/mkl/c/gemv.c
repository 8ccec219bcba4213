/* y = x W^T + bias for a few rows of x, and for several matrices that all take that x.
 *
 * Each weight is read once, in place, so the kernel is memory-bound. A core keeps more reads in flight
 * if they are in several sequential streams than in one (on Zen 3, 28 GB/s against 17). So a thread cuts
 * its share of a matrix's rows into STREAMS runs, and takes a row of each at a time.
 */
#include "across.h"
#include "stored_weights.h"

#define MOST_MATRICES 4
#define STREAMS 4
#define AHEAD_BYTES 512
#define TILE_ROWS (REGISTERS >= 32 ? 4 : 2)
#define RUN 4096 /* terms in one partial sum, which bounds the rounding error */

typedef struct {
    const float *x;                       /* (rows, depth) */
    const weight *weights[MOST_MATRICES]; /* (columns, depth) */
    const bf16 *scales[MOST_MATRICES];    /* (columns, groups), with INT8 */
    const float *bias[MOST_MATRICES];
    float *y[MOST_MATRICES]; /* (rows, columns), overwritten */
    char *scratch;           /* `part_bytes` for each of `parts`, with INT8 */
    i64 columns[MOST_MATRICES];
    i64 matrices, rows, depth, parts, part_bytes;
    OPTIONAL(weights, scales, bias, y)
} gemv_args;

#if INT8
/* Converting each weight to a float would take longer than reading it. So x is rounded to 16-bit
 * integers, as `round_to_int16` defines, and a group's products are summed exactly, in 32 bits. */
typedef short shorts __attribute__((vector_size(4 * LANES), may_alias));

/* x, with its rows padded to whole groups, and the step of each group. */
typedef struct { short *codes; float *steps; i64 stride; } activations;

static activations prepare(const gemv_args *a, char *scratch) {
    const i64 stride = ceil_div(a->depth, GROUP) * GROUP;
    const activations x = {(short *)scratch, (float *)(scratch + a->rows * stride * sizeof(short)), stride};
    for (i64 row = 0; row < a->rows; row++)
        for (i64 first = 0; first < stride; first += GROUP) {
            const float *from = a->x + row * a->depth + first;
            const i64 count = lesser(GROUP, a->depth - first), at = row * stride + first;
            float largest = 1e-30f, zero_if_finite = 0;
#pragma omp simd reduction(max : largest) reduction(+ : zero_if_finite)
            for (i64 i = 0; i < count; i++) {
                largest = __builtin_fabsf(from[i]) > largest ? __builtin_fabsf(from[i]) : largest;
                zero_if_finite += from[i] - from[i];
            }
            const float gain = 32767 / largest;
            if (count < GROUP) __builtin_memset(x.codes + at, 0, GROUP * sizeof(short));
#pragma omp simd
            for (i64 i = 0; i < count; i++) {
                const float code = __builtin_rintf(from[i] * gain);
                x.codes[at + i] = (int)(code == code ? code : 0); /* C cannot convert a NaN, so the step carries it */
            }
            x.steps[at / GROUP] = largest / 32767 + zero_if_finite;
        }
    return x;
}

/* a[2 i] * b[2 i] + a[2 i + 1] * b[2 i + 1] */
INLINE vi multiply_pairs(shorts a, shorts b) {
#if ONE_AVX_REGISTER
    vi sums;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return ((vi)a << 16 >> 16) * ((vi)b << 16 >> 16) + ((vi)a >> 16) * ((vi)b >> 16);
#endif
}

/* Add the products of the group that begins at k. A row's last group reads past the row's end, where x
 * is padded with zeros. */
INLINE void add_group(const int rows, activations x, i64 row, const weight *const w[STREAMS],
                      const bf16 *const scales[STREAMS], i64 k, i64 count, reg sums[][STREAMS]) {
    typedef weight stored __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
    UNROLL for (int j = 0; j < STREAMS; j++) {
        vi exact[TILE_ROWS] = {0};
        UNROLL for (int at = 0; at < GROUP; at += 2 * LANES) {
            shorts codes;
            EXTEND("vpmovsxbw", codes, *(const stored *)(w[j] + k + at));
            UNROLL for (int i = 0; i < rows; i++) exact[i] += multiply_pairs(codes, *(const shorts *)(x.codes + (row + i) * x.stride + k + at));
        }
        const reg scale = splat_scale(scales[j] + (unsigned long)k / GROUP);
        UNROLL for (int i = 0; i < rows; i++)
            sums[i][j] += __builtin_convertvector(exact[i], reg) * (scale * x.steps[(unsigned long)((row + i) * x.stride + k) / GROUP]);
    }
}
#else
typedef struct { const float *values; i64 stride; } activations;

INLINE activations prepare(const gemv_args *a, char *scratch) { return (activations){a->x, a->depth}; }

/* Add the products of `count` weights from k on, which are a GROUP at most. */
INLINE void add_group(const int rows, activations x, i64 row, const weight *const w[STREAMS],
                      const bf16 *const scales[STREAMS], i64 k, i64 count, reg sums[][STREAMS]) {
#define ADD_PRODUCTS(MASKED)                                                                        \
    UNROLL for (int j = 0; j < STREAMS; j++) {                                                      \
        const reg wide = MASKED(load_weights(w[j] + k + at));                                       \
        UNROLL for (int i = 0; i < rows; i++) sums[i][j] += wide * MASKED(load(x.values + (row + i) * x.stride + k + at)); \
    }
#define TAIL(vector) keep(first_lanes(count - at), vector)
    if (count == GROUP) UNROLL for (int at = 0; at < GROUP; at += LANES) ADD_PRODUCTS()
    else for (int at = 0; at < count; at += LANES) ADD_PRODUCTS(TAIL)
}
#endif

/* Some rows of y, in one column of each stream. */
INLINE void multiply_tile(const int rows, const gemv_args *a, activations x, int matrix, i64 row, const i64 columns[STREAMS]) {
    const i64 depth = a->depth;
    const float *bias = a->bias[matrix];
    const weight *w[STREAMS];
    const bf16 *scales[STREAMS];
    float dots[TILE_ROWS][STREAMS] = {0};
    UNROLL for (int j = 0; j < STREAMS; j++) {
        w[j] = a->weights[matrix] + columns[j] * depth;
        if (INT8) scales[j] = a->scales[matrix] + columns[j] * ceil_div(depth, GROUP);
    }
    for (i64 k = 0; k < depth;) {
        const i64 end = lesser(k + RUN, depth);
        reg sums[TILE_ROWS][STREAMS] = {0};
        for (; k + GROUP <= end; k += GROUP) {
            UNROLL for (int j = 0; j < STREAMS; j++)
                UNROLL for (int line = 0; line < sizeof(weight) * GROUP; line += 64) __builtin_prefetch((const char *)(w[j] + k) + AHEAD_BYTES + line);
            add_group(rows, x, row, w, scales, k, GROUP, sums);
        }
        if (k < end) add_group(rows, x, row, w, scales, k, (end - k) % GROUP, sums), k = end;
        UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < STREAMS; j++) dots[i][j] += across(sums[i][j]);
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < STREAMS; j++)
            a->y[matrix][(row + i) * a->columns[matrix] + columns[j]] = dots[i][j] + (bias ? bias[columns[j]] : 0);
}

static void multiply_columns(const gemv_args *a, activations x, int matrix, i64 first, i64 end) {
    const i64 run = ceil_div(end - first, STREAMS);
    for (i64 step = 0; step < run; step++) {
        i64 columns[STREAMS], row = 0;
        UNROLL for (int j = 0; j < STREAMS; j++) columns[j] = lesser(first + j * run + step, end - 1);
        for (; row + TILE_ROWS <= a->rows; row += TILE_ROWS) multiply_tile(TILE_ROWS, a, x, matrix, row, columns);
        for (; row < a->rows; row++) multiply_tile(1, a, x, matrix, row, columns);
    }
}

void gemv(const gemv_args *a) {
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++) {
        const activations x = prepare(a, a->scratch + part * a->part_bytes);
        for (int i = 0; i < a->matrices; i++)
            multiply_columns(a, x, i, share(a->columns[i], part, a->parts), share(a->columns[i], part + 1, a->parts));
    }
}
