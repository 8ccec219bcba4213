/* Softmax and its logarithm along a strided axis; along rows they are generated.
 *
 * x and y are [outer][length][inner], and one task is one softmax.
 */
#include "exp_sum.h"

typedef struct {
    const float *x;
    float *y;
    i64 outer, length, inner, logarithm;
} softmax_args;

void softmax(const softmax_args *a) {
    const i64 length = a->length, stride = a->inner;
#pragma omp parallel for schedule(static) if (a->outer * length * stride >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->outer * stride; i++) {
        const i64 first = i / stride * length * stride + i % stride;
        const float *x = a->x + first;
        float *y = a->y + first, top;
        const float total = exp_sum(x, length, stride, &top, 0), shift = nn_log(total), scale = 1 / total;
        if (a->logarithm)
#pragma omp simd
            for (i64 k = 0; k < length; k++) y[k * stride] = x[k * stride] - top - shift;
        else
#pragma omp simd
            for (i64 k = 0; k < length; k++) y[k * stride] = exp_of_negative(x[k * stride] - top) * scale;
    }
}
