/* The loops of a convolution with small groups, and of its gradients (see conv_grouped.h).
 *
 * A task is one part of the bands, for one block of channels or the blocks of one group. A unit is
 * one band of a large image, or else a few whole small ones, each with a strip of its own.
 */
#include "conv_epilogue.h"
#include "conv_grouped.h"
#include "conv_parts.h"

#define TILES ((const grouped_method *)a->method)
#define BLOCKS ceil_div(a->channels, LANES)
#define SHIFTS lesser(a->group, LANES)
#define GROUP_BLOCKS ceil_div(a->group, LANES)
#define BLOCK_VECTORS (SHIFTS * a->depth_taps)

/* Copy one block of filters between w and `vectors`. */
INLINE void exchange_filters(const conv_args *a, i64 block, vf *vectors, const int into_w) {
    const i64 group = a->group, shifts = SHIFTS, taps = a->depth_taps, *table = a->tap_table;
    const i64 lanes = lesser(LANES, a->channels - block * LANES), first = block - block % GROUP_BLOCKS;
    const i64 block_stride = LANES * a->taps * (a->transposed ? group : 1);
    if (!into_w && lanes < LANES) __builtin_memset(vectors, 0, BLOCK_VECTORS * sizeof(vf));
    for (i64 shift = 0; shift < shifts; shift++, vectors += taps)
        for (i64 lane = 0; lane < lanes; lane++) {
            const int in = first * LANES + lane, out = block * LANES + (lane & -shifts) + ((lane + shift) & (shifts - 1));
            const int within = (a->transposed ? out : in) % (int)group;
            float *w = a->w + ((a->transposed ? in : out) * group + within) * a->taps, *own = (float *)vectors + lane;
            for (i64 tap = 0; tap < taps; tap++) {
                float *weight = w + table[3 * tap] + table[3 * tap + 1] * block_stride;
                if (into_w) *weight = own[tap * LANES];
                else own[tap * LANES] = *weight;
            }
        }
}

void pack(const conv_args *a) {
#pragma omp parallel for schedule(static) if (a->channels * a->group * a->taps >= PARALLEL_ELEMENTS)
    for (i64 block = 0; block < BLOCKS; block++) exchange_filters(a, block, (vf *)a->packed + block * BLOCK_VECTORS, 0);
}

/* A unit's bands are alike: each makes `rows` rows from `row` on. */
typedef struct {
    i64 sample, bands, line, row, rows;
    real_rows real;
} extent;

INLINE extent extent_of(const conv_args *a, unit u) {
    const i64 line = u.first % a->bands * a->band_rows, row = line * a->phases_down, above = a->top - line * a->stride_down;
    const real_rows real = {above * a->strip_width, (above + a->height) * a->strip_width};
    return (extent){u.first / a->bands, u.end - u.first, line, row, lesser(a->band_rows * a->phases_down, a->out_height - row), real};
}

/* The padding of a strip is written once, unless its rows differ from band to band. */
static vf *clear_strips(const conv_args *a) {
    vf *strips = own_workspace(a);
    return __builtin_memset(strips, 0, a->results_at * sizeof(vf));
}

static void fill_strips(const conv_args *a, extent e, panel blocks, vf *strips) {
    const i64 width = a->strip_width, rows = a->strip_vectors / blocks.vectors / width, top = e.line * a->stride_down - a->top;
    const i64 left = a->left, begin = greater(0, left), end = lesser(width, a->width + left);
    const i64 first_row = a->bands > 1 ? 0 : greater(0, -top), end_row = a->bands > 1 ? rows : lesser(rows, a->height - top);
    for (i64 band = 0; band < e.bands; band++)
        for (i64 block = 0; block < blocks.vectors; block++) {
            const image plane = x_plane(a, e.sample + band, blocks.first + block);
            vf *strip = strips + band * a->strip_vectors + block * rows * width;
            for (i64 row = first_row; row < end_row; row++) {
                const vf *from = row_of(plane, top + row, strips + a->spare_at);
                for (i64 i = begin; i < end; i++) {
                    strip[row * width + i] = from[i - left];
                    OPAQUE(from); /* or it becomes a call of memmove, which is slow for a few vectors */
                }
            }
        }
}

/* Queue the prefetches for one unit: the next unit's input, or after the last unit the next task's. */
static void look_ahead(prefetch_queue *l, const conv_args *a, i64 part, unit u, panel blocks, const int is_weight_gradient) {
    clear_queue(l);
    if (!is_weight_gradient && !a->pool) EACH_RUN(u.first, u.end) will_touch_all(l, a->epilogue_images, y_patch(a, r, blocks, 0));
    unit next = {0, u.end, u.next_end};
    if (next.first == next.end) next = unit_at(a, part, 0), blocks.first += blocks.vectors;
    EACH_RUN(next.first, next.end) {
        if (is_weight_gradient) will_touch(l, a->x, x_patch(a, r, blocks, 0)), will_gather(l, a, a->y, y_patch(a, r, blocks, HAS_PROLOGUE));
        else will_gather(l, a, a->x, x_patch(a, r, blocks, HAS_PROLOGUE));
    }
}

void convolve(const conv_args *a) {
    begin_sums(a, a->band_parts);
#pragma omp parallel
    {
        vf *strips = clear_strips(a), *raw = strips + a->results_at;
        prefetch_queue later;
#pragma omp for schedule(static) collapse(2) nowait
        for (i64 part = 0; part < a->band_parts; part++)
            for (i64 number = 0; number < BLOCKS / GROUP_BLOCKS; number++)
                EACH_UNIT(part) {
                    const panel blocks = {number * GROUP_BLOCKS, GROUP_BLOCKS};
                    const extent e = extent_of(a, u);
                    run_prologue(a, u, a->height, a->width, blocks);
                    fill_strips(a, e, blocks, strips);
                    look_ahead(&later, a, part, u, blocks, 0);
                    for (i64 block = blocks.first; block < blocks.first + blocks.vectors; block++) {
                        const vf *filters = (const vf *)a->packed + block * BLOCK_VECTORS;
                        for (i64 band = 0; band < e.bands; band++)
                            TILES->convolve_band(a, strips + band * a->strip_vectors, e.real, filters, e.rows, raw + band * e.rows * a->out_width, &later);
                        const epilogue then = epilogue_for(a, block, part, 0);
                        finish(&then.base, e.sample, e.row, e.bands * e.rows, raw);
                    }
                }
    }
    finish_sums(a, a->band_parts);
}

/* For a band that is too long for one running sum, such as a whole sequence. */
static void add_long_band(const conv_args *a, const vf *strip, const vf *dy, i64 rows, vf *dw, prefetch_queue *later) {
    const i64 taps = a->depth_taps, width = a->out_width;
    vd *total = (vd *)(strip + a->spare_at);
    vf *part = (vf *)(total + taps);
    for (i64 tap = 0; tap < taps; tap++) total[tap] = (vd){0}, part[tap] = (vf){0};
    for (i64 row = 0; row < rows; row++)
        for (i64 left = 0; left < width; left += LONGEST_CHAIN) {
            const vf *x = strip + row * a->stride_down * a->strip_width + left * a->stride_across;
            TILES->add_bands(a, x, (real_rows){0, a->strip_vectors}, dy + row * width + left, 0, 1, 1, lesser(LONGEST_CHAIN, width - left), part, later);
            for (i64 tap = 0; tap < taps; tap++) total[tap] += TO_DOUBLE(part[tap]), part[tap] = (vf){0};
        }
    for (i64 tap = 0; tap < taps; tap++) dw[tap] += TO_FLOAT(total[tap]);
}

/* In the weight gradient, dy is rotated from shift to shift, instead of the sums. */
static void add_unit(const conv_args *a, extent e, i64 block, vf *strips, vf *dw, prefetch_queue *later) {
    const i64 width = a->out_width, pixels = e.rows * width;
    const vf *dy = y_plane(a, e.sample, block).data + e.row * width;
    i64 stride = BLOCKS * a->out_height * width;
    vf *copy = strips + a->results_at;
    if (a->y_index || a->group > 1) {
        for (i64 band = 0; band < e.bands; band++)
            for (i64 row = 0; row < e.rows; row++) {
                vf *to = copy + band * pixels + row * width;
                const vf *from = row_of(y_plane(a, e.sample + band, block), e.row + row, to);
                for (i64 i = 0; i < width; i++) to[i] = from[i];
            }
        dy = copy, stride = pixels;
    }
    for (i64 shift = SHIFTS - 1; shift >= 0; shift--) {
        if (a->group > 1) TILES->rotate(copy, e.bands * pixels);
        if (pixels > 2 * LONGEST_CHAIN) add_long_band(a, strips, dy, e.rows, dw + shift * a->depth_taps, later);
        else TILES->add_bands(a, strips, e.real, dy, stride, e.bands, e.rows, width, dw + shift * a->depth_taps, later);
    }
}

void weight_gradient(const conv_args *a) {
    const i64 part_vectors = BLOCKS * BLOCK_VECTORS;
#pragma omp parallel
    {
        vf *strips = clear_strips(a);
        prefetch_queue later;
#pragma omp for schedule(static) collapse(2)
        for (i64 part = 0; part < a->band_parts; part++)
            for (i64 number = 0; number < BLOCKS / GROUP_BLOCKS; number++) {
                const panel blocks = {number * GROUP_BLOCKS, GROUP_BLOCKS};
                vf *dw = (vf *)a->partial + part * part_vectors + blocks.first * BLOCK_VECTORS;
                __builtin_memset(dw, 0, blocks.vectors * BLOCK_VECTORS * sizeof(vf));
                EACH_UNIT(part) {
                    const extent e = extent_of(a, u);
                    run_prologue(a, u, a->out_height, a->out_width, blocks);
                    fill_strips(a, e, blocks, strips);
                    look_ahead(&later, a, part, u, blocks, 1);
                    for (i64 i = 0; i < blocks.vectors; i++) add_unit(a, e, blocks.first + i, strips, dw + i * BLOCK_VECTORS, &later);
                }
            }
#pragma omp for schedule(static) nowait
        for (i64 block = 0; block < BLOCKS; block++) {
            vf *total = (vf *)a->partial + block * BLOCK_VECTORS;
            EACH_PAIR(a->band_parts)
                for (i64 i = 0; i < BLOCK_VECTORS; i++) total[to * part_vectors + i] += total[from * part_vectors + i];
            exchange_filters(a, block, total, 1);
        }
    }
}
