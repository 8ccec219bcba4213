/* Layer norm over the channels of blocked images, [samples][blocks][pixels] vectors. The formulae are
 * those of neonish.ops.row_norm.
 *
 * A thread takes a part of the pixels, a *tile* of LANES at a time. It copies a tile into its scratch,
 * [block][pixel of the tile], and keeps each statistic of the tile in one vector.
 */
#include "long_sums.h"

typedef struct {
    const vf *x, *dy;
    vf *y; /* or dx */
    const float *weight, *bias;
    float *dweight, *dbias;
    vf *scratch; /* for each part: two tiles, and the two sums of each block in doubles and in floats */
    i64 samples, channels, pixels, parts;
    double eps;
} channel_norm_args;

#define BLOCKS ceil_div(a->channels, LANES)
#define SCRATCH(part) (a->scratch + (part) * (2 * LANES + 6) * BLOCKS)
#define TOTALS(part) ((vd *)(SCRATCH(part) + 2 * LANES * BLOCKS))
#define EACH_BLOCK for (i64 block = 0, left = a->channels; left > 0; block++, left -= LANES)
#define EACH_PIXEL UNROLL for (int i = 0; i < LANES; i++)
#define CHANNELS(vector) load_first(a->vector + block * LANES, left)
#define IMAGE(image) image[t->at[i] + block * pixels]
#define KEPT(tile) tile[block * LANES + i]

/* The last tile of a part repeats its last pixel. With d = x - mean, the norm is z = (d - drift) * r. */
typedef struct {
    i64 at[LANES], count;
    float drift[LANES], r[LANES];
} tile;

/* Lane i is the mean over the channels of pixel i, given that pixel's sum for each lane in sums[i]. */
INLINE vf means_of(const channel_norm_args *a, reg sums[LANES]) {
    transpose((vf *)sums);
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    return sums[0] * (1.0f / a->channels);
}

/* By the corrected two-pass algorithm: `drift` is the mean of d, which only rounding keeps from being 0. */
NOINLINE void centre(const channel_norm_args *restrict a, i64 first, i64 end, vf *restrict d, tile *restrict t) {
    const i64 pixels = a->pixels;
    t->count = lesser(LANES, end - first);
    for (i64 i = 0, pixel = first % pixels, at = first / pixels * BLOCKS * pixels + pixel; i < LANES; i++) {
        t->at[i] = at;
        if (i + 1 < t->count) at += ++pixel < pixels ? 1 : (pixel = 0, 1 + (BLOCKS - 1) * pixels);
    }
    reg sum[LANES], drift[LANES], square[LANES];
    EACH_PIXEL sum[i] = drift[i] = square[i] = (reg){0};
    EACH_BLOCK EACH_PIXEL sum[i] += KEPT(d) = IMAGE(a->x);
    float mean[LANES];
    store(mean, means_of(a, sum));
    EACH_BLOCK EACH_PIXEL drift[i] += KEPT(d) = keep(first_lanes(left), KEPT(d) - mean[i]);
    const vf off = means_of(a, drift);
    EACH_BLOCK EACH_PIXEL square[i] += KEPT(d) * KEPT(d);
    store(t->drift, off);
    store(t->r, 1 / square_root(relu(means_of(a, square) - off * off) + (float)a->eps));
}

#define EACH_TILE(part)                                                                                          \
    for (i64 first = share(a->samples * pixels, part, a->parts), end = share(a->samples * pixels, part + 1, a->parts); \
         first < end; first += LANES)

OPTIONAL(dy, dweight, dbias)
void layer_norm(const channel_norm_args *a) {
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++) {
        const i64 pixels = a->pixels;
        vf *d = SCRATCH(part), *y = a->y;
        EACH_TILE(part) {
            tile t[1];
            centre(a, first, end, d, t);
            EACH_BLOCK {
                const vf weight = CHANNELS(weight), bias = CHANNELS(bias);
                EACH_PIXEL IMAGE(y) = keep(first_lanes(left), (KEPT(d) - t->drift[i]) * t->r[i] * weight + bias);
            }
        }
    }
}

OPTIONAL(bias, y, dweight, dbias)
void layer_norm_grad(const channel_norm_args *a) {
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++) {
        const i64 pixels = a->pixels;
        const vf *dy = a->dy;
        vf *z = SCRATCH(part), *g = z + LANES * BLOCKS, *dx = a->y;
        vd *totals = __builtin_memset(TOTALS(part), 0, 2 * BLOCKS * (sizeof(vd) + sizeof(vf)));
        vf *recent = (vf *)(totals + 2 * BLOCKS);
        EACH_TILE(part) {
            tile t[1];
            centre(a, first, end, z, t);
            reg sum[LANES], projection[LANES];
            EACH_PIXEL sum[i] = projection[i] = (reg){0};
            EACH_BLOCK {
                const vf weight = CHANNELS(weight);
                reg dweight = {0}, dbias = {0};
                EACH_PIXEL {
                    const vf gradient = IMAGE(dy), normed = KEPT(z) = (KEPT(z) - t->drift[i]) * t->r[i];
                    sum[i] += KEPT(g) = gradient * weight;
                    if (i < t->count) dweight += gradient * normed, dbias += gradient;
                }
                recent[2 * block] += dweight, recent[2 * block + 1] += dbias;
            }
            if ((end - first - 1) % LONGEST_CHAIN < LANES) /* now and then, and after the last tile */
                for (i64 i = 0; i < 2 * BLOCKS; i++) totals[i] += TO_DOUBLE(recent[i]), recent[i] = (vf){0};
            if (!dx) continue;
            EACH_BLOCK EACH_PIXEL projection[i] += KEPT(g) * KEPT(z);
            float offset[LANES], slope[LANES];
            store(offset, means_of(a, sum)), store(slope, means_of(a, projection));
            EACH_BLOCK EACH_PIXEL IMAGE(dx) = keep(first_lanes(left), (KEPT(g) - offset[i] - KEPT(z) * slope[i]) * t->r[i]);
        }
    }
    vd *totals = TOTALS(0);
    for (i64 part = 1; part < a->parts; part++)
        for (i64 i = 0; i < 2 * BLOCKS; i++) totals[i] += TOTALS(part)[i];
    EACH_BLOCK {
        if (a->dweight) store_first(a->dweight + block * LANES, TO_FLOAT(totals[2 * block]), left);
        if (a->dbias) store_first(a->dbias + block * LANES, TO_FLOAT(totals[2 * block + 1]), left);
    }
}
