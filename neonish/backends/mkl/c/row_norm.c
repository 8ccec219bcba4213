/* Layer normalisation of (rows, width); see neonish.ops.row_norm. Outputs are overwritten.
 *
 * A row is read several times, from L1. Its elements are taken as differences from the first, which
 * are exact where the mean is large and the spread small.
 */
#include "long_sums.h"

typedef struct {
    const float *x, *weight, *bias, *dy;
    float *y, *dx, *dweight, *dbias;
    double *partial; /* (parts, 2, width): each part's share of dweight and of dbias */
    i64 rows, width, parts;
    double eps;
} row_norm_args;

typedef struct { float origin, mean, scale; } moments;

INLINE float standardized(moments m, float x) { return (x - m.origin - m.mean) * m.scale; }

/* Four sums side by side, so that no addition waits for the one before. */
#define SUM_BETWEEN(term, first, end) ({                                                        \
    vf sums[4] = {0};                                                                           \
    i64 at = (first);                                                                           \
    for (; at + 4 * LANES <= (end); at += 4 * LANES)                                            \
        UNROLL for (int s = 0; s < 4; s++) { const i64 i = at + s * LANES; sums[s] += (term); } \
    for (i64 i = at; i < (end); i += LANES) sums[0] += keep(first_lanes((end) - i), term);      \
    sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));                                       \
})

#define RUN (4 * LANES * LONGEST_CHAIN)
#define SUM_OF(term, width) ((width) <= RUN ? SUM_BETWEEN(term, 0, width) : ({                          \
    double total = 0;                                                                                   \
    for (i64 run = 0; run < (width); run += RUN) total += SUM_BETWEEN(term, run, lesser(run + RUN, width)); \
    (float)total;                                                                                       \
}))

INLINE moments moments_of(const float *x, i64 width, float eps) {
    moments m = {.origin = x[0]};
    m.mean = SUM_OF(load(x + i) - m.origin, width) / width;
    const float squares = SUM_OF(({ const vf d = load(x + i) - m.origin - m.mean; d * d; }), width);
    m.scale = 1 / __builtin_sqrtf(squares / width + eps);
    return m;
}

OPTIONAL(dy, dx, dweight, dbias)
void layer_norm(const row_norm_args *a) {
    const i64 width = a->width;
    const float *weight = a->weight, *bias = a->bias;
#pragma omp parallel for schedule(static) if (a->rows * width >= PARALLEL_ELEMENTS)
    for (i64 row = 0; row < a->rows; row++) {
        const float *x = a->x + row * width;
        float *y = a->y + row * width;
        const moments m = moments_of(x, width, a->eps);
#pragma omp simd
        for (i64 i = 0; i < width; i++) y[i] = standardized(m, x[i]) * weight[i] + bias[i];
    }
}

OPTIONAL(bias, y)
void layer_norm_grad(const row_norm_args *a) {
    const i64 width = a->width;
    const float *weight = a->weight;
#pragma omp parallel for schedule(static) if (a->rows * width >= PARALLEL_ELEMENTS)
    for (i64 part = 0; part < a->parts; part++) {
        double *dweight = a->partial + part * 2 * width, *dbias = dweight + width;
        __builtin_memset(dweight, 0, 2 * width * sizeof(double));
        const i64 end = share(a->rows, part + 1, a->parts);
        for (i64 row = share(a->rows, part, a->parts); row < end; row++) {
            const float *x = a->x + row * width, *dy = a->dy + row * width;
            float *dx = a->dx + row * width;
            const moments m = moments_of(x, width, a->eps);
#define G (load(dy + i) * load(weight + i))
            const float mean_g = SUM_OF(G, width) / width;
            const float mean_gz = SUM_OF(G * (load(x + i) - m.origin - m.mean), width) * m.scale / width;
#pragma omp simd
            for (i64 i = 0; i < width; i++) {
                const float z = standardized(m, x[i]), slope = dy[i];
                dweight[i] += slope * z, dbias[i] += slope;
                dx[i] = m.scale * (slope * weight[i] - mean_g - z * mean_gz);
            }
        }
    }
    for (i64 part = 1; part < a->parts; part++)
#pragma omp simd
        for (i64 i = 0; i < 2 * width; i++) a->partial[i] += a->partial[part * 2 * width + i];
    for (i64 i = 0; i < width; i++) a->dweight[i] = a->partial[i], a->dbias[i] = a->partial[width + i];
}
