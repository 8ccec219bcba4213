/* The weight gradient of a convolution that was followed by 2x2 max pooling (see conv.h).
 *
 * As in conv_sparse.c, only the values of dy that are not zero are multiplied. A vector holds channels of
 * x, and each value costs one FMA for each of TAPS x TAPS taps, in *passes* of PASS_TAPS:
 *
 *     dw[filter][tap] += dy[filter][pixel] * x[pixel + tap]     with the sums in registers
 *
 * A band is `band_rows` rows of pooling windows, and its part of x, with the padding, is a *strip*. A unit
 * is as many bands as have room for their strips in L1, for one block of channels. Its dy is first turned
 * into one list for each filter.
 *
 * The workspace has the strips, and at `results_at` room for `site_stride` entries of the lists.
 * A task owns some of the filters (`panel_parts`) and some of the bands (`band_parts`). The sums are
 * [part of the bands][block of channels][filter][tap].
 */
#include "bit_masks.h"
#include "conv_parts.h"

#define BLOCKS ceil_div(a->channels, LANES)
#define STRIP_WIDTH (a->out_width + TAPS - 1)
#define STRIP_VECTORS ((2 * a->band_rows + TAPS - 1) * STRIP_WIDTH)

/* Defines `t`, each tap of the pass that begins at tap `first`. */
#define EACH_TAP UNROLL for (int t = 0; t < PASS_TAPS; t++) if (first + t < TAPS * TAPS)

/* The lists follow one another. Each is padded with zeros to whole *quads* of entries. Loads are what
 * limits this kernel, and one load fetches a quad's places and another its values. */
typedef struct {
    int *ends;              /* [filter] */
    unsigned short *places; /* in bytes, from the corner of the first strip */
    float *values;
} lists;

/* The entries of LANES windows for LANES filters, zeros included. */
typedef struct { vf places[LANES], values[LANES]; } square;

INLINE void splat_quad(const float *x, reg to[4]) {
#if LANES == 8
    reg quad = {x[0], x[1], x[2], x[3], x[0], x[1], x[2], x[3]};
    __asm__("" : "+x"(quad)); /* or the shuffles become loads again */
    to[0] = SHUFFLE(quad, quad, 0, 0, 0, 0, 4, 4, 4, 4), to[1] = SHUFFLE(quad, quad, 1, 1, 1, 1, 5, 5, 5, 5);
    to[2] = SHUFFLE(quad, quad, 2, 2, 2, 2, 6, 6, 6, 6), to[3] = SHUFFLE(quad, quad, 3, 3, 3, 3, 7, 7, 7, 7);
#else
    UNROLL for (int i = 0; i < 4; i++) to[i] = splat(x[i]);
#endif
}

/* Defines `strip`, which counts the unit's bands, and each one's `sample`, first `row` and `rows` of dy. */
#define EACH_BAND                                                                                                  \
    for (i64 strip = 0, sample = u.first / a->bands, row = u.first % a->bands * 2 * a->band_rows, rows;             \
         rows = lesser(2 * a->band_rows, a->out_height - row), strip < u.end - u.first;                            \
         strip++, row += rows, sample += row == a->out_height, row *= row < a->out_height)

/* For one block of filters. Each vector is one filter's. Returns the end of the squares. */
static square *find_entries(const conv_args *restrict a, unit u, i64 block, square *to) {
    const int width = STRIP_WIDTH * sizeof(vf), step = sizeof(vf);
    unsigned long long n = 0;
    EACH_BAND {
        const image dy = y_plane(a, sample, block);
        for (i64 line = 0, at = row * dy.width / 4; line < rows; line += 2)
            for (i64 column = 0; column < dy.width; column += 2, at++, n++) {
                const vi cell = load_bytes(dy.index + at * LANES);
                const int corner = (strip * STRIP_VECTORS + column) * step + line * width;
                to[n / LANES].places[n % LANES] = (vf)(corner + ((cell > 1) & width) + (cell & 1) * step);
                to[n / LANES].values[n % LANES] = dy.data[at];
            }
    }
    for (; n % LANES; n++) to[n / LANES].values[n % LANES] = (vf){0};
    for (; n; n -= LANES, to++) transpose(to->places), transpose(to->values);
    return to;
}

NOINLINE void make_lists(const conv_args *restrict a, unit u, i64 first, i64 end, lists l, square *spare) {
    const square *last = 0;
    for (i64 k = first, n = 0; k < end; k++) {
        const i64 lane = k % LANES;
        if (k == first || !lane) last = find_entries(a, u, k / LANES, spare);
        for (const square *s = spare; s != last; s++) {
            const mask kept = nonzero_lanes(s->values[lane]);
            *(vs *)(l.places + n) = __builtin_convertvector((vi)compress(s->places[lane], kept, a->lane_orders), vs);
            store(l.values + n, compress(s->values[lane], kept, a->lane_orders));
            n += __builtin_popcountll(kept);
        }
        *(vs *)(l.places + n) = (vs){0}, store(l.values + n, (vf){0});
        l.ends[k - first] = n = (n + 3) & -4;
    }
}

/* 0 * NaN is NaN. So the sums start from the result, which is NaN where x is not finite, and elsewhere 0. */
static vf fill_strips(const conv_args *restrict a, unit u, i64 block, vf *strips) {
    vi poison = {0};
    EACH_BAND {
        const image x = x_plane(a, sample, block);
        vf *to = strips + strip * STRIP_VECTORS;
        for (i64 line = row - a->top; line < row - a->top + rows + TAPS - 1; line++)
            for (i64 column = -a->left, inside = line >= 0 && line < x.height ? x.width : 0; column < STRIP_WIDTH - a->left; column++) {
                const vf pixel = *to++ = column >= 0 && column < inside ? x.data[line * x.width + column] : (vf){0};
                poison |= (vi)(pixel - pixel);
            }
    }
    return (vf)poison;
}

NOINLINE void add_unit(const conv_args *a, lists l, i64 filters, const vf *strips, const vf *poison, vf *dw, prefetch_queue *later) {
    const i64 width = STRIP_WIDTH, pace = a->prefetch;
    for (i64 k = 0, begin = 0; k < filters; begin = l.ends[k++], dw += TAPS * TAPS) {
        fetch_some(later, pace);
        UNROLL for (int first = 0; first < TAPS * TAPS; first += PASS_TAPS) {
            reg sum[PASS_TAPS], values[4];
            const char *corner = (const char *)(strips + first / TAPS * width);
            OPAQUE(corner);
            EACH_TAP sum[t] = *poison, __builtin_prefetch(dw + first + t, 1);
            for (i64 n = begin, end = l.ends[k]; n != end; n += 4) {
                unsigned long long places;
                __builtin_memcpy(&places, l.places + n, sizeof places);
                splat_quad(l.values + n, values);
                UNROLL for (int i = 0; i < 4; i++, places >>= 16) {
                    const vf *row = (const vf *)(corner + (unsigned short)places);
                    EACH_TAP {
                        const int column = (first + t) % TAPS;
                        if (t && !column) row += width;
                        if (!t || !column) OPAQUE(row);
                        sum[t] += values[i] * (reg)row[column];
                    }
                }
            }
            EACH_TAP dw[first + t] += sum[t];
        }
    }
}

/* Queue the next block of x, or after the last one the next unit's dy and its first block. */
static void look_ahead(prefetch_queue *l, const conv_args *a, unit u, i64 block, i64 first, i64 end) {
    clear_queue(l);
    if (block + 1 < BLOCKS) EACH_RUN(u.first, u.end) will_touch(l, a->x, x_patch(a, r, (panel){block + 1, 1}, 0));
    else EACH_RUN(u.end, u.next_end) {
        will_touch(l, a->x, x_patch(a, r, (panel){0, 1}, 0));
        will_touch(l, a->y, y_patch(a, r, (panel){first / LANES, ceil_div(end, LANES) - first / LANES}, 0));
    }
}

void weight_gradient(const conv_args *a) {
    const i64 block_vectors = a->filters * TAPS * TAPS, part_vectors = BLOCKS * block_vectors;
#pragma omp parallel
    {
        vf *strips = own_workspace(a);
        float *values = (float *)(strips + a->results_at);
        int *ends = (int *)(values + a->site_stride);
        const lists l = {ends, (unsigned short *)(ends + a->filters), values};
        prefetch_queue later;
#pragma omp for schedule(static) collapse(2)
        for (i64 part = 0; part < a->band_parts; part++)
            for (i64 number = 0; number < a->panel_parts; number++) {
                const i64 first = share(a->filters, number, a->panel_parts), end = share(a->filters, number + 1, a->panel_parts);
                vf *dw = (vf *)a->partial + part * part_vectors + first * TAPS * TAPS;
                for (i64 block = 0; block < BLOCKS; block++) __builtin_memset(dw + block * block_vectors, 0, (end - first) * TAPS * TAPS * sizeof(vf));
                EACH_UNIT(part) {
                    make_lists(a, u, first, end, l, (square *)strips);
                    for (i64 block = 0; block < BLOCKS; block++) {
                        const vf poison = fill_strips(a, u, block, strips);
                        look_ahead(&later, a, u, block, first, end);
                        add_unit(a, l, end - first, strips, &poison, dw + block * block_vectors, &later);
                    }
                }
            }
#pragma omp for schedule(static) collapse(2) nowait
        for (i64 k = 0; k < a->filters; k++)
            for (i64 block = 0; block < BLOCKS; block++) {
                vf *sums = (vf *)a->partial + block * block_vectors + k * TAPS * TAPS;
                EACH_PAIR(a->band_parts) for (i64 tap = 0; tap < TAPS * TAPS; tap++) sums[to * part_vectors + tap] += sums[from * part_vectors + tap];
                float *w = a->w + (k * a->channels + block * LANES) * TAPS * TAPS;
                for (i64 lane = 0; lane < lesser(LANES, a->channels - block * LANES); lane++)
                    UNROLL for (int tap = 0; tap < TAPS * TAPS; tap++) *w++ = sums[tap][lane];
            }
    }
}
