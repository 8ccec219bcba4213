/* Convert weights in bfloat16 or int8 to float32. A thread takes whole rows. */
#include "stored_weights.h"

typedef struct {
    const weight *weights; /* (rows, depth) */
    const bf16 *scales;    /* (rows, groups), with INT8 */
    float *y;              /* (rows, depth), overwritten */
    i64 rows, depth;
    OPTIONAL(scales)
} widen_args;

void widen(const widen_args *a) {
    const i64 depth = a->depth, groups = ceil_div(depth, GROUP);
#pragma omp parallel for schedule(static) if (a->rows * depth >= PARALLEL_ELEMENTS)
    for (i64 row = 0; row < a->rows; row++) {
        const weight *from = a->weights + row * depth;
        float *to = a->y + row * depth;
        for (i64 first = 0; first < depth; first += GROUP) {
            reg scale = splat(1);
            if (INT8) scale = splat_scale(a->scales + row * groups + first / GROUP);
            if (first + GROUP <= depth) UNROLL for (i64 i = 0; i < GROUP; i += LANES) store(to + first + i, load_weights(from + first + i) * scale);
            else for (i64 k = first; k < depth; k += LANES) store_first(to + k, load_weights(from + k) * scale, depth - k);
        }
    }
}
