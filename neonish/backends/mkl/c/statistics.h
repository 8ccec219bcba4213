/* Running sums over the pixels of one block of channels, for batch norm and for bias gradients.
 *
 * A run of pixels that is in the cache is summed in float32 and then added in float64. Each thread
 * has its own sums, and they are merged in a fixed order.
 */
#pragma once
#include "long_sums.h"

/* Moments: `first` is the mean and `second` the sum of squared deviations from it.
 * Gradients: `first` is the sum of dy and `second` the sum of dy * (x - mean). */
typedef struct {
    vd first, second;
    i64 count, unused[7];
} sums;

/* Chan, Golub and LeVeque's rule for the moments of two sets together. */
static void merge_moments(sums *s, const sums *other) {
    if (!other->count) return;
    const double weight = (double)other->count / (s->count + other->count);
    const vd step = other->first - s->first;
    s->first += step * weight;
    s->second += other->second + step * step * (weight * s->count);
    s->count += other->count;
}

/* Two passes over each run, so that a large mean does no harm. */
static void add_moments(sums *s, const vf *x, i64 pixels) {
    for (i64 n; pixels > 0; x += n, pixels -= n) {
        n = lesser(pixels, LONGEST_CHAIN);
        vf total[2] = {0}, drift[2] = {0}, square[2] = {0};
        for (i64 i = 0; i < n - 1; i += 2) total[0] += x[i], total[1] += x[i + 1];
        const vf last = n % 2 ? x[n - 1] : (vf){0}, near = (total[0] + total[1] + last) * (1.0f / n);
        for (i64 i = 0; i < n - 1; i += 2)
            UNROLL for (int j = 0; j < 2; j++) {
                const vf d = x[i + j] - near;
                drift[j] += d, square[j] += d * d;
            }
        if (n % 2) drift[0] += last - near, square[0] += (last - near) * (last - near);
        const vf off = drift[0] + drift[1], correction = off * (1.0f / n);
        const sums run = {WIDEN(near) + WIDEN(correction), WIDEN(square[0] + square[1] - off * correction), n};
        merge_moments(s, &run);
    }
}

/* `x` may be null, if only the sum of dy is wanted. */
INLINE void add_gradients(sums *s, const vf *dy, const vf *x, vf mean, i64 pixels) {
    for (i64 at = 0; at < pixels; at += LONGEST_CHAIN) {
        const i64 end = lesser(pixels, at + LONGEST_CHAIN);
        vf total[2] = {0}, weighted[2] = {0};
        for (i64 i = at; i < end; i += 2)
            UNROLL for (int j = 0; j < 2; j++)
                if (i + j < end) {
                    total[j] += dy[i + j];
                    if (x) weighted[j] += dy[i + j] * (x[i + j] - mean);
                }
        s->first += WIDEN(total[0] + total[1]);
        if (x) s->second += WIDEN(weighted[0] + weighted[1]);
    }
}

/* 1 / sqrt(var + eps) for a block of channels; 0 in the padding. */
INLINE vf inverse_deviation(const float *var, double eps, i64 channels_left) {
    return keep(first_lanes(channels_left), 1 / square_root(load(var) + (float)eps));
}

/* `all` is [parts][blocks]. These merge the parts and write one number for each channel. */
static void store_moments(sums *all, i64 parts, i64 channels, float *mean, float *var) {
    const i64 blocks = ceil_div(channels, LANES);
    for (i64 b = 0; b < blocks; b++) {
        for (i64 part = 1; part < parts; part++) merge_moments(all + b, all + part * blocks + b);
        const double nothing = all[b].count ? 0 : __builtin_nan("");
        store_first(mean + b * LANES, NARROW(all[b].first + nothing), channels - b * LANES);
        store_first(var + b * LANES, NARROW(all[b].second / (double)all[b].count), channels - b * LANES);
    }
}

/* Either result may be null. */
static void store_gradients(sums *all, i64 parts, i64 channels, const float *var, double eps, float *dweight,
                            float *dbias) {
    const i64 blocks = ceil_div(channels, LANES);
    for (i64 b = 0; b < blocks; b++) {
        const i64 c = b * LANES, left = channels - c;
        for (i64 part = 1; part < parts; part++)
            all[b].first += all[part * blocks + b].first, all[b].second += all[part * blocks + b].second;
        if (dbias) store_first(dbias + c, NARROW(all[b].first), left);
        if (dweight) store_first(dweight + c, NARROW(all[b].second) * inverse_deviation(var + c, eps, left), left);
    }
}
