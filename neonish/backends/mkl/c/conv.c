/* The loops of a convolution or its input gradient (see conv.h), around the stages of its method.
 * Packed filters are [panel][point][tap][channel][vector of the panel].
 */
#include "conv_epilogue.h"
#include "conv_parts.h"
#include "transposed.h"

/* g[channel][tap][vector of the panel], for `count` channels from `first` on. */
static void load_filters(const conv_args *a, panel p, i64 first, i64 count, vf *g) {
    const i64 taps = a->taps, filter = p.first * LANES, lanes = a->filters - filter;
    if (!a->transposed)
        for (i64 v = 0; v < p.vectors; v++) {
            const float *from = a->w + ((filter + v * LANES) * a->channels + first) * taps;
            load_transposed(from, a->channels * taps, lanes - v * LANES, count * taps, g + v, p.vectors);
        }
    else for (i64 c = 0; c < count; c++, g += taps * p.vectors)
        for (i64 v = 0; v < p.vectors; v++) {
            const float *from = a->w + ((first + c) * a->filters + filter + v * LANES) * taps;
            if (taps == 1) g[v] = load_first(from, lanes - v * LANES);
            else load_transposed(from, taps, lanes - v * LANES, taps, g + v, p.vectors);
        }
}

#define STAGED_TAPS 144 /* how many taps of a panel are transposed on the stack at a time */

/* Pack the filters. Each task takes a few rows of w, in memory order. A 1x1 filter needs no staging. */
void pack(const conv_args *a) {
    const i64 each = a->taps > 1 ? STAGED_TAPS / a->taps : a->transposed ? 16 : 256;
    const i64 groups = ceil_div(a->channels, each), depth = POINTS * DEPTH_TAPS * a->channels;
    const int by_rows = a->transposed && a->taps == 1;
#pragma omp parallel for schedule(static) if (depth * a->filters >= PARALLEL_ELEMENTS)
    for (i64 task = 0; task < a->panels * groups; task++) {
        const panel p = panel_at(a, by_rows ? task % a->panels : task / groups);
        const i64 first = (by_rows ? task / a->panels : task % groups) * each, count = lesser(each, a->channels - first);
        vf g[STAGED_TAPS * p.vectors] __attribute__((aligned(64)));
        vf *to = (vf *)a->packed + p.first * depth + first * p.vectors;
        load_filters(a, p, first, count, a->taps > 1 ? g : to);
        if (a->taps > 1) METHOD->pack_filters(a, g, count, p.vectors, to);
    }
}

/* Queue the prefetches for the GEMM of one of `panels`: what its epilogue touches, and its share of the
 * next unit's x. */
static void look_ahead(prefetch_queue *l, const conv_args *a, unit u, panel p, i64 position, i64 panels) {
    clear_queue(l);
    EACH_RUN(u.first, u.end) {
        if (a->pool) will_touch(l, a->y, y_patch(a, r, p, 0));
        else will_touch_all(l, a->epilogue_images, y_patch(a, r, p, 0));
    }
    const i64 blocks = ceil_div(a->channels, LANES), first = share(blocks, position, panels);
    const panel channels = {first, share(blocks, position + 1, panels) - first};
    EACH_RUN(u.end, u.next_end) will_gather(l, a, BLOCKED_X, x_patch(a, r, channels, HAS_PROLOGUE));
}

#define CHUNK_CHANNELS (a->filters_at ? a->chunk_blocks * LANES : a->channels)
#define EACH_CHUNK for (i64 first = 0, count; (count = lesser(CHUNK_CHANNELS, a->channels - first)) > 0; first += count)
#define CHUNK_SITES ((float *)own + first / CHUNK_CHANNELS * POINTS * a->point_stride)

/* Pack each chunk of filters just before its GEMM. When the filters change at every step and there are
 * few sites, this saves writing the packed filters to memory and reading them back. */
static i64 pack_and_multiply(const conv_args *a, i64 i, i64 sites, vf *own) {
    const panel p = panel_at(a, i);
    const i64 each = STAGED_TAPS / a->taps;
    conv_args chunk = *a;
    i64 vector_stride = 0;
    EACH_CHUNK {
        chunk.channels = count, chunk.accumulate = first > 0;
        for (i64 c = 0; c < count; c += each) {
            vf g[STAGED_TAPS * PANEL_VECTORS] __attribute__((aligned(64)));
            load_filters(a, p, first + c, lesser(each, count - c), g);
            METHOD->pack_filters(&chunk, g, lesser(each, count - c), p.vectors, own + a->filters_at + c * p.vectors);
        }
        prefetch_queue later;
        clear_queue(&later);
        if (first + count < a->channels) will_touch_filters(&later, a, p, first + count);
        else will_touch_filters(&later, a, panel_at(a, (i + 1) % a->panels), 0);
        vector_stride = METHOD->multiply_panel(&chunk, CHUNK_SITES, sites, own + a->filters_at, p.vectors, own + a->results_at, &later);
    }
    return vector_stride;
}

void convolve(const conv_args *a) {
    const i64 parts = a->band_parts * a->panel_parts;
    begin_sums(a, parts);
#pragma omp parallel for schedule(static) if (parts > 1)
    for (i64 part = 0; part < parts; part++) {
        vf *own = own_workspace(a);
        vf *results = own + a->results_at, *spare = own + a->spare_at;
        const i64 panel_part = part % a->panel_parts, first_panel = FIRST_PANEL(panel_part);
        prefetch_queue later;
        EACH_UNIT(part / a->panel_parts) {
            const i64 sites = (u.end - u.first) * a->band_sites;
            run_prologue(a, u, a->height, a->width, (panel){0, ceil_div(a->channels, LANES)});
            EACH_CHUNK EACH_RUN(u.first, u.end) METHOD->gather(a, r, first, count, CHUNK_SITES, spare);
            EACH_PANEL(panel_part) {
                const panel p = panel_at(a, i);
                const vf *filters = (const vf *)a->packed + p.first * POINTS * DEPTH_TAPS * a->channels;
                if (a->memo_at) *memo_of(a, own) = (memo){.is_filled = i > first_panel};
                look_ahead(&later, a, u, p, i - first_panel, FIRST_PANEL(panel_part + 1) - first_panel);
                const i64 vector_stride = a->filters_at ? pack_and_multiply(a, i, sites, own)
                                                        : METHOD->multiply_panel(a, (float *)own, sites, filters, p.vectors, results, &later);
                for (i64 v = 0; v < p.vectors; v++) {
                    const epilogue e = epilogue_for(a, p.first + v, part, &later);
                    EACH_RUN(u.first, u.end) METHOD->finish_sites(a, &e.base, r, results + v * vector_stride, sites, spare);
                }
            }
        }
    }
    finish_sums(a, parts);
}
