/* Winograd's convolution F(TILE x TILE, TAPS x TAPS), for stride 1 (see conv.h).
 *
 * A site is a tile of TILE x TILE outputs. With the SPAN x SPAN inputs d under it, and a filter g,
 *
 *     y  = A^T [ sum over channels of (G g G^T) * (B^T d B) ] A
 *     dg = G^T [ sum over tiles of (A dy A^T) * (B^T d B) ] G
 *
 * where * is elementwise, so each of the SPAN^2 *points* is a matrix product. winograd.py derives
 * A, B and G, and defines each one-dimensional transform as a macro from x[] to y[].
 * Along the columns a whole band is transformed at once, since neighbouring tiles overlap.
 */
#include "conv.h"

#define SPAN (TILE + TAPS - 1)
#define POINTS (SPAN * SPAN)
#define DEPTH_TAPS 1
#define SITE_VECTORS (POINTS | 1) /* odd, so that sites do not fall on the same cache sets */

INLINE void spread_filter(const conv_args *a, const vf *g, vf *to, i64 stride) {
    vf half[SPAN][TAPS];
    for (int j = 0; j < TAPS; j++) {
        vf x[TAPS], y[SPAN];
        UNROLL for (int i = 0; i < TAPS; i++) x[i] = g[a->transposed ? TAPS * TAPS - 1 - (i * TAPS + j) : i * TAPS + j];
        TRANSFORM_FILTER
        UNROLL for (int i = 0; i < SPAN; i++) half[i][j] = y[i];
    }
    for (int i = 0; i < SPAN; i++) {
        vf *x = half[i], y[SPAN];
        TRANSFORM_FILTER
        UNROLL for (int j = 0; j < SPAN; j++) to[(i * SPAN + j) * stride] = y[j];
    }
}

INLINE void collect_filter(const conv_args *a, const vf *from, i64 stride, vf *g) {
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

/* Transform the `tiles` windows of `size` x `size` pixels whose first corner is (top, left).
 * `size` is SPAN for x and TILE for dy. The strides of `to` are in floats. */
INLINE void transform_band(const int size, image plane, i64 top, i64 left, i64 tiles, float *to, i64 site_stride,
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
            vf x[SPAN], y[SPAN];
            UNROLL for (int j = 0; j < size; j++) x[j] = half[tile * TILE + j][i];
            if (size == SPAN) TRANSFORM_INPUT else TRANSFORM_OUTPUT_GRADIENT
            UNROLL for (int j = 0; j < SPAN; j++) store(to + tile * site_stride + (i * SPAN + j) * point_stride, y[j]);
        }
}

static void gather(const conv_args *a, run r, i64 first, i64 count, float *sites, vf *spare) {
    for (i64 c = 0; c < count; c += LANES) {
        const image plane = x_plane(a, r.sample, (first + c) / LANES);
        for (i64 band = 0; band < r.bands; band++)
            transform_band(SPAN, plane, (r.band + band) * TILE - a->top, -a->left, a->band_sites,
                           sites + (r.site + band * a->band_sites) * a->site_stride + c, a->site_stride, a->point_stride, spare);
    }
}

static void gather_gradient(const conv_args *a, run r, i64 block, vf *to, i64 stride, i64 point_stride, vf *spare) {
    const image plane = y_plane(a, r.sample, block);
    for (i64 band = 0; band < r.bands; band++)
        transform_band(TILE, plane, (r.band + band) * TILE, 0, a->band_sites, (float *)(to + band * a->band_sites * stride),
                       stride * LANES, point_stride * LANES, spare);
}

/* The products are [vector][site][point]. Returns the distance from one vector's to the next's. */
static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *products) {
    const i64 vector_stride = count * SITE_VECTORS | 1;
    for (i64 point = 0; point < POINTS; point++)
        multiply_in_steps(a, (product){
            .a = sites + point * a->point_stride, .a_row_stride = a->site_stride, .a_depth_stride = 1,
            .b = filters + point * a->channels * vectors,
            .c = products + point, .c_row_stride = SITE_VECTORS, .c_vector_stride = vector_stride,
            .rows = count, .depth = a->channels, .vectors = vectors});
    return vector_stride;
}

/* Bands are collected until they make a run that is worth the epilogue's set-up. */
static void finish_sites(const conv_args *a, const epilogue *e, run r, const vf *products, i64 count, vf *spare) {
    const i64 tiles = a->band_sites, width = a->out_width;
    vf(*half)[SPAN] = (vf(*)[SPAN])spare; /* [column][point down] */
    vf *raw = spare + tiles * TILE * SPAN;
    const vf *from = products + r.site * SITE_VECTORS;
    for (i64 band = r.band, first_row = band * TILE; band < r.band + r.bands; band++) {
        for (i64 tile = 0; tile < tiles; tile++, from += SITE_VECTORS)
            for (int i = 0; i < SPAN; i++) {
                const vf *x = from + i * SPAN;
                vf y[TILE];
                TRANSFORM_OUTPUT
                UNROLL for (int j = 0; j < TILE; j++) half[tile * TILE + j][i] = y[j];
            }
        vf *to = raw + (band * TILE - first_row) * width;
        for (i64 column = 0; column < width; column++) {
            const vf *x = half[column];
            vf y[TILE];
            TRANSFORM_OUTPUT
            UNROLL for (int i = 0; i < TILE; i++) to[i * width + column] = y[i];
        }
        const i64 rows = lesser((band + 1) * TILE, a->out_height) - first_row;
        if (rows * width >= WORTHWHILE_RUN || band + 1 == r.band + r.bands) {
            finish(a, e, r.sample, first_row, rows, raw);
            first_row += rows;
        }
    }
}

#include "conv_loops.h"
