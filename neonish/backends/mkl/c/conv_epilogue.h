/* What is done to a convolution's output while it is still in the cache. */
#pragma once
#include "conv.h"
#include "statistics.h"

/* The constants of the epilogue for one block of filters: y = (raw + before) * scale + after. */
typedef struct {
    finisher base;
    const conv_args *args;
    vf before, scale, after, normed_mean;
    vi real;
    i64 block;
    sums *totals;
} epilogue;

INLINE void finish_run(const epilogue *e, const vf *raw, vf *y, i64 count, const vf *residual, int rectify,
                       const vf *rectified) {
    const vf before = e->before, scale = e->scale, after = e->after;
    const vi real = e->real;
    for (i64 i = 0; i < count; i++) {
        vf value = keep(real, (raw[i] + before) * scale + after);
        if (residual) value += residual[i];
        if (rectify) value = relu(value);
        y[i] = rectified ? keep(~(rectified[i] <= 0), value) : value;
    }
}

/* Adding a bias and rectifying keep the order, so they can wait until after the maximum. */
INLINE void finish_pooled(const vf *raw, i64 rows, i64 width, vf bias, int rectify, vi real, vf *y, u8 *index) {
    for (i64 row = 0, out = 0; row < rows; row += 2)
        for (i64 column = 0; column < width; column += 2, out++) {
            vf best = raw[row * width + column];
            vi where = {0};
            UNROLL for (int cell = 1; cell < 4; cell++) {
                const vf value = raw[(row + cell / 2) * width + column + cell % 2];
                const vi wins = ~(value <= best) & (best == best); /* the first NaN stays */
                best = choose(wins, value, best), where = (wins & cell) | (~wins & where);
            }
            best += bias;
            y[out] = keep(real, rectify ? relu(best) : best);
            if (index) store_bytes(index + out * LANES, where & real);
        }
}

static void finish(const finisher *base, i64 sample, i64 first_row, i64 rows, vf *raw) {
    const epilogue *e = (const epilogue *)base;
    const conv_args *a = e->args;
    const i64 plane = sample * ceil_div(a->filters, LANES) + e->block;
    const i64 at = (plane * a->out_height + first_row) * a->out_width, count = rows * a->out_width;
    if (a->pool) {
        vf *y = (vf *)a->y + at / 4;
        u8 *index = a->y_index ? (u8 *)a->y_index + at / 4 * LANES : 0;
        if (a->mean) finish_run(e, raw, raw, count, 0, 0, 0); /* a negative scale reverses the order */
        finish_pooled(raw, rows, a->out_width, a->mean ? (vf){0} : e->before, a->relu, e->real, y, index);
        return;
    }
    vf *y = (vf *)a->y + at;
    const vf *residual = a->residual ? (const vf *)a->residual + at : 0;
    if (a->rectified) finish_run(e, raw, y, count, residual, 0, (const vf *)a->rectified + at);
    else if (residual) finish_run(e, raw, y, count, residual, a->relu, 0);
    else if (a->relu) finish_run(e, raw, y, count, 0, 1, 0);
    else finish_run(e, raw, y, count, 0, 0, 0);

    if (a->y_mean) add_moments(e->totals, y, count);
    else if (a->normed) add_gradients(e->totals, y, (const vf *)a->normed + at, e->normed_mean, count);
    else if (a->y_sum) add_gradients(e->totals, y, 0, e->normed_mean, count);
}

INLINE epilogue epilogue_for(const conv_args *a, i64 block, sums *totals) {
    const i64 c = block * LANES, left = a->filters - c;
    epilogue e = {{finish}, a, .scale = splat(1), .real = first_lanes(left), .block = block, .totals = totals + block};
    if (a->bias) e.before = load_first(a->bias + c, left);
    if (a->mean) {
        e.before -= load_first(a->mean + c, left);
        e.scale = load_first(a->gamma + c, left) * inverse_deviation(a->var + c, a->eps, left);
        e.after = load_first(a->beta + c, left);
    }
    if (a->normed) e.normed_mean = load_first(a->normed_mean + c, left);
    return e;
}

/* The sums for each channel, [part][block], which the epilogues of that part add to. */
INLINE sums *begin_sums(const conv_args *a, i64 parts) {
    if (a->y_mean || a->y_sum || a->y_weighted) __builtin_memset(a->partial, 0, parts * ceil_div(a->filters, LANES) * sizeof(sums));
    return a->partial;
}

INLINE void finish_sums(const conv_args *a, i64 parts) {
    if (a->y_mean) store_moments(a->partial, parts, a->filters, a->y_mean, a->y_var);
    else if (a->y_sum || a->y_weighted)
        store_gradients(a->partial, parts, a->filters, a->normed_var, a->eps, a->y_weighted, a->y_sum);
}
