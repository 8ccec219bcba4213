/* Running sums over the pixels of one block of channels, for batch norm and for bias gradients.
 *
 * At most LONGEST_CHAIN pixels are summed in float32, and then added in float64. Each thread has its
 * own sums, and they are merged in a fixed order.
 */
#pragma once
#include "long_sums.h"

/* A sum in `first`. Or moments: the mean, and in `second` the sum of squared deviations from it. */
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

/* Of `count` terms with this sum. They are read a second time, so that a large mean does no harm. */
static void add_moments(sums *s, const reg *x, i64 count, reg sum) {
    const reg near = sum * (1.0f / count);
    reg drift[4] = {0}, square[4] = {0};
    i64 i = 0;
    for (; i + 4 <= count; i += 4)
        UNROLL for (int j = 0; j < 4; j++) drift[j] += x[i + j] - near, square[j] += (x[i + j] - near) * (x[i + j] - near);
    for (; i < count; i++) drift[0] += x[i] - near, square[0] += (x[i] - near) * (x[i] - near);
    const vf off = (drift[0] + drift[1]) + (drift[2] + drift[3]), correction = off * (1.0f / count);
    const vf squares = (square[0] + square[1]) + (square[2] + square[3]);
    merge_moments(s, &(sums){TO_DOUBLE(near) + TO_DOUBLE(correction), TO_DOUBLE(squares - off * correction), count});
}

/* These merge the sums of `parts` parts, which are `stride` apart, into the first. */
static vf merged_sum(sums *s, i64 parts, i64 stride) {
    for (i64 part = 1; part < parts; part++) s->first += s[part * stride].first;
    return TO_FLOAT(s->first);
}

static void merge_parts(sums *s, i64 parts, i64 stride) {
    for (i64 part = 1; part < parts; part++) merge_moments(s, s + part * stride);
}

INLINE vf mean_of(const sums *s) { return TO_FLOAT(s->first + (s->count ? 0 : __builtin_nan(""))); }
INLINE vf variance_of(const sums *s) { return TO_FLOAT(s->second / (double)s->count); }
