/* What our 2-D convolutions share: their arguments, reading images and filters, and the epilogue.
 *
 * Each is a matrix product. Its rows are *sites*: output pixels (conv_direct.c) or tiles of them
 * (conv_winograd.c). Its columns are filters, in *panels* of a few vectors. A *band* is one line of
 * sites across an image, and a thread takes a *unit* of bands at a time through three stages, all
 * within its L2 cache (conv_loops.h):
 *
 *     image --gather--> sites --multiply by the packed filters--> products --finish--> image
 *
 * Images are blocked, [sample][block of channels][row][column] vectors. An input gradient is the
 * same computation, with dy for x and the filters transposed.
 */
#pragma once
#include "product.h"
#include "statistics.h"

typedef struct {
    /* With an index, an image is stored 2x2 max-pooled, and its size here is twice the stored. */
    void *x, *x_index, *y, *y_index; /* for the weight gradient, y is dy */
    i64 samples, channels, height, width, filters, out_height, out_width;
    float *w; /* (filters, channels, taps); if `transposed`, (channels, filters, taps) */
    void *packed;
    i64 taps, transposed;

    i64 top, left, stride_down, stride_across, reach_down, reach_across; /* padding; steps in x; a window's size */
    const i64 *tap_table;    /* direct: for each tap its place in w, its row and its column in the window */
    const i64 *phase_starts; /* direct: the first tap of each phase, and then the end */
    i64 phases_down, phases_across;

    /* The epilogue, in the order in which it is applied. Each part is there if it is not 0. */
    const float *bias, *mean, *var, *gamma, *beta;
    const void *residual, *rectified; /* like y; where `rectified` is not positive, y becomes 0 */
    i64 relu, pool, relu_after_pool;
    float *y_mean, *y_var, *y_sum, *y_weighted; /* for each channel; the last is batch norm's dweight */
    const void *normed;                         /* which also takes that batch norm's input, */
    const float *normed_mean, *normed_var;      /* and its statistics */
    double eps;

    /* How the work is divided. */
    i64 bands, band_sites, unit_bands, panels;
    i64 band_parts, panel_parts, chunk_blocks; /* the weight gradient also splits the channels */
    i64 site_stride, depth_stride, point_stride; /* of the gathered sites, in floats */
    i64 depth_step, prefetch;
    void *multiply, *partial, *workspace;
    i64 workspace_vectors, products_at, spare_at; /* each thread's, and its parts */
} conv_args;

typedef struct {
    const vf *data;
    const u8 *index;
    i64 height, width;
} image;

/* One block of channels of one sample. */
INLINE image plane_of(const void *data, const void *index, i64 plane, i64 height, i64 width) {
    const i64 at = plane * height * width / (index ? 4 : 1);
    return (image){(const vf *)data + at, index ? (const u8 *)index + at * LANES : 0, height, width};
}

INLINE image x_plane(const conv_args *a, i64 sample, i64 block) {
    return plane_of(a->x, a->x_index, sample * ceil_div(a->channels, LANES) + block, a->height, a->width);
}

INLINE image y_plane(const conv_args *a, i64 sample, i64 block) {
    return plane_of(a->y, a->y_index, sample * ceil_div(a->filters, LANES) + block, a->out_height, a->out_width);
}

/* A row of a plane. One that is padding, or that must be unpooled, is put together in `spare`. */
INLINE const vf *row_of(image p, i64 row, vf *spare) {
    if (row < 0 || row >= p.height) {
        for (i64 i = 0; i < p.width; i++) spare[i] = (vf){0};
        return spare;
    }
    if (!p.index) return p.data + row * p.width;
    const int left_cell = row % 2 * 2;
    for (i64 i = 0, at = row / 2 * (p.width / 2); i < p.width; i += 2, at++) {
        const vi cell = load_bytes(p.index + at * LANES);
        spare[i] = keep(cell == left_cell, p.data[at]);
        spare[i + 1] = keep(cell == left_cell + 1, p.data[at]);
    }
    return spare;
}

/* to[j][lane] = from[lane * lane_stride + j], for `count` j and `lanes` lanes; the others are 0. */
NOINLINE void load_transposed(const float *from, i64 lane_stride, i64 lanes, i64 count, vf *to) {
    for (i64 j = 0; j < count; j += LANES) {
        vf square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = i < lanes ? load(from + i * lane_stride + j) : (vf){0};
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) to[j + i] = square[i]; /* `to` has room for them */
    }
}

/* g[channel][tap], for `count` channels from `first` on, and one block of filters in the lanes. */
static void load_filters(const conv_args *a, i64 block, i64 first, i64 count, vf *g) {
    const i64 filter = block * LANES, lanes = a->filters - filter, taps = a->taps;
    if (!a->transposed) {
        load_transposed(a->w + (filter * a->channels + first) * taps, a->channels * taps, lanes, count * taps, g);
        return;
    }
    for (i64 c = 0; c < count; c++) {
        const float *from = a->w + ((first + c) * a->filters + filter) * taps;
        if (taps == 1) g[c] = load_first(from, lanes);
        else load_transposed(from, taps, lanes, taps, g + c * taps);
    }
}

/* The inverse of `load_filters`, for filters that are not transposed. */
static void store_filters(const conv_args *a, i64 block, i64 first, i64 count, vf *g) {
    const i64 lanes = lesser(LANES, a->filters - block * LANES), size = count * a->taps;
    float *to = a->w + (block * LANES * a->channels + first) * a->taps;
    for (i64 j = 0; j < size; j += LANES) {
        transpose(g + j);
        for (i64 i = 0; i < lanes; i++) store_first(to + i * a->channels * a->taps + j, g[j + i], size - j);
    }
}

/* The constants of the epilogue for one block of filters: y = (raw + before) * scale + after. */
typedef struct {
    vf before, scale, after, normed_mean;
    vi real;
    i64 block;
    sums *totals;
} epilogue;

INLINE epilogue epilogue_for(const conv_args *a, i64 block, sums *totals) {
    const i64 c = block * LANES, left = a->filters - c;
    epilogue e = {.scale = splat(1), .real = first_lanes(left), .block = block, .totals = totals + block};
    if (a->bias) e.before = load_first(a->bias + c, left);
    if (a->mean) {
        e.before -= load_first(a->mean + c, left);
        e.scale = load_first(a->gamma + c, left) * inverse_deviation(a->var + c, a->eps, left);
        e.after = load_first(a->beta + c, left);
    }
    if (a->normed) e.normed_mean = load_first(a->normed_mean + c, left);
    return e;
}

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

INLINE void finish_pooled(const epilogue *e, const vf *raw, i64 rows, i64 width, vf *y, u8 *index, int rectify,
                          int rectify_after) {
    const vf before = e->before, scale = e->scale, after = e->after;
    const vi real = e->real;
    for (i64 row = 0, out = 0; row < rows; row += 2)
        for (i64 column = 0; column < width; column += 2, out++) {
            vf best;
            vi where = {0};
            UNROLL for (int cell = 0; cell < 4; cell++) {
                vf value = (raw[(row + cell / 2) * width + column + cell % 2] + before) * scale + after;
                if (rectify) value = relu(value);
                if (!cell) best = value;
                const vi wins = ~(value <= best) & (best == best); /* the first NaN stays */
                if (cell) best = choose(wins, value, best), where = (wins & cell) | (~wins & where);
            }
            y[out] = keep(real, rectify_after ? relu(best) : best);
            if (index) store_bytes(index + out * LANES, where & real);
        }
}

/* Apply the epilogue to `rows` whole rows of raw output, and store them. */
NOINLINE void finish(const conv_args *a, const epilogue *e, i64 sample, i64 first_row, i64 rows, const vf *raw) {
    const i64 plane = sample * ceil_div(a->filters, LANES) + e->block;
    const i64 at = (plane * a->out_height + first_row) * a->out_width, count = rows * a->out_width;
    if (a->pool) {
        vf *y = (vf *)a->y + at / 4;
        u8 *index = a->y_index ? (u8 *)a->y_index + at / 4 * LANES : 0;
        if (a->relu) finish_pooled(e, raw, rows, a->out_width, y, index, 1, 0);
        else finish_pooled(e, raw, rows, a->out_width, y, index, 0, a->relu_after_pool);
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

/* Consecutive bands of one sample, and the first of their sites within the unit. */
typedef struct { i64 sample, band, bands, site; } run;

/* A panel: `vectors` blocks of filters from `first` on. */
typedef struct { i64 first, vectors; } panel;

INLINE panel panel_at(const conv_args *a, i64 i) {
    const i64 blocks = ceil_div(a->filters, LANES), first = share(blocks, i, a->panels);
    return (panel){first, share(blocks, i + 1, a->panels) - first};
}

/* c = a b, in steps of the depth that keep b in the nearest caches and the rounding errors small. */
static void multiply_in_steps(const conv_args *a, product p) {
    i64 left = p.depth;
    do {
        p.depth = left < 2 * a->depth_step ? left : a->depth_step;
        p.ahead = (const char *)(p.b + p.depth * p.vectors);
        p.ahead_bytes = a->prefetch ? p.depth * p.vectors * sizeof(vf) : 0;
        ((multiplier *)a->multiply)(&p);
        p.a += p.depth * p.a_depth_stride, p.b += p.depth * p.vectors, p.accumulate = 1;
    } while (left -= p.depth);
}
