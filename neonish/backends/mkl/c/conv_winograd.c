/* Winograd's convolution (see conv.h).
 *
 * Along each axis, DOWN and ACROSS, a filter has TAPS taps and either a STRIDE or a DILATION, and a site
 * is a tile of TILE outputs. With the window d of SPAN x SPAN inputs under it, and a filter g,
 *
 *     y  = A^T [ sum over channels of (G g G^T) * (B^T d B) ] A
 *     dg = G^T [ sum over tiles of (A dy A^T) * (B^T d B) ] G
 *
 * where * is elementwise, so each of the SPAN x SPAN *points* is a GEMM. winograd.py derives A, B and G,
 * and defines each one-dimensional transform as a macro from x[] to y[], such as INPUT_DOWN. Along an
 * axis with one tap, they only copy. Down the columns a whole line of tiles is transformed at once,
 * since neighbours overlap.
 *
 * The input gradient is a convolution of dy with the flipped filters, on tiles of dx. With
 * OVERLAP_ADD it is the transpose of the forward algorithm instead, on tiles of dy:
 *
 *     dd = B [ sum over filters of (G g G^T) * (A dy A^T) ] B^T
 *
 * That takes fewer tiles where dy is the smaller image, and is the only form for a stride. The dd overlap,
 * so a band is a whole sample.
 */
#include "conv.h"

#define SPAN_DOWN ((TILE_DOWN - 1) * STRIDE_DOWN + TAPS_DOWN)
#define SPAN_ACROSS ((TILE_ACROSS - 1) * STRIDE_ACROSS + TAPS_ACROSS)
#define TAPS (TAPS_DOWN * TAPS_ACROSS)
#define POINTS (SPAN_DOWN * SPAN_ACROSS)
#define POINT_VECTORS(sites) ((sites) | 1) /* odd, so that points do not fall on the same cache sets */

/* Where the `i`th pixel of a tile or of its window is, along an axis. A dilated convolution is DILATION
 * undilated ones on interleaved pixels, so DILATION tiles in a row interleave too. */
enum { TILE, WINDOW };
#define PIXEL(axis, of_window, tile, i) \
    (((tile) / DILATION_##axis * TILE_##axis * ((of_window) ? STRIDE_##axis : 1) + (i)) * DILATION_##axis + (tile) % DILATION_##axis)

/* True for a pixel of a window that an earlier window has too. */
#define OVERLAPS(axis, tile, i) ((i) < TAPS_##axis - STRIDE_##axis && (tile) >= DILATION_##axis)

/* The columns under a line of tiles, or of their windows. */
#define COLUMNS(of_window) (PIXEL(ACROSS, of_window, LINE_TILES - 1, ((of_window) ? SPAN_ACROSS : TILE_ACROSS) - 1) + 1)

/* Between the two halves of a transform, a line is a `column` for each column of pixels. */
typedef vf column[SPAN_DOWN];

/* One row of points after the other, so that few streams of memory are written at a time. */
static void pack_filters(const conv_args *a, const vf *g, i64 count, i64 vectors, vf *to) {
    const i64 filters = count * vectors, stride = a->channels * vectors, flip = a->transposed && !OVERLAP_ADD;
    vf half[SPAN_DOWN][filters | 1][TAPS_ACROSS] __attribute__((aligned(64)));
    for (i64 c = 0; c < count; c++)
        for (i64 v = 0; v < vectors; v++) {
            const vf *corner = g + (c * TAPS + flip * (TAPS - 1)) * vectors + v;
            for (i64 j = 0, step = flip ? -vectors : vectors; j < TAPS_ACROSS; j++) {
                vf x[TAPS_DOWN], y[SPAN_DOWN];
                UNROLL for (int i = 0; i < TAPS_DOWN; i++) x[i] = corner[(i * TAPS_ACROSS + j) * step];
                FILTER_DOWN
                UNROLL for (int i = 0; i < SPAN_DOWN; i++) half[i][c * vectors + v][j] = y[i];
            }
        }
    for (int i = 0; i < SPAN_DOWN; i++)
        for (i64 f = 0; f < filters; f++) {
            vf *x = half[i][f], y[SPAN_ACROSS];
            FILTER_ACROSS
            UNROLL for (int j = 0; j < SPAN_ACROSS; j++) {
                __builtin_prefetch(to + (i * SPAN_ACROSS + j) * stride + f + 4, 1);
                to[(i * SPAN_ACROSS + j) * stride + f] = y[j];
            }
        }
}

INLINE void unpack_filter(const vf *from, i64 stride, vf *g) {
    vf half[TAPS_DOWN][SPAN_ACROSS];
    for (int j = 0; j < SPAN_ACROSS; j++) {
        vf x[SPAN_DOWN], y[TAPS_DOWN];
        UNROLL for (int i = 0; i < SPAN_DOWN; i++) x[i] = from[(i * SPAN_ACROSS + j) * stride];
        FILTER_GRADIENT_DOWN
        UNROLL for (int i = 0; i < TAPS_DOWN; i++) half[i][j] = y[i];
    }
    for (int i = 0; i < TAPS_DOWN; i++) {
        vf *x = half[i], *y = g + i * TAPS_ACROSS;
        FILTER_GRADIENT_ACROSS
    }
}

static void unpack_filters(const conv_args *a, vf *g, i64 channels, const vf *from, i64 stride, i64 step) {
    for (i64 c = 0; c < channels; c++) unpack_filter(from + c * step, stride, g + c * TAPS);
}

/* Defines `line`, each line of tiles in a run, and `site`, its first site counted from the run's. */
#define LINE_TILES a->line_sites
#define EACH_LINE(r) \
    for (i64 line = r.band * a->band_rows, site = 0; line < (r.band + r.bands) * a->band_rows; line++, site += LINE_TILES)

/* Transform a line of the windows of x, or else of the tiles of dy. The strides of `to` are in floats. */
INLINE void transform_line(const int is_x, const conv_args *a, image plane, i64 line, float *to, i64 site_stride,
                           i64 point_stride, vf *spare) {
    const int height = is_x ? SPAN_DOWN : TILE_DOWN, width = is_x ? SPAN_ACROSS : TILE_ACROSS;
    const i64 top = is_x ? a->top : 0, left = is_x ? a->left : 0, tiles = LINE_TILES, columns = COLUMNS(is_x);
    const i64 begin = lesser(columns, greater(0, left)), end = greater(begin, lesser(columns, plane.width + left));
    column *half = (column *)spare;
    const vf *rows[SPAN_DOWN];
    UNROLL for (int i = 0; i < height; i++)
        rows[i] = row_of(plane, PIXEL(DOWN, is_x, line, i) - top, half[columns] + i * plane.width);

    for (i64 j = 0; j < begin + columns - end; j++) /* the padding on both sides */
        UNROLL for (int i = 0; i < SPAN_DOWN; i++) half[j < begin ? j : j - begin + end][i] = (vf){0};
    for (i64 j = begin; j < end; j++) {
        vf x[SPAN_DOWN], y[SPAN_DOWN];
        UNROLL for (int i = 0; i < height; i++) x[i] = rows[i][j - left];
        if (is_x) INPUT_DOWN else OUTPUT_GRADIENT_DOWN
        UNROLL for (int i = 0; i < SPAN_DOWN; i++) half[j][i] = y[i];
    }
    for (i64 tile = 0; tile < tiles; tile++) {
        float *at = to + tile * site_stride;
        for (int i = 0; i < SPAN_DOWN; i++) {
            vf x[SPAN_ACROSS], y[SPAN_ACROSS];
            UNROLL for (int j = 0; j < width; j++) x[j] = half[PIXEL(ACROSS, is_x, tile, j)][i];
            if (is_x) INPUT_ACROSS else OUTPUT_GRADIENT_ACROSS
            UNROLL for (int j = 0; j < SPAN_ACROSS; j++, at += point_stride) OPAQUE(at), store(at, y[j]);
        }
    }
}

NOINLINE void transform_gradient_line(const conv_args *a, image plane, i64 line, float *to, i64 site_stride, i64 point_stride, vf *spare) {
    transform_line(0, a, plane, line, to, site_stride, point_stride, spare);
}

/* The blocks that share a cache line of the sites are taken one just after the other. */
static void gather(const conv_args *a, run r, i64 first, i64 count, float *sites, vf *spare) {
    const i64 together = LINE_BYTES / sizeof(float);
    for (i64 start = 0; start < count; start += together)
        EACH_LINE(r)
            for (i64 c = start; c < lesser(count, start + together); c += LANES) {
                const image plane = x_plane(a, r.sample, (first + c) / LANES);
                float *to = sites + (r.site + site) * a->site_stride + c;
                if (OVERLAP_ADD) transform_gradient_line(a, plane, line, to, a->site_stride, a->point_stride, spare);
                else transform_line(1, a, plane, line, to, a->site_stride, a->point_stride, spare);
            }
}

static void gather_gradient(const conv_args *a, run r, i64 block, vf *to, i64 stride, i64 point_stride, vf *spare) {
    const image plane = y_plane(a, r.sample, block);
    EACH_LINE(r) transform_gradient_line(a, plane, line, (float *)(to + site * stride), stride * LANES, point_stride * LANES, spare);
}

/* The results are [vector][point][site]. Returns the stride of the first of those axes. */
static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *results, prefetch_queue *later) {
    const i64 vector_stride = POINTS * POINT_VECTORS(count) | 1;
    multiply_in_steps(a->multiply, (gemm){
        .a = sites, .a_row_stride = a->site_stride, .a_depth_stride = 1, .a_step = a->point_stride,
        .b = filters, .b_step = a->channels * vectors,
        .c = results, .c_row_stride = 1, .c_vector_stride = vector_stride, .c_step = POINT_VECTORS(count),
        .rows = count, .depth = a->channels, .vectors = vectors, .repeats = POINTS - 1, .accumulate = a->accumulate, .later = later}, a->prefetch);
    return vector_stride;
}

/* The first half of the inverse transform of a line, whose first tile's results are at `from`. */
INLINE void transform_across(const conv_args *a, const finisher *f, const vf *from, i64 point_stride, column *half) {
    for (i64 tile = 0, tiles = LINE_TILES; tile < tiles; tile++, from++) {
        fetch_some(f->later, POINTS / 8);
        for (int i = 0; i < SPAN_DOWN; i++) {
            vf x[SPAN_ACROSS], y[SPAN_ACROSS];
            UNROLL for (int j = 0; j < SPAN_ACROSS; j++) x[j] = from[(i * SPAN_ACROSS + j) * point_stride];
            if (OVERLAP_ADD) INPUT_GRADIENT_ACROSS else OUTPUT_ACROSS
            UNROLL for (int j = 0; j < (OVERLAP_ADD ? SPAN_ACROSS : TILE_ACROSS); j++) {
                vf *to = &half[PIXEL(ACROSS, OVERLAP_ADD, tile, j)][i];
                if (OVERLAP_ADD && OVERLAPS(ACROSS, tile, j)) y[j] += *to;
                *to = y[j];
            }
        }
    }
}

#if OVERLAP_ADD

/* A run is one sample. Rows of the padding go to a row after the image. */
static void finish_sites(const conv_args *a, const finisher *f, run r, vf *results, i64 count, vf *spare) {
    const i64 height = a->out_height, width = a->out_width, columns = lesser(width, COLUMNS(WINDOW) - a->left);
    column *half = (column *)spare;
    vf *raw = half[COLUMNS(WINDOW)];
    if (columns < width || PIXEL(DOWN, WINDOW, a->band_rows - 1, SPAN_DOWN - 1) - a->top < height - 1) /* pixels outside all windows */
        __builtin_memset(raw, 0, height * width * sizeof(vf));
    EACH_LINE(r) {
        transform_across(a, f, results + r.site + site, POINT_VECTORS(count), half);
        vf *rows[SPAN_DOWN];
        UNROLL for (int i = 0; i < SPAN_DOWN; i++) {
            const i64 row = PIXEL(DOWN, WINDOW, line, i) - a->top;
            rows[i] = raw + (row < 0 ? height : lesser(row, height)) * width;
        }
        for (i64 j = 0, left = a->left; j < columns; j++) {
            const vf *x = half[left + j];
            vf y[SPAN_DOWN];
            INPUT_GRADIENT_DOWN
            UNROLL for (int i = 0; i < SPAN_DOWN; i++) {
                if (OVERLAPS(DOWN, line, i)) y[i] += rows[i][j];
                rows[i][j] = y[i];
            }
        }
    }
    f->finish(f, r.sample, 0, height, raw);
}

#else

/* Lines are collected until they make a run that is worth the epilogue's set-up. */
static void finish_sites(const conv_args *a, const finisher *f, run r, vf *results, i64 count, vf *spare) {
    const i64 width = a->out_width, tiles = LINE_TILES;
    column *half = (column *)spare;
    vf *raw = half[COLUMNS(TILE)];
    i64 first_row = r.band * a->band_rows * TILE_DOWN;
    EACH_LINE(r) {
        transform_across(a, f, results + r.site + site, POINT_VECTORS(count), half);
        for (i64 j = 0; j < width; j++) {
            const vf *x = half[j];
            vf y[TILE_DOWN];
            OUTPUT_DOWN
            UNROLL for (int i = 0; i < TILE_DOWN; i++) raw[(PIXEL(DOWN, TILE, line, i) - first_row) * width + j] = y[i];
        }
        const i64 rows = lesser((line + 1) * TILE_DOWN, a->out_height) - first_row;
        const int ends_band = (line + 1) % a->band_rows == 0, ends_run = site + tiles == r.bands * a->band_sites;
        if (ends_band && (rows * width >= WORTHWHILE_RUN || ends_run)) {
            f->finish(f, r.sample, first_row, rows, raw);
            first_row += rows;
        }
    }
}

#endif

const method the_method = {gather, gather_gradient, multiply_panel, finish_sites, pack_filters, unpack_filters};
