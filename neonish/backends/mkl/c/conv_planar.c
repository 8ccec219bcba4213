/* The forward pass of a first layer, as a method of conv.c. x is contiguous (NCHW), with a few channels.
 *
 * With so little depth, im2col would cost as much as the GEMM, and two-dimensional Winograd transforms
 * more. So pixels are broadcast from whole rows, and the only transform is F(2, 3) down the columns. A band
 * is two rows of y. Three rows g of a filter that lie one stride apart, a *triple*, and the four rows d
 * of x under them give
 *
 *     p = (d1 + d2) (g0 + g1 + g2) / 2        upper = p + q + (d0 - d2) g0
 *     q = (d2 - d1) (g0 - g1 + g2) / 2        lower = p - q + (d3 - d1) g2
 *
 * A *step* adds one such term to each of two rows of sums: first p and q of each triple, which the sums
 * then turn into p + q and p - q, next the triples' other terms, and last the filter's single rows.
 * FIRST_ROWS has the first row of each of the TRIPLES, and then the SINGLES. A filter has COLUMNS.
 *
 * A band is gathered as [step][channel][2] padded rows of `strip_width` floats. The filters of a panel are
 * packed as [step][column][2][channel][vector].
 */
#include "conv.h"

#define STEPS (2 * TRIPLES + SINGLES)
#define TILE_SITES (REGISTERS / 8) /* of each row, which with 3 vectors take three quarters of the registers */
#define BAND_FLOATS (STEPS * a->channels * 2 * a->strip_width)

INLINE int first_row_of(int step) { return (const int[]){FIRST_ROWS}[step < TRIPLES ? step : step - TRIPLES]; }

static void pack_filters(const conv_args *a, const vf *g, i64 count, i64 vectors, vf *to) {
    const i64 next = STRIDE_DOWN * COLUMNS * vectors, half = a->channels * vectors;
    for (int step = 0; step < STEPS; step++)
        for (int column = 0; column < COLUMNS; column++, to += 2 * half)
            for (i64 c = 0; c < count; c++)
                for (i64 v = 0; v < vectors; v++) {
                    const vf *top = g + (c * a->taps + first_row_of(step) * COLUMNS + column) * vectors + v;
                    vf *upper = to + c * vectors + v, *lower = upper + half;
                    if (step >= 2 * TRIPLES) *upper = *lower = top[0];
                    else if (step >= TRIPLES) *upper = top[0], *lower = top[2 * next];
                    else *upper = (top[0] + top[2 * next] + top[next]) / 2, *lower = (top[0] + top[2 * next] - top[next]) / 2;
                }
}

static void gather(const conv_args *restrict a, run r, i64 first, i64 count, float *sites, vf *spare) {
    const i64 width = a->strip_width, columns = lesser(a->width, width - LANES - a->left);
    const float *zeros = __builtin_memset(spare, 0, (a->width + LANES) * sizeof(float));
    float *to = __builtin_memset(sites + r.site / a->band_sites * BAND_FLOATS, 0, r.bands * BAND_FLOATS * sizeof(float));
    for (i64 band = r.band; band < r.band + r.bands; band++)
        UNROLL for (int step = 0; step < STEPS; step++)
            for (i64 c = 0; c < count; c++, to += 2 * width) {
                const float *d[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    const i64 row = (2 * band + i) * STRIDE_DOWN + first_row_of(step) - a->top;
                    d[i] = row >= 0 && row < a->height ? (float *)a->x + ((r.sample * count + c) * a->height + row) * a->width : zeros;
                }
                for (i64 i = 0; i < columns; i += LANES) {
                    const reg d0 = load(d[0] + i), d1 = load(d[1] + i), d2 = load(d[2] + i), d3 = load(d[3] + i);
                    const vi is_real = first_lanes(columns - i);
                    store(to + a->left + i, keep(is_real, step < TRIPLES ? d1 + d2 : step < 2 * TRIPLES ? d0 - d2 : d0));
                    store(to + width + a->left + i, keep(is_real, step < TRIPLES ? d2 - d1 : step < 2 * TRIPLES ? d3 - d1 : d1));
                }
            }
}

#define EACH_SUM UNROLL for (int i = 0; i < TILE_SITES; i++) UNROLL for (int v = 0; v < vectors; v++)

/* One channel's part of a step. `half` is the distance between the filters of the two rows. */
INLINE void add_terms(const int vectors, const float *x, i64 width, const vf *filters, i64 half, reg sum[2][TILE_SITES][3]) {
    UNROLL for (int column = 0; column < COLUMNS; column++)
        UNROLL for (int row = 0; row < 2; row++, filters += half) {
            reg pixels[TILE_SITES];
            OPAQUE(filters), OPAQUE(x);
            UNROLL for (int i = 0; i < TILE_SITES; i++) pixels[i] = splat(x[row * width + i * STRIDE_ACROSS + column]);
            UNROLL for (int v = 0; v < vectors; v++) {
                const reg weight = filters[v];
                UNROLL for (int i = 0; i < TILE_SITES; i++) FMA(sum[row][i][v], pixels[i], weight);
            }
        }
}

INLINE void multiply_band(const int vectors, const conv_args *restrict a, const float *band, const vf *panel, vf *y, i64 vector_stride, prefetch_queue *later) {
    const i64 half = a->channels * vectors, width = a->strip_width, sites = a->out_width;
    for (i64 left = 0; left < sites; left += TILE_SITES, y += TILE_SITES) {
        const float *x = band + left * STRIDE_ACROSS;
        const vf *filters = panel;
        reg sum[2][TILE_SITES][3];
        fetch_some(later, a->prefetch);
        EACH_SUM sum[0][i][v] = sum[1][i][v] = (reg){0};
        for (int step = 0; step < STEPS; step++, filters += (2 * COLUMNS - 1) * half) {
            if (TRIPLES && step == TRIPLES) EACH_SUM {
                const reg p = sum[0][i][v], q = sum[1][i][v];
                sum[0][i][v] = p + q, sum[1][i][v] = p - q;
            }
            const vf *end = filters + half;
            do add_terms(vectors, x, width, filters, half, sum), x += 2 * width;
            while ((filters += vectors) != end);
        }
        UNROLL for (int i = TILE_SITES - 1; i >= 0; i--) { /* a site past the end is overwritten by the last one */
            vf *to = y + lesser(i, sites - 1 - left);
            UNROLL for (int v = 0; v < vectors; v++, to += vector_stride) OPAQUE(to), to[0] = sum[0][i][v], to[sites] = sum[1][i][v];
        }
    }
}

/* The results are [vector][site]. */
static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *results, prefetch_queue *later) {
    for (i64 site = 0; site < count; site += a->band_sites, sites += BAND_FLOATS)
        UNROLL for (int n = 1; n <= 3; n++)
            if (vectors == n) multiply_band(n, a, sites, filters, results + site, count | 1, later);
    return count | 1;
}

static void finish_sites(const conv_args *a, const finisher *f, run r, vf *results, i64 count, vf *spare) {
    f->finish(f, r.sample, 2 * r.band, lesser(2 * r.bands, a->out_height - 2 * r.band), results + r.site);
}

const method the_method = {gather, 0, multiply_panel, finish_sites, pack_filters, 0};
