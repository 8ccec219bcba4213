/* Float32 arithmetic on weights that are stored as bfloat16, or with INT8 as int8 with a scale for
 * each GROUP of a row. `widen` converts a matrix, and `gemv` multiplies by it as it is stored. */
#include "across.h"

#define GROUP 64 /* as in neonish.ops.quantized */

typedef unsigned short bf16;
#if INT8
typedef signed char weight;
#else
typedef bf16 weight;
#endif

INLINE float from_bf16(bf16 bits) { return (union { unsigned u; float f; }){.u = (unsigned)bits << 16}.f; }

/* LANES weights as floats, without their scale. GCC 12 would widen them half a vector at a time. */
INLINE vf load_weights(const weight *p) {
    typedef weight stored __attribute__((vector_size(sizeof(weight) * LANES), aligned(1), may_alias));
    vi lanes;
#if !defined __x86_64__ || LANES == 4 || defined __clang__
    lanes = __builtin_convertvector(*(const stored *)p, vi);
#elif INT8
    __asm__("vpmovsxbd %1, %0" : "=v"(lanes) : "m"(*(const stored *)p));
#else
    __asm__("vpmovzxwd %1, %0" : "=v"(lanes) : "m"(*(const stored *)p));
#endif
    return INT8 ? __builtin_convertvector(lanes, vf) : (vf)(lanes << 16);
}

typedef struct {
    const weight *weights; /* (rows, depth) */
    const bf16 *scales;    /* (rows, groups), with INT8 */
    float *y;              /* (rows, depth), overwritten */
    i64 rows, depth;
    OPTIONAL(scales)
} widen_args;

void widen(const widen_args *a) {
    const i64 depth = a->depth, groups = ceil_div(depth, GROUP);
#pragma omp parallel for schedule(static) if (a->rows * depth >= PARALLEL_ELEMENTS)
    for (i64 row = 0; row < a->rows; row++)
        for (i64 k = 0; k < depth; k += LANES) {
            const vf wide = load_weights(a->weights + row * depth + k);
            store_first(a->y + row * depth + k, wide * (INT8 ? from_bf16(a->scales[row * groups + k / GROUP]) : 1), depth - k);
        }
}

/* y = x W^T + bias for a few rows of x, and for several matrices that all take that x.
 *
 * Each weight is read once, in place, so memory sets the pace. A core keeps more reads in flight
 * if they are in several sequential streams than in one (on Zen 3, 28 GB/s against 17). So a thread
 * cuts its share of a matrix's rows into STREAMS runs, and takes a row of each at a time.
 */
#define MOST_MATRICES 4
#define STREAMS 4
#define AHEAD_BYTES 512
#define TILE_ROWS (REGISTERS >= 32 ? 4 : 2)
#define RUN 4096 /* of the depth is summed apart, which bounds the rounding error */

typedef struct {
    const float *x;                       /* (rows, depth) */
    const weight *weights[MOST_MATRICES]; /* (columns, depth) */
    const bf16 *scales[MOST_MATRICES];    /* (columns, groups), with INT8 */
    const float *bias[MOST_MATRICES];
    float *y[MOST_MATRICES]; /* (rows, columns), overwritten */
    i64 columns[MOST_MATRICES];
    i64 matrices, rows, depth, parts;
    OPTIONAL(weights, scales, bias, y)
} gemv_args;

/* Add x[i] . w[j], over the depth from k to `end`, to dots[i][j]. */
INLINE void add_dots(const int rows, const float *x, i64 depth, const weight *const w[STREAMS],
                     const bf16 *const scales[STREAMS], i64 k, i64 end, float dots[][STREAMS]) {
    /* One row has registers to spare, and scales a group's sum instead of each of its weights. */
    const int scales_sums = INT8 && rows == 1;
    reg total[TILE_ROWS][STREAMS] = {0};
#define SCALE(j) from_bf16(scales[j][(unsigned long)k / GROUP])
    for (; k + GROUP <= end; k += GROUP) {
        reg group[STREAMS] = {0};
        UNROLL for (int j = 0; j < STREAMS; j++)
            UNROLL for (int line = 0; line < sizeof(weight) * GROUP; line += 64)
                __builtin_prefetch((const char *)(w[j] + k) + AHEAD_BYTES + line);
        UNROLL for (int at = 0; at < GROUP; at += LANES)
            UNROLL for (int j = 0; j < STREAMS; j++) {
                reg wide = load_weights(w[j] + k + at);
                if (scales_sums) {
                    group[j] = at ? group[j] + wide * load(x + k + at) : wide * load(x + k);
                    continue;
                }
                if (INT8) wide *= SCALE(j);
                UNROLL for (int i = 0; i < rows; i++) total[i][j] += wide * load(x + i * depth + k + at);
            }
        if (scales_sums) UNROLL for (int j = 0; j < STREAMS; j++) total[0][j] += group[j] * SCALE(j);
    }
    for (; k < end; k += LANES)
        UNROLL for (int j = 0; j < STREAMS; j++) {
            const reg wide = keep(first_lanes(end - k), load_weights(w[j] + k) * (INT8 ? SCALE(j) : 1));
            UNROLL for (int i = 0; i < rows; i++) total[i][j] += wide * load_first(x + i * depth + k, end - k);
        }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < STREAMS; j++) dots[i][j] += across(total[i][j]);
}

/* Some rows of y, in one column of each stream. */
INLINE void multiply_tile(const int rows, const gemv_args *a, int matrix, i64 row, const i64 columns[STREAMS]) {
    const i64 depth = a->depth;
    const weight *w[STREAMS];
    const bf16 *scales[STREAMS];
    float dots[TILE_ROWS][STREAMS] = {0};
    UNROLL for (int j = 0; j < STREAMS; j++) {
        w[j] = a->weights[matrix] + columns[j] * depth;
        if (INT8) scales[j] = a->scales[matrix] + columns[j] * ceil_div(depth, GROUP);
    }
    for (i64 k = 0; k < depth; k += RUN) add_dots(rows, a->x + row * depth, depth, w, scales, k, lesser(k + RUN, depth), dots);
    const float *bias = a->bias[matrix];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < STREAMS; j++)
            a->y[matrix][(row + i) * a->columns[matrix] + columns[j]] = dots[i][j] + (bias ? bias[columns[j]] : 0);
}

static void multiply_columns(const gemv_args *a, int matrix, i64 first, i64 end) {
    const i64 run = ceil_div(end - first, STREAMS);
    for (i64 step = 0; step < run; step++) {
        i64 columns[STREAMS], row = 0;
        UNROLL for (int j = 0; j < STREAMS; j++) columns[j] = lesser(first + j * run + step, end - 1);
        for (; row + TILE_ROWS <= a->rows; row += TILE_ROWS) multiply_tile(TILE_ROWS, a, matrix, row, columns);
        for (; row < a->rows; row++) multiply_tile(1, a, matrix, row, columns);
    }
}

void gemv(const gemv_args *a) {
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++)
        for (int i = 0; i < a->matrices; i++)
            multiply_columns(a, i, share(a->columns[i], part, a->parts), share(a->columns[i], part + 1, a->parts));
}
