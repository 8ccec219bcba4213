/* The arithmetic peak: each of `threads` tasks runs independent FMAs on registers, and nothing else. */
#include "vector.h"

#define SUMS (REGISTERS * 3 / 4)

typedef struct {
    float *results; /* one for each task, so that the work cannot be dropped */
    i64 threads, steps;
    double factor;
} peak_args;

void peak(const peak_args *a) {
#pragma omp parallel for schedule(static)
    for (i64 task = 0; task < a->threads; task++) {
        const reg factor = splat(a->factor);
        reg sum[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) sum[i] = splat(i);
        for (i64 step = 0; step < a->steps; step++)
            UNROLL for (int i = 0; i < SUMS; i++) sum[i] = sum[i] * factor + factor;
        UNROLL for (int i = 1; i < SUMS; i++) sum[0] += sum[i];
        a->results[task] = sum_lanes(sum[0]);
    }
}
