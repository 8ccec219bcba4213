/* The parts into which a convolution is cut (see conv.h), and the memory that each of them touches. */
#pragma once
#include "conv.h"

#define METHOD ((const method *)a->method)
#define POINTS a->points
#define DEPTH_TAPS a->depth_taps
#define HAS_PROLOGUE (a->prologue != 0)
#define BLOCKED_X (a->depth_stride == 1 ? a->x : 0)

/* A panel: `vectors` blocks of filters from `first` on. */
typedef struct { i64 first, vectors; } panel;

INLINE panel panel_at(const conv_args *a, i64 i) {
    const i64 blocks = ceil_div(a->filters, LANES), first = share(blocks, i, a->panels);
    return (panel){first, share(blocks, i + 1, a->panels) - first};
}

/* Defines `r`, each run in the bands [first, end), which count through all samples. */
#define EACH_RUN(first, end)                                                                        \
    for (run r = {(first) / a->bands, (first) % a->bands};                                          \
         (r.bands = lesser(a->bands - r.band, (end) - r.sample * a->bands - r.band)) > 0;           \
         r.site += r.bands * a->band_sites, r.sample++, r.band = 0)

/* The bands [first, end). The next unit of the same part ends at `next_end`. */
typedef struct { i64 number, first, end, next_end; } unit;

/* Defines `u`, each of the nearly equal units in one part of the bands. */
#define EACH_UNIT(part) for (unit u = unit_at(a, part, 0); u.first < u.end; u = unit_at(a, part, u.number + 1))

static unit unit_at(const conv_args *a, i64 part, i64 number) {
    const i64 begin = share(a->samples * a->bands, part, a->band_parts);
    const i64 size = share(a->samples * a->bands, part + 1, a->band_parts) - begin, units = ceil_div(size, a->unit_bands);
#define START(n) (begin + share(size, lesser(n, units), units))
    return (unit){number, START(number), START(number + 1), START(number + 2)};
}

#define FIRST_PANEL(part) share(a->panels, part, a->panel_parts)
#define EACH_PANEL(part) for (i64 i = FIRST_PANEL(part); i < FIRST_PANEL((part) + 1); i++)

/* The pixels [begin, end) of `count` planes that follow one another. The first is at `at`, in vectors. */
typedef struct { i64 at, pixels, count, begin, end; } patch;

/* The first pixel of an image that belongs to a band. It is exact for an image that comes
 * `from_prologue`, and otherwise an estimate for prefetching. */
static i64 first_pixel(const conv_args *a, i64 band, i64 height, i64 width, int from_prologue) {
    if (!from_prologue || !band || band == a->bands) return share(height * width, band, a->bands);
    return lesser(height, band * a->band_step + a->band_lead) * width;
}

static patch patch_of(const conv_args *a, run r, i64 channels, i64 height, i64 width, panel blocks, int from_prologue) {
    const i64 at = (r.sample * ceil_div(channels, LANES) + blocks.first) * height * width;
    return (patch){at, height * width, blocks.vectors, first_pixel(a, r.band, height, width, from_prologue),
                   first_pixel(a, r.band + r.bands, height, width, from_prologue)};
}

static patch x_patch(const conv_args *a, run r, panel blocks, int from_prologue) {
    const int pooled = a->x_index != 0;
    return patch_of(a, r, a->channels, a->height >> pooled, a->width >> pooled, blocks, from_prologue);
}

static patch y_patch(const conv_args *a, run r, panel blocks, int from_prologue) {
    const int pooled = a->pool || a->y_index;
    return patch_of(a, r, a->filters, a->out_height >> pooled, a->out_width >> pooled, blocks, from_prologue);
}

/* Queue a patch of an image for prefetching. */
static void will_touch(prefetch_queue *l, const vf *image, patch p) {
    if (!image) return;
    if (p.end - p.begin == p.pixels) enqueue_prefetch(l, image + p.at, p.count * p.pixels);
    else for (i64 i = 0; i < p.count; i++) enqueue_prefetch(l, image + p.at + i * p.pixels + p.begin, p.end - p.begin);
}

static void will_touch_all(prefetch_queue *l, const void *const images[PREFETCHED], patch p) {
    for (int i = 0; i < PREFETCHED && images[i]; i++) will_touch(l, images[i], p);
}

/* Queue a patch of an input, or of the prologue's images if a prologue computes that input. */
static void will_gather(prefetch_queue *l, const conv_args *a, const vf *image, patch p) {
    if (HAS_PROLOGUE) will_touch_all(l, a->prologue_images, p);
    else will_touch(l, image, p);
}

/* Queue the part of w that belongs to a panel and to the chunk that begins at channel `first`. */
static void will_touch_filters(prefetch_queue *l, const conv_args *a, panel p, i64 first) {
    const i64 filter = p.first * LANES, filters = lesser(p.vectors * LANES, a->filters - filter);
    const i64 channels = lesser(a->chunk_blocks * LANES, a->channels - first);
    for (i64 row = 0; row < (a->transposed ? channels : filters); row++) {
        const i64 at = a->transposed ? (first + row) * a->filters + filter : (filter + row) * a->channels + first;
        enqueue_prefetch(l, (const vf *)(a->w + at * a->taps), ceil_div((a->transposed ? filters : channels) * a->taps, LANES));
    }
}

/* Run the prologue on the pixels that a unit's bands are the first to need, in some blocks of channels. */
static void run_prologue(const conv_args *a, unit u, i64 height, i64 width, panel blocks) {
    if (!HAS_PROLOGUE) return;
    const i64 first = u.first / a->bands * height * width + first_pixel(a, u.first % a->bands, height, width, 1);
    const i64 end = u.end / a->bands * height * width + first_pixel(a, u.end % a->bands, height, width, 1);
    for (i64 i = 0; i < blocks.vectors; i++) a->prologue->run(a->prologue_args, 0, blocks.first + i, first, end, 0);
}
