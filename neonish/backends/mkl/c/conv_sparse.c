/* The input gradient of a convolution that was followed by 2x2 max pooling, as a method of conv.c. There
 * x is dy, and the filters are transposed.
 *
 * Three quarters of dy are zeros, and after a ReLU many more, so each pixel visits only the filters whose
 * value is not. A vector holds channels of dx, and each value costs one FMA for each of TAPS x TAPS taps:
 *
 *     dx[pixel + tap] += dy[filter][pixel] * w[filter][tap]     with the sums in registers
 *
 * That saves more than Winograd's tiles do for a small filter, and needs no transforms. But each FMA loads
 * its own vector of w, so the filters are taken in chunks of up to MOST_FILTERS, which stay in L1.
 *
 * A site, and a band, is one sample: [chunk][pooling window]. A panel is one vector of channels, packed as
 * [filter][tap], and its results are each sample's padded dx.
 */
#include "bit_masks.h"
#include "conv.h"

/* A chunk's values in one pooling window, and for each of the four pixels those that belong to it. */
typedef struct {
    mask of_pixel[2][2];
    float values[MOST_FILTERS];
} window;

#define CHUNK_FILTERS (a->chunk_blocks * LANES)
#define WINDOWS (a->height * a->width / 4)
#define EACH_TAP UNROLL for (int r = 0; r < TAPS; r++) UNROLL for (int s = 0; s < TAPS; s++)

static void gather(const conv_args *restrict a, run r, i64 first, i64 count, float *sites, vf *spare) {
    window *to = (window *)(sites + r.site * a->site_stride);
    const i64 windows = WINDOWS;
    for (i64 filter = 0; filter < count; filter += CHUNK_FILTERS) {
        const image dy = x_plane(a, r.sample, filter / LANES);
        const i64 filters = lesser(CHUNK_FILTERS, count - filter);
        for (i64 i = 0; i < windows; i++, to++) {
            mask nonzero = 0, lower = 0, right = 0;
            for (i64 k = 0, at = i; k < filters; k += LANES, at += windows) {
                const vi cell = load_bytes(dy.index + at * LANES);
                nonzero |= nonzero_lanes(dy.data[at]) << k, lower |= signs_of(cell << 30) << k, right |= signs_of(cell << 31) << k;
                store(to->values + k, dy.data[at]);
            }
            UNROLL for (int cell = 0; cell < 4; cell++)
                to->of_pixel[cell / 2][cell % 2] = nonzero & (cell / 2 ? lower : ~lower) & (cell % 2 ? right : ~right);
        }
    }
}

/* The sums slide along the row with the pixel. This adds their first column, which is complete, to dx. */
INLINE void slide(reg sum[TAPS][TAPS], vf *dx, i64 padded_width) {
    UNROLL for (int r = 0; r < TAPS; r++) dx[r * padded_width] += sum[r][0];
    EACH_TAP sum[r][s] = s + 1 < TAPS ? sum[r][s + 1] : (reg){0};
}

/* The upper or the lower `width` pixels of a row of windows. A mask is loaded one pixel ahead, since the
 * loop before it mostly ends in a mispredicted branch. */
INLINE void add_row(const window *windows, i64 width, i64 lower, const vf *filters, vf *dx) {
    reg sum[TAPS][TAPS];
    EACH_TAP sum[r][s] = (reg){0};
    mask next = windows->of_pixel[lower][0];
    OPAQUE(filters);
    for (const window *w = windows; w != windows + width / 2; w++)
        UNROLL for (int right = 0; right < 2; right++) {
            mask bits = next;
            next = w[right].of_pixel[lower][!right], OPAQUE(next);
            for (; bits; bits &= bits - 1) {
                const i64 k = lowest_bit(bits);
                const reg value = splat(w->values[k]);
                const vf *filter = filters + k * TAPS * TAPS;
                OPAQUE(filter);
                EACH_TAP sum[r][s] += value * (reg)filter[r * TAPS + s];
            }
            slide(sum, dx++, width + TAPS - 1);
        }
    UNROLL for (int i = 1; i < TAPS; i++) slide(sum, dx++, width + TAPS - 1);
}

/* 0 * NaN is NaN. So dx starts as NaN in the lanes where a filter is not finite, and elsewhere as 0. */
static vf poison_of(const vf *filters, i64 count) {
    reg sum[TAPS][TAPS] = {0}, total = {0};
    for (; count--; filters += TAPS * TAPS) EACH_TAP sum[r][s] += (reg)filters[r * TAPS + s] * 0;
    EACH_TAP total += sum[r][s];
    return total;
}

static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *results, prefetch_queue *later) {
    const i64 height = a->height, width = a->width, padded_width = width + TAPS - 1, pixels = (height + TAPS - 1) * padded_width;
    const i64 panel_vectors = a->channels * TAPS * TAPS;
    const vf poison = poison_of(filters, a->channels);
    byte_range next_panel = range_of(filters + panel_vectors, panel_vectors);
    for (i64 i = 0; i < count * pixels; i++) results[i] = poison;
    for (i64 chunk = 0; chunk * CHUNK_FILTERS < a->channels; chunk++, filters += CHUNK_FILTERS * TAPS * TAPS)
        for (i64 sample = 0; sample < count; sample++) {
            const window *windows = (const window *)(sites + sample * a->site_stride) + chunk * WINDOWS;
            for (i64 row = 0; row < height; row++) {
                fetch_from(&next_panel, a->prefetch), fetch_some(later, width);
                add_row(windows + row / 2 * (width / 2), width, row % 2, filters, results + sample * pixels + row * padded_width);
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

/* `to` is one vector into its panel for each filter before these. */
static void pack_filters(const conv_args *a, const vf *g, i64 count, i64 vectors, vf *to) {
    const i64 first = (to - (vf *)a->packed) % (a->channels * TAPS * TAPS);
    __builtin_memcpy(to - first + first * TAPS * TAPS, g, count * TAPS * TAPS * sizeof(vf));
}

const method the_method = {gather, 0, multiply_panel, finish_sites, pack_filters, 0};
