/* The horizontal sum of a vector. */
#pragma once
#include "vector.h"

/* A tree reduction. `sum_lanes` may instead add the lanes one after the other. */
INLINE float across(vf x) {
    typedef float quad __attribute__((vector_size(16)));
    const union { reg whole; quad part[LANES / 4]; } u = {x};
    quad sum = u.part[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += u.part[i];
    sum += (quad){sum[2], sum[3], sum[0], sum[1]};
    return sum[0] + sum[1];
}
