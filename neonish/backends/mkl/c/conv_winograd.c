/* Winograd's convolution F(TILE x TILE, TAPS x TAPS), for stride 1 (see conv.h).
 *
 * A site is a tile of TILE x TILE outputs. With the SPAN x SPAN inputs d under it, and a filter g,
 *
 *     y  = A^T [ sum over channels of (G g G^T) * (B^T d B) ] A
 *     dg = G^T [ sum over tiles of (A dy A^T) * (B^T d B) ] G
 *
 * where * is elementwise, so each of the SPAN^2 *points* is a matrix product. winograd.py derives
 * A, B and G, and defines each one-dimensional transform as a macro from x[] to y[].
 * Down the columns a whole line of tiles is transformed at once, since neighbours overlap.
 *
 * The input gradient is a convolution of dy with the flipped filters, on tiles of dx. With
 * OVERLAP_ADD it is the transpose of the forward algorithm instead, on tiles of dy:
 *
 *     dd = B [ sum over filters of (G g G^T) * (A dy A^T) ] B^T
 *
 * That takes fewer tiles where dy is the smaller image. The dd overlap, so a band is a whole sample.
 */
#include "conv.h"

#define SPAN (TILE + TAPS - 1)
#define POINTS (SPAN * SPAN)
#define SITE_VECTORS (POINTS | 1) /* odd, so that sites do not fall on the same cache sets */

/* One row of points after the other, so that few streams of memory are written at a time. */
static void spread_filters(const conv_args *a, const vf *g, i64 count, i64 vectors, vf *to) {
    const i64 filters = count * vectors, stride = a->channels * vectors, flip = a->transposed && !OVERLAP_ADD;
    vf half[SPAN][filters | 1][TAPS] __attribute__((aligned(64)));
    for (i64 c = 0; c < count; c++)
        for (i64 v = 0; v < vectors; v++) {
            const vf *corner = g + (c * TAPS * TAPS + flip * (TAPS * TAPS - 1)) * vectors + v;
            for (i64 j = 0, step = flip ? -vectors : vectors; j < TAPS; j++) {
                vf x[TAPS], y[SPAN];
                UNROLL for (int i = 0; i < TAPS; i++) x[i] = corner[(i * TAPS + j) * step];
                TRANSFORM_FILTER
                UNROLL for (int i = 0; i < SPAN; i++) half[i][c * vectors + v][j] = y[i];
            }
        }
    for (int i = 0; i < SPAN; i++)
        for (i64 f = 0; f < filters; f++) {
            vf *x = half[i][f], y[SPAN];
            TRANSFORM_FILTER
            UNROLL for (int j = 0; j < SPAN; j++) {
                __builtin_prefetch(to + (i * SPAN + j) * stride + f + 4, 1);
                to[(i * SPAN + j) * stride + f] = y[j];
            }
        }
}

INLINE void collect_filter(const vf *from, i64 stride, vf *g) {
    vf half[TAPS][SPAN];
    for (int j = 0; j < SPAN; j++) {
        vf x[SPAN], y[TAPS];
        UNROLL for (int i = 0; i < SPAN; i++) x[i] = from[(i * SPAN + j) * stride];
        TRANSFORM_FILTER_GRADIENT
        UNROLL for (int i = 0; i < TAPS; i++) half[i][j] = y[i];
    }
    for (int i = 0; i < TAPS; i++) {
        vf *x = half[i], *y = g + i * TAPS;
        TRANSFORM_FILTER_GRADIENT
    }
}

static void collect_filters(const conv_args *a, vf *g, i64 channels, const vf *from, i64 stride, i64 step) {
    for (i64 c = 0; c < channels; c++) collect_filter(from + c * step, stride, g + c * TAPS * TAPS);
}

/* Transform the `tiles` windows of `size` x `size` pixels whose first corner is (top, left).
 * `size` is SPAN for x and TILE for dy. The strides of `to` are in floats. */
INLINE void transform_line(const int size, image plane, i64 top, i64 left, i64 tiles, float *to, i64 site_stride,
                           i64 point_stride, vf *spare) {
    const i64 columns = (tiles - 1) * TILE + size;
    const i64 begin = lesser(columns, greater(0, -left)), end = greater(begin, lesser(columns, plane.width - left));
    vf(*half)[SPAN] = (vf(*)[SPAN])spare; /* [column][point down] */
    const vf *rows[SPAN];
    UNROLL for (int i = 0; i < size; i++) rows[i] = row_of(plane, top + i, spare + columns * SPAN + i * plane.width);

    for (i64 column = 0; column < columns; column++) {
        vf x[SPAN], y[SPAN] = {0};
        if (column >= begin && column < end) {
            UNROLL for (int i = 0; i < size; i++) x[i] = rows[i][left + column];
            if (size == SPAN) TRANSFORM_INPUT else TRANSFORM_OUTPUT_GRADIENT
        }
        UNROLL for (int i = 0; i < SPAN; i++) half[column][i] = y[i];
    }
    for (int i = 0; i < SPAN; i++)
        for (i64 tile = 0; tile < tiles; tile++) {
            vf x[SPAN], y[SPAN]; /* strided stores would wait for their lines one after the other */
            UNROLL for (int j = 0; j < SPAN; j++) __builtin_prefetch(to + (tile + 1) * site_stride + (i * SPAN + j) * point_stride, 1);
            UNROLL for (int j = 0; j < size; j++) x[j] = half[tile * TILE + j][i];
            if (size == SPAN) TRANSFORM_INPUT else TRANSFORM_OUTPUT_GRADIENT
            UNROLL for (int j = 0; j < SPAN; j++) store(to + tile * site_stride + (i * SPAN + j) * point_stride, y[j]);
        }
}

/* Defines `line`, each line of tiles in a run, and `site`, its first site counted from the run's. */
#define LINE_TILES (a->band_sites / a->band_rows)
#define EACH_LINE(r)                                                                                      \
    for (i64 line = r.band * a->band_rows, site = 0, tiles = LINE_TILES; line < (r.band + r.bands) * a->band_rows; \
         line++, site += tiles)

NOINLINE void transform_gradient_line(image plane, i64 line, i64 tiles, float *to, i64 site_stride, i64 point_stride, vf *spare) {
    transform_line(TILE, plane, line * TILE, 0, tiles, to, site_stride, point_stride, spare);
}

static void gather(const conv_args *a, run r, i64 first, i64 count, float *sites, vf *spare) {
    for (i64 c = 0; c < count; c += LANES) {
        const image plane = x_plane(a, r.sample, (first + c) / LANES);
        EACH_LINE(r) {
            float *to = sites + (r.site + site) * a->site_stride + c;
            if (OVERLAP_ADD) transform_gradient_line(plane, line, tiles, to, a->site_stride, a->point_stride, spare);
            else transform_line(SPAN, plane, line * TILE - a->top, -a->left, tiles, to, a->site_stride, a->point_stride, spare);
        }
    }
}

static void gather_gradient(const conv_args *a, run r, i64 block, vf *to, i64 stride, i64 point_stride, vf *spare) {
    const image plane = y_plane(a, r.sample, block);
    EACH_LINE(r)
        transform_gradient_line(plane, line, tiles, (float *)(to + site * stride), stride * LANES, point_stride * LANES, spare);
}

/* The products are [vector][site][point]. Returns the distance from one vector's to the next's. */
static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *products, lookahead *later) {
    const i64 vector_stride = count * SITE_VECTORS | 1;
    for (i64 point = 0; point < POINTS; point++)
        multiply_in_steps(a->multiply, (product){
            .a = sites + point * a->point_stride, .a_row_stride = a->site_stride, .a_depth_stride = 1,
            .b = filters + point * a->channels * vectors,
            .c = products + point, .c_row_stride = SITE_VECTORS, .c_vector_stride = vector_stride,
            .rows = count, .depth = a->channels, .vectors = vectors, .later = later}, a->prefetch);
    return vector_stride;
}

#if OVERLAP_ADD

static void finish_sites(const conv_args *a, const finisher *f, run r, vf *products, i64 count, vf *spare) {
    const i64 height = a->out_height, width = a->out_width, columns = (LINE_TILES - 1) * TILE + SPAN;
    vf(*half)[SPAN] = (vf(*)[SPAN])spare; /* [column][point down] */
    vf *raw = spare + columns * SPAN;
    const vf *from = products + r.site * SITE_VECTORS;
    for (i64 i = 0; i < height * width; i++) raw[i] = (vf){0};
    EACH_LINE(r) { /* a run is one sample */
        for (i64 tile = 0; tile < tiles; tile++, from += SITE_VECTORS)
            for (int i = 0; i < SPAN; i++) {
                const vf *x = from + i * SPAN;
                vf y[SPAN];
                TRANSFORM_INPUT_GRADIENT
                UNROLL for (int j = 0; j < SPAN; j++) {
                    if (j < TAPS - 1 && tile) y[j] += half[tile * TILE + j][i];
                    half[tile * TILE + j][i] = y[j];
                }
            }
        const i64 top = line * TILE - a->top;
        for (i64 column = 0; column < lesser(width, columns - a->left); column++) {
            const vf *x = half[a->left + column];
            vf y[SPAN];
            TRANSFORM_INPUT_GRADIENT
            UNROLL for (int i = 0; i < SPAN; i++)
                if (top + i >= 0 && top + i < height) raw[(top + i) * width + column] += y[i];
        }
    }
    f->finish(f, r.sample, 0, height, raw);
}

#else

/* Lines are collected until they make a run that is worth the epilogue's set-up. */
static void finish_sites(const conv_args *a, const finisher *f, run r, vf *products, i64 count, vf *spare) {
    const i64 width = a->out_width;
    vf(*half)[SPAN] = (vf(*)[SPAN])spare; /* [column][point down] */
    vf *raw = spare + LINE_TILES * TILE * SPAN;
    const vf *from = products + r.site * SITE_VECTORS;
    i64 first_row = r.band * a->band_rows * TILE;
    EACH_LINE(r) {
        for (i64 tile = 0; tile < tiles; tile++, from += SITE_VECTORS)
            for (int i = 0; i < SPAN; i++) {
                const vf *x = from + i * SPAN;
                vf y[TILE];
                TRANSFORM_OUTPUT
                UNROLL for (int j = 0; j < TILE; j++) half[tile * TILE + j][i] = y[j];
            }
        vf *to = raw + (line * TILE - first_row) * width;
        for (i64 column = 0; column < width; column++) {
            const vf *x = half[column];
            vf y[TILE];
            TRANSFORM_OUTPUT
            UNROLL for (int i = 0; i < TILE; i++) to[i * width + column] = y[i];
        }
        const i64 rows = lesser((line + 1) * TILE, a->out_height) - first_row;
        const int ends_band = (line + 1) % a->band_rows == 0, ends_run = site + tiles == r.bands * a->band_sites;
        if (ends_band && (rows * width >= WORTHWHILE_RUN || ends_run)) {
            f->finish(f, r.sample, first_row, rows, raw);
            first_row += rows;
        }
    }
}

#endif

const method the_method = {gather, gather_gradient, multiply_panel, finish_sites, spread_filters, collect_filters};
