/* Softmax and its logarithm. x and y are [outer][length][inner], and one task is one softmax. */
#include "exp_sum.h"

typedef struct {
    const float *x;
    float *y;
    i64 outer, length, inner, logarithm;
} softmax_args;

INLINE void normalise(const softmax_args *a, const float *x, float *y, i64 stride, float top, float total) {
    const float shift = nn_log(total), scale = 1 / total;
    if (a->logarithm)
#pragma omp simd
        for (i64 k = 0; k < a->length; k++) y[k * stride] = x[k * stride] - top - shift;
    else
#pragma omp simd
        for (i64 k = 0; k < a->length; k++) y[k * stride] = nn_exp(x[k * stride] - top) * scale;
}

void softmax(const softmax_args *a) {
#pragma omp parallel for schedule(static) if (a->outer * a->length * a->inner >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->outer * a->inner; i++) {
        const i64 first = i / a->inner * a->length * a->inner + i % a->inner;
        float top, total;
        if (a->inner == 1) {
            total = row_exp_sum(a->x + first, a->length, &top);
            normalise(a, a->x + first, a->y + first, 1, top, total);
        } else {
            total = exp_sum(a->x + first, a->length, a->inner, &top);
            normalise(a, a->x + first, a->y + first, a->inner, top, total);
        }
    }
}
