/* The entry points of a convolution (see conv.h), around what its algorithm has defined:
 *
 *   POINTS, DEPTH_TAPS    a site is POINTS separate products, each DEPTH_TAPS x channels deep
 *   gather                a run of x, for a range of channels, into its sites
 *   multiply_panel        the sites of a unit times one panel of packed filters
 *   finish_sites          a run of products, of one block of filters, into y
 *   gather_gradient       a run of dy, of one block of filters, into its sites
 *   spread_filter         one channel's taps into POINTS x DEPTH_TAPS packed vectors
 *   collect_filter        and the transpose of that
 *
 * Packed filters are [panel][point][tap][channel][vector of the panel].
 */
#pragma once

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
        vf g[PANEL_VECTORS][LANES * (a->taps + 1)], *to = (vf *)a->packed + p.first * depth;
        for (i64 v = 0; v < p.vectors; v++) load_filters(a, p.first + v, first, count, g[v]);
        for (i64 c = 0; c < count; c++)
            for (i64 v = 0; v < p.vectors; v++)
                spread_filter(a, g[v] + c * a->taps, to + (first + c) * p.vectors + v, a->channels * p.vectors);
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
            EACH_RUN(first, end) gather(a, r, 0, a->channels, (float *)own, spare);
            EACH_PANEL(part % a->panel_parts) {
                const panel p = panel_at(a, i);
                const i64 sites = (end - first) * a->band_sites;
                const vf *filters = (const vf *)a->packed + p.first * POINTS * DEPTH_TAPS * a->channels;
                const i64 vector_stride = multiply_panel(a, (float *)own, sites, filters, p.vectors, products);
                for (i64 v = 0; v < p.vectors; v++) {
                    const epilogue e = epilogue_for(a, p.first + v, totals + part * blocks);
                    EACH_RUN(first, end) finish_sites(a, &e, r, products + v * vector_stride, sites, spare);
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
                EACH_RUN(first, end) gather(a, r, chunk * chunk_size, count, (float *)own, spare);
                EACH_PANEL(task % a->panel_parts) {
                    const panel p = panel_at(a, i);
                    const i64 point_stride = sites * p.vectors | 1;
                    for (i64 v = 0; v < p.vectors; v++)
                        EACH_RUN(first, end)
                            gather_gradient(a, r, p.first + v, gradients + r.site * p.vectors + v, p.vectors, point_stride, spare);
                    vf *to = (vf *)a->partial + (part * chunks + chunk) * chunk_vectors + p.first * POINTS * depth;
                    for (i64 point = 0; point < POINTS; point++)
                        multiply_in_steps(a, (product){
                            .a = (float *)own + point * a->point_stride, .a_row_stride = a->depth_stride, .a_depth_stride = a->site_stride,
                            .b = gradients + point * point_stride,
                            .c = to + point * depth * p.vectors, .c_row_stride = p.vectors, .c_vector_stride = 1,
                            .rows = depth, .depth = sites, .vectors = p.vectors, .accumulate = unit > 0});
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
            vf g[LANES * (a->taps + 1)];
            for (i64 v = 0; v < p.vectors; v++) {
                for (i64 c = 0; c < count; c++) collect_filter(a, total + c * p.vectors + v, stride, g + c * a->taps);
                store_filters(a, p.first + v, first, count, g);
            }
        }
    }
}
