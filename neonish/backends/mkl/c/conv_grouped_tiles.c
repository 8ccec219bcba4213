/* The register-blocked kernels behind conv_grouped.h.
 *
 * A *segment* is a few taps that are neighbours in a row, so that each pixel of x is loaded once for all
 * of them. A phase's segments have LONG_SEGMENT or SHORT_SEGMENT taps, as `segment_taps` says. A tile
 * has TILE_LINES x TILE_SITES sites, which are STEP apart in x. ROTATION is the shuffle that rotates the
 * sums by one lane.
 */
#include "conv_grouped.h"

/* Where a tap's block of the group begins in a strip. */
#define BLOCK_OF(tap) (GROUP_BLOCKS > 1 ? table[3 * (tap) + 1] * (a->strip_vectors / GROUP_BLOCKS) : 0)

INLINE vf rotated(vf x) { return SHUFFLE(x, x, ROTATION); }

/* Defines `j`, each pixel of x under `sites` sites, and the `tap` by which site `i` sees it. */
#define EACH_PIXEL(sites) UNROLL for (int j = 0; j < ((sites) - 1) * STEP + length; j++)
#define EACH_PRODUCT(sites) UNROLL for (int i = 0, tap = j; i < (sites); i++, tap -= STEP) if (tap >= 0 && tap < length)

#define EACH_SUM UNROLL for (int line = 0; line < TILE_LINES; line++) UNROLL for (int i = 0; i < TILE_SITES; i++)

/* Neighbouring FMAs of a long segment would all wait for the same few sums, so it takes several passes. */
#define PASS_TAPS 3

INLINE void add_taps(const int length, const vf *x, i64 line_stride, const vf *filters, reg sum[TILE_LINES][TILE_SITES]) {
    reg w[PASS_TAPS];
    UNROLL for (int tap = 0; tap < PASS_TAPS; tap++) if (tap < length) w[tap] = filters[tap];
    UNROLL for (int line = 0; line < TILE_LINES; line++, x += line_stride) {
        OPAQUE(x);
        EACH_PIXEL(TILE_SITES) {
            const reg pixel = x[j];
            EACH_PRODUCT(TILE_SITES) FMA(sum[line][i], w[tap], pixel);
        }
    }
}

INLINE void convolve_phase(const int length, const conv_args *a, const vf *strip, real_rows real, const vf *filters, i64 phase, i64 lines,
                           i64 sites, vf *raw, prefetch_queue *later) {
    const i64 first_tap = a->phase_starts[phase], end_tap = a->phase_starts[phase + 1], *table = a->tap_table;
    const i64 line_stride = a->stride_down * a->strip_width, raw_stride = a->phases_down * a->out_width;
    for (i64 top = 0; top < lines; top += TILE_LINES)
        for (i64 left = 0; left < sites; left += TILE_SITES) {
            reg sum[TILE_LINES][TILE_SITES] = {0};
            fetch_some(later, a->prefetch);
            for (i64 shift = SHIFTS - 1; shift >= 0; shift--) {
                if (SHIFTS > 1) EACH_SUM sum[line][i] = rotated(sum[line][i]);
                for (i64 first = first_tap; first < end_tap; first += length) {
                    const i64 at = top * line_stride + table[3 * first + 2];
                    if (at + (TILE_LINES - 1) * line_stride < real.begin || at >= real.end) continue;
                    const vf *x = strip + BLOCK_OF(first) + at + left * STEP, *w = filters + shift * a->depth_taps + first;
                    UNROLL for (int tap = 0; tap < length; tap += PASS_TAPS)
                        add_taps(lesser(PASS_TAPS, length - tap), x + tap, line_stride, w + tap, sum);
                }
            }
            vf *to = raw + top * raw_stride + left * PHASES_ACROSS;
            EACH_SUM if (top + line < lines && left + i < sites) to[line * raw_stride + i * PHASES_ACROSS] = sum[line][i];
        }
}

static void convolve_band(const conv_args *a, const vf *strip, real_rows real, const vf *filters, i64 rows, vf *raw, prefetch_queue *later) {
    for (i64 down = 0, phase = 0; down < a->phases_down; down++)
        for (i64 across = 0; across < PHASES_ACROSS; across++, phase++) {
            const i64 lines = a->phases_down == 1 ? rows : ceil_div(rows - down, a->phases_down);
            const i64 sites = ceil_div(a->out_width - across, PHASES_ACROSS);
            vf *corner = raw + down * a->out_width + across;
            if (SHORT_SEGMENT == LONG_SEGMENT || a->segment_taps[phase] == LONG_SEGMENT)
                convolve_phase(LONG_SEGMENT, a, strip, real, filters, phase, lines, sites, corner, later);
            else convolve_phase(SHORT_SEGMENT, a, strip, real, filters, phase, lines, sites, corner, later);
        }
}

/* A short segment has several sets of sums, so that no FMA waits for the one before. */
#define SETS (LONG_SEGMENT > 5 ? 1 : LONG_SEGMENT > 3 ? 2 : LONG_SEGMENT > 2 ? 3 : 4)

#define ADD_TILE(sites)                                                         \
    EACH_PIXEL(sites) {                                                         \
        if (j % STEP == 0 && j / STEP < (sites)) gradient[j / STEP] = from[j / STEP]; \
        const reg pixel = x[j];                                                 \
        EACH_PRODUCT(sites) FMA(sum[i % SETS][tap], gradient[i], pixel);        \
    }

static void add_bands(const conv_args *a, const vf *strip, real_rows real, const vf *dy, i64 dy_stride, i64 bands, i64 rows, i64 columns, vf *dw, prefetch_queue *later) {
    enum { length = LONG_SEGMENT };
    const i64 line_stride = a->stride_down * a->strip_width, width = a->out_width, *table = a->tap_table;
    for (i64 first = 0; first < a->depth_taps; first += length) {
        reg sum[SETS][length] = {0}, gradient[TILE_SITES];
        for (i64 band = 0; band < bands; band++) {
            const vf *corner = strip + band * a->strip_vectors + BLOCK_OF(first);
            for (i64 row = 0, at = table[3 * first + 2]; row < rows && at < real.end; row++, at += line_stride) {
                if (at < real.begin) continue;
                const vf *x = corner + at, *from = dy + band * dy_stride + row * width, *end = from + columns;
                fetch_some(later, a->prefetch);
                for (; end - from >= TILE_SITES; from += TILE_SITES, x += TILE_SITES * STEP) ADD_TILE(TILE_SITES)
                for (; from != end; from++, x += STEP) ADD_TILE(1)
            }
        }
        UNROLL for (int tap = 0; tap < length; tap++) {
            UNROLL for (int set = 1; set < SETS; set++) sum[0][tap] += sum[set][tap];
            dw[first + tap] += sum[0][tap];
        }
    }
}

static void rotate(vf *x, i64 count) {
    for (i64 i = 0; i < count; i++) x[i] = rotated(x[i]);
}

const grouped_method the_method = {IS_WEIGHT_GRADIENT ? 0 : convolve_band, IS_WEIGHT_GRADIENT ? add_bands : 0, IS_WEIGHT_GRADIENT ? rotate : 0};
