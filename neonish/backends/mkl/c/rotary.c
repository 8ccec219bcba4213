/* Rotary position embedding: rotate the pairs (i, i + pairs) of each row of x, and copy its other
 * features. A thread takes rows. */
#include "vector.h"

typedef struct {
    const float *x;         /* (shape[0], shape[1], shape[2], features) */
    const float *cos, *sin; /* a row of `pairs` for each row of x, with `strides` that may be 0 */
    float *y;               /* like x, overwritten */
    i64 shape[3], strides[3], features, pairs;
} rotary_args;

void rotate_halves(const rotary_args *a) {
    const i64 outer = a->shape[0] * a->shape[1], inner = a->shape[2], pairs = a->pairs;
#pragma omp parallel for schedule(static) if (outer * inner * a->features >= PARALLEL_ELEMENTS)
    for (i64 i = 0; i < outer; i++) {
        i64 table = i / a->shape[1] * a->strides[0] + i % a->shape[1] * a->strides[1];
        for (i64 row = i * inner; row < (i + 1) * inner; row++, table += a->strides[2]) {
            const float *x = a->x + row * a->features;
            float *y = a->y + row * a->features;
            for (i64 k = 0; k < pairs; k += LANES) {
                const vf c = load(a->cos + table + k), s = load(a->sin + table + k);
                const vf first = load(x + k), second = load(x + pairs + k);
                store_first(y + k, first * c - second * s, pairs - k);
                store_first(y + pairs + k, first * s + second * c, pairs - k);
            }
            for (i64 k = 2 * pairs; k < a->features; k++) y[k] = x[k];
        }
    }
}
