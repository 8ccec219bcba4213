/* The loops of a convolution (see conv.h), around the stages that its method provides.
 * Packed filters are [panel][point][tap][channel][vector of the panel].
 */
#include "conv_epilogue.h"

#define METHOD ((const method *)a->method)
#define POINTS a->points
#define DEPTH_TAPS a->depth_taps

/* A panel: `vectors` blocks of filters from `first` on. */
typedef struct { i64 first, vectors; } panel;

INLINE panel panel_at(const conv_args *a, i64 i) {
    const i64 blocks = ceil_div(a->filters, LANES), first = share(blocks, i, a->panels);
    return (panel){first, share(blocks, i + 1, a->panels) - first};
}

/* g[channel][tap], for `count` channels from `first` on, and one block of filters in the lanes. */
static void load_filters(const conv_args *a, i64 block, i64 first, i64 count, vf *g) {
    const i64 filter = block * LANES, lanes = a->filters - filter, taps = a->taps;
    if (!a->transposed) {
        load_transposed(a->w + (filter * a->channels + first) * taps, a->channels * taps, lanes, count * taps, g, 1);
        return;
    }
    for (i64 c = 0; c < count; c++) {
        const float *from = a->w + ((first + c) * a->filters + filter) * taps;
        if (taps == 1) g[c] = load_first(from, lanes);
        else load_transposed(from, taps, lanes, taps, g + c * taps, 1);
    }
}

/* Defines `r`, each run in the bands [first, end), which count through all samples. */
#define EACH_RUN(first, end)                                                                        \
    for (run r = {(first) / a->bands, (first) % a->bands};                                          \
         (r.bands = lesser(a->bands - r.band, (end) - r.sample * a->bands - r.band)) > 0;           \
         r.site += r.bands * a->band_sites, r.sample++, r.band = 0)

/* Defines [first, end), each of the nearly equal units in one part of the bands. */
#define EACH_UNIT(part)                                                                             \
    const i64 begin = share(a->samples * a->bands, part, a->band_parts);                            \
    const i64 size = share(a->samples * a->bands, (part) + 1, a->band_parts) - begin;               \
    for (i64 unit = 0, units = ceil_div(size, a->unit_bands), first = begin, end;                   \
         unit < units && (end = begin + share(size, unit + 1, units), 1); unit++, first = end)

#define EACH_PANEL(part) \
    for (i64 i = share(a->panels, part, a->panel_parts); i < share(a->panels, (part) + 1, a->panel_parts); i++)

void pack(const conv_args *a) {
    const i64 channel_blocks = ceil_div(a->channels, LANES), depth = POINTS * DEPTH_TAPS * a->channels;
#pragma omp parallel for schedule(static) if (depth * a->filters >= PARALLEL_ELEMENTS)
    for (i64 task = 0; task < a->panels * channel_blocks; task++) {
        const panel p = panel_at(a, task / channel_blocks);
        const i64 first = task % channel_blocks * LANES, count = lesser(LANES, a->channels - first);
        vf g[LANES * a->taps] __attribute__((aligned(64)));
        vf *to = (vf *)a->packed + p.first * depth + first * p.vectors;
        for (i64 v = 0; v < p.vectors; v++) {
            load_filters(a, p.first + v, first, count, g);
            METHOD->spread_filters(a, g, count, to + v, a->channels * p.vectors, p.vectors);
        }
    }
}

void convolve(const conv_args *a) {
    const i64 blocks = ceil_div(a->filters, LANES), parts = a->band_parts * a->panel_parts;
    sums *totals = a->partial;
    if (a->y_mean || a->y_sum || a->y_weighted) __builtin_memset(totals, 0, parts * blocks * sizeof(sums));
#pragma omp parallel for schedule(static) if (parts > 1)
    for (i64 part = 0; part < parts; part++) {
        vf *own = (vf *)a->workspace + part * a->workspace_vectors;
        vf *products = own + a->products_at, *spare = own + a->spare_at;
        EACH_UNIT(part / a->panel_parts) {
            EACH_RUN(first, end) METHOD->gather(a, r, 0, a->channels, (float *)own, spare);
            EACH_PANEL(part % a->panel_parts) {
                const panel p = panel_at(a, i);
                const i64 sites = (end - first) * a->band_sites;
                const vf *filters = (const vf *)a->packed + p.first * POINTS * DEPTH_TAPS * a->channels;
                const i64 vector_stride = METHOD->multiply_panel(a, (float *)own, sites, filters, p.vectors, products);
                for (i64 v = 0; v < p.vectors; v++) {
                    const epilogue e = epilogue_for(a, p.first + v, totals + part * blocks);
                    EACH_RUN(first, end) METHOD->finish_sites(a, &e.base, r, products + v * vector_stride, sites, spare);
                }
            }
        }
    }
    if (a->y_mean) store_moments(totals, parts, a->filters, a->y_mean, a->y_var);
    else if (a->y_sum || a->y_weighted)
        store_gradients(totals, parts, a->filters, a->normed_var, a->eps, a->y_weighted, a->y_sum);
}

/* The weight gradient is the product of the sites of x, transposed, with those of dy. A task owns
 * a chunk of the channels, some panels and a part of the bands, and its sums stay in its L2. They
 * are [part of the bands][chunk][panel][point][tap][channel of the chunk][vector of the panel]. */
void weight_gradient(const conv_args *a) {
    const i64 chunk_size = lesser(a->chunk_blocks * LANES, a->channels), chunks = ceil_div(a->channels, chunk_size);
    const i64 chunk_vectors = POINTS * DEPTH_TAPS * chunk_size * ceil_div(a->filters, LANES);
    const i64 channel_blocks = ceil_div(a->channels, LANES);
#pragma omp parallel
    {
        vf *own = (vf *)a->workspace + omp_get_thread_num() * a->workspace_vectors;
        vf *gradients = own + a->products_at, *spare = own + a->spare_at;
#pragma omp for schedule(static)
        for (i64 task = 0; task < a->band_parts * chunks * a->panel_parts; task++) {
            const i64 chunk = task / a->panel_parts % chunks, part = task / a->panel_parts / chunks;
            const i64 count = lesser(chunk_size, a->channels - chunk * chunk_size), depth = DEPTH_TAPS * count;
            EACH_UNIT(part) {
                const i64 sites = (end - first) * a->band_sites;
                EACH_RUN(first, end) METHOD->gather(a, r, chunk * chunk_size, count, (float *)own, spare);
                EACH_PANEL(task % a->panel_parts) {
                    const panel p = panel_at(a, i);
                    const i64 point_stride = sites * p.vectors | 1;
                    for (i64 v = 0; v < p.vectors; v++)
                        EACH_RUN(first, end)
                            METHOD->gather_gradient(a, r, p.first + v, gradients + r.site * p.vectors + v, p.vectors, point_stride, spare);
                    vf *to = (vf *)a->partial + (part * chunks + chunk) * chunk_vectors + p.first * POINTS * depth;
                    for (i64 point = 0; point < POINTS; point++)
                        multiply_in_steps(a->multiply, (product){
                            .a = (float *)own + point * a->point_stride, .a_row_stride = a->depth_stride, .a_depth_stride = a->site_stride,
                            .b = gradients + point * point_stride,
                            .c = to + point * depth * p.vectors, .c_row_stride = p.vectors, .c_vector_stride = 1,
                            .rows = depth, .depth = sites, .vectors = p.vectors, .accumulate = unit > 0}, 0);
                }
            }
        }
#pragma omp for schedule(static)
        for (i64 task = 0; task < a->panels * channel_blocks; task++) {
            const panel p = panel_at(a, task / channel_blocks);
            const i64 first = task % channel_blocks * LANES, chunk = first / chunk_size;
            const i64 count = lesser(LANES, a->channels - first), in_chunk = lesser(chunk_size, a->channels - chunk * chunk_size);
            const i64 stride = in_chunk * p.vectors;
            vf *total = (vf *)a->partial + chunk * chunk_vectors + p.first * POINTS * DEPTH_TAPS * in_chunk + first % chunk_size * p.vectors;
            for (i64 part = 1; part < a->band_parts; part++)
                for (i64 row = 0; row < POINTS * DEPTH_TAPS; row++)
                    for (i64 j = row * stride; j < row * stride + count * p.vectors; j++)
                        total[j] += total[part * chunks * chunk_vectors + j];
            vf g[LANES * (a->taps + 1)] __attribute__((aligned(64)));
            for (i64 v = 0; v < p.vectors; v++) {
                METHOD->collect_filters(a, g, count, total + v, stride, p.vectors);
                const i64 filter = (p.first + v) * LANES, filter_size = a->channels * a->taps;
                store_transposed(g, count * a->taps, a->w + filter * filter_size + first * a->taps, filter_size, a->filters - filter);
            }
        }
    }
}
