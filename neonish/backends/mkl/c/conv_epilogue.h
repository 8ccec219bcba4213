/* A convolution's epilogue and pooling, which run while its output is still in the cache. */
#pragma once
#include "conv.h"

/* For one block of filters. Each part of the work has sums of its own. */
typedef struct {
    finisher base;
    const conv_args *args;
    i64 block, part;
} epilogue;

/* Where `later` takes the place of `first` as the maximum. The first of equals stays, and so does a NaN. */
INLINE vi beats(vf later, vf first) { return ~(later <= first) & (first == first); }

/* Adding a bias and ReLU are monotonic, so they can be applied after the maximum. */
INLINE void finish_pooled(const vf *raw, i64 rows, i64 width, vf bias, int rectify, vi real, vf *y, u8 *index) {
    const vf least = splat(rectify ? 0 : -INFINITY);
    for (i64 row = 0, out = 0; row < rows; row += 2, raw += width)
        for (const vf *end = raw + width; raw != end; raw += 2, out++) {
            const vi upper_right = beats(raw[1], raw[0]), lower_right = beats(raw[width + 1], raw[width]);
            const vf upper = choose(upper_right, raw[1], raw[0]), lower = choose(lower_right, raw[width + 1], raw[width]);
            const vi is_lower = beats(lower, upper);
            const vf best = choose(is_lower, lower, upper) + bias;
            y[out] = keep(real & ~(best < least), best);
            if (index) store_bytes(index + out * LANES, real & -(vi)choose(is_lower, (vf)(lower_right - 2), (vf)upper_right));
        }
}

static void finish(const finisher *base, i64 sample, i64 row, i64 rows, vf *raw) {
    const epilogue *e = (const epilogue *)base;
    const conv_args *a = e->args;
    const i64 height = a->out_height, width = a->out_width, first = (sample * height + row) * width;
    if (a->epilogue) a->epilogue->run(a->epilogue_args, e->part, e->block, first, first + rows * width, raw);
    if (!a->pool) return;
    const i64 left = a->filters - e->block * LANES;
    const vf bias = a->bias ? load_first(a->bias + e->block * LANES, left) : (vf){0};
    for (i64 count; rows; rows -= count, raw += count * width, sample++, row = 0) {
        const i64 at = ((sample * ceil_div(a->filters, LANES) + e->block) * height + row) * width / 4;
        count = lesser(rows, height - row);
        finish_pooled(raw, count, width, bias, a->relu, first_lanes(left), (vf *)a->y + at, a->y_index ? (u8 *)a->y_index + at * LANES : 0);
    }
}

INLINE epilogue epilogue_for(const conv_args *a, i64 block, i64 part, prefetch_queue *later) {
    return (epilogue){{finish, later}, a, block, part};
}

INLINE void begin_sums(const conv_args *a, i64 parts) {
    if (a->epilogue) a->epilogue->begin(a->epilogue_args, parts);
}

INLINE void finish_sums(const conv_args *a, i64 parts) {
    if (a->epilogue) a->epilogue->finish(a->epilogue_args, parts);
}
