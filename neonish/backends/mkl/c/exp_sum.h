/* The denominator of a softmax. */
#pragma once
#include "functions.h"

/* The largest of a row, and the sum of exp(x - largest), which a NaN anywhere turns to NaN.
 * Each term is stored in `terms`, unless that is null. It may be x itself. */
INLINE float exp_sum(const float *x, i64 length, i64 stride, float *largest, float *terms) {
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (i64 k = 0; k < length; k++) top = x[k * stride] > top ? x[k * stride] : top;
    double total = 0;
    for (i64 first = 0; first < length; first += 1024) {
        float part = 0;
#pragma omp simd reduction(+ : part)
        for (i64 k = first; k < lesser(first + 1024, length); k++) {
            const float term = exp_of_negative(x[k * stride] - top);
            if (terms) terms[k * stride] = term;
            part += term;
        }
        total += part;
    }
    *largest = top;
    return total;
}

/* The same for a contiguous row. One that fits in a vector is the common case, and is padded. */
static float row_exp_sum(const float *x, i64 length, float *largest) {
    if (length > LANES) return exp_sum(x, length, 1, largest, 0);
    const vf padded = choose(first_lanes(length), load(x), splat(-INFINITY));
    return exp_sum((const float *)&padded, LANES, 1, largest, 0);
}
