/* Depthwise convolution, and others with small groups (see conv.h). They use no GEMM.
 *
 * A group has `group` channels and as many filters, and is either a part of a block of channels or a few
 * whole blocks. A lane multiplies its own channel, for each filter of its group in the block in turn,
 * and in between the sums are rotated by one lane within their groups:
 *
 *     for shift = shifts - 1 down to 0:    sum = rotated(sum) + the sum over the taps of w[shift][tap] * x[tap]
 *
 * So under a shift, lane c works for the filter that is `shift` places further round in its group.
 * Filters are packed, and their gradients summed, as [block][shift][tap] vectors. Where a group has
 * several blocks, each has `taps` of the `depth_taps`.
 *
 * Sites, bands and phases are those of conv_direct.c. A band's part of x is first copied, with its
 * padding, into a *strip* that stays in L1. For each tap, `tap_table` has its place in w, its block
 * of the group, and its place in that block's part of the strip.
 */
#pragma once
#include "conv.h"

/* The rows of a strip that are not padding, as places in it. The others are not multiplied, so as in oneDNN
 * a filter that is not finite does not make NaNs of them. */
typedef struct { i64 begin, end; } real_rows;

/* The arithmetic, which conv_grouped_tiles.c specialises and provides as `the_method`. */
typedef struct {
    /* `rows` rows of one block of filters, from one strip. */
    void (*convolve_band)(const conv_args *, const vf *strip, real_rows, const vf *filters, i64 rows, vf *raw, prefetch_queue *later);
    /* dw[tap] += x[tap] * dy, over `rows` x `columns` pixels of each of `bands` strips. */
    void (*add_bands)(const conv_args *, const vf *strip, real_rows, const vf *dy, i64 dy_stride, i64 bands, i64 rows, i64 columns, vf *dw, prefetch_queue *later);
    void (*rotate)(vf *x, i64 count);
} grouped_method;
