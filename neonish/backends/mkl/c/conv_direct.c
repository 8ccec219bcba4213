/* Direct convolution (see conv.h): a site is one output pixel, and holds its window of x.
 *
 * With PLANAR, x is a contiguous (NCHW) image of a few channels, and the sites are stored depth first,
 * so that gathering copies rows. Otherwise x is blocked, and each site is contiguous.
 *
 * The input gradient of a strided convolution has *phases*: the pixels of dx with the same remainders by
 * the stride see the same subset of the taps. Then a site is one pixel of each phase, and each phase is
 * a GEMM of its own.
 */
#include "conv.h"

#define PHASES (a->phases_down * a->phases_across)

/* A band is one row of sites, or two if they are pooled. */
#define BAND_ROWS a->band_rows
#define ROW_SITES a->line_sites

static void pack_filters(const conv_args *a, const vf *g, i64 count, i64 vectors, vf *to) {
    for (i64 tap = 0, taps = a->taps; tap < taps; tap++, to += a->channels * vectors) {
        const vf *from = g + a->tap_table[3 * tap] * vectors;
        for (i64 c = 0; c < count; c++)
            for (i64 v = 0; v < vectors; v++) to[c * vectors + v] = from[c * taps * vectors + v];
    }
}

static void unpack_filters(const conv_args *a, vf *g, i64 channels, const vf *from, i64 stride, i64 step) {
    for (i64 tap = 0, taps = a->taps; tap < taps; tap++) {
        vf *to = g + a->tap_table[3 * tap];
        for (i64 c = 0; c < channels; c++) to[c * taps] = from[tap * stride + c * step];
    }
}

#if PLANAR

INLINE vf load_every(const int step, const float *at) {
    if (step == 1) return load(at);
    const vf first = even_lanes(load(at), load(at + LANES));
    return step == 2 ? first : even_lanes(first, even_lanes(load(at + 2 * LANES), load(at + 3 * LANES)));
}

/* Copy every `step`th float of some rows. With `by_vectors`, whole vectors are stored. The rows must
 * then be written in order, since each overwrites the overhang of the one before. */
INLINE void copy_rows(const int by_vectors, const float *from, i64 from_stride, i64 step, i64 rows, i64 columns, float *to) {
    for (const float *end = from + rows * from_stride; from != end; from += from_stride, to += columns) {
        if (!by_vectors) for (i64 i = 0; i < columns; i++) to[i] = from[i * step];
        else for (i64 i = 0; i < columns; i += 2 * LANES)
            UNROLL for (i64 j = 0; j < 2 * LANES; j += LANES)
                if (i + j < columns) store(to + i + j, load_every(step, from + (i + j) * step));
    }
}

static void gather(const conv_args *restrict a, run r, i64 first, i64 count, float *sites, vf *spare) {
    const i64 rows = r.bands * BAND_ROWS, columns = ROW_SITES, top = r.band * BAND_ROWS * a->stride_down - a->top;
    const i64 height = (rows - 1) * a->stride_down + a->reach_down, step = a->stride_across;
    const i64 width = greater((columns - 1) * step + a->reach_across, a->left + a->width) + LANES;
    const int is_inside = !a->left && top >= 0 && top + height <= a->height && width == a->width + LANES && step == 1;
    for (i64 c = 0; c < count; c++) {
        const float *corner = (const float *)a->x + ((r.sample * a->channels + first + c) * a->height + top) * a->width;
        i64 stride = a->width;
        if (!is_inside) {
            float *padded = (float *)spare;
            __builtin_memset(padded, 0, height * width * sizeof(float));
            for (i64 row = greater(0, -top); row < lesser(height, a->height - top); row++)
                for (i64 i = 0; i < a->width; i += LANES)
                    store(padded + row * width + a->left + i, load_first(corner + row * a->width + i, a->width - i));
            corner = padded, stride = width;
        }
        for (i64 tap = 0; tap < a->taps; tap++) {
            const float *from = corner + a->tap_table[3 * tap + 1] * stride + a->tap_table[3 * tap + 2];
            float *to = sites + (tap * count + c) * a->depth_stride + r.site;
            if (step == 1) copy_rows(1, from, a->stride_down * stride, 1, rows, columns, to);
            else if (step == 2) copy_rows(1, from, a->stride_down * stride, 2, rows, columns, to);
            else if (step == 4) copy_rows(1, from, a->stride_down * stride, 4, rows, columns, to);
            else copy_rows(0, from, a->stride_down * stride, step, rows, columns, to);
        }
    }
}

#else

/* Copy `count` pixels of each of `blocks` planes into their sites, in an order that keeps the stores
 * nearly sequential. */
INLINE void copy_sites(const int count, const vf *from, i64 step, i64 plane_stride, i64 blocks, float *to, i64 stride) {
    for (i64 block = 0; block < blocks; block++, from += plane_stride, to += LANES)
        UNROLL for (int i = 0; i < count; i++) store(to + i * stride, from[i * step]);
}

/* Where the channels do not fill their last vector, the next tap overwrites its padding. */
static void gather(const conv_args *a, run r, i64 first, i64 count, float *sites, vf *spare) {
    const i64 rows = r.bands * BAND_ROWS, columns = ROW_SITES, stride = a->site_stride, step = a->stride_across;
    const i64 pixels = a->height * a->width, together = a->x_index ? 1 : 8; /* blocks */
    const vf zero = {0};
    for (i64 tap = 0; tap < a->taps; tap++) {
        const i64 top = r.band * BAND_ROWS * a->stride_down + a->tap_table[3 * tap + 1] - a->top;
        const i64 left = a->tap_table[3 * tap + 2] - a->left;
        const i64 begin = lesser(columns, ceil_div(greater(0, -left), step));
        const i64 end = greater(begin, lesser(columns, ceil_div(greater(0, a->width - left), step)));
        for (i64 c = 0; c < count; c += together * LANES) {
            const image plane = x_plane(a, r.sample, (first + c) / LANES);
            const i64 blocks = lesser(together, ceil_div(count - c, LANES));
            float *to = sites + r.site * stride + tap * count + c;
            for (i64 row = top; row < top + rows * a->stride_down; row += a->stride_down, to += columns * stride) {
                i64 i = 0;
                if (row >= 0 && row < plane.height) {
                    const vf *from = row_of(plane, row, spare);
                    for (; i < begin; i++) copy_sites(1, &zero, 0, 0, blocks, to + i * stride, 0);
                    for (; i + 4 <= end; i += 4) copy_sites(4, from + (left + i * step), step, pixels, blocks, to + i * stride, stride);
                    for (; i < end; i++) copy_sites(1, from + (left + i * step), 0, pixels, blocks, to + i * stride, 0);
                }
                for (; i < columns; i++) copy_sites(1, &zero, 0, 0, blocks, to + i * stride, 0);
            }
        }
    }
}

#endif

/* The results are [vector][phase][site]. Returns the stride of the first of those axes. */
static i64 multiply_panel(const conv_args *a, const float *sites, i64 count, const vf *filters, i64 vectors, vf *results, prefetch_queue *later) {
    const i64 vector_stride = PHASES * count | 1;
    for (i64 phase = 0; phase < PHASES; phase++) {
        const i64 first = a->phase_starts[phase] * a->channels;
        multiply_in_steps(a->multiply, (gemm){
            .a = sites + first * a->depth_stride, .a_row_stride = a->site_stride, .a_depth_stride = a->depth_stride,
            .b = filters + first * vectors,
            .c = results + phase * count, .c_row_stride = 1, .c_vector_stride = vector_stride,
            .rows = count, .depth = a->phase_starts[phase + 1] * a->channels - first, .vectors = vectors,
            .later = later, .of_a = memo_of(a, sites)}, a->prefetch);
    }
    return vector_stride;
}

static void finish_sites(const conv_args *a, const finisher *f, run r, vf *results, i64 count, vf *spare) {
    if (PHASES == 1) { /* the call for the first run finishes all runs of the unit */
        if (!r.site) f->finish(f, r.sample, r.band * BAND_ROWS, count / ROW_SITES, results);
        return;
    }
    const i64 down = a->phases_down, across = a->phases_across, width = a->out_width;
    const i64 rows = lesser(r.bands * down, a->out_height - r.band * down);
    for (i64 row = 0; row < rows; row++)
        for (i64 phase = 0; phase < across; phase++) {
            const vf *from = results + (row % down * across + phase) * count + r.site + row / down * a->band_sites;
            for (i64 column = phase; column < width; column += across) spare[row * width + column] = *from++;
        }
    f->finish(f, r.sample, r.band * down, rows, spare);
}

static void gather_gradient(const conv_args *a, run r, i64 block, vf *to, i64 stride, i64 point_stride, vf *spare) {
    const image plane = y_plane(a, r.sample, block);
    for (i64 row = r.band; row < r.band + r.bands; row++) {
        const vf *from = row_of(plane, row, spare);
        for (i64 i = 0; i < plane.width; i++, to += stride) *to = from[i];
    }
}

const method the_method = {gather, gather_gradient, multiply_panel, finish_sites, pack_filters, unpack_filters};
