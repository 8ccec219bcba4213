/* The loops of a convolution (see conv.h), around the stages that its method provides.
 * Packed filters are [panel][point][tap][channel][vector of the panel].
 */
#include "conv_epilogue.h"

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

/* g[channel][tap][vector of the panel], for `count` channels from `first` on. */
static void load_filters(const conv_args *a, panel p, i64 first, i64 count, vf *g) {
    const i64 taps = a->taps;
    for (i64 v = 0, filter = p.first * LANES; v < p.vectors; v++, filter += LANES) {
        const i64 lanes = a->filters - filter;
        if (!a->transposed)
            load_transposed(a->w + (filter * a->channels + first) * taps, a->channels * taps, lanes, count * taps, g + v, p.vectors);
        else for (i64 c = 0; c < count; c++) {
            const float *from = a->w + ((first + c) * a->filters + filter) * taps;
            if (taps == 1) g[c * p.vectors + v] = load_first(from, lanes);
            else load_transposed(from, taps, lanes, taps, g + c * taps * p.vectors + v, p.vectors);
        }
    }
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

/* The first of an image's pixels that belongs to a band, as far as that can be said. */
static i64 first_pixel(const conv_args *a, i64 band, i64 height, i64 width, int is_made) {
    if (!is_made || !band || band == a->bands) return share(height * width, band, a->bands);
    return lesser(height, band * a->band_step + a->band_lead) * width;
}

static patch patch_of(const conv_args *a, run r, i64 channels, i64 height, i64 width, panel blocks, int is_made) {
    const i64 at = (r.sample * ceil_div(channels, LANES) + blocks.first) * height * width;
    return (patch){at, height * width, blocks.vectors, first_pixel(a, r.band, height, width, is_made),
                   first_pixel(a, r.band + r.bands, height, width, is_made)};
}

static patch x_patch(const conv_args *a, run r, panel blocks, int is_made) {
    const int pooled = a->x_index != 0;
    return patch_of(a, r, a->channels, a->height >> pooled, a->width >> pooled, blocks, is_made);
}

static patch y_patch(const conv_args *a, run r, panel blocks, int is_made) {
    const int pooled = a->pool || a->y_index;
    return patch_of(a, r, a->filters, a->out_height >> pooled, a->out_width >> pooled, blocks, is_made);
}

static void will_touch(lookahead *l, const vf *image, patch p) {
    if (!image) return;
    if (p.end - p.begin == p.pixels) will_need(l, image + p.at, p.count * p.pixels);
    else for (i64 i = 0; i < p.count; i++) will_need(l, image + p.at + i * p.pixels + p.begin, p.end - p.begin);
}

/* The same for the image that a prologue makes, if there is one. */
static void will_gather(lookahead *l, const conv_args *a, const vf *image, patch p) {
    will_touch(l, image, p);
    if (a->ingredient != image) will_touch(l, a->ingredient, p);
    if (a->other_ingredient != image) will_touch(l, a->other_ingredient, p);
}

static void run_prologue(const conv_args *a, patch p, i64 first_block) {
    void (*make)(const void *, i64 at, i64 length, i64 channel) = a->prologue;
    for (i64 i = 0; i < p.count; i++)
        make(a->prologue_args, p.at + i * p.pixels + p.begin, p.end - p.begin, (first_block + i) * LANES);
}

#define STAGED_TAPS 144 /* so many of a panel's are transposed on the stack */

void pack(const conv_args *a) {
    const i64 each = STAGED_TAPS / a->taps, groups = ceil_div(a->channels, each), depth = POINTS * DEPTH_TAPS * a->channels;
#pragma omp parallel for schedule(static) if (depth * a->filters >= PARALLEL_ELEMENTS)
    for (i64 task = 0; task < a->panels * groups; task++) {
        const panel p = panel_at(a, task / groups);
        const i64 first = task % groups * each, count = lesser(each, a->channels - first);
        vf g[STAGED_TAPS * PANEL_VECTORS] __attribute__((aligned(64)));
        load_filters(a, p, first, count, g);
        METHOD->spread_filters(a, g, count, p.vectors, (vf *)a->packed + p.first * depth + first * p.vectors);
    }
}

/* While one of `panels` is multiplied: what its epilogue touches, and its share of the next unit's x. */
static void look_ahead(lookahead *l, const conv_args *a, unit u, panel p, i64 position, i64 panels) {
    const void *images[] = {a->y, a->residual, a->rectified, a->normed};
    forget(l);
    EACH_RUN(u.first, u.end) {
        const patch part = y_patch(a, r, p, 0);
        for (int i = 0; i < 4; i++)
            if (!i || images[i] != a->y) will_touch(l, images[i], part);
    }
    const i64 blocks = ceil_div(a->channels, LANES), first = share(blocks, position, panels);
    const panel channels = {first, share(blocks, position + 1, panels) - first};
    EACH_RUN(u.end, u.next_end) will_gather(l, a, BLOCKED_X, x_patch(a, r, channels, HAS_PROLOGUE));
}

void convolve(const conv_args *a) {
    const i64 blocks = ceil_div(a->filters, LANES), parts = a->band_parts * a->panel_parts;
    sums *totals = a->partial;
    if (a->y_mean || a->y_sum || a->y_weighted) __builtin_memset(totals, 0, parts * blocks * sizeof(sums));
#pragma omp parallel for schedule(static) if (parts > 1)
    for (i64 part = 0; part < parts; part++) {
        vf *own = (vf *)a->workspace + part * a->workspace_vectors;
        vf *products = own + a->products_at, *spare = own + a->spare_at;
        const i64 panel_part = part % a->panel_parts, first_panel = FIRST_PANEL(panel_part);
        lookahead later;
        EACH_UNIT(part / a->panel_parts) {
            const i64 sites = (u.end - u.first) * a->band_sites;
            EACH_RUN(u.first, u.end) {
                if (HAS_PROLOGUE) run_prologue(a, x_patch(a, r, (panel){0, ceil_div(a->channels, LANES)}, 1), 0);
                METHOD->gather(a, r, 0, a->channels, (float *)own, spare);
            }
            EACH_PANEL(panel_part) {
                const panel p = panel_at(a, i);
                const vf *filters = (const vf *)a->packed + p.first * POINTS * DEPTH_TAPS * a->channels;
                look_ahead(&later, a, u, p, i - first_panel, FIRST_PANEL(panel_part + 1) - first_panel);
                const i64 vector_stride = METHOD->multiply_panel(a, (float *)own, sites, filters, p.vectors, products, &later);
                for (i64 v = 0; v < p.vectors; v++) {
                    const epilogue e = epilogue_for(a, p.first + v, totals + part * blocks);
                    EACH_RUN(u.first, u.end) METHOD->finish_sites(a, &e.base, r, products + v * vector_stride, sites, spare);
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
 * are [panel][point][tap][channel of the chunk][vector of the panel]. */
typedef struct {
    i64 band_part, panel_part, first, count; /* the last two are its channels */
    vf *sums;
} task;

#define CHUNK_CHANNELS lesser(a->chunk_blocks * LANES, a->channels)
#define CHUNKS ceil_div(a->channels, CHUNK_CHANNELS)

/* A task that has all of the bands stores its results itself, and the next takes over its memory. */
static task task_at(const conv_args *a, i64 number) {
    const i64 first = number / a->panel_parts % CHUNKS * CHUNK_CHANNELS;
    vf *sums = (vf *)a->partial + (a->band_parts == 1 ? omp_get_thread_num() : number) * a->task_vectors;
    return (task){number / a->panel_parts / CHUNKS, number % a->panel_parts, first, lesser(CHUNK_CHANNELS, a->channels - first), sums};
}

static vf *sums_of(const conv_args *a, task t, panel p) {
    return t.sums + (p.first - panel_at(a, FIRST_PANEL(t.panel_part)).first) * POINTS * DEPTH_TAPS * t.count;
}

/* While panel `i` is multiplied: the next panel's dy, which after the last is the next unit's. */
static void look_ahead_of_sums(lookahead *l, const conv_args *a, task t, unit u, i64 i) {
    const int is_last = i + 1 == FIRST_PANEL(t.panel_part + 1);
    const panel next = panel_at(a, is_last ? FIRST_PANEL(t.panel_part) : i + 1);
    forget(l);
    EACH_RUN(is_last ? u.end : u.first, is_last ? u.next_end : u.end) {
        if (is_last) will_touch(l, BLOCKED_X, x_patch(a, r, (panel){t.first / LANES, ceil_div(t.count, LANES)}, 0));
        will_gather(l, a, a->y, y_patch(a, r, next, HAS_PROLOGUE));
    }
}

static void add_unit(const conv_args *a, task t, unit u, vf *own) {
    const i64 sites = (u.end - u.first) * a->band_sites, depth = DEPTH_TAPS * t.count;
    vf *gradients = own + a->products_at, *spare = own + a->spare_at;
    EACH_RUN(u.first, u.end) METHOD->gather(a, r, t.first, t.count, (float *)own, spare);
    EACH_PANEL(t.panel_part) {
        const panel p = panel_at(a, i);
        const i64 point_stride = sites * p.vectors | 1;
        EACH_RUN(u.first, u.end) {
            if (HAS_PROLOGUE) run_prologue(a, y_patch(a, r, p, 1), p.first);
            for (i64 v = 0; v < p.vectors; v++)
                METHOD->gather_gradient(a, r, p.first + v, gradients + r.site * p.vectors + v, p.vectors, point_stride, spare);
        }
        lookahead later;
        look_ahead_of_sums(&later, a, t, u, i);
        vf *to = sums_of(a, t, p);
        for (i64 point = 0; point < POINTS; point++)
            multiply_in_steps(a->multiply, (product){
                .a = (float *)own + point * a->point_stride, .a_row_stride = a->depth_stride, .a_depth_stride = a->site_stride,
                .b = gradients + point * point_stride,
                .c = to + point * depth * p.vectors, .c_row_stride = p.vectors, .c_vector_stride = 1,
                .rows = depth, .depth = sites, .vectors = p.vectors, .accumulate = u.number > 0, .later = &later}, 0);
    }
}

/* Turn a task's sums for one block of its channels, and those of the other parts of the bands, into dw. */
static void store_block(const conv_args *a, task t, i64 channel) {
    const i64 count = lesser(LANES, t.count - channel), part_vectors = CHUNKS * a->panel_parts * a->task_vectors;
    EACH_PANEL(t.panel_part) {
        const panel p = panel_at(a, i);
        const i64 stride = t.count * p.vectors, filter_size = a->channels * a->taps;
        vf *total = sums_of(a, t, p) + channel * p.vectors;
        for (i64 part = 1; part < a->band_parts; part++)
            for (i64 row = 0; row < POINTS * DEPTH_TAPS; row++)
                for (i64 j = row * stride; j < row * stride + count * p.vectors; j++) total[j] += total[part * part_vectors + j];
        vf g[LANES * (a->taps + 1)] __attribute__((aligned(64)));
        for (i64 v = 0, filter = p.first * LANES; v < p.vectors; v++, filter += LANES) {
            METHOD->collect_filters(a, g, count, total + v, stride, p.vectors);
            store_transposed(g, count * a->taps, a->w + filter * filter_size + (t.first + channel) * a->taps, filter_size, a->filters - filter);
        }
    }
}

void weight_gradient(const conv_args *a) {
    const i64 tasks_of_a_part = CHUNKS * a->panel_parts;
#pragma omp parallel
    {
#pragma omp for schedule(dynamic)
        for (i64 number = 0; number < a->band_parts * tasks_of_a_part; number++) {
            const task t = task_at(a, number);
            EACH_UNIT(t.band_part) add_unit(a, t, u, (vf *)a->workspace + omp_get_thread_num() * a->workspace_vectors);
            for (i64 c = 0; a->band_parts == 1 && c < t.count; c += LANES) store_block(a, t, c);
        }
        if (a->band_parts > 1) {
#pragma omp for schedule(static) collapse(2)
            for (i64 number = 0; number < tasks_of_a_part; number++)
                for (i64 block = 0; block < a->chunk_blocks; block++) {
                    const task t = task_at(a, number);
                    if (block * LANES < t.count) store_block(a, t, block * LANES);
                }
        }
    }
}
