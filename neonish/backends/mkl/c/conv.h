/* What our 2-D convolutions share: their arguments, their stages, and reading images.
 *
 * Each is a GEMM, like im2col but on a part of the image at a time. Its rows are *sites*: output pixels
 * (conv_direct.c) or tiles of them (conv_winograd.c). Its columns are filters, in *panels* of a few
 * vectors. A *band* is a line or more of sites across an image, and a thread takes a *unit* of bands at
 * a time through three stages, mostly within its L2 (conv.c, conv_weight_gradient.c). A *tap* is one
 * position in a filter's window, and a *chunk* is a range of the input channels.
 *
 *     image --gather--> sites --multiply by the packed filters--> results --finish--> image
 *
 * Images are blocked, [sample][block of channels][row][column] vectors. An input gradient is the
 * same computation, with dy for x and the filters transposed.
 */
#pragma once
#include "image.h"
#include "microkernel.h"

#define PREFETCHED 4

typedef struct {
    /* With an index, an image is stored 2x2 max-pooled, and its size here is twice the stored. */
    void *x, *x_index, *y, *y_index; /* for the weight gradient, y is dy */
    i64 samples, channels, height, width, filters, out_height, out_width;
    float *w; /* (filters, channels, taps); if `transposed`, (channels, filters, taps) */
    void *packed;
    i64 taps, transposed;
    i64 points, depth_taps; /* a site is `points` GEMMs, each `depth_taps` x channels deep */

    i64 top, left, stride_down, stride_across, reach_down, reach_across; /* padding; steps in x; a window's size */
    const i64 *tap_table;    /* direct: for each tap its place in w, its row and its column in the window */
    const i64 *phase_starts; /* direct: the first tap of each phase, and then the end */
    i64 phases_down, phases_across;
    const i64 *segment_taps; /* grouped: for each phase */
    i64 group, strip_width, strip_vectors;
    const void *lane_orders; /* sparse: for `compress` */

    /* A prologue is a fused image kernel that computes x, or for the weight gradient dy, just before
     * those rows are gathered. The first n bands need n * band_step + band_lead rows. An epilogue stores
     * the results, unless they are pooled. Up to PREFETCHED of the images that each touches are
     * prefetched. */
    const image_kernel *prologue, *epilogue;
    const void *prologue_args, *epilogue_args, *prologue_images[PREFETCHED], *epilogue_images[PREFETCHED];
    i64 band_step, band_lead;

    /* With `pool`, y is the 2x2 maximum of what an epilogue leaves, plus `bias`, and perhaps rectified. */
    const float *bias;
    i64 pool, relu;

    /* How the work is divided. */
    i64 bands, band_rows, line_sites, band_sites, unit_bands, panels; /* a band has `band_rows` lines of sites */
    i64 band_parts, panel_parts, chunk_blocks; /* the channels may be split into chunks too */
    i64 task_vectors;                          /* the sums of a weight gradient's task */
    i64 site_stride, depth_stride, point_stride; /* of the gathered sites, in floats */
    i64 prefetch, accumulate; /* for a GEMM: prefetch the filters; add to the results of earlier chunks */
    void *method, *multiply, *partial, *workspace;
    i64 workspace_bytes, results_at, spare_at; /* the size of a thread's workspace, and offsets into it in vectors */
    i64 shared_at;  /* if not 0, a weight gradient's threads share the sites of x, at that place in `partial` */
    i64 filters_at; /* if not 0, a chunk's filters are packed there just before their GEMM, and not by `pack` */
    i64 memo_at;    /* if not 0, the first panel's GEMM leaves its memo of the sites there */

    OPTIONAL(x_index, y, y_index, bias, tap_table, phase_starts, segment_taps, lane_orders, method, multiply)
    OPTIONAL(prologue, prologue_args, prologue_images, epilogue, epilogue_args, epilogue_images)
} conv_args;

INLINE vf *own_workspace(const conv_args *a) { return a->workspace + omp_get_thread_num() * a->workspace_bytes; }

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

/* `count` pixels of a row that is not pooled, from column `left` on, with zeros outside the plane. */
INLINE void copy_padded(image p, i64 row, i64 left, i64 count, vf *to) {
    const i64 begin = row < 0 || row >= p.height ? count : lesser(count, greater(0, -left));
    const i64 end = greater(begin, lesser(count, p.width - left));
    for (i64 i = 0; i < begin; i++) to[i] = (vf){0};
    for (i64 i = begin; i < end; i++) to[i] = p.data[row * p.width + left + i];
    for (i64 i = end; i < count; i++) to[i] = (vf){0};
}

/* That of the sites that begin a workspace, or null. */
INLINE memo *memo_of(const conv_args *a, const void *sites) { return a->memo_at ? (memo *)((vf *)sites + a->memo_at) : 0; }

/* Consecutive bands of one sample, and the first of their sites within the unit. */
typedef struct { i64 sample, band, bands, site; } run;

/* Applies the epilogue to `rows` whole rows of raw output, which it may overwrite, and stores them.
 * They may go on into the next samples. */
typedef struct finisher {
    void (*finish)(const struct finisher *, i64 sample, i64 first_row, i64 rows, vf *raw);
    prefetch_queue *later; /* what the GEMM had no time to prefetch */
} finisher;

/* The stages that a convolution algorithm exports as `the_method`. Each is a library of its own, so that
 * the loops are compiled only once. `spare` is a thread's room for temporaries. */
typedef struct {
    /* A run of x, for `count` channels from `first` on, into its sites. */
    void (*gather)(const conv_args *, run, i64 first, i64 count, float *sites, vf *spare);
    /* A run of dy, of one block of filters, into [point][site] with these strides. */
    void (*gather_gradient)(const conv_args *, run, i64 block, vf *to, i64 stride, i64 point_stride, vf *spare);
    /* `count` sites times one panel. Returns the distance between the results of its vectors. */
    i64 (*multiply_panel)(const conv_args *, const float *sites, i64 count, const vf *filters, i64 vectors, vf *results, prefetch_queue *later);
    /* A run of the GEMM's results of one block of filters, into y. */
    void (*finish_sites)(const conv_args *, const finisher *, run, vf *results, i64 count, vf *spare);
    /* g[channel][tap][vector], for `count` of the channels, into to[point and tap][channel][vector]. */
    void (*pack_filters)(const conv_args *, const vf *g, i64 count, i64 vectors, vf *to);
    /* The transpose of `pack_filters`, for one vector: from[point and tap][channel] has these strides. */
    void (*unpack_filters)(const conv_args *, vf *g, i64 channels, const vf *from, i64 stride, i64 step);
} method;
