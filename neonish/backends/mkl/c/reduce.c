/* Sums and maxima over any axes, the position of a maximum, and the test for finite values.
 *
 * T is the element type, TOTAL the accumulator's (double for a sum of floats), and MAXIMUM says
 * which reduction it is.
 */
#include "vector.h"

#define MAX_LOOPS 6
#define TILE 1024 /* outputs that are summed side by side */
#define SPREAD 64 /* accumulators for one output */

#if MAXIMUM
#define COMBINE(total, x) ((x) > (total)) | ((x) != (x)) ? (x) : (total)
#else
#define COMBINE(total, x) (total) + (x)
#endif

/* The outputs are `groups` runs of `width` neighbours in memory. Each takes `steps` runs of `run`
 * inputs, `run_stride` apart. When there are few outputs, `parts` threads share each of them. */
typedef struct {
    const T *x;
    T *y;
    TOTAL *partial; /* [parts][groups * width] */
    i64 kept_loops, kept_length[MAX_LOOPS], kept_stride[MAX_LOOPS];
    i64 reduced_loops, reduced_length[MAX_LOOPS], reduced_stride[MAX_LOOPS];
    i64 groups, width, steps, run, run_stride, parts, outputs;
} reduce_args;

INLINE i64 offset(i64 index, i64 loops, const i64 *length, const i64 *stride) {
    i64 found = 0;
    for (i64 loop = loops - 1; loop >= 0; index /= length[loop--]) found += index % length[loop] * stride[loop];
    return found;
}

static void reduce_tile(const reduce_args *a, i64 group, i64 first, i64 part) {
    const T *x = a->x + offset(group, a->kept_loops, a->kept_length, a->kept_stride) + first;
    const i64 width = lesser(TILE, a->width - first), count = a->steps * a->run;
    const i64 end = share(count, part + 1, a->parts);
    TOTAL total[TILE];
    const i64 used = a->width == 1 ? (a->run < SPREAD ? 1 : SPREAD) : width;
    for (i64 j = 0; j < used; j++) total[j] = MAXIMUM ? x[a->width == 1 ? 0 : j] : 0;

    for (i64 at = share(count, part, a->parts), length; at < end; at += length) {
        const T *p = x + offset(at / a->run, a->reduced_loops, a->reduced_length, a->reduced_stride);
        p += at % a->run * a->run_stride;
        length = lesser(a->run - at % a->run, end - at);
        /* Contiguous inputs of one output are spread over the accumulators, to vectorise. */
        const i64 rows = a->width == 1 ? length / used : length;
        const i64 row_stride = a->width == 1 ? used : a->run_stride;
        for (i64 row = 0; row < rows; row++)
#pragma omp simd
            for (i64 j = 0; j < used; j++) total[j] = COMBINE(total[j], p[row * row_stride + j]);
        if (a->width == 1)
#pragma omp simd
            for (i64 j = 0; j < length - rows * used; j++) total[j] = COMBINE(total[j], p[rows * used + j]);
    }
    for (i64 j = width; j < used; j++) total[0] = COMBINE(total[0], total[j]);
    for (i64 j = 0; j < width; j++) a->partial[(part * a->groups + group) * a->width + first + j] = total[j];
}

void reduce(const reduce_args *a) {
    const i64 tiles = ceil_div(a->width, TILE), stored = a->groups * a->width;
#pragma omp parallel for schedule(static) if (stored * a->steps * a->run >= PARALLEL_ELEMENTS)
    for (i64 task = 0; task < a->parts * a->groups * tiles; task++)
        reduce_tile(a, task / tiles % a->groups, task % tiles * TILE, task / tiles / a->groups);
#pragma omp parallel for schedule(static) if (a->outputs * a->parts >= PARALLEL_ELEMENTS / 2)
    for (i64 i = 0; i < a->outputs; i++) {
        TOTAL total = a->partial[i];
        for (i64 part = 1; part < a->parts; part++) total = COMBINE(total, a->partial[part * stored + i]);
        a->y[i] = total;
    }
}

/* x is [outer][length][inner], and y [outer][inner]. */
typedef struct {
    const T *x;
    i64 *y;
    i64 outer, length, inner;
} argmax_args;

void argmax(const argmax_args *a) {
#pragma omp parallel for schedule(static) if (a->outer * a->length * a->inner >= PARALLEL_ELEMENTS)
    for (i64 i = 0; i < a->outer * a->inner; i++) {
        const T *x = a->x + i / a->inner * a->length * a->inner + i % a->inner;
        T best = x[0];
        a->y[i] = 0;
        for (i64 k = 1; k < a->length && best == best; k++)
            if (!(x[k * a->inner] <= best)) best = x[k * a->inner], a->y[i] = k;
    }
}

typedef struct {
    const i64 *arrays; /* [count][address, floats] */
    i64 count, floats;
    u8 *finite;
} all_finite_args;

void all_finite(const all_finite_args *a) {
    unsigned largest = 0; /* of the magnitudes' bits, which order as the magnitudes do */
#pragma omp parallel reduction(max : largest) if (a->floats >= PARALLEL_ELEMENTS)
    for (i64 i = 0; i < a->count; i++) {
        const unsigned *bits = (const unsigned *)a->arrays[2 * i];
        const i64 size = a->arrays[2 * i + 1], thread = omp_get_thread_num(), threads = omp_get_num_threads();
        const i64 end = share(size, thread + 1, threads);
        for (i64 j = share(size, thread, threads); j < end; j++) {
            const unsigned magnitude = bits[j] & 0x7fffffff;
            largest = magnitude > largest ? magnitude : largest;
        }
    }
    *a->finite = largest < 0x7f800000;
}
