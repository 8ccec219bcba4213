/* The weight gradient of a first layer that was followed by 2x2 max pooling (see conv.h).
 *
 * As in conv_sparse_weight_gradient.c, only the pixel of each window that was the maximum is multiplied.
 * But x, which is contiguous (NCHW), has too few channels to fill a vector. So a pixel's whole *patch* of x,
 * ROWS x COLUMNS of each channel, is laid out like a filter of w, as VECTORS vectors. For each filter and
 * pooling window
 *
 *     dw[filter] += dy * patch[the maximum's pixel]      with dw in registers
 *
 * A band is one row of windows, and a run's part of x is first padded. The patches of `band_sites`
 * windows at a time stay in L1. The sums are [part of the bands][filter] patches.
 */
#include "conv_parts.h"

/* Filters are processed in groups of this size, which gives enough independent sums to hide the FMA's
 * latency. */
#define GROUP (VECTORS >= 8 ? 1 : VECTORS >= 4 ? 2 : 4)

typedef struct { vf of_pixel[4][VECTORS]; } window;

/* [channel][row] rows of `strip_width` floats. Returns the distance between the channels. */
static i64 pad_run(const conv_args *restrict a, run r, float *to) {
    const i64 top = 2 * r.band * a->stride_down - a->top, rows = (2 * r.bands - 1) * a->stride_down + ROWS, width = a->strip_width;
    __builtin_memset(to, 0, a->channels * rows * width * sizeof(float));
    for (i64 c = 0; c < a->channels; c++)
        for (i64 row = greater(0, -top); row < lesser(rows, a->height - top); row++) {
            const float *from = (const float *)a->x + ((r.sample * a->channels + c) * a->height + top + row) * a->width;
            for (i64 i = 0; i < a->width; i += LANES) store(to + (c * rows + row) * width + a->left + i, load_first(from + i, a->width - i));
        }
    return rows * width;
}

/* A row of a patch is copied by whole vectors of 4 or 8 floats. The next row overwrites what is too much. */
static void make_patches(const conv_args *restrict a, const float *x, i64 channel_stride, i64 first, i64 count, window *to) {
    const i64 width = a->strip_width, across = a->out_width / 2;
    for (i64 row = first / across, column = first % across; count--; to++, ++column < across || (row++, column = 0))
        for (int cell = 0; cell < 4; cell++) {
            const float *from = x + (2 * row + cell / 2) * a->stride_down * width + (2 * column + cell % 2) * a->stride_across;
            float *patch = (float *)to->of_pixel[cell];
            for (i64 c = 0; c < a->channels; c++, from += channel_stride)
                UNROLL for (int r = 0; r < ROWS; r++, patch += COLUMNS) __builtin_memcpy(patch, from + r * width, (COLUMNS + 3) / 4 * 4 * sizeof(float));
        }
}

INLINE void add_group(const window *w, i64 count, const float *dy, const u8 *index, const reg *poison, vf *dw) {
    reg sum[GROUP][VECTORS];
    UNROLL for (int k = 0; k < GROUP; k++)
        UNROLL for (int v = 0; v < VECTORS; v++) sum[k][v] = poison[v];
    for (; count--; w++, dy += LANES, index += LANES) {
        unsigned cells = 0;
        __builtin_memcpy(&cells, index, GROUP);
        UNROLL for (int k = 0; k < GROUP; k++, cells >>= 8) {
            const vf *patch = w->of_pixel[(u8)cells];
            const reg value = splat(dy[k]);
            OPAQUE(patch);
            UNROLL for (int v = 0; v < VECTORS; v++) sum[k][v] += value * (reg)patch[v];
        }
    }
    UNROLL for (int k = 0; k < GROUP; k++)
        UNROLL for (int v = 0; v < VECTORS; v++) dw[k * VECTORS + v] += sum[k][v];
}

/* The windows from `first` on of a sample, for all filters. It prefetches as many again. */
NOINLINE void add_windows(const conv_args *restrict a, i64 sample, i64 first, i64 count, const window *windows, vf *dw) {
    reg poison[VECTORS] = {0}; /* a NaN of x must reach dw from a pixel that is skipped, too */
    for (const window *w = windows; w != windows + count; w++)
        for (int cell = 0; cell < 4; cell++)
            UNROLL for (int v = 0; v < VECTORS; v++) poison[v] += (reg)w->of_pixel[cell][v] * 0;
    for (i64 filter = 0; filter < a->filters; filter += LANES) {
        const image dy = y_plane(a, sample, filter / LANES);
        const u8 *index = dy.index + first * LANES;
        byte_range next = range_of(dy.data + first + count, count), next_index = range_of((const vf *)(index + count * LANES), count / 4 + 1);
        for (i64 k = 0; k < lesser(LANES, a->filters - filter); k += GROUP) {
            fetch_from(&next, a->prefetch), fetch_from(&next_index, a->prefetch);
            add_group(windows, count, (const float *)(dy.data + first) + k, index + k, poison, dw + (filter + k) * VECTORS);
        }
    }
}

void weight_gradient(const conv_args *a) {
#pragma omp parallel for schedule(static)
    for (i64 part = 0; part < a->band_parts; part++) {
        vf *own = own_workspace(a);
        window *windows = __builtin_memset(own, 0, a->spare_at * sizeof(vf));
        vf *dw = __builtin_memset((vf *)a->partial + part * a->task_vectors, 0, a->task_vectors * sizeof(vf));
        float *x = (float *)(own + a->spare_at);
        EACH_UNIT(part) EACH_RUN(u.first, u.end) {
            const i64 channel_stride = pad_run(a, r, x), all = r.bands * a->out_width / 2, pieces = ceil_div(all, a->band_sites);
            for (i64 piece = 0; piece < pieces; piece++) {
                const i64 first = share(all, piece, pieces), count = share(all, piece + 1, pieces) - first;
                make_patches(a, x, channel_stride, first, count, windows);
                add_windows(a, r.sample, r.band * a->out_width / 2 + first, count, windows, dw);
            }
        }
    }
    vf *total = a->partial;
    EACH_PAIR(a->band_parts)
        for (i64 i = 0; i < a->task_vectors; i++) total[to * a->task_vectors + i] += total[from * a->task_vectors + i];
    for (i64 k = 0, depth = a->channels * ROWS * COLUMNS; k < a->filters; k++) __builtin_memcpy(a->w + k * depth, total + k * VECTORS, depth * sizeof(float));
}
