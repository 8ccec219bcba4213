/* Depthwise convolution, and others whose groups are so small that a vector holds several.
 *
 * A group has GROUP channels and as many filters, so each block of channels is a convolution of its
 * own, and there are no matrix products. A lane multiplies its own channel, for each filter of its
 * group in turn, and in between the sums move on by one lane within their groups:
 *
 *     for shift = GROUP - 1 down to 0:    sum = rotated(sum) + the sum over the taps of w[shift][tap] * x[tap]
 *
 * So under a shift, lane c works for the filter that is `shift` places further round in its group.
 *
 * Sites, bands and phases are those of conv_direct.c. A band's part of x is first copied, with its
 * padding, into a *strip* that stays in L1. STEP is the distance in x from one site to the next.
 */
#include "conv_epilogue.h"
#include "conv_parts.h"

#define TILE_SITES 8 /* of a line, which are summed in registers */
#define PASS_TAPS 9  /* the same for the weight gradient */

#define BLOCKS ceil_div(a->channels, LANES)

INLINE vf rotated(vf x) { return SHUFFLE(x, x, ROTATION); }

/* Filters are packed, and their gradients summed, as [block][shift][tap] vectors. */
INLINE i64 vector_at(const conv_args *a, i64 block, i64 shift, i64 tap) { return (block * GROUP + shift) * a->taps + tap; }

/* Copy one block of filters between w and that layout. */
INLINE void exchange_filters(const conv_args *a, i64 block, vf *vectors, const int into_w) {
    for (i64 shift = 0; shift < GROUP; shift++)
        for (i64 tap = 0; tap < a->taps; tap++) {
            float *lanes = (float *)(vectors + vector_at(a, block, shift, tap));
            if (!into_w) store(lanes, (vf){0});
            for (i64 c = block * LANES; c < lesser(a->channels, (block + 1) * LANES); c++, lanes++) {
                const i64 other = c / GROUP * GROUP + (c + shift) % GROUP;
                const i64 filter = a->transposed ? c * GROUP + other % GROUP : other * GROUP + c % GROUP;
                float *w = a->w + filter * a->taps + a->tap_table[3 * tap];
                if (into_w) *w = *lanes;
                else *lanes = *w;
            }
        }
}

void pack(const conv_args *a) {
#pragma omp parallel for schedule(static) if (a->channels * GROUP * a->taps >= PARALLEL_ELEMENTS)
    for (i64 block = 0; block < BLOCKS; block++) exchange_filters(a, block, a->packed, 0);
}

/* A band of one block of one sample: `lines` lines of sites, which make `rows` rows from `row` on. */
typedef struct { i64 sample, block, number, lines, row, rows; } band;

INLINE band band_at(const conv_args *a, i64 sample, i64 block, i64 number) {
    const i64 line = number * a->band_rows, lines = lesser(a->band_rows, a->lines - line), row = line * a->phases_down;
    return (band){sample, block, number, lines, row, lesser(lines * a->phases_down, a->out_height - row)};
}

/* A task is one block of channels in one part of the bands. This defines `b`, each of its bands. */
#define EACH_BAND(part, block)                                                                                       \
    EACH_RUN(share(a->samples * a->bands, part, a->band_parts), share(a->samples * a->bands, part + 1, a->band_parts)) \
        for (band b = band_at(a, r.sample, block, r.band); b.number < r.band + r.bands; b = band_at(a, r.sample, block, b.number + 1))

/* A prologue makes a whole plane when its first band is due. */
static void make_plane(const conv_args *a, band b, i64 pixels) {
    if (HAS_PROLOGUE && !b.number) run_prologue(a, (patch){(b.sample * BLOCKS + b.block) * pixels, pixels, 1, 0, pixels}, b.block);
}

static void fill_strip(const conv_args *a, band b, vf *strip, vf *spare) {
    const image plane = x_plane(a, b.sample, b.block);
    const i64 top = b.number * a->band_rows * a->stride_down - a->top;
    for (i64 row = 0; row < (b.lines - 1) * a->stride_down + a->reach_down; row++) {
        const image one = {row_of(plane, top + row, spare), 0, 1, plane.width};
        copy_padded(one, 0, -a->left, a->strip_width, strip + row * a->strip_width);
    }
}

/* One phase of a line. Whole tiles are stored, so each row overwrites the excess of the one before. */
static void convolve_line(const conv_args *a, const vf *corner, const vf *filters, i64 phase, vf *to) {
    const i64 first_tap = a->phase_starts[phase], end_tap = a->phase_starts[phase + 1];
    const i64 taps = a->taps, across = a->phases_across, *offsets = a->tap_offsets;
    for (const vf *end = to + a->out_width; to < end; corner += TILE_SITES * STEP) {
        reg sum[TILE_SITES] = {0};
        for (i64 shift = GROUP - 1; shift >= 0; shift--) {
            UNROLL for (int i = 0; i < TILE_SITES; i++) sum[i] = rotated(sum[i]);
            for (i64 tap = first_tap; tap < end_tap; tap++) {
                const vf *x = corner + offsets[tap];
                const reg w = filters[shift * taps + tap];
                OPAQUE(x);
                UNROLL for (int i = 0; i < TILE_SITES; i++) sum[i] += w * (reg)x[i * STEP];
            }
        }
        UNROLL for (int i = 0; i < TILE_SITES; i++, to += across) *to = sum[i];
    }
}

static void convolve_band(const conv_args *a, band b, const vf *strip, vf *raw) {
    const vf *filters = (const vf *)a->packed + vector_at(a, b.block, 0, 0);
    for (i64 line = 0; line < b.lines; line++, strip += a->stride_down * a->strip_width)
        for (i64 down = 0, phase = 0; down < a->phases_down; down++, raw += a->out_width)
            for (i64 across = 0; across < a->phases_across; across++) convolve_line(a, strip, filters, phase++, raw + across);
}

void convolve(const conv_args *a) {
    sums *totals = begin_sums(a, a->band_parts);
#pragma omp parallel for schedule(static) collapse(2)
    for (i64 part = 0; part < a->band_parts; part++)
        for (i64 block = 0; block < BLOCKS; block++) {
            vf *strip = (vf *)a->workspace + omp_get_thread_num() * a->workspace_vectors, *raw = strip + a->products_at;
            const epilogue e = epilogue_for(a, block, totals + part * BLOCKS);
            EACH_BAND(part, block) {
                make_plane(a, b, a->height * a->width);
                fill_strip(a, b, strip, strip + a->spare_at);
                convolve_band(a, b, strip, raw);
                finish(&e.base, b.sample, b.row, b.rows, raw);
            }
        }
    finish_sums(a, a->band_parts);
}

/* dw[k] += x[first_tap + k] * dy over a band, for the taps of one pass. Past the last tap, it is repeated. */
static void add_pass(const conv_args *a, const vf *strip, const vf *dy, i64 rows, i64 width, i64 first_tap, vf *dw) {
    reg sum[PASS_TAPS] = {0};
    const vf *x[PASS_TAPS];
    UNROLL for (int k = 0; k < PASS_TAPS; k++) x[k] = strip + a->tap_offsets[lesser(first_tap + k, a->taps - 1)];
    for (i64 row = 0; row < rows; row++)
        for (i64 at = row * a->stride_down * a->strip_width, end = at + width * STEP; at < end; at += STEP) {
            const reg gradient = *dy++;
            UNROLL for (int k = 0; k < PASS_TAPS; k++) sum[k] += gradient * (reg)x[k][at];
        }
    UNROLL for (int k = 0; k < PASS_TAPS; k++)
        if (first_tap + k < a->taps) dw[k] += sum[k];
}

/* The same for a band that is too long for one running sum, such as a whole sequence. */
static void add_long_pass(const conv_args *a, const vf *strip, const vf *dy, i64 rows, i64 first_tap, vf *dw) {
    vd total[PASS_TAPS] = {0};
    for (i64 row = 0; row < rows; row++, strip += a->stride_down * a->strip_width, dy += a->out_width)
        for (i64 left = 0; left < a->out_width; left += LONGEST_CHAIN) {
            vf part[PASS_TAPS] = {0};
            add_pass(a, strip + left * STEP, dy + left, 1, lesser(LONGEST_CHAIN, a->out_width - left), first_tap, part);
            for (int k = 0; k < PASS_TAPS; k++) total[k] += WIDEN(part[k]);
        }
    for (int k = 0; k < lesser(PASS_TAPS, a->taps - first_tap); k++) dw[k] += NARROW(total[k]);
}

/* Here it is dy that moves on from shift to shift. */
static void add_band(const conv_args *a, band b, vf *strip, vf *dw) {
    const image plane = y_plane(a, b.sample, b.block);
    const i64 width = a->out_width;
    vf *copy = strip + a->products_at;
    const vf *dy = plane.index ? copy : plane.data + b.row * width;
    make_plane(a, b, a->out_height * width);
    fill_strip(a, b, strip, strip + a->spare_at);
    for (i64 row = 0; plane.index && row < b.rows; row++) row_of(plane, b.row + row, copy + row * width);
    for (i64 shift = GROUP - 1; shift >= 0; shift--) {
        if (GROUP > 1) {
            for (i64 i = 0; i < b.rows * width; i++) copy[i] = rotated(dy[i]);
            dy = copy;
        }
        for (i64 tap = 0; tap < a->taps; tap += PASS_TAPS)
            if (b.rows * width > 2 * LONGEST_CHAIN) add_long_pass(a, strip, dy, b.rows, tap, dw + vector_at(a, 0, shift, tap));
            else add_pass(a, strip, dy, b.rows, width, tap, dw + vector_at(a, 0, shift, tap));
    }
}

void weight_gradient(const conv_args *a) {
    const i64 block_vectors = vector_at(a, 1, 0, 0), part_vectors = BLOCKS * block_vectors;
#pragma omp parallel
    {
#pragma omp for schedule(static) collapse(2)
        for (i64 part = 0; part < a->band_parts; part++)
            for (i64 block = 0; block < BLOCKS; block++) {
                vf *dw = (vf *)a->partial + part * part_vectors + block * block_vectors;
                __builtin_memset(dw, 0, block_vectors * sizeof(vf));
                EACH_BAND(part, block) add_band(a, b, (vf *)a->workspace + omp_get_thread_num() * a->workspace_vectors, dw);
            }
#pragma omp for schedule(static)
        for (i64 block = 0; block < BLOCKS; block++) {
            vf *total = (vf *)a->partial + block * block_vectors;
            EACH_PAIR(a->band_parts)
                for (i64 i = 0; i < block_vectors; i++) total[to * part_vectors + i] += total[from * part_vectors + i];
            exchange_filters(a, block, a->partial, 1);
        }
    }
}
