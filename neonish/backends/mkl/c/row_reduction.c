/* The loops around generated code that reduces along rows; see ../row_reduction.py.
 *
 * The rows are divided into `parts`, and a thread takes a part, a tile of rows at a time. It makes a few
 * passes over the tile, of which only the first reads from beyond L1. Short rows come several to a tile,
 * which hides the latency of each row's reduction. The generator supplies:
 *
 *   OPERANDS, CONSTANTS, LOOPS   how many there are
 *   SAVED         how many tiles of scratch carry values from one pass to a later one
 *   COLUMN_SUMS   how many sums over the rows there are. Their results are the last operands.
 *   BEFORE_PART   declares the constants
 *   TILE          the work of one tile, written with the macros below
 *
 * Only the last pass stores, and after an element's loads, so an output may overwrite an input.
 */
#include "prefetch_for_write.h"
#include "functions.h"
#include "long_sums.h"

#define MOST_TILE_ROWS 16

typedef struct {
    void *data[OPERANDS];
    /* For each part, rows of `pitch`: COLUMN_SUMS of doubles, as many of floats, and SAVED tiles. */
    float *scratch;
    i64 rows, width, pitch, parts, tile_rows;
    i64 length[LOOPS], stride[LOOPS]; /* of each operand's loops over the rows, outermost first */
    double real[CONSTANTS];
    i64 whole[CONSTANTS];
} row_reduction_args;

INLINE i64 offset_of(const row_reduction_args *a, i64 row, int first_loop, int last_loop) {
    i64 offset = 0;
    UNROLL for (int loop = last_loop; loop > first_loop; loop--)
        offset += row % a->length[loop] * a->stride[loop], row /= a->length[loop];
    return offset + row * a->stride[first_loop];
}

#define EACH_ROW for (i64 r = 0, row = first_row; r < tile_rows; r++, row++)
#define ROW(type, operand, ...) ((type *)a->data[operand] + offset_of(a, row, __VA_ARGS__))
#define SCRATCH(part, line) (a->scratch + ((part) * (3 * COLUMN_SUMS + SAVED * a->tile_rows) + (line)) * a->pitch)
#define COLUMN_TOTAL(part, j) ((double *)SCRATCH(part, 2 * (j)))
#define COLUMN_SUM(j) SCRATCH(part, 2 * COLUMN_SUMS + (j))
#define SAVED_ROW(type, j) ((type *)SCRATCH(part, 3 * COLUMN_SUMS + (j) * a->tile_rows + r))

/* A reduction has `spread` vectors of accumulators, so that no addition waits for the one before.
 * They take a run of ROW_CHAIN terms each, and the runs' results are combined in float64. That is
 * less than LONGEST_CHAIN, since subtracting a mean can cancel all but its error. */
#define ROW_CHAIN 64
#define MOST_SPREAD 4
typedef union { float lane[MOST_SPREAD][LANES]; reg vector[MOST_SPREAD]; } accumulators;

#define SUM_START 0.0f
#define SUM(a, b) ((a) + (b))
#define SUM_VECTORS(a, b) ((a) + (b))
#define MAX_START (-INFINITY)
#define MAX(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define MAX_VECTORS(a, b) choose(((a) > (b)) | ((a) != (a)), a, b)

#define START(KIND, j) \
    accumulators some##j; \
    UNROLL for (int s = 0; s < spread; s++) some##j.vector[s] = splat(KIND##_START);
#define TAKE(KIND, j, x) { \
    const float term = is_inside ? x : KIND##_START, so_far = some##j.lane[s][lane]; \
    some##j.lane[s][lane] = KIND(so_far, term); \
}
#define FINISH(KIND, j) { \
    vf halves[2] = {some##j.vector[0], some##j.vector[1]}; \
    UNROLL for (int s = 2; s < spread; s++) halves[s % 2] = KIND##_VECTORS(halves[s % 2], some##j.vector[s]); \
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) { \
        const vf both = KIND##_VECTORS(halves[0], halves[1]); \
        interleave(both, both, halves); \
    } \
    const double result = KIND(halves[0][0], halves[1][0]); \
    total##j[r] = run ? KIND(total##j[r], result) : result; \
}

/* One pass over a row. Its last vector is computed whole, from what follows the row in memory or
 * from a buffer's slack, and `is_inside` keeps those lanes out of the results. */
#define PASS(SPREAD, START_ALL, ONE_VECTOR, FINISH_ALL) \
    for (i64 run = 0; run < width; run += SPREAD * LANES * ROW_CHAIN) { \
        enum { spread = SPREAD }; \
        const i64 end = lesser(run + spread * LANES * ROW_CHAIN, width); \
        i64 block = run; \
        START_ALL \
        for (; block + spread * LANES <= end; block += spread * LANES) \
            UNROLL for (int s = 0; s < spread; s++) { \
                const i64 at = block + s * LANES; \
                const int left = LANES; \
                ONE_VECTOR \
            } \
        for (i64 at = block; at < end; at += LANES) { \
            const int s = 0, left = end - at; \
            ONE_VECTOR \
        } \
        FINISH_ALL \
    }
#define EACH_LANE(...) \
    _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++) { \
        const i64 i = at + lane; \
        const int is_inside = lane < left; \
        __VA_ARGS__ \
    }

/* The first pass only reads and the last one writes, so the passes between them prefetch the next tile's
 * inputs and this tile's outputs, once for each cache line. With long rows, L1 has no room for that. */
#define LOOKS_AHEAD (s * LANES % 16 == 0 && width <= 2048)
#define PREFETCH_INPUT(p) if (LOOKS_AHEAD) __builtin_prefetch(p + tile_rows * width + at);
#define PREFETCH_OUTPUT(p) if (LOOKS_AHEAD) prefetch_for_write(p + at, 1);

/* Booleans are computed as ints, since with bytes in it a loop of LANES would be compiled to shorter
 * vectors. */
typedef union { int lane[LANES]; vi vector; } booleans;

INLINE void store_booleans(u8 *p, booleans x, int count) {
    if (count >= LANES) store_bytes(p, x.vector);
    else for (int i = 0; i < count; i++) p[i] = x.lane[i];
}

static void run_part(const row_reduction_args *restrict a, i64 part) {
    const i64 width = a->width, end_row = share(a->rows, part + 1, a->parts);
    if (width < 1) __builtin_unreachable();
    BEFORE_PART
    __builtin_memset(SCRATCH(part, 0), 0, 3 * COLUMN_SUMS * a->pitch * sizeof(float));
    for (i64 chain = share(a->rows, part, a->parts); chain < end_row; chain += LONGEST_CHAIN) {
        const i64 chain_end = lesser(chain + LONGEST_CHAIN, end_row);
        for (i64 first_row = chain; first_row < chain_end; first_row += a->tile_rows) {
            const i64 tile_rows = lesser(a->tile_rows, chain_end - first_row);
            TILE
        }
        double *total = COLUMN_TOTAL(part, 0);
        float *sum = COLUMN_SUM(0);
#pragma omp simd
        for (i64 i = 0; i < COLUMN_SUMS * a->pitch; i++) total[i] += sum[i], sum[i] = 0;
    }
}

void row_reduction(const row_reduction_args *a) {
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++) run_part(a, part);
    for (int j = 0; j < COLUMN_SUMS; j++) {
        double *total = COLUMN_TOTAL(0, j);
        float *result = a->data[OPERANDS - COLUMN_SUMS + j];
        for (i64 part = 1; part < a->parts; part++)
#pragma omp simd
            for (i64 i = 0; i < a->width; i++) total[i] += COLUMN_TOTAL(part, j)[i];
#pragma omp simd
        for (i64 i = 0; i < a->width; i++) result[i] = total[i];
    }
}
