/* The gradients of a convolution that was followed by 2x2 max pooling (see conv.h).
 *
 * Three quarters of dy are zeros, and after a ReLU many more. So dy is turned into lists of its
 * other values, one list for each filter and strip of rows. A vector holds channels of x, and each
 * entry costs one FMA for each tap, on a padded strip of x or dx that stays in L1:
 *
 *     dw[filter][tap] += value * x[place + tap]      with dw in registers
 *     dx[place + tap] += value * w[filter][tap]      with w in registers
 *
 * That saves as much as Winograd's tiles, needs no transforms, and works on the filters as they are.
 * TAPS is the filter's side, and PASS_ROWS how many of its rows the registers hold.
 * A site, and a band, is one sample.
 */
#include "conv.h"

typedef struct {
    int place; /* in bytes, from the strip's corner */
    float value;
} entry;

/* One sample's lists. Each begins with an entry whose `place` is its length. */
typedef struct {
    i64 pooled_height, pooled_width, strip_rows, strips, capacity; /* `strip_rows` are pooled rows */
    i64 padded_width;
} geometry;

INLINE geometry geometry_of(const conv_args *a, i64 height, i64 width) {
    const i64 rows = a->band_rows;
    return (geometry){height / 2, width / 2, rows, ceil_div(height / 2, rows), rows * (width / 2) + 2, width + TAPS - 1};
}

/* A pooled pixel's entry for each filter, and how much it adds to the list: nothing, if it is 0. */
typedef struct {
    entry entries[LANES];
    unsigned bytes[LANES];
} candidates;

/* The lists of `lanes` filters, from `first_lane` on, for one strip. Even columns come before odd
 * ones, so that an entry seldom has to wait for the dx that its predecessor is writing. */
static void make_lists(geometry g, image dy, i64 strip, i64 first_lane, i64 lanes, entry *lists, vf *spare) {
    const i64 first_row = strip * g.strip_rows, rows = lesser(g.strip_rows, g.pooled_height - first_row);
    candidates *const begin = (candidates *)spare, *end = begin;
    for (i64 parity = 0; parity < 2; parity++)
        for (i64 row = 0; row < rows; row++)
            for (i64 column = parity; column < g.pooled_width; column += 2, end++) {
                const i64 at = (first_row + row) * g.pooled_width + column;
                const vi cell = load_bytes(dy.index + at * LANES);
                const vi pixel = (int)(2 * row * g.padded_width + 2 * column) + (((cell & 2) != 0) & (int)g.padded_width) + (cell & 1);
                interleave((vf)(pixel * (int)sizeof(vf)), dy.data[at], (vf *)end->entries);
                *(vi *)end->bytes = (dy.data[at] != 0) & (int)sizeof(entry);
            }
    for (i64 lane = first_lane; lane < first_lane + lanes; lane++, lists += g.capacity) {
        char *next = (char *)(lists + 1);
#pragma GCC unroll 4
        for (const candidates *c = begin; c != end; next += c++->bytes[lane]) *(entry *)next = c->entries[lane];
        lists->place = (entry *)next - lists - 1;
    }
}

#define EACH_ENTRY(list) for (const entry *e = (list) + 1, *end = e + (list)->place; e != end; e++)

#define EACH_PASS UNROLL for (int top = 0; top < TAPS; top += PASS_ROWS)
#define EACH_ROW UNROLL for (int r = 0; r < TAPS; r++) if (r >= top && r < top + PASS_ROWS)
#define EACH_TAP EACH_ROW UNROLL for (int s = 0; s < TAPS; s++)

/* The rows of an entry's window. */
INLINE void find_window(const vf *corner, const entry *e, i64 padded_width, int top, vf *rows[TAPS]) {
    EACH_ROW {
        rows[r] = (vf *)((char *)(corner + r * padded_width) + e->place);
        OPAQUE(rows[r]);
    }
}

/* The input gradient, as a method of conv.c. There x is dy, and the filters are transposed. */

static void gather(const conv_args *a, run r, i64 first, i64 count, float *sites, vf *spare) {
    const geometry g = geometry_of(a, a->height, a->width);
    entry *lists = (entry *)(sites + r.site * a->site_stride);
    for (i64 k = 0; k < count; k += LANES)
        for (i64 strip = 0; strip < g.strips; strip++)
            make_lists(g, x_plane(a, r.sample, k / LANES), strip, 0, lesser(LANES, count - k), lists + (strip * count + k) * g.capacity, spare);
}

/* A panel is one vector wide. Its results are each sample's padded dx. */
static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *results, prefetch_queue *later) {
    const geometry g = geometry_of(a, a->height, a->width);
    const i64 filter_count = a->channels, pixels = (a->height + TAPS - 1) * g.padded_width;
    const vf poison = nan_unless_finite(filters, TAPS * TAPS * filter_count, 1);
    for (i64 sample = 0; sample < count; sample++, results += pixels) {
        const entry *list = (const entry *)(sites + sample * a->site_stride);
        for (i64 i = 0; i < pixels; i++) results[i] = poison;
        for (i64 strip = 0; strip < g.strips; strip++)
            for (i64 k = 0; k < filter_count; k++, list += g.capacity)
                EACH_PASS {
                    reg w[TAPS][TAPS];
                    EACH_TAP w[r][s] = filters[(r * TAPS + s) * filter_count + k];
                    EACH_ENTRY(list) {
                        vf value = splat(e->value), *dx[TAPS];
                        find_window(results + 2 * strip * g.strip_rows * g.padded_width, e, g.padded_width, top, dx);
                        EACH_TAP dx[r][s] += value * w[r][s];
                    }
                }
    }
    return 0;
}

static void finish_sites(const conv_args *a, const finisher *f, run r, vf *results, i64 count, vf *spare) {
    const i64 height = a->height + TAPS - 1, width = a->width + TAPS - 1;
    const image padded = {results + r.site * height * width, 0, height, width};
    for (i64 row = 0, rows; row < a->out_height; row += rows) {
        rows = lesser(a->out_height - row, ceil_div(WORTHWHILE_RUN, a->out_width));
        for (i64 i = 0; i < rows; i++) copy_padded(padded, row + i + a->top, a->left, a->out_width, spare + i * a->out_width);
        f->finish(f, r.sample, row, rows, spare);
    }
}

static void pack_filters(const conv_args *a, const vf *g, i64 count, i64 vectors, vf *to) {
    for (i64 c = 0; c < count; c++)
        for (i64 tap = 0; tap < TAPS * TAPS; tap++) to[tap * a->channels + c] = *g++;
}

const method the_method = {gather, 0, multiply_panel, finish_sites, pack_filters, 0};

/* The weight gradient. A task owns some of the filters (`panel_parts`) and some of the samples
 * (`band_parts`). The sums are [part of the samples][block of channels][filter][tap]. */

static void add_strip(geometry g, const entry *list, i64 filters, const vf *x, vf poison, vf *dw) {
    for (i64 k = 0; k < filters; k++, list += g.capacity, dw += TAPS * TAPS)
        EACH_PASS {
            reg sum[TAPS][TAPS];
            EACH_TAP sum[r][s] = poison, __builtin_prefetch(dw + r * TAPS + s, 1);
            EACH_ENTRY(list) {
                vf value = splat(e->value), *window[TAPS];
                find_window(x, e, g.padded_width, top, window);
                EACH_TAP sum[r][s] += (reg)value * (reg)window[r][s];
            }
            EACH_TAP dw[r * TAPS + s] += sum[r][s];
        }
}

void weight_gradient(const conv_args *a) {
    const geometry g = geometry_of(a, a->out_height, a->out_width);
    const i64 blocks = ceil_div(a->channels, LANES), part_vectors = blocks * a->filters * TAPS * TAPS;
#pragma omp parallel
    {
        entry *lists = (entry *)((vf *)a->workspace + omp_get_thread_num() * a->workspace_vectors);
        vf *spare = (vf *)lists + a->spare_at;
#pragma omp for schedule(static)
        for (i64 task = 0; task < a->band_parts * a->panel_parts; task++) {
            const i64 part = task / a->panel_parts, first = share(a->filters, task % a->panel_parts, a->panel_parts);
            const i64 filters = share(a->filters, task % a->panel_parts + 1, a->panel_parts) - first;
            vf *dw = (vf *)a->partial + part * part_vectors + first * TAPS * TAPS;
            for (i64 b = 0; b < blocks; b++) __builtin_memset(dw + b * a->filters * TAPS * TAPS, 0, filters * TAPS * TAPS * sizeof(vf));

            for (i64 sample = share(a->samples, part, a->band_parts); sample < share(a->samples, part + 1, a->band_parts); sample++)
                for (i64 strip = 0; strip < g.strips; strip++) {
                    for (i64 k = first, lanes; k < first + filters; k += lanes) {
                        lanes = lesser(LANES - k % LANES, first + filters - k);
                        make_lists(g, y_plane(a, sample, k / LANES), strip, k % LANES, lanes, lists + (k - first) * g.capacity, spare);
                    }
                    const i64 top = 2 * strip * g.strip_rows, rows = lesser(2 * g.strip_rows, a->out_height - top) + TAPS - 1;
                    for (i64 b = 0; b < blocks; b++) {
                        for (i64 row = 0; row < rows; row++)
                            copy_padded(x_plane(a, sample, b), top + row - a->top, -a->left, g.padded_width, spare + row * g.padded_width);
                        const vf poison = nan_unless_finite(spare, rows * g.padded_width, 1);
                        add_strip(g, lists, filters, spare, poison, dw + b * a->filters * TAPS * TAPS);
                    }
                }
        }
#pragma omp for schedule(static)
        for (i64 task = 0; task < a->filters * blocks; task++) {
            const i64 k = task / blocks, c = task % blocks * LANES;
            vf *sums = (vf *)a->partial + (task % blocks * a->filters + k) * TAPS * TAPS;
            for (i64 tap = 0; tap < TAPS * TAPS; tap++) {
                EACH_PAIR(a->band_parts) sums[to * part_vectors + tap] += sums[from * part_vectors + tap];
                const vf total = sums[tap];
                for (i64 lane = 0; lane < lesser(LANES, a->channels - c); lane++)
                    a->w[(k * a->channels + c + lane) * TAPS * TAPS + tap] = total[lane];
            }
        }
    }
}
